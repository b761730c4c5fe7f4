// Writes a view to a dense tensor.
//
// A store that covers only part of a 32-byte sector is slow. So the box is cut into the longest runs
// that are contiguous in the tensor: its rows, or its planes where it spans the whole width. Lanes are
// laid along a run from the sector in which it starts, and those that fall before it take its end.
// A thread works that out once, and then goes through channels whose planes start alike in a sector.
template <int N, class View>
DEVICE void store_in_packs(const View& view, float* tensor, unsigned thread) {
  constexpr int PACKS = 4 / N, CHUNK = 32 * 4;  // four values a lane share what is loaded for a channel
  const int width = view.extent.w, plane = view.extent.volume();
  const bool whole_rows = STEP_H == 1 && width <= View::W;
  const unsigned run = round_up(whole_rows ? View::H * width : View::W, SECTOR), runs = View::D * (whole_rows ? 1 : View::H);
  const unsigned chunks = ceil_div(runs * run, CHUNK);
  const unsigned alike = plane % 8 == 0 ? 1 : plane % 4 == 0 ? 2 : plane % 2 == 0 ? 4 : 8;
  const unsigned to_share = chunks % WARPS == 0 ? 1 : chunks * 2 % WARPS == 0 ? 2 : chunks * 4 % WARPS == 0 ? 4 : 8;
  const int step = min(max(alike, to_share), unsigned(View::C));

#pragma unroll 1
  for (unsigned item = thread / 32; item < chunks * step; item += WARPS) {
    const int first = item % unsigned(step);
    const int64_t channel_start = view.start_of(first);
    Spot spots[PACKS];
    float* to[PACKS];
    bool inside[PACKS];
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
      const unsigned slot = item / step * CHUNK + (p * 32 + thread % 32) * N, which = slot / run;
      const int d = whole_rows ? which : which / View::H, h = whole_rows ? 0 : which % View::H;
      const int64_t start = channel_start + view.offset_of(d, h, 0);
      const int shifted = slot % run - unsigned(start) % SECTOR;
      const unsigned along = shifted < 0 ? shifted + run : shifted;
      const Spot at = whole_rows ? View::spot(d, along / width, along % width) : View::spot(d, h, along);
      inside[p] = (at.d < view.filled().d) & (at.h < view.filled().h) & (at.w < view.filled().w);
      spots[p] = inside[p] ? at : Spot{}, to[p] = tensor + start + along;
    }
#pragma unroll 4
    for (int turn = 0; turn < ceil_div(View::C, step); ++turn) {
      const int c = first + turn * step;
      if ((View::C % step && c >= View::C) || !view.has(c)) break;
#pragma unroll
      for (int p = 0; p < PACKS; ++p)
        store_global_if(inside[p], to[p] + int64_t(turn) * step * plane, view.template read<N>(c, spots[p]).values);
    }
  }
}

template <class View>
DEVICE void store_view(const View& view, float* tensor, unsigned thread) {
  if (view.empty()) return;
  if (View::VEC == 4 && view.extent.w % 4 == 0) return store_in_packs<View::VEC>(view, tensor, thread);
  if (View::VEC >= 2 && view.extent.w % 2 == 0) return store_in_packs<gcd(View::VEC, 2)>(view, tensor, thread);
  store_in_packs<1>(view, tensor, thread);
}

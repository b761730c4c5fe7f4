// Writes a view to a dense tensor.
//
// A store that covers only part of a 32-byte sector is slow. So the box is cut into the longest runs
// that are contiguous in the tensor: its rows, or its planes where it spans the whole width. Lanes are
// laid along a run from the sector in which it starts, and those that fall before it take its end.
// A thread works that out once, and then goes through channels whose planes start alike in a sector.
template <int N, class View, class T>
DEVICE void store_in_packs(const View& view, T* tensor, unsigned thread) {
  constexpr int PACKS = 4 / N, CHUNK = 32 * 4;  // four values a lane share what is loaded for a channel
  const int width = view.extent.w, plane = view.extent.volume();
  const bool whole_rows = STEP_H == 1 && width <= View::W;
  const unsigned length = whole_rows ? View::H * width : View::W, runs = View::D * (whole_rows ? 1 : View::H);
  // Where it idles few lanes, a chunk keeps to one run, and its packs share most of their arithmetic.
  const bool one_run_a_chunk = 8 * round_up(length, CHUNK) <= 9 * length;
  const unsigned run = round_up(length, one_run_a_chunk ? CHUNK : SECTOR);
  const unsigned chunks = ceil_div(runs * run, CHUNK);
  const unsigned alike = SECTOR / min(plane & -plane, SECTOR);
  const unsigned to_share = chunks % WARPS == 0 ? 1 : chunks * 2 % WARPS == 0 ? 2 : chunks * 4 % WARPS == 0 ? 4 : 8;
  const int step = min(max(alike, to_share), unsigned(View::C));

#pragma unroll 1
  for (unsigned item = thread / 32; item < chunks * step; item += WARPS) {
    const unsigned chunk = item / step;
    const int first = item - chunk * step;
    const int64_t channel_start = view.start_of(first);
    T* to = tensor + channel_start;
    Spot spots[PACKS];
    unsigned offsets[PACKS];
    bool inside[PACKS];
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
      const unsigned slot = chunk * CHUNK + (p * 32 + thread % 32) * N, which = one_run_a_chunk ? chunk / (run / CHUNK) : slot / run;
      const int d = whole_rows ? which : which / View::H, h = whole_rows ? 0 : which % View::H;
      const unsigned start = view.offset_of(d, h, 0);
      const int shifted = slot - which * run - (unsigned(channel_start) + start) % SECTOR;
      const unsigned along = (p == 0 || !one_run_a_chunk) && shifted < 0 ? shifted + run : shifted;
      const Spot at = whole_rows ? View::spot(d, along / width, along % width) : View::spot(d, h, along);
      const Int3 filled = view.filled();
      inside[p] = (d < filled.d) & (h < filled.h) & (along < unsigned(whole_rows ? filled.h * width : filled.w));
      spots[p] = inside[p] ? at : Spot{}, offsets[p] = start + along;
    }
#pragma unroll 4
    for (int turn = 0; turn < ceil_div(View::C, step); ++turn, to += int64_t(step) * plane) {
      const int c = first + turn * step;
      if ((View::C % step && c >= View::C) || !view.has(c)) break;
#pragma unroll
      for (int p = 0; p < PACKS; ++p)
        store_global_if(inside[p], to + offsets[p], view.template read<N>(c, spots[p]).values);
    }
  }
}

template <class View, class T>
DEVICE void store_view(const View& view, T* tensor, unsigned thread) {
  if (view.empty()) return;
  if (View::VEC == 4 && view.extent.w % 4 == 0) return store_in_packs<View::VEC>(view, tensor, thread);
  if (View::VEC >= 2 && view.extent.w % 2 == 0) return store_in_packs<gcd(View::VEC, 2)>(view, tensor, thread);
  store_in_packs<1>(view, tensor, thread);
}

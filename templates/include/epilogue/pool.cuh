// Reduces windows of KD x KH x KW that tile the box. Neighbouring lanes take neighbouring channels, so
// reads are free of conflicts and a thread tends to keep its channel. The results wait in registers
// until everyone has read, and then take the tile's place. With RAGGED, a window may reach
// beyond the tensor's last plane or row.
template <class Reducer, int KD, int KH, int KW, bool RAGGED = false, class View>
DEVICE auto pooled(const View& view, Int3 extent, float scale, unsigned thread) {
  using Result = Held<View::C, View::D / KD, View::H / KH, View::W / KW>;
  constexpr int VEC = View::VEC, N = VEC / gcd(VEC, KW);  // windows side by side that make whole vectors
  constexpr int ITEMS = View::C * Result::PIXELS / N, TURNS = ceil_div(ITEMS, THREADS);
  const auto each_item = [&](auto work) {
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      const unsigned item = turn * THREADS + thread, c = (THREADS % View::C ? item : thread) % View::C;
      if ((ITEMS % THREADS == 0 || item < ITEMS) && view.has(c)) work(turn, c, Result::spot(item / View::C * N));
    }
  };

  Pack<float, N> totals[TURNS];
  each_item([&](int turn, int c, Spot window) {
#pragma unroll
    for (int row = 0; row < KD * KH; ++row)
#pragma unroll
      for (int w = 0; w < N * KW; w += VEC) {
        const Spot at = View::spot(window.d * KD + row / KH, window.h * KH + row % KH, window.w * KW + w);
        const auto pack = view.template read<VEC>(c, at);
#pragma unroll
        for (int e = 0; e < VEC; ++e) {
          float& total = totals[turn][(w + e) / KW];
          if (row == 0 && (w + e) % KW == 0) total = pack[e];
          else if (!RAGGED || view.holds(at)) total = Reducer::of(total, pack[e]);
        }
      }
  });
  tile_sync();  // the tile has been read
  const Result result{view.values, view.part, extent};
  each_item([&](int turn, int c, Spot window) {
#pragma unroll
    for (int e = 0; e < N; ++e) totals[turn][e] *= scale;
    result.write(c, window, totals[turn]);
  });
  tile_sync();  // the pooled values are in place
  return result;
}

// Standardises each row of a box that spans the whole width. A thread takes a row, and neighbouring
// lanes neighbouring channels. Sums are taken about the row's first value, so a large mean cancels nothing.
template <int WIDTH, class View>
DEVICE typename View::Plain standardised_rows(const View& view, float epsilon, unsigned thread) {
  constexpr int VEC = View::VEC;
  const typename View::Plain held = view;
#pragma unroll 1
  for (unsigned item = thread; item < View::C * View::D * View::H; item += THREADS) {
    const unsigned c = item % View::C, d = item / View::C / View::H, h = item / View::C % View::H;
    if (!view.has(c)) continue;
    const float pivot = view.template read<1>(c, View::spot(d, h, 0))[0];
    float sum = 0.f, squares = 0.f;
#pragma unroll 8
    for (int w = 0; w < WIDTH; w += VEC) {
      auto pack = view.template read<VEC>(c, View::spot(d, h, w));
#pragma unroll
      for (int e = 0; e < VEC; ++e) {
        pack[e] = WIDTH % VEC == 0 || w + e < WIDTH ? __fsub_rn(pack[e], pivot) : 0.f;
        sum += pack[e], squares += pack[e] * pack[e];
      }
      held.write(c, View::spot(d, h, w), pack);
    }
    const float mean = sum * (1.f / WIDTH);
    const float scale = rsqrtf(max_or_nan(squares * (1.f / WIDTH) - mean * mean, 0.f) + epsilon);
#pragma unroll 8
    for (int w = 0; w < WIDTH; w += VEC) {
      auto pack = held.template read<VEC>(c, View::spot(d, h, w));
#pragma unroll
      for (int e = 0; e < VEC; ++e) pack[e] = (pack[e] - mean) * scale;
      held.write(c, View::spot(d, h, w), pack);
    }
  }
  tile_sync();  // every row is standardised
  return held;
}

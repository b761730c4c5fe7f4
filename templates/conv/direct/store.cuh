// The convolution computes a tensor of (image, channel, pixel) and hands it to an epilogue, in runs of
// neighbouring pixels. A thread keeps to the same channels for its whole life, so an epilogue may
// hold something for each in registers:
//
//   State open(args, channel)                     before the first run
//   take(args, state, run, values)                for each run
//   close<LANES>(args, state, channel, slot)      by whole warps. LANES neighbouring lanes share a
//                                                 channel; `slot` counts such groups in the grid.
struct Run {
  int64_t image;
  int channel, pixel, plane;
  int first, volume;  // where the plane starts in its channel, and the pixels of all planes of that
  bool whole;  // every pixel lies inside the plane, and the first is aligned for a vector store

  DEVICE bool holds(int e) const { return unsigned(pixel + e) < unsigned(plane); }
  DEVICE int clamped(int e) const { return first + min(max(pixel + e, 0), plane - 1); }
};

// Writes the output, each value through `Finish` first.
template <class Finish>
struct Store {
  Finish finish;
  using State = typename Finish::State;

  DEVICE State open(const Arguments& args, int channel) const { return finish.open(args, channel); }

  template <int N>
  DEVICE void take(const Arguments& args, State& state, const Run& run, const Pack<float, N>& values) const {
    Pack<float, N> results;
#pragma unroll
    for (int e = 0; e < N; ++e) results[e] = finish(args, state, values[e], run.image, run.channel, run.clamped(e));
    Element* to = output(args, run.image) + (run.image * CHANNELS + run.channel) * run.volume + (run.first + run.pixel);
    if (run.whole) return store_global(to, results.values);
#pragma unroll
    for (int e = 0; e < N; ++e)
      if (run.holds(e)) to[e] = results[e];
  }

  template <int LANES>
  DEVICE void close(const Arguments&, State&, int, int) const {}
};

// The fused pointwise operations and nothing else.
struct Pointwise {
  struct State {};
  DEVICE State open(const Arguments&, int) const { return {}; }
  DEVICE float operator()(const Arguments& args, State, float value, int64_t image, int channel, int pixel) const {
    return pointwise(args, value, image, channel, pixel);
  }
};

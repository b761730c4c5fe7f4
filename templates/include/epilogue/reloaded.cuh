// The second half of an epilogue, where the norm's input was stored and more than pointwise work follows.
// A block copies one box back into shared memory, and the steps go on as they would behind the producer.
template <int N>
DEVICE void copy_box(const Normed& view, const Element* tensor) {
  constexpr int PACKS = Normed::PIXELS / N, LANES = PACKS < THREADS ? PACKS : THREADS, STEP = THREADS / LANES;
  if (threadIdx.x >= LANES * STEP) return;
  for (int pack = threadIdx.x % LANES; pack < PACKS; pack += LANES) {
    const Spot at = Normed::spot(pack * N);
    if (!view.holds(at)) continue;
    const Element* from = tensor + view.start_of(0) + view.offset_of(at.d, at.h, at.w);
#pragma unroll 4
    for (int c = threadIdx.x / LANES; c < view.part.channels; c += STEP) {
      const Element* source = from + int64_t(c) * view.extent.volume();
      if constexpr (sizeof(Element) == sizeof(float)) copy_async<4 * N>(view.values + c * Normed::PITCH + at.index, source, true);
      else view.write(c, at, load_floats<N>(source));
    }
  }
}

constexpr int CHANNEL_TILES = ceil_div(CHANNELS, Normed::C);

template <class Rest>
__global__ void __launch_bounds__(THREADS) reload(const Arguments args, const Element* tensor, const Rest rest) {
  const Int3 extent = normed_extent(args), boxes = Normed::boxes(extent);
  // Backwards, since what was stored last may still be in the L2.
  const unsigned tile = gridDim.x - 1 - blockIdx.x, box = tile % boxes.volume(), planes = tile / boxes.volume();
  const int channel = planes % CHANNEL_TILES * Normed::C;
  const Int3 place{int(box / boxes.w / boxes.h), int(box / boxes.w % boxes.h), int(box % boxes.w)};
  const Normed view{shared_memory<float>(), {planes / CHANNEL_TILES, channel, min(Normed::C, CHANNELS - channel), place}, extent};
  if (STARTS_EARLY) await_earlier_launches();
  if (Normed::VEC == 4 && extent.w % 4 == 0) copy_box<Normed::VEC>(view, tensor);
  else if (Normed::VEC >= 2 && extent.w % 2 == 0) copy_box<gcd(Normed::VEC, 2)>(view, tensor);
  else copy_box<1>(view, tensor);
  await_copies();
  __syncthreads();  // the box has arrived
  rest(args, view, threadIdx.x);
}

template <class Rest>
Error run_reloaded(const Arguments& args, const Element* tensor, const Rest& rest, Stream stream) {
  const dim3 grid(images(args) * CHANNEL_TILES * Normed::boxes(normed_extent(args)).volume());
  return launch<1, STARTS_EARLY>(reload<Rest>, grid, THREADS, sizeof(float) * Normed::C * Normed::PITCH, stream, args, tensor, rest);
}

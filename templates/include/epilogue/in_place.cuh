// The second half of an epilogue, where the norm's input was stored in the output and only pointwise work follows.
// A warp takes a chunk of one plane, from the sector in which the plane starts.
constexpr int IN_PLACE_THREADS = 256, IN_PLACE_PACKS = 4, IN_PLACE_CHUNK = 32 * 4 * IN_PLACE_PACKS;

HOST_DEVICE int chunks_of(int plane) { return ceil_div(plane + (plane % SECTOR ? SECTOR - 1 : 0), IN_PLACE_CHUNK); }

template <class Function>
__global__ void __launch_bounds__(IN_PLACE_THREADS)
map_in_place(const Arguments args, const Function function, const int64_t planes) {
  const Int3 extent = normed_extent(args);
  const int plane = extent.volume();
  // Backwards, since what was stored last may still be in the L2.
  const int64_t item = planes * chunks_of(plane) - 1 - (int64_t(blockIdx.x) * (IN_PLACE_THREADS / 32) + threadIdx.x / 32);
  if (STARTS_EARLY) await_earlier_launches();
  if (item < 0) return;
  const uint64_t which = uint64_t(item) / chunks_of(plane);
  Element* values = args.out + which * plane;
  const int first = uint64_t(item) % chunks_of(plane) * IN_PLACE_CHUNK + threadIdx.x % 32 * 4 - which * plane % SECTOR;
  const auto result = [&](float value, unsigned i) {
    return function(args, value, which / CHANNELS, which % CHANNELS, i / extent.w / extent.h, i / extent.w % extent.h, i % extent.w);
  };
  const auto whole = [&](int i) { return i >= 0 && i + 4 <= plane; };

  Pack<float, 4> packs[IN_PLACE_PACKS];
#pragma unroll
  for (int p = 0; p < IN_PLACE_PACKS; ++p)
    if (whole(first + p * 128)) packs[p] = load_floats<4>(values + first + p * 128);
#pragma unroll
  for (int p = 0; p < IN_PLACE_PACKS; ++p) {
    const int i = first + p * 128;
    if (whole(i)) {
#pragma unroll
      for (int e = 0; e < 4; ++e) packs[p][e] = result(packs[p][e], i + e);
      store_global(values + i, packs[p].values);
    } else if (plane % 4) {
#pragma unroll 1
      for (int each = max(i, 0); each < min(i + 4, plane); ++each) values[each] = result(values[each], each);
    }
  }
}

template <class Function>
Error run_in_place(const Arguments& args, const Function& function, Stream stream) {
  const int64_t planes = images(args) * CHANNELS, warps = planes * chunks_of(normed_extent(args).volume());
  const dim3 grid(ceil_div(warps, IN_PLACE_THREADS / 32));
  return launch<1, STARTS_EARLY>(map_in_place<Function>, grid, IN_PLACE_THREADS, 0, stream, args, function, planes);
}

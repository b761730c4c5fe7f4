// A thread's share of a channel's moments.
struct Sums {
  double sum, squares;

  // The packs that it `has`, of which the first is one. Floats sum the distances from a value, so a large mean cancels nothing.
  template <int COUNT, int N, class Has>
  DEVICE void add(const Pack<float, N> (&packs)[COUNT], Has has) {
    const float pivot = fabsf(packs[0][0]) < INFINITY ? packs[0][0] : 0.f;
    float count = 0.f, distances = 0.f, squared = 0.f;
#pragma unroll
    for (int i = 0; i < COUNT * N; ++i)
      if (const float apart = packs[i / N][i % N] - pivot; has(i / N)) count += 1.f, distances += apart, squared += apart * apart;
    const double whole = double(count) * pivot + distances;
    sum += whole, squares += (whole + distances) * pivot + squared;
  }
};

// Every thread computes this, so it has one division of doubles where PowerSums' mean and variance have several.
template <class Scaling, class Affine>
DEVICE Scaling scaling_by(Affine affine, const PowerSums& sums) {
  const double share = 1.0 / sums.count, mean = sums.sum * share, variance = sums.squares * share - mean * mean;
  return Scaling::of(affine, mean, variance < 0 ? 0 : variance);
}

// Where a cluster adds up its threads' sums, once.
struct Meeting {
  Sums of_warps[WARPS], of_block;

  DEVICE PowerSums total(Sums sums, int64_t count) {
    sums = over_lanes<32>([&](int) { return sums; });
    if constexpr (WARPS > 1) {
      if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sums;
      __syncthreads();  // all warps have written
      sums = over_lanes<WARPS>([&](int warp) { return of_warps[warp]; });
    }
    if constexpr (CLUSTER > 1) {
      if (threadIdx.x == 0) of_block = sums;
      cluster_sync();  // all blocks have written
      sums = over_lanes<CLUSTER>([&](int block) { return *in_block(&of_block, block); });
    }
    return {double(count), sums.sum, sums.squares};
  }

  // The sum of the first lanes' parts, in each lane.
  template <int PARTS, class Part>
  static DEVICE Sums over_lanes(Part part) {
    constexpr int LANES = PARTS > 16 ? 32 : PARTS > 8 ? 16 : PARTS > 4 ? 8 : PARTS > 2 ? 4 : PARTS;
    const int lane = threadIdx.x % LANES;
    const Sums mine = lane < PARTS ? part(lane) : Sums{};
    return {lane_sum<LANES>(mine.sum), lane_sum<LANES>(mine.squares)};
  }
};

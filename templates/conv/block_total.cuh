// Of values whose count is known ahead. Doubles have the digits to spare for plain sums of squares.
struct PlainSums {
  double sum = 0, squares = 0;

  DEVICE void add(const PlainSums& other) { sum += other.sum, squares += other.squares; }
  // `share` is 1 / count: a division here would take longer than all the rest.
  DEVICE double variance(double share) const {
    const double spread = squares * share - sum * share * (sum * share);
    return spread < 0 ? 0 : spread;
  }
};

// The sum of the threads' totals, in all of them, and in a fixed order. Shared memory starts with room for a total a warp.
template <int BLOCK_THREADS>
DEVICE PlainSums block_total(PlainSums total) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) total.add(from_lane(total, threadIdx.x ^ distance));
  if constexpr (BLOCK_THREADS == 32) return total;
  PlainSums* of_warps = shared_memory<PlainSums>();
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = total;
  __syncthreads();  // all warps' totals are in place
  total = of_warps[0];
#pragma unroll
  for (int warp = 1; warp < BLOCK_THREADS / 32; ++warp) total.add(of_warps[warp]);
  return total;
}

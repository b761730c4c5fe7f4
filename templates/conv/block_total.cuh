// The sum of the threads' totals, in all of them, and in a fixed order. Shared memory starts with room for a total a warp.
template <int BLOCK_THREADS, class Total>
DEVICE Total block_total(Total total) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) total.add(from_lane(total, threadIdx.x ^ distance));
  if constexpr (BLOCK_THREADS == 32) return total;
  Total* of_warps = shared_memory<Total>();
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = total;
  __syncthreads();  // all warps' totals are in place
  total = of_warps[0];
#pragma unroll
  for (int warp = 1; warp < BLOCK_THREADS / 32; ++warp) total.add(of_warps[warp]);
  return total;
}

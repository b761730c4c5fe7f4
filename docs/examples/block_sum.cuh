#pragma once

// The sum over a block of THREADS threads, in all of them.
template <int THREADS>
__device__ float block_sum(float value) {
  __shared__ float of_warps[THREADS / 32];
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(0xffffffff, value, distance);
  __syncthreads();  // an earlier sum may still be read
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  float sum = 0.f;
  for (int warp = 0; warp < THREADS / 32; ++warp) sum += of_warps[warp];
  return sum;
}

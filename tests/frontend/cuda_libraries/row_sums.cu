/* autotune
workspace = 65536

[knobs]
BLOCK_THREADS = [128, 64]  # the name of many of cub's template parameters

[[launch]]
kernel = "row_sums"
grid = "x.shape[0]"
block = "BLOCK_THREADS"
arguments = ["x", "out[0]", "x.shape[1]"]

[[launch]]
function = "largest"
arguments = ["x", "out[1]", "x.numel", "workspace", 65536, "stream"]
*/
#include <cooperative_groups.h>
#include <cuda.h>
#include <cuda_bf16.h>

#include <cub/block/block_reduce.cuh>
#include <cub/device/device_reduce.cuh>

namespace cg = cooperative_groups;

__global__ void row_sums(const float* x, float* sums, int width) {
  using Reduce = cub::BlockReduce<float, BLOCK_THREADS>;
  __shared__ typename Reduce::TempStorage storage;
  const cg::thread_block block = cg::this_thread_block();
  float sum = 0.f;
  for (int i = block.thread_rank(); i < width; i += BLOCK_THREADS) sum += x[blockIdx.x * width + i];
  sum = Reduce(storage).Sum(sum);
  asm volatile("{.reg .b64 pair; mov.b64 pair, {%0, %0};}" ::"f"(sum));
  if (block.thread_rank() == 0) sums[blockIdx.x] = sum;
}

cudaError_t largest(const float* x, float* result, int count, void* scratch, size_t bytes, cudaStream_t stream) {
  return cub::DeviceReduce::Max(scratch, bytes, x, result, count, stream);
}

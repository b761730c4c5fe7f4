/* autotune
[[launch]]
kernel = "add_rms_norm<Element>"
grid = "x.numel // weight.numel"
block = "BLOCK"
arguments = ["x", "residual", "weight", "out[0]", "out[1]", "weight.numel", "eps"]

[[backward.launch]]
function = "add_rms_norm_backward<Element>"
arguments = ["out[0].grad", "out[1].grad", "out[1]", "weight", "x.grad", "residual.grad", "weight.grad",
             "workspace", "out[1].numel // weight.numel", "weight.numel", "eps", "stream"]

[backward]
workspace = "4 * out[1].numel // weight.numel"
*/
#include <cuda_runtime.h>
#include <stdint.h>

#include "block_sum.cuh"

#define BLOCK 256

// A block takes one row.
template <class T>
__global__ void add_rms_norm(const T* x, const T* residual, const T* weight, T* normed, T* total, int width, float eps) {
  const int64_t row = int64_t(blockIdx.x) * width;
  float squares = 0.f;
  for (int i = threadIdx.x; i < width; i += BLOCK) {
    const float sum = total[row + i] = T(float(x[row + i]) + float(residual[row + i]));
    squares += sum * sum;
  }
  const float scale = rsqrtf(block_sum<BLOCK>(squares) / width + eps);
  for (int i = threadIdx.x; i < width; i += BLOCK) normed[row + i] = T(float(total[row + i]) * scale * float(weight[i]));
}

// A block takes one row, and leaves its scale for the next kernel.
template <class T>
__global__ void input_gradients(const T* d_normed, const T* d_total, const T* total, const T* weight, T* d_x,
                                T* d_residual, float* scales, int width, float eps) {
  const int64_t row = int64_t(blockIdx.x) * width;
  float squares = 0.f, dot = 0.f;
  for (int i = threadIdx.x; i < width; i += BLOCK) {
    const float sum = total[row + i];
    squares += sum * sum, dot += sum * float(d_normed[row + i]) * float(weight[i]);
  }
  const float scale = rsqrtf(block_sum<BLOCK>(squares) / width + eps);
  const float along = block_sum<BLOCK>(dot) * scale * scale / width;
  for (int i = threadIdx.x; i < width; i += BLOCK) {
    const float through_norm = scale * (float(d_normed[row + i]) * float(weight[i]) - along * float(total[row + i]));
    d_x[row + i] = d_residual[row + i] = T(through_norm + float(d_total[row + i]));
  }
  if (threadIdx.x == 0) scales[blockIdx.x] = scale;
}

// A block takes 32 columns, and its warps share out the rows.
template <class T>
__global__ void weight_gradient(const T* d_normed, const T* total, const float* scales, T* d_weight, int rows, int width) {
  __shared__ float sums[BLOCK / 32][32];
  const int column = blockIdx.x * 32 + threadIdx.x;
  float sum = 0.f;
  for (int64_t row = threadIdx.y; row < rows && column < width; row += BLOCK / 32)
    sum += float(d_normed[row * width + column]) * float(total[row * width + column]) * scales[row];
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y || column >= width) return;
  for (int warp = 1; warp < BLOCK / 32; ++warp) sum += sums[warp][threadIdx.x];
  d_weight[column] = T(sum);
}

template <class T>
void add_rms_norm_backward(const T* d_normed, const T* d_total, const T* total, const T* weight, T* d_x, T* d_residual,
                           T* d_weight, float* scales, int rows, int width, float eps, cudaStream_t stream) {
  input_gradients<<<rows, BLOCK, 0, stream>>>(d_normed, d_total, total, weight, d_x, d_residual, scales, width, eps);
  weight_gradient<<<(width + 31) / 32, dim3(32, BLOCK / 32), 0, stream>>>(d_normed, total, scales, d_weight, rows, width);
}

/* autotune
[knobs]
BLOCK = [256, 64, 128, 512]

[[launch]]
kernel = "rms_norm<Element>"
grid = "hidden_states.numel // weight.numel"
block = "BLOCK"
arguments = ["hidden_states", "weight", "out", "weight.numel", "variance_epsilon"]
*/
#include "block_sum.cuh"

// For transformers' LlamaRMSNorm. A block takes one row.
template <class T>
__global__ void rms_norm(const T* x, const T* weight, T* normed, int width, float eps) {
  const int64_t row = int64_t(blockIdx.x) * width;
  float squares = 0.f;
  for (int i = threadIdx.x; i < width; i += BLOCK) squares += float(x[row + i]) * float(x[row + i]);
  const float scale = rsqrtf(block_sum<BLOCK>(squares) / width + eps);
  for (int i = threadIdx.x; i < width; i += BLOCK) normed[row + i] = T(float(x[row + i]) * scale * float(weight[i]));
}

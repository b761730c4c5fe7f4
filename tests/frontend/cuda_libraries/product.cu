/* autotune
[[launch]]
kernel = "product"
grid = ["cdiv(a.shape[0], 16)", "b.shape[1] // 16"]
block = 32
arguments = ["a", "b", "out", "a.shape[0]", "b.shape[1]"]
*/
#include <cuda_fp16.h>
#include <mma.h>
using namespace nvcuda;

// a @ b + a for a square b. A warp takes a tile of 16 x 16.
__global__ void product(const half* a, const half* b, half* out, int rows, int width) {
  __shared__ __align__(32) half tile[256];
  __shared__ __align__(32) float sums[256];
  wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> left;
  wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::row_major> right;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> sum;
  wmma::fill_fragment(sum, 0.f);
  const int top = 16 * blockIdx.x, first = 16 * blockIdx.y;
  for (int k = 0; k <= width; k += 16) {
    if (k) wmma::mma_sync(sum, left, right, sum);
    if (k == width) break;
    for (int i = threadIdx.x; i < 256; i += 32) tile[i] = top + i / 16 < rows ? a[(top + i / 16) * width + k + i % 16] : half(0.f);
    __syncwarp();
    wmma::load_matrix_sync(left, tile, 16);
    wmma::load_matrix_sync(right, b + k * width + first, width);
    __syncwarp();
  }
  wmma::store_matrix_sync(sums, sum, 16, wmma::mem_row_major);
  __syncwarp();
  for (int i = threadIdx.x; i < 256 && top + i / 16 < rows; i += 32) {
    const int at = (top + i / 16) * width + first + i % 16;
    out[at] = half(sums[i]) + a[at];  // a conversion and an operator that torch's flags switch off
  }
}

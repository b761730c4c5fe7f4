// A layer's input times its input weights, for all steps: tiles of 128 x 128, of which 8 warps take 64 x 32 each.
// Each operand is rounded or split once, on its way into shared memory, and the next 16 terms load meanwhile.
constexpr int PROJECTED_TILE = 128;

template <int TERMS>
DEVICE Pack<float, 4> four_terms(const Element* row, int k) {
  Pack<float, 4> terms = spread<4>(0.f);
  if constexpr ((TERMS | JOINED * HIDDEN) % 4 == 0) {
    if (k < TERMS) terms = load_floats<4>(row + k);
  } else {
#pragma unroll
    for (int e = 0; e < 4; ++e)
      if (k + e < TERMS) terms[e] = row[k + e];
  }
  return terms;
}

template <int TERMS>
__global__ void __launch_bounds__(256, 2) project(const __grid_constant__ Problem problem, const Workspace work, const Element* x, int layer) {
  using Quad = Pack<Encoded, 2>;
  const auto staged = shared_memory<Quad[2 * PROJECTED_TILE][4]>();  // two stages of: the rows of x, then those of the weights
  const int first_row = blockIdx.x * PROJECTED_TILE, first_column = blockIdx.y * PROJECTED_TILE, direction = blockIdx.z;
  const int warp_row = threadIdx.x / 128 * 64, warp_column = threadIdx.x / 32 % 4 * 32;
  const Lane lane;

  const Element* sources[4];
  Pack<float, 4> loaded[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {  // beyond the edges any row will do
    const int line = i % 2 * 64 + threadIdx.x / 4, column = min(first_column + line, HIDDEN * SLOTS - 1);
    const int64_t weights_row = min(column % SLOTS, Cell::GATES - 1) * HIDDEN + column / SLOTS;
    sources[i] = i < 2 ? x + smaller(first_row + line, problem.rows() - 1) * TERMS
                       : problem.weights[layer * DIRECTIONS + direction].input + weights_row * (TERMS + JOINED * HIDDEN);
    loaded[i] = four_terms<TERMS>(sources[i], 4 * lane.t);
  }

  float sums[4][4][4] = {};
#pragma unroll 1
  for (int k = 0; k < TERMS; k += 16) {
    auto& stage = staged[k / 16 % 2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      stage[64 * i + threadIdx.x / 4][lane.t] = {encode<ARITHMETIC>(loaded[i][0], loaded[i][1]), encode<ARITHMETIC>(loaded[i][2], loaded[i][3])};
      loaded[i] = four_terms<TERMS>(sources[i], k + 16 + 4 * lane.t);
    }
    __syncthreads();
    Quad columns[4];
#pragma unroll
    for (int n = 0; n < 4; ++n) columns[n] = stage[PROJECTED_TILE + warp_column + 8 * n + lane.g][lane.t];
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      const Quad upper = stage[warp_row + 16 * m + lane.g][lane.t], lower = stage[warp_row + 16 * m + 8 + lane.g][lane.t];
      const Fragment rows{upper[0].first,  lower[0].first,  upper[1].first,  lower[1].first,
                          upper[0].second, lower[0].second, upper[1].second, lower[1].second};
#pragma unroll
      for (int n = 0; n < 4; ++n) multiply<ARITHMETIC, 2>(sums[m][n], rows, columns[n].values);
    }
  }

#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int m = i / 8, half = i / 4 % 2, n = i % 4;
    const int row = first_row + warp_row + 16 * m + 8 * half + lane.g, column = first_column + warp_column + 8 * n + 2 * lane.t;
    float* place = work.projected + (direction * problem.rows() + row) * COLUMNS + column;
    store_global_if<2>(row < problem.rows() && column < COLUMNS, place, {sums[m][n][2 * half], sums[m][n][2 * half + 1]});
  }
}

template <int TERMS>
Error launch_projection(const Problem& problem, const Workspace& work, const Element* x, int layer, Stream stream) {
  const dim3 grid(ceil_div(problem.rows(), PROJECTED_TILE), ceil_div(COLUMNS, PROJECTED_TILE), DIRECTIONS);
  return launch(project<TERMS>, grid, 256, 2 * 2 * PROJECTED_TILE * 4 * sizeof(Words), stream, problem, work, x, layer);
}

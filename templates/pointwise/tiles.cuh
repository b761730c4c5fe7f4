// For a transposition, where an operand's neighbours in memory lie a whole row apart in the output.
// A warp takes a patch of ACROSS packs by 32 / ACROSS rows. Its loads then run down the patch and its
// stores across it, and both use whole sectors, with no shared memory between them.
//
//   ACROSS  lanes side by side: longer runs for the stores, against longer runs for the loads
constexpr int DOWN = THREADS / ACROSS;

template <int N, class Index>
__global__ void __launch_bounds__(THREADS) pointwise(const Arguments args, const Index count) {
  await_earlier_launches();
  using Work = Pass<Index>;
  const Index width = row_length(args), rows = count / width;
  const unsigned tiles = ceil_div(width, N * UNROLL * ACROSS);
  const Index row = Index(blockIdx.x / tiles) * DOWN + threadIdx.x / ACROSS;
  const auto column = [&](int u) { return ((Index(blockIdx.x % tiles) * UNROLL + u) * ACROSS + threadIdx.x % ACROSS) * N; };
  if (row >= rows) return;
  typename Work::template Loads<N> loads[UNROLL];
#pragma unroll
  for (int u = 0; u < UNROLL; ++u) loads[u] = Work::template fetch<N>(args, row * width + min(column(u), width - N));
#pragma unroll
  for (int u = 0; u < UNROLL; ++u)
    if (column(u) < width) Work::compute(args, row * width + column(u), loads[u]);
}

template <int N>
int64_t blocks_for(const Arguments& args, int64_t count) {
  return ceil_div(row_length(args), N * UNROLL * ACROSS) * ceil_div(count / row_length(args), DOWN);
}

// Two launches a pass: blocks leave their sums in the workspace, and `combine` settles each row
// there. No atomics, so the result is the same on every run.
using Combiners = Team<(SPLIT < THREADS ? SPLIT : THREADS), 1>;

HOST_DEVICE int64_t rows_bytes(const Arguments& args) { return round_up(row_count(args) * int64_t(sizeof(Row)), 16); }
EXPORTED int64_t workspace_bytes(const Arguments* args) { return rows_bytes(*args) + row_count(*args) * SPLIT * SUMS_BYTES; }

DEVICE Row& saved_row(const Arguments& args, int64_t row) { return static_cast<Row*>(args.workspace)[row]; }

template <int P>
DEVICE Sums<P>& saved_sums(const Arguments& args, int64_t row, int part) {
  return reinterpret_cast<Sums<P>*>(static_cast<char*>(args.workspace) + rows_bytes(args))[row * SPLIT + part];
}

template <int P, int N>
__global__ void __launch_bounds__(THREADS, MIN_BLOCKS) one_pass(const Arguments args) {
  await_earlier_launches();
  Share<N> share(args);
  if constexpr (P == 0) share.template settle_rows<-1>({}, false);
#pragma unroll
  for (int e = 0; e < share.ACROSS; ++e)
    if (P > 0 && share.has_row) share.rows[e] = saved_row(args, share.row + e);
  auto totals = share.template sweep<P, false>();
  if constexpr (P < REDUCTIONS) {
    totals = Crew::merged<1>(totals);
#pragma unroll
    for (int e = 0; e < share.ACROSS; ++e)
      if (share.has_row && Crew::member() == 0) saved_sums<P>(args, share.row + e, share.part) = totals[e];
  }
}

template <int P>
__global__ void __launch_bounds__(THREADS) combine(const Arguments args, const int parts) {
  await_earlier_launches();
  const int64_t row = int64_t(blockIdx.x) * Combiners::COUNT + Combiners::index();
  Sums<P> sums;
#pragma unroll 4
  for (int part = Combiners::member(); part < parts && row < row_count(args); part += THREADS / Combiners::COUNT)
    sums.merge(saved_sums<P>(args, row, part));
  sums = Combiners::merged<1>(sums);
  if (Combiners::member() || row >= row_count(args)) return;
  Row r = P ? saved_row(args, row) : Row{};
  if constexpr (P == 0) settle(args, row, r, Sums<-1>{}, true);
  settle(args, row, r, sums, true);
  saved_row(args, row) = r;
}

template <int N, bool KEEPS, int P = 0>
Error launch_passes(const Arguments& args, Stream stream) {
  constexpr int ACROSS = Share<N>::ACROSS;
  const int64_t batches = ceil_div(int64_t(row_length(args)), UNROLL * Share<N>::STRIDE);
  const int parts = batches < 1 ? 1 : batches < SPLIT ? batches : SPLIT;
  const dim3 grid(ceil_div(row_count(args), Crew::COUNT * ACROSS), parts);
  RETURN_ON_ERROR(launch_early(one_pass<P, N>, grid, THREADS, Crew::shared_bytes(ACROSS * SUMS_BYTES, 1), stream, args));
  if constexpr (P < REDUCTIONS)
    RETURN_ON_ERROR(launch_early(combine<P>, ceil_div(row_count(args), Combiners::COUNT), THREADS, Combiners::shared_bytes(SUMS_BYTES, 1), stream, args, parts));
  if constexpr (P + 1 < PASSES) return launch_passes<N, KEEPS, P + 1>(args, stream);
  return nullptr;
}

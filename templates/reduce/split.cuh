// Two launches a pass: blocks leave their sums in the workspace, and `combine` settles each row
// there. No atomics, so the result is the same on every run.
using Combiners = Team<(SPLIT < THREADS ? SPLIT : THREADS), 1>;

// What is known of the rows lies word by word, so that a thread loads that of its neighbouring rows in packs.
constexpr int ROW_WORDS = ceil_div(sizeof(Row), 4);
HOST_DEVICE int64_t rows_bytes(const Arguments& args) { return round_up(row_count(args), 8) * ROW_WORDS * 4; }
EXPORTED int64_t workspace_bytes(const Arguments* args) { return rows_bytes(*args) + row_count(*args) * SPLIT * SUMS_BYTES; }

DEVICE uint32_t* saved_word(const Arguments& args, int64_t row, int word) {
  return static_cast<uint32_t*>(args.workspace) + word * round_up(row_count(args), 8) + row;
}

template <int N>
DEVICE void load_rows(const Arguments& args, int64_t first, Row (&rows)[N]) {
  uint32_t words[N][ROW_WORDS];
#pragma unroll
  for (int word = 0; word < ROW_WORDS; ++word) {
    const auto pack = load<N>(saved_word(args, first, word));
#pragma unroll
    for (int e = 0; e < N; ++e) words[e][word] = pack[e];
  }
#pragma unroll
  for (int e = 0; e < N; ++e) memcpy(&rows[e], words[e], sizeof(Row));
}

DEVICE void save_row(const Arguments& args, int64_t row, const Row& r) {
  uint32_t words[ROW_WORDS] = {};
  memcpy(words, &r, sizeof r);
#pragma unroll
  for (int word = 0; word < ROW_WORDS; ++word) *saved_word(args, row, word) = words[word];
}

template <int P>
DEVICE Sums<P>& saved_sums(const Arguments& args, int64_t row, int part) {
  return reinterpret_cast<Sums<P>*>(static_cast<char*>(args.workspace) + rows_bytes(args))[row * SPLIT + part];
}

template <int P, int N>
__global__ void __launch_bounds__(THREADS, MIN_BLOCKS) one_pass(const Arguments args) {
  await_earlier_launches();
  Share<N> share(args);
  if constexpr (P == 0) share.template settle_rows<-1>({}, false);
  else if (share.has_row) load_rows(args, share.row, share.rows);
  auto totals = share.template sweep<P, false>();
  if constexpr (P < REDUCTIONS) {
    totals = Crew::merged_for_first(totals);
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
  sums = Combiners::merged_for_first(sums);
  if (Combiners::member() || row >= row_count(args)) return;
  Row r[1] = {};
  if constexpr (P == 0) settle(args, row, r[0], Sums<-1>{}, true);
  else load_rows(args, row, r);
  settle(args, row, r[0], sums, true);
  save_row(args, row, r[0]);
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

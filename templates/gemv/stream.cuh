// In a step, a block covers STEP elements of k. Lane 4g + t of each warp has pair g / SLICES, and pack t of slice
// g % SLICES of its warp's share. Column j of the mma has row j / SLICES of x, and slice j % SLICES: so a sum counts
// where the two slices are the same.
constexpr int STEP = WARPS * SLICES * 32, BATCH = UNROLL * STEP, BATCHES = ceil_div(DEPTH, BATCH);
constexpr int ENDS = ROWS * 8;  // one thread for each row, pair and slice adds up what the warps have found
using Partials = Pack<float, 2>[WARPS][ENDS];
constexpr int SHARED_BYTES = Rows::SHARED_BYTES + 2 * sizeof(Partials);

// Each part has blocks of its own, which take its tiles in turn.
template <class Part>
struct Tiles {
  static constexpr unsigned COUNT = ceil_div(Part::COUNT, PAIRS), BLOCKS = ceil_div(COUNT, TURNS);

  static DEVICE bool has(unsigned block, int turn) { return turn < TURNS && (COUNT % TURNS == 0 || block + turn * BLOCKS < COUNT); }
  static DEVICE unsigned first_pair(unsigned block, int turn) { return (block + turn * BLOCKS) * PAIRS; }

  // Past the last pair, a tile has that one again.
  static DEVICE const Element* weights(const Arguments& args, unsigned block, int turn, unsigned place, bool is_second) {
    const unsigned pair = first_pair(block, turn) + place;
    return Part::weights(args, Part::COUNT % PAIRS ? min(pair, Part::COUNT - 1u) : pair, is_second);
  }

  // The first batches that the block will load. One thread asks for one row of one of them.
  static DEVICE void prefetch(const Arguments& args, unsigned block) {
    const int batch = threadIdx.x / (2 * PAIRS), turn = batch / BATCHES, k = batch % BATCHES * BATCH;
    if (batch < PREFETCH && has(block, turn))
      prefetch_to_l2(weights(args, block, turn, threadIdx.x / 2 % PAIRS, threadIdx.x % 2) + k, min(BATCH, DEPTH - k) * sizeof(Element));
  }
};

// A thread's loads of one step.
struct Flight {
  Words first, second, x[FRAGMENTS];

  DEVICE void load(const Element* const (&weights)[2], int offset, const Rows& rows, int k) {
    if constexpr (Rows::LOAD_AHEAD) load_x(rows, k + offset);
    load_once_if(holds(k + offset), first.values, weights[0] + offset);
    load_once_if(holds(k + offset), second.values, weights[1] + offset);
  }

  DEVICE void add_to(float (&sums)[FRAGMENTS][4], const Rows& rows, int k) {
    if constexpr (!Rows::LOAD_AHEAD) load_x(rows, k);
#pragma unroll
    for (int w = 0; w < 4; w += 2)
#pragma unroll
      for (int f = 0; f < FRAGMENTS; ++f) mma_k16<ARITHMETIC>(sums[f], {first[w], second[w], first[w + 1], second[w + 1]}, x[f][w], x[f][w + 1]);
  }

 private:
  static DEVICE bool holds(int k) { return DEPTH % BATCH == 0 || k < DEPTH; }

  DEVICE void load_x(const Rows& rows, int k) {
#pragma unroll
    for (int f = 0; f < FRAGMENTS; ++f) x[f] = holds(k) ? rows.at((f * PAIRS + threadIdx.x % 32 / 4 / SLICES) % ROWS, k) : Words{};
  }
};

// The first ENDS threads get a pair's two sums for a row of x. Tiles take turns at two buffers, so one barrier is enough.
DEVICE Pack<float, 2> added_up(const float (&sums)[FRAGMENTS][4], int turn) {
  const unsigned warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  Partials& partials = reinterpret_cast<Partials*>(shared_memory<char>() + Rows::SHARED_BYTES)[turn % 2];
#pragma unroll
  for (int i = 0; i < 2 * FRAGMENTS; ++i) {
    const unsigned column = i / 2 * 8 + 2 * t + i % 2;
    if (column % SLICES == g % SLICES && column / SLICES < ROWS)
      partials[warp][column / SLICES * 8 + g] = {sums[i / 2][i % 2], sums[i / 2][2 + i % 2]};
  }
  __syncthreads();  // all warps have their sums of this tile
  Pack<float, 2> totals{};
  if (warp >= ceil_div(ENDS, 32)) return totals;
#pragma unroll
  for (int other = 0; other < WARPS; ++other) {
    const Pack<float, 2> found = partials[other][threadIdx.x % ENDS];
    totals[0] += found[0], totals[1] += found[1];
  }
  return {lane_sum<SLICES>(totals[0]), lane_sum<SLICES>(totals[1])};
}

template <class Part, class... Others>
DEVICE void stream_weights(const Arguments& args, int64_t first_row, unsigned block) {
  using Own = Tiles<Part>;
  if constexpr (sizeof...(Others) > 0)
    if (block >= Own::BLOCKS) return stream_weights<Others...>(args, first_row, block - Own::BLOCKS);
  const unsigned g = threadIdx.x % 32 / 4;
  const int first_k = (threadIdx.x / 32 * SLICES + g % SLICES) * 32 + threadIdx.x % 4 * 8;
  const Element* weights[2];  // at the thread's first pack of the batch that it loads next
  const auto start = [&](int turn) {
    for (int which = 0; which < 2; ++which) weights[which] = Own::weights(args, block, turn, g / SLICES, which) + first_k;
  };
  start(0);
  if (block == 0) Rows::prefetch(args, first_row);
  if (first_row == 0) Own::prefetch(args, block);
  await_earlier_launches();

  Rows rows(args, first_row);
  Flight flights[UNROLL];
#pragma unroll
  for (int u = 0; u < UNROLL; ++u) flights[u].load(weights, u * STEP, rows, first_k);
  rows.prepare();

#pragma unroll 1
  for (int turn = 0; Own::has(block, turn); ++turn) {
    const int64_t row = first_row + threadIdx.x / 8;
    const unsigned pair = Own::first_pair(block, turn) + threadIdx.x % 8 / SLICES;
    const bool finishes = threadIdx.x < ENDS && threadIdx.x % SLICES == 0 && row < row_count(args) && pair < Part::COUNT;
    typename Part::template Loads<1> operands{};
    if (finishes) operands = Part::template fetch<1>(args, row, pair);

    float sums[FRAGMENTS][4] = {};
#pragma unroll 1
    for (int batch = 0; batch < BATCHES; ++batch) {
      const bool is_last = batch == BATCHES - 1, goes_on = !is_last || Own::has(block, turn + 1);
      const int k = first_k + batch * BATCH;
      if (is_last) start(turn + 1);
      else weights[0] += BATCH, weights[1] += BATCH;
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        flights[u].add_to(sums, rows, k + u * STEP);
        if (goes_on) flights[u].load(weights, u * STEP, rows, is_last ? first_k : k + BATCH);
      }
    }
    const Pack<float, 2> totals = added_up(sums, turn);
    if (finishes) Part::finish(args, row, pair, operands, totals.values);
  }
}

template <class... Parts>
__global__ void __launch_bounds__(THREADS, MIN_BLOCKS) gemv(const Arguments args) {
  constexpr unsigned BLOCKS = (Tiles<Parts>::BLOCKS + ...);
  const unsigned group = row_count(args) <= ROWS ? 0 : blockIdx.x / BLOCKS;
  stream_weights<Parts...>(args, int64_t(group) * ROWS, blockIdx.x - group * BLOCKS);
}

template <class... Parts>
Error launch_parts(const Arguments& args, Stream stream) {
  const int64_t blocks = ceil_div(row_count(args), ROWS) * (Tiles<Parts>::BLOCKS + ...);
  if (blocks >> 31) return "cannot launch: too many rows";
  return blocks ? launch_early(gemv<Parts...>, blocks, THREADS, SHARED_BYTES, stream, args) : nullptr;
}

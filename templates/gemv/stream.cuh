// In a step, a block covers STEP elements of k. Lane 4g + t of each warp has pair g / SLICES, and pack t of slice
// g % SLICES of its warp's share. Column j of the mma has row j / SLICES of x, and slice j % SLICES: so a sum counts
// where the two slices are the same.
constexpr int STEP = WARPS * SLICES * 32, BATCH = UNROLL * STEP, BATCHES = ceil_div(DEPTH, BATCH);
constexpr int ENDS = ROWS * 8;  // one thread for each row, pair and slice adds up what the warps have found
using Partials = Pack<float, 2>[WARPS][ENDS];
constexpr int SHARED_BYTES = Rows::SHARED_BYTES + 2 * sizeof(Partials);

template <class Part>
constexpr int TILES = ceil_div(Part::COUNT, PAIRS);

// Past the last pair, a tile has that one again.
template <class Part>
DEVICE int pair_at(int tile, int place) { return Part::COUNT % PAIRS ? min(tile * PAIRS + place, Part::COUNT - 1) : tile * PAIRS + place; }

// A thread's loads of one step.
struct Flight {
  Words first, second, x[FRAGMENTS];

  DEVICE void load_x(const Rows& rows, int k) {
#pragma unroll
    for (int f = 0; f < FRAGMENTS; ++f) x[f] = holds(k) ? rows.at((f * PAIRS + threadIdx.x % 32 / 4 / SLICES) % ROWS, k) : Words{};
  }

  DEVICE void load(const Element* const (&weights)[2], const Rows& rows, int k) {
    if constexpr (Rows::LOAD_AHEAD) load_x(rows, k);
    load_once_if(holds(k), first.values, weights[0] + k);
    load_once_if(holds(k), second.values, weights[1] + k);
  }

  DEVICE void add_to(float (&sums)[FRAGMENTS][4], const Rows& rows, int k) {
    if constexpr (!Rows::LOAD_AHEAD) load_x(rows, k);
#pragma unroll
    for (int w = 0; w < 4; w += 2)
#pragma unroll
      for (int f = 0; f < FRAGMENTS; ++f) mma_k16<ARITHMETIC>(sums[f], {first[w], second[w], first[w + 1], second[w + 1]}, x[f][w], x[f][w + 1]);
  }

  static DEVICE bool holds(int k) { return DEPTH % BATCH == 0 || k < DEPTH; }
};

// The first `batches` that the block will load. One thread asks for one row of one of them.
template <class Part>
DEVICE void prefetch_weights(const Arguments& args, int block, int blocks, int batches) {
  for (int at = threadIdx.x; at < batches * 2 * PAIRS; at += THREADS) {
    const int batch = at / (2 * PAIRS), tile = block + batch / BATCHES * blocks, k = batch % BATCHES * BATCH;
    if (tile < TILES<Part>)
      prefetch_to_l2(Part::weights(args, pair_at<Part>(tile, at / 2 % PAIRS), at % 2) + k, min(BATCH, DEPTH - k) * sizeof(Element));
  }
}

// The block is one of `blocks` that take turns at the part's tiles.
template <class Part>
DEVICE void stream_tiles(const Arguments& args, int64_t first_row, int block, int blocks, int prefetched) {
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int first_k = (warp * SLICES + g % SLICES) * 32 + t * 8;
  const Element* weights[2];
  const auto turn_to = [&](int tile) {
    for (int which = 0; which < 2; ++which) weights[which] = Part::weights(args, pair_at<Part>(tile, g / SLICES), which);
  };
  turn_to(block);
  if (block == 0) Rows::prefetch(args, first_row);
  if (first_row == 0) prefetch_weights<Part>(args, block, blocks, prefetched);
  await_earlier_launches();

  Rows rows(args, first_row);
  Flight flights[UNROLL];
#pragma unroll
  for (int u = 0; u < UNROLL; ++u) flights[u].load(weights, rows, first_k + u * STEP);
  rows.prepare();

  // Two buffers take turns, so one barrier a tile is enough.
  for (int tile = block, turn = 0; tile < TILES<Part>; tile += blocks, turn ^= 1) {
    const int64_t row = first_row + threadIdx.x / 8;
    const int pair = tile * PAIRS + threadIdx.x % 8 / SLICES;
    const bool finishes = threadIdx.x < ENDS && threadIdx.x % SLICES == 0 && row < row_count(args) && pair < Part::COUNT;
    typename Part::template Loads<1> operands;
    if (finishes) operands = Part::template fetch<1>(args, row, pair);

    float sums[FRAGMENTS][4] = {};
#pragma unroll 1
    for (int batch = 0; batch < BATCHES; ++batch) {
      const bool is_last = batch == BATCHES - 1, goes_on = !is_last || tile + blocks < TILES<Part>;
      const int k = first_k + batch * BATCH, next_k = is_last ? first_k : k + BATCH;
      if (is_last && goes_on) turn_to(tile + blocks);
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        flights[u].add_to(sums, rows, k + u * STEP);
        if (goes_on) flights[u].load(weights, rows, next_k + u * STEP);
      }
    }

    Partials& partials = reinterpret_cast<Partials*>(shared_memory<char>() + Rows::SHARED_BYTES)[turn];
#pragma unroll
    for (int i = 0; i < 2 * FRAGMENTS; ++i) {
      const int column = i / 2 * 8 + 2 * t + i % 2;
      if (column % SLICES == g % SLICES && column / SLICES < ROWS)
        partials[warp][column / SLICES * 8 + g] = {sums[i / 2][i % 2], sums[i / 2][2 + i % 2]};
    }
    __syncthreads();  // all warps have their sums of this tile
    if (warp < ceil_div(ENDS, 32)) {
      float totals[2] = {};
#pragma unroll
      for (int other = 0; other < WARPS; ++other) {
        const Pack<float, 2> found = partials[other][threadIdx.x % ENDS];
        totals[0] += found[0], totals[1] += found[1];
      }
      totals[0] = lane_sum<SLICES>(totals[0]), totals[1] = lane_sum<SLICES>(totals[1]);
      if (finishes) Part::finish(args, row, pair, operands, totals);
    }
  }
}

// Each part has blocks of its own, as many as give each of them `turns` tiles.
template <class Part, class... Others>
DEVICE void stream_own_part(const Arguments& args, int64_t first_row, int block, int turns, int prefetched) {
  const int blocks = ceil_div(unsigned(TILES<Part>), turns);
  if constexpr (sizeof...(Others) > 0)
    if (block >= blocks) return stream_own_part<Others...>(args, first_row, block - blocks, turns, prefetched);
  stream_tiles<Part>(args, first_row, block, blocks, prefetched);
}

template <class... Parts>
__global__ void __launch_bounds__(THREADS, MIN_BLOCKS) gemv(const Arguments args, const int blocks, const int turns, const int prefetched) {
  const unsigned group = row_count(args) <= ROWS ? 0 : blockIdx.x / blocks;
  stream_own_part<Parts...>(args, int64_t(group) * ROWS, blockIdx.x - group * blocks, turns, prefetched);
}

template <class... Parts>
Error launch_parts(const Arguments& args, Stream stream) {
  const int turns = ceil_div((TILES<Parts> + ...), BLOCKS * sm_count()), blocks = (ceil_div(TILES<Parts>, turns) + ...);
  const int prefetched = ceil_div(PREFETCH_BYTES / blocks, 2 * PAIRS * min(BATCH, DEPTH) * sizeof(Element));
  const int64_t grid = ceil_div(row_count(args), ROWS) * blocks;
  if (grid >> 31) return "cannot launch: too many rows";
  return grid ? launch_early(gemv<Parts...>, grid, THREADS, SHARED_BYTES, stream, args, blocks, turns, prefetched) : nullptr;
}

// How the pairs of query and key are cut into tiles, and which of those the mask leaves.

// The sizes, as indices.
struct Extents {
  const int batches, heads, queries, keys;

  HOST_DEVICE Extents(const Sizes& sizes) : batches(sizes.batches), heads(sizes.heads), queries(sizes.queries), keys(sizes.keys) {}
  HOST_DEVICE int64_t all_rows() const { return int64_t(batches) * heads * queries; }
  HOST_DEVICE int64_t dense_row(int batch, int head, int query) const { return (int64_t(batch) * heads + head) * queries + query; }
};

// What the launches of a call hand to each other.
struct Workspace {
  Coverage* coverage;  // of each tile, under the mask's tensors
  void* bits;          // of each pair, likewise
  float* log_sum_exp;  // of each row, where a fill is finite
  float* staged;       // what one kernel leaves for the next to finish
  bool is_redo;        // only tasks with a row under the FLOOR run, and they skip no tile
};

// A tile of rows, which meets all keys.
struct Task {
  int batch, head, row;
};

struct KeyTile {
  int key;
  Coverage coverage;
  bool is_last;
};

// The rows of a task are ROWS / HEADS queries of HEADS heads that share their keys: row r is query r / HEADS of head
// r % HEADS. With TABLE, a first launch finds what the mask's tensors leave of each tile. Else each task looks by itself.
// A mask is slow to read in the order of the registers, so that launch also packs it into bits.
template <int ROWS_, int KEYS_, int HEADS_, bool TABLE_>
struct Tiling : Extents {
  static constexpr int ROWS = ROWS_, KEYS = KEYS_, HEADS = HEADS_;
  static constexpr bool TABLE = TABLE_ && Problem::MASK_IS_TENSOR;
  static constexpr int BIT_ROWS = Problem::MASK_BY_QUERY || HEADS > 1 ? ROWS : 8;  // a warp packs 8
  const Arguments& args;

  HOST_DEVICE explicit Tiling(const Arguments& args) : Extents(Problem::sizes(args)), args(args) {}

  HOST_DEVICE int rows() const { return queries * HEADS; }
  HOST_DEVICE int row_tiles() const { return ceil_div(rows(), ROWS); }
  HOST_DEVICE int key_tiles() const { return ceil_div(keys, KEYS); }
  HOST_DEVICE int64_t stacks() const { return int64_t(batches) * (heads / HEADS); }
  HOST_DEVICE int64_t tasks() const { return stacks() * row_tiles(); }

  DEVICE Task task(unsigned stack, int row_tile) const { return {int(stack / (heads / HEADS)), int(stack % (heads / HEADS)) * HEADS, row_tile * ROWS}; }
  DEVICE Span queries_of(const Task& task) const { return {task.row / HEADS, min(task.row + ROWS - 1, rows() - 1) / HEADS}; }
  DEVICE Span keys_of(int tile) const { return {tile * KEYS, min(tile * KEYS + KEYS, keys) - 1}; }

  // The table has only the dimensions that the mask has.
  HOST_DEVICE int table_heads() const { return Problem::MASK_BY_HEAD ? heads / HEADS : 1; }
  HOST_DEVICE int table_row_tiles() const { return Problem::MASK_BY_QUERY ? row_tiles() : 1; }
  HOST_DEVICE int64_t table_size() const {
    return TABLE ? int64_t(Problem::MASK_BY_BATCH ? batches : 1) * table_heads() * table_row_tiles() * key_tiles() : 0;
  }

  DEVICE unsigned table_index(const Task& task, int tile) const {
    const unsigned stack = Problem::MASK_BY_BATCH * task.batch * table_heads() + Problem::MASK_BY_HEAD * task.head / HEADS;
    return (stack * table_row_tiles() + Problem::MASK_BY_QUERY * natural(task.row) / ROWS) * key_tiles() + tile;
  }

  // A bit for each key of a tile that the row shows.
  static constexpr int WORDS = ceil_div(KEYS, 32);
  using Bits = Pack<uint32_t, WORDS <= 2 ? WORDS : round_up(WORDS, 4)>;
  HOST_DEVICE int64_t bits_bytes() const { return table_size() * BIT_ROWS * sizeof(Bits); }

  DEVICE Bits& bits(const Workspace& work, const Task& row, int tile) const {
    return static_cast<Bits*>(work.bits)[int64_t(table_index(row, tile)) * BIT_ROWS + natural(row.row) % BIT_ROWS];
  }

  // Indices past the end repeat the last.
  DEVICE Coverage read_pair(const Task& task, unsigned row, int tile, int key) const {
    const int query = min(int((task.row + row) / HEADS), queries - 1);
    return Problem::coverage_at(args, task.batch, task.head + (task.row + row) % HEADS, query, min(tile * KEYS + key, keys_of(tile).last));
  }

  // A lane's share of what the mask's tensors have in a tile, where that is few rows.
  DEVICE Coverage read_tile(const Task& task, int tile) const {
    const int distinct = min(Problem::MASK_BY_QUERY ? rows() : HEADS, ROWS + HEADS);
    Coverage found{};
    for (int row = 0; row < distinct; row += Problem::MASK_BY_HEAD ? 1 : HEADS)
#pragma unroll
      for (int word = 0; word < WORDS; ++word) found = join(found, read_pair(task, row, tile, 32 * word + threadIdx.x % 32));
    return found;
  }

  // By a whole warp. Lane i gets that of tile first + i * step.
  DEVICE Coverage read_tiles(const Task& task, int first, int step) const {
    unsigned shows = 0, changes = 0;
#pragma unroll 4
    for (int i = 0; i < min(32, ceil_div(key_tiles() - first, step)); ++i) {
      const Coverage found = read_tile(task, first + i * step);
      shows |= unsigned(found != Coverage::none) << i, changes |= unsigned(found != Coverage::all) << i;
    }
    shows = or_of_lanes(shows) >> threadIdx.x % 32, changes = or_of_lanes(changes) >> threadIdx.x % 32;
    return shows % 2 == 0 ? Coverage::none : changes % 2 ? Coverage::partial : Coverage::all;
  }

  // The same under the whole mask.
  DEVICE Coverage coverage(const Workspace& work, const Task& task, int first, int step) const {
    const int tile = first + threadIdx.x % 32 * step;
    const Coverage read = Problem::MASK_IS_TENSOR && !TABLE ? read_tiles(task, first, step) : Coverage::all;
    if (tile >= key_tiles()) return Coverage::none;
    if (Problem::FILL_IS_FINITE && work.is_redo) return Coverage::partial;
    Coverage by_index{};
    for (int h = 0; h < HEADS; ++h) by_index = join(by_index, Problem::coverage(args, task.batch, task.head + h, queries_of(task), keys_of(tile)));
    return under_both(by_index == Coverage::some ? Coverage::partial : by_index, TABLE ? work.coverage[table_index(task, tile)] : read);
  }

  // By a whole warp.
  DEVICE bool is_due(const Workspace& work, const Task& task) const {
    if (!Problem::FILL_IS_FINITE || !work.is_redo) return true;
    bool is_low = false;
#pragma unroll
    for (int first = 0; first < ROWS; first += 32) {
      const int row = min(task.row + min(first + int(threadIdx.x % 32), ROWS - 1), rows() - 1);
      is_low |= work.log_sum_exp[dense_row(task.batch, task.head + row % HEADS, row / HEADS)] <= Problem::FLOOR;
    }
    return any_lane(is_low);
  }
};

template <class Tiles>
constexpr int CLASSIFYING_WARPS = min_of(Tiles::BIT_ROWS / 8, 16);

// A block a tile of the table, and a warp 8 rows at a time.
template <class Tiles>
__global__ void __launch_bounds__(32 * CLASSIFYING_WARPS<Tiles>) classify_tiles(const Arguments args, const Workspace work) {
  constexpr int WARPS = CLASSIFYING_WARPS<Tiles>, WORDS = Tiles::WORDS;
  __shared__ unsigned of_warps[WARPS];
  const Tiles tiles(args);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, tile = blockIdx.x % tiles.key_tiles();
  const unsigned line = blockIdx.x / tiles.key_tiles(), stack = line / tiles.table_row_tiles();
  const Task task{int(stack / tiles.table_heads()), int(stack % tiles.table_heads()) * Tiles::HEADS, int(line % tiles.table_row_tiles()) * Tiles::ROWS};
  await_earlier_launches();
  Coverage found{};
  for (int first = 8 * warp; first < Tiles::BIT_ROWS; first += 8 * WARPS) {
    Coverage pairs[8 * WORDS];
#pragma unroll
    for (int i = 0; i < 8 * WORDS; ++i) found = join(found, pairs[i] = tiles.read_pair(task, first + i / WORDS, tile, i % WORDS * 32 + lane));
    typename Tiles::Bits own{};
#pragma unroll
    for (int i = 0; i < 8 * WORDS; ++i) {
      const unsigned shown = lanes_where(pairs[i] == Coverage::all);
      if (lane == i / WORDS) own[i % WORDS] = shown;
    }
    if (lane < 8) tiles.bits(work, {task.batch, task.head, task.row + first + lane}, tile) = own;
  }
  const unsigned of_warp = or_of_lanes(unsigned(found));
  if (lane == 0) of_warps[warp] = of_warp;
  __syncthreads();
  const Coverage of_block = Coverage(or_of_lanes(of_warps[lane % WARPS]));
  if (threadIdx.x == 0) work.coverage[blockIdx.x] = of_block;
}

// Of every `step`-th key tile from `first` on, those that a task cannot skip. A whole warp walks, and looks at 32 at a time.
template <class Tiles>
struct KeyWalk {
  const Tiles& tiles;
  const Workspace& work;
  const Task task;
  const int step;
  int first;             // lane 0's tile
  Coverage own{};        // of this lane's
  unsigned visible = 0;  // a bit a lane

  DEVICE KeyWalk(const Tiles& tiles, const Workspace& work, const Task& task, int first = 0, int step = 1)
      : tiles(tiles), work(work), task(task), step(step), first(first - 32 * step) {
    look_ahead();
  }

  DEVICE bool is_done() const { return !visible; }

  DEVICE KeyTile next() {
    const int lane = lowest_bit(visible), key = (first + lane * step) * Tiles::KEYS;
    const Coverage coverage = Problem::HAS_MASK ? Coverage(__shfl_sync(WARP, int(own), lane)) : Coverage::all;
    visible &= visible - 1;
    look_ahead();
    return {key, coverage, is_done()};
  }

  DEVICE void look_ahead() {
    while (!visible && (first += 32 * step) < tiles.key_tiles())
      own = tiles.coverage(work, task, first, step), visible = lanes_where(own != Coverage::none);
  }
};

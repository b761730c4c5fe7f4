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
  float* log_sum_exp;  // the problem's own, if it keeps one
  float* staged;       // what one kernel leaves for the next to finish
  bool is_redo;        // only tasks with a row under the FLOOR run, and they skip no tile
};

// A tile of rows, which meets all keys.
struct Task {
  int batch, head, row;
};

struct KeyTile {
  int key;
  bool is_masked, is_last;
};

// The rows of a task are ROWS / HEADS queries of HEADS heads that share their keys: row r is query r / HEADS of head
// r % HEADS. With TABLE, a first launch finds what the mask's tensors leave of each tile. Else each task looks by itself.
template <int ROWS_, int KEYS_, int HEADS_, bool TABLE_>
struct Tiling : Extents {
  static constexpr int ROWS = ROWS_, KEYS = KEYS_, HEADS = HEADS_;
  static constexpr bool TABLE = TABLE_ && Problem::MASK_IS_TENSOR;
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
    return (stack * table_row_tiles() + Problem::MASK_BY_QUERY * task.row / ROWS) * key_tiles() + tile;
  }

  // Reads every STEP-th element that the mask's tensors have in a tile.
  template <int STEP>
  DEVICE Coverage read_mask(const Task& task, int tile, unsigned first) const {
    constexpr unsigned MASK_HEADS = Problem::MASK_BY_HEAD ? HEADS : 1;
    const Span own_queries = queries_of(task), own_keys = keys_of(tile);
    const unsigned count = (Problem::MASK_BY_QUERY ? own_queries.last - own_queries.first + 1 : 1) * MASK_HEADS * KEYS;
    Coverage found{};
#pragma unroll 16
    for (unsigned i = first; i < count; i += STEP) {
      const int key = min(own_keys.first + int(i % KEYS), own_keys.last);
      found = join(found, Problem::coverage_at(args, task.batch, task.head + i / KEYS % MASK_HEADS, own_queries.first + i / KEYS / MASK_HEADS, key));
    }
    return found;
  }

  DEVICE Coverage coverage(const Workspace& work, const Task& task, int tile) const {
    if (Problem::FILL_IS_FINITE && work.is_redo) return Coverage::partial;
    Coverage found{};
    for (int h = 0; h < HEADS; ++h) found = join(found, Problem::coverage(args, task.batch, task.head + h, queries_of(task), keys_of(tile)));
    if (!Problem::MASK_IS_TENSOR || found == Coverage::none) return found;
    return under_both(found, TABLE ? work.coverage[table_index(task, tile)] : read_mask<1>(task, tile, 0));
  }

  // By a whole warp.
  DEVICE bool is_due(const Workspace& work, const Task& task) const {
    if (!Problem::FILL_IS_FINITE || !work.is_redo) return true;
    bool is_low = false;
    for (int row = task.row + threadIdx.x % 32; row < min(task.row + ROWS, rows()); row += 32)
      is_low |= work.log_sum_exp[dense_row(task.batch, task.head + row % HEADS, row / HEADS)] <= Problem::FLOOR;
    return any_lane(is_low);
  }
};

constexpr int CLASSIFYING = 512;

// A block a tile of the table.
template <class Tiles>
__global__ void __launch_bounds__(CLASSIFYING) classify_tiles(const Arguments args, Coverage* table) {
  __shared__ Coverage of_warps[CLASSIFYING / 32];
  const auto of_lanes = [](Coverage own) { return Coverage(any_lane(int(own) & 1) + 2 * any_lane(int(own) & 2)); };
  const Tiles tiles(args);
  const unsigned line = blockIdx.x / tiles.key_tiles(), stack = line / tiles.table_row_tiles();
  const Task task{int(stack / tiles.table_heads()), int(stack % tiles.table_heads()) * Tiles::HEADS, int(line % tiles.table_row_tiles()) * Tiles::ROWS};
  const Coverage of_warp = of_lanes(tiles.template read_mask<CLASSIFYING>(task, blockIdx.x % tiles.key_tiles(), threadIdx.x));
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = of_warp;
  __syncthreads();
  const Coverage of_block = of_lanes(of_warps[threadIdx.x % (CLASSIFYING / 32)]);
  if (threadIdx.x == 0) table[blockIdx.x] = of_block;
}

// Of every `step`-th key tile from `first` on, those that a task cannot skip. A whole warp walks, and looks at 32 at a time.
template <class Tiles>
struct KeyWalk {
  const Tiles& tiles;
  const Workspace& work;
  const Task task;
  const int step;
  int first;                         // lane 0's tile
  unsigned visible = 0, masked = 0;  // a bit a lane

  DEVICE KeyWalk(const Tiles& tiles, const Workspace& work, const Task& task, int first = 0, int step = 1)
      : tiles(tiles), work(work), task(task), step(step), first(first - 32 * step) {
    look_ahead();
  }

  DEVICE bool is_done() const { return !visible; }

  DEVICE KeyTile next() {
    const int lane = lowest_bit(visible), key = (first + lane * step) * Tiles::KEYS;
    const bool is_masked = masked >> lane & 1;
    visible &= visible - 1;
    look_ahead();
    return {key, is_masked, is_done()};
  }

  DEVICE void look_ahead() {
    while (!visible && (first += 32 * step) < tiles.key_tiles()) {
      const int tile = first + threadIdx.x % 32 * step;
      const Coverage coverage = tile < tiles.key_tiles() ? tiles.coverage(work, task, tile) : Coverage::none;
      visible = lanes_where(coverage != Coverage::none), masked = lanes_where(coverage == Coverage::partial);
    }
  }
};

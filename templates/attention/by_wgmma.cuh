// Attention on Hopper, with TMA, wgmma and specialised warps (queue.cuh).
//
// A block stays on its SM and takes task after task. Each consumer has 64 of a task's rows, and sees one stream of key
// tiles: the producer has left out those that the mask hides, and notes which are partly masked and where a task ends.
//
// The tensor cores are kept busy as in FlashAttention-3. A consumer starts Q K^T of one tile together with P V of the tile
// before, and works on the softmax of the first while the second runs. With TURNS, the consumers also start their
// products in turn, so that one's softmax falls beside another's products. The stream runs on across tasks, so the
// pipeline does not drain between them.
template <int CONSUMERS, int KEYS, int STAGES, int Q_STAGES, int CLUSTER, int SECTION, bool TURNS, bool LAZY, bool OPTIMISTIC, bool TABLE, bool Q_IN_REGISTERS, bool LONG_SUMS>
struct ByWgmma {
  static constexpr int THREADS = 128 * (CONSUMERS + 1), BLOCK_ROWS = 64 * CONSUMERS, VALUE_SIZE = Problem::VALUE_SIZE;
  static constexpr int NO_TASK = -1, COVERAGE = 7, LAST = 8;  // in notes. A tile's first key leaves the low bits free.
  using Tiles = Tiling<CLUSTER * BLOCK_ROWS, KEYS, 1, TABLE>;

  struct Shared {
    Queue<SharedTile<BLOCK_ROWS, Problem::HEAD_SIZE>, Q_STAGES, CONSUMERS> q;
    Queue<SharedTile<KEYS, Problem::HEAD_SIZE>, STAGES, CONSUMERS, CLUSTER> k;
    Queue<SharedTile<KEYS, VALUE_SIZE>, STAGES, CONSUMERS, CLUSTER> v;
  };

  // Tasks go by sections of heads, whose K and V stay in L2 meanwhile. Under a causal mask a task's time grows with its
  // rows. So sections go up and down the rows in turn, which gives each block a fair sample, and the last ends on the shortest.
  static DEVICE Task task_at(const Tiles& tiles, unsigned index) {
    const unsigned stacks = tiles.stacks(), row_tiles = tiles.row_tiles(), section = index / (SECTION * row_tiles);
    const unsigned first = section * SECTION, width = stacks % SECTION ? min(unsigned(SECTION), stacks - first) : SECTION;
    const unsigned own = index - first * row_tiles, step = own / width;
    const bool descends = (ceil_div(stacks, SECTION) - section) % 2;
    return tiles.task(first + own % width, descends ? row_tiles - 1 - step : step);
  }

  // A tile of V is needed together with the next of K, and is fetched after it.
  static DEVICE void produce(Shared& shared, const Tiles& tiles, const Workspace& work, const Sources& sources) {
    Cursor<Q_STAGES> q;
    Cursor<STAGES> k, v;
    Task owed{NO_TASK};
    const auto fetch_owed = [&] {
      if (owed.batch != NO_TASK) shared.v.fetch(v, sources.v, owed.batch, owed.head, owed.row, 0);
    };
    for (unsigned index = blockIdx.x; index < tiles.tasks(); index += gridDim.x) {
      const Task task = task_at(tiles, index);
      if (!tiles.is_due(work, task)) continue;
      const int row = task.row + (CLUSTER > 1 ? blockIdx.y * BLOCK_ROWS : 0), head = task.head / Problem::GROUP;
      KeyWalk<Tiles> walk(tiles, work, task);
      shared.q.fetch(q, sources.q, task.batch, task.head, row, 0, {task.batch, task.head, row});
      do {
        const KeyTile tile = walk.is_done() ? KeyTile{0, Coverage::partial, true} : walk.next();  // a task has a tile, if only a hidden one
        shared.k.fetch(k, sources.k, task.batch, head, tile.key, 0, {tile.key + int(tile.coverage) + LAST * tile.is_last});
        fetch_owed();
        owed = {task.batch, head, tile.key};
      } while (!walk.is_done());
    }
    fetch_owed();
    shared.q.announce(q, {NO_TASK});
    shared.k.close(k), shared.v.close(v);
  }

  // In the producer's order.
  static DEVICE void split(Shared& shared) {
    Cursor<Q_STAGES> q;
    Cursor<STAGES> k, v;
    bool is_owed = false;
    for (; shared.q.await_landing(q), shared.q.noted(q, 0) != NO_TASK;) {
      shared.q.split(q);
      for (bool is_last = false; !is_last; is_owed = true) {
        shared.k.await_landing(k);
        is_last = shared.k.noted(k, 0) & LAST;
        shared.k.split(k);
        if (is_owed) shared.v.split(v);
      }
    }
    if (is_owed) shared.v.split(v);
  }

  struct Consumer {
    Shared& shared;
    const Tiles& tiles;
    const Workspace& work;
    const int warpgroup, warp_row = 64 * warpgroup + threadIdx.x % 128 / 32 * 16;
    Cursor<Q_STAGES> q{};
    Cursor<STAGES> k{}, v{};
    Task task{};
    KeyTile tile{};
    Fragments<Problem::HEAD_SIZE, PARTS> queries;
    Fragments<KEYS> weights;
    Sums<VALUE_SIZE> values;
    Softmax<LAZY> softmax;

    DEVICE Consumer(Shared& shared, const Tiles& tiles, const Workspace& work, int warpgroup) : shared(shared), tiles(tiles), work(work), warpgroup(warpgroup) {}

    DEVICE void take_turn() {
      if constexpr (TURNS) sync_threads(1 + warpgroup, 256);
    }

    DEVICE void end_turn() {
      if constexpr (TURNS) arrive_threads(warpgroup == CONSUMERS - 1 ? 1 : 2 + warpgroup, 256);
    }

    // False at the end of the stream.
    DEVICE bool begin_task() {
      shared.q.await_landing(q);
      const int batch = shared.q.noted(q, 0);
      if (batch == NO_TASK) return false;
      task = {batch, shared.q.noted(q, 1), shared.q.noted(q, 2)};
      if constexpr (IS_SPLIT) shared.q.await(q);
      if constexpr (Q_IN_REGISTERS) queries.load(shared.q.tiles[q.stage], warp_row), queries.pin_all();
      return true;
    }

    DEVICE void start_scores(Sums<KEYS>& scores) {
      const auto& keys = shared.k.await(k);
      take_turn();
      if constexpr (Q_IN_REGISTERS) start_product<true, false>(scores, queries, keys);
      else start_product<true, false>(scores, [&](int part, int step) { return shared.q.tiles[q.stage].matrix(part, 64 * warpgroup, 16 * step); }, keys);
    }

    // Returns the scores' factor.
    template <int IN_FLIGHT>
    DEVICE float finish_scores(Sums<KEYS>& scores, bool is_first) {
      const int note = shared.k.noted(k, 0);
      tile = {note & ~(COVERAGE | LAST), Coverage(note & COVERAGE), bool(note & LAST)};
      await_wgmmas<IN_FLIGHT>(), scores.pin_all();
      shared.k.release(k);
      if (Q_IN_REGISTERS ? is_first : tile.is_last) shared.q.release(q);
      if (is_first) softmax = {};
      return apply_score(scores, work, OwnRows<Tiles>(tiles, task, warp_row), tile);
    }

    // Long sums would drift on the tensor cores, so there each tile starts from zero.
    DEVICE void start_values(Sums<VALUE_SIZE>& of_tile) {
      weights.pin_all(), values.pin_all();
      start_product<false, !LONG_SUMS>(LONG_SUMS ? of_tile : values, weights, shared.v.await(v));
    }

    DEVICE void finish_values(Sums<VALUE_SIZE>& of_tile) {
      await_wgmmas<0>(), (LONG_SUMS ? of_tile : values).pin_all();
      shared.v.release(v);
      if constexpr (LONG_SUMS) values.add(of_tile);
    }

    DEVICE void run() {
      if (!begin_task()) return;
      if (warpgroup == CONSUMERS - 1) end_turn();
      {
        Sums<KEYS> scores;
        start_scores(scores);
        end_turn();
        softmax.weigh(scores, finish_scores<0>(scores, true));
        weights.encode(scores), values.clear();
      }
      for (;;) {
        const bool is_first = tile.is_last;
        const Task before = task;
        const Softmax<LAZY> softmax_before = softmax;
        if (is_first && !begin_task()) break;
        Sums<KEYS> scores;
        Sums<VALUE_SIZE> of_tile;
        weights.pin_all(), values.pin_all();
        start_scores(scores), start_values(of_tile);
        end_turn();
        const float factor = finish_scores<1>(scores, is_first);
        Rescaling rescaling;
        if constexpr (OPTIMISTIC) {
          finish_values(of_tile);
          if (softmax.weigh_steadily(scores, factor, weights)) continue;
          rescaling = softmax.weigh(scores, factor);
        } else {
          rescaling = softmax.weigh(scores, factor);
          finish_values(of_tile), scores.pin_all();
        }
        weights.encode(scores);
        if (is_first) store_result(work, OwnRows<Tiles>(tiles, before, warp_row), values, softmax_before), values.clear();
        else rescaling.apply(values);
      }
      Sums<VALUE_SIZE> of_tile;
      start_values(of_tile), finish_values(of_tile);
      store_result(work, OwnRows<Tiles>(tiles, task, warp_row), values, softmax);
      if (warpgroup == 0) take_turn();  // the last that was given
    }
  };

  // A redo hardly ever has a task, and all warps together see that sooner than the producer would.
  static DEVICE bool has_due_task(const Tiles& tiles, const Workspace& work) {
    bool found = false;
    for (unsigned index = blockIdx.x + threadIdx.x / 32 * gridDim.x; index < tiles.tasks(); index += THREADS / 32 * gridDim.x)
      found |= tiles.is_due(work, task_at(tiles, index));
    return __syncthreads_or(found);
  }

  static DEVICE void run(const Arguments& args, const Workspace& work, const Sources& sources) {
    Shared& shared = *aligned_shared_memory<Shared>();
    const Tiles tiles(args);
    if (threadIdx.x == 0) shared.q.open(), shared.k.open(), shared.v.open(), publish_barriers();
    CLUSTER > 1 ? cluster_sync() : __syncthreads();
    await_earlier_launches();
    if (Problem::FILL_IS_FINITE && work.is_redo && !has_due_task(tiles, work)) return;
    specialise<CONSUMERS>([&] { produce(shared, tiles, work, sources); }, [&] { split(shared); },
                          [&](int warpgroup) { Consumer(shared, tiles, work, warpgroup).run(); });
  }

  static int64_t staged_floats(const Tiles&) { return 0; }

  static Error start(const Tiles& tiles, const Workspace& work, Stream stream) {
    Sources sources;
    RETURN_ON_ERROR(sources.describe(tiles.args, BLOCK_ROWS, KEYS / CLUSTER, KEYS / CLUSTER));
    return launch_persistent<ByWgmma, CLUSTER>(tiles.tasks(), tiles.args, work, sources, stream);
  }
};

// Attention on mma.sync, for sm_80 and on, and for decoding on any GPU.
//
// A block takes one task, and each of its warps 16 of the rows. All threads copy tiles of K and V into a ring, STAGES - 1
// tiles ahead of the arithmetic. The heads of a group lie side by side in the rows, so one token still fills some of them,
// and K and V are read once for the group.
//
// Where there are few tasks, SPLIT blocks share each. They take key tiles in turn, so the filled part of a cache is
// shared evenly wherever it ends, and the rest is never read. They then merge their sums: after a barrier if they are a
// cluster, and else in a second launch.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::THREADS) attention_by_mma(const Arguments args, const Workspace work) { Kernel::run(args, work); }

template <class Kernel>
__global__ void __launch_bounds__(Kernel::THREADS) merge_parts(const Arguments args, const Workspace work) {
  const typename Kernel::Tiles tiles(args);
  await_earlier_launches();
  Kernel::merge(tiles, work, Kernel::own_task(tiles));
}

template <int WARPS, int KEYS, int STAGES, int SPLIT, bool IN_CLUSTER, int HEADS, bool TABLE, bool Q_IN_REGISTERS, bool LONG_SUMS>
struct ByMma {
  static constexpr int THREADS = 32 * WARPS, VALUE_SIZE = Problem::VALUE_SIZE;
  static constexpr int PART_FLOATS = VALUE_SIZE + 4;  // a row's sums, and then its top and its total
  using Tiles = Tiling<16 * WARPS, KEYS, HEADS, TABLE>;

  struct Shared {
    SharedTile<Tiles::ROWS, Problem::HEAD_SIZE> q;
    SharedTile<KEYS, Problem::HEAD_SIZE> k[STAGES];
    SharedTile<KEYS, VALUE_SIZE> v[STAGES];
    Barrier landed[STAGES];
  };

  // Row r + s is at start + offset_of(r, s), where s is a literal. Rows from `count` on, and columns from SIZE on, get zeros.
  template <int SIZE, class Tile, class Offset>
  static DEVICE void copy_rows(Tile& tile, const Element* start, int count, Offset offset_of) {
    constexpr int VECTOR = 16 / sizeof(Element), CHUNKS = Tile::COLUMNS / VECTOR, ACROSS = gcd(CHUNKS, 8), DOWN = THREADS / ACROSS;
    const int own_row = threadIdx.x % THREADS / ACROSS, own_chunk = threadIdx.x % ACROSS;
#pragma unroll
    for (int i = 0; i < ceil_div(Tile::ROWS, DOWN); ++i) {
      const int row = i * DOWN + own_row;
      if (Tile::ROWS % DOWN && row >= Tile::ROWS) break;
      const Element* const from = start + offset_of(own_row, i * DOWN) + own_chunk * VECTOR;
#pragma unroll
      for (int first = 0; first < CHUNKS; first += ACROSS) {
        const bool present = row < count && (first + own_chunk) * VECTOR < SIZE;
        stream_async<16>(&tile.as_copied(row, first + own_chunk), present ? from + first * VECTOR : start, present);
      }
    }
  }

  // Later queries first: under a causal mask they take longest.
  static DEVICE Task own_task(const Tiles& tiles) { return tiles.task(blockIdx.x / tiles.row_tiles(), tiles.row_tiles() - 1 - blockIdx.x % tiles.row_tiles()); }

  // With few keys, all is latency: this overlaps the first tile's with the launch before, and with the mask's.
  static DEVICE void prefetch(const Tiles& tiles, const Task& task, int first_key) {
    constexpr int LINE = 128 / sizeof(Element);
    for (int key = first_key + threadIdx.x; key < min(first_key + KEYS, tiles.keys); key += THREADS) {
      for (int i = 0; i < Problem::HEAD_SIZE; i += LINE) prefetch_to_l2(Problem::k(tiles.args).row(task.batch, task.head / Problem::GROUP, key) + i);
      for (int i = 0; i < VALUE_SIZE; i += LINE) prefetch_to_l2(Problem::v(tiles.args).row(task.batch, task.head / Problem::GROUP, key) + i);
    }
  }

  static DEVICE void run(const Arguments& args, const Workspace& work) {
    Shared& shared = *aligned_shared_memory<Shared>();
    const Tiles tiles(args);
    const int warp = threadIdx.x / 32, part = SPLIT > 1 ? blockIdx.y : 0, parts = Problem::FILL_IS_FINITE && work.is_redo ? 1 : SPLIT;
    const Task task = own_task(tiles);
    if (parts > 1) prefetch(tiles, task, part * KEYS);
    if (threadIdx.x < STAGES) shared.landed[threadIdx.x].init(THREADS);
    await_earlier_launches();
    if (!tiles.is_due(work, task)) return;
    __syncthreads();
    const View<const Element> of_q = Problem::q(args), of_k = Problem::k(args), of_v = Problem::v(args);
    copy_rows<Problem::HEAD_SIZE>(shared.q, of_q.row(task.batch, task.head, 0), tiles.rows() - task.row, [&](int r, int s) {
      const unsigned row = task.row + r + s;
      return row % HEADS * of_q.head_stride + row / HEADS * of_q.row_stride;
    });

    KeyWalk<Tiles> walk(tiles, work, task, part, parts);
    Cursor<STAGES> filling, reading;
    const auto fetch = [&]() -> KeyTile {
      if (walk.is_done()) return {-1};
      const KeyTile tile = walk.next();
      const int head = task.head / Problem::GROUP, count = tiles.keys % KEYS ? tiles.keys - tile.key : KEYS;
      const auto apart = [](int64_t stride) { return [=](int r, int s) { return r * stride + s * stride; }; };
      copy_rows<Problem::HEAD_SIZE>(shared.k[filling.stage], of_k.row(task.batch, head, tile.key), count, apart(of_k.row_stride));
      copy_rows<VALUE_SIZE>(shared.v[filling.stage], of_v.row(task.batch, head, tile.key), count, apart(of_v.row_stride));
      shared.landed[filling.stage].arrive_after_copies();
      filling.advance();
      return tile;
    };
    KeyTile ahead[STAGES];
#pragma unroll 1
    for (int i = 1; i < STAGES; ++i) shift_in(ahead, fetch());

    const OwnRows<Tiles> rows(tiles, task, 16 * warp);
    Fragments<Problem::HEAD_SIZE, PARTS> q;
    Sums<VALUE_SIZE> values;
    Softmax<false> softmax;
    values.clear();
    for (bool is_first = true; ahead[1].key >= 0; is_first = false, reading.advance()) {
      __syncthreads();  // all have done with the stage that is filled next
      shift_in(ahead, fetch());
      shared.landed[reading.stage].wait(reading.parity);
      auto& k = shared.k[reading.stage];
      auto& v = shared.v[reading.stage];
      if constexpr (IS_SPLIT) {
        if (is_first) shared.q.template split<WARPS>(warp);
        k.template split<WARPS>(warp), v.template split<WARPS>(warp);
        __syncthreads();  // and all of this one is split
      }
      if (Q_IN_REGISTERS && is_first) q.load(shared.q, 16 * warp);

      Sums<KEYS> scores;
      scores.clear();
      add_product<true>(scores, [&](int of, int step) { return Q_IN_REGISTERS ? q(of, step) : shared.q.square(of, 16 * warp, 16 * step); }, k);
      softmax.weigh(scores, apply_score(scores, work, rows, ahead[0])).apply(values);
      Fragments<KEYS> weights;
      weights.encode(scores);
      if constexpr (LONG_SUMS) {
        Sums<VALUE_SIZE> of_tile;
        of_tile.clear();
        add_product<false>(of_tile, weights, v);
        values.add(of_tile);
      } else {
        add_product<false>(values, weights, v);
      }
    }
    await_copies();  // of Q, where no tile was visible

    if (parts == 1) store_result(work, rows, values, softmax);
    else store_part(work, rows, values, softmax);
    if (IN_CLUSTER && parts > 1) cluster_sync(), merge(tiles, work, task);
  }

  static DEVICE void store_part(const Workspace& work, const OwnRows<Tiles>& rows, const Sums<VALUE_SIZE>& values, const Softmax<false>& softmax) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float* const to = work.staged + (rows.dense(h) * SPLIT + blockIdx.y) * PART_FLOATS;
      store_row(to, values, h, 1.f, VALUE_SIZE, rows.exists(h));
      store_global_if<2>(rows.exists(h) && threadIdx.x % 4 == 0, to + VALUE_SIZE, {softmax.top[h], softmax.total(h)});
    }
  }

  static DEVICE void shift_in(KeyTile (&queue)[STAGES], const KeyTile& newest) {
#pragma unroll
    for (int i = 1; i < STAGES; ++i) queue[i - 1] = queue[i];
    queue[STAGES - 1] = newest;
  }

  // Four columns of a row take LANES lanes, each of which reads some of the parts.
  static constexpr int LANES = gcd(SPLIT, 8), ROW_LANES = VALUE_SIZE / 4 * LANES;

  // By whole warps of the SPLIT blocks that a task has.
  static DEVICE void merge(const Tiles& tiles, const Workspace& work, const Task& task) {
    const int lanes = min(Tiles::ROWS, tiles.rows() - task.row) * ROW_LANES;
    for (int first = blockIdx.y * THREADS + threadIdx.x / 32 * 32; first < lanes; first += SPLIT * THREADS) {
      const unsigned own = first + threadIdx.x % 32, row = task.row + min(int(own), lanes - 1) / ROW_LANES, column = own % ROW_LANES / LANES * 4;
      const int64_t dense = tiles.dense_row(task.batch, task.head + row % HEADS, row / HEADS);
      Pack<float, 4> of_parts[SPLIT / LANES];
      Pack<float, 2> statistics[SPLIT / LANES];
      float top = -INFINITY, total = 0.f, sums[4] = {};
#pragma unroll
      for (int i = 0; i < SPLIT / LANES; ++i) {
        const float* const from = work.staged + (dense * SPLIT + i * LANES + own % LANES) * PART_FLOATS;
        of_parts[i] = load<4>(from + column), statistics[i] = load<2>(from + VALUE_SIZE);
        top = fmaxf(top, statistics[i][0]);
      }
#pragma unroll
      for (int distance = 1; distance < LANES; distance *= 2) top = fmaxf(top, __shfl_xor_sync(WARP, top, distance));
#pragma unroll
      for (int i = 0; i < SPLIT / LANES; ++i) {
        const float weight = Problem::SOFTMAX ? exp_approx(statistics[i][0] - base_of(top)) : 1.f;
        total += weight * statistics[i][1];
#pragma unroll
        for (int e = 0; e < 4; ++e) sums[e] += weight * of_parts[i][e];
      }
      total = lane_sum<LANES>(total);
#pragma unroll
      for (int e = 0; e < 4; ++e) sums[e] = lane_sum<LANES>(sums[e]) * normaliser(total);
      const bool stores = own % LANES == 0 && int(own) < lanes;
      store_global_if<4>(stores, Problem::out(tiles.args).row(task.batch, task.head + row % HEADS, row / HEADS) + column, sums);
      if (stores && column == 0) keep_statistics(tiles, work, task.batch, task.head + row % HEADS, row / HEADS, top, total);
    }
  }

  static int64_t staged_floats(const Tiles& tiles) { return SPLIT > 1 ? tiles.all_rows() * SPLIT * PART_FLOATS : 0; }

  static Error start(const Tiles& tiles, const Workspace& work, Stream stream) {
    if (tiles.tasks() >> 31) return "cannot launch: an attention has too many tiles";
    const dim3 grid(tiles.tasks(), work.is_redo ? 1 : SPLIT);
    if (IN_CLUSTER && grid.y > 1) return launch_early<SPLIT>(attention_by_mma<ByMma>, grid, THREADS, sizeof(Shared), stream, tiles.args, work);
    RETURN_ON_ERROR(launch_early(attention_by_mma<ByMma>, grid, THREADS, sizeof(Shared), stream, tiles.args, work));
    if constexpr (SPLIT > 1 && !IN_CLUSTER)
      if (grid.y > 1) return launch_early(merge_parts<ByMma>, grid, THREADS, 0, stream, tiles.args, work);
    return nullptr;
  }
};

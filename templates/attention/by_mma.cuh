// Attention on mma.sync, for sm_80 and on, and for decoding on any GPU.
//
// A block takes one task, and each of its warps 16 of the rows. All threads copy tiles of K and V into a ring, STAGES - 1
// tiles ahead of the arithmetic. The heads of a group lie side by side in the rows, so one token still fills some of them,
// and K and V are read once for the group.
//
// Where there are few tasks, SPLIT blocks share each. They take key tiles in turn, so the filled part of a cache is
// shared evenly wherever it ends, and the rest is never read. `merge_parts` then joins their sums.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::THREADS) attention_by_mma(const Arguments args, const Workspace work) { Kernel::run(args, work); }

template <class Kernel>
__global__ void __launch_bounds__(Kernel::MERGING) merge_parts(const Arguments args, const Workspace work) { Kernel::merge(args, work); }

template <int WARPS, int KEYS, int STAGES, int SPLIT, int HEADS, bool TABLE, bool Q_IN_REGISTERS, bool LONG_SUMS>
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

  // Rows from `count` on, and columns from SIZE on, get zeros.
  template <int SIZE, class Tile, class RowAt>
  static DEVICE void copy_rows(Tile& tile, int count, RowAt row_at) {
    constexpr int VECTOR = 16 / sizeof(Element), CHUNKS = Tile::COLUMNS / VECTOR, ACROSS = gcd(CHUNKS, 8), DOWN = THREADS / ACROSS;
#pragma unroll
    for (int i = 0; i < ceil_div(Tile::ROWS, DOWN); ++i) {
      const int row = i * DOWN + threadIdx.x / ACROSS;
      if (Tile::ROWS % DOWN && row >= Tile::ROWS) break;
      const Element* const from = row_at(min(row, count - 1));
#pragma unroll
      for (int first = 0; first < CHUNKS; first += ACROSS) {
        const int chunk = first + threadIdx.x % ACROSS;
        const bool is_inside = chunk * VECTOR < SIZE;
        stream_async<16>(&tile.as_copied(row, chunk), from + is_inside * chunk * VECTOR, is_inside && row < count);
      }
    }
  }

  static DEVICE void run(const Arguments& args, const Workspace& work) {
    Shared& shared = *aligned_shared_memory<Shared>();
    const Tiles tiles(args);
    const int warp = threadIdx.x / 32, parts = Problem::FILL_IS_FINITE && work.is_redo ? 1 : SPLIT;
    const unsigned part = blockIdx.x % parts, index = blockIdx.x / parts;
    // Later queries first: under a causal mask they take longest.
    const Task task = tiles.task(index / tiles.row_tiles(), tiles.row_tiles() - 1 - index % tiles.row_tiles());
    if (!tiles.is_due(work, task)) return;
    if (threadIdx.x < STAGES) shared.landed[threadIdx.x].init(THREADS);
    __syncthreads();
    copy_rows<Problem::HEAD_SIZE>(shared.q, tiles.rows() - task.row, [&](int row) {
      return Problem::q(args).row(task.batch, task.head + natural(task.row + row) % HEADS, natural(task.row + row) / HEADS);
    });

    KeyWalk<Tiles> walk(tiles, work, task, part, parts);
    Cursor<STAGES> filling, reading;
    const auto fetch = [&]() -> KeyTile {
      if (walk.is_done()) return {-1};
      const KeyTile tile = walk.next();
      const int head = task.head / Problem::GROUP, count = tiles.keys % KEYS ? tiles.keys - tile.key : KEYS;
      copy_rows<Problem::HEAD_SIZE>(shared.k[filling.stage], count, [&](int row) { return Problem::k(args).row(task.batch, head, tile.key + row); });
      copy_rows<VALUE_SIZE>(shared.v[filling.stage], count, [&](int row) { return Problem::v(args).row(task.batch, head, tile.key + row); });
      shared.landed[filling.stage].arrive_after_copies();
      filling.advance();
      return tile;
    };
    KeyTile ahead[STAGES];
#pragma unroll 1
    for (int i = 1; i < STAGES; ++i) shift_in(ahead, fetch());

    const OwnRows<Tiles> rows(tiles, task, 16 * warp);
    Fragments<Problem::HEAD_SIZE> q;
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
      softmax.weigh(scores, apply_score(scores, rows, ahead[0])).apply(values);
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

    if (parts == 1) return store_result(work, rows, values, softmax);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float* const to = work.staged + (rows.dense(h) * SPLIT + part) * PART_FLOATS;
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
  static constexpr int MERGING = 128, LANES = gcd(SPLIT, 8);

  static DEVICE void merge(const Arguments& args, const Workspace& work) {
    const Extents sizes(Problem::sizes(args));
    const int64_t own = (int64_t(blockIdx.x) * MERGING + threadIdx.x) / LANES, row = min(own / (VALUE_SIZE / 4), sizes.all_rows() - 1);
    const int column = own % (VALUE_SIZE / 4) * 4;
    Pack<float, 4> of_parts[SPLIT / LANES];
    Pack<float, 2> statistics[SPLIT / LANES];
    float top = -INFINITY, total = 0.f, sums[4] = {};
#pragma unroll
    for (int i = 0; i < SPLIT / LANES; ++i) {
      const float* const from = work.staged + (row * SPLIT + i * LANES + threadIdx.x % LANES) * PART_FLOATS;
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
    if (threadIdx.x % LANES || own / (VALUE_SIZE / 4) > row) return;
    const unsigned stack = row / sizes.queries;
    store_global<4>(Problem::out(args).row(stack / sizes.heads, stack % sizes.heads, row % sizes.queries) + column, sums);
    if (column == 0) keep_log_sum_exp(work, row, top, total);
  }

  static int64_t staged_floats(const Tiles& tiles) { return SPLIT > 1 ? tiles.all_rows() * SPLIT * PART_FLOATS : 0; }

  static Error start(const Tiles& tiles, const Workspace& work, Stream stream) {
    const int parts = work.is_redo ? 1 : SPLIT;
    if (tiles.tasks() * parts >> 31) return "cannot launch: an attention has too many tiles";
    RETURN_ON_ERROR(launch(attention_by_mma<ByMma>, dim3(tiles.tasks() * parts), THREADS, sizeof(Shared), stream, tiles.args, work));
    if constexpr (SPLIT > 1)
      if (parts > 1) return launch(merge_parts<ByMma>, dim3(ceil_div(tiles.all_rows() * (VALUE_SIZE / 4) * LANES, MERGING)), MERGING, 0, stream, tiles.args, work);
    return nullptr;
  }
};

// Attention on Hopper for heads that are too wide for a row's sums to fit in registers.
//
// One kernel would have to compute the scores again for each slice of V's columns. So a first launch stores them, and a
// second takes one slice a task. Each thread of the second reads just what the same thread of the first has written, so
// the scores lie in the order of the registers, and never go through shared memory. No tile is skipped.
template <int KEYS, int STAGES, int COLUMNS, bool LONG_SUMS>
struct Wide {
  static constexpr int CONSUMERS = 2, CONSUMING = 128 * CONSUMERS;
  static constexpr int DEPTH = 128 / sizeof(Element);  // terms of either product in one stage
  using Tiles = Tiling<64 * CONSUMERS, KEYS, 1, false>;

  static DEVICE Task task_at(const Tiles& tiles, unsigned index) { return tiles.task(index / tiles.row_tiles(), index % tiles.row_tiles()); }

  // A thread's four scores of the first 8 keys. Those of the next 8 lie CONSUMING on.
  static DEVICE Pack<float, 4>* own_scores(const Tiles& tiles, const Workspace& work, int64_t task) {
    return reinterpret_cast<Pack<float, 4>*>(work.staged) + task * tiles.key_tiles() * (KEYS / 8) * CONSUMING + threadIdx.x;
  }

  struct Scoring {
    static constexpr int THREADS = CONSUMING + 128, STEPS = ceil_div(Problem::HEAD_SIZE, DEPTH);

    struct Shared {
      Queue<SharedTile<Tiles::ROWS, DEPTH>, STAGES, CONSUMERS> q;
      Queue<SharedTile<KEYS, DEPTH>, STAGES, CONSUMERS> k;
    };

    static HOST_DEVICE int64_t units(const Tiles& tiles) { return tiles.tasks() * tiles.key_tiles(); }

    static DEVICE void run(const Arguments& args, const Workspace& work, const Sources& sources) {
      Shared& shared = *aligned_shared_memory<Shared>();
      const Tiles tiles(args);
      Cursor<STAGES> q, k;
      const auto for_each_unit = [&](auto visit) {
        for (unsigned unit = blockIdx.x; unit < units(tiles); unit += gridDim.x) visit(unit / tiles.key_tiles(), int(unit % tiles.key_tiles()) * KEYS);
      };
      const auto produce = [&](unsigned index, int key) {
        const Task task = task_at(tiles, index);
#pragma unroll 1
        for (int step = 0; step < STEPS; ++step) {
          shared.q.fetch(q, sources.q, task.batch, task.head, task.row, step * DEPTH);
          shared.k.fetch(k, sources.k, task.batch, task.head / Problem::GROUP, key, step * DEPTH);
        }
      };
      const auto split = [&](unsigned, int) {
#pragma unroll 1
        for (int step = 0; step < STEPS; ++step) shared.q.split(q), shared.k.split(k);
      };
      const auto consume = [&](int warpgroup, unsigned index, int key) {
        Sums<KEYS> scores;
        scores.clear(), scores.pin_all();
        Cursor<STAGES> next = k;
#pragma unroll 1
        for (int step = 0; step < STEPS; ++step, next.advance()) {
          const auto& queries = shared.q.await(next);
          start_product<true, true>(scores, [&](int part, int i) { return queries.matrix(part, 64 * warpgroup, 16 * i); }, shared.k.await(next));
          await_wgmmas<1>();
          if (step) shared.q.release(q), shared.k.release(k);
        }
        await_wgmmas<0>(), scores.pin_all();
        shared.q.release(q), shared.k.release(k);
        const float factor = apply_score(scores, work, OwnRows<Tiles>(tiles, task_at(tiles, index), threadIdx.x / 32 * 16), {key, Coverage::partial});
        scores.scale_rows({factor, factor});
        Pack<float, 4>* const to = own_scores(tiles, work, index) + key / 8 * CONSUMING;
#pragma unroll
        for (int j = 0; j < KEYS / 8; ++j) store_global<4>(to[j * CONSUMING].values, scores.at[j]);
      };
      if (threadIdx.x == 0) shared.q.open(), shared.k.open(), publish_barriers();
      __syncthreads();
      await_earlier_launches();
      specialise<CONSUMERS>([&] { for_each_unit(produce); }, [&] { for_each_unit(split); },
                            [&](int warpgroup) { for_each_unit([&](unsigned index, int key) { consume(warpgroup, index, key); }); });
    }
  };

  struct Summing {
    static constexpr int THREADS = CONSUMING + 128, SLICES = ceil_div(Problem::VALUE_SIZE, COLUMNS);
    using Shared = Queue<SharedTile<DEPTH, COLUMNS>, STAGES, CONSUMERS>;

    static HOST_DEVICE int64_t units(const Tiles& tiles) { return tiles.tasks() * SLICES; }

    static DEVICE void run(const Arguments& args, const Workspace& work, const Sources& sources) {
      Shared& queue = *aligned_shared_memory<Shared>();
      const Tiles tiles(args);
      Cursor<STAGES> v;
      const auto for_each_unit = [&](auto visit) {
        for (unsigned unit = blockIdx.x; unit < units(tiles); unit += gridDim.x) visit(unit / SLICES, int(unit % SLICES) * COLUMNS);
      };
      const auto produce = [&](unsigned index, int column) {
        const Task task = task_at(tiles, index);
#pragma unroll 1
        for (int key = 0; key < tiles.keys; key += DEPTH) queue.fetch(v, sources.v, task.batch, task.head / Problem::GROUP, key, column);
      };
      const auto split = [&](unsigned, int) {
#pragma unroll 1
        for (int key = 0; key < tiles.keys; key += DEPTH) queue.split(v);
      };
      const auto consume = [&](unsigned index, int column) {
        Sums<DEPTH> scores;
        const auto load_scores = [&, from = own_scores(tiles, work, index)](int key) {
#pragma unroll
          for (int j = 0; j < DEPTH / 8; ++j) {
            const Pack<float, 4> four = from[(key / 8 + j) * CONSUMING];
            memcpy(scores.at[j], &four, sizeof four);
          }
        };
        Softmax<true> softmax;
        Sums<COLUMNS> values;
        values.clear(), load_scores(0);
#pragma unroll 1
        for (int key = 0; key < tiles.keys; key += DEPTH) {
          softmax.weigh(scores, 1.f).apply(values);
          Fragments<DEPTH> weights;
          weights.encode(scores), weights.pin_all(), values.pin_all();
          if (key + DEPTH < tiles.keys) load_scores(key + DEPTH);
          Sums<COLUMNS> of_tile;
          start_product<false, !LONG_SUMS>(LONG_SUMS ? of_tile : values, weights, queue.await(v));
          await_wgmmas<0>(), (LONG_SUMS ? of_tile : values).pin_all();
          queue.release(v);
          if constexpr (LONG_SUMS) values.add(of_tile);
        }
        store_result(work, OwnRows<Tiles>(tiles, task_at(tiles, index), threadIdx.x / 32 * 16), values, softmax, column);
      };
      if (threadIdx.x == 0) queue.open(), publish_barriers();
      __syncthreads();
      await_earlier_launches();
      specialise<CONSUMERS>([&] { for_each_unit(produce); }, [&] { for_each_unit(split); }, [&](int) { for_each_unit(consume); });
    }
  };

  static int64_t staged_floats(const Tiles& tiles) { return Scoring::units(tiles) * Tiles::ROWS * KEYS; }

  static Error start(const Tiles& tiles, const Workspace& work, Stream stream) {
    Sources sources;
    RETURN_ON_ERROR(sources.describe(tiles.args, Tiles::ROWS, KEYS, DEPTH));
    RETURN_ON_ERROR(launch_persistent<Scoring>(Scoring::units(tiles), tiles.args, work, sources, stream));
    return launch_persistent<Summing>(Summing::units(tiles), tiles.args, work, sources, stream);
  }
};

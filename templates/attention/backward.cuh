// Attention's backward on Hopper, in the manner of FlashAttention-3. With P = exp(score - log-sum-exp):
//
//   dV = P^T dO      dS = P * slope * (dO V^T - rowsum(dO * O))      dK = dS^T Q      dQ = dS K
//
// A block stays on its SM and draws task after task. A task is a tile of keys, whose K and V stay in shared memory and
// whose dK and dV stay in registers, while Q and dO stream past in steps: each tile of queries that the mask leaves, for
// each head that adds to the same dK. A consumer has 64 of the keys, and computes its tiles transposed, so that P^T and
// dS^T are left operands as they lie in its registers. Only dQ needs the keys of all consumers. So dS also goes through
// shared memory, and each 64 x 64 piece of dQ is computed by one consumer and added to float32 sums in L2.
//
// A consumer always has a product running beside its other work. Those in brackets are of the step before:
//
//   in turn       tensor cores   (dK, dQ)   K Q^T            V dO^T     dV
//                 its warps                 (adds dQ)        P          dS
//   interleaved   tensor cores   K Q^T      (dK), V dO^T     (dQ)       dV
//                 its warps                 P                dS         (adds dQ)
template <int CONSUMERS, int SLICES, int QUERIES, int STAGES, int KEY_STAGES, int SECTION, int SHARES, bool BULK, bool INTERLEAVED, bool KEYS_IN_REGISTERS, int KEPT>
struct Backward {
  static constexpr int THREADS = 128 * (CONSUMERS + 1), KEYS = 64 * CONSUMERS / SLICES, HEADS = Problem::SUMMED_HEADS;
  static constexpr int HEAD_SIZE = Problem::HEAD_SIZE, VALUE_SIZE = Problem::VALUE_SIZE, DO_STAGES = STAGES > 2 ? STAGES - 1 : 2;
  static constexpr int NO_TASK = -1, COVERAGE = 7, LAST = 8, STEP = 16;  // in notes
  using Tiles = Tiling<QUERIES, KEYS, 1, true>;
  using Rows = QueryRows<Tiles, SHARES ? SHARES : 1>;
  using Work = typename Rows::Work;
  using Piece = typename Rows::Piece;
  static constexpr int PIECES = Rows::PIECES;

  struct Shared {
    SharedTile<KEYS, QUERIES> d_scores[2];
    Queue<SharedTile<KEYS, HEAD_SIZE>, KEY_STAGES, CONSUMERS> k;
    Queue<SharedTile<KEYS, VALUE_SIZE>, KEY_STAGES, CONSUMERS> v;
    Queue<SharedTile<QUERIES, HEAD_SIZE>, STAGES, CONSUMERS> q;
    Queue<SharedTile<QUERIES, VALUE_SIZE>, DO_STAGES, CONSUMERS> d_out;
    typename Rows::Statistics statistics[STAGES];  // they come and go with Q
    Piece staged[BULK ? 4 * CONSUMERS : 1];
    Barrier has_d_scores[2];
  };

  struct Maps : Sources {
    Source d_out;
  };

  // A task's steps, for KeyWalk to take as its tiles. Step s is query tile s / HEADS of head s % HEADS.
  struct Steps {
    static constexpr int KEYS = STEP;
    const Tiles& tiles;
    const Work& work;

    DEVICE int key_tiles() const { return tiles.row_tiles() * HEADS; }

    DEVICE Coverage coverage(const Workspace&, const Task& task, int first, int) const {
      const unsigned step = first + threadIdx.x % 32, tile = natural(task.row) / Tiles::KEYS;
      if (step >= key_tiles()) return Coverage::none;
      const Task rows{task.batch, int(task.head + step % HEADS), int(step / HEADS * QUERIES)};
      if (Problem::HAS_MASK && work.has_hidden_row[Rows::index(tiles, rows)]) return Coverage::partial;
      const Coverage by_index = Problem::coverage(tiles.args, rows.batch, rows.head, tiles.queries_of(rows), tiles.keys_of(tile));
      return under_both(by_index, Tiles::TABLE ? work.coverage[tiles.table_index(rows, tile)] : Coverage::all);
    }
  };

  // With SHARES, a unit is every key tile that adds to one copy of dQ's sums, and else it is one tile.
  static HOST_DEVICE int64_t stacks(const Tiles& tiles) { return tiles.stacks() / HEADS; }
  static HOST_DEVICE int units_in_stack(const Tiles& tiles) { return SHARES ? SHARES : tiles.key_tiles(); }

  // Units go by sections of heads, whose Q, dO and dQ stay in L2 meanwhile. The first keys come first, since under a
  // causal mask they take longest. So does a section that is not full.
  static DEVICE Task unit_at(const Tiles& tiles, unsigned index) {
    const unsigned units = units_in_stack(tiles), odd = stacks(tiles) % SECTION, heads = tiles.heads / HEADS;
    const bool is_odd = index < odd * units;
    const unsigned first = is_odd ? 0 : odd + (index - odd * units) / (SECTION * units) * SECTION, width = is_odd ? odd : SECTION;
    const unsigned own = index - first * units, stack = first + own % width;
    return {int(stack / heads), int(stack % heads * HEADS), int(own / width)};
  }

  // The first step goes ahead of V and K, whose places are the last to become free.
  static DEVICE void produce(Shared& shared, const Tiles& tiles, const Work& work, const Maps& maps) {
    Cursor<KEY_STAGES> k, v;
    Cursor<STAGES> q;
    Cursor<DO_STAGES> d_out;
    const Steps steps{tiles, work};
    const auto fetch_task = [&](const Task& task, int share) {
      KeyWalk<Steps> walk(steps, work, task);
      for (bool is_first = true; is_first || !walk.is_done(); is_first = false) {
        const KeyTile next = walk.is_done() ? KeyTile{0, Coverage::partial, true} : walk.next();  // a task has a step, if only a hidden one
        const Task rows = rows_at(task, next.key);
        shared.q.fetch(q, maps.q, rows.batch, rows.head, rows.row, 0, {next.key + int(next.coverage) + LAST * next.is_last},
                       &shared.statistics[q.stage], work.statistics + Rows::index(tiles, rows));
        shared.d_out.fetch(d_out, maps.d_out, rows.batch, rows.head, rows.row, 0);
        if (!is_first) continue;
        shared.v.fetch(v, maps.v, task.batch, task.head / Problem::GROUP, task.row, 0);
        shared.k.fetch(k, maps.k, task.batch, task.head / Problem::GROUP, task.row, 0, {task.batch, task.head, task.row, share});
      }
    };
    for (unsigned index = blockIdx.x; index < stacks(tiles) * units_in_stack(tiles);) {
      const Task unit = unit_at(tiles, index);
      if constexpr (!SHARES) fetch_task({unit.batch, unit.head, unit.row * KEYS}, 0);
      else  // to and fro, which evens out a causal mask
        for (int tile = unit.row; tile < tiles.key_tiles(); tile += 2 * (SHARES - tile % SHARES) - 1) fetch_task({unit.batch, unit.head, tile * KEYS}, unit.row);
      index = gridDim.x + __shfl_sync(WARP, threadIdx.x % 32 ? 0 : atomicAdd(work.drawn, 1u), 0);
    }
    shared.k.announce(k, {NO_TASK});
  }

  static DEVICE Task rows_at(const Task& task, unsigned note) { return {task.batch, int(task.head + note / STEP % HEADS), int(note / STEP / HEADS * QUERIES)}; }

  struct Consumer {
    Shared& shared;
    const Tiles& tiles;
    const Work& work;
    const int warp, warpgroup = natural(warp) / 4, slice = natural(warpgroup) % SLICES;
    const int first_key = natural(warpgroup) / SLICES * 64, warp_key = first_key + natural(warp) % 4 * 16;
    Cursor<KEY_STAGES> k{};
    Cursor<STAGES> q{};
    Cursor<DO_STAGES> d_out{};
    Cursor<2> stored{};
    Task task{};
    int share = 0, note = 0;
    Fragments<HEAD_SIZE, 1> keys;
    Fragments<VALUE_SIZE, 1> values;
    Fragments<QUERIES, 1> weights, d_scores;
    Sums<HEAD_SIZE / SLICES> dk;
    Sums<VALUE_SIZE / SLICES> dv;

    DEVICE Consumer(Shared& shared, const Tiles& tiles, const Work& work, int warp) : shared(shared), tiles(tiles), work(work), warp(warp) {}

    // False at the end of the stream.
    DEVICE bool begin_task() {
      shared.k.await(k);
      const int batch = shared.k.noted(k, 0);
      if (batch == NO_TASK) return false;
      task = {batch, shared.k.noted(k, 1), shared.k.noted(k, 2)}, share = SHARES ? shared.k.noted(k, 3) : 0;
      shared.v.await(k);
      if constexpr (KEYS_IN_REGISTERS) keys.load(shared.k.tiles[k.stage], warp_key), values.load(shared.v.tiles[k.stage], warp_key), keys.pin_all(), values.pin_all();
      dk.clear(), dv.clear();
      return true;
    }

    // K Q^T or V dO^T.
    template <class Held, class Left, class Right>
    DEVICE void start_by_key(Sums<QUERIES>& sums, const Held& held, const Left& left, const Right& right) {
      const int row = afresh(first_key);  // or each step's descriptor would be held in registers
      if constexpr (KEYS_IN_REGISTERS) start_product<true, false>(sums, held, right);
      else start_product<true, false>(sums, [&](int part, int step) { return left.matrix(part, row, 16 * step); }, right);
    }

    DEVICE void start_dq(Sums<Rows::WIDTH>& dq, unsigned piece) {
      const auto& left = shared.d_scores[stored.stage];
      start_product<false, false, false>(dq, [&](int part, int step) { return left.matrix(part, 16 * step, piece / Rows::PANELS * 64); },
                                         columns_of(shared.k.tiles[k.stage], piece % Rows::PANELS * 64));
    }

    DEVICE void add_dq(Sums<Rows::WIDTH>& dq, int piece, int step) {
      Piece& sums = Rows::sums(tiles, work, share, Rows::index(tiles, rows_at(task, step)))[4 * piece + natural(warp) % 4];
      const int lane = threadIdx.x % 32;
      dq.pin_all();
      if constexpr (BULK) await_bulk_additions<!SHARES>(), __syncwarp();
#pragma unroll
      for (int j = 0; j < Rows::WIDTH / 8; ++j) {
        if constexpr (BULK) shared.staged[warp][j][lane] = {dq.at[j][0], dq.at[j][1], dq.at[j][2], dq.at[j][3]};
        else add_to_global(&sums[j][lane][0], dq.at[j]);
      }
      if constexpr (BULK) fence_async_proxy(), __syncwarp(), add_bulk(&sums, &shared.staged[warp], sizeof(Piece));
    }

    DEVICE void start_scores(Sums<QUERIES>& s, const Cursor<STAGES>& at) { start_by_key(s, keys, shared.k.tiles[k.stage], shared.q.await(at)); }
    DEVICE void start_d_weights(Sums<QUERIES>& d_weights) { start_by_key(d_weights, values, shared.v.tiles[k.stage], shared.d_out.await(d_out)); }
    DEVICE void start_dv() { dv.pin_all(), start_product<false, true>(dv, weights, columns_of(shared.d_out.tiles[d_out.stage], slice * dv.COLUMNS)); }
    DEVICE void finish_dv() { await_wgmmas<0>(), dv.pin_all(), weights.pin_all(), shared.d_out.release(d_out); }
    DEVICE void start_dk() { start_product<false, true>(dk, d_scores, columns_of(shared.q.tiles[q.stage], slice * dk.COLUMNS)); }

    template <int IN_FLIGHT>
    DEVICE void finish_dk() { await_wgmmas<IN_FLIGHT>(), dk.pin_all(), d_scores.pin_all(), shared.q.release(q); }

    template <int IN_FLIGHT>
    DEVICE void weigh(Sums<QUERIES>& s, const Cursor<STAGES>& at) {
      note = shared.q.noted(at, 0);
      await_wgmmas<IN_FLIGHT>(), s.pin_all();
      const bool is_whole = (!Problem::HAS_MASK || Coverage(note & COVERAGE) == Coverage::all) && (tiles.keys % KEYS == 0 || task.row + KEYS <= tiles.keys);
      if (is_whole) shared.statistics[at.stage].template weigh<false>(tiles, rows_at(task, note), task.row + warp_key, s, weights);
      else shared.statistics[at.stage].template weigh<true>(tiles, rows_at(task, note), task.row + afresh(warp_key), s, weights);
    }

    DEVICE void store_d_scores(const Sums<QUERIES>& s, Sums<QUERIES>& d_weights) {
      d_weights.pin_all();
      shared.statistics[q.stage].through_softmax(s, d_weights, d_scores);
      if (slice == 0) d_scores.store(shared.d_scores[stored.stage], afresh(warp_key));
      fence_async_proxy(), __syncwarp();
    }

    // A consumer tells of its dS once its dQ of the step before is done, and all wait for each dS. So two buffers do.
    DEVICE void tell_of_d_scores() { arrive_if(threadIdx.x % 32 == 0, shared.has_d_scores[stored.stage]); }
    DEVICE void await_d_scores() { shared.has_d_scores[stored.stage].wait(stored.parity); }

    // From a step's scores, which are under way, to its dV and dS.
    DEVICE void differentiate(Sums<QUERIES>& s) {
      Sums<QUERIES> d_weights;
      start_d_weights(d_weights), weigh<1>(s, q), start_dv();
      await_wgmmas<1>(), store_d_scores(s, d_weights), tell_of_d_scores();
      finish_dv();
    }

    // A step's dK and dQ, and then the next step up to there.
    template <bool HAS_PIECE, bool GOES_ON>
    DEVICE void advance_in_turn(int piece) {
      Sums<QUERIES> s;
      Sums<Rows::WIDTH> dq;
      d_scores.pin_all(), dk.pin_all(), start_dk();
      if constexpr (HAS_PIECE) {
        await_d_scores();
#pragma unroll
        for (int more = PIECES / CONSUMERS; more > 1; --more, piece += CONSUMERS) start_dq(dq, piece), await_wgmmas<0>(), add_dq(dq, piece, note);
        start_dq(dq, piece);
      }
      if constexpr (GOES_ON) start_scores(s, q.next());
      finish_dk<HAS_PIECE + GOES_ON>();
      HAS_PIECE ? await_wgmmas<GOES_ON>() : await_d_scores();
      if constexpr (!GOES_ON) shared.k.release(k);
      if constexpr (HAS_PIECE) add_dq(dq, piece, note);
      stored.advance();
      if constexpr (GOES_ON) differentiate(s);
    }

    // The same, with the two steps side by side.
    template <bool HAS_PIECE>
    DEVICE void advance_interleaved(int piece) {
      Sums<QUERIES> s, d_weights;
      Sums<Rows::WIDTH> dq;
      const int before = note;
      d_scores.pin_all(), dk.pin_all();
      start_scores(s, q.next()), start_dk(), start_d_weights(d_weights);
      weigh<2>(s, q.next());
      finish_dk<1>(), await_d_scores();
      if constexpr (HAS_PIECE) start_dq(dq, piece);
      start_dv(), stored.advance();
      await_wgmmas<HAS_PIECE + 1>(), store_d_scores(s, d_weights);
      await_wgmmas<1>(), tell_of_d_scores();
      if constexpr (HAS_PIECE) add_dq(dq, piece, before);
      finish_dv();
    }

    // Where the consumers outnumber the pieces, they take turns.
    template <bool GOES_ON>
    DEVICE void advance() {
      const int piece = PIECES < CONSUMERS ? __shfl_sync(WARP, (warpgroup + natural(note) / STEP) % CONSUMERS, 0) : afresh(warpgroup);
      const bool has_piece = PIECES >= CONSUMERS || piece < PIECES;
      if constexpr (INTERLEAVED && GOES_ON) has_piece ? advance_interleaved<true>(piece) : advance_interleaved<false>(piece);
      else has_piece ? advance_in_turn<true, GOES_ON>(piece) : advance_in_turn<false, GOES_ON>(piece);
    }

    template <int COLUMNS>
    DEVICE void store(const View<Element>& to, const Sums<COLUMNS>& sums, float factor) {
#pragma unroll
      for (int h = 0; h < 2 && to.start; ++h) {
        const int key = task.row + afresh(warp_key) + threadIdx.x % 32 / 4 + 8 * h;
        store_row(to.row(task.batch, task.head / HEADS, key) + slice * COLUMNS, sums, h, factor, COLUMNS, tiles.keys % KEYS == 0 || key < tiles.keys);
      }
    }

    DEVICE void run() {
      while (begin_task()) {
        Sums<QUERIES> s;
        start_scores(s, q), differentiate(s);
        while (!(note & LAST)) advance<true>();
        Cursor<KEY_STAGES> v = k;
        shared.v.release(v);
        advance<false>();
        store(Problem::dv(tiles.args), dv, 1.f), store(Problem::dk(tiles.args), dk, Problem::SLOPE_SCALE);
        __syncwarp();  // or the assembler takes all that follows a guarded store for divergent
      }
      if constexpr (BULK) await_bulk_additions<false>();
    }
  };

  static DEVICE void run(const Arguments& args, const Work& work, const Maps& maps) {
    Shared& shared = *aligned_shared_memory<Shared>();
    const Tiles tiles(args);
    if (threadIdx.x == 64) prefetch_map(&maps.d_out.map);
    if (threadIdx.x == 0) {
      shared.k.open(), shared.v.open(), shared.q.open(), shared.d_out.open();
      shared.has_d_scores[0].init(4 * CONSUMERS), shared.has_d_scores[1].init(4 * CONSUMERS);
      publish_barriers();
    }
    __syncthreads();
    await_earlier_launches();
    specialise<CONSUMERS, KEPT>([&] { produce(shared, tiles, work, maps); }, [] {},
                                                    [&](int) { Consumer(shared, tiles, work, __shfl_sync(WARP, threadIdx.x / 32, 0)).run(); });
  }

  static int64_t staged_floats(const Tiles& tiles) { return Rows::floats(tiles); }

  static Error start(const Tiles& tiles, const Workspace& workspace, Stream stream) {
    const Work work(tiles, workspace);
    Maps maps;
    RETURN_ON_ERROR(maps.describe(tiles.args, QUERIES, KEYS, KEYS));
    RETURN_ON_ERROR(maps.d_out.describe(Problem::d_out(tiles.args), tiles.batches, tiles.heads, tiles.queries, VALUE_SIZE, QUERIES));
    if (tiles.tasks() >> 31 || int64_t(tiles.row_tiles()) * HEADS * STEP >> 31) return "cannot launch: an attention has too many tiles";
    RETURN_ON_ERROR(launch_early(prepare_rows<Rows>, dim3(tiles.tasks()), Rows::THREADS, 0, stream, tiles.args, work));
    RETURN_ON_ERROR(launch_persistent<Backward>(stacks(tiles) * units_in_stack(tiles), tiles.args, work, maps, stream));
    return !Problem::dq(tiles.args).start ? nullptr : launch_early(finish_dq<Rows>, dim3(tiles.tasks()), 128 * PIECES, 0, stream, tiles.args, work);
  }
};

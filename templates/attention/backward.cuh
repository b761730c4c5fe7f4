// Attention's backward on Hopper, in the manner of FlashAttention-3. With P = exp(score - log-sum-exp):
//
//   dV = P^T dO      dS = P * slope * (dO V^T - rowsum(dO * O))      dK = dS^T Q      dQ = dS K
//
// A block stays on its SM and draws task after task. A task is a tile of keys, whose K and V stay in shared memory and
// whose dK and dV stay in registers, while Q and dO stream past in steps: each tile of queries that the mask leaves, for
// each head that adds to the same dK. A consumer has 64 of the keys, and computes its tiles transposed, so that P^T and
// dS^T are left operands as they lie in its registers. It has a product running beside its other work. Those in
// brackets are of the step before:
//
//   tensor cores   (dK, dQ)   K Q^T       V dO^T   dV
//   its warps                 (adds dQ)   P        dS
//
// Only dQ needs the keys of all consumers. So dS also goes through shared memory, and each 64 x 64 piece of dQ is
// computed by one consumer and added to float32 sums in L2.
//
// A narrow head leaves registers for an ADDER, a warpgroup that does all of dQ. A consumer then starts its products in
// one batch, (dV, dK), K Q^T and V dO^T, and with TURNS that runs beside the other's P and dS.
template <int CONSUMERS, int SLICES, int QUERIES, int STAGES, int KEY_STAGES, int SECTION, int SHARES, bool BULK, bool ADDER, bool TURNS, bool KEYS_IN_REGISTERS, int KEPT>
struct Backward {
  static constexpr int THREADS = 128 * (CONSUMERS + ADDER + 1), KEYS = 64 * CONSUMERS / SLICES, HEADS = Problem::SUMMED_HEADS;
  static constexpr int HEAD_SIZE = Problem::HEAD_SIZE, VALUE_SIZE = Problem::VALUE_SIZE, DO_STAGES = STAGES > 2 && !ADDER ? STAGES - 1 : STAGES;
  static constexpr int NO_TASK = -1, COVERAGE = 7, LAST = 8, STEP = 16;  // in notes
  using Tiles = Tiling<QUERIES, KEYS, 1, true>;
  using Rows = QueryRows<Tiles, SHARES ? SHARES : 1>;
  using Work = typename Rows::Work;
  using Piece = typename Rows::Piece;
  static constexpr int PIECES = Rows::PIECES;

  struct Shared {
    SharedTile<KEYS, QUERIES> d_scores[2];
    Queue<SharedTile<KEYS, HEAD_SIZE>, KEY_STAGES, CONSUMERS + ADDER> k;
    Queue<SharedTile<KEYS, VALUE_SIZE>, KEY_STAGES, CONSUMERS> v;
    Queue<SharedTile<QUERIES, HEAD_SIZE>, STAGES, CONSUMERS + ADDER> q;
    Queue<SharedTile<QUERIES, VALUE_SIZE>, DO_STAGES, CONSUMERS> d_out;
    typename Rows::Statistics statistics[STAGES];  // they come and go with Q
    Piece staged[!BULK ? 1 : ADDER ? 4 : 4 * CONSUMERS];
    Barrier is_stored[2], is_read[2];  // of dS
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

  // A warp that follows the stream, and can add to dQ.
  struct Reader {
    Shared& shared;
    const Tiles& tiles;
    const Work& work;
    const unsigned warp;
    Cursor<KEY_STAGES> k{};
    Cursor<STAGES> q{};
    Cursor<2> stored{};
    Task task{};
    int share = 0, note = 0;

    // False at the end of the stream.
    DEVICE bool begin_task() {
      shared.k.await(k);
      const int batch = shared.k.noted(k, 0);
      if (batch == NO_TASK) return false;
      task = {batch, shared.k.noted(k, 1), shared.k.noted(k, 2)}, share = SHARES ? shared.k.noted(k, 3) : 0;
      return true;
    }

    DEVICE void await_d_scores() { shared.is_stored[stored.stage].wait(stored.parity); }

    DEVICE void start_dq(Sums<Rows::WIDTH>& dq, unsigned piece) {
      const auto& left = shared.d_scores[stored.stage];
      start_product<false, false, false>(dq, [&](int part, int step) { return left.matrix(part, 16 * step, piece / Rows::PANELS * 64); },
                                         columns_of(shared.k.tiles[k.stage], piece % Rows::PANELS * 64));
    }

    DEVICE void add_dq(Sums<Rows::WIDTH>& dq, int piece) {
      Piece& sums = Rows::sums(tiles, work, share, Rows::index(tiles, rows_at(task, note)))[4 * piece + warp % 4];
      Piece& staged = shared.staged[!BULK ? 0 : ADDER ? warp % 4 : warp];
      const int lane = threadIdx.x % 32;
      dq.pin_all();
      if constexpr (BULK) await_bulk_additions<!SHARES>(), __syncwarp();
#pragma unroll
      for (int j = 0; j < Rows::WIDTH / 8; ++j) {
        if constexpr (BULK) staged[j][lane] = {dq.at[j][0], dq.at[j][1], dq.at[j][2], dq.at[j][3]};
        else add_to_global(&sums[j][lane][0], dq.at[j]);
      }
      if constexpr (BULK) fence_async_proxy(), __syncwarp(), add_bulk(&sums, &staged, sizeof(Piece));
    }

    DEVICE void run_as_adder() {
      for (; begin_task(); shared.k.release(k)) do {
        shared.q.await(q), note = shared.q.noted(q, 0), shared.q.release(q);
        await_d_scores();
#pragma unroll 1
        for (int piece = 0; piece < PIECES; ++piece) {
          Sums<Rows::WIDTH> dq;
          start_dq(dq, piece), await_wgmmas<0>();
          arrive_if(threadIdx.x % 32 == 0 && piece == PIECES - 1, shared.is_read[stored.stage]);
          add_dq(dq, piece);
        }
        stored.advance();
      } while (!(note & LAST));
      if constexpr (BULK) await_bulk_additions<false>();
    }
  };

  struct Consumer : Reader {
    using Reader::shared, Reader::tiles, Reader::warp, Reader::k, Reader::q, Reader::stored, Reader::task, Reader::note;
    using Reader::begin_task, Reader::await_d_scores, Reader::start_dq, Reader::add_dq;
    const int warpgroup = warp / 4, slice = warp / 4 % SLICES, first_key = warp / 4 / SLICES * 64, warp_key = first_key + warp % 4 * 16;
    Cursor<DO_STAGES> d_out{};
    Fragments<HEAD_SIZE, 1> keys;
    Fragments<VALUE_SIZE, 1> values;
    Fragments<QUERIES, 1> weights, d_scores;
    Sums<HEAD_SIZE / SLICES> dk;
    Sums<VALUE_SIZE / SLICES> dv;

    DEVICE explicit Consumer(const Reader& reader) : Reader(reader) {}

    DEVICE void take_turn() {
      if constexpr (TURNS) sync_threads(1 + warpgroup, 256);
    }

    DEVICE void end_turn() {
      if constexpr (TURNS) arrive_threads(2 - warpgroup, 256);
    }

    // K Q^T or V dO^T.
    template <class Held, class Left, class Right>
    DEVICE void start_by_key(Sums<QUERIES>& sums, const Held& held, const Left& left, const Right& right) {
      const int row = afresh(first_key);  // or each step's descriptor would be held in registers
      if constexpr (KEYS_IN_REGISTERS) start_product<true, false>(sums, held, right);
      else start_product<true, false>(sums, [&](int part, int step) { return left.matrix(part, row, 16 * step); }, right);
    }

    DEVICE void start_scores(Sums<QUERIES>& s, const Cursor<STAGES>& at) { start_by_key(s, keys, shared.k.tiles[k.stage], shared.q.await(at)); }
    DEVICE void start_dv() { dv.pin_all(), start_product<false, true>(dv, weights, columns_of(shared.d_out.tiles[d_out.stage], slice * dv.COLUMNS)); }
    DEVICE void release_d_out() { dv.pin_all(), weights.pin_all(), shared.d_out.release(d_out); }

    // From a step's scores, which are under way, to its dS. Without an adder, a consumer tells of its dS after its dQ of
    // the step before, and all wait for each dS. So no buffer is written while it is read.
    DEVICE void differentiate(Sums<QUERIES>& s) {
      const auto& statistics = shared.statistics[q.stage];
      Sums<QUERIES> d_weights;
      start_by_key(d_weights, values, shared.v.tiles[k.stage], shared.d_out.await(d_out));
      end_turn();
      note = shared.q.noted(q, 0);
      if constexpr (ADDER) shared.is_read[stored.stage].wait(stored.parity ^ 1);
      await_wgmmas<1>(), s.pin_all();
      const bool is_whole = (!Problem::HAS_MASK || Coverage(note & COVERAGE) == Coverage::all) && (tiles.keys % KEYS == 0 || task.row + KEYS <= tiles.keys);
      if (is_whole) statistics.template weigh<false>(tiles, rows_at(task, note), task.row + warp_key, s, weights);
      else statistics.template weigh<true>(tiles, rows_at(task, note), task.row + afresh(warp_key), s, weights);
      if constexpr (!ADDER) start_dv();
      await_wgmmas<!ADDER>(), d_weights.pin_all();
      statistics.through_softmax(s, d_weights, d_scores);
      if (slice == 0) d_scores.store(shared.d_scores[stored.stage], afresh(warp_key));
      fence_async_proxy(), __syncwarp();
      arrive_if(threadIdx.x % 32 == 0, shared.is_stored[stored.stage]);
      if constexpr (!ADDER) await_wgmmas<0>(), release_d_out();
    }

    // The rest of a step, and then the next up to there.
    template <bool GOES_ON>
    DEVICE void advance() {
      Sums<QUERIES> s;
      Sums<Rows::WIDTH> dq;
      int piece = afresh(warpgroup);
      d_scores.pin_all(), dk.pin_all();
      take_turn();
      if constexpr (ADDER) start_dv();
      start_product<false, true>(dk, d_scores, columns_of(shared.q.tiles[q.stage], slice * dk.COLUMNS));
      if constexpr (!ADDER) {
        await_d_scores();
#pragma unroll
        for (int more = PIECES / CONSUMERS; more > 1; --more, piece += CONSUMERS) start_dq(dq, piece), await_wgmmas<0>(), add_dq(dq, piece);
        start_dq(dq, piece);
      }
      GOES_ON ? start_scores(s, q.next()) : end_turn();
      await_wgmmas<!ADDER + GOES_ON>(), dk.pin_all(), d_scores.pin_all();
      shared.q.release(q);
      ADDER ? release_d_out() : await_wgmmas<GOES_ON>();
      if constexpr (!GOES_ON) shared.k.release(k);
      if constexpr (!ADDER) add_dq(dq, piece);
      stored.advance();
      if constexpr (GOES_ON) differentiate(s);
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
      if (warpgroup == 1) end_turn();
      while (begin_task()) {
        Sums<QUERIES> s;
        shared.v.await(k);
        if constexpr (KEYS_IN_REGISTERS) keys.load(shared.k.tiles[k.stage], warp_key), values.load(shared.v.tiles[k.stage], warp_key), keys.pin_all(), values.pin_all();
        dk.clear(), dv.clear();
        take_turn(), start_scores(s, q), differentiate(s);
        while (!(note & LAST)) advance<true>();
        Cursor<KEY_STAGES> v = k;
        shared.v.release(v);
        advance<false>();
        store(Problem::dv(tiles.args), dv, 1.f), store(Problem::dk(tiles.args), dk, Problem::SLOPE_SCALE);
        __syncwarp();  // or the assembler takes all that follows a guarded store for divergent
      }
      if (warpgroup == 0) take_turn();  // the last that was given
      if constexpr (BULK && !ADDER) await_bulk_additions<false>();
    }
  };

  static DEVICE void run(const Arguments& args, const Work& work, const Maps& maps) {
    Shared& shared = *aligned_shared_memory<Shared>();
    const Tiles tiles(args);
    if (threadIdx.x == 64) prefetch_map(&maps.d_out.map);
    if (threadIdx.x == 0) {
      shared.k.open(), shared.v.open(), shared.q.open(), shared.d_out.open();
      for (int i = 0; i < 2; ++i) shared.is_stored[i].init(4 * CONSUMERS), shared.is_read[i].init(4);
      publish_barriers();
    }
    __syncthreads();
    await_earlier_launches();
    const Reader reader{shared, tiles, work, __shfl_sync(WARP, threadIdx.x / 32, 0)};
    if constexpr (!ADDER) specialise<CONSUMERS, KEPT>([&] { produce(shared, tiles, work, maps); }, [] {}, [&](int) { Consumer(reader).run(); });
    else if (reader.warp < 4 * CONSUMERS) claim_registers<208>(), Consumer(reader).run();
    else if (reader.warp < 4 * CONSUMERS + 4) keep_registers<64>(), Reader(reader).run_as_adder();
    else if (keep_registers<32>(); reader.warp == 4 * CONSUMERS + 4) produce(shared, tiles, work, maps);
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

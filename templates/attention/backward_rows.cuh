// What the backward keeps for each tile of queries: the statistics of its rows, and dQ's sums in float32.
// A launch before the main one prepares both, and one after it rounds the sums. It follows softmax.cuh.
template <class Tiles_, int COPIES_>
struct QueryRows {
  using Tiles = Tiles_;
  static constexpr int QUERIES = Tiles::ROWS, COPIES = COPIES_, THREADS = 256;
  static constexpr int WIDTH = min_of(64, round_up(Problem::HEAD_SIZE, 16)), PANELS = ceil_div(Problem::HEAD_SIZE, 64), PIECES = QUERIES / 64 * PANELS;
  using Four = Pack<float, 4>;
  using Piece = Four[WIDTH / 8][32];  // a warp's 16 rows of one, in the order of its registers

  // A lane works on two keys and a quarter of the queries. Of each 16 queries, it finds its four side by side.
  struct Statistics {
    struct ByQuery {
      Four at[QUERIES / 16][4];

      DEVICE float& operator[](int query) { return at[query / 16][query % 8 / 2][query % 16 / 8 * 2 + query % 2]; }
      DEVICE Four own(int step) const { return at[step][threadIdx.x % 4]; }
    };
    // A weight is 2 to the power of (score - log_sum_exp) * LOG2_E - rest, which is score * LOG2_E - base.
    ByQuery log_sum_exp, rest, base, row_sum;

    // Turns products into weights, and leaves each weight times its score's slope in their place.
    template <bool MASKED>
    DEVICE void weigh(const Tiles& tiles, const Task& rows, int warp_key, Sums<QUERIES>& s, Fragments<QUERIES, 1>& weights) const {
      constexpr bool IS_MASKED = MASKED && Problem::HAS_MASK;
      constexpr bool MAY_BE_HUGE = Problem::HAS_BIAS || (IS_MASKED && Problem::FILL_IS_FINITE);  // then the subtraction has to be exact
      const int last_query = tiles.queries % QUERIES ? tiles.queries - 1 : INT32_MAX, last_key = MASKED && tiles.keys % Tiles::KEYS ? tiles.keys - 1 : INT32_MAX;
      const int first_query = rows.row + threadIdx.x % 4 * 2, first_key = warp_key + threadIdx.x % 32 / 4;
#pragma unroll
      for (int step = 0; step < QUERIES / 16; ++step) {
        const Four tops = (MAY_BE_HUGE ? log_sum_exp : base).own(step), rests = MAY_BE_HUGE && Problem::KEEPS_TOTAL ? rest.own(step) : Four{};
        float p[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          float& product = s.at[2 * step + i / 4][i % 4];
          const int own = i / 4 * 2 + i % 2, wanted_key = first_key + i % 4 / 2 * 8, key = min(wanted_key, last_key);
          const int query = min(first_query + 16 * step + i / 4 * 8 + i % 2, last_query);
          const float score = (IS_MASKED ? Problem::score : Problem::unmasked_score)(tiles.args, product, rows.batch, rows.head, query, key);
          const float slope = (IS_MASKED ? Problem::slope : Problem::unmasked_slope)(tiles.args, product, rows.batch, rows.head, query, key);
          const float factor = IS_MASKED ? 1.f : Problem::SCALE;
          const float power = MAY_BE_HUGE ? fmaf(rounded_product(score, factor) - tops[own], LOG2_E, -rests[own]) : fmaf(score, factor * LOG2_E, -tops[own]);
          p[i] = exp2_approx(wanted_key > last_key ? -INFINITY : power);
          product = p[i] * slope;
        }
#pragma unroll
        for (int w = 0; w < 4; ++w) weights.at[HIGH][step][w] = Element::pair(p[2 * w], p[2 * w + 1]);
      }
      weights.pin_all();
    }

    DEVICE void through_softmax(const Sums<QUERIES>& sloped, Sums<QUERIES>& d_weights, Fragments<QUERIES, 1>& d_scores) const {
      d_weights.for_each([&](float& value, int h, int column) {
        value = sloped.at[column / 8][2 * h + column % 2] * (value - row_sum.own(column / 16)[column % 16 / 8 * 2 + column % 2]);
      });
      d_scores.encode(d_weights);
    }
  };

  struct Work : Workspace {
    Statistics* statistics;
    unsigned* drawn;  // how many tasks the blocks have taken, after the first of each
    bool* has_hidden_row;  // in which the mask hides every key. Such a tile of queries skips none.

    Work(const Tiles& tiles, const Workspace& work)
        : Workspace(work), statistics(reinterpret_cast<Statistics*>(work.staged + sum_floats(tiles))),
          drawn(reinterpret_cast<unsigned*>(statistics + tiles.tasks())), has_hidden_row(reinterpret_cast<bool*>(drawn + 1)) {}
  };

  static int64_t sum_floats(const Tiles& tiles) { return COPIES * tiles.tasks() * PIECES * sizeof(Piece); }
  static int64_t floats(const Tiles& tiles) { return sum_floats(tiles) + round_up(tiles.tasks() * (sizeof(Statistics) + 1) + 4, 32) / 4; }

  static DEVICE unsigned index(const Tiles& tiles, const Task& rows) { return (rows.batch * tiles.heads + rows.head) * tiles.row_tiles() + natural(rows.row) / QUERIES; }
  static DEVICE Piece* sums(const Tiles& tiles, const Work& work, int copy, unsigned index) {
    return reinterpret_cast<Piece*>(work.staged) + (copy * tiles.tasks() + index) * (4 * PIECES);
  }

  // Both small launches go through the tiles backwards, to meet the main one in L2.
  static DEVICE Task of_block(const Tiles& tiles) {
    const unsigned index = gridDim.x - 1 - blockIdx.x;
    return tiles.task(index / tiles.row_tiles(), index % tiles.row_tiles());
  }
};

// Eight lanes a row. A query past the end gets no weights.
template <class Rows>
__global__ void __launch_bounds__(Rows::THREADS) prepare_rows(const Arguments args, const typename Rows::Work work) {
  constexpr int AT_ONCE = Rows::THREADS / 8, ROUNDS = Rows::QUERIES / AT_ONCE, CHUNKS = ceil_div(Problem::VALUE_SIZE, 64);
  const typename Rows::Tiles tiles(args);
  const Task rows = Rows::of_block(tiles);
  const unsigned index = Rows::index(tiles, rows);
  await_earlier_launches();
  float row_sums[ROUNDS] = {}, log_sum_exps[ROUNDS], totals[ROUNDS];
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const int query = min(int(rows.row + round * AT_ONCE + threadIdx.x / 8), tiles.queries - 1);
    log_sum_exps[round] = *Problem::log_sum_exp(args).row(rows.batch, rows.head, query);
    totals[round] = Problem::KEEPS_TOTAL ? *Problem::total(args).row(rows.batch, rows.head, query) : 1.f;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const int column = 64 * chunk + threadIdx.x % 8 * 8;
      if (column >= Problem::VALUE_SIZE) break;
      const auto out = load_floats<8>(Problem::out(args).row(rows.batch, rows.head, query) + column);
      const auto d_out = load_floats<8>(Problem::d_out(args).row(rows.batch, rows.head, query) + column);
#pragma unroll
      for (int e = 0; e < 8; ++e) row_sums[round] = fmaf(out[e], d_out[e], row_sums[round]);
    }
  }
  for (int copy = 0; copy < Rows::COPIES; ++copy)
#pragma unroll
    for (int i = 0; i < Rows::PIECES * Rows::WIDTH * 16; i += Rows::THREADS)
      reinterpret_cast<typename Rows::Four*>(Rows::sums(tiles, work, copy, index))[i + threadIdx.x] = {};
  bool is_hidden = false;
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const int row = round * AT_ONCE + threadIdx.x / 8;
    const bool has_weights = rows.row + row < tiles.queries && !(Problem::EMPTY_ROW_IS_ZERO && log_sum_exps[round] == -INFINITY);
    const float row_sum = lane_sum<8>(row_sums[round]), log_sum_exp = has_weights ? log_sum_exps[round] : INFINITY;
    const float rest = has_weights ? log2f(totals[round]) : 0.f;
    is_hidden |= !(log_sum_exp > (Problem::FILL_IS_FINITE ? Problem::FLOOR : -INFINITY));
    if (threadIdx.x % 8) continue;
    auto& statistics = work.statistics[index];
    statistics.log_sum_exp[row] = log_sum_exp, statistics.rest[row] = rest, statistics.base[row] = fmaf(log_sum_exp, LOG2_E, rest);
    statistics.row_sum[row] = row_sum;
  }
  if constexpr (Problem::HAS_MASK) is_hidden = __syncthreads_or(is_hidden);
  if (threadIdx.x == 0) work.has_hidden_row[index] = is_hidden;
  if (threadIdx.x == 0 && index == 0) *work.drawn = 0;
}

// A warpgroup a piece.
template <class Rows>
__global__ void __launch_bounds__(128 * Rows::PIECES) finish_dq(const Arguments args, const typename Rows::Work work) {
  const typename Rows::Tiles tiles(args);
  const Task rows = Rows::of_block(tiles);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, column = warp / 4 % Rows::PANELS * 64;
  Sums<Rows::WIDTH> dq;
  dq.clear();
  await_earlier_launches();
  for (int copy = 0; copy < Rows::COPIES; ++copy)
#pragma unroll
    for (int j = 0; j < Rows::WIDTH / 8; ++j) {
      const auto four = Rows::sums(tiles, work, copy, Rows::index(tiles, rows))[warp][j][lane];
#pragma unroll
      for (int e = 0; e < 4; ++e) dq.at[j][e] += four[e];
    }
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int query = rows.row + warp / 4 / Rows::PANELS * 64 + warp % 4 * 16 + lane / 4 + 8 * h;
    store_row(Problem::dq(args).row(rows.batch, rows.head, query) + column, dq, h, Problem::SLOPE_SCALE, Problem::HEAD_SIZE - column, query < tiles.queries);
  }
}

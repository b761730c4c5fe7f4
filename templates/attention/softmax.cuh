// What lies between the two products, and after them. A lane works on its two rows of a warp's 16.
[[maybe_unused]] constexpr float LOG2_E = 1.44269504f, LN_2 = 0.69314718f;
[[maybe_unused]] constexpr float NO_KEY = Problem::SOFTMAX ? -INFINITY : 0.f;  // the score of padding

// Rows past the last query repeat it, and are not stored.
template <class Tiles>
struct OwnRows {
  const Tiles& tiles;
  const int batch, first_head, first_row;

  DEVICE OwnRows(const Tiles& tiles, const Task& task, int warp_row)
      : tiles(tiles), batch(task.batch), first_head(task.head), first_row(task.row + warp_row + threadIdx.x % 32 / 4) {}

  DEVICE int last_row() const { return tiles.rows() % Tiles::ROWS ? tiles.rows() - 1 : INT32_MAX; }  // folds away if tiles are whole
  DEVICE bool exists(int h) const { return first_row + 8 * h <= last_row(); }
  DEVICE int query(int h) const { return natural(min(first_row + 8 * h, last_row())) / Tiles::HEADS; }
  DEVICE int head(int h) const { return first_head + natural(first_row + 8 * h) % Tiles::HEADS; }
  DEVICE int64_t dense(int h) const { return tiles.dense_row(batch, head(h), query(h)); }
};

// Turns products into scores, but for a positive factor, which it returns.
template <class Tiles>
DEVICE float apply_score(Sums<Tiles::KEYS>& s, const Workspace& work, const OwnRows<Tiles>& rows, const KeyTile& tile) {
  const Arguments& args = rows.tiles.args;
  const int keys = rows.tiles.keys, last_key = keys % Tiles::KEYS ? keys - 1 : INT32_MAX, own = threadIdx.x % 4 * 2;
  if (Tiles::TABLE && tile.coverage == Coverage::some) {
    typename Tiles::Bits shown[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) shown[h] = rows.tiles.bits(work, {rows.batch, rows.first_head, rows.first_row + 8 * h}, natural(tile.key) / Tiles::KEYS);
    s.for_each([&](float& value, int h, int column) {
      const int key = tile.key + own + column;
      const float score = Problem::unmasked_score(args, value, rows.batch, rows.head(h), rows.query(h), min(key, last_key));
      value = shown[h][column / 32] >> own & 1u << column % 32 && key <= last_key ? score : NO_KEY;
    });
    return Problem::SCALE;
  }
  if ((Problem::HAS_MASK && tile.coverage != Coverage::all) || tile.key + (Tiles::KEYS - 1) > last_key) {
    // Without a mask this is the last tile, and which of its columns are padding may be known at compile time.
    const int first = (Problem::HAS_MASK ? tile.key : keys - keys % Tiles::KEYS) + own;
    s.for_each([&](float& value, int h, int column) {
      const int key = min(first + column, last_key);
      const float score = Problem::HAS_MASK ? Problem::score(args, value, rows.batch, rows.head(h), rows.query(h), key)
                                            : Problem::unmasked_score(args, value, rows.batch, rows.head(h), rows.query(h), key);
      value = first + column > last_key ? NO_KEY : score;
    });
    return Problem::HAS_MASK ? 1.f : Problem::SCALE;
  }
  s.for_each([&](float& value, int h, int column) {
    value = Problem::unmasked_score(args, value, rows.batch, rows.head(h), rows.query(h), tile.key + own + column);
  });
  return Problem::SCALE;
}

// What the scores of a row are taken relative to. One that has met no key yet must not compute -inf - -inf.
DEVICE float base_of(float top) { return top == -INFINITY ? 0.f : top; }

// What the weighted sum of a row's values is multiplied by.
DEVICE float normaliser(float total) {
  return !Problem::SOFTMAX ? 1.f : Problem::EMPTY_ROW_IS_ZERO && total == 0.f ? 0.f : reciprocal_approx(total);
}

template <class Tiles>
DEVICE void keep_statistics(const Tiles& tiles, const Workspace& work, int batch, int head, int query, float top, float total) {
  const float log_sum_exp = top == INFINITY ? top : top + LN_2 * log2f(total);
  if constexpr (Problem::FILL_IS_FINITE) work.log_sum_exp[tiles.dense_row(batch, head, query)] = log_sum_exp;
  if constexpr (Problem::KEEPS_TOTAL) *Problem::total(tiles.args).row(batch, head, query) = total * expf(top - log_sum_exp);
  if constexpr (Problem::KEEPS_LOG_SUM_EXP) {
    const auto kept = Problem::log_sum_exp(tiles.args);
    const int rows = Problem::operators_rows(tiles.args);
    *kept.row(batch, head, query) = rows && total == 0.f ? 0.f : log_sum_exp;
    for (int row = tiles.queries; row < rows && query == 0; ++row) *kept.row(batch, head, row) = INFINITY;
  }
}

// What a tile does to the sums of the tiles before it.
struct Rescaling {
  float by[2];
  bool is_needed;  // by any lane

  template <int COLUMNS>
  DEVICE void apply(Sums<COLUMNS>& sums) const {
    if (is_needed) sums.scale_rows(by);
  }
};

// The online softmax: weights are exp(score - top), and whatever was summed is rescaled when `top` rises.
// If LAZY, it rises only for a score that is far above it, and most tiles need no rescaling.
template <bool LAZY>
struct Softmax {
  static constexpr float SLACK = 5.f;  // weights stay under 150
  // Up to here the rounding of top * LOG2_E is lost among that of the weights.
  static constexpr float ORDINARY = IS_SPLIT ? 64.f : 4096.f;
  static constexpr float HEAVIEST = 0x1p14f;  // that a lane's weights of one tile may add up to. float16 holds that.
  float top[2] = {-INFINITY, -INFINITY}, sum[2] = {};  // each lane of a quad has its share of the sum
  bool is_steady = false;                              // whether the warp's tops are ordinary, and did not rise last time

  // Once `top` is steady, a tile hardly ever moves it. So this skips the maximum, and sees from the sum of the weights
  // whether that was right. If not, it returns false, with the scores and the softmax as they were.
  template <int KEYS>
  DEVICE bool weigh_steadily(const Sums<KEYS>& s, float factor, Fragments<KEYS>& weights) {
    if (!Problem::SOFTMAX || !is_steady) return false;
    Sums<KEYS> w = s;
    w.for_each([&](float& value, int h, int) { value = exp2_approx(fmaf(value, factor * LOG2_E, top[h] * -LOG2_E)); });
    weights.encode(w), weights.pin_all();
    const float added[2] = {row_sum(w, 0), row_sum(w, 1)};
    if (any_lane(fmaxf(added[0], added[1]) > HEAVIEST)) return false;
    sum[0] += added[0], sum[1] += added[1];
    return true;
  }

  // Turns the scores, which are `factor * s`, into weights.
  template <int KEYS>
  DEVICE Rescaling weigh(Sums<KEYS>& s, float factor) {
    if constexpr (Problem::SOFTMAX) return exponentiate(s, factor);
    else return s.scale_rows({factor, factor}), Rescaling{};
  }

  template <int KEYS>
  DEVICE Rescaling exponentiate(Sums<KEYS>& s, float factor) {
    Rescaling rescaling{};
    float base[2];
    bool may_rise = false;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float largest = fold_row(s, h, [](float a, float b) { return fmaxf(a, b); });
      largest = fmaxf(largest, __shfl_xor_sync(WARP, largest, 1));
      largest = rounded_product(fmaxf(largest, __shfl_xor_sync(WARP, largest, 2)), factor);
      const bool rises = largest > (LAZY ? top[h] + SLACK : top[h]);
      rescaling.by[h] = rises ? exp2_approx((top[h] - largest) * LOG2_E) : 1.f;
      rescaling.is_needed |= rises;
      may_rise |= top[h] == -INFINITY ? !rises : rises;
      base[h] = base_of(top[h] = rises ? largest : top[h]);
    }
    rescaling.is_needed = !LAZY || any_lane(rescaling.is_needed);
    is_steady = !any_lane(may_rise);
    // As a rule one FMA scales and subtracts. Scores such as finfo.min need the subtraction to be exact.
    if (any_lane(fmaxf(fabsf(base[0]), fabsf(base[1])) > ORDINARY)) {
      s.for_each([&](float& value, int h, int) { value = rounded_product(value, factor) - base[h]; });
      factor = 1.f, base[0] = base[1] = 0.f, is_steady = false;
    }
    s.for_each([&](float& value, int h, int) { value = exp2_approx(fmaf(value, factor * LOG2_E, base[h] * -LOG2_E)); });
#pragma unroll
    for (int h = 0; h < 2; ++h) sum[h] = fmaf(sum[h], rescaling.by[h], row_sum(s, h));
    return rescaling;
  }

  DEVICE float total(int h) const { return Problem::SOFTMAX ? lane_sum<4>(sum[h]) : 1.f; }

  template <int KEYS>
  static DEVICE float row_sum(const Sums<KEYS>& s, int h) { return fold_row(s, h, [](float a, float b) { return a + b; }); }

  // In two chains, for latency's sake.
  template <int KEYS, class Combine>
  static DEVICE float fold_row(const Sums<KEYS>& s, int h, Combine combine) {
    float even = s.at[0][2 * h], odd = s.at[0][2 * h + 1];
#pragma unroll
    for (int j = 1; j < KEYS / 8; ++j) even = combine(even, s.at[j][2 * h]), odd = combine(odd, s.at[j][2 * h + 1]);
    return combine(even, odd);
  }
};

// Lane t of a quad gets word t of each of its lanes.
DEVICE void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int bit = 1 + i / 2, low = i % 2 * (3 - bit), high = low + bit;
    const bool is_upper = threadIdx.x & bit;
    const uint32_t got = __shfl_xor_sync(WARP, is_upper ? words[low] : words[high], bit);
    words[low] = is_upper ? got : words[low], words[high] = is_upper ? words[high] : got;
  }
}

// Row h of the sums, times a factor, to as many of its columns as are `wanted`. Each quad writes whole sectors.
template <class T, int COLUMNS>
DEVICE void store_row(T* to, const Sums<COLUMNS>& sums, int h, float factor, int wanted, bool exists) {
  constexpr int TRANSPOSED = sizeof(T) == 2 ? Sums<COLUMNS>::COLUMNS / 32 * 4 : 0;
  const int t = threadIdx.x % 4;
  if constexpr (TRANSPOSED > 0) {
#pragma unroll
    for (int j = 0; j < TRANSPOSED; j += 4) {
      uint32_t words[4];
#pragma unroll
      for (int w = 0; w < 4; ++w) words[w] = T::pair(sums.at[j + w][2 * h] * factor, sums.at[j + w][2 * h + 1] * factor);
      transpose_in_quad(words);
      store_global_if<4>(exists && 8 * (j + t) < wanted, reinterpret_cast<float*>(to + 8 * (j + t)),
                         {__uint_as_float(words[0]), __uint_as_float(words[1]), __uint_as_float(words[2]), __uint_as_float(words[3])});
    }
  }
#pragma unroll
  for (int j = TRANSPOSED; j < COLUMNS / 8; ++j)
    store_global_if<2>(exists && 8 * j < wanted, to + 8 * j + 2 * t, {sums.at[j][2 * h] * factor, sums.at[j][2 * h + 1] * factor});
}

template <class Tiles, int COLUMNS, bool LAZY>
DEVICE void store_result(const Workspace& work, const OwnRows<Tiles>& rows, const Sums<COLUMNS>& values, const Softmax<LAZY>& softmax, int column = 0) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const float total = softmax.total(h);
    auto* const to = Problem::out(rows.tiles.args).row(rows.batch, rows.head(h), rows.query(h));
    store_row(to + column, values, h, normaliser(total), Problem::VALUE_SIZE - column, rows.exists(h));
    if (rows.exists(h) && threadIdx.x % 4 == 0 && column == 0) keep_statistics(rows.tiles, work, rows.batch, rows.head(h), rows.query(h), softmax.top[h], total);
  }
}

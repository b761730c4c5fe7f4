// Tiles in shared memory and in registers, and the two products of attention on them.
//
// A float32 value is split into a high and a low part in bfloat16, and a product takes three terms: low * high,
// high * low and high * high. The small ones come first, since the tensor cores truncate as they add.
constexpr bool IS_SPLIT = ARITHMETIC == Arithmetic::split_bf16;
constexpr int HIGH = 0, LOW = 1, PARTS = IS_SPLIT ? 2 : 1;

// Where PyTorch keeps the weights of a half-precision attention in float32, they alone are split, and take two terms.
constexpr int WEIGHT_PARTS = IS_SPLIT || Problem::SPLITS_WEIGHTS ? 2 : 1;
HOST_DEVICE constexpr int left_part(int term, int parts) { return parts > 1 && term == 0 ? LOW : HIGH; }
HOST_DEVICE constexpr int right_part(int term) { return IS_SPLIT && term == 1 ? LOW : HIGH; }

using Words = Pack<uint32_t, 4>;

// An infinity goes into the low part, over a finite high part, so that it never meets a low part.
DEVICE Encoded encode_pair(float u, float v) {
  if constexpr (!IS_SPLIT && WEIGHT_PARTS > 1) {  // both parts are positive, so an infinite value gives no NaN
    using Part = Half<ARITHMETIC == Arithmetic::bfloat16>;
    const uint32_t high = Part::pair(u * 0.984375f, v * 0.984375f);
    return {high, Part::pair(u - Part::low(high), v - Part::high(high))};
  }
  if constexpr (!IS_SPLIT) return encode<ARITHMETIC>(u, v);
  const uint32_t high = pack_saturated_bf16(u, v);
  return {high, pack_bf16(u - BFloat16::low(high), v - BFloat16::high(high))};
}

// Rows of Q, K or V, in panels that are 128 bytes wide and swizzled as TMA leaves them.
// Floats are then split in place: of the 1024 bytes that 8 rows have in a panel, the first 512 get the high parts and
// the rest the low ones, as swizzled lines of 64 bytes.
template <int ROWS_, int COLUMNS_>
struct alignas(1024) SharedTile {
  static constexpr int ROWS = ROWS_, COLUMNS = round_up(COLUMNS_, 16), WIDTH = 128 / sizeof(Element), PANELS = ceil_div(COLUMNS, WIDTH);
  Words chunks[PANELS][ROWS][8];

  DEVICE Words& as_copied(unsigned row, unsigned chunk) { return chunks[chunk / 8][row][chunk % 8 ^ row % 8]; }

  // In chunks, of 8 values as the tensor cores read them.
  static DEVICE unsigned offset(int part, unsigned row, unsigned column) {
    const unsigned line = column / WIDTH * ROWS + row, chunk = column % WIDTH / 8;
    return IS_SPLIT ? line / 8 * 64 + part * 32 + row % 8 * 4 + (chunk ^ row / 2 % 4) : line * 8 + (chunk ^ row % 8);
  }

  // By WARPS whole warps. Each has up to MOST groups, of 8 rows of a panel, in its registers at a time.
  template <int WARPS, int MOST = 4>
  DEVICE void split(int warp) {
    constexpr int GROUPS = PANELS * ROWS / 8, AT_ONCE = GROUPS < MOST * WARPS ? ceil_div(GROUPS, WARPS) : MOST;
    const unsigned row = threadIdx.x % 8, chunk = threadIdx.x % 32 / 8;
#pragma unroll 1
    for (int first = warp * AT_ONCE; first < GROUPS; first += WARPS * AT_ONCE) {
      Words* const groups = chunks[0][0] + 64 * first;
      const auto exists = [&](int i) { return GROUPS % AT_ONCE == 0 || first + i < GROUPS; };
      Words floats[AT_ONCE][2];
#pragma unroll
      for (int i = 0; i < 2 * AT_ONCE; ++i)
        if (exists(i / 2)) floats[i / 2][i % 2] = groups[i / 2 * 64 + 8 * row + (2 * chunk + i % 2 ^ row)];
      __syncwarp();
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        if (!exists(i)) break;
        Words high, low;
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          const uint32_t* const two = &floats[i][w / 2][w % 2 * 2];
          const Encoded pair = encode_pair(__uint_as_float(two[0]), __uint_as_float(two[1]));
          high[w] = pair.first, low[w] = pair.second;
        }
        groups[64 * i + offset(HIGH, row, 8 * chunk)] = high, groups[64 * i + offset(LOW, row, 8 * chunk)] = low;
      }
    }
  }

  // 16 rows by 16 columns, for mma.sync. Words 0 and 1 are the first 8 columns, and the even words the first 8 rows.
  template <bool TRANSPOSED = false>
  DEVICE Words square(int part, int row, int column) const {
    const unsigned lane = threadIdx.x % 32;
    return load_matrices<TRANSPOSED>(chunks[0][0] + offset(part, row + lane % 16, column + lane / 16 * 8));
  }

  // From a multiple of 8 rows and of 16 columns on, for wgmma: the swizzle, 8 rows' and a panel's size, and the start.
  DEVICE uint64_t matrix(int part, int row, int column) const {
    const uint32_t start = shared_address(this) / 16 % (1 << 14) + offset(part, 0, column) + 8 * row;
    return uint64_t(PARTS << 30 | 64) << 32 | (8 * ROWS << 16) + start;
  }
};

// A tile from a multiple of 64 columns on, as the right operand of a product that is not along k.
template <class Tile>
struct ColumnsOf {
  static constexpr int ROWS = Tile::ROWS, COLUMNS = Tile::COLUMNS;
  const Tile& tile;
  int first;

  DEVICE uint64_t matrix(int part, int row, int) const { return tile.matrix(part, row, first); }
};

template <class Tile>
DEVICE ColumnsOf<Tile> columns_of(const Tile& tile, int first) { return {tile, first}; }

// A warp's 16 rows of sums. Lane 4g + t holds, in at[j][2h + e], row g + 8h and column 8j + 2t + e.
template <int COLUMNS_>
struct Sums {
  static constexpr int COLUMNS = round_up(COLUMNS_, 16);
  float at[COLUMNS / 8][4];

  // Calls visit(sum, h, column less 2t).
  template <class Visit>
  DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; ++i) visit(at[i / 4][i % 4], i / 2 % 2, i / 4 * 8 + i % 2);
  }

  DEVICE void clear() { for_each([](float& sum, int, int) { sum = 0.f; }); }
  DEVICE void pin_all() { for_each([](float& sum, int, int) { pin(sum); }); }
  DEVICE void scale_rows(const float (&by)[2]) { for_each([&](float& sum, int h, int) { sum *= by[h]; }); }

  DEVICE void add(const Sums& other) { for_each([&](float& sum, int h, int column) { sum += other.at[column / 8][2 * h + column % 2]; }); }
};

// A warp's 16 rows as the left operand of a product.
template <int COLUMNS, int PARTS = WEIGHT_PARTS>
struct Fragments {
  static constexpr int STEPS = ceil_div(COLUMNS, 16);
  Words at[PARTS][STEPS];

  template <class Tile>
  DEVICE void load(const Tile& tile, int row) {
#pragma unroll
    for (int i = 0; i < PARTS * STEPS; ++i) at[i / STEPS][i % STEPS] = tile.square(i / STEPS, row, i % STEPS * 16);
  }

  template <class Tile>
  DEVICE void store(Tile& tile, int row) const {
    const unsigned lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < STEPS; ++i) store_matrices(tile.chunks[0][0] + Tile::offset(HIGH, row + lane % 16, 16 * i + lane / 16 * 8), at[HIGH][i]);
  }

  // Each lane already holds the values that it has to give.
  DEVICE void encode(const Sums<COLUMNS>& sums) {
#pragma unroll
    for (int i = 0; i < 4 * STEPS; ++i) {
      const Encoded pair = encode_pair(sums.at[i / 2][i % 2 * 2], sums.at[i / 2][i % 2 * 2 + 1]);
      at[HIGH][i / 4][i % 4] = pair.first;
      if constexpr (PARTS > 1) at[LOW][i / 4][i % 4] = pair.second;
    }
  }

  DEVICE void pin_all() {
#pragma unroll
    for (int i = 0; i < 4 * PARTS * STEPS; ++i) pin(at[i / 4 / STEPS][i / 4 % STEPS][i % 4]);
  }

  DEVICE const Words& operator()(int part, int step) const { return at[part][step]; }
};

// With mma.sync: sums += left * right, or left * right^T if ALONG_K. left(part, step) gives a fragment.
template <bool ALONG_K, int COLUMNS, class Left, class Tile>
DEVICE void add_product(Sums<COLUMNS>& sums, const Left& left, const Tile& right) {
  constexpr int LEFT_PARTS = ALONG_K ? PARTS : WEIGHT_PARTS, TERMS = LEFT_PARTS + PARTS - 1;
#pragma unroll
  for (int k = 0; k < (ALONG_K ? Tile::COLUMNS : Tile::ROWS); k += 16) {
    Words a[LEFT_PARTS], b[PARTS];
#pragma unroll
    for (int part = 0; part < LEFT_PARTS; ++part) a[part] = left(part, k / 16);
#pragma unroll
    for (int n = 0; n < COLUMNS; n += 16) {
#pragma unroll
      for (int part = 0; part < PARTS; ++part) b[part] = ALONG_K ? right.square(part, n, k) : right.template square<true>(part, k, n);
#pragma unroll
      for (int i = 0; i < 2 * TERMS; ++i) {
        const Words& words = b[right_part(i / 2)];
        const int j = i % 2;
        mma_k16<ARITHMETIC>(sums.at[n / 8 + j], a[left_part(i / 2, LEFT_PARTS)], words[ALONG_K ? j : 2 * j], words[ALONG_K ? j + 2 : 2 * j + 1]);
      }
    }
  }
}

// The same with wgmma, as one batch that is only started. left(part, step) gives a fragment or a matrix.
template <bool ALONG_K, bool ADDS, bool LEFT_ALONG_K = true, int COLUMNS, class Left, class Tile>
DEVICE void start_product(Sums<COLUMNS>& sums, const Left& left, const Tile& right) {
  constexpr int STEPS = (ALONG_K ? Tile::COLUMNS : Tile::ROWS) / 16, LEFT_PARTS = ALONG_K ? PARTS : WEIGHT_PARTS, TERMS = LEFT_PARTS + PARTS - 1;
  begin_wgmmas();
#pragma unroll
  for (int i = 0; i < TERMS * STEPS; ++i) {
    const int term = i / STEPS, k = i % STEPS * 16;
    const uint64_t b = right.matrix(right_part(term), ALONG_K ? 0 : k, ALONG_K ? k : 0);
    if (i) start_wgmma<true, LEFT_ALONG_K, ALONG_K>(sums.at, left(left_part(term, LEFT_PARTS), k / 16), b);
    else start_wgmma<ADDS, LEFT_ALONG_K, ALONG_K>(sums.at, left(left_part(term, LEFT_PARTS), 0), b);
  }
  commit_wgmmas();
}

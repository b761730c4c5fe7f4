// The operands of a step's products, in 16 bits.
//
// TF32 has the 11 significant bits of float16. So where the state is bounded, a power of two brings it, and each row of
// weights, into float16's range: the same products as in TF32, in half the registers and half the time.
// What is to be more exact, or has no bound, is two planes, high and low: of float16 where it is scaled, else of bfloat16.
constexpr bool IS_TF32 = ARITHMETIC == Arithmetic::tf32_away || ARITHMETIC == Arithmetic::tf32_even, SCALED = IS_TF32 && Cell::BOUNDED;
constexpr Arithmetic NARROW = SCALED ? Arithmetic::float16 : is_half(ARITHMETIC) ? ARITHMETIC : Arithmetic::split_bf16;
constexpr int INPUT_PLANES = is_half(NARROW) ? 1 : 2, STATE_PLANES = IS_TF32 && !ROUNDS_STATE ? 2 : INPUT_PLANES;
static_assert(!FUSED || SCALED || ROUNDS_STATE == IS_TF32, "the upper layer needs the state in TF32");

constexpr int SLOTS = Cell::SLOTS, WARP_UNITS = TILES * 16 / SLOTS, CELLS = TILES * 4 / SLOTS;  // cells a lane
constexpr int BLOCK_UNITS = WARPS * WARP_UNITS, DEPTH = round_up(HIDDEN, 32), UNITS = round_up(CLUSTER * BLOCK_UNITS, 32);
static_assert(UNITS >= DEPTH && BLOCK_UNITS % 8 == 0);

// 8 units of one sequence, or a lane's share of a tile. A plane of a state is [unit / 8][sequence] of them.
using Words = Pack<uint32_t, 4>;
HOST_DEVICE constexpr int words_of(int units) { return units / 8 * GROUP; }

// The power of two that takes this magnitude just under 2^15.
DEVICE float scale_for(float largest) { return __uint_as_float(min(268u - (__float_as_uint(largest) >> 23), 220u) << 23); }
DEVICE float unless_infinite(float v) { return fabsf(v) == INFINITY ? 0.f : v; }

template <int PLANES>
DEVICE Encoded narrow(float u, float v, float scale) {
  if constexpr (SCALED && PLANES == 2) {  // an infinity goes into the low part, as in `encode`
    const uint32_t high = pack_f16(unless_infinite(u) * scale, unless_infinite(v) * scale);
    return {high, pack_f16(fmaf(u, scale, -Float16::low(high)), fmaf(v, scale, -Float16::high(high)))};
  } else if constexpr (SCALED) {  // with its last bit set, a tie rounds away from zero
    const auto untied = [](float value) { return __uint_as_float(__float_as_uint(value) | (ARITHMETIC == Arithmetic::tf32_away && fabsf(value) < INFINITY)); };
    return encode<NARROW>(untied(u * scale), untied(v * scale));
  } else {
    return ROUNDS_STATE ? encode<NARROW>(rounded<ARITHMETIC>(u), rounded<ARITHMETIC>(v)) : encode<NARROW>(u, v);
  }
}

DEVICE void put_state(Words (&planes)[STATE_PLANES][words_of(UNITS)], int unit, int sequence, float h, float scale) {
  const Encoded bits = narrow<STATE_PLANES>(h, 0.f, scale);
#pragma unroll
  for (int plane = 0; plane < STATE_PLANES; ++plane)
    reinterpret_cast<uint16_t*>(&planes[plane][words_of(unit) + sequence])[unit % 8] = plane ? bits.second : bits.first;
}

// A lane's cells, as a unit of its warp and a sequence of its cluster. The lane is 4g + t of an mma.
struct Lane {
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;

  DEVICE int unit(int cell) const { return SLOTS == 4 ? 4 * cell + g / 2 : 8 * (cell / 2) + g; }
  DEVICE int sequence(int cell) const { return 2 * t + (SLOTS == 4 ? g : cell) % 2; }
};

using Sums = Pack<float, SLOTS>[CELLS];

// A warp's rows of a matrix whose columns are the units of PARTS states, as the A operands of mma.sync.
// With four slots, rows 2u + {0, 8, 1, 9} of a tile are the gates of unit u.
template <int PARTS, int PLANES>
struct Matrix {
  static constexpr int STEPS = PARTS * DEPTH / 16, CHAINS = TILES == 1 ? 4 : 2;  // independent sums hide an mma's latency
  static constexpr int PRODUCTS = PLANES == 1 ? 1 : 3 + ROUNDS_STATE;  // low * low is dropped, unless TF32 is to be exact
  Words words[TILES][STEPS][PLANES];
  float unscale[TILES][2], bias[TILES][2];

  DEVICE void load_rows(const Element* weights, const Element* biases, int first_unit, float state_scale) {
    const Lane lane;
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      const int tile = i / 2, half = i % 2, gate = SLOTS == 4 ? lane.g % 2 * 2 + half : 0;
      const int unit = first_unit + lane.unit(SLOTS == 4 ? tile : 2 * i);
      const bool exists = unit < HIDDEN && gate < Cell::GATES;
      const Element* row = weights + (exists ? gate * HIDDEN + unit : 0) * (PARTS * HIDDEN + JOINED * FEATURES);
      const auto pair_at = [&](int eighth) {  // of columns, among the next 8
        const int k = 8 * eighth % DEPTH + 2 * lane.t;
        const Element* first = row + 8 * eighth / DEPTH * HIDDEN + k;
        if constexpr ((HIDDEN | JOINED * FEATURES) % 2 == 0) return HIDDEN == DEPTH || k < HIDDEN ? load_floats<2>(first) : spread<2>(0.f);
        else return Pack<float, 2>{k < HIDDEN ? float(first[0]) : 0.f, k + 1 < HIDDEN ? float(first[1]) : 0.f};
      };
      float scale = 1.f;
      if constexpr (SCALED) {
        float largest = 0.f;
#pragma unroll 16
        for (int eighth = 0; eighth < 2 * STEPS; ++eighth) {
          const Pack<float, 2> pair = pair_at(eighth);
          largest = fmaxf(largest, fmaxf(fabsf(unless_infinite(pair[0])), fabsf(unless_infinite(pair[1]))));
        }
        for (int distance = 1; distance < 4; distance *= 2) largest = fmaxf(largest, __shfl_xor_sync(0xFFFFFFFFu, largest, distance));
        scale = scale_for(largest);
      }
#pragma unroll
      for (int eighth = 0; eighth < 2 * STEPS; ++eighth) {
        const Pack<float, 2> pair = pair_at(eighth);
        const Encoded bits = narrow<PLANES>(pair[0], pair[1], scale);
#pragma unroll
        for (int plane = 0; plane < PLANES; ++plane) words[tile][eighth / 2][plane][eighth % 2 * 2 + half] = plane ? bits.second : bits.first;
      }
      unscale[tile][half] = 1.f / (scale * state_scale);
      bias[tile][half] = biases && exists ? float(biases[gate * HIDDEN + unit]) : 0.f;
    }
  }

  // sums = this * state + bias. An mma has 8 columns, and those beyond GROUP repeat the last.
  template <int WORDS>
  DEVICE void times(const Words (&state)[PLANES][WORDS], Sums& sums) const {
    const int row = words_of(threadIdx.x % 32) + min(int(threadIdx.x % 8), GROUP - 1);
    float chains[TILES][CHAINS][4] = {};
#pragma unroll
    for (int step = 0; step < STEPS; step += 2) {
      Words columns[PLANES];
#pragma unroll
      for (int plane = 0; plane < PLANES; ++plane) columns[plane] = load_matrices(&state[plane][words_of(16 * step) + row]);
#pragma unroll
      for (int i = 0; i < PRODUCTS * 2 * TILES; ++i) {
        const int product = i / (2 * TILES), s = i / TILES % 2, tile = i % TILES;
        const Words& b = columns[product / 2];
        mma_k16<NARROW>(chains[tile][(2 * product + step + s) % CHAINS], words[tile][step + s][product % 2], b[2 * s], b[2 * s + 1]);
      }
    }
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      float c[4];
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        float sum = chains[tile][0][e] + chains[tile][1][e];
        if constexpr (CHAINS == 4) sum += chains[tile][2][e] + chains[tile][3][e];
        c[e] = SCALED ? fmaf(sum, unscale[tile][e / 2], bias[tile][e / 2]) : sum + bias[tile][e / 2];
        if constexpr (SLOTS == 1) sums[4 * tile + e][0] = c[e];
      }
      if constexpr (SLOTS == 4) {  // two lanes have two gates of two sequences each, and trade for all gates of one
        const bool is_odd = Lane().g % 2;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float theirs = __shfl_xor_sync(0xFFFFFFFFu, is_odd ? c[2 * half] : c[2 * half + 1], 4);
          sums[tile][half] = is_odd ? theirs : c[2 * half], sums[tile][2 + half] = is_odd ? c[2 * half + 1] : theirs;
        }
      }
    }
  }
};

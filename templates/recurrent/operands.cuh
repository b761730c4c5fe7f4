// The operands of a step's products, in 16 bits.
//
// TF32 has the 11 significant bits of float16. So where the state is bounded, a power of two brings it, and each row of
// weights, into float16's range: the same products as in TF32, in half the registers and half the time.
// All other float32 is two planes of bfloat16, high and low.
constexpr bool IS_TF32 = ARITHMETIC == Arithmetic::tf32_away || ARITHMETIC == Arithmetic::tf32_even, SCALED = IS_TF32 && Cell::BOUNDED;
constexpr Arithmetic NARROW = SCALED ? Arithmetic::float16 : is_half(ARITHMETIC) ? ARITHMETIC : Arithmetic::split_bf16;
constexpr int PLANES = NARROW == Arithmetic::split_bf16 ? 2 : 1;

constexpr int SLOTS = Cell::SLOTS, TILE_UNITS = 16 / SLOTS, WARP_UNITS = TILES * TILE_UNITS, CELLS = TILES * 4 / SLOTS;
constexpr int DEPTH = round_up(HIDDEN, 32), UNITS = round_up(CLUSTER * WARPS * WARP_UNITS, 32);
static_assert(UNITS >= DEPTH);

using Words = Pack<uint32_t, 4>;  // one plane of one unit's state in the 8 sequences, or a lane's share of a tile

// The power of two that takes this magnitude just under 2^15.
DEVICE float scale_for(float largest) { return __uint_as_float(min(268u - (__float_as_uint(largest) >> 23), 220u) << 23); }
DEVICE float finite_magnitude(float v) { return fabsf(v) < INFINITY ? fabsf(v) : 0.f; }

DEVICE Encoded narrow(float u, float v, float scale) {
  if constexpr (SCALED && ARITHMETIC == Arithmetic::tf32_even) return encode<NARROW>(u * scale, v * scale);
  // With its last bit set, a value is no tie, and lies on the far side of one.
  const auto beyond = [](float value) { return __uint_as_float(__float_as_uint(value) | (fabsf(value) < INFINITY)); };
  if constexpr (SCALED) return encode<NARROW>(beyond(u * scale), beyond(v * scale));
  if constexpr (IS_TF32) return encode<NARROW>(rounded<ARITHMETIC>(u), rounded<ARITHMETIC>(v));
  return encode<NARROW>(u, v);
}

template <int STRIDE>
DEVICE void put_state(Words (&planes)[PLANES][STRIDE], int unit, int sequence, float h, float scale) {
  const Encoded bits = narrow(h, 0.f, scale);
  reinterpret_cast<uint16_t*>(&planes[0][unit])[sequence] = bits.first;
  if constexpr (PLANES == 2) reinterpret_cast<uint16_t*>(&planes[1][unit])[sequence] = bits.second;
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
template <int PARTS>
struct Matrix {
  static constexpr int STEPS = PARTS * DEPTH / 16, CHAINS = TILES == 1 ? 4 : 2;  // independent sums hide an mma's latency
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
          largest = fmaxf(largest, fmaxf(finite_magnitude(pair[0]), finite_magnitude(pair[1])));
        }
        for (int distance = 1; distance < 4; distance *= 2) largest = fmaxf(largest, __shfl_xor_sync(0xFFFFFFFFu, largest, distance));
        scale = scale_for(largest);
      }
#pragma unroll
      for (int eighth = 0; eighth < 2 * STEPS; ++eighth) {
        const Pack<float, 2> pair = pair_at(eighth);
        const Encoded bits = narrow(pair[0], pair[1], scale);
#pragma unroll
        for (int plane = 0; plane < PLANES; ++plane) words[tile][eighth / 2][plane][eighth % 2 * 2 + half] = plane ? bits.second : bits.first;
      }
      unscale[tile][half] = 1.f / (scale * state_scale);
      bias[tile][half] = biases && exists ? float(biases[gate * HIDDEN + unit]) : 0.f;
    }
  }

  // sums = this * state + bias. The planes of the state are STRIDE units apart.
  template <int STRIDE>
  DEVICE void times(const Words (&state)[PLANES][STRIDE], Sums& sums) const {
    float chains[TILES][CHAINS][4] = {};
#pragma unroll
    for (int step = 0; step < STEPS; step += 2) {
      Words columns[PLANES];
#pragma unroll
      for (int plane = 0; plane < PLANES; ++plane) columns[plane] = load_matrices<true>(&state[plane][16 * step + threadIdx.x % 32]);
#pragma unroll
      for (int i = 0; i < 2 * TILES; ++i) {
        const int s = i / TILES, tile = i % TILES;
        const Words &high = columns[0], &low = columns[PLANES - 1], (&rows)[PLANES] = words[tile][step + s];
        const Encoded b[2] = {Encoded{high[2 * s], low[2 * s]}, Encoded{high[2 * s + 1], low[2 * s + 1]}};
        float (&chain)[4] = chains[tile][(step + s) % CHAINS];
        if constexpr (IS_TF32 && !SCALED) mma_k16<NARROW>(chain, rows[1], b[0].second, b[1].second);  // makes it exact
        multiply<NARROW, 2>(chain, {rows[0], rows[PLANES - 1]}, b);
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

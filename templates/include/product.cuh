// The inner loop of a matrix product or a convolution: sums (rows x columns) += A (rows x K) * B (columns x K).
// It follows tensor_cores.cuh.
//
// A, the large operand, is handed over as floats in registers and is encoded here. B is encoded on every call by
// `pack_k_tiles`, into the very bytes that the tensor cores read from shared memory, so a plain copy loads it.
[[maybe_unused]] constexpr int STEP_K = 16, PACKED_K = 2 * STEP_K;

#ifdef __CUDACC__
// An infinity becomes the largest finite value.
DEVICE uint32_t pack_finite_bf16(float low, float high) {
  uint32_t packed;
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
}

DEVICE uint32_t tf32_ties_even(float value) {
  uint32_t bits;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}
#else
DEVICE uint32_t pack_finite_bf16(float low, float high) {
  const auto finite = [](float v) { return fabsf(v) > 0x1.FEp127f ? copysignf(0x1.FEp127f, v) : v; };
  return pack_bf16(finite(low), finite(high));
}
#endif

// How an engine takes its operands.
template <Engine ENGINE_, Arithmetic ARITHMETIC_>
struct Encoding {
  static constexpr Engine ENGINE = ENGINE_;
  static constexpr Arithmetic ARITHMETIC = ARITHMETIC_;
  static constexpr bool NARROW = is_half(ARITHMETIC) && ENGINE != Engine::fma;

  // Of the step's values k = 4t + 2h + {0, 1}, encoded, word t of the step's chunk h is `first`, and two chunks on is
  // `second`, which the tensor cores do not need of a 16-bit type.
  static constexpr int STEP_CHUNKS = NARROW ? 2 : 4;

  struct Row {
    Pack<uint32_t, 4> chunks[2 * STEP_CHUNKS];
  };

  // Where a row keeps a chunk, so that eight rows cover all banks.
  static DEVICE int swizzled_chunk(int chunk, int row) { return chunk ^ (NARROW ? row / 2 % 4 : row % 8); }

  // An infinity goes into the low part, over a finite high part of its sign, so that it never meets a low part.
  static DEVICE Encoded of_a(float u, float v) {
    if constexpr (ARITHMETIC == Arithmetic::split_bf16) {
      const uint32_t high = pack_finite_bf16(u, v);
      return {high, pack_bf16(u - __uint_as_float(high << 16), v - __uint_as_float(high & 0xFFFF0000u))};
    }
#if __CUDA_ARCH__ >= 900
    if constexpr (ARITHMETIC == Arithmetic::tf32_even) return {tf32_ties_even(u), tf32_ties_even(v)};
#endif
    if constexpr (ENGINE != Engine::fma && ARITHMETIC == Arithmetic::tf32_away) {
      // The tensor cores truncate, so half a unit more is enough. Added as a float, it leaves a NaN as it is.
      const auto nudged = [](float x) { return __float_as_uint(fmaf(__uint_as_float(__float_as_uint(x) & 0xFF800000u), 0x1p-11f, x)); };
      return {nudged(u), nudged(v)};
    }
    return encode<is_half(ARITHMETIC) && !NARROW ? Arithmetic::float32 : ARITHMETIC>(u, v);
  }

  // Here that high part is 1, which no low part of A can make overflow.
  static DEVICE Encoded of_b(float u, float v) {
    Encoded encoded = of_a(u, v);
    if constexpr (ARITHMETIC == Arithmetic::split_bf16) {
      const auto finite = [](float value) { return fabsf(value) == INFINITY ? copysignf(1.f, value) : value; };
      encoded.first = pack_finite_bf16(finite(u), finite(v));
    }
    return encoded;
  }
};

// PACKED_K terms of ROWS rows of B.
template <class Code, int ROWS>
struct PackedTile {
  typename Code::Row rows[ROWS];
};

constexpr int PACK_THREADS = 256;

// A block a k-tile, and four threads a row.
template <class Code, int ROWS, class Source>
__global__ void __launch_bounds__(PACK_THREADS) pack(const Source source, PackedTile<Code, ROWS>* __restrict__ k_tiles, int depth_in_tiles) {
  const int tile = blockIdx.x / depth_in_tiles, step = threadIdx.x / 2 % 2, h = threadIdx.x % 2;
  const int first_k = blockIdx.x % depth_in_tiles * PACKED_K + step * STEP_K + 2 * h;
  constexpr int ROUNDS = ceil_div(4 * ROWS, PACK_THREADS);
  float values[ROUNDS][4][2];
  if (STARTS_EARLY) await_earlier_launches();
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const int row = min((round * PACK_THREADS + int(threadIdx.x)) / 4, ROWS - 1);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[round][i / 2][i % 2] = source(tile, row, first_k + i / 2 * 4 + i % 2);
  }
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const int row = (round * PACK_THREADS + threadIdx.x) / 4;
    if (row >= ROWS) return;
    Pack<uint32_t, 4> first, second;
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const Encoded encoded = Code::of_b(values[round][t][0], values[round][t][1]);
      first[t] = encoded.first, second[t] = encoded.second;
    }
    k_tiles[blockIdx.x].rows[row].chunks[Code::swizzled_chunk(Code::STEP_CHUNKS * step + h, row)] = first;
    if constexpr (!Code::NARROW) k_tiles[blockIdx.x].rows[row].chunks[Code::swizzled_chunk(4 * step + 2 + h, row)] = second;
  }
}

// k_tiles[tile * depth_in_tiles + k / PACKED_K] gets source(tile, row, k).
template <class Code, int ROWS, class Source>
Error pack_k_tiles(Source source, PackedTile<Code, ROWS>* k_tiles, int64_t tiles, int depth_in_tiles, Stream stream) {
  if (tiles * depth_in_tiles >> 31) return "cannot launch: an operand is too large";
  return launch<1, STARTS_EARLY>(pack<Code, ROWS, Source>, dim3(tiles * depth_in_tiles), PACK_THREADS, 0, stream, source, k_tiles, depth_in_tiles);
}

template <class Code, int M_TILES, int COLUMNS>
struct Product : Accumulators<Code::ENGINE, M_TILES, COLUMNS> {
  using Row = typename Code::Row;
  using Accumulators<Code::ENGINE, M_TILES, COLUMNS>::sums;
  static constexpr Arithmetic ARITHMETIC = Code::ARITHMETIC;
  static constexpr int N_TILES = COLUMNS / 8;
  Fragment fragments[2][M_TILES];  // one step's are encoded while the tensor cores read the other's

  // a[m][h][i] is row g + 8h at k = 16 step + 4t + i. BUFFER alternates between 0 and 1, unless `finish` comes between.
  // On return, all earlier steps have done with their k-tiles.
  template <int BUFFER>
  DEVICE void add(const Row* b, const Pack<float, 4> (&a)[M_TILES][2], int step = BUFFER) {
#pragma unroll
    for (int m = 0; m < M_TILES; ++m)
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const Encoded encoded = Code::of_a(a[m][word % 2][word / 2 * 2], a[m][word % 2][word / 2 * 2 + 1]);
        fragments[BUFFER][m].first[word] = encoded.first, fragments[BUFFER][m].second[word] = encoded.second;
      }
    if constexpr (Code::ENGINE == Engine::wgmma) by_wgmma(fragments[BUFFER], b, Code::STEP_CHUNKS * step);
    else if constexpr (Code::ENGINE == Engine::fma) by_fma(fragments[BUFFER], b, Code::STEP_CHUNKS * step);
    else if constexpr (Code::NARROW) by_narrow_mma(fragments[BUFFER], b, Code::STEP_CHUNKS * step);
    else by_mma(fragments[BUFFER], b, Code::STEP_CHUNKS * step);
  }

  DEVICE void by_wgmma(Fragment (&a)[M_TILES], const Row* b, int chunk) {
    constexpr bool SPLIT = ARITHMETIC == Arithmetic::split_bf16;
#pragma unroll
    for (int i = 0; i < 4 * M_TILES; ++i) {
      pin(a[i / 4].first[i % 4]);
      if constexpr (!is_half(ARITHMETIC)) pin(a[i / 4].second[i % 4]);
    }
    this->pin_sums();
    const uint64_t first = matrix_at<sizeof(Row)>(b->chunks + chunk), second = matrix_at<sizeof(Row)>(b->chunks + chunk + 2);
    begin_wgmmas();
#pragma unroll
    for (int m = 0; m < M_TILES; ++m) {
      if constexpr (!is_half(ARITHMETIC)) wgmma<ARITHMETIC>(sums[m], a[m].second, SPLIT ? first : second);
      if constexpr (SPLIT) wgmma<ARITHMETIC>(sums[m], a[m].first, second);
      wgmma<ARITHMETIC>(sums[m], a[m].first, first);
    }
    commit_wgmmas();
    await_wgmmas<1>();
  }

  DEVICE void by_narrow_mma(const Fragment (&a)[M_TILES], const Row* b, int chunk) {
    const int row = threadIdx.x % 8, matrix = threadIdx.x % 32 / 8;
#pragma unroll
    for (int j = 0; j < N_TILES; j += 2) {
      const auto words = load_matrices(&b[8 * min(j + matrix / 2, N_TILES - 1) + row].chunks[Code::swizzled_chunk(chunk + matrix % 2, row)]);
#pragma unroll
      for (int i = 0; i < 2 * M_TILES; ++i)
        if (j + i % 2 < N_TILES) mma_k16<ARITHMETIC>(sums[i / 2][j + i % 2], a[i / 2].first, words[i % 2 * 2], words[i % 2 * 2 + 1]);
    }
  }

  DEVICE void by_mma(const Fragment (&a)[M_TILES], const Row* b, int chunk) {
    const int row = threadIdx.x % 8, matrix = threadIdx.x % 32 / 8;
#pragma unroll
    for (int j = 0; j < N_TILES; ++j) {
      const auto words = load_matrices(&b[8 * j + row].chunks[(chunk + matrix) ^ row]);
#pragma unroll
      for (int m = 0; m < M_TILES; ++m) {
        const auto times = [&](const Pack<uint32_t, 4>& part, int word) {
          if constexpr (ARITHMETIC == Arithmetic::split_bf16)
            mma_bf16_k16(sums[m][j], part[0], part[1], part[2], part[3], words[word], words[word + 1]);
          else
            mma_tf32_k8(sums[m][j], part[0], part[1], part[2], part[3], words[word], words[word + 1]);
        };
        if constexpr (ARITHMETIC == Arithmetic::split_bf16) times(a[m].second, 0), times(a[m].first, 2);
        else times(a[m].second, 2);
        times(a[m].first, 0);
      }
    }
  }

  // A chunk holds one k from each lane of a quad, so the quad first shares its values of A.
  DEVICE void by_fma(const Fragment (&a)[M_TILES], const Row* b, int chunk) {
    static_assert(ARITHMETIC != Arithmetic::split_bf16, "split products are for the tensor cores");
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      float rows[2 * M_TILES][4];
#pragma unroll
      for (int r = 0; r < 2 * M_TILES; ++r)
#pragma unroll
        for (int t = 0; t < 4; ++t) {
          const uint32_t mine = (c < 2 ? a[r / 2].first : a[r / 2].second)[c % 2 * 2 + r % 2];
          rows[r][t] = __uint_as_float(__shfl_sync(0xFFFFFFFFu, mine, lane / 4 * 4 + t));
        }
#pragma unroll
      for (int n = 0; n < 2 * N_TILES; ++n) {
        const int within_eight = lane % 4 * 2 + n % 2;
        const Pack<uint32_t, 4> words = b[n / 2 * 8 + within_eight].chunks[(chunk + c) ^ within_eight];
#pragma unroll
        for (int i = 0; i < 8 * M_TILES; ++i) {
          float& sum = sums[i / 8][n / 2][i / 4 % 2 * 2 + n % 2];
          sum = fmaf(rows[i / 4][i % 4], __uint_as_float(words[i % 4]), sum);
        }
      }
    }
  }
};

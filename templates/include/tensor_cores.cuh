// What all products share: the instructions that read shared memory, and the sums. It follows arithmetic.cuh and pipeline.cuh.
enum class Engine { wgmma, mma, fma };

// A matrix in shared memory as wgmma takes it: swizzled lines, one after another. Where the lines run across the rows,
// and not along k, the next 64 rows lie ROWS_APART bytes on. Adding 1 moves its start by 16 bytes.
template <int LINE_BYTES, int ROWS_APART = 0>
DEVICE uint64_t matrix_at(const void* start) {
  constexpr uint64_t SWIZZLE = 128 / LINE_BYTES, EIGHT_LINES = 8 * LINE_BYTES / 16;
  return SWIZZLE << 62 | EIGHT_LINES << 32 | ROWS_APART / 16 << 16 | (shared_address(start) / 16 % (1 << 14));
}

// Without a swizzle: rows of 16 bytes, one after another. Their next 16 bytes along k lie HALVES_APART bytes on.
template <int HALVES_APART>
DEVICE uint64_t unswizzled_matrix_at(const void* start) {
  constexpr uint64_t EIGHT_ROWS = 8;
  return EIGHT_ROWS << 32 | HALVES_APART / 16 << 16 | (shared_address(start) / 16 % (1 << 14));
}

#ifdef __CUDACC__
// The macro of wgmma.cu.j2 defines it for one shape.
template <Arithmetic, int COLUMNS, bool A_IN_SHARED>
struct Wgmma;
#define FOUR(j) "+f"(d[j][0]), "+f"(d[j][1]), "+f"(d[j][2]), "+f"(d[j][3])

// Starts d (64 x 8 N_TILES) += a * b, for a warpgroup and 32 bytes of k. A is in registers, or in shared memory as B is.
template <Arithmetic ARITHMETIC, int N_TILES>
DEVICE void wgmma(float (&d)[N_TILES][4], const Pack<uint32_t, 4>& a, uint64_t b) { Wgmma<ARITHMETIC, 8 * N_TILES, false>::start(d, a, b); }

template <Arithmetic ARITHMETIC, bool A_ALONG_K, bool B_ALONG_K, int N_TILES>
DEVICE void wgmma(float (&d)[N_TILES][4], uint64_t a, uint64_t b) {
  Wgmma<ARITHMETIC, 8 * N_TILES, true>::template start<A_ALONG_K, B_ALONG_K>(d, a, b);
}

DEVICE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int IN_FLIGHT>
DEVICE void await_wgmmas() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(IN_FLIGHT) : "memory"); }

// Lane 8i + r points at row r of matrix i, and lane 4g + t gets word t of row g of each, or of its transpose.
template <bool TRANSPOSED = false>
DEVICE Pack<uint32_t, 4> load_matrices(const Pack<uint32_t, 4>* row) {
  Pack<uint32_t, 4> words;
#define LOAD_MATRICES(how)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 { %0, %1, %2, %3 }, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(shared_address(row)) : "memory")
  if constexpr (TRANSPOSED) LOAD_MATRICES(".trans");
  else LOAD_MATRICES("");
  return words;
}
#endif

// A warp's M_TILES tiles of 16 rows. Lane 4g + t holds, in sums[m][j][2h + e], row g + 8h and column 8j + 2t + e.
template <Engine ENGINE, int M_TILES, int COLUMNS>
struct Accumulators {
  static constexpr int N_TILES = COLUMNS / 8;
  float sums[M_TILES][N_TILES][4];

  template <class Visit>
  DEVICE void for_each_sum(Visit visit) {
#pragma unroll
    for (int i = 0; i < M_TILES * N_TILES * 4; ++i) visit(sums[i / 4 / N_TILES][i / 4 % N_TILES][i % 4]);
  }

  DEVICE void clear() { for_each_sum([](float& sum) { sum = 0.f, pin(sum); }); }
  DEVICE void pin_sums() { for_each_sum([](float& sum) { pin(sum); }); }

  // Before the sums are read.
  DEVICE void finish() {
    if constexpr (ENGINE == Engine::wgmma) await_wgmmas<0>(), pin_sums();
  }
};

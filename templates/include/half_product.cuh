// A product of two operands of a 16-bit type, both read from shared memory in the order in which they lie in global
// memory: sums (rows x columns) += A (rows x 64) * B (columns x 64). It follows tensor_cores.cuh.

// Lines of 64 elements: a row each, or else one k of 64 rows each. It starts at a multiple of 1024 bytes.
template <class T, int ROWS, bool ALONG_K_>
struct HalfTile {
  static constexpr int K = 64;
  static constexpr bool ALONG_K = ALONG_K_;
  T lines[ROWS][K];

  // The 16-byte chunks of a line are swizzled, so that eight lines cover all banks at any one place.
  static DEVICE unsigned offset(unsigned row, unsigned k) {
    const unsigned line = ALONG_K ? row : row / K * K + k, place = ALONG_K ? k : row % K;
    return line * K + (place ^ line % 8 * 8);
  }

  // From a multiple of 64 rows on, as wgmma takes it.
  DEVICE uint64_t matrix(int row) const { return matrix_at<128, 64 * K * sizeof(T)>(lines[row]); }

  // 16 rows by 16 k, as mma.sync takes A. Of B, the even words are the first 8 rows.
  DEVICE Pack<uint32_t, 4> square(int row, int k) const {
    const int lane = threadIdx.x % 32;
    row += lane / 8 % 2 * 8, k += lane / 16 * 8;
    (ALONG_K ? row : k) += lane % 8;
    return load_matrices<!ALONG_K>(reinterpret_cast<const Pack<uint32_t, 4>*>(lines[0] + offset(row, k)));
  }
};

// A warpgroup takes 64 M_TILES rows of A, and each of its warps 16 of each 64.
template <Engine ENGINE, Arithmetic ARITHMETIC, int M_TILES, int COLUMNS>
struct HalfProduct : Accumulators<ENGINE, M_TILES, COLUMNS> {
  // `await_tiles` returns once both have landed. On return, mma.sync has done with these tiles, and wgmma with all earlier ones.
  // Beyond USED_K, both are known to be zeros.
  template <int USED_K = 64, class A, class B, class Await>
  DEVICE void add(const A& a, const B& b, int warpgroup, Await await_tiles) {
    if constexpr (ENGINE == Engine::wgmma) {
      const uint64_t left = a.matrix(64 * M_TILES * warpgroup), right = b.matrix(0);
      await_tiles();
      begin_wgmmas();
#pragma unroll
      for (int k = 0; k < USED_K; k += 16)
#pragma unroll
        for (int m = 0; m < M_TILES; ++m)
          wgmma<ARITHMETIC, A::ALONG_K, B::ALONG_K>(this->sums[m], left + A::offset(64 * m, k) / 8, right + B::offset(0, k) / 8);
      commit_wgmmas();
      await_wgmmas<1>();
    } else {
      await_tiles();
#pragma unroll
      for (int k = 0; k < USED_K; k += 16) {
        Pack<uint32_t, 4> left[M_TILES];
#pragma unroll
        for (int m = 0; m < M_TILES; ++m) left[m] = a.square(64 * (M_TILES * warpgroup + m) + threadIdx.x % 128 / 32 * 16, k);
#pragma unroll
        for (int j = 0; j < COLUMNS / 8; j += 2) {
          const Pack<uint32_t, 4> right = b.square(8 * j, k);
#pragma unroll
          for (int i = 0; i < 2 * M_TILES; ++i) mma_k16<ARITHMETIC>(this->sums[i / 2][j + i % 2], left[i / 2], right[i % 2], right[i % 2 + 2]);
        }
      }
    }
  }
};

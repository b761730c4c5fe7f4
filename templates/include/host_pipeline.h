// The host's side of arithmetic.cuh, pipeline.cuh and tensor_cores.cuh.
//
// Whatever is asynchronous happens as late as it may: a copy lands when its barrier is awaited, with NaN in its
// place until then, and a wgmma reads shared memory and changes its sums when it is awaited.
#define __grid_constant__

template <class T> T* aligned_shared_memory() { return shared_memory<T>(); }
inline uint32_t shared_address(const void* pointer) { return static_cast<const char*>(pointer) - shared_memory<char>(); }
inline void fence_async_proxy() {}
inline void publish_barriers() {}
inline void prefetch_map(const void*) {}
template <int REGISTERS> void keep_registers() {}
template <int REGISTERS> void claim_registers() {}

namespace host {
template <class T> T* swizzled(T* address, int row_bytes = 128) {
  return reinterpret_cast<T*>(uintptr_t(address) ^ (uintptr_t(address) >> 3 & (row_bytes - 16)));
}
}  // namespace host

#define F16_TERMS(word) unpack_f16(word), unpack_f16(word >> 16)
inline void mma_f16_k16(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1) {
  host::mma<4>(c, {F16_TERMS(a0), F16_TERMS(a2), F16_TERMS(a1), F16_TERMS(a3), F16_TERMS(b0), F16_TERMS(b1)});
}
inline void mma_f16_k8(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b0) {
  host::mma<2>(c, {F16_TERMS(a0), F16_TERMS(a1), F16_TERMS(b0)});
}

struct alignas(8) Barrier {
  int64_t arrivals : 12, missing : 12, phase : 2, bytes : 32;

  void init(int count) { arrivals = missing = count, phase = bytes = 0; }
  void arrive() {
    if (!missing) settle();
    if (missing <= 0) __builtin_trap();
    if (!--missing && !bytes && !is_owed_copies()) settle();
  }
  void arrive_expecting(int count) {
    if (!missing) settle();
    bytes += count, arrive();
  }
  void arrive_in_block(int block) { const_cast<Barrier*>(in_block(this, block))->arrive(); }
  void arrive_after_copies() {
    if (!missing) settle();
    host::Fiber& fiber = host::fibers[host::current];
    while (fiber.pending) owe(fiber.copies[--fiber.pending], false);
    arrive();
  }
  void wait(int parity) {
    host::poll([&] {
      if ((phase & 1) == parity && !missing) settle();
      return (phase & 1) != parity;
    });
  }

  void owe(host::Copy copy, bool counted) {
    using namespace host;
    if (owed_count % 1024 == 0) owed = static_cast<Owed*>(realloc(owed, (owed_count + 1024) * sizeof(Owed)));
    memset(copy.to, 0xFF, copy.bytes);
    owed[owed_count++] = {copy, this, counted, current};
  }
  bool is_owed_copies() const {
    for (int i = 0; i < host::owed_count; ++i)
      if (host::owed[i].barrier == this) return true;
    return false;
  }
  void settle() {
    using namespace host;
    int kept = 0;
    for (int i = 0; i < owed_count; ++i)
      if (owed[i].barrier == this) land(owed[i].copy), bytes -= owed[i].counted * owed[i].copy.bytes;
      else owed[kept++] = owed[i];
    owed_count = kept;
    if (!bytes) missing = arrivals, phase ^= 1;
  }
};

inline void sync_threads(int id, int threads) {
  auto& barrier = host::named_barriers[host::current / host::MAX_THREADS][id];
  const int round = barrier.round;
  if (++barrier.arrived == threads) barrier.arrived = 0, ++barrier.round;
  host::poll([&] { return barrier.round != round; });
}

inline void copy_bulk(void* to, const void* from, int bytes, Barrier& landed) {
  if ((uintptr_t(to) | uintptr_t(from) | bytes) % 16) __builtin_trap();
  landed.owe({to, from, bytes}, true);
}

inline void copy_bulk_to_cluster(void* to, const void* from, int bytes, Barrier& landed, int blocks) {
  for (int block = 0; block < blocks; ++block)
    copy_bulk(const_cast<char*>(in_block(static_cast<char*>(to), block)), from, bytes, *const_cast<Barrier*>(in_block(&landed, block)));
}

struct TensorMap {
  char* base;
  int64_t sizes[5], strides[5];
  int box[5], element_bytes;
  bool swizzled;

  // Calls visit(in shared memory, in the tensor, bytes of the 16 that lie inside the tensor).
  template <int RANK, class Visit>
  void for_each_chunk(const void* shared, const int (&at)[RANK], Visit visit) const {
    if (uintptr_t(shared) % (swizzled ? 1024 : 128) || at[0] * element_bytes % 16) __builtin_trap();
    int elements = 1;
    for (int d = 0; d < RANK; ++d) elements *= box[d];
    for (int first = 0; first < elements; first += 16 / element_bytes) {
      int64_t offset = 0, present = 16 / element_bytes;
      for (int d = 0, rest = first; d < RANK; rest /= box[d++]) {
        const int64_t index = int64_t(at[d]) + rest % box[d];
        offset += index * strides[d];
        present = index < 0 || index >= sizes[d] ? 0 : d ? present : min(present, sizes[0] - index);
      }
      char* chunk = static_cast<char*>(const_cast<void*>(shared)) + first * element_bytes;
      visit(swizzled ? host::swizzled(chunk) : chunk, base + offset * element_bytes, int(present) * element_bytes);
    }
  }
};

template <int RANK, class T>
Error describe_tensor(TensorMap& map, const T* base, const int64_t (&sizes)[RANK], const int64_t (&strides)[RANK],
                      const int (&box)[RANK], bool swizzled) {
  bool valid = uintptr_t(base) % 16 == 0 && strides[0] == 1 && box[0] * sizeof(T) % 16 == 0 && (!swizzled || box[0] * sizeof(T) == 128);
  map.base = reinterpret_cast<char*>(const_cast<T*>(base)), map.element_bytes = sizeof(T), map.swizzled = swizzled;
  for (int d = 0; d < RANK; ++d) {
    map.sizes[d] = sizes[d], map.strides[d] = strides[d], map.box[d] = box[d];
    valid &= sizes[d] > 0 && box[d] > 0 && box[d] <= 256 && (!d || strides[d] * sizeof(T) % 16 == 0);
  }
  return valid ? nullptr : "cannot launch: TMA cannot address this tensor";
}

template <int RANK>
void copy_box(void* to, const TensorMap& map, const int (&at)[RANK], Barrier& landed) {
  map.for_each_chunk(to, at, [&](char* chunk, const char* from, int present) {
    if (present) landed.owe({chunk, from, present}, true);
    if (present < 16) landed.owe({chunk + present, nullptr, 16 - present}, true);
  });
}

template <int RANK>
void copy_box_to_cluster(void* to, const TensorMap& map, const int (&at)[RANK], Barrier& landed, int blocks) {
  for (int block = 0; block < blocks; ++block)
    copy_box(const_cast<char*>(in_block(static_cast<char*>(to), block)), map, at, *const_cast<Barrier*>(in_block(&landed, block)));
}

template <bool TRANSPOSED = false, class Words>
Words load_matrices(const Words* row) {
  const Words* const* rows = host::exchange(row);
  const int g = host::current % 32 / 4, t = host::current % 4;
  const auto half = [&](int of_row) { return (*rows[of_row])[g / 2] >> g % 2 * 16 & 0xFFFF; };
  Words words;
  for (int i = 0; i < 4; ++i) words[i] = TRANSPOSED ? half(8 * i + 2 * t) | half(8 * i + 2 * t + 1) << 16 : (*rows[8 * i + g])[t];
  return words;
}

namespace host {
// The 8 words along k of one row of a matrix in shared memory, by the fields of its descriptor.
inline void read_row(uint32_t (&words)[8], uint64_t matrix, bool along_k, int row) {
  const auto field = [&](int bit) { return int(matrix >> bit & 0x3FFF) * 16; };
  if (!(matrix >> 62)) {
    const char* first = shared_memory<char>() + field(0) + row / 8 * field(32) + row % 8 * 16;
    memcpy(words, first, 16), memcpy(words + 4, first + field(16), 16);
    return;
  }
  const int line_bytes = 128 / int(matrix >> 62);
  const auto at = [&](int line, int byte) {
    return swizzled(shared_memory<char>() + field(0) + line / 8 * field(32) + line % 8 * line_bytes + byte, line_bytes);
  };
  if (field(0) % (8 * line_bytes) >= line_bytes || field(0) % 32) __builtin_trap();
  if (along_k) memcpy(words, at(row, 0), 16), memcpy(words + 4, at(row, 16), 16);
  else
    for (int k = 0; k < 16; ++k) memcpy(reinterpret_cast<uint16_t*>(words) + k, at(k, 2 * row / line_bytes * field(16) + 2 * row % line_bytes), 2);
}

// One thread's share of a wgmma: two rows.
struct Wgmma {
  float (*sums)[4];
  int n_tiles, batch;
  enum { TF32, BF16, F16 } type;
  uint64_t a, b;  // without `a`, its rows came in registers
  bool a_along_k, b_along_k;
  uint32_t rows[2][8];

  void decode(float (&values)[16], const uint32_t (&words)[8]) const {
    for (int i = 0; i < 16; ++i) {
      const uint32_t word = words[i / 2], half = word >> i % 2 * 16;
      values[i] = type == F16 ? unpack_f16(half) : __uint_as_float(type == BF16 ? half << 16 : i % 2 ? 0 : word & 0xFFFFE000u);
    }
  }

  void run() {
    float left[2][16], right[16];
    for (int h = 0; h < 2; ++h) {
      if (a) read_row(rows[h], a, a_along_k, current % 128 / 32 * 16 + current % 32 / 4 + 8 * h);
      decode(left[h], rows[h]);
    }
    for (int n = 0; n < 2 * n_tiles; ++n) {
      uint32_t words[8];
      read_row(words, b, b_along_k, n / 2 * 8 + current % 4 * 2 + n % 2);
      decode(right, words);
      double upper = 0, lower = 0;
      for (int k = 0; k < 16; ++k) upper += double(left[0][k]) * right[k], lower += double(left[1][k]) * right[k];
      add_truncating(sums[n / 2][n % 2], upper), add_truncating(sums[n / 2][2 + n % 2], lower);
    }
  }

  // As the tensor cores do, which is what makes long sums drift.
  static void add_truncating(float& sum, double term) {
    const double exact = sum + term;
    sum = exact;
    if (fabs(sum) > fabs(exact) && fabsf(sum) < INFINITY) sum = __uint_as_float(__float_as_uint(sum) - 1);
  }
};

// What a thread has started and not yet awaited.
struct Started {
  Wgmma wgmmas[64];
  int wgmma_count, batches;
};

inline Started& started() {
  void*& own = fibers[current].wgmmas;
  return *static_cast<Started*>(own ? own : own = calloc(1, sizeof(Started)));
}

template <auto ARITHMETIC, int N_TILES>
Wgmma& start_wgmma(float (&sums)[N_TILES][4], uint64_t a, uint64_t b, bool a_along_k, bool b_along_k) {
  using Kind = decltype(ARITHMETIC);
  constexpr bool IS_TF32 = ARITHMETIC == Kind::tf32_away || ARITHMETIC == Kind::tf32_even;
  constexpr auto TYPE = IS_TF32 ? Wgmma::TF32 : ARITHMETIC == Kind::float16 ? Wgmma::F16 : Wgmma::BF16;
  Started& own = started();
  if (own.wgmma_count == 64) __builtin_trap();
  return own.wgmmas[own.wgmma_count++] = {sums, N_TILES, own.batches, TYPE, a, b, a_along_k, b_along_k};
}
}  // namespace host

template <auto ARITHMETIC, int N_TILES, class Words>
void wgmma(float (&sums)[N_TILES][4], const Words& a, uint64_t b) {
  const Words* quad = host::exchange(a) + host::current % 32 / 4 * 4;
  host::Wgmma& started = host::start_wgmma<ARITHMETIC>(sums, 0, b, true, true);
  for (int i = 0; i < 16; ++i) started.rows[i / 8][i % 8] = quad[i % 4][i % 8 / 4 * 2 + i / 8];
}

template <auto ARITHMETIC, bool A_ALONG_K, bool B_ALONG_K, int N_TILES>
void wgmma(float (&sums)[N_TILES][4], uint64_t a, uint64_t b) { host::start_wgmma<ARITHMETIC>(sums, a, b, A_ALONG_K, B_ALONG_K); }

inline void begin_wgmmas() {}
inline void commit_wgmmas() { ++host::started().batches; }
template <class T> void pin(T&) {}

template <int IN_FLIGHT>
void await_wgmmas() {
  host::Started& own = host::started();
  int done = 0;
  while (done < own.wgmma_count && own.wgmmas[done].batch < own.batches - IN_FLIGHT) own.wgmmas[done++].run();
  memmove(own.wgmmas, own.wgmmas + done, (own.wgmma_count -= done) * sizeof(host::Wgmma));
  __syncwarp();
}

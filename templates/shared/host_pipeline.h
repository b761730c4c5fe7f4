// The host's side of arithmetic.cuh, pipeline.cuh and product.cu.j2.
//
// Whatever is asynchronous happens as late as it may: a copy lands when its barrier is awaited, with NaN in its
// place until then, and a wgmma reads shared memory and changes its sums when it is awaited.
#define __grid_constant__

template <class T> T* aligned_shared_memory() { return shared_memory<T>(); }
inline void fence_async_proxy() {}
inline void publish_barriers() {}
template <int REGISTERS> void keep_registers() {}
template <int REGISTERS> void claim_registers() {}

namespace host {
template <class T> T* swizzled(T* address, int row_bytes = 128) {
  return reinterpret_cast<T*>(uintptr_t(address) ^ (uintptr_t(address) >> 3 & (row_bytes - 16)));
}

inline float low_f16(uint32_t word) {
  const int exponent = word >> 10 & 31, fraction = word & 1023;
  const float size = exponent == 31 ? fraction ? NAN : INFINITY : exponent ? ldexpf(1024 + fraction, exponent - 25) : fraction * 0x1p-24f;
  return word & 0x8000 ? -size : size;
}
}  // namespace host

inline uint32_t f16_pair(float low, float high) {
  const auto rounded = [](float v) -> uint32_t {
    if (v != v) return 0x7FFF;
    const float size = fminf(fabsf(v), 65536.f);
    const int exponent = ilogbf(fmaxf(size, 0x1p-14f));
    return bool(signbit(v)) << 15 | (((exponent + 14) << 10) + int(nearbyintf(ldexpf(size, 10 - exponent))));
  };
  return rounded(low) | rounded(high) << 16;
}

#define F16_TERMS(word) host::low_f16(word), host::low_f16(word >> 16)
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
  const float* base;
  int64_t sizes[5], strides[5];
  int box[5];
  bool swizzled;
};

template <int RANK>
Error describe_tensor(TensorMap& map, const float* base, const int64_t (&sizes)[RANK], const int64_t (&strides)[RANK],
                      const int (&box)[RANK], bool swizzled) {
  bool valid = uintptr_t(base) % 16 == 0 && strides[0] == 1 && box[0] % 4 == 0 && (!swizzled || box[0] == 32);
  map.base = base, map.swizzled = swizzled;
  for (int d = 0; d < RANK; ++d) {
    map.sizes[d] = sizes[d], map.strides[d] = strides[d], map.box[d] = box[d];
    valid &= sizes[d] > 0 && box[d] > 0 && box[d] <= 256 && (!d || strides[d] % 4 == 0);
  }
  return valid ? nullptr : "cannot launch: the copy engine cannot address this tensor";
}

template <int RANK>
void copy_box(void* to, const TensorMap& map, const int (&at)[RANK], Barrier& landed) {
  if (uintptr_t(to) % (map.swizzled ? 1024 : 128) || at[0] % 4) __builtin_trap();
  int floats = 1;
  for (int d = 0; d < RANK; ++d) floats *= map.box[d];
  for (int first = 0; first < floats; first += 4) {
    int64_t offset = 0, present = 4;
    for (int d = 0, rest = first; d < RANK; rest /= map.box[d++]) {
      const int64_t index = int64_t(at[d]) + rest % map.box[d];
      offset += index * map.strides[d];
      present = index < 0 || index >= map.sizes[d] ? 0 : d ? present : min(present, map.sizes[0] - index);
    }
    float* chunk = map.swizzled ? host::swizzled(static_cast<float*>(to) + first) : static_cast<float*>(to) + first;
    if (present) landed.owe({chunk, map.base + offset, 4 * int(present)}, true);
    if (present < 4) landed.owe({chunk + present, nullptr, 16 - 4 * int(present)}, true);
  }
}

template <class Words>
Words load_matrices(const Words* row) {
  const Words* const* rows = host::exchange(row);
  Words words;
  for (int i = 0; i < 4; ++i) words[i] = (*rows[8 * i + host::current % 32 / 4])[host::current % 4];
  return words;
}

namespace host {
// One thread's share of a wgmma, with the 8 words of A for each of its two rows.
struct Wgmma {
  float (*sums)[4];
  const uint32_t* b;
  uint32_t a[2][8];
  int n_tiles, batch, row_bytes;
  enum { TF32, BF16, F16 } type;

  void run() const {
    const auto decode = [&](uint32_t word, int half) {
      if (type == F16) return low_f16(word >> 16 * half);
      return __uint_as_float(type == TF32 ? word & 0xFFFFE000u : half ? word & 0xFFFF0000u : word << 16);
    };
    for (int n = 0; n < 2 * n_tiles; ++n) {
      const uint32_t* row = b + row_bytes / 4 * (n / 2 * 8 + current % 4 * 2 + n % 2);
      double upper = 0, lower = 0;
      for (int word = 0; word < 8; ++word)
        for (int half = 0; half <= (type != TF32); ++half) {
          const double value = decode(*swizzled(row + word, row_bytes), half);
          upper += decode(a[0][word], half) * value, lower += decode(a[1][word], half) * value;
        }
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

struct Wgmmas {
  Wgmma started[64];
  int count, batches;
};

inline Wgmmas& wgmmas() {
  void*& own = fibers[current].wgmmas;
  return *static_cast<Wgmmas*>(own ? own : own = calloc(1, sizeof(Wgmmas)));
}
}  // namespace host

template <auto ARITHMETIC, int N_TILES, class Words, class Row>
void wgmma(float (&sums)[N_TILES][4], const Words& a, const Row* b, int chunk) {
  using Kind = decltype(ARITHMETIC);
  constexpr bool IS_TF32 = ARITHMETIC == Kind::tf32_away || ARITHMETIC == Kind::tf32_even;
  constexpr auto TYPE = IS_TF32 ? host::Wgmma::TF32 : ARITHMETIC == Kind::float16 ? host::Wgmma::F16 : host::Wgmma::BF16;
  host::Wgmmas& queue = host::wgmmas();
  if (uintptr_t(b) % (8 * sizeof(Row)) || chunk % 2 || queue.count == 64) __builtin_trap();
  const Words* quad = host::exchange(a) + host::current % 32 / 4 * 4;
  host::Wgmma& started = queue.started[queue.count++] = {sums, b->chunks[chunk].values, {}, N_TILES, queue.batches, sizeof(Row), TYPE};
  for (int i = 0; i < 16; ++i) started.a[i / 8][i % 8] = quad[i % 4][i % 8 / 4 * 2 + i / 8];
}

inline void begin_wgmmas() {}
inline void commit_wgmmas() { ++host::wgmmas().batches; }
template <class T> void pin(T&) {}

template <int IN_FLIGHT>
void await_wgmmas() {
  host::Wgmmas& queue = host::wgmmas();
  int done = 0;
  while (done < queue.count && queue.started[done].batch < queue.batches - IN_FLIGHT) queue.started[done++].run();
  memmove(queue.started, queue.started + done, (queue.count -= done) * sizeof(host::Wgmma));
  __syncwarp();
}

// The instructions that only attention uses, each with its stand-in on the host. It follows tensor_cores.cuh.
constexpr unsigned WARP = 0xFFFFFFFFu;

#ifdef __CUDACC__
DEVICE unsigned lanes_where(bool vote) { return __ballot_sync(WARP, vote); }
DEVICE bool any_lane(bool vote) { return __any_sync(WARP, vote); }
DEVICE unsigned or_of_lanes(unsigned bits) { return __reduce_or_sync(WARP, bits); }
DEVICE int lowest_bit(unsigned bits) { return __ffs(bits) - 1; }

// Never fused with the addition that follows.
DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }

// An infinity becomes the largest finite value.
DEVICE uint32_t pack_saturated_bf16(float low, float high) {
  uint32_t packed;
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
}

// Counts towards a `sync_threads`, and does not wait.
DEVICE void arrive_threads(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// True in one lane of a warp. Unlike a test of the lane's number, this lets TMA take its operands from uniform registers.
DEVICE bool is_elected() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// These are under a predicate. After a branch on the lane, the compiler would no longer take the warp's state for uniform.
DEVICE void arrive_if(bool wanted, Barrier& barrier) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p mbarrier.arrive.shared.b64 _, [%1]; }" ::"r"(int(wanted)), "r"(shared_address(&barrier)) : "memory");
}

DEVICE void arrive_in_block_if(bool wanted, Barrier& barrier, int block) {
  asm volatile("{ .reg .pred p; .reg .b32 there; setp.ne.b32 p, %0, 0; @p mapa.shared::cluster.u32 there, %1, %2;"
               "@p mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(int(wanted)), "r"(shared_address(&barrier)), "r"(block) : "memory");
}

DEVICE int load_shared_if(bool wanted, const int& from) {
  int value = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.shared.b32 %0, [%2]; }" : "+r"(value) : "r"(int(wanted)), "r"(shared_address(&from)) : "memory");
  return value;
}

// The inverse of load_matrices.
DEVICE void store_matrices(Pack<uint32_t, 4>* row, const Pack<uint32_t, 4>& words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], { %1, %2, %3, %4 };"
               ::"r"(shared_address(row)), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

// Atomic additions in L2, for which nothing waits. These take sm_90.
DEVICE void add_to_global(float* to, const float (&v)[4]) {
  asm volatile("red.global.add.v4.f32 [%0], { %1, %2, %3, %4 };" ::"l"(to), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]) : "memory");
}

// By a whole warp, of which one lane has TMA do it.
DEVICE void add_bulk(void* to, const void* shared, int bytes) {
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; @p cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               "cp.async.bulk.commit_group; }" ::"l"(to), "r"(shared_address(shared)), "r"(bytes) : "memory");
}

// Until this thread's are done, or have only read their shared memory.
template <bool ONLY_READ>
DEVICE void await_bulk_additions() {
  if constexpr (ONLY_READ) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  else asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

// start_wgmma<ADDS, A_ALONG_K, B_ALONG_K>(d, a, b) starts d = a * b, or d += a * b. The macro of wgmma.cu.j2 overloads it for each width.
template <bool ADDS, bool A_ALONG_K, bool B_ALONG_K>
void start_wgmma() = delete;
#else
inline unsigned or_of_lanes(unsigned bits) {
  const unsigned* of_lanes = host::exchange(bits);
  for (int lane = 0; lane < 32; ++lane) bits |= of_lanes[lane];
  return bits;
}
inline unsigned lanes_where(bool vote) { return or_of_lanes(unsigned(vote) << threadIdx.x % 32); }
inline bool any_lane(bool vote) { return lanes_where(vote); }
inline int lowest_bit(unsigned bits) { return __builtin_ctz(bits); }
inline float rounded_product(float a, float b) { return a * b; }

inline uint32_t pack_saturated_bf16(float low, float high) {
  const auto finite = [](float v) { return fabsf(v) > 0x1.FEp127f ? copysignf(0x1.FEp127f, v) : v; };
  return pack_bf16(finite(low), finite(high));
}

inline void arrive_threads(int id, int threads) {
  auto& barrier = host::named_barriers[host::current / host::MAX_THREADS][id];
  if (++barrier.arrived == threads) barrier.arrived = 0, ++barrier.round;
}

inline bool is_elected() { return threadIdx.x % 32 == 0; }
inline void arrive_if(bool wanted, Barrier& barrier) { wanted ? barrier.arrive() : void(); }
inline void arrive_in_block_if(bool wanted, Barrier& barrier, int block) { wanted ? barrier.arrive_in_block(block) : void(); }
inline int load_shared_if(bool wanted, const int& from) { return wanted ? from : 0; }

inline void store_matrices(Pack<uint32_t, 4>* row, const Pack<uint32_t, 4>& words) {
  Pack<uint32_t, 4>* const* rows = host::exchange(row);
  for (int i = 0; i < 4; ++i) (*rows[8 * i + threadIdx.x % 32 / 4])[threadIdx.x % 4] = words[i];
}

inline void add_to_global(float* to, const float (&v)[4]) {
  for (int e = 0; e < 4; ++e) to[e] += v[e];
}

// As late as it may: when it is awaited.
static struct { float* to; const float* from; int count; } bulk_additions[host::MAX_THREADS];

inline void add_bulk(void* to, const void* shared, int bytes) {
  if (is_elected()) bulk_additions[threadIdx.x] = {static_cast<float*>(to), static_cast<const float*>(shared), bytes / 4};
}

template <bool ONLY_READ>
void await_bulk_additions() {
  for (auto& own = bulk_additions[threadIdx.x]; own.count; --own.count) *own.to++ += *own.from++;
}

template <bool ADDS, bool A_ALONG_K, bool B_ALONG_K, int N_TILES, class A>
void start_wgmma(float (&d)[N_TILES][4], const A& a, uint64_t b) {
  if (!ADDS) memset(d, 0, sizeof d);
  if constexpr (sizeof a == sizeof b) wgmma<ARITHMETIC, A_ALONG_K, B_ALONG_K>(d, a, b);
  else wgmma<ARITHMETIC>(d, a, b), host::started().wgmmas[host::started().wgmma_count - 1].b_along_k = B_ALONG_K;
}
#endif

// CUDA on one CPU core: the names of cuda.cuh, and the built-ins that the templates use.
//
// Blocks run one after another and each thread is a fiber. To make bugs show, a warp, or a block of
// a cluster, runs as far ahead of the others as its barriers let it, their order flips from block
// to block, and shared memory is NaN before and after its block, with a guard band behind it.
#include <math.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __host__
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __forceinline__ inline
#define __launch_bounds__(...)
#define EXPORTED extern "C" __attribute__((visibility("default")))

using Stream = void*;
using Error = const char*;
constexpr bool ON_GPU = false;

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
static dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace host {
constexpr int MAX_THREADS = 1024, MAX_CLUSTER = 16, STACK_BYTES = 128 << 10, RESIDENT_BLOCKS = 3;
constexpr int MAX_SHARED_BYTES = 227 << 10, GUARD_BYTES = 4096;

enum State { READY, POLLING, AT_WARP_BARRIER, AT_BLOCK_BARRIER, AT_CLUSTER_BARRIER, DONE };
struct Copy {
  void* to;
  const void* from;
  int bytes;
};
static struct Fiber {
  jmp_buf resume;
  State state;
  bool exists;  // once made, it serves one thread after another
  unsigned exchanges, pending;
  Copy* copies;
  void* wgmmas;
} fibers[MAX_CLUSTER * MAX_THREADS];
static struct Owed {
  Copy copy;
  const void* barrier;
  bool counted;  // against the bytes that the barrier expects
  int thread;
}* owed;
static int owed_count;
static struct { int arrived, round; } named_barriers[MAX_CLUSTER][16];
static jmp_buf scheduler;
static void (*body)(void*);
static void* closure;
static char* stacks[MAX_CLUSTER];
static int64_t widest_shared_bytes;
static Error failure;  // the first of this launch
static int current;
static bool reversed, progressed;
alignas(1024) static unsigned char shared[MAX_CLUSTER][MAX_SHARED_BYTES + GUARD_BYTES];

// A library has one set of fibers and of shared memory, so launches from several threads run one after another.
struct LaunchLock {
  static inline pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  LaunchLock() { pthread_mutex_lock(&mutex); }
  ~LaunchLock() { pthread_mutex_unlock(&mutex); }
};

__attribute__((noinline)) static void wait(State state) {
  Fiber& fiber = fibers[current];
  fiber.state = state, progressed |= state != POLLING;
  if (!_setjmp(fiber.resume)) _longjmp(scheduler, 1);
}

template <class Condition>
void poll(Condition holds) {
  progressed = true;
  while (!holds()) wait(POLLING);
  progressed = true;
}

inline void land(const Copy& copy) { copy.from ? memcpy(copy.to, copy.from, copy.bytes) : memset(copy.to, 0, copy.bytes); }

// ucontext only starts a fiber: switching with it would cost a system call each time.
__attribute__((noinline)) static void resume(int thread) {
  current = thread;
  const int block = thread / MAX_THREADS, own = thread % MAX_THREADS;
  threadIdx = {own % blockDim.x, own / blockDim.x % blockDim.y, own / blockDim.x / blockDim.y};
  if (_setjmp(scheduler)) return;
  if (fibers[thread].exists) _longjmp(fibers[thread].resume, 1);
  fibers[thread].exists = true;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stacks[block] + size_t(own) * STACK_BYTES, 0, STACK_BYTES};
  makecontext(&start, [] { for (;;) body(closure), wait(DONE); }, 0);
  setcontext(&start);
}

static int release(int first, int count, State barrier) {
  int released = 0;
  for (int thread = first; thread < first + count; ++thread)
    if (fibers[thread].state == barrier) fibers[thread].state = READY, ++released;
  return released;
}

// Until each of its threads is done or waits for the cluster, or until some poll for what has not come yet.
static Error advance_block(int block, int threads, int& polling) {
  const int base = block * MAX_THREADS;
  do {
    for (int turn = 0; turn < threads; turn += 32) {
      const int first = base + (reversed ? threads - 32 - turn : turn);
      int met, held, polls;
      do {
        held = 0;
        for (int lane = 0; lane < 32; ++lane) {
          const int thread = first + (reversed ? 31 - lane : lane);
          if (fibers[thread].state == READY) resume(thread);
          held += fibers[thread].state == AT_BLOCK_BARRIER || fibers[thread].state == AT_CLUSTER_BARRIER;
        }
        polling += polls = release(first, 32, POLLING);
      } while ((met = polls ? 0 : release(first, 32, AT_WARP_BARRIER)) && !held);
      if (met) return "only part of a warp reached a shuffle or an mma";
    }
  } while (!polling && release(base, threads, AT_BLOCK_BARRIER));
  return nullptr;
}

static Error run_cluster(int blocks, int used, int64_t shared_bytes) {
  const int threads = (used + 31) / 32 * 32, first_y = blockIdx.y;
  for (int block = 0; block < blocks; ++block) {
    memset(shared[block], 0xFF, shared_bytes + GUARD_BYTES);
    for (int thread = 0; thread < threads; ++thread) {
      Fiber& fiber = fibers[block * MAX_THREADS + thread];
      fiber.state = thread < used ? READY : DONE, fiber.exchanges = fiber.pending = 0;
    }
  }
  reversed = !reversed, owed_count = 0;
  memset(named_barriers, 0, blocks * sizeof named_barriers[0]);
  for (int waiting = 1; waiting;) {
    int polling = 0;
    waiting = 0, progressed = false;
    for (int turn = 0; turn < blocks; ++turn) {
      const int block = reversed ? blocks - 1 - turn : turn;
      blockIdx.y = first_y + block;
      int polls = 0, stays = 0;
      if (Error error = advance_block(block, threads, polls)) return error;
      for (int thread = 0; thread < threads; ++thread) stays += fibers[block * MAX_THREADS + thread].state != DONE;
      if (!stays && blocks > 1) memset(shared[block], 0xFF, shared_bytes);
      waiting += stays, polling += polls;
    }
    if (polling && !progressed) return "a deadlock: threads wait at a barrier that nothing will complete";
    for (int block = 0; block < blocks && !polling; ++block) release(block * MAX_THREADS, threads, AT_CLUSTER_BARRIER);
  }
  blockIdx.y = first_y;
  for (int block = 0; block < blocks; ++block)
    for (int i = 0; i < GUARD_BYTES; ++i)
      if (shared[block][shared_bytes + i] != 0xFF) return "a write past the end of shared memory";
  return failure;
}

// Every lane offers one value and gets all 32. Two buffers take turns, so one barrier is enough.
template <class T>
const T* exchange(const T& value) {
  static T buffers[MAX_CLUSTER * MAX_THREADS / 32][2][32];  // other warps run while a lane of this one polls
  T* lanes = buffers[current / 32][fibers[current].exchanges++ % 2];
  lanes[current % 32] = value;
  wait(AT_WARP_BARRIER);
  return lanes;
}

// Lane 4g + t offers N terms along K of rows g and g + 8 of a, and of column g of b.
template <int N>
struct Terms {
  float upper[N], lower[N], column[N];
};

template <int N>
void mma(float (&c)[4], const Terms<N>& mine) {
  const Terms<N>* lanes = exchange(mine);
  const int g = current % 32 / 4, t = current % 4;
  for (int j = 0; j < 2; ++j) {
    float upper = 0, lower = 0;
    for (int k = 0; k < 4; ++k)
      for (int i = 0; i < N; ++i) {
        const float b = lanes[4 * (2 * t + j) + k].column[i];
        upper += lanes[4 * g + k].upper[i] * b, lower += lanes[4 * g + k].lower[i] * b;
      }
    c[j] += upper, c[2 + j] += lower;
  }
}
}  // namespace host

inline float __uint_as_float(uint32_t bits) { float v; return memcpy(&v, &bits, 4), v; }
inline uint32_t __float_as_uint(float v) { uint32_t bits; return memcpy(&bits, &v, 4), bits; }
inline float rsqrtf(float v) { return 1.f / sqrtf(v); }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf
#define __logf logf
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
constexpr int warpSize = 32;
template <class T, class U> auto min(T a, U b) { return b < a ? b : a; }
template <class T, class U> auto max(T a, U b) { return a < b ? b : a; }
template <class T> T __ldg(const T* address) { return *address; }
template <class T> T atomicAdd(T* address, T v) { const T old = *address; return *address += v, old; }
template <class T> T atomicMax(T* address, T v) { const T old = *address; return *address = max(old, v), old; }
template <class T> T __shfl_sync(unsigned, T v, int lane) { return host::exchange(v)[lane % 32]; }
template <class T> T from_lane(T v, int lane) { return __shfl_sync(0, v, lane); }
template <class T> T __shfl_xor_sync(unsigned mask, T v, int bits) { return __shfl_sync(mask, v, host::current ^ bits); }
template <class T> T __shfl_down_sync(unsigned mask, T v, int by) { return __shfl_sync(mask, v, host::current + (host::current % 32 + by < 32) * by); }
template <class T> T __shfl_up_sync(unsigned mask, T v, int by) { return __shfl_sync(mask, v, host::current - (host::current % 32 >= by) * by); }
inline void __syncthreads() { host::wait(host::AT_BLOCK_BARRIER); }
inline bool __syncthreads_or(bool vote) {
  static bool of_blocks[host::MAX_CLUSTER];
  bool& any = of_blocks[host::current / host::MAX_THREADS];
  return __syncthreads(), any = false, __syncthreads(), any |= vote, __syncthreads(), any;
}
inline void __syncwarp(unsigned = 0) { host::exchange(0); }

template <class T> T* shared_memory() { return reinterpret_cast<T*>(host::shared[host::current / host::MAX_THREADS]); }
template <class T> const T* in_block(const T* shared, int block) {
  return reinterpret_cast<const T*>(host::shared[block] + (reinterpret_cast<const char*>(shared) - shared_memory<char>()));
}
inline void cluster_sync() { host::wait(host::AT_CLUSTER_BARRIER); }
inline void leave_cluster() { cluster_sync(); }
// The block runs to its end, and then the launch returns the message.
inline void fail(Error message) { host::failure = host::failure ? host::failure : message; }
inline int afresh(int v) { return v; }
inline float exp2_approx(float v) { return v < -126.f ? 0.f : exp2f(v); }
inline float divide_by_constant(float v, float constant) { return v / constant; }
inline float reciprocal_approx(float v) { return fabsf(v) > 0x1p126f ? 0.f : 1.f / v; }

// A copy lands only when it is awaited; until then its place holds NaN.
template <int BYTES>
void copy_async(void* to, const void* from, bool present) {
  if (uintptr_t(to) % BYTES || (present && uintptr_t(from) % BYTES)) __builtin_trap();
  host::Fiber& fiber = host::fibers[host::current];
  if (fiber.pending % 64 == 0) fiber.copies = static_cast<host::Copy*>(realloc(fiber.copies, (fiber.pending + 64) * sizeof(host::Copy)));
  fiber.copies[fiber.pending++] = {memset(to, 0xFF, BYTES), present ? from : nullptr, BYTES};
}

template <int BYTES>
void stream_async(void* to, const void* from, bool present) { copy_async<BYTES>(to, from, present); }

inline void await_copies() {
  host::Fiber& fiber = host::fibers[host::current];
  while (fiber.pending) host::land(fiber.copies[--fiber.pending]);
  // Those that a barrier waits for are among them.
  for (host::Owed* each = host::owed; each < host::owed + host::owed_count; ++each)
    if (!each->counted && each->thread == host::current) host::land(each->copy), each->copy.bytes = 0;
}

template <int N, bool EVICTED = false>
void store_global(float* address, const float (&v)[N]) {
  if (uintptr_t(address) % min(sizeof v, 16u)) __builtin_trap();
  memcpy(address, v, sizeof v);
}

template <int N>
void store_global_if(bool wanted, float* address, const float (&v)[N]) {
  if (wanted) store_global(address, v);
}

inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }

inline uint32_t pack_f16(float low, float high) {
  const auto rounded = [](float v) -> uint32_t {
    const uint32_t sign = __float_as_uint(v) >> 16 & 0x8000, bits = __float_as_uint(fabsf(v)) - (112 << 23);
    if (!(fabsf(v) < 65520.f)) return v != v ? 0x7FFF : sign | 0x7C00;
    return sign | (fabsf(v) < 0x1p-14f ? uint32_t(rintf(fabsf(v) * 0x1p24f)) : (bits + 0xFFF + (bits >> 13 & 1)) >> 13);
  };
  return rounded(low) | rounded(high) << 16;
}

inline float unpack_f16(uint16_t bits) {
  const uint32_t size = bits & 0x7FFF;
  const float v = size < 0x400 ? size * 0x1p-24f : __uint_as_float((size << 13) + ((size < 0x7C00 ? 112 : 224) << 23));
  return bits >> 15 ? -v : v;
}

#define BF16_PAIR(word) __uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000u)
#define TF32(word) __uint_as_float(word & 0xFFFFE000u)
inline void mma_bf16_k16(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1) {
  host::mma<4>(c, {BF16_PAIR(a0), BF16_PAIR(a2), BF16_PAIR(a1), BF16_PAIR(a3), BF16_PAIR(b0), BF16_PAIR(b1)});
}
inline void mma_bf16_k8(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b0) {
  host::mma<2>(c, {BF16_PAIR(a0), BF16_PAIR(a1), BF16_PAIR(b0)});
}
inline void mma_tf32_k8(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1) {
  host::mma<2>(c, {TF32(a0), TF32(a2), TF32(a1), TF32(a3), TF32(b0), TF32(b1)});
}

template <class... Parameters>
int resident_blocks(void (*)(Parameters...), int, int64_t) { return host::RESIDENT_BLOCKS; }

inline void await_earlier_launches() {}
inline void prefetch_to_l2(const void*, int = 0) {}

inline void load_once_if(bool wanted, uint32_t (&words)[4], const void* address) {
  if (wanted && uintptr_t(address) % 16) __builtin_trap();
  host::land({words, wanted ? address : nullptr, 16});
}

template <int CLUSTER = 1, bool EARLY = false, class... Parameters>
Error launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, int64_t shared_bytes, Stream, Parameters... parameters) {
  using namespace host;
  const int threads = block.x * block.y * block.z;
  if (shared_bytes > MAX_SHARED_BYTES) return "cannot launch: too much shared memory";
  if (threads < 1 || threads > MAX_THREADS) return "cannot launch: a block has 1 to 1024 threads";
  if (!grid.x || !grid.y || !grid.z || grid.x >> 31 || grid.y >> 16 || grid.z >> 16) return "cannot launch: invalid grid";
  if (CLUSTER > 1 && (CLUSTER > MAX_CLUSTER || grid.y != CLUSTER)) return "cannot launch: invalid cluster";
  const LaunchLock lock;
  for (int each = 0; each < CLUSTER; ++each)
    if (!stacks[each]) stacks[each] = static_cast<char*>(malloc(size_t(MAX_THREADS) * STACK_BYTES));
  auto call = [&] { kernel(parameters...); };
  body = [](void* function) { (*static_cast<decltype(call)*>(function))(); };
  closure = &call, gridDim = grid, blockDim = block, failure = nullptr;
  widest_shared_bytes = max(widest_shared_bytes, shared_bytes);
  Error error = nullptr;
  for (blockIdx.z = 0; blockIdx.z < grid.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y += CLUSTER)
      for (blockIdx.x = 0; blockIdx.x < grid.x && !error; ++blockIdx.x) error = run_cluster(CLUSTER, threads, shared_bytes);
  // A worker loads hundreds of libraries, and each would hold on to these.
  for (int each = 1; each < CLUSTER; ++each) free(stacks[each]), stacks[each] = nullptr;
  // After an error, fibers are stuck inside the kernel.
  for (int thread = error ? 0 : MAX_THREADS; thread < CLUSTER * MAX_THREADS; ++thread) fibers[thread].exists = false;
  return error;
}

EXPORTED void usage(int64_t* shared_bytes, int64_t*) { *shared_bytes = host::widest_shared_bytes; }

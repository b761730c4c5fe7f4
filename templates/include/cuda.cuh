// What only a GPU can do. host.h gives every name here a second life on the CPU.
using Stream = cudaStream_t;
using Error = const char*;  // null where all went well
[[maybe_unused]] constexpr bool ON_GPU = true;

template <class T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ __align__(16) unsigned char dynamic_shared_memory[];
  return reinterpret_cast<T*>(dynamic_shared_memory);
}

// A device-side assert, as in PyTorch's kernels. Unlike `assert`, it stays under NDEBUG.
__device__ __forceinline__ void fail(const char* message) { __assert_fail(message, __FILE__, __LINE__, "autotune"); }

// A shuffle of any struct, by a whole warp.
template <class T>
__device__ __forceinline__ T from_lane(T value, int lane) {
  union Words {
    T value;
    uint32_t at[sizeof(T) / 4];
  } words{value};
#pragma unroll
  for (int i = 0; i < sizeof(T) / 4; ++i) words.at[i] = __shfl_sync(0xFFFFFFFFu, words.at[i], lane % 32);
  return words.value;
}

// A cluster is the blocks that differ only in blockIdx.y. Before sm_90 none can be launched.
__device__ __forceinline__ void cluster_sync() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
#endif
}

// Before a block leaves, so that others can read its shared memory until then. It waits for no store.
__device__ __forceinline__ void leave_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
}

// The same place in the shared memory of another block of the cluster.
template <class T>
__device__ __forceinline__ const T* in_block(const T* shared, int block) {
#if __CUDA_ARCH__ >= 900
  return static_cast<const T*>(__cluster_map_shared_rank(shared, block));
#else
  return shared;
#endif
}

// Programmatic dependent launch. Each thread of a kernel that `launch_early` starts calls this before it reads or writes
// global memory, or leaves. From then on, the next such kernel may start in its turn.
__device__ __forceinline__ void await_earlier_launches() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// It changes no value, so it may come before `await_earlier_launches`.
__device__ __forceinline__ void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// The same for a run of bytes. Its start and its length are multiples of 16.
__device__ __forceinline__ void prefetch_to_l2(const void* start, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#endif
}

// 16 bytes that no thread will read again: they take no room in L1, and are the first to leave L2. Zeros unless `wanted`.
__device__ __forceinline__ void load_once_if(bool wanted, uint32_t (&words)[4], const void* address) {
  asm volatile("{.reg .pred p; .reg .b64 policy; setp.ne.b32 p, %5, 0; createpolicy.fractional.L2::evict_first.b64 policy;"
               "mov.b32 %0, 0; mov.b32 %1, 0; mov.b32 %2, 0; mov.b32 %3, 0;"
               "@p ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0,%1,%2,%3}, [%4], policy;}"
               : "=&r"(words[0]), "=&r"(words[1]), "=&r"(words[2]), "=&r"(words[3]) : "l"(address), "r"(int(wanted)) : "memory");
}

// The same value, but what is computed from it is computed again, and not held in registers since the last time.
__device__ __forceinline__ int afresh(int v) {
  asm volatile("" : "+r"(v));
  return v;
}

__device__ __forceinline__ float exp2_approx(float v) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(v));
  return v;
}

__device__ __forceinline__ float reciprocal_approx(float v) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(v));
  return v;
}

// As PyTorch does it on a GPU. On the CPU it divides.
__device__ __forceinline__ float divide_by_constant(float v, float constant) { return v * (1.f / constant); }

// From global to shared memory, past the registers. What is not `present` arrives as zeros.
template <int BYTES>
__device__ __forceinline__ void copy_async(void* to, const void* from, bool present) {
  const uint32_t shared = __cvta_generic_to_shared(to);
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared), "l"(from), "n"(BYTES), "r"(present ? BYTES : 0) : "memory");
}

// The same, and past L1 too where the hardware allows it: beside much shared memory, L1 has room for few copies at a time.
template <int BYTES>
__device__ __forceinline__ void stream_async(void* to, const void* from, bool present) {
  const uint32_t shared = __cvta_generic_to_shared(to);
  if constexpr (BYTES < 16) copy_async<BYTES>(to, from, present);
  else asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(from), "r"(present ? 16 : 0) : "memory");
}

// Waits for this thread's own copies.
__device__ __forceinline__ void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A plain vector store gets split up where another branch stores the same values one by one.
// What is EVICTED is the first to leave the caches.
template <int N, bool EVICTED = false>
__device__ __forceinline__ void store_global(float* address, const float (&v)[N]) {
  if constexpr (N == 8)
    store_global<4, EVICTED>(address, {v[0], v[1], v[2], v[3]}), store_global<4, EVICTED>(address + 4, {v[4], v[5], v[6], v[7]});
  else if constexpr (EVICTED && N == 4)
    asm volatile("st.global.cs.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(address), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]));
  else if constexpr (EVICTED && N == 2)
    asm volatile("st.global.cs.v2.f32 [%0], {%1,%2};" ::"l"(address), "f"(v[0]), "f"(v[1]));
  else if constexpr (N == 4)
    asm volatile("st.global.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(address), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]));
  else if constexpr (N == 2)
    asm volatile("st.global.v2.f32 [%0], {%1,%2};" ::"l"(address), "f"(v[0]), "f"(v[1]));
  else
    *address = v[0];
}

// Under a predicate and not a branch, so that the values for several stores are computed side by side.
template <int N>
__device__ __forceinline__ void store_global_if(bool wanted, float* address, const float (&v)[N]) {
  if constexpr (N == 8)
    store_global_if<4>(wanted, address, {v[0], v[1], v[2], v[3]}), store_global_if<4>(wanted, address + 4, {v[4], v[5], v[6], v[7]});
  else if constexpr (N == 4)
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.f32 [%1], {%2,%3,%4,%5};}" ::"r"(int(wanted)), "l"(address),
                 "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]));
  else if constexpr (N == 2)
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.f32 [%1], {%2,%3};}" ::"r"(int(wanted)), "l"(address), "f"(v[0]), "f"(v[1]));
  else
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2;}" ::"r"(int(wanted)), "l"(address), "f"(v[0]));
}

// Unlike fmaxf and fminf, these hand a NaN on. From sm_80 on each is one instruction.
__device__ __forceinline__ float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

__device__ __forceinline__ float min_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}

__device__ __forceinline__ uint32_t pack_f16(float low, float high) {
  uint32_t packed;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
#else
  asm("{.reg .b16 l, h; cvt.rn.f16.f32 l, %2; cvt.rn.f16.f32 h, %1; mov.b32 %0, {l, h};}" : "=r"(packed) : "f"(high), "f"(low));
#endif
  return packed;
}

__device__ __forceinline__ float unpack_f16(uint16_t bits) {
  float v;
  asm("cvt.f32.f16 %0, %1;" : "=f"(v) : "h"(bits));
  return v;
}

// c (16 x 8) += a (16 x K) * b (K x 8), in the fragment layouts of the PTX manual.
__device__ __forceinline__ void mma_bf16_k16(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t a2,
                                             uint32_t a3, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

__device__ __forceinline__ void mma_bf16_k8(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b0) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(b0));
}

__device__ __forceinline__ void mma_tf32_k8(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t a2,
                                            uint32_t a3, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

static int device_attribute(cudaDeviceAttr attribute) {
  int device = 0, value = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&value, attribute, device);
  return value;
}

// 0 where the kernel cannot run. Remembered, because asking the driver takes longer than a launch.
static int blocks_per_sm(const void* kernel, int threads, int64_t shared_bytes) {
  static thread_local struct {
    const void* kernel;
    int64_t shared_bytes;
    int device, threads, blocks;
  } answers[8];
  static thread_local unsigned asked;
  int device = 0, blocks = 0;
  cudaGetDevice(&device);
  for (const auto& known : answers)
    if (known.kernel == kernel && known.shared_bytes == shared_bytes && known.device == device && known.threads == threads)
      return known.blocks;
  const int most = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  if (shared_bytes > most) return 0;
  cudaFuncAttributes attributes{};
  if (shared_bytes && !cudaFuncGetAttributes(&attributes, kernel) && shared_bytes > attributes.maxDynamicSharedSizeBytes)
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most - attributes.sharedSizeBytes);
  if (threads > 1024 || cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes)) return 0;
  answers[asked++ % 8] = {kernel, shared_bytes, device, threads, blocks};
  return blocks;
}

// How many blocks of a kernel the whole GPU holds at once.
template <class... Parameters>
int resident_blocks(void (*kernel)(Parameters...), int threads, int64_t shared_bytes) {
  return blocks_per_sm((const void*)kernel, threads, shared_bytes) * device_attribute(cudaDevAttrMultiProcessorCount);
}

static thread_local struct {
  const void* kernel;
  int64_t blocks, threads, shared_bytes;
} widest_launch;

static cudaError_t launch_with(int cluster, bool early, const void* kernel, dim3 grid, dim3 block, void** parameters, size_t shared_bytes, Stream stream) {
  cudaLaunchAttribute attributes[2]{};
  cudaLaunchConfig_t config{grid, block, shared_bytes, stream, attributes, 0};
  if (cluster > 1) {
    if (cluster > 8) cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
    attributes[0].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {1, grid.y, 1};
  }
  if (early) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  return cudaLaunchKernelExC(&config, kernel, parameters);
}

// With a CLUSTER over 1, grid.y must equal it.
template <int CLUSTER = 1, bool EARLY = false, class... Parameters>
Error launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, int64_t shared_bytes,
             Stream stream, Parameters... parameters) {
  const int threads = block.x * block.y * block.z;
  if (!blocks_per_sm((const void*)kernel, threads, shared_bytes)) {
    const cudaError_t status = cudaGetLastError();
    return status ? cudaGetErrorString(status) : "cannot launch: too many threads or registers, or too much shared memory";
  }
  const int64_t blocks = int64_t(grid.x) * grid.y * grid.z;
  if (blocks >= widest_launch.blocks) widest_launch = {(const void*)kernel, blocks, threads, shared_bytes};
  void* pointers[] = {&parameters..., nullptr};
  constexpr int ARCHITECTURES[] = {__CUDA_ARCH_LIST__};
  constexpr bool IS_EARLY = EARLY && ARCHITECTURES[0] >= 900 && CUDART_VERSION >= 12030;  // older ones cannot capture it
  const cudaError_t status = CLUSTER > 1 || IS_EARLY ? launch_with(CLUSTER, IS_EARLY, (const void*)kernel, grid, block, pointers, shared_bytes, stream)
                                                     : cudaLaunchKernel((const void*)kernel, grid, block, pointers, shared_bytes, stream);
  if (status) cudaGetLastError();  // or PyTorch would take it for its own at its next launch
  return status ? cudaGetErrorString(status) : nullptr;
}

#define EXPORTED extern "C" __attribute__((visibility("default")))

// Of the widest launch so far: bytes of shared memory, and occupancy in percent.
EXPORTED void usage(int64_t* shared_bytes, int64_t* occupancy) {
  const auto& last = widest_launch;
  if (!last.kernel) return;
  cudaFuncAttributes attributes{};
  cudaFuncGetAttributes(&attributes, last.kernel);
  *shared_bytes = last.shared_bytes + attributes.sharedSizeBytes;
  *occupancy = 100 * blocks_per_sm(last.kernel, last.threads, last.shared_bytes) * last.threads /
               device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
}

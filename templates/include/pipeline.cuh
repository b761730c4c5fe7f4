// Copies that run beside the arithmetic, and the barriers that say when they have landed.
// host_pipeline.h gives these names a second life on the CPU.
#ifdef __CUDACC__
#ifndef LEAN_HEADERS
#include <cuda.h>
#endif

// Swizzled tiles start at multiples of 1024 bytes.
template <class T>
DEVICE T* aligned_shared_memory() {
  extern __shared__ __align__(1024) unsigned char aligned_dynamic_shared_memory[];
  return reinterpret_cast<T*>(aligned_dynamic_shared_memory);
}

DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A phase passes when all its arrivals, and all the bytes that they announced, have come.
struct Barrier {
  uint64_t state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(this)) : "memory");
  }
  // Arrives once this thread's calls of copy_async have landed.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  DEVICE void arrive_in_block(int block) {
    asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [there]; }"
                 ::"r"(shared_address(this)), "r"(block) : "memory");
  }
  DEVICE bool has_passed(int parity) {
    uint32_t passed;
#if __CUDA_ARCH__ >= 900
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
#else
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
#endif
                 : "=r"(passed) : "r"(shared_address(this)), "r"(parity) : "memory");
    return passed;
  }
  DEVICE void wait(int parity) { while (!has_passed(parity)) {} }
};

// Between ordinary writes to shared memory and reads of it by wgmma or TMA.
DEVICE void fence_async_proxy() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// After `init`, and before the block or the cluster meets.
DEVICE void publish_barriers() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
  fence_async_proxy();
}

// A __syncthreads() of some whole warps. The id is from 1 to 15.
DEVICE void sync_threads(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// A warpgroup that only copies hands its registers to those that compute.
template <int REGISTERS>
DEVICE void keep_registers() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
#endif
}

template <int REGISTERS>
DEVICE void claim_registers() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
#endif
}

// The value is computed by here, and not later: not inside a branch, nor among wgmmas, which would then run one at a time.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)); }
DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)); }
template <class T>
DEVICE void pin(T*& global) {
  asm volatile("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
}

// sm_90's TMA. Addresses and sizes are multiples of 16 bytes.
DEVICE void copy_bulk(void* to, const void* from, int bytes, Barrier& landed) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&landed)) : "memory");
}

// To the same place in each block of the cluster, and counted by the barrier of each.
DEVICE void copy_bulk_to_cluster(void* to, const void* from, int bytes, Barrier& landed, int blocks) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&landed)), "h"(uint16_t((1 << blocks) - 1)) : "memory");
}

using TensorMap = CUtensorMap;

inline void* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  return function;
}

// The driver needs a current context, and a new thread has none until the runtime binds its device's.
template <class Encode>
Error encode_in_context(Encode encoded) {
  if (encoded()) return nullptr;
  int device = 0;
  cudaGetDevice(&device);
  cudaSetDevice(device);
  return encoded() ? nullptr : "cannot launch: TMA cannot address this tensor";
}

// A tensor, innermost dimension first, and the box in which it is copied. Strides count elements, and are 1 and then
// multiples of 16 bytes. A swizzled box has rows of 128 bytes, with 16-byte chunk c of row r at c ^ r % 8.
template <int RANK, class T>
Error describe_tensor(TensorMap& map, const T* base, const int64_t (&sizes)[RANK], const int64_t (&strides)[RANK],
                      const int (&box)[RANK], bool swizzled) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(driver_function("cuTensorMapEncodeTiled"));
  cuuint64_t extents[RANK], stride_bytes[RANK + 1];
  cuuint32_t box_extents[RANK], steps[RANK];
  for (int d = 0; d < RANK; ++d) extents[d] = sizes[d], stride_bytes[d] = sizeof(T) * strides[d], box_extents[d] = box[d], steps[d] = 1;
  constexpr auto TYPE = sizeof(T) == 4 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  return encode_in_context([&] {
    return encode && !encode(&map, TYPE, RANK, const_cast<T*>(base), extents, stride_bytes + 1, box_extents, steps,
                             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  });
}

// These change no value, so they may come before `await_earlier_launches`.
DEVICE void prefetch_map(const void* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }

// What lies outside the tensor arrives as zeros, and counts as bytes too. The box starts at a multiple of 16 bytes.
template <int RANK>
DEVICE void copy_box(void* to, const TensorMap& map, const int (&at)[RANK], Barrier& landed) {
  const auto on = [&](int d) { return d < RANK ? at[d] : 0; };
#define COPY_BOX(rank, coordinates)                                                                                            \
  if constexpr (RANK == rank)                                                                                                  \
    asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {" coordinates \
                 "}], [%2];" ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(&landed)),                                \
                 "r"(on(0)), "r"(on(1)), "r"(on(2)), "r"(on(3)), "r"(on(4)) : "memory")
  COPY_BOX(2, "%3, %4");
  COPY_BOX(3, "%3, %4, %5");
  COPY_BOX(4, "%3, %4, %5, %6");
  COPY_BOX(5, "%3, %4, %5, %6, %7");
}

template <int RANK>
DEVICE void copy_box_to_cluster(void* to, const TensorMap& map, const int (&at)[RANK], Barrier& landed, int blocks) {
  static_assert(RANK == 3 || RANK == 4);
#define COPY_BOX_TO_CLUSTER(rank, coordinates)                                                                                 \
  if constexpr (RANK == rank)                                                                                                  \
    asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {" \
                 coordinates "}], [%2], %7;" ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(&landed)),                \
                 "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[RANK - 1]), "h"(uint16_t((1 << blocks) - 1)) : "memory")
  COPY_BOX_TO_CLUSTER(3, "%3, %4, %5");
  COPY_BOX_TO_CLUSTER(4, "%3, %4, %5, %6");
}
#endif

// A place in a ring of buffers. Its reader waits for `full` with `parity`, and its writer for `empty` with `parity ^ 1`.
template <int STAGES>
struct Cursor {
  int stage = 0, parity = 0;

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }

  DEVICE Cursor next() const {
    Cursor after = *this;
    return after.advance(), after;
  }
};

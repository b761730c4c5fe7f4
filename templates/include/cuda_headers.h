// Parsing cuda_runtime.h and cuda.h takes longer than compiling a small kernel, so a build keeps them out unless its
// source asks for the former. These are the parts that the templates use. They compile to the same kernels.
#ifndef CUDART_VERSION
#define LEAN_HEADERS
#define __CUDA_INCLUDE_COMPILER_INTERNAL_HEADERS__
#define __CUDA_DEVICE_RUNTIME_API_H__
#define __TEXTURE_INDIRECT_FUNCTIONS_H__
#define __SURFACE_INDIRECT_FUNCTIONS_H__
#define _BITS_FLOATN_H  // glibc's copies of each function, for _Float32 and the like
#include <crt/host_config.h>
#include <cuda_runtime_api.h>
#include <vector_functions.h>
#include <crt/common_functions.h>
#include <crt/device_functions.h>
#include <device_launch_parameters.h>

// Of sm_32_intrinsics.h, which has over 300 such functions.
#define DEFINE_LDG(T, Register, type, constraint)                                    \
  __device__ inline T __ldg(const T* address) {                                      \
    Register v;                                                                      \
    asm volatile("ld.global.nc." type " %0, [%1];" : constraint(v) : "l"(address));  \
    return v;                                                                        \
  }
#if defined __SM_32_INTRINSICS_H__ && !defined __SM_32_INTRINSICS_HPP__
DEFINE_LDG(signed char, unsigned, "s8", "=r") DEFINE_LDG(unsigned char, unsigned, "u8", "=r")
DEFINE_LDG(short, unsigned short, "s16", "=h") DEFINE_LDG(unsigned short, unsigned short, "u16", "=h")
DEFINE_LDG(int, unsigned, "s32", "=r") DEFINE_LDG(unsigned, unsigned, "u32", "=r")
DEFINE_LDG(long, unsigned long, "s64", "=l") DEFINE_LDG(unsigned long, unsigned long, "u64", "=l")
DEFINE_LDG(float, float, "f32", "=f") DEFINE_LDG(double, double, "f64", "=d")
__device__ inline float4 __ldg(const float4* address) {
  float4 v;
  asm volatile("ld.global.nc.v4.f32 {%0,%1,%2,%3}, [%4];" : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "l"(address));
  return v;
}
#endif

// Of cuda.h: the driver's ABI for tensor maps.
using cuuint32_t = unsigned;
using cuuint64_t = unsigned long;
using CUtensorMap = struct CUtensorMap_st;
struct CUtensorMap_st { alignas(CUDART_VERSION >= 13000 ? 128 : 64) cuuint64_t opaque[16]; };
enum CUtensorMapDataType { CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16, CU_TENSOR_MAP_DATA_TYPE_FLOAT32 = 7 };
enum CUtensorMapInterleave { CU_TENSOR_MAP_INTERLEAVE_NONE };
enum CUtensorMapSwizzle { CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_SWIZZLE_32B, CU_TENSOR_MAP_SWIZZLE_64B, CU_TENSOR_MAP_SWIZZLE_128B };
enum CUtensorMapL2promotion { CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2, CU_TENSOR_MAP_L2_PROMOTION_L2_256B };
enum CUtensorMapFloatOOBfill { CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE };
int cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t rank, void* base, const cuuint64_t* extents, const cuuint64_t* strides,
                           const cuuint32_t* box, const cuuint32_t* steps,
                           CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill);
int cuTensorMapEncodeIm2col(CUtensorMap*, CUtensorMapDataType, cuuint32_t rank, void* base, const cuuint64_t* extents, const cuuint64_t* strides,
                            const int* lower, const int* upper, cuuint32_t channels, cuuint32_t pixels, const cuuint32_t* steps,
                            CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill);
#endif
#include <assert.h>
#include <stdint.h>

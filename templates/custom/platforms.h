// What lets a user's CUDA, with its own launches, build for a GPU and for the host.
#define AUTOTUNE 1

// Of a launch in a user's function, where CUDA would not tell.
static thread_local Error launch_error;

#define QUOTED_(text) #text
#define QUOTED(text) QUOTED_(text)
#define LAUNCH_ASTRAY \
  ::launch_error = __FILE__ ":" QUOTED(__LINE__) ": this launch names no stream. Write <<<grid, block, 0, stream>>>", LAUNCH

#ifdef __CUDACC__
// torch's flags switch these off for its own Half, which is not here.
#undef __CUDA_NO_HALF_OPERATORS__
#undef __CUDA_NO_HALF_CONVERSIONS__
#undef __CUDA_NO_HALF2_OPERATORS__
#undef __CUDA_NO_BFLOAT16_CONVERSIONS__
#include <cuda_runtime.h>  // the build then leaves none of it out

#define ONLY_ON_GPU(...) __VA_ARGS__
#define ONLY_ON_HOST(...)
#define DYNAMIC_SHARED_ON_HOST(...)
#define LAUNCH
#define CONFIGURED(...) <<<__VA_ARGS__>>>

inline Error error_of(int status) {
  const cudaError_t last = cudaGetLastError();
  return status || last ? cudaGetErrorString(status ? cudaError_t(status) : last) : nullptr;
}
#else
#define ONLY_ON_GPU(...)
#define ONLY_ON_HOST(...) __VA_ARGS__
#define DYNAMIC_SHARED_ON_HOST(name, ...) __VA_ARGS__* const name = ::shared_memory<__VA_ARGS__>()
#define LAUNCH ::configured([&](auto... given_) {
#define CONFIGURED(...) (given_...); }, __VA_ARGS__)

template <class Kernel>
auto configured(Kernel kernel, dim3 grid, dim3 block, size_t shared_bytes = 0, Stream stream = nullptr) {
  return [=](auto... given) {
    auto thread = [&] { kernel(given...); };
    const Error error = launch(+[](decltype(thread)* call) { (*call)(); }, grid, block, shared_bytes, stream, &thread);
    launch_error = launch_error ? launch_error : error;
  };
}

// CUDA's is no template, so it converts its second argument.
template <class T, class U> T atomicAdd(T* address, U v) { return atomicAdd(address, T(v)); }

// Shuffles within groups of `width` lanes.
template <class T> T __shfl_sync(unsigned mask, T v, int lane, int width) { return __shfl_sync(mask, v, host::current / width * width + (lane & (width - 1))); }
template <class T> T __shfl_xor_sync(unsigned mask, T v, int bits, int width) {
  return __shfl_xor_sync(mask, v, bits * ((host::current ^ bits) / width <= host::current / width));
}
template <class T> T __shfl_down_sync(unsigned mask, T v, int by, int width) { return __shfl_down_sync(mask, v, by * (host::current % width + by < width)); }
template <class T> T __shfl_up_sync(unsigned mask, T v, int by, int width) { return __shfl_up_sync(mask, v, by * (host::current % width >= by)); }

using cudaStream_t = Stream;
enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t status) { return status ? "invalid argument" : "no error"; }
inline cudaError_t cudaMemsetAsync(void* start, int byte, size_t bytes, Stream) { return memset(start, byte, bytes), cudaSuccess; }
template <class Kernel> cudaError_t cudaFuncSetAttribute(Kernel, cudaFuncAttribute, int) { return cudaSuccess; }

inline Error error_of(int status) { return status ? "the launching function returns an error" : nullptr; }
#endif

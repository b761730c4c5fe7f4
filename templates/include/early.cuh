// For the kernels that `launch_early` starts. A load through the read-only path (ld.global.nc) promises that nothing
// writes there while the kernel lives, so the compiler may move it ahead of `await_earlier_launches`, where the kernel
// before this one is still writing. An ordinary load stays behind the wait.
#define __ldg(...) (*(__VA_ARGS__))
#undef STARTS_EARLY
#define STARTS_EARLY true

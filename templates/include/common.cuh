// Device code that every kernel may use, on the GPU and on the host alike.
#define DEVICE __device__ __forceinline__
#define HOST_DEVICE __host__ __device__ __forceinline__
#define RETURN_ON_ERROR(call) if (Error error = (call)) return error

template <class T> HOST_DEVICE constexpr T ceil_div(T a, int b) { return (a + b - 1) / b; }
template <class T> HOST_DEVICE constexpr T round_up(T a, int b) { return ceil_div(a, b) * b; }
HOST_DEVICE constexpr int min_of(int a, int b) { return a < b ? a : b; }
HOST_DEVICE constexpr int gcd(int a, int b) { return b ? gcd(b, a % b) : a; }

// The kernel may start while the one before it still runs: see `await_earlier_launches`.
template <int CLUSTER = 1, class... Parameters>
Error launch_early(void (*kernel)(Parameters...), dim3 grid, dim3 block, int64_t shared_bytes, Stream stream, Parameters... parameters) {
  return launch<CLUSTER, true>(kernel, grid, block, shared_bytes, stream, parameters...);
}

// For kernels that several templates share: they start early in those that include early.cuh.
#define STARTS_EARLY false

// Dividing an index is cheaper where the compiler knows that it is not negative.
DEVICE uint32_t natural(int32_t index) { return index; }
DEVICE uint64_t natural(int64_t index) { return index; }
template <class T> DEVICE T natural(T index) { return index; }
DEVICE bool within(int64_t index, int64_t size) { return uint64_t(index) < uint64_t(size); }

// The value, unless its operation was given what PyTorch refuses.
template <class T>
DEVICE T checked(T value, bool is_valid, const char* message) {
  if (!is_valid) fail(message);
  return value;
}

// N neighbours that move in one instruction.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T values[N];
  DEVICE T& operator[](int i) { return values[i]; }
  DEVICE const T& operator[](int i) const { return values[i]; }
};

template <int N, class T>
DEVICE Pack<T, N> load(const T* address) { return *reinterpret_cast<const Pack<T, N>*>(address); }

template <class T>
struct Same {
  T value;
  DEVICE T operator[](int) const { return value; }
};

template <int N, class T>
DEVICE Pack<T, N> spread(T value) {
  Pack<T, N> pack;
#pragma unroll
  for (int e = 0; e < N; ++e) pack[e] = value;
  return pack;
}

template <int N, class T>
DEVICE void store(T* address, const Pack<T, N>& pack) { *reinterpret_cast<Pack<T, N>*>(address) = pack; }

// To nearest even. Before sm_80, and on the host, no instruction does it.
DEVICE uint32_t pack_bf16(float low, float high) {
#if __CUDA_ARCH__ >= 800
  uint32_t packed;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
#else
  const auto rounded = [](float v) -> uint32_t {
    const uint32_t bits = __float_as_uint(v);
    return v != v ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return rounded(low) | rounded(high) << 16;
#endif
}

// The two half-precision types only hold a number: it is read as a float, and rounded to nearest even when written.
template <bool BRAIN>
struct Half {
  uint16_t bits;

  Half() = default;
  DEVICE Half(float v) : bits(pair(v, 0.f)) {}
  DEVICE operator float() const { return BRAIN ? __uint_as_float(uint32_t(bits) << 16) : unpack_f16(bits); }

  // Two in a word, which takes one instruction.
  static DEVICE uint32_t pair(float low, float high) { return BRAIN ? pack_bf16(low, high) : pack_f16(low, high); }
  static DEVICE float low(uint32_t pair) { return of_bits(pair); }
  static DEVICE float high(uint32_t pair) { return BRAIN ? __uint_as_float(pair & 0xFFFF0000u) : unpack_f16(pair >> 16); }
  static DEVICE Half of_bits(uint16_t bits) {
    Half half;
    half.bits = bits;
    return half;
  }
};
using Float16 = Half<false>;
using BFloat16 = Half<true>;

// The nearest value that T can hold.
template <class T> DEVICE float round_to(float v) { return T(v); }
template <> DEVICE float round_to<BFloat16>(float v) { return __uint_as_float(pack_bf16(0.f, v)); }

// For the constants that only one of PyTorch's backends rounds.
template <class T> DEVICE float round_on_gpu(float v) { return ON_GPU ? round_to<T>(v) : v; }
template <class T> DEVICE float round_on_cpu(float v) { return ON_GPU ? v : round_to<T>(v); }

template <bool BRAIN>
DEVICE Half<BRAIN> __ldg(const Half<BRAIN>* address) { return Half<BRAIN>::of_bits(__ldg(&address->bits)); }

// Floats to halves go two at a time, and halves to floats come straight out of their words.
template <class To, class From, int N>
DEVICE Pack<To, N> convert(const From (&from)[N]) {
  Pack<To, N> to;
  [[maybe_unused]] uint32_t words[(N + 1) / 2];
  if constexpr (N % 2 == 0 && sizeof(To) == 2 && sizeof(From) == 4) {
#pragma unroll
    for (int w = 0; w < N / 2; ++w) words[w] = To::pair(from[2 * w], from[2 * w + 1]);
    memcpy(&to, words, sizeof to);
  } else if constexpr (N % 2 == 0 && sizeof(To) == 4 && sizeof(From) == 2) {
    memcpy(words, from, sizeof from);
#pragma unroll
    for (int w = 0; w < N / 2; ++w) to[2 * w] = From::low(words[w]), to[2 * w + 1] = From::high(words[w]);
  } else {
#pragma unroll
    for (int e = 0; e < N; ++e) to[e] = To(from[e]);
  }
  return to;
}

// A pack that is read later than it is made. Halves stay two to a register: one by one they would take
// twice as many, and be taken apart, and so waited for, where they are loaded.
template <class T, int N>
struct Pairs {
  Pack<uint32_t, N / 2> words;

  Pairs() = default;
  DEVICE Pairs(const Pack<T, N>& pack) { memcpy(&words, &pack, sizeof words); }
  DEVICE float operator[](int e) const { return e % 2 ? T::high(words[e / 2]) : T::low(words[e / 2]); }
};
template <class T, int N> struct HeldAs { using Type = Pack<T, N>; };
template <bool BRAIN, int N> struct HeldAs<Half<BRAIN>, N> { using Type = Pairs<Half<BRAIN>, N>; };
template <bool BRAIN> struct HeldAs<Half<BRAIN>, 1> { using Type = Pack<Half<BRAIN>, 1>; };
template <class T, int N> using Held = typename HeldAs<T, N>::Type;

template <int N, class T>
DEVICE Pack<float, N> load_floats(const T* address) { return convert<float>(load<N>(address).values); }

template <int N, bool EVICTED = false, bool BRAIN>
DEVICE void store_global(Half<BRAIN>* address, const float (&v)[N]) {
  if constexpr (N == 1) *address = v[0];
  else {
    float words[N / 2];
#pragma unroll
    for (int w = 0; w < N / 2; ++w) words[w] = __uint_as_float(Half<BRAIN>::pair(v[2 * w], v[2 * w + 1]));
    store_global<N / 2, EVICTED>(reinterpret_cast<float*>(address), words);
  }
}

template <int N, bool BRAIN>
DEVICE void store_global_if(bool wanted, Half<BRAIN>* address, const float (&v)[N]) {
  if constexpr (N == 1) {
    if (wanted) *address = v[0];
  } else {
    float words[N / 2];
#pragma unroll
    for (int w = 0; w < N / 2; ++w) words[w] = __uint_as_float(Half<BRAIN>::pair(v[2 * w], v[2 * w + 1]));
    store_global_if(wanted, reinterpret_cast<float*>(address), words);
  }
}

// The sum over each aligned group of LANES lanes, in all of them.
template <int LANES, class T>
DEVICE T lane_sum(T value) {
#pragma unroll
  for (int distance = LANES / 2; distance; distance /= 2) value += __shfl_xor_sync(0xFFFFFFFFu, value, distance);
  return value;
}

// Unlike fmaxf and fminf, these hand a NaN on, as PyTorch does.
DEVICE float maximum(float a, float b) { return max_or_nan(a, b); }
DEVICE float minimum(float a, float b) { return min_or_nan(a, b); }

DEVICE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
DEVICE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
DEVICE int64_t floored_quotient(int64_t a, int64_t b) {
  if (!ON_GPU && b == -1) return -uint64_t(a);  // a CPU traps on the one quotient that overflows
  return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0;
}

// With the divisor's sign, as Python's %.
DEVICE float floored_remainder(float a, float b) {
  const float truncated = fmodf(a, b);
  return truncated != 0.f && (truncated < 0.f) != (b < 0.f) ? truncated + b : truncated;
}

// The special-function unit is good to a few ulp, which these two activations do not amplify.
DEVICE float exp_approx(float v) { return exp2_approx(v * 1.44269504f); }
DEVICE float sigmoid(float v) { return reciprocal_approx(1.f + exp_approx(-v)); }

// Within 4e-6 of its own size. Near 0 the difference would cancel, and the series takes over.
DEVICE float tanh_approx(float v) {
  return fabsf(v) < 0.0625f ? v * (1.f - 0.33333333f * (v * v)) : 1.f - 2.f * reciprocal_approx(1.f + exp2_approx(2.88539008f * v));
}

// For a divisor that many values share, so that the compiler takes its reciprocal once. One step of
// Newton's gives the quotient's last bit, without the branch that `/` has for the edges of the range.
DEVICE float divide_by_shared(float v, float divisor) {
  const float scale = fabsf(divisor) < 0x1p-100f ? 0x1p64f : fabsf(divisor) > 0x1p100f ? 0x1p-64f : 1.f;
  const float reciprocal = reciprocal_approx(divisor * scale), rough = v * reciprocal;
  const float fine = fmaf(fmaf(-rough, divisor * scale, v), reciprocal, rough);
  return (fine == fine ? fine : rough) * scale;
}

// The normal distribution's tail is 2 to the power of a polynomial, to within 2e-8: half the instructions of erff.
DEVICE float normal_distribution(float v) {
  const float a = fabsf(v);
  const float high = (((-2.33492619e-6f * a + 3.37375604e-5f) * a - 1.61292686e-4f) * a - 1.91706131e-4f) * a + 7.12686824e-3f;
  const float beyond = exp2_approx((((high * a - 0.0525336154f) * a - 0.459198266f) * a - 1.151106f) * a - 1.f);
  return v > 0.f ? 1.f - beyond : beyond;
}
DEVICE float polynomial_gelu(float v) { return v * normal_distribution(v); }
DEVICE float gelu_slope(float v) { return normal_distribution(v) + v * 0.39894228f * exp2_approx(-0.72134752f * v * v); }

// Of the approximation by tanh, where (1 + tanh(u)) / 2 is sigmoid(2 u).
DEVICE float tanh_gelu_slope(float v) {
  const float share = sigmoid(v * (1.59576912f + 0.0713548163f * v * v));
  return share + v * share * (1.f - share) * (1.59576912f + 0.214064449f * v * v);
}

// log(1 + exp(v)) is max(v, 0) + log(1 + e) with e = exp(-|v|), and up to 1 a polynomial gives log(1 + e) / e.
DEVICE float polynomial_softplus(float v) {
  const float e = exp_approx(-fabsf(v));
  const float high = (((0.00521882996f * e - 0.0294774547f) * e + 0.078241013f) * e - 0.1367165f) * e + 0.191149116f;
  return ((((high * e - 0.248472974f) * e + 0.33320111f) * e - 0.499995977f) * e + 1.f) * e + fmaxf(v, 0.f);
}

// tanh(log(1 + e)) = n / (n + 2) with n = e (e + 2). From 20 on, that is 1 in float32.
DEVICE float mish(float v) {
  const float e = exp_approx(fminf(v, 20.f)), n = e * (e + 2.f);
  return v * (n * reciprocal_approx(n + 2.f));
}

// A knob that only the launch reads. A search builds a kernel once for all its values, and finds it by the mark.
struct LaunchKnob {
  volatile int64_t value, mark = 0x626f6e6b2d6e7572;  // "run-knob"
};

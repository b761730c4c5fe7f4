// How the operands of a product are rounded.
enum class Arithmetic { float32, split_bf16, tf32_away, tf32_even, bfloat16, float16 };

// Operands that are of a 16-bit type already: one product on the tensor cores is exact.
HOST_DEVICE constexpr bool is_half(Arithmetic arithmetic) { return arithmetic == Arithmetic::bfloat16 || arithmetic == Arithmetic::float16; }

#ifdef __CUDACC__
DEVICE void mma_f16_k16(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 { %0,%1,%2,%3 }, { %4,%5,%6,%7 }, { %8,%9 }, { %0,%1,%2,%3 };"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

DEVICE void mma_f16_k8(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b0) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 { %0,%1,%2,%3 }, { %4,%5 }, { %6 }, { %0,%1,%2,%3 };"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(b0));
}
#endif

// On pairs of float16 where that is the arithmetic, and else on pairs of bfloat16.
template <Arithmetic ARITHMETIC>
DEVICE void mma_k16(float (&c)[4], const Pack<uint32_t, 4>& a, uint32_t b0, uint32_t b1) {
  if constexpr (ARITHMETIC == Arithmetic::float16) mma_f16_k16(c, a[0], a[1], a[2], a[3], b0, b1);
  else mma_bf16_k16(c, a[0], a[1], a[2], a[3], b0, b1);
}

// To the 10 mantissa bits of TF32, with ties broken as cuDNN broke them for this layer. What was read from a 16-bit
// type needs no rounding.
template <Arithmetic ARITHMETIC>
DEVICE float rounded(float v) {
  if (ARITHMETIC == Arithmetic::float32 || is_half(ARITHMETIC) || v != v) return v;
  const uint32_t bits = __float_as_uint(v);
  const uint32_t half = ARITHMETIC == Arithmetic::tf32_away ? 0x1000 : 0xFFF + (bits >> 13 & 1);
  return __uint_as_float((bits + half) & 0xFFFFE000u);
}

// Two neighbours along K, as the tensor cores take them.
//   split_bf16: each value is high + low; `first` holds both high parts and `second` both low parts.
//   tf32:       one value a word.
//   16 bits:    `first` holds both values, and `second` nothing.
struct Encoded {
  uint32_t first, second;
};

template <Arithmetic ARITHMETIC>
DEVICE Encoded encode(float u, float v) {
  if constexpr (ARITHMETIC == Arithmetic::split_bf16) {
    // An infinity goes into the low part, which meets only the other operand's high part:
    // as a high part it would also meet a low part of either sign, and make a NaN.
    const auto finite = [](float value) { return fabsf(value) < 3.38e38f ? value : 0.f; };
    const uint32_t high = pack_bf16(finite(u), finite(v));
    return {high, pack_bf16(u - __uint_as_float(high << 16), v - __uint_as_float(high & 0xFFFF0000u))};
  } else if constexpr (is_half(ARITHMETIC)) {
    return {ARITHMETIC == Arithmetic::float16 ? pack_f16(u, v) : pack_bf16(u, v), 0};
  } else {
    return {__float_as_uint(rounded<ARITHMETIC>(u)), __float_as_uint(rounded<ARITHMETIC>(v))};
  }
}

// A lane's share of 16 rows for two steps of 8 along K: word 2 * step + (row >= 8).
struct Fragment {
  Pack<uint32_t, 4> first, second;
};

// c += a * b over STEPS (1 or 2) steps. Split products drop only low * low.
template <Arithmetic ARITHMETIC, int STEPS>
DEVICE void multiply(float (&c)[4], const Fragment& a, const Encoded (&b)[STEPS]) {
  if constexpr (is_half(ARITHMETIC)) {
    if constexpr (STEPS == 2) mma_k16<ARITHMETIC>(c, a.first, b[0].first, b[1].first);
    else if constexpr (ARITHMETIC == Arithmetic::float16) mma_f16_k8(c, a.first[0], a.first[1], b[0].first);
    else mma_bf16_k8(c, a.first[0], a.first[1], b[0].first);
  } else if constexpr (ARITHMETIC != Arithmetic::split_bf16) {
#pragma unroll
    for (int s = 0; s < STEPS; ++s)
      mma_tf32_k8(c, a.first[2 * s], a.first[2 * s + 1], a.second[2 * s], a.second[2 * s + 1], b[s].first, b[s].second);
  } else if constexpr (STEPS == 2) {
    mma_bf16_k16(c, a.second[0], a.second[1], a.second[2], a.second[3], b[0].first, b[1].first);
    mma_bf16_k16(c, a.first[0], a.first[1], a.first[2], a.first[3], b[0].second, b[1].second);
    mma_bf16_k16(c, a.first[0], a.first[1], a.first[2], a.first[3], b[0].first, b[1].first);
  } else {
    mma_bf16_k16(c, a.second[0], a.second[1], a.first[0], a.first[1], b[0].first, b[0].second);
    mma_bf16_k8(c, a.first[0], a.first[1], b[0].first);
  }
}

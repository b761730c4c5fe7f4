// One unit's step. It gets the two products of each gate, with their biases, in PyTorch's order of gates.
// SLOTS is GATES, padded so that a tile of 16 rows has whole units. BOUNDED: |h| never exceeds both 1 and |h0|.

// The hardware's tanh is good to only 11 bits. Near 0 the quotient cancels, and the series takes over.
DEVICE float hyperbolic_tangent(float v) {
  const float square = v * v, series = fmaf(v * square, fmaf(square, 2.f / 15, -1.f / 3), v);
  const float quotient = fmaf(-2.f, reciprocal_approx(1.f + exp2_approx(v * 2.88539008f)), 1.f);
  return square < 0.01f ? series : quotient;
}

struct State { float h, c; };

struct Lstm {
  static constexpr int GATES = 4, SLOTS = 4;
  static constexpr bool BOUNDED = true;

  DEVICE static State step(State last, const float* input, const float* hidden) {
    const auto gate = [&](int i) { return input[i] + hidden[i]; };
    const float c = fmaf(sigmoid(gate(1)), last.c, sigmoid(gate(0)) * hyperbolic_tangent(gate(2)));
    return {sigmoid(gate(3)) * hyperbolic_tangent(c), c};
  }
};

struct Gru {
  static constexpr int GATES = 3, SLOTS = 4;
  static constexpr bool BOUNDED = true;

  DEVICE static State step(State last, const float* input, const float* hidden) {
    const float fresh = hyperbolic_tangent(fmaf(sigmoid(input[0] + hidden[0]), hidden[2], input[2]));
    return {fmaf(sigmoid(input[1] + hidden[1]), last.h - fresh, fresh)};
  }
};

template <bool TANH>
struct Elman {
  static constexpr int GATES = 1, SLOTS = 1;
  static constexpr bool BOUNDED = TANH;

  DEVICE static State step(State, const float* input, const float* hidden) {
    return {TANH ? hyperbolic_tangent(*input + *hidden) : maximum(*input + *hidden, 0.f)};
  }
};

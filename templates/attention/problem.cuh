// What the kernels know of an attention. For each batch, head and query:
//
//   weight[key] = score(Q[query] . K[key]), and then the softmax of that over the keys, if there is one
//   out[query]  = the sum of weight[key] * V[key]
//
// problem.cu.j2 defines `struct Problem : PlainProblem`, with all of these members, and hides those of PlainProblem
// that do not hold for it:
//
//   static constexpr int HEAD_SIZE, VALUE_SIZE;  // of Q and K, and of V and the result: multiples of 8
//   static constexpr int GROUP;                  // query head h reads head h / GROUP of K and V
//   static HOST_DEVICE Sizes sizes(const Arguments&);
//   static HOST_DEVICE View<const Element> q(const Arguments&), k(const Arguments&), v(const Arguments&);
//   static HOST_DEVICE View<Element> out(const Arguments&);
//
//   // The model's whole function, with its masks. A masked key gets the model's fill, or 0 if there is no softmax.
//   static DEVICE float score(const Arguments&, float product, int batch, int head, int query, int key);
//
// A backward reads `out` and its gradient, and has these too:
//
//   static HOST_DEVICE View<const Element> d_out(const Arguments&);
//   static constexpr int SUMMED_HEADS;   // query head h adds to head h / SUMMED_HEADS of dK and dV. It divides GROUP.
//   static constexpr bool HAS_BIAS;      // whether `unmasked_score` reads a tensor
//   static constexpr float SLOPE_SCALE;  // times `slope` or `unmasked_slope`, which are called as `score` is: its derivative by the product
//
// Every function is called with indices in range, and may load from tensors.

// Sizes that do not vary are literals, and fold into the code. `heads` counts those of Q.
struct Sizes {
  int64_t batches, heads, queries, keys;
};

// Rows of neighbours in memory, which start at multiples of 16 bytes. Strides count elements. Those of batch and head may be 0.
template <class T>
struct View {
  T* start;
  int64_t batch_stride, head_stride, row_stride;

  HOST_DEVICE T* row(int batch, int head, int index) const { return start + batch * batch_stride + head * head_stride + index * row_stride; }
};

// Of some pairs of query and key: `none` if the mask hides each, `all` if it changes no score, and else `partial`,
// which is never wrong. A tile with none is skipped, and one with all gets `unmasked_score`.
// The kernels have a fourth, `some`: each pair has none or all.
enum class Coverage : uint8_t { none = 1, all = 2, some = 3, partial = 7 };

// The coverage of two sets of pairs together.
DEVICE Coverage join(Coverage a, Coverage b) { return Coverage(int(a) | int(b)); }

// The coverage of one set under two masks, both of which apply.
DEVICE Coverage under_both(Coverage a, Coverage b) { return a == Coverage::none || b == Coverage::none ? Coverage::none : join(a, b); }

// A first and a last index.
struct Span {
  int first, last;
};

struct PlainProblem {
  static constexpr bool SOFTMAX = true;

  // Where the coverage is `all`, the score is SCALE * unmasked_score. SCALE is positive, and costs no instruction.
  static constexpr float SCALE = 1.f;
  static DEVICE float unmasked_score(const Arguments&, float product, int batch, int head, int query, int key) { return product; }

  // Without a mask, `score` is never called.
  static constexpr bool HAS_MASK = false;

  // The part of the mask that follows from the indices.
  static DEVICE Coverage coverage(const Arguments&, int batch, int head, Span queries, Span keys) { return Coverage::all; }

  // The part that is read from tensors on every call, and the indices besides the key's that it depends on. Both parts apply.
  static constexpr bool MASK_IS_TENSOR = false, MASK_BY_BATCH = false, MASK_BY_HEAD = false, MASK_BY_QUERY = false;
  static DEVICE Coverage coverage_at(const Arguments&, int batch, int head, int query, int key) { return Coverage::all; }

  // Where a mask's fill may be finite, hidden keys count in a row that has no others. So a row whose log-sum-exp over
  // the tiles that were not skipped is at most FLOOR, such as half the fill, is computed again over all keys.
  static constexpr bool FILL_IS_FINITE = false;
  static constexpr float FLOOR = 0.f;

  // A row whose scores are all -inf gives NaN, as softmax does, or zeros, as scaled_dot_product_attention does.
  static constexpr bool EMPTY_ROW_IS_ZERO = false;

  // What a forward leaves for its backward: each row's log-sum-exp, and the total of exp(score - that). The total is 1,
  // but where a mask's fill is so large that the log-sum-exp has no digits left for the number of keys.
  static constexpr bool KEEPS_LOG_SUM_EXP = false, KEEPS_TOTAL = false;
  static HOST_DEVICE View<float> log_sum_exp(const Arguments&) { return {}; }
  static HOST_DEVICE View<float> total(const Arguments&) { return {}; }

  // An empty row's log-sum-exp is -inf. In PyTorch's fused operators it is 0, and a head is padded with inf to this many rows.
  static DEVICE int operators_rows(const Arguments&) { return 0; }

  // A gradient that nothing needs has no start.
  static HOST_DEVICE View<Element> dq(const Arguments&) { return {}; }
  static HOST_DEVICE View<Element> dk(const Arguments&) { return {}; }
  static HOST_DEVICE View<Element> dv(const Arguments&) { return {}; }
};

// One instruction, good to 2^-11: for a soft cap on scores that the model holds in half precision.
DEVICE float rough_tanh(float v) {
#ifdef __CUDA_ARCH__
  asm("tanh.approx.f32 %0, %0;" : "+f"(v));
  return v;
#else
  return tanhf(v);
#endif
}

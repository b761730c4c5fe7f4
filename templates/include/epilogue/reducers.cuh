// `Merged` is the type in which the results of boxes are put together.
struct Sum {
  using Merged = double;
  static constexpr float NONE = 0.f;
  template <class T> static DEVICE T of(T a, T b) { return a + b; }
};
struct Largest {
  using Merged = float;
  static constexpr float NONE = -INFINITY;
  static DEVICE float of(float a, float b) { return max_or_nan(a, b); }
};
struct Smallest {
  using Merged = float;
  static constexpr float NONE = INFINITY;
  static DEVICE float of(float a, float b) { return min_or_nan(a, b); }
};

// What a thread knows of a row so far. Each starts empty, can `add` the value at step k, and can
// `merge` what another thread knows. NaN is handed on as PyTorch does. __fsub_rn keeps a product
// from being fused into the difference, after which a value would no longer equal its own maximum.
template <class T>
struct Sum {
  T sum = 0;
  DEVICE void add(T value, Step) { sum += value; }
  DEVICE void merge(const Sum& other) { sum += other.sum; }
  DEVICE T total() const { return sum; }
  DEVICE float mean(float count) const { return sum / count; }
};

struct Product {
  float product = 1.f;
  DEVICE void add(float value, Step) { product *= value; }
  DEVICE void merge(const Product& other) { product *= other.product; }
  DEVICE float total() const { return product; }
};

struct Largest {
  float top = -INFINITY;
  DEVICE void add(float value, Step) { top = maximum(top, value); }
  DEVICE void merge(const Largest& other) { top = maximum(top, other.top); }
  DEVICE float largest() const { return top; }
};

struct FirstLargest {
  float top = -INFINITY;
  Step index = Step(~0ull >> (65 - 8 * sizeof(Step)));
  DEVICE void add(float value, Step k) {
    const bool above = (value > top) | (value != value), below = (value < top) | (top != top);
    const bool wins = (above & !below) | ((above == below) & (k < index));
    top = wins ? value : top, index = wins ? k : index;
  }
  DEVICE void merge(const FirstLargest& other) { add(other.top, other.index); }
};

// The largest value and the sum of exp(value - largest), in one pass and at one exponential a value.
struct Exponentials {
  float top = -3.4028235e38f, sum = 0.f;  // finite, so that minus infinity adds 0 and not NaN
  DEVICE void take(float value, float weight) {
    const float ratio = exp_approx(-fabsf(__fsub_rn(value, top)));
    sum = value > top ? sum * ratio + weight : weight * ratio + sum;
    top = maximum(top, value);
  }
  DEVICE void add(float value, Step) { take(value, 1.f); }
  DEVICE void merge(const Exponentials& other) { take(other.top, other.sum); }
  DEVICE float largest() const { return sum == 0.f ? -INFINITY : top; }
  DEVICE float exponentials() const { return fabsf(largest()) == INFINITY ? NAN : sum; }
};

// Some versions of PyTorch's CUDA GroupNorm normalise with a mean and a deviation that they have stored in half precision.
template <class T>
DEVICE float group_moment(float v) { return {{ "v" if MOMENTS | default("") == "exact" else "round_on_gpu<T>(v)" }}; }

// Mean and variance in one pass. The sums are taken about a pivot, at first one of the values and
// after each merge the mean so far, so neither a large mean nor an outlier cancels anything.
struct Moments {
  float count = 0.f, pivot = 0.f, sum = 0.f, squares = 0.f;
  DEVICE void add(float value, Step) {
    if (count == 0.f) pivot = value;
    const float apart = __fsub_rn(value, pivot);
    count += 1.f, sum += apart, squares += apart * apart;
  }
  DEVICE void move_pivot(float to) {
    const float by = pivot - to;
    squares += by * (2.f * sum + count * by), sum += count * by, pivot = to;
  }
  DEVICE void merge(Moments other) {
    const float about_theirs = other.sum + sum + count * (pivot - other.pivot);
    other.move_pivot(other.pivot + about_theirs * reciprocal_approx(fmaxf(count + other.count, 1.f)));
    move_pivot(other.pivot);
    count += other.count, sum += other.sum, squares += other.squares;
  }
  DEVICE float total() const { return pivot * count + sum; }
  DEVICE float mean(float length) const { return pivot + sum / length; }
  DEVICE float squared_deviations() const { return maximum(squares - sum * (sum / fmaxf(count, 1.f)), 0.f); }
};

// Sums about a pivot turn an infinity into NaN. Where that would show, a plain sum runs beside them.
struct MomentsAndSum : Moments {
  float plain = 0.f;
  DEVICE void add(float value, Step k) { Moments::add(value, k), plain += value; }
  DEVICE void merge(const MomentsAndSum& other) { Moments::merge(other), plain += other.plain; }
  DEVICE float total() const { return fabsf(Moments::total()) < INFINITY ? Moments::total() : plain; }
  DEVICE float mean(float length) const { return fabsf(Moments::mean(length)) < INFINITY ? Moments::mean(length) : plain / length; }
};

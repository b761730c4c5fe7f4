// A quad's part of a tensor, in registers, and the steps of an epilogue on it. Each lane holds a quarter of the channels at
// every pixel or, once they are reduced to one, every fourth pixel. Outside the tensor the values may be anything.
template <bool HAS_CHANNELS, int DEPTH, int HEIGHT, int WIDTH>
struct Brick {
  static constexpr int D = DEPTH, H = HEIGHT, W = WIDTH, PIXELS = D * H * W;
  static constexpr int C = HAS_CHANNELS ? Channels::HELD : 1, HELD = HAS_CHANNELS ? PIXELS : ceil_div(PIXELS, 4);
  static constexpr bool SPREADS_PIXELS = !HAS_CHANNELS;

  int64_t image;
  Int3 origin;  // of the warp's first brick
  Int3 extent;  // of the whole tensor: literals, which fold the tests below away
  float values[C][HELD];

  static DEVICE unsigned index(int i) { return HAS_CHANNELS ? i : 4 * i + threadIdx.x % 4; }
  static DEVICE Int3 spot(int i) { return {int(index(i) / (H * W)), int(index(i) / W % H), int(index(i) % W)}; }
  static DEVICE int channel(int c) { return HAS_CHANNELS ? Channels::number(Channels::in_tile(c)) : 0; }
  static DEVICE bool has(int c) { return !HAS_CHANNELS || Channels::exists(Channels::in_tile(c)); }

  DEVICE bool is_empty() const { return origin.d >= extent.d || origin.h >= extent.h || origin.w >= extent.w; }
  DEVICE int first_column() const { return origin.w + threadIdx.x / 4 % QUADS * W; }
  DEVICE Int3 pixel(int i) const { return {origin.d + spot(i).d, origin.h + spot(i).h, first_column() + spot(i).w}; }
  DEVICE bool has_row(int d, int h) const {
    return (extent.d % D == 0 || d < extent.d % D || origin.d + D <= extent.d) & (extent.h % H == 0 || h < extent.h % H || origin.h + H <= extent.h);
  }
  // In a brick that is not empty. Neighbours that are inside or outside alike get the very same test.
  DEVICE bool holds(int i) const {
    const Int3 at = spot(i);
    const bool has_column = extent.w % (QUADS * W) == 0 || first_column() + (at.w < extent.w % W ? 0 : W - 1) < extent.w;
    return (HAS_CHANNELS || PIXELS % 4 == 0 || index(i) < PIXELS) & has_row(at.d, at.h) & has_column;
  }
  DEVICE int64_t offset(int channel, Int3 at) const {
    return (((image * (HAS_CHANNELS ? CHANNELS : 1) + channel) * extent.d + at.d) * extent.h + at.h) * extent.w + at.w;
  }

  template <class Visit>
  static DEVICE void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < HELD; ++i)
#pragma unroll
      for (int c = 0; c < C; ++c) visit(c, i);
  }
};

// The function may index other tensors, so it never learns of a place outside this one.
template <class Held, class Function>
DEVICE Held mapped(Held brick, Function function) {
  brick.each([&](int c, int i) {
    const Int3 at = brick.pixel(i), last{brick.extent.d - 1, brick.extent.h - 1, brick.extent.w - 1};
    brick.values[c][i] = function(brick.values[c][i], brick.image, brick.channel(c), min(at.d, last.d), min(at.h, last.h), min(at.w, last.w));
  });
  return brick;
}

// A window larger than the brick is gathered in `carry`, and the result is empty until its last brick.
template <class Reducer, int WINDOW_D, int WINDOW_H, int WINDOW_W, int D, int H, int W, int CARRIED>
DEVICE auto pooled(const Brick<true, D, H, W>& from, float scale, float (&carry)[Channels::HELD][CARRIED]) {
  constexpr int DEEP = gcd(D, WINDOW_D), HIGH = gcd(H, WINDOW_H);
  const unsigned d = from.origin.d, h = from.origin.h, w = from.origin.w;
  Brick<true, D / DEEP, H / HIGH, W / WINDOW_W> to{from.image, {int(d / WINDOW_D), int(h / WINDOW_H), int(w / WINDOW_W)},
                                                   {from.extent.d / WINDOW_D, from.extent.h / WINDOW_H, from.extent.w / WINDOW_W}};
  const bool is_first = (DEEP == WINDOW_D || d % WINDOW_D == 0) && (HIGH == WINDOW_H || h % WINDOW_H == 0);
  const bool is_last = (DEEP == WINDOW_D || (d + D) % WINDOW_D == 0) && (HIGH == WINDOW_H || (h + H) % WINDOW_H == 0);
  to.each([&](int c, int i) {
    const Int3 at = to.spot(i);
    const float* window = &from.values[c][(at.d * DEEP * H + at.h * HIGH) * W + at.w * WINDOW_W];
    float total = window[0];
#pragma unroll
    for (int k = 1; k < DEEP * HIGH * WINDOW_W; ++k)
      total = Reducer::of(total, window[(k / WINDOW_W / HIGH * H + k / WINDOW_W % HIGH) * W + k % WINDOW_W]);
    if constexpr (DEEP < WINDOW_D || HIGH < WINDOW_H) total = carry[c][i] = is_first ? total : Reducer::of(carry[c][i], total);
    to.values[c][i] = total * scale;
  });
  if (!is_last) to.origin.d = to.extent.d;
  return to;
}

template <class Reducer, int FIRST_DISTANCE, int END>
DEVICE float across_lanes(float value) {
#pragma unroll
  for (int distance = FIRST_DISTANCE; distance < END; distance *= 2) value = Reducer::of(value, __shfl_xor_sync(0xFFFFFFFFu, value, distance));
  return value;
}
template <class Reducer> DEVICE float across_quad(float value) { return across_lanes<Reducer, 1, 4>(value); }
template <class Reducer> DEVICE float across_quads(float value) { return across_lanes<Reducer, 4, 32>(value); }

// Over a lane's own channels.
template <class Reducer, class Held>
DEVICE float own_total(const Held& brick, int i) {
  float total = brick.has(0) ? brick.values[0][i] : Reducer::NONE;
#pragma unroll
  for (int c = 1; c < Held::C; ++c) total = brick.has(c) ? Reducer::of(total, brick.values[c][i]) : total;
  return total;
}

// Each lane of a quad ends with the total of one pixel in four, at three shuffles for all of them.
template <class Reducer, int D, int H, int W>
DEVICE auto over_channels(const Brick<true, D, H, W>& from, float scale) {
  Brick<false, D, H, W> to{from.image, from.origin, from.extent};
  const auto traded = [](float even, float odd, int distance) {
    const bool is_odd = threadIdx.x & distance;
    return Reducer::of(is_odd ? odd : even, __shfl_xor_sync(0xFFFFFFFFu, is_odd ? even : odd, distance));
  };
  to.each([&](int, int i) {
    const auto own = [&](int k) { return own_total<Reducer>(from, min_of(4 * i + k, D * H * W - 1)); };
    const float first = traded(own(0), own(1), 1), second = 4 * i + 2 < D * H * W ? traded(own(2), own(3), 1) : first;
    to.values[0][i] = traded(first, second, 2) * scale;
  });
  return to;
}

// __fsub_rn keeps a product before it from being fused in, so the largest value less itself is 0.
template <int D, int H, int W>
DEVICE auto logsumexp(Brick<true, D, H, W> brick) {
  float shifts[D * H * W];
#pragma unroll
  for (int i = 0; i < D * H * W; ++i) {
    const float largest = across_quad<Largest>(own_total<Largest>(brick, i));
    shifts[i] = fabsf(largest) == INFINITY ? 0.f : largest;
  }
  brick.each([&](int c, int i) { brick.values[c][i] = exp_approx(__fsub_rn(brick.values[c][i], shifts[i])); });
  auto sums = over_channels<Sum>(brick, 1.f);
  sums.each([&](int, int i) {
    const auto shift = [&](int k) { return shifts[min_of(4 * i + k, D * H * W - 1)]; };
    const float lower = threadIdx.x & 1 ? shift(1) : shift(0), upper = threadIdx.x & 1 ? shift(3) : shift(2);
    sums.values[0][i] = (threadIdx.x & 2 ? upper : lower) + logf(sums.values[0][i]);
  });
  return sums;
}

template <bool LOGARITHM = false, class Held>
DEVICE Held softmax(Held brick) {
  Held powers = brick;
#pragma unroll
  for (int i = 0; i < Held::HELD; ++i) {
    const float largest = across_quad<Largest>(own_total<Largest>(brick, i));
#pragma unroll
    for (int c = 0; c < Held::C; ++c) powers.values[c][i] = exp_approx(brick.values[c][i] = __fsub_rn(brick.values[c][i], largest));
    const float sum = across_quad<Sum>(own_total<Sum>(powers, i)), by = LOGARITHM ? logf(sum) : reciprocal_approx(sum);
#pragma unroll
    for (int c = 0; c < Held::C; ++c) brick.values[c][i] = LOGARITHM ? brick.values[c][i] - by : powers.values[c][i] * by;
  }
  return brick;
}

template <class Held>
DEVICE Held log_softmax(const Held& brick) { return softmax<true>(brick); }

// A layer norm over rows, each of which lies in one warp.
template <int WIDTH, class Held>
DEVICE Held standardised_rows(Held brick, float eps) {
  const auto mean_of = [&](auto term) {
    float sum = 0.f;
#pragma unroll
    for (int w = 0; w < Held::W; ++w)
      if (WIDTH == QUADS * Held::W || brick.first_column() + w < WIDTH) sum += term(w);
    return across_quads<Sum>(sum) * (1.f / WIDTH);
  };
#pragma unroll
  for (int i = 0; i < Held::C * Held::D * Held::H; ++i) {
    float* row = brick.values[i % Held::C] + i / Held::C * Held::W;
    const float mean = mean_of([&](int w) { return row[w]; });
#pragma unroll
    for (int w = 0; w < Held::W; ++w) row[w] = __fsub_rn(row[w], mean);
    const float scale = rsqrtf(mean_of([&](int w) { return row[w] * row[w]; }) + eps);
#pragma unroll
    for (int w = 0; w < Held::W; ++w) row[w] *= scale;
  }
  return brick;
}

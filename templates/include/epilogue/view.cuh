// A view is one box of a tensor, some channels of one image, as the steps of an epilogue hand it on.
// `Held` lies in shared memory. `Mapped` adds pointwise work, which is done as values are read.
constexpr int THREADS = EPILOGUE_THREADS;
[[maybe_unused]] constexpr int WARPS = THREADS / 32, SECTOR = 32 / sizeof(Element);

struct Int3 {
  int d, h, w;
  HOST_DEVICE constexpr int volume() const { return d * h * w; }
};

// With an odd number of vectors from channel to channel, eight channels at one pixel cover all
// banks. So do the eight pixels of four channel pairs that an mma's fragment holds.
HOST_DEVICE constexpr int pitch_for(int pixels) { return (pixels + 3) / 8 * 8 + 4; }

// A pixel of a box, counted both ways. The compiler drops whichever goes unused.
struct Spot {
  int index, d, h, w;
};

// Boxes along one axis. With a STEP, that many of them interleave: each takes every STEP-th pixel.
template <int SIDE, int STEP>
struct Axis {
  static constexpr int SPAN = SIDE * STEP;

  static HOST_DEVICE int boxes(int size) { return size / SPAN * STEP + (size % SPAN < STEP ? size % SPAN : STEP); }
  static DEVICE int box_at(unsigned origin) { return origin / SPAN * STEP + origin % STEP; }
  static DEVICE int pixel(unsigned box, int i) { return box / STEP * SPAN + box % STEP + i * STEP; }
  static DEVICE int filled(int size, int box) {
    if (size % SPAN == 0) return SIDE;
    return STEP == 1 && size < SIDE ? size : min(SIDE, int(ceil_div(natural(size - pixel(box, 0)), STEP)));
  }
  static DEVICE bool holds(int size, int box, int i) { return size % SPAN == 0 || i < filled(size, box); }
};

// Which part of the tensor a view shows. `box` counts boxes, so pooling leaves it as it is.
struct Part {
  int64_t image;
  int channel, channels;
  Int3 box;
};

template <int CHANNELS_HELD, int DEPTH, int HEIGHT, int WIDTH>
struct Held {
  using Plain = Held;
  using Deep = Axis<DEPTH, STEP_D>;
  using High = Axis<HEIGHT, STEP_H>;
  using Wide = Axis<WIDTH, 1>;
  static constexpr int C = CHANNELS_HELD, D = DEPTH, H = HEIGHT, W = WIDTH;
  static constexpr int PIXELS = D * H * W, PITCH = pitch_for(PIXELS), VEC = gcd(W, 4);
  static constexpr int ALL_CHANNELS = C == 1 ? 1 : CHANNELS;

  float* values;
  Part part;
  Int3 extent;  // of the whole tensor. Sizes that do not vary are literals, and fold the tests below away.

  static HOST_DEVICE Int3 boxes(Int3 of) { return {Deep::boxes(of.d), High::boxes(of.h), Wide::boxes(of.w)}; }
  static DEVICE Spot spot(int d, int h, int w) { return {(d * H + h) * W + w, d, h, w}; }
  static DEVICE Spot spot(unsigned index) { return {int(index), int(index / (H * W)), int(index / W % H), int(index % W)}; }

  DEVICE Int3 pixel(int d, int h, int w) const {
    return {Deep::pixel(part.box.d, d), High::pixel(part.box.h, h), Wide::pixel(part.box.w, w)};
  }

  // Pooling drops what does not fill a window, which may be all of a box. `filled` and `holds` are for the others.
  DEVICE bool empty() const {
    const Int3 first = pixel(0, 0, 0);
    return first.d >= extent.d || first.h >= extent.h || first.w >= extent.w;
  }
  DEVICE Int3 filled() const {
    return {Deep::filled(extent.d, part.box.d), High::filled(extent.h, part.box.h), Wide::filled(extent.w, part.box.w)};
  }
  DEVICE bool holds(Spot at, int e = 0) const {
    return Deep::holds(extent.d, part.box.d, at.d) & High::holds(extent.h, part.box.h, at.h) &
           Wide::holds(extent.w, part.box.w, at.w + e);
  }
  DEVICE bool has(int c) const { return TILES_ARE_FULL || c < part.channels; }

  // In the whole tensor, and in the run of boxes that covers it.
  DEVICE int64_t start_of(int c) const { return (part.image * ALL_CHANNELS + part.channel + c) * extent.volume(); }
  DEVICE int offset_of(int d, int h, int w) const {
    const Int3 at = pixel(d, h, w);
    return (at.d * extent.h + at.h) * extent.w + at.w;
  }
  DEVICE int64_t box_number() const {
    const Int3 all = boxes(extent);
    return part.image * all.volume() + (part.box.d * all.h + part.box.h) * all.w + part.box.w;
  }

  // N neighbours in a row, of a channel that the view has. Outside the tensor they may be anything.
  template <int N>
  DEVICE Pack<float, N> read(int c, Spot at) const { return load<N>(values + c * PITCH + at.index); }
  template <int N>
  DEVICE void write(int c, Spot at, const Pack<float, N>& pack) const { store(values + c * PITCH + at.index, pack); }
};

template <class View, class Function>
struct Mapped : View {
  const Arguments& args;
  Function function;

  template <int N>
  DEVICE Pack<float, N> read(int c, Spot at) const {
    Pack<float, N> pack = View::template read<N>(c, at);
    // The function may index other tensors, so it never learns of a place outside this one.
    const Int3 first = this->pixel(at.d, at.h, at.w), extent = this->extent;
    const int64_t channel = int64_t(this->part.channel) + c;
    const int d = min(first.d, extent.d - 1), h = min(first.h, extent.h - 1);
#pragma unroll
    for (int e = 0; e < N; ++e)
      pack[e] = function(args, pack[e], this->part.image, channel, d, h, min(first.w + e, extent.w - 1));
    return pack;
  }
};

template <class View, class Function>
DEVICE Mapped<View, Function> mapped(const Arguments& args, const View& view, Function function) { return {view, args, function}; }

{% include "include/epilogue/reducers.cuh" %}

// SIZE lanes that reduce something together. A vector read serves eight lanes at a time, so those
// are either all of one team or all of different ones: they differ in the channel or in the pixel alone.
template <int SIZE>
struct Team {
  static constexpr int COUNT = THREADS / SIZE, PER_WARP = 32 / SIZE, STRIDE = SIZE >= 8 ? 1 : PER_WARP;
  const int number, member;

  DEVICE explicit Team(unsigned thread)
      : number(SIZE >= 8 ? thread / SIZE : thread / 32 * PER_WARP + thread % PER_WARP), member(thread / STRIDE % SIZE) {}

  template <class Reducer>
  DEVICE float total(float value) const {
#pragma unroll
    for (int distance = SIZE / 2; distance; distance /= 2)
      value = Reducer::of(value, __shfl_xor_sync(0xFFFFFFFFu, value, distance * STRIDE));
    return value;
  }
};

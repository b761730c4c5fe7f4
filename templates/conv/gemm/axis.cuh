// One axis of the convolution. Output `position * PHASES + phase` reads, for each tap of its phase, the input
// `position * STEP + shift(phase, tap)`. A plain convolution has one phase; a transposed one has a step of 1.
//
// A box covers POSITIONS positions, with all their phases if TOGETHER and else with one. Its patch holds EXTENT
// inputs from FIRST on. Where a dilation leaves gaps between the taps' runs, it holds just the runs, each SPAN long.
template <int KERNEL_, int STRIDE, int DILATION, int PAD, int POSITIONS_, bool TOGETHER, int FIRST, int EXTENT_, int SPAN>
struct Axis {
  static constexpr int KERNEL = KERNEL_, POSITIONS = POSITIONS_, EXTENT = EXTENT_;
  static constexpr int PHASES = TRANSPOSED ? STRIDE : 1, STEP = TRANSPOSED ? 1 : STRIDE;
  static constexpr int BOX_PHASES = TOGETHER ? PHASES : 1, TAP_STEP = PHASES / gcd(PHASES, DILATION);

  // The taps of a phase are TAP_STEP apart. It may have none.
  HOST_DEVICE static constexpr int first_tap(int phase) {
    for (int tap = 0; tap < TAP_STEP && tap < KERNEL; ++tap)
      if ((phase + PAD - tap * DILATION) % PHASES == 0) return tap;
    return KERNEL;
  }
  HOST_DEVICE static constexpr int taps(int phase) { return ceil_div(KERNEL - first_tap(phase), TAP_STEP); }
  DEVICE static int tap(int phase, int number) { return first_tap(phase) + number * TAP_STEP; }
  DEVICE static int shift(int phase, int tap) { return TRANSPOSED ? (phase + PAD - tap * DILATION) / PHASES : tap * DILATION - PAD; }

  // Where in the patch a tap of the box's first position lies, and which input lies at a place.
  DEVICE static int place(int phase, int tap) {
    const int distance = shift(phase, tap) - FIRST;
    return SPAN ? distance / DILATION * SPAN + distance % DILATION : distance;
  }
  DEVICE static int input(int position, int place) {
    if constexpr (SPAN > 0) place = place / SPAN * DILATION + place % SPAN;
    return position * STEP + FIRST + place;
  }

  HOST_DEVICE static unsigned boxes(int outputs) { return ceil_div(outputs, PHASES * POSITIONS); }
};

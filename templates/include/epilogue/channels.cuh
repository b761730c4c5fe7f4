// Steps over all the channels of each pixel. A team takes a vector of pixels, and each member holds its
// share of their channels in registers, so shared memory is read once and the work before is done once.
template <class View>
struct Column {
  static constexpr int N = View::VEC, PACKS = View::PIXELS / N, MOST_REGISTERS = 32;

  static HOST_DEVICE constexpr int team_size(int size = 1) {
    const int share = ceil_div(View::C, size);
    const bool split = share * N > MOST_REGISTERS || (2 * size * PACKS <= THREADS && share > 2);
    return split && size < 32 ? team_size(2 * size) : size;
  }
  static constexpr int SIZE = team_size(), SHARE = ceil_div(View::C, SIZE);

  const View& view;
  const Team<SIZE> team;
  const Spot at;
  const bool exists;  // a team beyond the box still takes part in its warp's shuffles
  Pack<float, N> values[SHARE];

  DEVICE Column(const View& view, Team<SIZE> team, int pack)
      : view(view), team(team), at(View::spot(pack * N)), exists(PACKS % team.COUNT == 0 || pack < PACKS) {
#pragma unroll
    for (int i = 0; i < SHARE; ++i) values[i] = exists && has(i) ? view.template read<N>(channel(i), at) : Pack<float, N>{};
  }

  DEVICE int channel(int i) const { return i * SIZE + team.member; }
  DEVICE bool has(int i) const { return (i + 1) * SIZE <= View::C || channel(i) < View::C; }

  template <class Function>
  DEVICE void change(Function function) {
#pragma unroll
    for (int i = 0; i < SHARE; ++i)
#pragma unroll
      for (int e = 0; e < N; ++e) values[i][e] = function(values[i][e], e);
  }

  template <class Reducer, class Term>
  DEVICE Pack<float, N> totals(Term term) const {
    Pack<float, N> result;
#pragma unroll
    for (int e = 0; e < N; ++e) {
      float total = has(0) ? term(values[0][e]) : Reducer::NONE;
#pragma unroll
      for (int i = 1; i < SHARE; ++i) total = has(i) ? Reducer::of(total, term(values[i][e])) : total;
      result[e] = team.template total<Reducer>(total);
    }
    return result;
  }
  template <class Reducer>
  DEVICE Pack<float, N> totals() const { return totals<Reducer>([](float value) { return value; }); }

  DEVICE void write_all() const {
#pragma unroll
    for (int i = 0; i < SHARE; ++i)
      if (exists && has(i)) view.write(channel(i), at, values[i]);
  }
  // In the place of the first channel, which only this thread has read.
  DEVICE void write_one(const Pack<float, N>& pack) const {
    if (exists && team.member == 0) view.write(0, at, pack);
  }
};

template <int CHANNELS_LEFT, class View, class Work>
DEVICE Held<CHANNELS_LEFT, View::D, View::H, View::W> each_column(const View& view, unsigned thread, Work work) {
  const Team<Column<View>::SIZE> team(thread);
#pragma unroll 1
  for (int first = 0; first < Column<View>::PACKS; first += team.COUNT) {
    Column<View> column(view, team, first + team.number);
    work(column);
  }
  tile_sync();  // every column is written
  return {view.values, {view.part.image, 0, CHANNELS_LEFT, view.part.box}, view.extent};
}

template <class Reducer, class View>
DEVICE auto over_channels(const View& view, float scale, unsigned thread) {
  return each_column<1>(view, thread, [&](Column<View>& column) {
    auto totals = column.template totals<Reducer>();
#pragma unroll
    for (int e = 0; e < View::VEC; ++e) totals[e] *= scale;
    column.write_one(totals);
  });
}

// __fsub_rn keeps a product before it from being fused in, so the largest value less itself is 0.
template <class View>
DEVICE auto logsumexp(const View& view, unsigned thread) {
  return each_column<1>(view, thread, [&](Column<View>& column) {
    auto shifts = column.template totals<Largest>();
#pragma unroll
    for (int e = 0; e < View::VEC; ++e) shifts[e] = fabsf(shifts[e]) == INFINITY ? 0.f : shifts[e];
    column.change([&](float value, int e) { return exp_approx(__fsub_rn(value, shifts[e])); });
    auto sums = column.template totals<Sum>();
#pragma unroll
    for (int e = 0; e < View::VEC; ++e) sums[e] = shifts[e] + logf(sums[e]);
    column.write_one(sums);
  });
}

template <class View>
DEVICE auto softmax(const View& view, unsigned thread) {
  return each_column<View::C>(view, thread, [&](Column<View>& column) {
    const auto largest = column.template totals<Largest>();
    column.change([&](float value, int e) { return exp_approx(__fsub_rn(value, largest[e])); });
    const auto sums = column.template totals<Sum>();
    column.change([&](float value, int e) { return value * reciprocal_approx(sums[e]); });
    column.write_all();
  });
}

template <class View>
DEVICE auto log_softmax(const View& view, unsigned thread) {
  return each_column<View::C>(view, thread, [&](Column<View>& column) {
    const auto largest = column.template totals<Largest>();
    column.change([&](float value, int e) { return __fsub_rn(value, largest[e]); });
    const auto sums = column.template totals<Sum>([](float value) { return exp_approx(value); });
    column.change([&](float value, int e) { return value - logf(sums[e]); });
    column.write_all();
  });
}

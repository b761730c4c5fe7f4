// Reductions that reach beyond a box. Each box leaves a partial result in the workspace, and `merge`
// puts them together.

// A team for each channel of a view.
template <class View>
struct Planes {
  static constexpr int VEC = View::VEC, PACKS = View::PIXELS / VEC;

  static HOST_DEVICE constexpr int team_size(int size = 32) {
    return size > 1 && (size * View::C > THREADS || size > PACKS) ? team_size(size / 2) : size;
  }
  static constexpr int SIZE = team_size();

  // A team without a channel still takes part in its warp's shuffles.
  template <class Work>
  static DEVICE void each(const View& view, unsigned thread, Work work) {
    const Team<SIZE> team(thread);
#pragma unroll 1
    for (int first = 0; first < View::C; first += team.COUNT) {
      const int c = first + team.number;
      work(team, c, (View::C % team.COUNT == 0 || c < View::C) && view.has(c));
    }
  }

  // `take` gets a member's share of the channel's values. With KEEP they replace what they were computed from.
  template <bool KEEP, class Take>
  static DEVICE void sweep(const View& view, int c, int member, Take take) {
    const int together = view.extent.w % 4 == 0 ? 4 : view.extent.w % 2 == 0 ? 2 : 1;  // neighbours are in or out alike
#pragma unroll 8
    for (int first = 0; first < PACKS; first += SIZE) {
      if (PACKS % SIZE && first + member >= PACKS) break;
      const Spot at = View::spot((first + member) * VEC);
      const auto pack = view.template read<VEC>(c, at);
      if (KEEP) view.write(c, at, pack);
#pragma unroll
      for (int e = 0; e < VEC; ++e) take(pack[e], view.holds(at, e & -together));
    }
  }

  // Partials are [image][box][channel], so that a box writes whole sectors.
  static DEVICE int64_t slot(const View& view, int c) { return view.box_number() * View::ALL_CHANNELS + view.part.channel + c; }
};

template <class Reducer, class View>
DEVICE void reduce_planes(const View& view, float* partials, unsigned thread) {
  if (view.empty()) return;
  Planes<View>::each(view, thread, [&](auto team, int c, bool exists) {
    float total = Reducer::NONE;
    const auto take = [&](float value, bool inside) { total = inside ? Reducer::of(total, value) : total; };
    if (exists) Planes<View>::template sweep<false>(view, c, team.member, take);
    total = team.template total<Reducer>(total);
    if (exists && team.member == 0) partials[Planes<View>::slot(view, c)] = total;
  });
}

{% include "include/merge.cuh" %}

template <class Reducer, class Function>
struct FinishReduction {
  const float* partials;
  float divisor;

  struct Total {
    typename Reducer::Merged value = Reducer::NONE;
    DEVICE void add(const Total& other) { value = Reducer::of(value, other.value); }
  };
  DEVICE Total part(int64_t index) const { return {partials[index]}; }
  DEVICE void finish(const Arguments& args, const Total& total, int64_t index) const {
    args.out[index] = Function{}(args, float(total.value) / divisor, index);
  }
};

// The steps of one layer and direction, for 8 sequences, in one cluster.
//
// Each warp has the weights of some units, and each block a copy of the whole state. A warp multiplies, updates its cells,
// and sends their new state to all blocks. A block's only wait is for those bytes. Two copies take turns: no warp can
// send the state after next before it has the next, which all warps sent when they had read this one.
struct Shared {
  Words state[2][PLANES][UNITS];
  Words below[2][PLANES][FUSED ? DIRECTIONS * DEPTH : 1];  // the lower layer's, at the next step
  Words outgoing[WARPS][PLANES][WARP_UNITS];
  Barrier landed[2];
  uint32_t ticket;
};

// What a cluster works on, and where a thread stands in it.
struct Task {
  int layer, direction, group, steps, first_unit;

  // In a wavefront, clusters take their layers in the order in which they start. So a cluster only ever waits for one
  // that is running or done, however few the GPU has room for.
  DEVICE Task(const Problem& problem, const Workspace& work, int first_layer, Shared& shared) : steps(problem.steps) {
    int ticket = blockIdx.x;
    if (threadIdx.x == 0) {
      if (TOGETHER > 1 && blockIdx.y == 0) shared.ticket = atomicAdd(work.tickets, 1u);
      if (CLUSTER > 1) shared.landed[0].init(1), shared.landed[1].init(1), publish_barriers();
    }
    meet();
    if (TOGETHER > 1) ticket = CLUSTER > 1 ? *in_block(&shared.ticket, 0) : shared.ticket;
    layer = first_layer + ticket % TOGETHER, direction = ticket / TOGETHER % DIRECTIONS, group = ticket / TOGETHER / DIRECTIONS;
    first_unit = (blockIdx.y * WARPS + threadIdx.x / 32) * WARP_UNITS;
  }

  DEVICE static void meet() { CLUSTER > 1 ? cluster_sync() : __syncthreads(); }
  DEVICE int index() const { return layer * DIRECTIONS + direction; }
  DEVICE int first_step() const { return direction ? steps - 1 : 0; }
  DEVICE int heading() const { return direction ? -1 : 1; }
  DEVICE int unit(int cell) const { return first_unit + Lane().unit(cell); }
  DEVICE int sequence(int cell) const { return group * GROUP + Lane().sequence(cell); }
  DEVICE Words* handed(const Problem& problem, const Workspace& work, int by_layer) const {
    return work.handed + ((by_layer * problem.groups() + group) * steps + first_step()) * HANDED;
  }
};

// The two sources of a step's input products. `next` gives one step's, and starts the loads for the step after it.
struct ProjectedInput {
  static constexpr int AHEAD = 8;  // steps, by which a prefetch covers the way from DRAM
  const float* places[CELLS];
  int64_t stride;
  Sums loaded, biases;

  DEVICE ProjectedInput(const Problem& problem, const Workspace& work, const Task& task, float, Shared&) {
    const Element* bias = problem.weights[task.index()].input_bias;
    stride = problem.row(task.heading(), 0) * COLUMNS;
#pragma unroll
    for (int cell = 0; cell < CELLS; ++cell) {
      const int unit = min(task.unit(cell), HIDDEN - 1);
      const int64_t row = problem.row(task.first_step(), smaller(task.sequence(cell), problem.batch - 1));
      places[cell] = work.projected + (task.direction * problem.rows() + row) * COLUMNS + unit * SLOTS;
      loaded[cell] = load<SLOTS>(places[cell]);
#pragma unroll
      for (int gate = 0; gate < Cell::GATES; ++gate) biases[cell][gate] = bias ? float(bias[gate * HIDDEN + unit]) : 0.f;
    }
  }

  DEVICE void next(int steps_after, Shared&, Sums& sums) {
#pragma unroll
    for (int cell = 0; cell < CELLS; ++cell) {
#pragma unroll
      for (int gate = 0; gate < Cell::GATES; ++gate) sums[cell][gate] = loaded[cell][gate] + biases[cell][gate];
      if (steps_after) loaded[cell] = load<SLOTS>(places[cell] += stride);
      if (steps_after > AHEAD) prefetch_to_l2(places[cell] + AHEAD * stride);
    }
  }
};

struct FusedInput {
  static constexpr int SHARE = ceil_div(HANDED, THREADS);
  Matrix<DIRECTIONS> weights;
  const Words* place;
  int stride;
  Words peeked[SHARE] = {};  // in a wavefront, where the lower layer may not have come so far

  DEVICE FusedInput(const Problem& problem, const Workspace& work, const Task& task, float scale, Shared& shared) {
    weights.load_rows(problem.weights[task.index()].input, problem.weights[task.index()].input_bias, task.first_unit, scale);
    place = task.handed(problem, work, task.layer - 1), stride = task.heading() * HANDED;
    start_loads(shared.below[(task.steps - 1) & 1][0]);
  }

  template <class Visit>
  DEVICE static void for_own_share(Visit visit) {
#pragma unroll
    for (int i = 0; i < SHARE; ++i)
      if (const int at = i * THREADS + threadIdx.x; HANDED % THREADS == 0 || at < HANDED) visit(i, at, HIDDEN == DEPTH || at % DEPTH < HIDDEN);
  }

  DEVICE void start_loads(Words* below) {
    for_own_share([&](int i, int at, bool exists) {
      if constexpr (TOGETHER == 1) stream_async<16>(below + at, place + at, exists);
      else if (exists) peeked[i] = peek(place + at);
    });
  }

  DEVICE void next(int steps_after, Shared& shared, Sums& sums) {
    auto& below = shared.below[steps_after & 1];
    if constexpr (TOGETHER == 1) await_copies();
    else for_own_share([&](int i, int at, bool) { (&below[0][0])[at] = once_published(peeked[i], place + at); });
    __syncthreads();  // the lower layer's state is whole
    if (steps_after) place += stride, start_loads(shared.below[~steps_after & 1][0]);
    weights.times(below, sums);
  }
};

template <class Input>
DEVICE void run_steps(const Problem& problem, const Workspace& work, const Task& task, Shared& shared) {
  constexpr int SENT = PLANES * WARP_UNITS;  // Words a warp
  const float scale = SCALED ? work.scales[task.group] : 1.f;
  const int64_t states = task.index() * problem.batch * HIDDEN;
  const int lane = threadIdx.x % 32;
  const bool is_top = task.layer == LAYERS - 1;

  for (int i = threadIdx.x; i < GROUP * UNITS; i += THREADS) {
    const int unit = i % UNITS, sequence = task.group * GROUP + i / UNITS;
    const bool exists = unit < HIDDEN && sequence < problem.batch;
    put_state(shared.state[0], unit, i / UNITS, exists ? float(problem.h0[states + int64_t(sequence) * HIDDEN + unit]) : 0.f, scale);
    put_state(shared.state[1], unit, i / UNITS, 0.f, scale);
  }
  Matrix<1> weights;
  weights.load_rows(problem.weights[task.index()].hidden, problem.weights[task.index()].hidden_bias, task.first_unit, scale);
  Input input(problem, work, task, scale, shared);

  Element* const output = is_top ? problem.out : FUSED ? nullptr : work.between;
  const int64_t output_stride = problem.row(task.heading(), 0) * DIRECTIONS * HIDDEN;
  const auto exists = [&](int cell) { return task.unit(cell) < HIDDEN && task.sequence(cell) < problem.batch; };
  const auto state_at = [&](int cell) { return states + int64_t(task.sequence(cell)) * HIDDEN + task.unit(cell); };
  State cells[CELLS] = {};
  int64_t output_at[CELLS];
#pragma unroll
  for (int cell = 0; cell < CELLS; ++cell) {
    if (exists(cell)) cells[cell] = {problem.h0[state_at(cell)], problem.c0 ? float(problem.c0[state_at(cell)]) : 0.f};
    output_at[cell] = (problem.row(task.first_step(), task.sequence(cell)) * DIRECTIONS + task.direction) * HIDDEN + task.unit(cell);
  }
  Words* handed = task.handed(problem, work, task.layer) + task.direction * DEPTH;
  auto& outgoing = shared.outgoing[threadIdx.x / 32];
  Task::meet();  // no state arrives before its place is cleared

#pragma unroll 1
  for (int step = 0; step < task.steps; ++step) {
    const int steps_after = task.steps - 1 - step, now = step & 1, then = now ^ 1;
    Sums from_input, from_state;
    input.next(steps_after, shared, from_input);
    if constexpr (CLUSTER > 1) {
      if (step) shared.landed[now].wait((step - 1) >> 1 & 1);
      if (threadIdx.x == 0) expect(shared.landed[then], CLUSTER * WARPS * SENT * sizeof(Words));
      __syncwarp();
    } else {
      __syncthreads();  // the state is whole
    }
    weights.times(shared.state[now], from_state);
#pragma unroll
    for (int cell = 0; cell < CELLS; ++cell) {
      cells[cell] = Cell::step(cells[cell], from_input[cell].values, from_state[cell].values);
      const bool is_padding = HIDDEN < UNITS && task.unit(cell) >= HIDDEN;
      put_state(outgoing, Lane().unit(cell), Lane().sequence(cell), is_padding ? 0.f : cells[cell].h, scale);
    }
    __syncwarp();
    // SENT divides 32, or is a multiple of it.
#pragma unroll
    for (int first = 0; first < SENT; first += 32) {
      const int plane = (first + lane) % SENT / WARP_UNITS, own = (first + lane) % WARP_UNITS, unit = task.first_unit + own;
      const Words words = outgoing[plane][own];
      if constexpr (CLUSTER > 1) {
#pragma unroll
        for (int i = 0; i < CLUSTER; i += ceil_div(32, SENT))
          if (const int block = i + lane / SENT; block < CLUSTER) send(&shared.state[then][plane][unit], words, shared.landed[then], block);
      } else if (lane < SENT) {
        shared.state[then][plane][unit] = words;
      }
      if (FUSED && !is_top && lane < SENT && unit < HIDDEN) publish(handed + plane * DIRECTIONS * DEPTH + unit, words);
    }
    handed += task.heading() * HANDED;
#pragma unroll
    for (int cell = 0; cell < CELLS; ++cell) {
      if (output && exists(cell)) output[output_at[cell]] = cells[cell].h;
      output_at[cell] += output_stride;
    }
  }

#pragma unroll
  for (int cell = 0; cell < CELLS; ++cell) {
    if (problem.hn && exists(cell)) problem.hn[state_at(cell)] = cells[cell].h;
    if (problem.cn && exists(cell)) problem.cn[state_at(cell)] = cells[cell].c;
  }
  if constexpr (CLUSTER > 1) {  // a block stays until all that it was sent, and all that it sent, has landed
    shared.landed[task.steps & 1].wait((task.steps - 1) >> 1 & 1);
    cluster_sync();
  }
}

__global__ void __launch_bounds__(THREADS, 1) recur(const __grid_constant__ Problem problem, const Workspace work, int first_layer) {
  Shared& shared = *shared_memory<Shared>();
  const Task task(problem, work, first_layer, shared);
  if constexpr (FUSED)
    if (task.layer > 0) return run_steps<FusedInput>(problem, work, task, shared);
  run_steps<ProjectedInput>(problem, work, task, shared);
}

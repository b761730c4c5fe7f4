// The steps of one layer and direction, for one group of sequences, in one cluster.
//
// Each warp has the weights of some units, and each block a copy of the whole state. A block multiplies, updates its cells,
// and sends their new state to the others. It then waits for nothing but their bytes. Two copies take turns: no block can
// send the state after next before it has the next, which all blocks sent when they had read this one.
struct Shared {
  Words state[2][STATE_PLANES][words_of(UNITS)];
  Words below[2][INPUT_PLANES][FUSED ? DIRECTIONS * words_of(DEPTH) : 1];  // the lower layer's
  Barrier landed[2];
  uint32_t ticket;
};

// Calls visit(i, at) for this thread's share of COUNT things, of which `at` is its i-th.
template <int COUNT, class Visit>
DEVICE void share_out(Visit visit) {
#pragma unroll
  for (int i = 0; i < ceil_div(COUNT, THREADS); ++i)
    if (const int at = i * THREADS + threadIdx.x; (i + 1) * THREADS <= COUNT || at < COUNT) visit(i, at);
}

// What a cluster works on, and where a thread stands in it.
struct Task {
  int layer, direction, group, steps, first_unit, last_sequence;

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
    last_sequence = min(int(problem.batch), (group + 1) * GROUP) - 1;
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
      const int64_t row = problem.row(task.first_step(), min(task.sequence(cell), task.last_sequence));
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
  Matrix<DIRECTIONS, INPUT_PLANES> weights;
  const Words* place;
  int stride;
  Words peeked[ceil_div(HANDED, THREADS)] = {};  // in a wavefront, where the lower layer may not have come so far

  DEVICE FusedInput(const Problem& problem, const Workspace& work, const Task& task, float scale, Shared& shared) {
    weights.load_rows(problem.weights[task.index()].input, problem.weights[task.index()].input_bias, task.first_unit, scale);
    place = task.handed(problem, work, task.layer - 1), stride = task.heading() * HANDED;
    if constexpr (TOGETHER > 1) peek_ahead();
    stage(task.steps - 1, shared);
    await_copies();
  }

  DEVICE static bool exists(int at) { return HIDDEN == DEPTH || at % words_of(DEPTH) < words_of(HIDDEN + 7); }

  DEVICE void peek_ahead() {
    share_out<HANDED>([&](int i, int at) { peeked[i] = exists(at) ? peek(place + at) : Words{}; });
  }

  // Brings the lower layer's next state into shared memory. It is whole after the block's next barrier.
  DEVICE void stage(int steps_after, Shared& shared) {
    Words* below = &shared.below[steps_after & 1][0][0];
    share_out<HANDED>([&](int i, int at) {
      if constexpr (TOGETHER > 1) below[at] = once_published(peeked[i], place + at);
      else stream_async<16>(below + at, place + at, exists(at));
    });
    place += stride;
    if (TOGETHER > 1 && steps_after) peek_ahead();
  }

  DEVICE void next(int steps_after, Shared& shared, Sums& sums) {
    if (TOGETHER == 1 && steps_after) stage(steps_after - 1, shared);  // copies need time to land
    weights.times(shared.below[steps_after & 1], sums);
    if (TOGETHER > 1 && steps_after) stage(steps_after - 1, shared);  // and so did what was peeked
  }
};

// Sends a block's part of the new state to the other blocks, and to the layer above if `handed` is given.
DEVICE void hand_on(Words (&state)[STATE_PLANES][words_of(UNITS)], Barrier& landed, Words* handed) {
  constexpr int OWN = words_of(BLOCK_UNITS), SENT = STATE_PLANES * OWN;
  const int first = blockIdx.y * OWN;
  if constexpr (CLUSTER > 1) {
    share_out<(CLUSTER - 1) * SENT>([&](int, unsigned at) {
      Words* words = &state[at % SENT / OWN][first + at % OWN];
      send(words, *words, landed, (blockIdx.y + 1 + at / SENT) % CLUSTER);
    });
    if (threadIdx.x == THREADS - 1) expect(landed, (CLUSTER - 1) * SENT * sizeof(Words));
  }
  share_out<INPUT_PLANES * OWN>([&](int, unsigned at) {
    const int plane = at / OWN, word = first + at % OWN;
    if (handed && (HIDDEN == UNITS || word < words_of(HIDDEN + 7))) publish(handed + plane * DIRECTIONS * words_of(DEPTH) + word, state[plane][word]);
  });
}

template <class Input>
DEVICE void run_steps(const Problem& problem, const Workspace& work, const Task& task, Shared& shared) {
  const float scale = SCALED ? work.scales[task.group] : 1.f;
  const int64_t states = task.index() * problem.batch * HIDDEN;
  const bool is_top = task.layer == LAYERS - 1;

  for (int i = threadIdx.x; i < GROUP * UNITS; i += THREADS) {
    const int unit = i % UNITS, sequence = task.group * GROUP + i / UNITS;
    const bool exists = unit < HIDDEN && sequence < problem.batch;
    put_state(shared.state[0], unit, i / UNITS, exists ? float(problem.h0[states + int64_t(sequence) * HIDDEN + unit]) : 0.f, scale);
    put_state(shared.state[1], unit, i / UNITS, 0.f, scale);
  }
  Matrix<1, STATE_PLANES> weights;
  weights.load_rows(problem.weights[task.index()].hidden, problem.weights[task.index()].hidden_bias, task.first_unit, scale);
  Input input(problem, work, task, scale, shared);

  Element* const output = is_top ? problem.out : FUSED ? nullptr : work.between;
  const int64_t output_stride = problem.row(task.heading(), 0) * DIRECTIONS * HIDDEN;
  const auto exists = [&](int cell) { return task.unit(cell) < HIDDEN && task.sequence(cell) <= task.last_sequence; };
  const auto state_at = [&](int cell) { return states + int64_t(task.sequence(cell)) * HIDDEN + task.unit(cell); };
  State cells[CELLS] = {};
  int64_t output_at[CELLS];
#pragma unroll
  for (int cell = 0; cell < CELLS; ++cell) {
    if (exists(cell)) cells[cell] = {problem.h0[state_at(cell)], problem.c0 ? float(problem.c0[state_at(cell)]) : 0.f};
    output_at[cell] = (problem.row(task.first_step(), task.sequence(cell)) * DIRECTIONS + task.direction) * HIDDEN + task.unit(cell);
  }
  Words* handed = task.handed(problem, work, task.layer) + task.direction * words_of(DEPTH);
  Task::meet();  // no state arrives before its place is cleared

#pragma unroll 1
  for (int step = 0; step < task.steps; ++step) {
    const int steps_after = task.steps - 1 - step, now = step & 1, then = now ^ 1;
    Sums from_input, from_state;
    input.next(steps_after, shared, from_input);
    if (CLUSTER > 1 && step) shared.landed[now].wait((step - 1) >> 1 & 1);
    weights.times(shared.state[now], from_state);
#pragma unroll
    for (int cell = 0; cell < CELLS; ++cell) {
      cells[cell] = Cell::step(cells[cell], from_input[cell].values, from_state[cell].values);
      if (exists(cell)) put_state(shared.state[then], task.unit(cell), Lane().sequence(cell), cells[cell].h, scale);
    }
    if (FUSED && TOGETHER == 1) await_copies();
    __syncthreads();  // the block's part of the state is whole
    hand_on(shared.state[then], shared.landed[then], FUSED && !is_top ? handed : nullptr);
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

// What goes from one launch or layer to the next, and the launch that prepares it.
constexpr int COLUMNS = round_up(HIDDEN * SLOTS, 2);  // of a projection: the gates of a unit are neighbours
constexpr int HANDED = INPUT_PLANES * DIRECTIONS * words_of(DEPTH), PREPARED_WORDS = 2048;
constexpr uint32_t UNWRITTEN = ~0u;  // a NaN that no conversion gives

struct Workspace {
  uint32_t* tickets;  // how many clusters have started
  float* scales;      // of each group's states
  float* projected;   // [direction][row][COLUMNS]
  Element* between;   // a lower layer's output, for the next projection
  Words* handed;      // or for fused products: [layer][group][step][HANDED]
  int64_t handed_words, bytes = 0;

  Workspace(const Problem& problem, void* start) {
    const auto take = [&](auto*& part, int64_t count) {
      part = reinterpret_cast<decltype(+part)>(uintptr_t(start) + bytes), bytes += round_up(count * int64_t(sizeof *part), 256);
    };
    handed_words = FUSED * (LAYERS - 1) * problem.groups() * problem.steps * HANDED;
    take(tickets, 1), take(scales, problem.groups()), take(projected, DIRECTIONS * problem.rows() * COLUMNS);
    take(between, (LAYERS > 1 && !FUSED) * problem.rows() * DIRECTIONS * HIDDEN), take(handed, handed_words);
    if (TOGETHER == 1) handed_words = 0;  // each layer has ended before the next starts, so none need be marked
  }
};

// Marks what a wavefront will wait for, and finds each group's scale from its initial states.
__global__ void __launch_bounds__(256) prepare(const Problem problem, const Workspace work) {
  for (int64_t i = blockIdx.x * 256 + threadIdx.x; i < work.handed_words; i += gridDim.x * 256) work.handed[i] = spread<4>(UNWRITTEN);
  if (blockIdx.x + threadIdx.x == 0) *work.tickets = 0;
  if (!SCALED || blockIdx.x >= problem.groups()) return;

  __shared__ float of_warps[8];
  const int count = min(int64_t(GROUP), problem.batch - blockIdx.x * GROUP) * HIDDEN;
  float largest = 1.f;
  for (int i = threadIdx.x; i < count; i += 256)
#pragma unroll
    for (int state = 0; state < LAYERS * DIRECTIONS; ++state)
      largest = fmaxf(largest, fabsf(problem.h0[(state * problem.batch + blockIdx.x * GROUP) * HIDDEN + i]));
  for (int distance = 16; distance; distance /= 2) largest = fmaxf(largest, __shfl_xor_sync(0xFFFFFFFFu, largest, distance));
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = largest;
  __syncthreads();
  if (threadIdx.x) return;
  for (const float each : of_warps) largest = fmaxf(largest, each);
  // Beside a larger one, states under 1 would lose bits.
  work.scales[blockIdx.x] = checked(scale_for(largest), largest < 0x1p20f, "a recurrent layer in TF32 takes an h0 under 2^20");
}

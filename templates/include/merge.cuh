// Merges the partial results that blocks have left in memory. There are no atomics, so the result is the same on every run.

// Partials as [outer][parts][inner], to be merged along the middle.
struct Merging {
  int64_t outer, parts, inner;
};
constexpr int MERGE_THREADS = 256;

// A job has a `Total` that starts empty and can `add` another, the `part` at an index, and what to `finish` with.
template <class Job>
__global__ void __launch_bounds__(MERGE_THREADS) merge(const Arguments args, const Job job, const Merging shape, const int team) {
  const int across = MERGE_THREADS / team, member = threadIdx.x / across;
  const int64_t result = int64_t(blockIdx.x) * across + threadIdx.x % across;
  const bool exists = result < shape.outer * shape.inner;
  const int64_t first = result / shape.inner * shape.parts * shape.inner + result % shape.inner;
  typename Job::Total total;
  if (STARTS_EARLY) await_earlier_launches();
#pragma unroll 8
  for (int64_t part = member; part < (exists ? shape.parts : 0); part += team) total.add(job.part(first + part * shape.inner));

  auto* totals = shared_memory<typename Job::Total>();
  for (int half = team / 2; half; half /= 2) {
    if (member >= half && member < 2 * half) totals[threadIdx.x] = total;
    __syncthreads();
    if (member < half) total.add(totals[threadIdx.x + half * across]);
  }
  if (exists && member == 0) job.finish(args, total, result);
}

template <class Job>
Error run_merge(const Arguments& args, const Job& job, const Merging& shape, Stream stream) {
  constexpr int ENOUGH_THREADS = 1 << 16;
  const int64_t results = shape.outer * shape.inner;
  if (results == 0) return nullptr;
  int team = 1;
  while (team < MERGE_THREADS && 4 * team < shape.parts && results * team < ENOUGH_THREADS) team *= 2;
  const dim3 grid(ceil_div(results, MERGE_THREADS / team));
  return launch<1, STARTS_EARLY>(merge<Job>, grid, MERGE_THREADS, MERGE_THREADS * sizeof(typename Job::Total), stream, args, job, shape, team);
}

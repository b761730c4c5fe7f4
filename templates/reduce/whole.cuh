// All passes in one launch.
template <int P, bool KEEPS, int N>
DEVICE void passes_from(Share<N>& share) {
  if constexpr (P < REDUCTIONS) {
    const auto mine = share.template sweep<P, KEEPS>();
    if constexpr (P > 0 && Crew::WARPS > 1) __syncthreads();  // the last merge has been read
    share.settle_rows(Crew::merged<CLUSTER>(mine), share.leads());
    passes_from<P + 1, KEEPS>(share);
  } else if constexpr (P < PASSES) {
    share.template sweep<P, KEEPS>();
  }
}

template <int N, bool KEEPS>
__global__ void __launch_bounds__(THREADS, MIN_BLOCKS) all_passes(const Arguments args) {
  await_earlier_launches();
  Share<N> share(args);
  share.template settle_rows<-1>({}, share.leads());
  passes_from<0, KEEPS>(share);
}

template <int N, bool KEEPS>
Error launch_passes(const Arguments& args, Stream stream) {
  constexpr int ACROSS = Share<N>::ACROSS;
  const dim3 grid(ceil_div(row_count(args), Crew::COUNT * ACROSS), CLUSTER);
  return launch_early<CLUSTER>(all_passes<N, KEEPS>, grid, THREADS, Crew::shared_bytes(ACROSS * SUMS_BYTES, CLUSTER), stream, args);
}

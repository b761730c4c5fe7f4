// MEMBERS threads, STRIDE apart in their block, that share a row. With a stride of 1 the teams
// follow each other; otherwise they interleave.
template <int MEMBERS, int STRIDE, int BLOCK = THREADS>
struct Team {
  static constexpr int COUNT = BLOCK / MEMBERS;
  static constexpr int IN_WARP = STRIDE >= 32 ? 1 : MEMBERS < 32 / STRIDE ? MEMBERS : 32 / STRIDE;
  static constexpr int WARPS = MEMBERS / IN_WARP;

  static DEVICE int index() { return STRIDE == 1 ? threadIdx.x / MEMBERS % COUNT : threadIdx.x % STRIDE; }
  static DEVICE int member() { return threadIdx.x / STRIDE % MEMBERS; }
  static constexpr int shared_bytes(int each, int blocks) { return WARPS > 1 || blocks > 1 ? (WARPS + 1) * COUNT * each : 0; }

  // Every member, in each of a cluster's BLOCKS, ends with the same bits. It uses shared memory from byte `place` on.
  template <int BLOCKS, class T>
  static DEVICE T merged(T mine, int place = 0) {
    T *of_warps = reinterpret_cast<T*>(shared_memory<char>() + place) + index(), *of_block = of_warps + WARPS * COUNT;
    mine = within_warp(mine);
    if constexpr (WARPS > 1) {
      if (member() % IN_WARP == 0) of_warps[member() / IN_WARP * COUNT] = mine;
      __syncthreads();  // all warps have written
      mine = gathered<WARPS, T>([&](int warp) { return of_warps[warp * COUNT]; });
    }
    if constexpr (BLOCKS > 1) {
      if (member() == 0) *of_block = mine;
      cluster_sync();  // all blocks have written
      mine = gathered<BLOCKS, T>([&](int block) { return *in_block(of_block, block); });
      cluster_sync();  // no block may leave while another reads from it
    }
    return mine;
  }

  // The same for the first member alone, which spares all warps but one the gathering.
  template <class T>
  static DEVICE T merged_for_first(T mine) {
    mine = within_warp(mine);
    if constexpr (WARPS > 1) {
      T* of_warps = shared_memory<T>() + index();
      if (member() % IN_WARP == 0) of_warps[member() / IN_WARP * COUNT] = mine;
      __syncthreads();
      if (member() < IN_WARP) mine = gathered<WARPS, T>([&](int warp) { return of_warps[warp * COUNT]; });
    }
    return mine;
  }

 private:
  template <int PARTS, class T, class Part>
  static DEVICE T gathered(Part part) {
    T some{};
#pragma unroll 4
    for (int at = member() % IN_WARP; at < PARTS; at += IN_WARP) some.merge(part(at));
    return within_warp(some);
  }

  template <class T>
  static DEVICE T within_warp(T mine) {
#pragma unroll
    for (int apart = IN_WARP / 2; apart; apart /= 2) mine.merge(from_lane(mine, threadIdx.x ^ apart * STRIDE));
    // Merging need not commute to the last bit.
    return IN_WARP > 1 ? from_lane(mine, threadIdx.x & ~((IN_WARP - 1) * STRIDE)) : mine;
  }
};

// STAGES pairs of tiles in shared memory, which some threads fill while READERS others work on them. A pair is full
// after FILLERS arrivals. BY_THREADS says that those are not all TMA's. It follows pipeline.cuh.
template <class TileA, class TileB, int STAGES, int READERS, int FILLERS, bool BY_THREADS = false, int CLUSTER = 1>
struct RingOf {
  TileA a[STAGES];
  TileB b[STAGES];
  Barrier full[STAGES], empty[STAGES], landed[STAGES];  // the last is for a k-tile of B that is still to be encoded

  DEVICE void open() {
    if (threadIdx.x < STAGES) {
      constexpr int WARPS = READERS / 32;
      full[threadIdx.x].init(FILLERS);
      landed[threadIdx.x].init(1);
      empty[threadIdx.x].init((BY_THREADS ? READERS : WARPS) + (CLUSTER - 1) * WARPS);
      publish_barriers();
    }
    CLUSTER > 1 ? cluster_sync() : __syncthreads();
  }

  // By a whole warp. Every block of the cluster writes to this stage, so each is told.
  // Where threads copy, every lane arrives: there racecheck does not take one lane's word for its warp.
  DEVICE void release(int stage) {
    const int lane = threadIdx.x % 32;
    __syncwarp();
    if (BY_THREADS || (CLUSTER == 1 && lane == 0)) empty[stage].arrive();
    if constexpr (CLUSTER > 1)
      if (lane < CLUSTER && !(BY_THREADS && lane == blockIdx.y)) empty[stage].arrive_in_block(lane);
  }

  // A block has to outlive the copies that it has started, and the arrivals that others send it.
  DEVICE void close(Cursor<STAGES> cursor) {
    for (int i = 0; i < STAGES; ++i, cursor.advance()) empty[cursor.stage].wait(cursor.parity ^ 1);
  }
};

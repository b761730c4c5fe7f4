// Tiles on their way from global memory to wgmma. It follows tiles.cuh.
//
// The last warpgroup of a block is the producer. Its first warp decides what comes next and has TMA fetch it. In float32
// its other three split each tile where it lands. The warpgroups before it are the consumers.
constexpr int SPLITTING_WARPS = 3;

// Gives each warp of the block its role, and the consumers most of the registers.
template <int CONSUMERS, int KEPT = CONSUMERS == 2 ? (IS_SPLIT ? 72 : 40) : IS_SPLIT ? 56 : 32, class Produce, class Split, class Consume>
DEVICE void specialise(Produce produce, Split split, Consume consume) {
  constexpr int CLAIMED = ((CONSUMERS == 2 ? 504 : 512) - KEPT) / CONSUMERS / 8 * 8;
  const int warp = __shfl_sync(WARP, threadIdx.x / 32, 0);  // so that the compiler knows it to be uniform
  if (warp >= 4 * CONSUMERS) {
    if constexpr (CONSUMERS > 1) keep_registers<KEPT>();
    if (warp == 4 * CONSUMERS) produce();
    else if constexpr (IS_SPLIT) split();
  } else {
    if constexpr (CONSUMERS > 1) claim_registers<CLAIMED>();
    consume(warp / 4);
  }
}

// Q, K or V as TMA takes it. A dimension along which it is broadcast has one element.
struct Source {
  TensorMap map;
  int by_batch, by_head;

  Error describe(const View<const Element>& view, int64_t batches, int64_t heads, int64_t rows, int64_t columns, int box_rows) {
    by_batch = view.batch_stride && batches > 1, by_head = view.head_stride && heads > 1;
    const int64_t row_stride = rows > 1 ? view.row_stride : columns;
    return describe_tensor<4>(map, view.start, {columns, rows, by_head ? heads : 1, by_batch ? batches : 1},
                              {1, row_stride, by_head ? view.head_stride : row_stride, by_batch ? view.batch_stride : row_stride},
                              {128 / sizeof(Element), box_rows, 1, 1}, true);
  }
};

struct Sources {
  Source q, k, v;

  Error describe(const Arguments& args, int q_rows, int k_rows, int v_rows) {
    const Sizes sizes = Problem::sizes(args);
    RETURN_ON_ERROR(q.describe(Problem::q(args), sizes.batches, sizes.heads, sizes.queries, Problem::HEAD_SIZE, q_rows));
    RETURN_ON_ERROR(k.describe(Problem::k(args), sizes.batches, sizes.heads / Problem::GROUP, sizes.keys, Problem::HEAD_SIZE, k_rows));
    return v.describe(Problem::v(args), sizes.batches, sizes.heads / Problem::GROUP, sizes.keys, Problem::VALUE_SIZE, v_rows);
  }
};

template <class Kernel, class Work, class Maps>
__global__ void __launch_bounds__(Kernel::THREADS, 1)
    attention_by_wgmma(const __grid_constant__ Arguments args, const __grid_constant__ Work work, const __grid_constant__ Maps sources) {
  if (threadIdx.x == 32) prefetch_map(&sources.q.map), prefetch_map(&sources.k.map), prefetch_map(&sources.v.map);
  Kernel::run(args, work, sources);
}

// As many blocks as the GPU holds at once, or as there is work for.
template <class Kernel, int CLUSTER = 1, class Work, class Maps>
Error launch_persistent(int64_t units, const Arguments& args, const Work& work, const Maps& sources, Stream stream) {
  const auto kernel = attention_by_wgmma<Kernel, Work, Maps>;
  constexpr int SHARED_BYTES = sizeof(typename Kernel::Shared);
  if (units >> 31) return "cannot launch: an attention has too many tiles";
  const int64_t clusters = max(1, resident_blocks(kernel, Kernel::THREADS, SHARED_BYTES) / CLUSTER);
  return launch_early<CLUSTER>(kernel, dim3(min(clusters, units), CLUSTER), Kernel::THREADS, SHARED_BYTES, stream, args, work, sources);
}

// A ring of tiles, each with a note that says what it is. With a CLUSTER, each block fetches some of a tile's rows for all.
template <class Tile, int STAGES, int CONSUMERS, int CLUSTER = 1>
struct Queue {
  static constexpr int BOX_ROWS = Tile::ROWS / CLUSTER;
  using Place = Cursor<STAGES>;
  using Note = Pack<int, 4>;
  Tile tiles[STAGES];
  Note notes[STAGES];
  Barrier landed[STAGES], is_split[STAGES], empty[STAGES];

  // By one thread.
  DEVICE void open() {
#pragma unroll
    for (int i = 0; i < STAGES; ++i) landed[i].init(1), is_split[i].init(32 * SPLITTING_WARPS), empty[i].init(4 * CONSUMERS * CLUSTER);
  }

  // By the producer's first warp, as are the next two. What lies outside the tensor arrives as zeros.
  // An `extra` is copied with the tile.
  template <class Extra = char>
  DEVICE void fetch(Place& at, const Source& from, int batch, int head, int row, int column, const Note& note = {},
                    Extra* extra = nullptr, const Extra* extra_from = nullptr) {
    constexpr int EXTRA_BYTES = sizeof(Extra) > 1 ? sizeof(Extra) : 0;
    empty[at.stage].wait(at.parity ^ 1);
    __syncwarp();
    if (is_elected()) {
      notes[at.stage] = note;
      landed[at.stage].arrive_expecting(sizeof(Tile) + EXTRA_BYTES);
      if constexpr (EXTRA_BYTES > 0) copy_bulk(extra, extra_from, EXTRA_BYTES, landed[at.stage]);
      const int own = CLUSTER > 1 ? blockIdx.y * BOX_ROWS : 0;
#pragma unroll
      for (int panel = 0; panel < Tile::PANELS; ++panel) {
        const int corner[4] = {column + panel * Tile::WIDTH, row + own, head * from.by_head, batch * from.by_batch};
        if constexpr (CLUSTER > 1) copy_box_to_cluster(tiles[at.stage].chunks[panel][own], from.map, corner, landed[at.stage], CLUSTER);
        else copy_box<4>(tiles[at.stage].chunks[panel], from.map, corner, landed[at.stage]);
      }
    }
    at.advance();
  }

  // A note with no tile, which nobody releases.
  DEVICE void announce(const Place& at, const Note& note) {
    empty[at.stage].wait(at.parity ^ 1);
    if (is_elected()) notes[at.stage] = note, landed[at.stage].arrive();
  }

  // A block has to outlive the arrivals that others send it.
  DEVICE void close(Place at) {
    for (int i = 0; i < STAGES && CLUSTER > 1; ++i, at.advance()) empty[at.stage].wait(at.parity ^ 1);
  }

  // Until the note can be read.
  DEVICE void await_landing(const Place& at) { landed[at.stage].wait(at.parity); }

  // By the splitting warps.
  DEVICE void split(Place& at) {
    await_landing(at);
    tiles[at.stage].template split<SPLITTING_WARPS, CONSUMERS == 3 ? 2 : 4>(threadIdx.x % 128 / 32 - 1);
    fence_async_proxy();
    is_split[at.stage].arrive();
    at.advance();
  }

  // By the consumers' warps.
  DEVICE const Tile& await(const Place& at) {
    (IS_SPLIT ? is_split : landed)[at.stage].wait(at.parity);
    return tiles[at.stage];
  }

  DEVICE void release(Place& at) {
    const int lane = threadIdx.x % 32;
    if constexpr (CLUSTER > 1) arrive_in_block_if(lane < CLUSTER, empty[at.stage], lane);
    else arrive_if(lane == 0, empty[at.stage]);
    at.advance();
  }

  // The lane that releases a stage reads for its warp, and the compiler knows what comes from a shuffle to be uniform.
  DEVICE int noted(const Place& at, int word) const { return __shfl_sync(WARP, load_shared_if(threadIdx.x % 32 == 0, notes[at.stage][word]), 0); }
};

// The launches of a call, and where their workspace lies.
struct Layout {
  int64_t bits, log_sum_exp, coverage, bytes;  // after what the kernel stages

  explicit Layout(const Kernel::Tiles& tiles) {
    bits = Kernel::staged_floats(tiles) * sizeof(float);
    log_sum_exp = bits + tiles.bits_bytes();
    coverage = log_sum_exp + Problem::FILL_IS_FINITE * tiles.all_rows() * sizeof(float);
    bytes = coverage + tiles.table_size();
  }
};

EXPORTED int64_t workspace_bytes(const Arguments* args) { return Layout(Kernel::Tiles(*args)).bytes; }

template <class Tiles>
Error attend(const Arguments& args, Stream stream) {
  const Sizes sizes = Problem::sizes(args);
  if (!sizes.batches || !sizes.heads || !sizes.queries) return nullptr;
  if (!sizes.keys) return "cannot launch: an attention over no keys";
  if ((sizes.batches * sizes.heads | sizes.queries * Problem::GROUP | sizes.keys) >> 30) return "cannot launch: one side of an attention is too long";
  const Tiles tiles(args);
  const Layout layout(tiles);
  char* const start = static_cast<char*>(args.workspace);
  float* const log_sum_exp = reinterpret_cast<float*>(start + layout.log_sum_exp);
  Workspace work{reinterpret_cast<Coverage*>(start + layout.coverage), start + layout.bits, log_sum_exp, reinterpret_cast<float*>(start), false};
  if constexpr (Tiles::TABLE) {
    if (tiles.table_size() >> 31) return "cannot launch: a mask has too many tiles";
    RETURN_ON_ERROR(launch_early(classify_tiles<Tiles>, dim3(tiles.table_size()), 32 * CLASSIFYING_WARPS<Tiles>, 0, stream, args, work));
  }
  RETURN_ON_ERROR(Kernel::start(tiles, work, stream));
  work.is_redo = true;
  return REDOES ? Kernel::start(tiles, work, stream) : nullptr;
}

EXPORTED Error run(const Arguments* args, Stream stream) { return attend<Kernel::Tiles>(*args, stream); }

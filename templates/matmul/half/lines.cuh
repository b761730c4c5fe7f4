// An operand as lines of neighbours in memory: a row each, or else one k each. They start at multiples of 16 bytes.
// Those of an operand that lies otherwise are in the workspace, where `align` has copied them.
struct Lines {
  const Element* start;
  int64_t length, count, batches, pitch, batch_stride;
  bool is_copy;

  // Long lines start with a line of the cache.
  HOST_DEVICE static Lines dense(const void* start, int64_t length, int64_t count, int64_t batches) {
    const int64_t pitch = round_up(length, length < 512 ? 8 : 64);
    return {static_cast<const Element*>(start), length, count, batches, pitch, count * pitch, true};
  }

  HOST_DEVICE int64_t copied_bytes() const { return is_copy ? round_up(batches * batch_stride * int64_t(sizeof(Element)), 128) : 0; }
};

constexpr int ALIGNING = 256;

// A thread 16 bytes, and zeros after the end of a line.
template <class Operand, class Index>
__global__ void __launch_bounds__(ALIGNING) copy_lines(const Arguments args) {
  await_earlier_launches();
  const Lines to = Operand::lines(args);
  const Index pack = Index(blockIdx.x) * ALIGNING + threadIdx.x, packs = to.pitch / 8, batch = pack / packs / Index(to.count);
  const int line = pack / packs % Index(to.count), place = pack % packs * 8;
  if (batch >= to.batches) return;
  float values[8] = {};
#pragma unroll
  for (int e = 0; e < 8; ++e)
    if (place + e < to.length) values[e] = Operand::ALONG_K ? Operand::at(args, batch, line, place + e) : Operand::at(args, batch, place + e, line);
  store_global(const_cast<Element*>(to.start) + 8 * int64_t(pack), values);
}

template <class Operand>
Error align(const Arguments& args, Stream stream) {
  const int64_t packs = Operand::lines(args).copied_bytes() / 16, blocks = ceil_div(packs, ALIGNING);
  if constexpr (Operand::MAY_BE_COPIED)
    if (packs) return launch_early(packs >> 31 ? copy_lines<Operand, uint64_t> : copy_lines<Operand, uint32_t>, dim3(blocks), ALIGNING, 0, stream, args);
  return nullptr;
}

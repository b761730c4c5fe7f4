// How states travel. Neither way needs a fence, which would cost as much as a step.
DEVICE void expect(Barrier& landed, int bytes) {
#if __CUDA_ARCH__ >= 900 || !defined(__CUDACC__)
  landed.arrive_expecting(bytes);
#endif
}

#ifdef __CUDACC__
// To the same place in a block of the cluster, whose barrier counts the bytes.
DEVICE void send(Words* to, const Words& words, Barrier& landed, int block) {
#if __CUDA_ARCH__ >= 900
  asm volatile("{ .reg .b32 to, landed; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 landed, %1, %2;"
               "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], { %3, %4, %5, %6 }, [landed]; }"
               ::"r"(shared_address(to)), "r"(shared_address(&landed)), "r"(block),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
#endif
}

// To another cluster, through L2. Each word shows by its value whether it has come.
DEVICE void publish(Words* to, const Words& words) {
  asm volatile("st.relaxed.gpu.global.v4.b32 [%0], { %1, %2, %3, %4 };" ::"l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

DEVICE Words peek(const Words* from) {
  Words words;
  asm volatile("ld.relaxed.gpu.global.v4.b32 { %0, %1, %2, %3 }, [%4];" : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(from));
  return words;
}
#else
inline void send(Words* to, const Words& words, Barrier& landed, int block) {
  *const_cast<Words*>(in_block(to, block)) = words;
  const_cast<Barrier*>(in_block(&landed, block))->bytes -= sizeof words;
  host::progressed = true;
}
inline void publish(Words* to, const Words& words) { *to = words; }
inline Words peek(const Words* from) { return *from; }
#endif

// What an earlier `peek` gave, or if that was too early, what a later one gives.
DEVICE Words once_published(Words words, const Words* from) {
  while (max(max(words[0], words[1]), max(words[2], words[3])) == UNWRITTEN) {
    if (!ON_GPU) return checked(words, false, "a deadlock: a layer waits for one that has not started");
    words = peek(from);
  }
  return words;
}

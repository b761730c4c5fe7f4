// Launches the stages of a group. It has a kernel's two entries, and so is built and called as one.
using Word = long long;
using Entry = Word (*)(const Word* arguments, Word stream);
constexpr Word ALIGNMENT = 512;

// `words` are the table's address, pointers and sizes, the bytes of each buffer, and the block. The table has the
// counts of those words, of the buffers and of the launches. Then, for each launch: its `run`, its `workspace_bytes`
// or 0, the position in `words` of a buffer that is idle meanwhile or 0, and the count of its arguments, with each
// one's position. A launch's workspace is that buffer if it fits, and else the rest of the block.
template <class Visit>
static Word each_launch(const Word* words, Word block, Visit visit) {
  const Word* table = (const Word*)words[0];
  const Word count = *table++, buffers = *table++, launches = *table++;
  Word values[count];
  for (Word i = 0; i < count; ++i) values[i] = words[i];
  for (Word i = count - buffers; i < count; ++i)
    values[i] = block, block += (words[i] + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
  for (Word launch = 0; launch < launches; ++launch) {
    const Entry run = (Entry)*table++, workspace_bytes = (Entry)*table++;
    const Word idle = *table++, fields = *table++;
    Word arguments[fields + 1];
    for (Word i = 0; i < fields; ++i) arguments[i] = values[*table++];
    arguments[fields] = block;
    const Word bytes = workspace_bytes ? workspace_bytes(arguments, 0) : 0;
    const bool fits = idle && bytes <= words[idle];
    if (fits) arguments[fields] = values[idle];
    if (const Word error = visit(run, arguments, block + (fits ? 0 : bytes))) return error;
  }
  return 0;
}

extern "C" __attribute__((visibility("default"))) Word workspace_bytes(const Word* words, Word) {
  Word end = 0;
  each_launch(words, ALIGNMENT, [&](Entry, const Word*, Word needed) { return end = needed > end ? needed : end, 0; });
  return end - ALIGNMENT;
}

extern "C" __attribute__((visibility("default"))) Word run(const Word* words, Word stream) {
  const Word block = words[*(const Word*)words[0]];
  const auto launch = [&](Entry entry, const Word* arguments, Word) { return entry(arguments, stream); };
  return each_launch(words, block, launch);
}

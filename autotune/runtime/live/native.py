"""Launching a sequence of stages in one native call, with the tensors between them in one block of memory."""

import array
import ctypes
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autotune.runtime import uninitialised

# It has a kernel's two entries, and so is built and called as one.
LAUNCHER = r"""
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
"""
LAUNCHER_NAME = "launcher"

_current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)


class Launches:
    def __init__(
        self,
        libraries: Mapping[str, ctypes.PyDLL],
        device: torch.device,
        launches: Sequence[tuple[str, int, Sequence[int]]],
        *,
        words: int,
        buffers: int,
    ) -> None:
        """A launch is a stage's name, and where an idle buffer and its arguments are among the `words`, from 1."""
        table = [1 + words, buffers, len(launches)]
        for name, idle, positions in launches:
            entries = (getattr(libraries[name], entry, None) for entry in ("run", "workspace_bytes"))
            table += [ctypes.cast(each, ctypes.c_void_p).value or 0 for each in entries]  # type: ignore[arg-type]
            table += [idle, len(positions), *positions]
        self._table, self._device = array.array("q", table), device
        self._address, launcher = self._table.buffer_info()[0], libraries[LAUNCHER_NAME]
        launcher.python_entry.restype = ctypes.py_object
        self._run, self._block_bytes = map(launcher.python_entry, (launcher.run, launcher.workspace_bytes))

    def __call__(self, operands: Sequence[Tensor], written: Sequence[Tensor], sizes: Sequence[int]) -> None:
        """`written` are the results, and the operands that are updated. `sizes` end with the bytes of each buffer."""
        device, pointers = self._device, list(map(Tensor.data_ptr, operands))
        if functools.reduce(operator.or_, pointers, 0) % 16 or not all(map(Tensor.is_contiguous, operands)):
            operands = list(map(_dense, operands))
            pointers = list(map(Tensor.data_ptr, operands))
        words = self._address, *pointers, *map(Tensor.data_ptr, written), *sizes
        block_bytes = self._block_bytes(words, 0, 0)
        block = uninitialised((block_bytes,), (1,), torch.uint8, device) if block_bytes else None
        stream = 0 if device.index is None else _current_stream(device.index)
        if error := self._run(words, 0 if block is None else block.data_ptr(), stream):
            message = ctypes.string_at(error).decode()
            raise (IndexError if message.startswith("index out of range") else RuntimeError)(message)


def _dense(tensor: Tensor) -> Tensor:
    is_dense = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if is_dense else tensor.clone(memory_format=torch.contiguous_format)

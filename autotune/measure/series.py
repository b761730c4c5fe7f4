"""Timing a short stage as it runs in a model. A lone launch is mostly latency, which the next one would hide."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autotune.frontend.problem.loaded import tensors_in
from autotune.runtime.layouts import copy_with_strides

LONGEST, MOST_BYTES = 8, 256 << 20  # of a series: its calls, and their operands
CYCLES_PER_SECOND = 2e9  # about a GPU's clock


class Series:
    """Calls that are queued while the GPU waits, and then run back to back."""

    def __init__(
        self, function: Callable[..., Any], operand_sets: Sequence[Sequence[Any]], updated: Sequence[int]
    ) -> None:
        self._function, self._operand_sets, self.length = function, operand_sets, len(operand_sets)
        self._seconds = 0.0  # that the host takes to queue them
        written = (operands[at] for operands in operand_sets for at in updated)
        self._counters = [(each, each.clone()) for each in written if not each.is_floating_point()]

    @property
    def held_seconds(self) -> float:
        return 2 * self._seconds + 1e-4

    def hold_gpu(self) -> None:
        for _ in range(0 if self._seconds else 2):  # the first loads its kernels
            self()
        for counter, initial in self._counters:  # or a cache would run out
            counter.copy_(initial)
        torch.cuda._sleep(int(self.held_seconds * CYCLES_PER_SECOND))

    def __call__(self) -> None:
        began = time.perf_counter()
        for operands in self._operand_sets:
            self._function(*operands)
        self._seconds = min(time.perf_counter() - began, 0.01)


def works_of(
    functions: Sequence[Callable[..., Any]], operands: Sequence[Any], updated: Sequence[int], in_series: bool
) -> list[Callable[[], object]]:
    """What to time for each function.

    In a series the first tensor stays in L2, as the result of the stage before would. Each call has copies of the
    others, which come from memory as weights do.
    """
    if not in_series:
        return [functools.partial(function, *operands) for function in functions]
    tensors = [each for each in tensors_in(operands) if each.layout == torch.strided]
    copied = {id(each) for each in tensors if each is not tensors[0]}
    length = min(LONGEST, MOST_BYTES // (1 + sum(each.nbytes for each in tensors)))
    sets = [operands]
    sets += [[copy_with_strides(it) if id(it) in copied else it for it in operands] for _ in range(length - 1)]
    return [Series(function, sets, updated) for function in functions]

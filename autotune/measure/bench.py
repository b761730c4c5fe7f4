"""The test bench of one stage: given its operands, it checks each kernel against PyTorch and then times it."""

import ctypes
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from autotune import runtime
from autotune.measure.failures import blaming_candidate
from autotune.measure.gate.compare import checksum
from autotune.measure.results import BuiltKernel, RejectedError, TrialResult
from autotune.measure.series import works_of
from autotune.measure.stage_check import StageCheck, scratch
from autotune.measure.stage_reference import StageReference
from autotune.measure.timing import Timer, Work, each_over_range, over_range
from autotune.runtime.attention import backward_by_cudnn


def define(code: str) -> dict[str, Any]:
    """Runs generated code beside the runtime, as an export would, and returns its globals."""
    namespace = {**vars(runtime), "math": math, "operator": operator, "PRELUDES": {}}
    namespace["backward_by_cudnn"] = backward_by_cudnn
    exec(code, namespace)
    return namespace


def load(kernel: BuiltKernel, device: torch.device) -> tuple[Callable[..., Any], Any]:
    """The function that runs a kernel, and its library."""
    namespace = define(kernel.code)
    return namespace[f"run_{kernel.name}"], namespace[kernel.name.upper()].load(device, kernel.library)


class Bench:
    """A stage with one set of operands, which it never writes to."""

    def __init__(
        self, stage: StageReference, operands: Sequence[Any], device: torch.device, gate: str, in_series: bool = False
    ) -> None:
        self._operands, self._updated, self._device, self._in_series = operands, stage.updated, device, in_series
        self._eager: Callable[..., list[torch.Tensor]] = define(stage.code)["reference"]
        self._check = StageCheck(self._eager, operands, stage.updated, device, gate, stage.channels)
        self._checksum = checksum((operands, self._check.outputs))

    def measure(self, kernel: BuiltKernel, timer: Timer, best_ms: float | None) -> TrialResult:
        """Checks a kernel and times it. Raises RejectedError; nothing is timed that has not passed."""
        with blaming_candidate():
            run, library = load(kernel, self._device)
            errors, copies = self._check.run(run)
            [work] = works_of([run], copies.arguments, self._updated, self._in_series)
            ms = timer.trial(work, best_ms)
        shared_bytes, occupancy = ctypes.c_int64(0), ctypes.c_int64(0)
        library.usage(ctypes.byref(shared_bytes), ctypes.byref(occupancy))
        return TrialResult(
            ms=ms, shared_bytes=shared_bytes.value, occupancy=occupancy.value / 100 or None, **errors.figures()
        )

    def calls(self, kernels: Sequence[BuiltKernel]) -> list[Work]:
        """A call of each kernel, and last of PyTorch, to be timed side by side."""
        operands = scratch(self._operands, self._updated)
        functions = [*(load(kernel, self._device)[0] for kernel in kernels), self._eager]
        return works_of(functions, operands, self._updated, self._in_series)

    def is_intact(self) -> bool:
        """Whether its tensors are as they were: a wild write can land beyond the guard bands."""
        return checksum((self._operands, self._check.outputs)) == self._checksum


class RangeBench:
    """A stage's benches, by the sizes at which it is timed: one, or several under --vary. A kernel must pass on all."""

    def __init__(self, benches: Mapping[str, Bench]) -> None:
        self._benches = benches

    def measure(self, kernel: BuiltKernel, timer: Timer, best_ms: float | None) -> TrialResult:
        results = []
        for sizes, bench in self._benches.items():
            try:  # in a range, no one size shows that a kernel is hopeless
                results.append(bench.measure(kernel, timer, None if sizes else best_ms))
            except RejectedError as miss:
                miss.detail = f"At {sizes}, {miss.detail}" if sizes else miss.detail
                raise
        worst = max(results, key=lambda result: result.error or 0.0)
        ms = over_range([result.ms or 0.0 for result in results])
        return replace(results[0], ms=ms, error=worst.error, max_error=worst.max_error, mean_error=worst.mean_error)

    def retime(self, kernels: Sequence[BuiltKernel], time: Callable[[Sequence[Work]], list[float]]) -> list[float]:
        """Fresh times of the kernels, and last of PyTorch."""
        with blaming_candidate():
            return each_over_range(time(bench.calls(kernels)) for bench in self._benches.values())

    def is_intact(self) -> bool:
        return all(bench.is_intact() for bench in self._benches.values())

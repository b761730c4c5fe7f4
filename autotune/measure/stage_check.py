"""The check of one stage on one set of operands, under either gate."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autotune.frontend.problem.loaded import tensors_in
from autotune.measure.gate.accuracy import check_accuracy, explain, once
from autotune.measure.gate.compare import Errors, Reference
from autotune.measure.gate.guard_bands import run_guarded
from autotune.measure.gate.like_gpu import like_gpu
from autotune.measure.gate.structure import Copies, cast_copies
from autotune.measure.gate.ties import settle_ties
from autotune.measure.gate.wide import run_wide, wide_type
from autotune.measure.results import ACCURACY, RejectedError

Eager = Callable[..., list[torch.Tensor]]


class StageCheck:
    """Holds PyTorch's results for the operands, which it never writes to. `updated` are those that the stage does."""

    def __init__(
        self, eager: Eager, operands: Sequence[Any], updated: Sequence[int], device: torch.device, gate: str
    ) -> None:
        self._eager, self._operands, self._updated, self._device, self._gate = eager, operands, updated, device, gate
        self._sources = tensors_in(operands)
        self.outputs = self._run_eager()
        # No methods of its own: in a cycle, its tensors would stay until the garbage collector came by.
        self._in_float64 = functools.partial(_in_float64, eager, operands)
        self._wide = once(functools.partial(run_wide, eager, operands, wide_type([*self._sources, *self.outputs])))

    def run(self, kernel: Callable[..., Any], *, like_evaluator: bool = True) -> tuple[Errors, Copies]:
        """Runs a kernel between guard bands, and returns its errors and its operands. Raises RejectedError."""
        returned, copies = run_guarded(kernel, self._operands, self._device, may_write=list(map(str, self._updated)))
        outputs = tensors_in(returned)
        if self._gate == ACCURACY:
            return self._accurately(outputs, like_evaluator), copies
        try:
            return self._reference.check(outputs, like_evaluator=like_evaluator), copies
        except RejectedError as miss:
            explain(miss, lambda: self._accurately(outputs, like_evaluator))
            raise

    @functools.cached_property
    def _reference(self) -> Reference:
        return Reference(self.outputs, self._in_float64, self._sources)

    def _accurately(self, outputs: Sequence[torch.Tensor], like_evaluator: bool) -> Errors:
        if len(outputs) == len(self.outputs):
            outputs = [settle_ties(*pair, self._run_eager) for pair in zip(outputs, self.outputs, strict=True)]
        return check_accuracy(
            outputs, self.outputs, self._wide, self._sources, is_stage=True, like_evaluator=like_evaluator
        )

    def _run_eager(self) -> list[torch.Tensor]:
        with like_gpu(self._device, self._sources):
            return self._eager(*scratch(self._operands, self._updated))


def scratch(operands: Sequence[Any], updated: Sequence[int]) -> list[Any]:
    """The operands, with copies of those that are written to."""
    return [value.clone() if at in updated else value for at, value in enumerate(operands)]


def _in_float64(eager: Eager, operands: Sequence[Any]) -> list[torch.Tensor]:
    return eager(*cast_copies(operands, torch.float64))

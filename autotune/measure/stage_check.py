"""The check of one stage on one set of operands, under either gate."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autotune.frontend.problem.loaded import tensors_in
from autotune.measure.gate.accuracy import check_accuracy, explain, once
from autotune.measure.gate.compare import Errors, Reference, identical
from autotune.measure.gate.guard_bands import run_guarded
from autotune.measure.gate.like_gpu import like_gpu
from autotune.measure.gate.means import Means
from autotune.measure.gate.structure import Copies, cast_copies
from autotune.measure.gate.ties import settle_ties
from autotune.measure.gate.wide import run_wide, wide_type
from autotune.measure.results import ACCURACY, Cause, RejectedError

Eager = Callable[..., list[torch.Tensor]]


class StageCheck:
    """Holds PyTorch's results for the operands, which it never writes to. `updated` are those that the stage does.

    Where it writes some `channels` of a joined tensor, those are its result, and the others must stay as they are.
    """

    def __init__(
        self,
        eager: Eager,
        operands: Sequence[Any],
        updated: Sequence[int],
        device: torch.device,
        gate: str,
        channels: slice | None = None,
    ) -> None:
        self._channels, eager = channels, functools.partial(_channels_of, eager, channels) if channels else eager
        self._eager, self._operands, self._updated, self._device, self._gate = eager, operands, updated, device, gate
        self._sources = tensors_in(operands)
        self._statistics = [at for at in updated if operands[at].is_floating_point() and operands[at].dim() == 1]
        self.outputs, self._left = self._run_eager()
        # No methods of its own: in a cycle, its tensors would stay until the garbage collector came by.
        self._in_float64 = functools.partial(_in_float64, eager, operands)
        self._in_wide = operands, wide_type([*self._sources, *self.outputs])
        self._wide = once(functools.partial(run_wide, eager, *self._in_wide))

    def run(self, kernel: Callable[..., Any], *, like_evaluator: bool = True) -> tuple[Errors, Copies]:
        """Runs a kernel between guard bands, and returns its errors and its operands. Raises RejectedError."""
        kernel = functools.partial(self._run_on_channels, kernel) if self._channels else kernel
        returned, copies = run_guarded(kernel, self._operands, self._device, may_write=list(map(str, self._updated)))
        outputs = tensors_in(returned)
        if torch.are_deterministic_algorithms_enabled():
            again = tensors_in(kernel(*scratch(self._operands, self._updated)))
            if not all(map(identical, outputs, again)):
                raise RejectedError(Cause.WRONG, "two runs differ, and PyTorch is set to deterministic algorithms")
        left = [copies.arguments[at] for at in self._statistics]
        try:
            return self._compare(outputs, left, like_evaluator), copies
        except RejectedError:
            with (means := Means()).watched():  # only now, as PyTorch takes other paths under a mode
                watched = self._run_eager()
            settled = means.settle(outputs, self.outputs, watched[0]), means.settle(left, self._left, watched[1])
            if all(map(operator.is_, itertools.chain(*settled), [*outputs, *left])):
                raise
        return self._compare(*settled, like_evaluator), copies

    def _compare(self, outputs: Sequence[torch.Tensor], left: Sequence[torch.Tensor], like_evaluator: bool) -> Errors:
        try:
            if self._gate == ACCURACY:
                errors = self._accurately(outputs, like_evaluator)
            else:
                errors = self._reference.check(outputs, like_evaluator=like_evaluator)
        except RejectedError as miss:
            if self._gate != ACCURACY:
                explain(miss, lambda: self._accurately(outputs, like_evaluator))
            raise
        for at, ours, theirs in zip(self._statistics, left, self._left, strict=True):
            wide = once(functools.partial(run_wide, functools.partial(_left_in, self._eager, at), *self._in_wide))
            check_accuracy([ours], [theirs], wide, self._sources, like_evaluator=False, name="a running statistic")
        return errors

    def _run_on_channels(self, kernel: Callable[..., Any], *operands: Any) -> torch.Tensor:
        assert self._channels
        before, joined = self._operands[self._updated[-1]], operands[self._updated[-1]]
        joined[:, self._channels] = math.nan
        kernel(*operands)
        for others in (slice(self._channels.start), slice(self._channels.stop, None)):
            if not identical(joined[:, others], before[:, others]):
                raise RejectedError(Cause.STRAY_WRITE, "it writes to channels of a joined tensor that are not its own")
        return joined[:, self._channels].contiguous()  # type: ignore[no-any-return]

    @functools.cached_property
    def _reference(self) -> Reference:
        return Reference(self.outputs, self._in_float64, self._sources)

    def _accurately(self, outputs: Sequence[torch.Tensor], like_evaluator: bool) -> Errors:
        if len(outputs) == len(self.outputs):
            outputs = [settle_ties(*pair, self._run_eager) for pair in zip(outputs, self.outputs, strict=True)]
        return check_accuracy(
            outputs, self.outputs, self._wide, self._sources, is_stage=True, like_evaluator=like_evaluator
        )

    def _run_eager(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Its outputs, and the running statistics that it leaves."""
        operands = scratch(self._operands, self._updated)
        with like_gpu(self._device, self._sources):
            return self._eager(*operands), [operands[at] for at in self._statistics]


def scratch(operands: Sequence[Any], updated: Sequence[int]) -> list[Any]:
    """The operands, with copies of those that are written to."""
    return [value.clone() if at in updated else value for at, value in enumerate(operands)]


def _channels_of(eager: Eager, channels: slice, *operands: Any) -> list[torch.Tensor]:
    return [joined[:, channels].contiguous() for joined in eager(*operands)]


def _left_in(eager: Eager, at: int, *operands: Any) -> list[torch.Tensor]:
    eager(*operands)
    return [operands[at]]


def _in_float64(eager: Eager, operands: Sequence[Any]) -> list[torch.Tensor]:
    return eager(*cast_copies(operands, torch.float64))

"""The gate of all that is rewritten before a training step is cut in two, which both sides of a live gate have.

PyTorch runs both the rewritten halves and autograd through Dynamo's graph, so a difference is a rewrite's.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autotune.measure.failures import is_out_of_memory
from autotune.measure.gate.accuracy import accuracy_ratio, check_accuracy, once
from autotune.measure.gate.stand_ins import stand_ins
from autotune.measure.gate.step import GRADIENT, Step, own_cudnn_plans, widened_but_for_attention
from autotune.measure.gate.wide import wide_type, widened
from autotune.measure.results import Cause, RejectedError

OTHER_ROUNDING = 4  # accuracy bounds: what another formula may make of a gradient whose terms cancel

Around = Callable[[], Any]


def check_rewrites(
    traced: Callable[..., Any],
    rewritten: Callable[..., Any],
    halves_in_pytorch: Callable[[Around], Any],
    step: Step,
    sources: Sequence[Tensor],
) -> None:
    """Raises RejectedError where they differ, and any other error where they cannot be compared.

    Within `halves_in_pytorch(around)`, PyTorch runs each half of `rewritten`, in that context. `sources` have the
    types that the graph computes in.
    """

    def of_traced(step: Step, wide: torch.dtype | None) -> tuple[dict[str, Tensor], bool]:
        around = functools.partial(_running_eager, wide)
        return _fitting(lambda step: step.run(traced, around, wide, zeros=True), step)

    def of_rewritten(step: Step, wide: torch.dtype | None) -> dict[str, Tensor]:
        with halves_in_pytorch(functools.partial(_running, widened, wide)):
            return _fitting(lambda step: step.run(rewritten, contextlib.nullcontext, wide, zeros=False), step)[0]

    def check(step: Step) -> bool:
        eager, goes_on = of_traced(step, None)
        try:
            missed = _beyond_bounds(of_rewritten(step, None), eager, sources)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise RejectedError(Cause.WRONG, f"it raises {error!r}") from None
        del eager
        wide = wide_type(sources)
        exact = once(lambda: _among(missed, of_traced(step, wide)[0]))
        ours_wide = once(lambda: _among(missed, of_rewritten(step, wide)))
        for name, (ours, theirs, miss) in missed.items():
            if not (wanted := exact()):
                raise RejectedError(Cause.WRONG, f"{miss}, and no run in a wider type could be made")
            ratio, how = accuracy_ratio(ours, theirs, wanted[name])
            # Without its roundings, a formula that is right meets the bound. Where nothing is in half precision, no
            # rounding is too coarse, though one that flips a ReLU can be any number of bounds.
            excused = math.inf if wide == torch.float64 else OTHER_ROUNDING * name.startswith(GRADIENT)
            if 1 < ratio < excused and (unrounded := ours_wide()):
                ratio = accuracy_ratio(unrounded[name], theirs, wanted[name])[0]
            if ratio > 1:
                raise RejectedError(Cause.WRONG, f"{name} {how}")
        return goes_on

    for turn in itertools.count():
        if not check(replace(step, turn=turn)):
            return


@contextlib.contextmanager
def _running(widening: Callable[[torch.dtype], Any], wide: torch.dtype | None) -> Iterator[None]:
    with stand_ins(), widening(wide) if wide else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def _running_eager(wide: torch.dtype | None) -> Iterator[None]:
    with own_cudnn_plans(), _running(widened_but_for_attention, wide):
        yield


def _fitting(run: Callable[[Step], tuple[dict[str, Tensor], bool]], step: Step) -> tuple[dict[str, Tensor], bool]:
    with contextlib.suppress(torch.OutOfMemoryError):
        return run(step)
    return run(replace(step, saves_in_files=True))


def _among(names: Iterable[str], results: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: results[name] for name in names}


def _beyond_bounds(
    ours: Mapping[str, Tensor], eager: Mapping[str, Tensor], sources: Sequence[Tensor]
) -> dict[str, tuple[Tensor, Tensor, str]]:
    """The results on which only a wide run can decide. It needs the memory of the others."""
    missed = {}
    for name, theirs in eager.items():
        if (got := ours[name]).shape != theirs.shape or got.dtype != theirs.dtype:
            raise ValueError(f"{name} is {got.dtype} {tuple(got.shape)}, not {theirs.dtype} {tuple(theirs.shape)}")
        try:
            if not got.is_set_to(theirs):
                check_accuracy([got], [theirs], lambda: None, sources, like_evaluator=False, name=name)
        except RejectedError as miss:
            missed[name] = got, theirs, miss.detail
    return missed

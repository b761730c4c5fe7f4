"""The accuracy gate's comparison: no further from a wider-precision result than eager is."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch

from autotune.measure.gate.compare import Errors, Reference, any_is_half, chunks, measure_errors, root_mean_square
from autotune.measure.results import FACTOR, Cause, RejectedError

BIAS = 0.5  # of eager's rms error. Truncating in place of one rounding gives 1.5
FEW = 8  # elements, among which eager may well be lucky
FLOAT32_NOISE = 2.0**-16  # what other orders of adding and split products do to a float32 result
MASKED = -1e4  # or less is what masks add
UNSTEADY = (
    ". The reference is unsteady: this is about as near to a wider-precision result as eager itself is, "
    "so `--gate accuracy` would accept it"
)

Result = TypeVar("Result")
Wide = Callable[[], Sequence[torch.Tensor] | None]


class _Distance(NamedTuple):
    """From the wide result, with each element's error as a share of its own size plus the typical one."""

    rms: float
    worst: float
    bias: float  # the mean of the errors away from zero


def once(compute: Callable[[], Result]) -> Callable[[], Result | None]:
    """A wide result that is computed when it is first needed. None where it does not fit, or the model refuses."""

    @functools.cache
    def wide() -> Result | None:
        try:
            return compute()
        except Exception:
            return None

    return wide


def check_accuracy(
    got: Sequence[torch.Tensor],
    eager: Sequence[torch.Tensor],
    wide: Wide,
    sources: Sequence[torch.Tensor] = (),
    *,
    is_stage: bool = False,
    like_evaluator: bool = True,
    name: str = "the output",
) -> Errors:
    """Each tensor must pass the evaluator gate's checks, or be at most FACTOR times as far from `wide()` as eager is.

    A stage in half precision must do the second, and have no bias, since the first would let a wrong rounding through.
    With no wide result the first decides. `Errors.evaluator` is in units of the bound that decided.
    """
    Reference(eager, list).check_layout(got)
    worst = Errors()
    for position, (ours, theirs) in enumerate(zip(got, eager, strict=True)):
        called = f"output {position}" if len(eager) > 1 else name
        half, errors = any_is_half([*sources, theirs]), None
        try:
            errors = Reference([theirs], list, sources, called).check([ours], like_evaluator=like_evaluator)
        except RejectedError:
            if _wide_at(wide, position, eager) is None:
                raise
        is_settled = errors is not None and not (is_stage and half and errors.largest)
        if not is_settled and (exact := _wide_at(wide, position, eager)) is not None:
            ratio, how = accuracy_ratio(ours, theirs, exact, is_stage=is_stage)
            errors = replace(errors or measure_errors(ours, theirs, 1.0, half=half), evaluator=ratio)
            if ratio > 1:
                raise RejectedError(Cause.WRONG, f"{called} {how}", **(errors.figures() if ratio < math.inf else {}))
        worst = max(worst, errors or worst, key=lambda found: (found.evaluator, found.largest))
    return worst


def explain(miss: RejectedError, accurately: Callable[[], object]) -> None:
    """Adds to a miss of the evaluator gate that the other gate would have passed, if `accurately` does."""
    try:
        accurately()
    except Exception:  # the miss stands as it is
        return
    miss.detail += UNSTEADY


def _wide_at(wide: Wide, position: int, eager: Sequence[torch.Tensor]) -> torch.Tensor | None:
    found = wide()
    is_alike = found and len(found) == len(eager) and found[position].shape == eager[position].shape
    return found[position] if found and is_alike else None


def accuracy_ratio(
    ours: torch.Tensor, eager: torch.Tensor, wide: torch.Tensor, *, is_stage: bool = False
) -> tuple[float, str]:
    """The error in units of its bound, and the words for it."""
    if eager.is_complex():
        ours, eager, wide = (torch.view_as_real(each.resolve_conj()) for each in (ours, eager, wide))
    if not eager.is_floating_point():
        return _ratio_of_flips(ours, eager, wide)
    limits, count, kind = torch.finfo(eager.dtype), eager.numel(), str(wide.dtype).removeprefix("torch.")
    got, theirs = _distances(ours, eager, wide, max(_typical_size(wide), limits.tiny, 1e-30))
    if math.isinf(got.worst):
        return math.inf, "has NaN, infinity or unwritten elements where the reference has not"
    noise = FLOAT32_NOISE * (wide.dtype == torch.float32)

    def bound(of_eager: float, rounding: float) -> float:
        return FACTOR * (max(of_eager, rounding, noise) + max(0.0, of_eager - limits.eps / 2) * FEW / count)

    rms, worst = bound(theirs.rms, limits.eps / 2 / math.sqrt(count)), bound(theirs.worst, limits.eps / 2)
    rows = [(got.rms / rms, "in rms", got.rms, theirs.rms)]
    rows += [(got.worst / worst, "at the worst element", got.worst, theirs.worst)]
    if is_stage:  # in a whole model, one early rounding moves all later values together
        bias = FACTOR * abs(theirs.bias) + rms * (BIAS / FACTOR + 2 / math.sqrt(count))
        rows += [(abs(got.bias) / bias, "as a bias", got.bias, theirs.bias)]
    ratio, where, error, allowed = max(rows)
    return ratio, f"is {error:.3g} from {kind} {where}, and eager {allowed:.3g}: {ratio:.3g} times the accuracy bound"


def _ratio_of_flips(ours: torch.Tensor, eager: torch.Tensor, wide: torch.Tensor) -> tuple[float, str]:
    """Integers and masks flip on near-ties. How often eager's do says how many of those there are."""
    flips, strays = int((eager != wide).sum()), int(((ours != eager) & (ours != wide)).sum())
    allowed = FACTOR * (flips + math.sqrt(flips))
    how = f"differs from eager and from a wider run in {strays} elements, and those two in {flips}"
    return strays / allowed if flips else 2.0 * strays, how


def _typical_size(wide: torch.Tensor) -> float:
    """The rms, without what a mask has filled in, which would dwarf all errors."""
    lowest = float(wide.min())
    if not math.isfinite(lowest):
        lowest = float(wide.nan_to_num(0, 0, 0).min())
    return root_mean_square(wide.masked_fill(wide < 0.99 * lowest, 0) if lowest < 0.99 * MASKED else wide)


def _distances(ours: torch.Tensor, eager: torch.Tensor, wide: torch.Tensor, typical: float) -> list[_Distance]:
    """Ours and eager's. Where either reference is not finite, the other will do too."""
    parts = []
    for our_part, eager_part, wide_part in chunks(ours, eager, wide):
        dtype = torch.float64 if wide.dtype == torch.float64 else torch.float32
        both, exact = torch.stack([our_part.to(dtype), eager_part.to(dtype)]), wide_part.to(dtype)
        errors = (both - exact).div_(exact.abs().add_(typical))
        if not math.isfinite(errors.sum()):
            same = (both[0] == exact) | (both[0].isnan() & exact.isnan())
            same |= ~both[1].isfinite() & ((both[0] == both[1]) | both.isnan().all(0))
            exact = torch.where(exact.isfinite(), exact, both[1])
            errors = (both - exact).div_(exact.abs().add_(typical))
            errors[0].nan_to_num_(math.inf, math.inf, math.inf).masked_fill_(same, 0)
            errors[1].nan_to_num_(0, 0, 0)
        outwards = (errors * exact.sign()).nansum(1)
        parts.append(torch.stack([errors.square().sum(1), errors.abs().amax(1), outwards]).double())
    table, count = torch.stack(parts).cpu(), eager.numel()
    columns = (table[:, 0].sum(0) / count).sqrt(), table[:, 1].amax(0), table[:, 2].sum(0) / count
    return [_Distance(*row) for row in torch.stack(columns, 1).tolist()]

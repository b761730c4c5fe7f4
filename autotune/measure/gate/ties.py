"""An index may differ from the reference's only where the two values tie within tolerance."""

from collections.abc import Callable
from typing import Any

import torch

from autotune.measure.gate.compare import FLOAT_TOLERANCE, HALVES
from autotune.measure.interception import Interception
from autotune.measure.results import FACTOR

_aten = torch.ops.aten
_CHOOSERS = (_aten.argmax.default, _aten.argmin.default, _aten.max.dim, _aten.min.dim, _aten.topk.default)


def settle_ties(
    ours: torch.Tensor, theirs: torch.Tensor, rerun: Callable[[], object], in_wide: Callable[[], object] | None = None
) -> torch.Tensor:
    """Our output, with each index that ties with the reference's replaced by it. `rerun` runs the reference.

    `in_wide` runs it in a wider type. Values then also tie where the accuracy gate would let them change places.
    """
    if not (ours.dtype == theirs.dtype == torch.int64 and ours.shape == theirs.shape) or torch.equal(ours, theirs):
        return ours
    settled, wide = ours, [values for values, *_ in _choices(in_wide)] if in_wide else []
    for at, (values, dim, chosen) in enumerate(_choices(rerun)):
        if torch.equal(chosen.flatten(), theirs.flatten()) and 0 <= ours.min() <= ours.max() < values.shape[dim]:
            largest = values.abs().amax(dim, keepdim=True)
            shape = chosen.shape if chosen.numel() > largest.numel() else largest.shape
            at_ours, at_theirs = (values.gather(dim, index.reshape(shape)) for index in (ours, theirs))
            tolerance = torch.finfo(values.dtype).eps if values.dtype in HALVES else FLOAT_TOLERANCE
            reach = tolerance * (at_theirs.abs() + largest)
            if at < len(wide) and wide[at].shape == values.shape:
                reach = reach + FACTOR * (values - wide[at]).abs().nan_to_num(0, 0, 0).amax(dim, keepdim=True)
            are_distinct = ours.reshape(shape).sort(dim).values.diff(dim=dim).all(dim, keepdim=True)
            ties = ((at_ours - at_theirs).abs() <= reach) & are_distinct
            settled = torch.where(ties.reshape(ours.shape), theirs, ours)
    return settled


def _choices(rerun: Callable[[], object]) -> list[tuple[torch.Tensor, int, torch.Tensor]]:
    """The values, the dimension and the chosen indices of each arg-reduction and top-k of the reference."""
    made = []

    def record(operation: Any, *args: Any, **kwargs: Any) -> Any:
        result = operation(*args, **kwargs)
        if operation in _CHOOSERS:
            values, dim = args[:2] if len(args) > 1 and args[1] is not None else (args[0].flatten(), 0)
            if operation is _aten.topk.default:
                values, dim = args[0], args[2] if len(args) > 2 else -1
            made.append((values, dim, result[1] if isinstance(result, tuple) else result))
        return result

    with Interception(record):
        rerun()
    return made

"""An index may differ from the reference's only where the two values tie within tolerance."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from autotune.measure.gate.compare import FLOAT_TOLERANCE, HALVES
from autotune.measure.gate.like_gpu import unaltered

_CHOOSERS = ("argmax", "argmin", "max", "min")


class _Choices(TorchFunctionMode):
    """Records (values, dimension, chosen indices) of each arg-reduction."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[tuple[torch.Tensor, int, torch.Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in _CHOOSERS and args and (name.startswith("arg") or isinstance(result, tuple)):
            dim = args[1] if len(args) > 1 else (kwargs or {}).get("dim")
            values = args[0].flatten() if dim is None else args[0]
            self.made.append((values, dim or 0, result if name.startswith("arg") else result[1]))
        return result


def settle_ties(
    outputs: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor], rerun: Callable[[], object]
) -> list[torch.Tensor]:
    """The outputs, with each index that ties with the reference's replaced by it."""
    settled = list(outputs)
    for position, (ours, theirs) in enumerate(zip(outputs, wanted, strict=False)):
        if not (ours.dtype == theirs.dtype == torch.int64 and ours.shape == theirs.shape) or torch.equal(ours, theirs):
            continue
        with unaltered(), _Choices() as choices:
            rerun()
        for values, dim, chosen in choices.made:
            if torch.equal(chosen.flatten(), theirs.flatten()) and 0 <= ours.min() <= ours.max() < values.shape[dim]:
                shape = list(values.shape)
                shape[dim] = 1
                at_ours, at_theirs = (values.gather(dim, index.reshape(shape)) for index in (ours, theirs))
                tolerance = torch.finfo(values.dtype).eps if values.dtype in HALVES else FLOAT_TOLERANCE
                ties = (at_ours - at_theirs).abs() <= tolerance * (
                    at_theirs.abs() + values.abs().amax(dim, keepdim=True)
                )
                settled[position] = torch.where(ties.reshape(ours.shape), theirs, ours)
    return settled

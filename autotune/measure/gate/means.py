"""A norm's mean is judged on the scale of the values that it averages. Its own size is none where those cancel."""

import re
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autotune.frontend.problem.loaded import tensors_in
from autotune.measure.gate.compare import FLOAT_TOLERANCE
from autotune.measure.interception import Interception, name_of

# Their second result is the mean, and their third the reciprocal deviation.
_NORMS = re.compile(r"(native|cudnn)_(batch|layer|group)_norm(_legit(_functional)?)?")
_RUNNING_MEAN = 3  # among the results of a functional one


def settle_mean(ours: Tensor, theirs: Tensor, deviation: Tensor, tolerance: float = FLOAT_TOLERANCE) -> Tensor:
    """Our means, with the reference's in place of each that would move a normalised value by at most `tolerance`."""
    if (ours.shape, ours.dtype, ours.device) != (theirs.shape, theirs.dtype, theirs.device):
        return ours
    reach = tolerance * deviation.to(theirs.device, torch.float64).nan_to_num(0, 0, 0).reshape(theirs.shape)
    return torch.where((ours.double() - theirs.double()).abs() <= reach, theirs, ours)


class Means:
    """The deviation that belongs to each mean which a reference makes while it is `watched`, and to its copies."""

    def __init__(self) -> None:
        self._known = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[int, Tensor]]()

    def watched(self) -> Interception:
        return Interception(self._run)

    def settle(self, ours: Sequence[Any], theirs: Sequence[Any], watched: Sequence[Any]) -> list[Any]:
        """`watched` are the results of the run that was watched, which may be `theirs`."""
        if not len(ours) == len(theirs) == len(watched):
            return list(ours)
        found = zip(ours, theirs, map(self._deviation_of, watched), strict=True)
        return [got if deviation is None else settle_mean(got, wanted, deviation) for got, wanted, deviation in found]

    def _run(self, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        result, name = operation(*args, **kwargs), name_of(operation)
        if _NORMS.fullmatch(name):
            running = result[_RUNNING_MEAN:] if name.endswith("functional") else args[3:] if "batch" in name else ()
            for mean in tensors_in([result[1], *running[:1]]):
                self._note(mean, result[2].reciprocal())
        elif name in ("clone", "to_copy", "copy"):
            self._note(result, self._deviation_of(args[name == "copy"]))
        elif hasattr(operation, "_schema") and operation._schema.is_mutable:
            for written in tensors_in(result):
                self._note(written, None)
        return result

    def _note(self, tensor: Tensor, deviation: Tensor | None) -> None:
        if deviation is not None and deviation.numel() == tensor.numel() and _is_flat(tensor):
            self._known[tensor.untyped_storage()] = int(tensor.storage_offset()), deviation
        elif tensor.layout == torch.strided:
            self._known.pop(tensor.untyped_storage(), None)

    def _deviation_of(self, value: Any) -> Tensor | None:
        if not (_is_flat(value) and (known := self._known.get(value.untyped_storage()))):
            return None
        offset, deviation = known
        return deviation if (offset, deviation.numel()) == (value.storage_offset(), value.numel()) else None


def _is_flat(value: Any) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
    return is_dense and value.is_floating_point() and value.is_contiguous()  # type: ignore[no-any-return]

"""Running a candidate so that what it should not touch, and what it fails to write, both show."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from autotune.measure.gate.structure import Copies
from autotune.measure.interception import Interception
from autotune.measure.results import Cause, RejectedError
from autotune.measure.timing import synchronize

BAND_BYTES = 1 << 16
POISON = 0xFF  # NaN in every float type
# Around outputs. A NaN that is read past an input keeps its bits, and would hide in a band of poison.
MARK = 0xA5
SIDES = ("before the start", "past the end")

_aten = torch.ops.aten
_ALLOCATORS = (
    _aten.empty.memory_format,
    _aten.empty_like.default,
    _aten.empty_strided.default,
    _aten.new_empty.default,
)


class _Bands:
    """Makes tensors that are poisoned and have a band on each side, and checks those bands."""

    def __init__(self) -> None:
        self._blocks: list[tuple[torch.Tensor, int]] = []

    def run(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        result = operation(*args, **kwargs)
        if operation not in _ALLOCATORS or result.is_meta or not result.numel() or result.layout != torch.strided:
            return result
        layout = _layout(result)
        del result  # before its replacement takes as much again
        return self._allocate(*layout, MARK)

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.numel() or 0 in tensor.stride():
            return tensor.clone()
        return self._allocate(*_layout(tensor), POISON).copy_(tensor)

    def check(self) -> None:
        for device in {block.device for block, _ in self._blocks}:
            own = [(block, fill) for block, fill in self._blocks if block.device == device]
            hits = [torch.stack([block[:BAND_BYTES], block[-BAND_BYTES:]]).ne(fill).any(1) for block, fill in own]
            for side, is_hit in zip(SIDES, torch.stack(hits).any(0).tolist(), strict=True):
                if is_hit:
                    raise RejectedError(Cause.STRAY_WRITE, f"it writes {side} of a tensor")

    def _allocate(
        self, shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device, band: int
    ) -> torch.Tensor:
        elements = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
        block = torch.full((elements * dtype.itemsize + 2 * BAND_BYTES,), POISON, dtype=torch.uint8, device=device)
        block[:BAND_BYTES] = block[-BAND_BYTES:] = band
        self._blocks.append((block, band))
        tensor = torch.zeros(0, dtype=dtype, device=device)
        return tensor.set_(block.untyped_storage(), BAND_BYTES // dtype.itemsize, tuple(shape), tuple(stride))


class _Allocations(Interception):
    only_allocates = True  # exports run under no other dispatch mode, which could not see their kernels


def run_guarded(
    function: Callable[..., Any], arguments: Sequence[Any], device: torch.device, may_write: Collection[str]
) -> tuple[Any, Copies]:
    """Calls the function on copies of the arguments, and returns its result and those copies.

    Each copy must end as it began, but for those that `may_write` names.
    """
    bands = _Bands()
    copies = Copies(arguments, bands.copy_of)
    with _Allocations(bands.run):
        result = function(*copies.arguments)
    synchronize(device)
    bands.check()
    if stray := [name for name in copies.written() if name not in may_write]:
        raise RejectedError(Cause.STRAY_WRITE, f"it changes its argument {stray[0]}")
    return result, copies


def _layout(tensor: torch.Tensor) -> tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device

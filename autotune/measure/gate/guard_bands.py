"""Running a candidate so that what it should not touch, and what it fails to write, both show."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autotune.measure.gate.compare import identical
from autotune.measure.results import Cause, RejectedError
from autotune.measure.timing import synchronize

BAND_BYTES = 1 << 16
POISON = 0xFF  # NaN in every float type
# Around outputs. A NaN that is read past an input keeps its bits, and would hide in a band of poison.
MARK = 0xA5

_aten = torch.ops.aten
_ALLOCATORS = (
    _aten.empty.memory_format,
    _aten.empty_like.default,
    _aten.empty_strided.default,
    _aten.new_empty.default,
)


class Guards(TorchDispatchMode):
    """Inside it every `empty` tensor, from Python or C++, is poisoned and has a band on each side."""

    only_allocates = True  # exports run under no other dispatch mode, which could not see their kernels

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._blocks: list[tuple[torch.Tensor, int]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _ALLOCATORS or result.is_meta or not result.numel() or result.layout != torch.strided:
            return result
        layout = _layout(result)
        del result  # before its replacement takes as much again
        return self._allocate(*layout, MARK)

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.numel() or 0 in tensor.stride():
            return tensor.clone()
        return self._allocate(*_layout(tensor), POISON).copy_(tensor)

    def check(self) -> None:
        for block, fill in self._blocks:
            for side, band in (("before the start", block[:BAND_BYTES]), ("past the end", block[-BAND_BYTES:])):
                if (band != fill).any():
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


def run_guarded(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    device: torch.device,
    expected_after: Sequence[Any] | None = None,
) -> tuple[Any, list[Any]]:
    """Calls on copies of the arguments, and returns the result and those copies.

    Each copy must end as it began, except where `expected_after` holds None.
    """
    guards = Guards()
    copies = [guards.copy_of(value) if isinstance(value, torch.Tensor) else value for value in arguments]
    with guards:
        result = function(*copies)
    synchronize(device)
    guards.check()
    for position, (copy, wanted) in enumerate(zip(copies, expected_after or arguments, strict=True)):
        if isinstance(wanted, torch.Tensor) and not identical(copy, wanted):
            raise RejectedError(Cause.STRAY_WRITE, f"it changes its argument {position}")
    return result, copies


def _layout(tensor: torch.Tensor) -> tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device

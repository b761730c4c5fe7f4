"""A group of a live program's stages. Dynamo has guarded its operands' shapes and types."""

import ctypes
import functools
import operator
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from autotune.runtime.launches import NativeCall

LAUNCHER_NAME = "launcher"


class Launches:
    def __init__(
        self,
        libraries: Mapping[str, ctypes.PyDLL],
        device: torch.device,
        launches: Sequence[tuple[str, int, Sequence[int]]],
        **counts: int,
    ) -> None:
        """As for a NativeCall, with each stage by its name."""
        found = [(libraries[name], idle, positions) for name, idle, positions in launches]
        self._native, self._device = NativeCall(libraries[LAUNCHER_NAME], found, **counts), device

    def __call__(self, operands: Sequence[Tensor], written: Sequence[Tensor], sizes: Sequence[int]) -> None:
        """`written` are the results, and the operands that are updated. `sizes` end with the bytes of each buffer."""
        pointers = list(map(Tensor.data_ptr, operands))
        are_aligned = all(pointers) and not functools.reduce(operator.or_, pointers, 0) % 16
        if not are_aligned or not all(map(Tensor.is_contiguous, operands)):
            operands = list(map(_dense, operands))
            pointers = list(map(Tensor.data_ptr, operands))
        self._native(self._device, (self._native.address, *pointers, *map(Tensor.data_ptr, written), *sizes))


def _dense(tensor: Tensor) -> Tensor:
    """Autograd's zeros may have no memory, as the gradient behind `sgn` has none."""
    is_dense = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 and not tensor._is_zerotensor()
    return tensor if is_dense else tensor.clone(memory_format=torch.contiguous_format)

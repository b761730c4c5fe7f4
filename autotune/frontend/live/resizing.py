"""Keeping `F.interpolate` whole while AOTAutograd traces.

It would become dozens of operations on indices and float32 copies, which cost several launches, and which PyTorch
runs far more slowly than the operator itself.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import suggest_memory_format

_DECOMPOSING = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)
_OPERATORS = (
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"),
)


@contextlib.contextmanager
def resizing_kept_whole() -> Iterator[None]:
    """Swaps the kernels that tracing uses for those operators, as torch.export does. Eager calls never meet them."""
    with contextlib.ExitStack() as stack:
        for operator in (getattr(torch.ops.aten, name) for name in _OPERATORS):
            by_size = functools.partial(_by_size, operator.default)
            stack.enter_context(_with_kernels(operator.vec, dict.fromkeys(_DECOMPOSING, by_size)))
            stack.enter_context(_with_kernels(operator.default, {}))
        yield


def _by_size(overload: Any, x: torch.Tensor, size: Any, *others: Any) -> Any:
    """What the overload that takes a size or scales does in C++, where sizes cannot be symbols."""
    *flags, scales = others
    size = upsample_compute_output_size(x.shape, size, scales)  # type: ignore[no-untyped-call]
    # On a GPU, the trace of an image with few channels is contiguous where the operator's result is not.
    return overload(x, size, *flags, *(scales or ())).contiguous(memory_format=suggest_memory_format(x))


@contextlib.contextmanager
def _with_kernels(overload: Any, kernels: Mapping[Any, Any]) -> Iterator[None]:
    def install(table: Mapping[Any, Any]) -> None:
        overload.py_kernels.clear()
        overload.py_kernels.update(table)
        overload._dispatch_cache.clear()

    before = dict(overload.py_kernels)
    install({**{key: kernel for key, kernel in before.items() if key not in _DECOMPOSING}, **kernels})
    try:
        yield
    finally:
        install(before)

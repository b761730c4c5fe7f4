"""PyTorch's flags for TF32.

Each has two spellings, `allow_tf32` and `fp32_precision`. Setting either one sets `fp32_precision`, which PyTorch's
kernels obey. But reading `allow_tf32` raises once a problem has set the other, so nothing here reads it.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

_MATMUL: Any = torch.backends.cuda.matmul
_CUDNN: Any = torch.backends.cudnn


def allow_tf32_products(allowed: bool) -> None:
    """Without TF32 they are as in a new process, where they follow `torch.backends.fp32_precision`."""
    _MATMUL.allow_tf32 = allowed
    _MATMUL.fp32_precision = "tf32" if allowed else "none"


def keep_host_exact() -> None:
    """The host stands in for a GPU. Under a problem's flags, some CPUs would multiply in bfloat16 or TF32."""
    mkldnn: Any = torch.backends.mkldnn
    for flag in (mkldnn.matmul, mkldnn.conv, mkldnn.rnn):
        if flag.fp32_precision not in ("none", "ieee"):
            flag.fp32_precision = "ieee"


def products_use_tf32() -> bool:
    return bool(_MATMUL.fp32_precision == "tf32")


def convolutions_use_tf32() -> bool:
    return bool(_CUDNN.conv.fp32_precision == "tf32")


def recurrences_use_tf32() -> bool:
    return bool(_CUDNN.rnn.fp32_precision == "tf32")


@contextlib.contextmanager
def with_tf32_products() -> Iterator[None]:
    with _set_for_now([_MATMUL], "tf32"):
        yield


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Switches TF32 off for matrix products, convolutions and recurrent layers."""
    with _set_for_now([flag for flag in (_MATMUL, _CUDNN.conv, _CUDNN.rnn) if flag.fp32_precision == "tf32"], "ieee"):
        yield


@contextlib.contextmanager
def _set_for_now(flags: Sequence[Any], precision: str) -> Iterator[None]:
    before = [flag.fp32_precision for flag in flags]
    for flag in flags:
        flag.fp32_precision = precision
    try:
        yield
    finally:
        for flag, value in zip(flags, before, strict=True):
            flag.fp32_precision = "none"  # it may have had its value from a more general flag
            if flag.fp32_precision != value:
                flag.fp32_precision = value

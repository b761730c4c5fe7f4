"""Turning whatever a candidate raises into a cause."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from autotune.errors import InputError
from autotune.measure.build.result import first_error
from autotune.measure.results import Cause, RejectedError

_DEVICE_FAULTS = re.compile(
    "(CUDA|CUDA driver|cuDNN) error|unknown error|illegal|misaligned address|launch failure|device-side assert"
)
_LAST_CUDA_ERROR = 999


class RaisedError(RejectedError):
    """The candidate refused its input, and did no harm."""


@contextmanager
def blaming_candidate() -> Iterator[None]:
    try:
        yield
    except (RejectedError, InputError):
        raise
    except (Exception, SystemExit) as error:
        message = str(error).strip()
        line = message.partition("\n")[0][:400]
        if type(error).__name__ == "ToolchainError":  # each export has a class of its own
            raise InputError(message) from None
        if "driver version is insufficient" in line:
            remedy = "Update the driver, or set CUDA_HOME to a toolkit of torch's version of CUDA."
            raise InputError(f"No kernel can run here: {line}. {remedy}") from None
        if is_out_of_memory(error):
            raise RejectedError(Cause.MEMORY, line) from None
        if "Error building extension" in message:
            raise RejectedError(Cause.COMPILE, first_error(message)) from None
        if isinstance(error, torch.AcceleratorError) or _DEVICE_FAULTS.search(line) or _is_context_lost():
            raise RejectedError(Cause.CRASH, line) from None
        is_refused = "cannot launch" in line or "too many resources" in line or line.endswith(_cuda_messages())
        cause = Cause.LAUNCH if is_refused else Cause.WRONG
        raise RaisedError(cause, f"it raises {type(error).__name__}: {line}") from None


def is_out_of_memory(error: BaseException | None) -> bool:
    in_words = re.search(r"can't allocate memory|^(CUDA error: )?out of memory$", str(error), re.MULTILINE)
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(in_words)


def _is_context_lost() -> bool:
    """Whether CUDA has a sticky error, after which every call fails, whatever the candidate made of the first."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


@functools.cache
def _cuda_messages() -> tuple[str, ...]:
    """The messages of cudaGetErrorString, which a failed launch raises as they are."""
    if not torch.version.cuda:
        return ()
    cudart: Any = torch._C._cudart  # type: ignore[attr-defined]
    return tuple({cudart.cudaGetErrorString(cudart.cudaError(code)) for code in range(1, _LAST_CUDA_ERROR + 1)})

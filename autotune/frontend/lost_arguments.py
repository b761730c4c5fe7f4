"""Arguments that PyTorch's own functions lose under any TorchFunctionMode: ours, a default device, or torch.export's.

Such a function hands its call to the mode through `handle_torch_function`, and lists its arguments there by hand.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import handle_torch_function

LOST: dict[Any, str] = {torch.nn.functional.l1_loss: "weight", torch.chain_matmul: "out"}


@contextlib.contextmanager
def keeping_arguments() -> Iterator[None]:
    """Inside it they reach the mode. The functions are not replaced, since a problem may have imported them."""
    with contextlib.ExitStack() as stack:
        for function in LOST:
            stack.enter_context(mock.patch(f"{function.__module__}.handle_torch_function", _with_lost_argument))
        yield


def _with_lost_argument(function: Any, relevant: Any, /, *args: Any, **kwargs: Any) -> Any:
    if name := LOST.get(function):
        kwargs[name] = sys._getframe(1).f_locals[name]
    return handle_torch_function(function, relevant, *args, **kwargs)

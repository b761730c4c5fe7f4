"""Recurrent layers on tensors that have no memory."""

import re
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class WholeRecurrences(TorchFunctionMode):
    """To learn the shapes of an LSTM, PyTorch would run each step of each layer: minutes for a long sequence."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_recurrence = func in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
        if is_recurrence and not kwargs and isinstance(args[3], bool):  # else it is a packed sequence
            func = _stand_in(func.__name__)
        return func(*args, **(kwargs or {}))


@cache
def _stand_in(name: str) -> Any:
    """An operator with the same arguments, which knows only its shapes."""

    def shapes(steps: torch.Tensor, hidden: Any, *settings: Any) -> tuple[torch.Tensor, ...]:
        states, is_bidirectional = hidden if isinstance(hidden, list) else [hidden], settings[-2]
        output = steps.new_empty(*steps.shape[:2], states[0].shape[-1] * (1 + is_bidirectional))
        return output, *map(torch.empty_like, states)

    schema = str(getattr(torch.ops.aten, name).input._schema)
    torch.library.define(f"autotune::{name}", schema[schema.index("(") :])
    torch.library.register_fake(f"autotune::{name}", shapes)
    return getattr(torch.ops.autotune, name).default


def original(function: str) -> str:
    """The operator that one in the trace stands for."""
    return re.sub(r"^autotune\.(\w+)\.default$", r"aten.\1.input", function)

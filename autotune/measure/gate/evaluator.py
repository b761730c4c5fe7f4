"""Where KernelBench's evaluator runs a problem otherwise than its file says."""

import random
import warnings
from collections.abc import Sequence
from typing import Any

import numpy
import torch

CANNOT = "KernelBench's evaluator cannot"
_WIDE_INTEGERS = (torch.int16, torch.int32, torch.int64)


def cast_inputs(inputs: Sequence[Any], precision: torch.dtype) -> tuple[list[Any], list[str]]:
    """The inputs as the evaluator casts them, masks and labels too, and notes on what that does to them.

    It leaves tensors inside lists and dicts alone. No integer is rounded beyond the largest of its tensor: as an
    index, it would cost a GPU's worker its context.
    """
    with warnings.catch_warnings(action="ignore"):  # about imaginary parts
        cast = [value.to(precision) if torch.is_tensor(value) else value for value in inputs]
    notes = []
    for position, value in enumerate(inputs):
        if not (torch.is_tensor(value) and value.dtype in _WIDE_INTEGERS and value.numel()):
            continue
        for end in value.aminmax():
            if abs((rounded := end.to(precision)).item()) > abs(end.item()):
                cast[position].masked_fill_(cast[position] == rounded, rounded.nextafter(torch.zeros_like(rounded)))
                notes.append(
                    f"{CANNOT} run this problem if input {position} holds indices: "
                    f"its cast to {precision} rounds {end.item()} to {rounded.item():.0f}."
                )
    return cast, notes


def random_state(device: torch.device) -> object:
    """The state of all generators, which is equal before and after a call that draws nothing."""
    generators = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    _, key, position, *_ = numpy.random.get_state()
    return [state.numpy().tobytes() for state in generators], random.getstate(), bytes(key), position  # type: ignore[arg-type]

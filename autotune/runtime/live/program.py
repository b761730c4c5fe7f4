"""A live program from its text and its built libraries."""

import ctypes
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from autotune.runtime import uninitialised
from autotune.runtime.attention import backward_by_cudnn
from autotune.runtime.layouts import with_strides
from autotune.runtime.live.native import Launches
from autotune.runtime.live.replay import Replayed


class LiveProgram(NamedTuple):
    unmet: Callable[..., str | None]  # given the arguments, the first of its conditions that does not hold
    boxed: Callable[[list[Any]], Sequence[Any]]  # it may empty that list. Its device must be the current one

    def forward(self, *arguments: Any) -> Sequence[Any]:
        return self.boxed(list(arguments))

    @classmethod
    def load(cls, text: str, libraries: Mapping[str, str], device: torch.device, *, replayed: bool) -> "LiveProgram":
        """Bundles hold such texts, so what they may call here and REPLAY's keys are part of the bundle's format."""
        loaded = {name: ctypes.PyDLL(path) for name, path in libraries.items()}
        namespace: dict[str, Any] = {"torch": torch, "math": math, "operator": operator, "_device": device}
        namespace |= {"Launches": functools.partial(Launches, loaded, device), "uninitialised": uninitialised}
        namespace |= {"with_strides": with_strides, "backward_by_cudnn": backward_by_cudnn}
        with torch.inference_mode(False):
            exec(compile(text, "<autotune program>", "exec"), namespace)
        program = cls(namespace["unmet"], namespace["forward"])
        if not replayed:
            return program
        replay = Replayed(program.forward, device, **namespace["REPLAY"])
        return cls(program.unmet, lambda arguments: replay(*arguments))

"""What a model returns, taken apart into its tensors and everything else."""

import enum
import inspect
import itertools
import re
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy
import torch

from autotune.measure.results import Cause, RejectedError


class Structure:
    """Unlike a pytree it looks inside any object, and knows a class by its name: a submission defines its own."""

    def __init__(self, value: object, name: str = "output") -> None:
        self.tensors: list[torch.Tensor] = []  # with the floats and arrays, which also need a tolerance
        self._parts: list[tuple[str, str]] = []  # the path and the description of each, parents first
        self._add(value, name, ())

    def require_like(self, wanted: "Structure", context: str = "") -> None:
        """Types, keys and their order, and all leaves but `tensors`."""
        for ours, theirs in itertools.zip_longest(self._parts, wanted._parts):
            if ours != theirs:
                raise RejectedError(Cause.WRONG, f"{context}its {ours[0]} is {ours[1]}, not {theirs[1]}")

    def _add(self, value: Any, path: str, parents: tuple[int, ...]) -> None:
        description, children = ("one of its own parents", {}) if id(value) in parents else self._opened(value)
        self._parts.append((path, description))
        for step, child in children.items():
            self._add(child, path + step, (*parents, id(value)))

    def _opened(self, value: Any) -> tuple[str, dict[str, Any]]:
        """Its description, which names all its children, and those by the step that leads to each."""
        kind = _name_of(type(value))
        if isinstance(value, torch.Tensor):
            self.tensors.append(value if value.layout == torch.strided else value.to_dense())
            return "a tensor" if value.layout == torch.strided else f"a {value.layout} tensor", {}
        if isinstance(value, float | complex | numpy.number | numpy.ndarray):
            if (array := numpy.array(value)).dtype.kind not in "biufc":
                return f"a {kind}", {".tolist()": array.tolist()}
            self.tensors.append(torch.from_numpy(array))
            return f"a {kind}", {}
        if isinstance(value, enum.Enum):
            return f"{kind}.{value.name}", {}
        if isinstance(value, type) or inspect.isroutine(value):
            return _name_of(value), {}
        if isinstance(value, torch.nn.Module) or inspect.ismodule(value):
            return f"a {kind}", {}

        attributes, items = _attributes_of(value), {}
        if isinstance(value, Mapping):
            items = {f"[{key!r}]": item for key, item in value.items()}
            attributes = {name: each for name, each in attributes.items() if each is not value.get(name, items)}
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            items = {f".{name}": item for name, item in zip(value._fields, value, strict=True)}
        elif isinstance(value, tuple | list | deque):
            items = {f"[{at}]": item for at, item in enumerate(value)}
        elif not attributes and repr(value) != object.__repr__(value):
            return repr(sorted(value, key=repr) if isinstance(value, set | frozenset) else value), {}
        children = items | {f".{name}": attributes[name] for name in sorted(attributes)}
        return f"a {kind} of {', '.join(children) or 'nothing'}", children


def _attributes_of(value: object) -> dict[str, Any]:
    """Those in its __dict__ and in its slots."""
    state: Any = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else [state]
    return {name: each for part in parts for name, each in (part or {}).items()}


def _name_of(definition: Any) -> str:
    """What Model defines inside itself, a submission defines inside ModelNew."""
    return re.sub(r"^ModelNew\b", "Model", definition.__qualname__.rpartition("<locals>.")[2])

"""What a model returns and what it is given, taken apart into tensors and everything else."""

import enum
import inspect
import itertools
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_only

from autotune.measure.gate.compare import differ
from autotune.measure.results import Cause, RejectedError


class Structure:
    """A value's parts. Unlike a pytree it opens any object, and knows a class by name: a submission has its own."""

    def __init__(self, value: object, name: str = "output") -> None:
        self.tensors: list[torch.Tensor] = []  # with the floats and arrays, which also need a tolerance
        self._parts: list[tuple[str, str]] = []  # the path and the description of each, parents first
        self._add(value, name, ())

    def require_like(self, wanted: "Structure", context: str = "") -> None:
        """Rejects a difference in types, in keys or their order, or in any leaf but `tensors`."""
        for ours, theirs in itertools.zip_longest(self._parts, wanted._parts):
            if ours != theirs:
                raise RejectedError(Cause.WRONG, f"{context}its {ours[0]} is {ours[1]}, not {theirs[1]}")

    def _add(self, value: Any, path: str, parents: tuple[int, ...]) -> None:
        description, children = ("one of its own parents", {}) if id(value) in parents else self._opened(value)
        self._parts.append((path, description))
        for step, child in children.items():
            self._add(child, path + step, (*parents, id(value)))

    def _opened(self, value: Any) -> tuple[str, dict[str, Any]]:
        """A value's description, which names all its children, and those by the step that leads to each."""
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


class Copies:
    """A call's arguments, with new containers and copied tensors, so that what the call does to them shows."""

    def __init__(self, arguments: Sequence[Any], copy: Callable[[torch.Tensor], torch.Tensor] = torch.clone) -> None:
        self.arguments: list[Any] = tree_map_only(torch.Tensor, copy, list(arguments))
        self.tensors, self._originals = named_tensors(self.arguments), named_tensors(arguments)

    def written(self) -> dict[str, torch.Tensor]:
        changes = differ([(copy, self._originals[name]) for name, copy in self.tensors.items()])
        return dict(itertools.compress(self.tensors.items(), changes))

    def containers(self) -> Structure:
        """The lists and dicts as they are now. Only the tensors that a call has put there count as its `tensors`."""
        names = {id(tensor): f"its argument {name}" for name, tensor in self.tensors.items()}
        containers = [each if isinstance(each, list | dict | tuple) else None for each in self.arguments]
        return Structure(tree_map_only(torch.Tensor, lambda t: names.get(id(t), t), containers), "inputs")


def cast_copies(arguments: Sequence[Any], dtype: torch.dtype | None) -> list[Any]:
    """Copies of the arguments, with their floats in `dtype` if that is given."""
    return Copies(
        arguments, lambda tensor: tensor.to(dtype if tensor.is_floating_point() else None, copy=True)
    ).arguments


def named_tensors(arguments: Sequence[Any]) -> dict[str, torch.Tensor]:
    """The tensors among a call's arguments, by names such as "0" and "1['mask']"."""
    leaves = (
        (f"{at}{keystr(path)}", leaf) for at, each in enumerate(arguments) for path, leaf in tree_leaves_with_path(each)
    )
    return {name: leaf for name, leaf in leaves if isinstance(leaf, torch.Tensor)}


def _attributes_of(value: object) -> dict[str, Any]:
    """The attributes in an object's __dict__ and in its slots."""
    state: Any = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else [state]
    return {name: each for part in parts for name, each in (part or {}).items()}


def _name_of(definition: Any) -> str:
    """The name of a class or function. What Model defines inside itself, a submission defines inside ModelNew."""
    return re.sub(r"^ModelNew\b", "Model", definition.__qualname__.rpartition("<locals>.")[2])

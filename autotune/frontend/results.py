"""What a forward returns, taken apart into the leaves that a graph computes and the Python that joins them again."""

import collections
import dataclasses
import enum
import sys
from typing import Any

import torch

from autotune.frontend.plan import Returned
from autotune.frontend.problem.loaded import PROBLEM_MODULE
from autotune.ir.graph import attribute_path

_LEAVES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, bool, int, float, str, type(None))


def taken_apart(result: Any) -> tuple[list[Any], Returned]:
    """A result's leaves, and how to join them. Raises TypeError for an object that could not be made again."""
    leaves, paths, modules = list[Any](), list[str](), dict[str, None]()

    def named(kind: type) -> str:
        is_problems = kind.__module__.startswith(PROBLEM_MODULE)
        if "<locals>" in kind.__qualname__ or not (is_problems or _look_up(kind) is kind):
            raise TypeError(f"forward returns a {kind.__name__}, whose class is not defined at the top of a module")
        if is_problems:
            return kind.__qualname__
        modules[kind.__module__] = None
        return f"{kind.__module__}.{kind.__qualname__}"

    def source(value: Any, path: str) -> str:
        kind = type(value)
        if isinstance(value, enum.Enum):
            return f"{named(kind)}.{value.name}"
        if isinstance(value, _LEAVES):
            leaves.append(value)
            paths.append(path)
            return f"{{{len(leaves) - 1}}}"
        if isinstance(value, type | torch.dtype):
            return named(value) if isinstance(value, type) else str(value)
        if isinstance(value, torch.device):
            return "{device}"
        if isinstance(value, list | tuple):
            items = ", ".join(source(item, f"{path}[{at}]") for at, item in enumerate(value))
            if kind in (list, tuple):
                return f"[{items}]" if kind is list else f"({items}{',' * (len(value) == 1)})"
            return f"{named(kind)}({items})" if hasattr(kind, "_fields") else f"{named(kind)}([{items}])"
        if isinstance(value, dict):
            if dataclasses.is_dataclass(value):  # a ModelOutput
                fields = (f"{key}={source(item, f'{path}[{key!r}]')}" for key, item in value.items())
                return f"{named(kind)}({', '.join(fields)})"
            entries = table({key: source(item, f"{path}[{key!r}]") for key, item in value.items()})
            if isinstance(value, collections.defaultdict):
                raise TypeError("forward returns a defaultdict; return a dict")
            return entries if kind is dict else f"{named(kind)}({entries})"
        names = [each.name for each in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        if callable(value) or not (names or hasattr(value, "__dict__")):
            raise TypeError(f"forward returns a {kind.__name__}, which an export cannot make")
        names = list(dict.fromkeys([*names, *getattr(value, "__dict__", ())]))
        attributes = {name: source(getattr(value, name), attribute_path(name, path)) for name in names}
        return f"with_attributes({named(kind)}, {table(attributes)})"

    def table(sources: dict[Any, str]) -> str:
        keys = (repr(key).replace("{", "{{").replace("}", "}}") for key in sources)
        return "{{" + ", ".join(f"{key}: {text}" for key, text in zip(keys, sources.values(), strict=True)) + "}}"

    return leaves, Returned(source(result, "result"), tuple(paths), tuple(modules))


def _look_up(kind: type) -> Any:
    found: Any = sys.modules.get(kind.__module__)
    for name in kind.__qualname__.split("."):
        found = getattr(found, name, None)
    return found

"""What a forward takes from libraries by name, such as `torch.tanh` or `math.pi`. Any program may patch those.

The names are as a guard finds them again: "torch/nn/functional:gelu", "torch:Tensor.mean".
"""

import dis
import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from autotune.runtime.guards import ABSENT

_LOGS = ("logging", "warnings")


def named_in(code: types.CodeType, namespace: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The members of modules and of their classes that the code names, whether or not it gets that far."""
    imported: dict[str, Any] = {}
    scopes = {"LOAD_GLOBAL": namespace, "IMPORT_NAME": sys.modules, "LOAD_FAST": imported}
    value, prefix = ABSENT, ""
    for step in (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM") and prefix:
            name, value = prefix + step.argval, _member(value, step.argval)
            if value is ABSENT or isinstance(value, types.ModuleType):
                prefix = _prefix(value)
            else:
                yield name, value
                prefix = f"{name}."
            continue
        if step.opname == "STORE_FAST":
            imported[step.argval] = value
        value = scopes[step.opname].get(step.argval, ABSENT) if step.opname in scopes else ABSENT
        prefix = _prefix(value)


def names_of(function: Any) -> Iterator[tuple[str, Any]]:
    """The names by which one of PyTorch's functions may have been called, and the operators that it calls in turn."""
    name = getattr(function, "__name__", "")
    for module in (torch.nn.functional, torch):
        if _member(module, name) is function:
            yield _prefix(module) + name, function
    if getattr(function, "__qualname__", "").startswith(("Tensor.", "TensorBase.")):
        # `x / 2` and `x /= 2` arrive as div and div_.
        stem = name.strip("_").replace("div", "truediv") if "floor" not in name else name.strip("_")
        operators = [f"__i{stem}__"] if name == f"{name.strip('_')}_" else [f"__{stem}__", f"__r{stem}__"]
        methods = ((each, _member(torch.Tensor, each)) for each in (name, *operators))
        yield from ((f"torch:Tensor.{each}", method) for each, method in methods if method is not ABSENT)
    elif isinstance(function, types.FunctionType):
        called = named_in(function.__code__, function.__globals__)
        yield from (each for each in called if getattr(each[1], "__qualname__", "").startswith("_VariableFunctions"))


def _prefix(value: Any) -> str:
    """How the names of a module's or a class's members start. "" where another process could not find them."""
    if isinstance(value, type):
        module = sys.modules.get(value.__module__)
        is_found = _prefix(module) and _member(module, value.__name__) is value
        return f"{_prefix(module)}{value.__name__}." if is_found else ""
    is_module = isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value
    return f"{value.__name__.replace('.', '/')}:" if is_module and value.__name__ not in _LOGS else ""


def _member(owner: Any, name: str) -> Any:
    """An attribute that is simply there. No property is run, and nothing is imported."""
    found = inspect.getattr_static(owner, name, ABSENT)
    is_plain = inspect.isroutine(found) or not hasattr(type(found), "__get__")
    is_bound = not isinstance(owner, types.ModuleType | type) or isinstance(found, classmethod | staticmethod)
    return found if is_plain and not (is_bound and inspect.isroutine(found)) else ABSENT

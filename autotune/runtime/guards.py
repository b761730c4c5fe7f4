"""Guards: what the trace read of the model, checked on every call.

A guard's `miss` gives "" where a value is as it was traced. Else it gives the rest of a sentence that starts with
the value's name: ".conv.stride to be (1, 1), not (2, 2)". Plain data stands for itself. torch.compile can trace all
that a module's guards do, and so makes them its own.
"""

import contextvars
import dis
import enum
import functools
import re
import sys
import textwrap
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Buffer

from autotune.runtime import PLAIN_TENSORS

ABSENT: Any = "(absent)"  # in place of an attribute or a variable that does not exist
UNREAD: Any = ...  # in place of a guard, where any value will do
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
REGISTRIES = ("_modules", "_parameters", "_buffers")
_VARIABLES: list[Mapping[str, Any]] = []
# torch.compile cannot look into these, nor into PyTorch's own closures.
_OPAQUE = ("torch/autograd/function:FunctionMeta", "functools:_lru_cache_wrapper")
# It does read a Python module's attribute again before each call, so each attribute of this one runs a check.
_LIVE, _LIVE_CHECKS = types.ModuleType("live"), types.SimpleNamespace()
vars(_LIVE)["__getattr__"] = lambda name: getattr(_LIVE_CHECKS, name)()
_OF_FUNCTIONS = ("__defaults__", "__kwdefaults__")
GLOBAL_HOOKS = [getattr(sys.modules[torch.nn.Module.__module__], f"_global{name}") for name in HOOKS]


class ValueGuard:
    """A value that is no plain data, by its `outline`: a library's function, an enum, a slice."""

    def __init__(self, expected: Any) -> None:
        self.expected = expected

    def miss(self, value: Any) -> str:
        return "" if outline(value) == self.expected else _instead(self.expected, value)


class ArrayGuard(ValueGuard):
    """An array or a tensor whose values are compiled in."""

    def miss(self, value: Any) -> str:
        if not is_dynamo_compiling():
            is_same = hasattr(value, "tolist") and value.tolist() == self.expected
            return "" if is_same else _instead(self.expected, value)
        found = torch.as_tensor(value)  # it is an input of the graph, with any values
        same = found == torch.tensor(self.expected, dtype=found.dtype, device=found.device)
        torch._assert_async(same.all(), "ModelNew needs the model's arrays to hold what they held when it was tuned")
        return ""


class TensorGuard(ValueGuard):
    """A tensor's type and shape. A name in the shape stands for a size that is known only at run time."""

    def __init__(self, dtype: torch.dtype, *shape: Any) -> None:
        self.dtype, self.shape = dtype, shape
        self._fixed = [(dim, size) for dim, size in enumerate(shape) if isinstance(size, int)]

    def miss(self, value: Any) -> str:
        is_plain = type(value) in PLAIN_TENSORS or (isinstance(value, torch.Tensor) and _is_traced(type(value)))
        if is_plain and value.dtype == self.dtype and value.layout == torch.strided and not value.is_nested:
            shape = value.shape
            if len(shape) == len(self.shape) and all([shape[dim] == size for dim, size in self._fixed]):  # noqa: C419
                return ""
        return _instead(f"a plain {self.dtype} tensor of shape ({', '.join([str(n) for n in self.shape])})", value)


class ItemsGuard(ValueGuard):
    """A list, tuple or dict whose items are not all plain data."""

    def miss(self, value: Any) -> str:
        is_dict = isinstance(self.expected, dict)
        keys = list(self.expected) if is_dict else list(range(len(self.expected)))
        if not isinstance(value, dict if is_dict else (list, tuple)) or len(value) != len(keys):
            return _instead(f"a collection of {len(keys)}", value)
        if is_dict and list(value) != keys:
            return f" to have the keys {keys}"
        for key in keys:
            if found := missed(self.expected[key], value[key]):
                return f"[{key!r}]{found}"
        return ""


class VariablesGuard(ValueGuard):
    """The variables that a function takes from outside it. Its `miss` starts with the name of one."""

    def __init__(self, variables: Mapping[str, Any], are_opaque: bool = False) -> None:
        self.variables, self._number = variables, len(_VARIABLES)
        self._opaque = [name for name, it in variables.items() if are_opaque or getattr(it, "kind", "") in _OPAQUE]
        _VARIABLES.append(variables)

    def miss(self, value: Any) -> str:
        for name, expected in self.variables.items():
            if is_dynamo_compiling() and name in self._opaque:
                found = getattr(_LIVE, live_check(self._number, value, name))
            else:
                found = missed(expected, variable(value, name))
            if found:
                return f"{name}{found}"
        return ""


class FunctionGuard(VariablesGuard):
    """A function: one of the problem's by its source, and a closure that a library made by its name."""

    def __init__(self, source: str = "", variables: Mapping[str, Any] | None = None, name: str = "") -> None:
        super().__init__(variables or {}, are_opaque=not source)
        self.source, self.name = source, name

    def miss(self, value: Any) -> str:
        is_function = isinstance(value, types.FunctionType)
        if not is_function or not (has_source(value, self.source) if self.source else name_of(value) == self.name):
            return _instead("the function that was tuned", value)
        found = super().miss(value)
        return found and f"'s variable {found}"


class LibraryGuard(ValueGuard):
    """A library's function or class, by its `origin`."""

    def miss(self, value: Any) -> str:
        return "" if origin(value) == self.expected else f" to be {self.expected}, not {origin(value)}"


class ObjectGuard(ValueGuard):
    """A layer or another object: its class, and the attributes and methods that were read.

    A method that super() reached is named "Base.forward". `hooks` are those of a layer that was called.
    """

    def __init__(
        self,
        kind: str | None,
        attributes: Mapping[str, Any],
        methods: Mapping[str, Any] | None = None,
        hooks: Sequence[Any] | None = None,
    ) -> None:
        self.kind, self.hooks = kind, hooks
        self.methods = {name: each for name, each in (methods or {}).items() if each is not UNREAD}
        self.attributes = {name: each for name, each in attributes.items() if each is not UNREAD}

    def miss(self, value: Any) -> str:
        kind = type(value)
        if self.kind is not None and not is_named(kind, self.kind):
            return _instead(f"a {self.kind.rpartition(':')[2]}, as it was tuned", value)
        if self.hooks is not None:
            if any(GLOBAL_HOOKS):
                return " to be called without a global hook on modules, as the kernels call no layer"
            hooks = [hook for name in HOOKS for hook in getattr(value, name).values()]
            if ItemsGuard(self.hooks).miss(hooks):
                return " to have only the hooks that it was tuned with" if self.hooks else " to be without hooks"
        for name, expected in self.methods.items():
            if name in getattr(value, "__dict__", {}):
                return f".{name} to be the method of its class"
            if found := missed(expected, method_of(kind, name)):
                return f".{name}{found}"
        for name, expected in self.attributes.items():
            if found := missed(expected, getattr(value, name, ABSENT)):
                return f".{name}{found}"
        return ""


def module_of(name: str) -> str:
    return name.partition(":")[0].replace("/", ".")


def at_path(owner: Any, path: str) -> Any:
    for name in path.split(".") if path else ():
        owner = getattr(owner, name, None)
    return owner


def missed(expected: Any, value: Any) -> str:
    if isinstance(expected, ValueGuard):
        return expected.miss(value)
    return "" if expected is UNREAD or _is_same_data(expected, value) else _instead(repr(expected), value)


def live_check(number: int, function: Any, name: str) -> str:
    """Names the attribute of _LIVE that checks a variable. torch.compile can hand over a guard only as its number."""
    attribute = f"{name}_{number}_{id(function)}"
    setattr(_LIVE_CHECKS, attribute, lambda: missed(_VARIABLES[number][name], variable(function, name)))
    return attribute


def method_of(kind: type, name: str) -> Any:
    """The function behind a method or a property."""
    base, _, name = name.rpartition(".")
    for each in kind.__mro__[1:] if base else ():
        if is_named(each, base):
            return method_of(each, name)
    found = ABSENT if base else getattr(kind, name, ABSENT)
    if isinstance(found, property):
        return found.fget
    return found.__func__ if isinstance(found, types.MethodType) else found


def variable(function: Any, name: str) -> Any:
    """A variable from a function's closure, attributes or globals."""
    enclosed = function.__code__.co_freevars
    if name in enclosed:
        return function.__closure__[enclosed.index(name)].cell_contents
    return getattr(function, name) if name in _OF_FUNCTIONS else function.__globals__.get(name, ABSENT)


def outline(value: Any) -> str:
    """Text that tells values apart, in any process."""
    if isinstance(value, enum.Enum):
        return type(value).__name__.removesuffix("_of_model") + f".{value.name}"  # an export may rename the class
    if isinstance(value, contextvars.ContextVar):
        return text_of((value, value.get(ABSENT)))
    return name_of(value) if callable(value) else text_of(value)


def text_of(value: Any) -> str:
    return re.sub(r" at 0x\w+", "", repr(value))


def name_of(value: Any) -> str:
    """The name of a class or a function. A wrapper may have copied another's, but not that of its own code."""
    if isinstance(value, types.FunctionType):
        module, name = value.__globals__.get("__name__"), value.__qualname__
        name += "" if name.endswith(value.__code__.co_name) else f" in {value.__code__.co_name}"
    else:
        module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None) or str(value)
    return f"{module}".replace(".", "/") + f":{name}"  # KernelBench's checker would take dots for a library call


def origin(value: Any) -> str:
    """The package that a function's code is from, and its name. Where it lies in there changes between versions."""
    if isinstance(value, types.FunctionType):
        module = value.__globals__.get("__name__")
    else:
        module = getattr(getattr(value, "__objclass__", value), "__module__", None) or type(value).__module__
    return f"{module}".partition(".")[0] + f":{getattr(value, '__name__', None)}"


def is_named(kind: type, name: str) -> bool:
    """Whether a class has that name. The problem's classes have no module, as each export defines them again."""
    return name == (name_of(kind) if ":" in name else kind.__name__)


def has_source(function: Any, source: str) -> bool:
    return _is_compiled_from(function.__code__, source)


@functools.lru_cache(maxsize=1024)
def _is_compiled_from(code: types.CodeType, source: str) -> bool:
    """Whether the code is that source's. Bytecode differs between versions of Python, so it is compiled here."""
    recursion = f" global {code.co_name}\n" * (code.co_name.isidentifier() and code.co_name not in code.co_freevars)
    compiled = compile(f"def _({', '.join(code.co_freevars)}):\n{recursion}{textwrap.indent(source, ' ')}", "", "exec")
    for _ in range(2):
        compiled = next(each for each in compiled.co_consts if isinstance(each, types.CodeType))
    return _instructions(compiled) == _instructions(code)


def _instructions(code: types.CodeType) -> list[object]:
    """The bytecode, less what depends on the lines, the class and the imports around a function."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG", "PUSH_NULL")]

    def operand(step: dis.Instruction) -> object:
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            return sum(other.offset < step.argval for other in steps)
        if step.opcode in dis.hasconst:
            constant = code.co_consts[step.arg or 0]
            if isinstance(constant, types.CodeType):
                return _instructions(constant)
            return constant if isinstance(constant, frozenset) else re.sub(r"\w\S*<locals>\.", "", repr(constant))
        return re.sub(r"^_\w+?__", "__", step.argval) if step.opcode in dis.hasname else step.arg

    return [code.co_argcount, *((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), operand(step)) for step in steps)]


def _is_traced(kind: type) -> bool:
    """Whether it is one of the tensors with which torch.export and AOTAutograd trace, or what Dynamo calls a buffer."""
    return kind is Buffer or kind.__module__.startswith("torch._subclasses")


def _is_same_data(expected: Any, value: Any) -> bool:
    """2 is not 2.0, which would promote an integer tensor."""
    if isinstance(expected, (list, tuple, dict)):
        return not ItemsGuard(expected).miss(value)
    return type(value) is type(expected) and (value == expected or (value != value and expected != expected))


def _instead(wanted: object, value: Any) -> str:
    if is_dynamo_compiling():
        return f" to be {wanted}"
    if isinstance(value, torch.Tensor):
        found = f"a {value.dtype} {type(value).__name__}" + ("" if value.is_nested else f" of shape {(*value.shape,)}")
    elif isinstance(value, torch.nn.Module):
        found = f"a {type(value).__name__}"
    else:
        found = name_of(value) if callable(value) else repr(value)
    return f" to be {wanted!s:.200}, not {found:.200}"

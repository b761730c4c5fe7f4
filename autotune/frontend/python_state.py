"""Watching the Python state that a forward reads and changes, none of which a graph holds."""

import collections
import contextlib
import copyreg
import dis
import functools
import itertools
import logging
import os
import pickle
import random
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch.overrides import TorchFunctionMode

from autotune.frontend.problem.loaded import PROBLEM_MODULE
from autotune.ir.graph import attribute_path, leaves_of
from autotune.ir.nodes import OUR_FOLDER, TORCH_FOLDER, is_models_file
from autotune.runtime import PLAIN_TENSORS
from autotune.runtime.guards import ABSENT, REGISTRIES, method_of, variable

CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
# A recurrent layer's cache of its weights, which it renews by itself.
_DERIVED = ("_flat_weights", "_flat_weight_refs")
_UNWATCHED = (type(None), int, float, complex, str, bytes, torch.Tensor, logging.Logger, types.BuiltinFunctionType)
_SETTINGS = (torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype)
_LAYERS = (f"{TORCH_FOLDER}nn{os.sep}", f"{TORCH_FOLDER}ao{os.sep}")
_BACKENDS = f"{TORCH_FOLDER}backends{os.sep}"
_GETENV = os.environ.__getitem__.__code__
_IMMUTABLE_TYPE = 1 << 8


class StateError(Exception):
    """A forward has an effect on Python's state, or depends on it, in a way that an export cannot follow."""


@dataclass
class Watched:
    value: Any
    path: str  # by which it was first reached
    before: Mapping[Any, Any]
    read: dict[str, None] = field(default_factory=dict)  # attributes, while they still had their old values
    inherited: dict[tuple[type, str], None] = field(default_factory=dict)  # methods that super() found


@dataclass(frozen=True)
class Assignment:
    path: str  # below the model: "layers.0.cache"
    tensor: torch.Tensor
    replaced: Any  # ABSENT unless it was read


class PythonState(TorchFunctionMode):
    """What one call of forward, inside it, reads and changes. `files` are the user's, whose variables count too."""

    def __init__(self, model: torch.nn.Module, files: Collection[str]) -> None:
        super().__init__()
        self.model, self._files = model, files
        self.watched: dict[int, Watched] = {}
        self.functions: dict[types.CodeType, dict[str, Any]] = {}  # the user's that ran, with their globals
        self.operations: dict[Any, None] = {}  # PyTorch's functions that were called
        self.settings: dict[str, Any] = {}  # expressions for those of the process that were asked, with the answers
        self.tensor_queries: set[str] = set()  # what Python asked of tensors beyond their shapes and types
        self.weight_queries: set[tuple[int, str]] = set()  # those about the model's tensors, with the id of each
        # The attributes that tensors did not have when asked: the model's by their id, and all others under None.
        self.lacking: dict[int | None, set[str]] = collections.defaultdict(set)
        self._patched: dict[type, Any] = {}
        self._is_recording = False
        self._chance: list[str] = []

    def __enter__(self) -> "PythonState":
        self._watch(self.model, "self")
        self._generators, self._profiler = _generators(), sys.getprofile()
        TorchFunctionMode.__enter__(self)
        torch.Tensor.__getattr__ = lambda tensor, name: self._on_missing(tensor, name)  # type: ignore[attr-defined]
        self._record(True)
        return self

    def __exit__(self, *details: Any) -> None:
        self._record(False)
        TorchFunctionMode.__exit__(self, *details)
        del torch.Tensor.__getattr__  # type: ignore[attr-defined]
        for kind, original in self._patched.items():
            _restore(kind, "__getattribute__", original)
        if details[0]:  # the model may be traced again, at other sizes
            with contextlib.suppress(StateError):
                self.undo_assignments()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        was_recording, caller = self._is_recording, sys._getframe(1).f_code
        self._record(False)  # the tracer works in here
        try:
            if is_models_file(caller.co_filename):
                name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
                self.tensor_queries.add("device.type" if name == "device" and "type" in caller.co_names else name)
                self.weight_queries.update((id(each), name) for each in args[:1] if type(each) in PLAIN_TENSORS)
            self.operations[func] = None
            result = func(*args, **(kwargs or {}))
            if _has_default_dtype(result, func, [args, kwargs]):
                self.settings["torch.get_default_dtype()"] = result.dtype
            return result
        finally:
            self._record(was_recording)

    def of(self, value: Any) -> Watched | None:
        return self.watched.get(id(value))

    def is_users(self, value: Any) -> bool:
        """Whether a function, a class or a module is the user's own."""
        if isinstance(value, types.FunctionType):
            return value.__code__.co_filename in self._files
        if isinstance(value, type) and value.__module__.startswith(PROBLEM_MODULE):
            return True
        module = sys.modules.get(value.__module__) if isinstance(value, type) else value
        return isinstance(module, types.ModuleType) and getattr(module, "__file__", None) in self._files

    def undo_assignments(self) -> list[Assignment]:
        """Tensors that were assigned to layers, which an export can assign too. Any other change raises StateError."""
        drawn = [name for name, state in _generators().items() if state != self._generators[name]]
        if source := next(iter([*drawn, *self._chance]), None):
            raise StateError(f"forward draws from {source}, which an export cannot do again. Use torch's generator")
        found, layers = [], {id(layer): path for path, layer in self.model.named_modules()}
        for each in self.watched.values():
            now = _contents(each.value)
            for name in {**each.before, **now}:
                old, new = each.before.get(name, ABSENT), now.get(name, ABSENT)
                if old is new or name in _DERIVED or (isinstance(old, int | float | str | bytes) and _equal(old, new)):
                    continue
                is_data = isinstance(new, torch.Tensor) and not isinstance(new, torch.nn.Parameter)
                if not (is_data and id(each.value) in layers):
                    path = _path(each, name)
                    raise StateError(f"forward changes {path}, which an export cannot do again. Keep it in a buffer")
                path = f"{layers[id(each.value)]}.{name}".lstrip(".")
                found.append(Assignment(path, new, old if name in each.read else ABSENT))
                _restore(each.value, name, old)
        return found

    def _record(self, on: bool) -> None:
        self._is_recording = on
        sys.setprofile(self._on_call if on else self._profiler)

    def _watch(self, value: Any, path: str) -> None:
        """Notes what a value holds, before anything can have changed it: it has only just been reached."""
        is_library = isinstance(value, type | types.ModuleType | types.FunctionType) and not self.is_users(value)
        if isinstance(value, _UNWATCHED) or is_library or id(value) in self.watched:
            return
        if isinstance(value, Iterator):
            self._chance.append(f"the iterator {path}")
        if is_recordable(value):
            self._patch(type(value))
        each = self.watched[id(value)] = Watched(value, path, _contents(value))
        if isinstance(value, torch.nn.Module):
            inside: Mapping[Any, Any] = value._modules
        elif isinstance(value, types.MethodType):
            inside = {"__self__": value.__self__, "__func__": value.__func__}
        else:
            inside = {} if is_recordable(value) or isinstance(value, type | types.ModuleType) else each.before
        for name, item in inside.items():
            self._watch(item, _path(each, name))

    def _patch(self, kind: Any) -> None:
        kind = torch.nn.Module if issubclass(kind, torch.nn.Module) else kind
        if kind in self._patched:
            return
        self._patched[kind], inner = vars(kind).get("__getattribute__", ABSENT), kind.__getattribute__

        def __getattribute__(owner: Any, name: str) -> Any:  # noqa: N807
            if self._is_recording and id(owner) in self.watched and name not in self.watched[id(owner)].read:
                self._record(False)
                self._on_read(owner, name, sys._getframe(1).f_code)
                self._record(True)
            return inner(owner, name)

        kind.__getattribute__ = __getattribute__

    def _on_read(self, owner: Any, name: str, reader: types.CodeType) -> None:
        file = reader.co_filename
        is_incidental = file.startswith(TORCH_FOLDER) and (name == "__dict__" or not file.startswith(_LAYERS))
        if is_incidental or name in _DERIVED:
            return
        each = self.watched[id(owner)]
        whole = vars(owner)[name] if name in REGISTRIES else ()
        if name == "__dict__":  # the reader may also look there for a name that is absent
            whole = (*each.before, *words_in(reader))
        for member in (name, *whole):
            value = member_of(owner, member)
            if value is each.before.get(member, ABSENT):
                each.read[member] = None
                if member not in REGISTRIES:
                    self._watch(getattr(type(owner), member, None) if value is ABSENT else value, _path(each, member))

    def _on_missing(self, tensor: torch.Tensor, name: str) -> Any:
        if self._is_recording and is_models_file(sys._getframe(2).f_code.co_filename):
            self.lacking[id(tensor) if type(tensor) in PLAIN_TENSORS else None].add(name)
        return object.__getattribute__(tensor, name)  # which raises

    def _on_call(self, frame: types.FrameType, event: str, callee: Any) -> None:
        code = frame.f_code
        if event == "call" and code.co_argcount and frame.f_back and "super" in frame.f_back.f_code.co_names:
            self._on_inherited(frame)
        if event == "call" and code.co_filename in self._files:
            self._is_recording = False
            self._on_users_function(frame)
            self._is_recording = True
        elif event == "call" and code is _GETENV and self._is_asked_by_user(frame):
            self.settings[f"os.environ.get({frame.f_locals['key']!r})"] = os.environ.get(frame.f_locals["key"])
        elif event != "c_call" or code.co_filename.startswith(OUR_FOLDER):
            return
        elif callee is torch.set_autocast_enabled:  # it acts on one kind of device
            self.tensor_queries.add("autocast")
        elif code.co_filename.startswith(TORCH_FOLDER):
            is_users = frame.f_back and frame.f_back.f_code.co_filename in self._files
            if is_users and callee.__name__.startswith("_get_") and code.co_filename.startswith(_BACKENDS):
                with contextlib.suppress(TypeError, RuntimeError):  # not every getter is that of a plain flag
                    self.settings[f"torch._C.{callee.__name__}()"] = callee()
        elif callee in _SETTINGS:
            self.settings[f"torch.{callee.__name__}()"] = callee()
        elif _is_by_chance(callee) and self._is_asked_by_user(frame):
            self._chance.append(callee.__qualname__.replace("urandom", "the system's entropy"))

    def _on_inherited(self, frame: types.FrameType) -> None:
        """Notes a method of a base class, which super() finds without asking the object."""
        code = frame.f_code
        if each := self.of(frame.f_locals.get(code.co_varnames[0])):
            for kind in [kind for kind in type(each.value).__mro__ if code.co_name in vars(kind)][1:]:
                if getattr(method_of(kind, code.co_name), "__code__", None) is code:
                    each.inherited[kind, code.co_name] = None

    def _on_users_function(self, frame: types.FrameType) -> None:
        code, namespace = frame.f_code, frame.f_globals
        # Python finds special methods without asking the object.
        if code.co_argcount and (each := self.of(owner := frame.f_locals.get(code.co_varnames[0]))):
            each.read |= {code.co_name: None} if hasattr(type(owner), code.co_name) else {}
            self._watch(type(owner), type(owner).__name__)
        if code in self.functions:
            return
        self.functions[code] = namespace
        self.watched.setdefault(id(namespace), Watched(namespace, "", _contents(namespace)))
        for name in globals_of(code):
            self._watch(value := namespace.get(name), name)
            for member in code.co_names if isinstance(value, type | types.ModuleType) and self.is_users(value) else ():
                self._watch(getattr(value, member, None), f"{name}.{member}")

    def _is_asked_by_user(self, frame: types.FrameType | None) -> bool:
        """Whether the user's code asks, directly or through numpy or the standard library. A log does not count."""
        while frame and frame.f_code.co_filename not in self._files:
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package in ("logging", "warnings") or package not in ("numpy", *sys.stdlib_module_names):
                return False
            frame = frame.f_back
        return frame is not None


def is_recordable(value: Any) -> bool:
    """Whether its class is written in Python, so that each read of an attribute can be seen."""
    special = (*CONTAINERS, type, types.ModuleType, functools.partial)
    return not isinstance(value, special) and not type(value).__flags__ & _IMMUTABLE_TYPE


def members_of(owner: Any) -> dict[str, Any]:
    """An object's own attributes. A layer keeps some in registries."""
    members = dict(getattr(owner, "__dict__", {}))
    if isinstance(owner, torch.nn.Module):
        members |= {name: item for registry in REGISTRIES for name, item in members[registry].items()}
    slots = ["func", "args", "keywords"] if isinstance(owner, functools.partial) else copyreg._slotnames(type(owner))  # type: ignore[attr-defined]
    return members | {name: getattr(owner, name, ABSENT) for name in slots}


def member_of(owner: Any, name: str) -> Any:
    if not isinstance(owner, torch.nn.Module):
        return members_of(owner).get(name, ABSENT)
    members = vars(owner)
    return next((each[name] for each in (members, *map(members.__getitem__, REGISTRIES)) if name in each), ABSENT)


@functools.cache
def globals_of(code: types.CodeType) -> list[str]:
    """The globals that the code, or a function inside it, loads."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    inner = (name for each in code.co_consts if isinstance(each, types.CodeType) for name in globals_of(each))
    return list(dict.fromkeys([*names, *inner]))


def compares_identities(code: types.CodeType) -> bool:
    """Whether the code asks if something is one of its variables, as in `query is key`."""
    steps = itertools.pairwise(step.opname for step in dis.get_instructions(code))
    return any(load.startswith("LOAD_FAST") and test == "IS_OP" for load, test in steps)


def words_in(code: types.CodeType) -> list[str]:
    """The strings in the code that could name an attribute."""
    return [each for each in code.co_consts if isinstance(each, str) and each.isidentifier()]


def enclosed_by(function: types.FunctionType) -> dict[str, Any]:
    """What a function holds by itself: its closure and its defaults."""
    names = [name for name in function.__code__.co_freevars if name != "__class__"]
    defaults = [name for name in ("__defaults__", "__kwdefaults__") if getattr(function, name)]
    return {name: variable(function, name) for name in (*names, *defaults)}


def _contents(value: Any) -> dict[Any, Any]:
    """A shallow copy, by which to tell later what has changed."""
    if isinstance(value, dict):
        return {key: item for key, item in value.items() if key != "__warningregistry__"}
    if isinstance(value, CONTAINERS):
        return dict(enumerate(value))
    if isinstance(value, types.FunctionType):
        return enclosed_by(value)
    if isinstance(value, type | types.ModuleType):
        unstable = ("__getattribute__", "__slotnames__", "__warningregistry__")
        return {name: item for name, item in vars(value).items() if name not in unstable}
    if isinstance(value, types.MethodType):
        return {}
    found = members_of(value)
    if any(kind.__flags__ & _IMMUTABLE_TYPE or kind.__module__ == "_random" for kind in type(value).__mro__[:-1]):
        with contextlib.suppress(Exception):  # its state is in C, as a generator's or an array's is
            found[""] = pickle.dumps(value) if not isinstance(value, types.SimpleNamespace | functools.partial) else b""
    return found


def _path(owner: Watched, name: Any) -> str:
    if not owner.path:
        return f"the global {name}"
    if isinstance(owner.value, types.FunctionType):
        return f"the variable {name} of {owner.path}"
    if isinstance(owner.value, CONTAINERS):
        return f"{owner.path}[{name!r}]"
    return attribute_path(name, owner.path)


def _restore(owner: Any, name: str, old: Any) -> None:
    if old is ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, old)


def _equal(old: Any, new: Any) -> bool:
    return type(old) is type(new) and bool(old == new)


def _has_default_dtype(result: Any, function: Any, arguments: Any) -> bool:
    """Whether nothing but torch's default chose a result's type, as in `torch.ones(8)` or `labels / 2`."""
    if not isinstance(result, torch.Tensor) or result.dtype != torch.get_default_dtype():
        return False
    types_given = (each.dtype if isinstance(each, torch.Tensor) else each for each in leaves_of(arguments))
    is_named = isinstance(getattr(torch, getattr(function, "__name__", ""), None), torch.dtype)  # as in `mask.float()`
    return not is_named and not any(isinstance(each, torch.dtype) and not _is_whole(each) for each in types_given)


def _is_whole(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def _generators() -> dict[str, bytes]:
    return {"`random`": pickle.dumps(random.getstate()), "`numpy.random`": pickle.dumps(numpy.random.get_state())}


def _is_by_chance(function: Any) -> bool:
    """Whether a function reads the clock, or the entropy that seeds a new generator."""
    owner = getattr(function, "__self__", None)
    from_clock = getattr(owner, "__name__", "") in ("time", "datetime", "date") and function.__name__ != "sleep"
    return from_clock or function is os.urandom or isinstance(owner, random.Random)

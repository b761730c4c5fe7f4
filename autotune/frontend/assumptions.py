"""From the Python state that a trace read to the guards that hold an export to it."""

import ast
import copy
import enum
import functools
import inspect
import itertools
import logging
import math
import sys
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from autotune.frontend.guard_specs import UNREAD, Assumptions, FunctionSpec, ItemsSpec, ObjectSpec, Spec
from autotune.frontend.libraries import named_in, names_of
from autotune.frontend.python_state import (
    CONTAINERS,
    PythonState,
    compares_identities,
    enclosed_by,
    globals_of,
    is_recordable,
    members_of,
    words_in,
)
from autotune.ir.graph import attribute_path, named_leaves
from autotune.runtime.guards import (
    ABSENT,
    HOOKS,
    REGISTRIES,
    has_source,
    method_of,
    module_of,
    name_of,
    origin,
    outline,
)

# How nn.Module gets from a call to forward. `hooks` stands for these.
_CALLING = (
    "_call_impl",
    "_compiled_call_impl",
    "_forward_hooks_",
    "_forward_pre_hooks_",
    *HOOKS,
    "__dict__",
    "__class__",
)
_ABOUT_STRIDES = {"stride", "is_contiguous", "storage_offset", "dim_order"}
_ABOUT_WEIGHTS = {
    **dict.fromkeys(("stride", "is_contiguous", "dim_order"), ".stride()"),
    "requires_grad": ".requires_grad",
    "grad": ".grad is None",
}
_ABOUT_DEVICE = {"is_cuda", "is_cpu", "is_meta", "get_device", "device.type", "autocast"}


def assumptions_of(
    state: PythonState, sources: Mapping[str, ast.Module], inputs: Mapping[str, Any], device_type: str
) -> Assumptions:
    """The guards of a trace. Call it while the model is as it was then."""
    describer = _Describer(state, sources)
    problem = next(iter(sources))
    used = {
        name: namespace[name]
        for code, namespace in state.functions.items()
        for name in globals_of(code)
        if code.co_filename == problem and name in namespace
    }
    constants = {name: describer.spec(it, f"globals()[{name!r}]") for name, it in used.items() if not _is_code(it)}
    # After the globals, which a submission keeps even where it drops the methods that use them.
    model = describer.object(state.model, "self")
    conditions = describer.conditions
    conditions |= {f"{asked} to be {answer}": f"{asked} == {_data(answer)}" for asked, answer in state.settings.items()}
    tensors = {name: value for name, value in named_leaves(inputs) if isinstance(value, torch.Tensor)}
    for name, tensor in tensors.items():
        conditions |= _still_lacking(name, state.lacking[None])
        if state.tensor_queries & _ABOUT_STRIDES:
            order = tensor.dim_order()
            text = f"{name} to be laid out as it was tuned, as forward asks for strides"
            conditions[text] = f"{name}.stride() == dense_strides({name}.shape, {order})"
        if "requires_grad" in state.tensor_queries:
            conditions[f"{name} to need no gradient, as forward asks"] = f"not {name}.requires_grad"
    if any(map(compares_identities, state.functions)):
        for one, other in itertools.combinations(tensors, 2):
            conditions[f"{one} and {other} to be two tensors, as forward may ask"] = f"{one} is not {other}"
    if state.tensor_queries & _ABOUT_DEVICE:
        first = max(tensors, key=lambda name: bool(tensors[name].dim()))
        text = "the kind of device that it was tuned on, as forward asks"
        conditions[text] = f"{first}.device.type == {device_type!r}"
    describer.conditions = {}  # they would name what an export may lack
    definitions = {
        name: describer.spec(value, name)
        if state.is_users(inspect.unwrap(value))
        else f"LibraryGuard({origin(value)!r})"
        for name, value in used.items()
        if _is_code(value) and not isinstance(value, types.ModuleType) and value is not type(state.model)
    }
    return Assumptions(model, constants, definitions, _libraries(state), conditions)


def _libraries(state: PythonState) -> dict[str, Spec]:
    named = [*itertools.starmap(named_in, state.functions.items()), *map(names_of, state.operations)]
    specs: dict[str, Spec] = {}
    for name, value in itertools.chain(*named):
        if state.is_users(sys.modules[module_of(name)]) or state.is_users(value) or isinstance(value, torch.dtype):
            continue
        if callable(value) and not origin(value).startswith("autotune:"):
            specs[name] = f"LibraryGuard({origin(value)!r})"
        elif data := _data(value):
            specs[name] = data
    return specs


class _Describer:
    def __init__(self, state: PythonState, sources: Mapping[str, ast.Module]) -> None:
        self._state, self._sources = state, sources
        self._paths: dict[int, tuple[Any, str]] = {id(state.model): (state.model, "self")}
        self.conditions: dict[str, str] = {}
        # Reads of a class, a function, a tensor or a container cannot be watched. So each name in the code counts.
        self._mentioned = {name for code in state.functions for name in (*code.co_names, *words_in(code))}
        probing = (code for code in state.functions if {"getattr", "hasattr"} & {*code.co_names})
        self._probed = sorted({word for code in probing for word in words_in(code)})

    def _absent_from(self, owner: Any) -> list[str]:
        return [name for name in self._probed if not hasattr(owner, name)]

    def spec(self, value: Any, path: str) -> Spec:
        is_users_function = isinstance(value, types.FunctionType) and self._state.is_users(value)
        if is_users_function or isinstance(value, (torch.Tensor, *CONTAINERS)):
            if isinstance(value, torch.Tensor):
                self.conditions |= _still_lacking(path, self._state.lacking[id(value)])
            elif hasattr(value, "__dict__") and not path.startswith("method_of("):
                self.conditions |= _still_lacking(path, self._absent_from(value))
            for name, data in self._mentioned_data(getattr(value, "__dict__", {})).items():
                there = attribute_path(name, path)
                self.conditions[f"{there} to be {data}"] = f"not missed({data}, getattr({path}, {name!r}, ABSENT))"
        if (text := _data(value)) is not None:
            return text
        if isinstance(value, torch.device | logging.Logger | types.ModuleType):
            return UNREAD
        if isinstance(value, list | tuple):
            return ItemsSpec({at: self.spec(item, f"{path}[{at}]") for at, item in enumerate(value)}, is_dict=False)
        if isinstance(value, dict) and _data(list(value)) is not None:
            return ItemsSpec({key: self.spec(item, f"{path}[{key!r}]") for key, item in value.items()}, is_dict=True)
        if isinstance(value, functools._lru_cache_wrapper) and self._state.is_users(value.__wrapped__):
            return ObjectSpec(
                name_of(type(value)), {"__wrapped__": self.spec(value.__wrapped__, f"{path}.__wrapped__")}
            )
        is_method = isinstance(value, types.MethodType)
        is_object = is_recordable(value) or hasattr(value, "__dict__") or is_method
        if _is_code(value) and not is_method and not self._state.is_users(value) and not _is_closure(value):
            return f"ValueGuard({name_of(value)!r})"
        if isinstance(value, enum.Enum) or not is_object:
            return (
                f"ArrayGuard({_data(value.tolist())})"
                if hasattr(value, "tolist")
                else f"ValueGuard({outline(value)!r})"
            )
        if first := self._paths.get(id(value)):
            has_own_class = f"method_of(type({first[1]})," in path  # as parametrize makes one, which refers back to it
            if not _is_code(value) and not has_own_class:
                self.conditions[f"{path} to be {first[1]}, as it was tuned"] = f"{path} is {first[1]}"
            if not _is_code(value) or first[1] == "":
                return UNREAD
        self._paths[id(value)] = value, "" if _is_code(value) else path
        try:
            return self._described(value, path)
        finally:
            if _is_code(value):  # a function is described wherever it occurs, but not within itself
                del self._paths[id(value)]

    def _described(self, value: Any, path: str) -> Spec:
        if isinstance(value, torch.Tensor):
            if not value.is_meta:  # the trace holds its values
                return f"ArrayGuard({_data(value.tolist())})"
            for query, question in _ABOUT_WEIGHTS.items():
                if (id(value), query) in self._state.weight_queries:
                    answer = eval(f"value{question}")
                    self.conditions[f"{path}{question} to be {answer}"] = f"({path}{question}) == {answer}"
            if "Parameter" in self._mentioned and "isinstance" in self._mentioned:
                test = f"isinstance({path}, torch.nn.Parameter) is {isinstance(value, torch.nn.Parameter)}"
                self.conditions[f"{path} to be a {type(value).__name__}, as forward may ask"] = test
            return f"TensorGuard({', '.join(map(str, (value.dtype, *value.shape)))})"
        if isinstance(value, types.FunctionType):
            return self._function(value, path)
        if isinstance(value, types.MethodType):
            names = ("__func__", "__self__")
            return ObjectSpec(None, {name: self.spec(getattr(value, name), f"{path}.{name}") for name in names})
        if isinstance(value, type):
            members = self._class_members(value)
            functions = {
                name: self.spec(function, f"{path}.{name}")
                for name in members
                if getattr(function := getattr(value, name, None), "__code__", None) in self._state.functions
                and inspect.isfunction(function)
                and value is not type(self._state.model)  # a submission has other methods
            }
            data = dict.fromkeys(self._absent_from(value), "ABSENT") | self._mentioned_data(members)
            kind = name_of(type(value)) if issubclass(value, torch.autograd.Function) else None
            return ObjectSpec(kind, {"__name__": repr(value.__name__), **data, **functions})
        return self.object(value, path)

    def _class_members(self, kind: type) -> dict[str, Any]:
        """What the user's own classes, among it and its bases, define."""
        return {
            name: it for base in kind.__mro__[::-1] if self._state.is_users(base) for name, it in vars(base).items()
        }

    def _mentioned_data(self, members: Mapping[str, Any]) -> dict[str, str]:
        names = (name for name in members if name in self._mentioned and not name.startswith("__"))
        return {name: text for name in names if (text := _data(members[name]))}

    def object(self, value: Any, path: str) -> ObjectSpec:
        members, watched, kind = members_of(value), self._state.of(value), type(value)
        read = watched.read if watched and is_recordable(value) else members
        is_layer, is_model = isinstance(value, torch.nn.Module), value is self._state.model
        attributes, methods = dict[str, Spec](), dict[str, Spec]()
        for name in read:
            member, there = inspect.getattr_static(kind, name, None), attribute_path(name, path)
            if name.startswith(_CALLING) or (is_model and name == "forward"):
                continue
            if is_layer and name in REGISTRIES:
                attributes[name] = ItemsSpec(dict.fromkeys(members[name], UNREAD), is_dict=True)
            elif name not in members and hasattr(member, "__get__") and not inspect.isdatadescriptor(member):
                methods[name] = self.spec(method_of(kind, name), f"method_of(type({path}), {name!r})")
            elif isinstance(member, property):
                methods[name] = self.spec(member.fget, f"method_of(type({path}), {name!r})")
            else:
                attributes[name] = self.spec(getattr(value, name, ABSENT), there)
        for base, name in watched.inherited if watched else ():
            name = f"{self._name_of(base)}.{name}"
            methods[name] = self.spec(method_of(kind, name), f"method_of(type({path}), {name!r})")
        shared = self._mentioned_data(self._class_members(kind))  # as in `type(self).scale`
        attributes |= {name: text for name, text in shared.items() if name not in members}
        hooks = None
        if is_layer and not is_model and HOOKS[0] in read:
            listed = f"[hook for name in HOOKS for hook in getattr({path}, name).values()]"
            found = [hook for name in HOOKS for hook in members[name].values()]
            hooks = [self.spec(hook, f"{listed}[{at}]") for at, hook in enumerate(found)]
        return ObjectSpec(None if is_model else self._name_of(kind), attributes, methods, hooks)

    def _name_of(self, kind: type) -> str:
        return kind.__name__ if self._state.is_users(kind) else name_of(kind)

    def _function(self, function: types.FunctionType, path: str) -> FunctionSpec:
        variables, is_users = enclosed_by(function), self._state.is_users(function)
        for name in globals_of(function.__code__) if is_users else ():
            value = function.__globals__.get(name, ABSENT)
            if value is not ABSENT and not isinstance(value, types.ModuleType):
                variables[name] = value
        specs = {name: self.spec(value, f"variable({path}, name={name!r})") for name, value in variables.items()}
        if not is_users:
            return FunctionSpec("", specs, name_of(function))
        return FunctionSpec(_source_of(function, self._sources[function.__code__.co_filename]), specs)


def _still_lacking(path: str, names: Iterable[str]) -> dict[str, str]:
    return {f"{path} to have no {name}": f"not hasattr({path}, {name!r})" for name in sorted(names)}


def _source_of(function: types.FunctionType, tree: ast.Module) -> str:
    """A function's source, without its decorators and defaults, which are evaluated outside it."""
    code, found = function.__code__, []
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda | ast.FunctionDef) and getattr(node, "name", "<lambda>") == code.co_name:
            decorators: Sequence[ast.expr] = getattr(node, "decorator_list", ())
            if code.co_firstlineno in (node.lineno, *(each.lineno for each in decorators)):
                bare: Any = copy.deepcopy(node)
                bare.decorator_list, bare.args.defaults = [], []
                bare.args.kw_defaults = [None] * len(bare.args.kwonlyargs)
                found.append(ast.unparse(bare))
    return next((source for source in found if has_source(function, source)), found[0])


def _is_code(value: Any) -> bool:
    return isinstance(value, type | types.ModuleType) or (inspect.isroutine(value) and not inspect.ismethod(value))


def _is_closure(value: Any) -> bool:
    """Whether it is one of a library's functions that are made anew with other variables each time."""
    return isinstance(value, types.FunctionType) and "<locals>" in value.__qualname__


def _data(value: Any) -> str | None:
    """Plain data as source. None for anything else."""
    if value is ABSENT:
        return "ABSENT"
    if type(value) is float and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or type(value) in (bool, int, float, complex, str, bytes, torch.dtype):
        return repr(value)
    if isinstance(value, dict):
        items = [(_data(key), _data(item)) for key, item in value.items()]
        return None if any(None in pair for pair in items) else "{" + ", ".join(f"{k}: {v}" for k, v in items) + "}"
    if not isinstance(value, list | tuple | set | frozenset) or None in (texts := list(map(_data, value))):
        return None
    if isinstance(value, set | frozenset):
        return f"{type(value).__name__}([{', '.join(sorted(map(str, texts)))}])"
    listed = ", ".join(map(str, texts))
    return f"[{listed}]" if isinstance(value, list) else f"({listed}{',' * (len(texts) == 1)})"

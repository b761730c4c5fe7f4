"""A model's guards together, and the quick way to check them again."""

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from autotune.runtime import require
from autotune.runtime.guards import (
    ABSENT,
    GLOBAL_HOOKS,
    HOOKS,
    REGISTRIES,
    UNREAD,
    ItemsGuard,
    LibraryGuard,
    ObjectGuard,
    TensorGuard,
    ValueGuard,
    VariablesGuard,
    at_path,
    method_of,
    missed,
    module_of,
)

MOST_QUICK_CHECKS = 4  # models whose classes differ each get one


class ModelGuard:
    """All that a trace assumed, but for its inputs' shapes.

    `constants` are globals of the export. `libraries` has what forward took from each module, as others may patch
    that. `conditions` get the model and the inputs, and are named by their keys. `weights` go straight to kernels,
    which check their types and shapes again.
    """

    def __init__(
        self,
        model: ObjectGuard,
        constants: Mapping[str, Any] | None = None,
        libraries: Mapping[str, Any] | None = None,
        conditions: Mapping[str, Callable[..., bool]] | None = None,
        weights: Sequence[str] = (),
    ) -> None:
        self.model, self.weights = model, weights
        self.constants, self.conditions = VariablesGuard(constants or {}), conditions or {}
        self.libraries = {name: each for name, each in (libraries or {}).items() if each is not UNREAD}
        self._quick_checks = 0
        self._known: Callable[..., Any] = lambda model: None  # the weights of a model that is like one that passed
        self.checked: Callable[..., Any] = self._checked  # a quick check takes its place, and falls back on it

    def _checked(self, model: Any, *inputs: Any) -> list[Any]:
        """The model's `weights`. Raises unless all is as the kernels need it."""
        if is_dynamo_compiling():  # it gains nothing from a submission, and cannot trace the making of a quick check
            return torch.compiler.disable(self._checked)(model, *inputs)  # type: ignore[no-any-return]
        unmet = self.need(model, *inputs)
        require(not unmet, unmet)
        return [at_path(model, path) for path in self.weights]

    def need(self, model: Any, *inputs: Any) -> str:
        """What the kernels need and do not find, or ""."""
        is_known = not _is_being_traced() and self._known(model) is not None
        return ("" if is_known else self._miss(model)) or self.unmet(model, inputs)

    def unmet(self, model: Any, inputs: Sequence[Any]) -> str:
        for text, holds in self.conditions.items():
            if not holds(model, *inputs):
                return text
        return ""

    def _miss(self, model: Any) -> str:
        if found := self.model.miss(model):
            return f"self{found}"
        if found := self.constants.miss(missed):  # an export is one file, so any of its functions has its globals
            return f"the global {found}"
        for name, expected in self.libraries.items():
            if found := library_miss(name, expected):
                return found
        if not _is_being_traced() and self._quick_checks < MOST_QUICK_CHECKS:
            check = QuickCheck(self, model)
            self._quick_checks += 1
            self._known = check.in_front_of(self._known, unmet=lambda *_: "")
            self.checked = check.in_front_of(self.checked, self.unmet)
        return ""


class QuickCheck:
    """One expression that holds where a model is like one that passed its guards.

    The GPU waits until the first launch, and walking the guards would take longer than all else before it. The
    expression holds on to no layer or weight.
    """

    def __init__(self, guard: ModelGuard, model: Any) -> None:
        self._tests, self._numbers = ["True"], itertools.count()
        self._scope: dict[str, Any] = {each.__name__: each for each in (at_path, method_of, missed, sys)}
        self._scope |= {"ABSENT": ABSENT, "namespace": globals(), "global_hooks": GLOBAL_HOOKS}
        self._weights = {f".{path}": f"at_path(model, {path!r})" for path in guard.weights}
        self._add(guard.model, model, "model", "")
        for name, expected in guard.constants.variables.items():
            self._add(expected, globals().get(name, ABSENT), f"namespace.get({name!r}, ABSENT)")
        for name, expected in guard.libraries.items():
            module, path = module_and_path(name)
            if module not in sys.modules:
                self._tests.append(f"{module!r} not in sys.modules")
                continue
            path, _, last = path.rpartition(".")
            owner = at_path(sys.modules[module], path)
            self._add(expected, getattr(owner, last), f"{self._named(owner)}.{last}")
        self._tests += ["not unmet(model, inputs)"] * bool(guard.conditions)
        tests, weights = " and ".join(dict.fromkeys(self._tests)), ", ".join(self._weights.values())
        source = f"lambda model, *inputs: [{weights}] if {tests} else otherwise(model, *inputs)"
        self._code = compile(source, "<quick check>", "eval")

    def in_front_of(self, otherwise: Callable[..., Any], unmet: Callable[..., str]) -> Any:
        """A function of a model and its inputs. It gives the weights, and calls `otherwise` where a test fails."""
        return eval(self._code, self._scope | {"otherwise": otherwise, "unmet": unmet})

    def _add(self, expected: Any, value: Any, source: str, path: str | None = None) -> None:
        """Adds the tests of one guard. `source` gives the value that passed it, which lies at `path` in the model."""
        at, tests, first = f"v{next(self._numbers)}", self._tests, len(self._tests)
        items = expected.expected if isinstance(expected, ItemsGuard) else expected
        if expected is UNREAD:
            return
        if _is_scalar(value) or (type(expected) in (ValueGuard, LibraryGuard) and callable(value)):
            tests.append(f"({source} is {self._named(value)} or not missed({self._named(expected)}, {source}))")
            return
        if isinstance(expected, ObjectGuard) and not (expected.kind or expected.methods or expected.attributes):
            return
        tests.append(f"type({at} := {source}) is {self._named(type(value))}")
        if isinstance(expected, ObjectGuard) and not expected.hooks:
            self._add_object(expected, value, at, path)
        elif path in self._weights:
            self._weights[path] = at
            tests.append(f"{at}.layout is {self._named(torch.strided)}")
        elif isinstance(expected, TensorGuard):
            tests += (f"{at}.{name} is {self._named(getattr(value, name))}" for name in ("dtype", "layout"))
            tests.append(f"{at}.shape == {self._named(value.shape)}")
        elif isinstance(items, (list, tuple, dict)):
            keys = list(items if isinstance(items, dict) else range(len(items)))
            tests.append(f"[*{at}] == {self._named(keys)}" if isinstance(items, dict) else f"len({at}) == {len(keys)}")
            for key in keys:
                self._add(items[key], value[key], f"{at}[{self._named(key)}]")
            if type(value) is tuple and all(map(_is_scalar, value)):  # the same one cannot have changed
                tests[first:] = [f"({source} is {self._named(value)} or {' and '.join(tests[first:])})"]
        else:
            tests.append(f"not missed({self._named(expected)}, {at})")

    def _add_object(self, guard: ObjectGuard, value: Any, at: str, path: str | None) -> None:
        tests, members, hiding = self._tests, f"{at}_members", set(guard.methods)
        if has_members := hasattr(value, "__dict__"):
            tests.append(f"({members} := {at}.__dict__) is not None")
        if guard.hooks is not None:
            tests += [*(f"not {members}[{name!r}]" for name in HOOKS), "not any(global_hooks)"]
        for name, expected in guard.methods.items():
            method = f"method_of(type({at}), {name!r})"
            if getattr(expected, "variables", None) or "." in name:
                tests.append(f"not missed({self._named(expected)}, {method})")
            else:
                found = self._named(getattr(type(value), name, ABSENT))
                tests.append(f"getattr(type({at}), {name!r}, ABSENT) == {found}")
        for name, expected in guard.attributes.items():
            found, source = getattr(value, name, ABSENT), f"getattr({at}, {name!r}, ABSENT)"
            if name in getattr(value, "__dict__", ()) and vars(value)[name] is found and not hasattr(type(value), name):
                source = f"{members}.get({name!r}, ABSENT)"
            for registry in REGISTRIES if isinstance(value, torch.nn.Module) else ():
                if name in getattr(value, registry) and getattr(value, registry)[name] is found:
                    hiding.add(name)
                    source = f"{members}[{registry!r}].get({name!r}, ABSENT)"  # nn.Module.__getattr__ is slow
            self._add(expected, found, source, None if path is None else f"{path}.{name}")
        for kind in type(value).__mro__[:-1] if guard.attributes else ():  # a new property would hide an attribute
            defined = self._named(vars(kind).keys())
            names = self._named([name for name in guard.attributes if name not in vars(kind)])
            tests.append(f"(len({defined}) == {len(vars(kind))} or {defined}.isdisjoint({names}))")
        if has_members and hiding:
            tests.append(f"{members}.keys().isdisjoint({self._named(tuple(hiding))})")

    def _named(self, value: Any) -> str:
        self._scope[name := f"k{id(value)}"] = value
        return name


def shorten_calls(kind: Any) -> None:
    """Lets a call go straight to forward where nn.Module would do nothing else, and take a microsecond to find that."""
    call, implementation = torch.nn.Module._wrapped_call_impl, torch.nn.Module._call_impl
    if kind.__call__ is not call:
        return
    base, (before, after, before_backward, after_backward) = torch.nn.Module, GLOBAL_HOOKS

    def shortened(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        members = self.__dict__
        if (
            type(self) is not kind
            or members["_forward_pre_hooks"]
            or members["_forward_hooks"]
            or members["_backward_pre_hooks"]
            or members["_backward_hooks"]
            or (before or after or before_backward or after_backward)
            or ("_compiled_call_impl" in members or "_call_impl" in members)
            or base.__call__ is not call  # as torch.fx patches it
            or kind._call_impl is not implementation
        ):
            return super(kind, self).__call__(*args, **kwargs)
        return self.forward(*args, **kwargs)

    kind.__call__ = shortened


def module_and_path(name: str) -> tuple[str, str]:
    return module_of(name), name.partition(":")[2]


def library_miss(name: str, expected: Any) -> str:
    """Checks a name such as "torch:Tensor.mean". A module that has not been imported cannot have been patched."""
    module, path = module_and_path(name)
    found = missed(expected, at_path(sys.modules[module], path)) if module in sys.modules else ""
    return found and f"{module}.{path}{found}"


def _is_being_traced() -> bool:
    return is_dynamo_compiling() or torch._C._is_tracing()


def _is_scalar(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str, torch.dtype)

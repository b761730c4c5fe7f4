"""The source of an export's guards: one table for train() and eval(), which differ in few places."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from autotune.codegen.user_code import UserCode
from autotune.frontend.guard_specs import UNREAD, Assumptions, FunctionSpec, ItemsSpec, ObjectSpec, Spec
from autotune.frontend.plan import Plan
from autotune.fusion.cover import Cover

WIDTH = 100  # of what stays on one line
_GLOBAL = re.compile(r"(globals\(\)\[|name=)'(\w+)'")  # as a condition names one


def guard_source(
    plan: Plan, training: Cover, evaluating: Cover, code: UserCode, weights: Sequence[Iterable[str]] = ((), ())
) -> str:
    """An expression in `training` for a ModelGuard. `weights` has the paths of those that it fetches in each mode."""
    writer, (first, second) = _Writer(code), (plan.forward_of(each).assumptions for each in (training, evaluating))

    def as_exported(model: ObjectSpec) -> ObjectSpec:
        attributes = {name: spec for name, spec in model.attributes.items() if name != "training"}
        methods = {name: "ABSENT" if name in code.dropped_methods else spec for name, spec in model.methods.items()}
        return replace(model, attributes=attributes, methods=methods)

    def as_renamed(found: re.Match[str]) -> str:
        return f"{found[1]}{code.renamed.get(found[2], found[2])!r}"

    def conditions(assumed: Assumptions) -> dict[str, Spec]:
        parameters = ", ".join(["self", *training.graph.inputs])
        dropped = [f"method_of(type(self), {name!r})" for name in code.dropped_methods]
        tests = {text: test for text, test in assumed.conditions.items() if not any(it in test for it in dropped)}
        return {text: f"lambda {parameters}: {_GLOBAL.sub(as_renamed, test)}" for text, test in tests.items()}

    def variables(assumed: Assumptions) -> dict[str, Spec]:
        carried = {name: spec for name, spec in assumed.definitions.items() if name in code.carried}
        return writer.renamed({**assumed.constants, **carried})

    models = as_exported(first.model), as_exported(second.model)
    tables = {
        "constants": writer.table(variables(first), variables(second)),
        "libraries": writer.table(first.libraries, second.libraries),
        "conditions": writer.table(conditions(first), conditions(second), missing="lambda *_: True"),
    }
    tables["weights"] = writer.spec(*(_bracketed("[", map(repr, paths), "]") for paths in weights))
    named = (f"{name}={table}" for name, table in tables.items() if table not in ("{}", "[]"))
    return _bracketed("ModelGuard(", [writer.spec(*models), *named], ")")


class _Writer:
    """Writes specs as source. Each method takes what training read, and what evaluating read."""

    def __init__(self, code: UserCode) -> None:
        self._code = code

    def spec(self, first: Spec, second: Spec) -> str:
        if isinstance(first, ObjectSpec) and isinstance(second, ObjectSpec):
            if (first.kind, first.hooks) == (second.kind, second.hooks):
                return self._object(first, second)
        elif first == second:
            return self._leaf(first)
        if (first, second) == ("True", "False"):
            return "training"
        one, other = (self.spec(each, each) for each in (first, second))
        return f"({one}) if training else {other}" if one.startswith("lambda") else f"{one} if training else {other}"

    def table(self, first: Mapping[Any, Spec], second: Mapping[Any, Spec], missing: str = UNREAD) -> str:
        pairs = {key: (first.get(key, missing), second.get(key, missing)) for key in {**first, **second}}
        return _bracketed("{", (f"{key!r}: {self.spec(*pair)}" for key, pair in pairs.items()), "}")

    def renamed(self, variables: Mapping[str, Spec]) -> dict[str, Spec]:
        return {self._code.renamed.get(name, name): spec for name, spec in variables.items()}

    def _object(self, first: ObjectSpec, second: ObjectSpec) -> str:
        parts = [repr(self._code.renamed.get(first.kind or "", first.kind))]
        parts.append(self.table(self._attributes(first), self._attributes(second)))
        if first.methods or second.methods:
            parts.append(f"methods={self.table(self._methods(first), self._methods(second))}")
        if first.hooks is not None:
            parts.append(_bracketed("hooks=[", (self.spec(hook, hook) for hook in first.hooks), "]"))
        return _bracketed("ObjectGuard(", parts, ")")

    def _methods(self, spec: ObjectSpec) -> Mapping[str, Spec]:
        """A spec's methods. Those of a base class have its name, which the export may change."""
        parts = ((*name.rpartition("."), method) for name, method in spec.methods.items())
        return {self._code.renamed.get(base, base) + dot + name: method for base, dot, name, method in parts}

    def _attributes(self, spec: ObjectSpec) -> Mapping[str, Spec]:
        """A spec's attributes. A class that the export renames has its new name among them."""
        names = {repr(old): repr(new) for old, new in self._code.renamed.items()}
        return {name: names.get(str(it), it) if name == "__name__" else it for name, it in spec.attributes.items()}

    def _leaf(self, spec: Spec) -> str:
        if isinstance(spec, FunctionSpec):
            parts = [repr(self._code.as_carried(spec.source)) if spec.source else f"name={spec.name!r}"]
            if variables := self.renamed(spec.variables):
                parts.append(f"variables={self.table(variables, variables)}")
            return _bracketed("FunctionGuard(", parts, ")")
        if isinstance(spec, ItemsSpec) and spec.is_dict:
            return f"ItemsGuard({self.table(spec.items, spec.items)})"
        if isinstance(spec, ItemsSpec):
            return _bracketed("ItemsGuard([", (self.spec(item, item) for item in spec.items.values()), "])")
        return str(spec)


def _bracketed(opening: str, items: Iterable[str], closing: str) -> str:
    items = list(items)
    if len(line := opening + ", ".join(items) + closing) <= WIDTH and "\n" not in line:
        return line
    return opening + "\n" + "".join("    " + item.replace("\n", "\n    ") + ",\n" for item in items) + closing

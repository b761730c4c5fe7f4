"""The table that says how each operation becomes a lazy tensor."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from autotune.ir.graph import Op
from autotune.ir.loops.lazy import Check, Lazy, Several
from autotune.ir.loops.scalars import UnfusableError
from autotune.ir.pointwise import computed_type


class Call:
    """An operation whose tensors are lazy. Its arguments are attributes, under their names in the schema."""

    self: Lazy

    def __init__(self, op: Op, arguments: Mapping[str, Any]) -> None:
        self.name, self.result_shape = op.name, op.result.shape
        self.stored_dtype, self.result_dtype = op.result.dtype, computed_type(op.result.dtype)
        self.arguments, self.get = list(arguments.values()), arguments.get
        self.checks: list[Check] = []
        self._by_name = arguments

    def checked(self, result: Lazy, holds: Lazy, fault: str = "index out of range") -> Lazy:
        """`result`, or a failure where `holds` is false. On the host the default fault becomes an IndexError."""
        self.checks.append(Check(holds, f"{fault} in {self.name}"))
        return self.checks[-1].on(result)

    def __getattr__(self, name: str) -> Any:
        if name not in self._by_name:  # an overload that the rule was not written for
            raise UnfusableError
        return self._by_name[name]


Rule = Callable[[Call], Lazy | list[Lazy] | Several]
_Rule = TypeVar("_Rule", bound=Rule)
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register

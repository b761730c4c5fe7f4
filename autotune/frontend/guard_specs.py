"""What a trace assumed of Python's state, as plain data. Each spec becomes one of the runtime's guards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

UNREAD = "UNREAD"
Spec: TypeAlias = "str | ItemsSpec | FunctionSpec | ObjectSpec"  # a str is source


@dataclass(frozen=True)
class ItemsSpec:
    items: Mapping[Any, Spec]
    is_dict: bool


@dataclass(frozen=True)
class FunctionSpec:
    source: str  # of the user's own
    variables: Mapping[str, Spec]
    name: str = ""  # of a library's


@dataclass(frozen=True)
class ObjectSpec:
    kind: str | None
    attributes: Mapping[str, Spec]
    methods: Mapping[str, Spec] = field(default_factory=dict)
    hooks: Sequence[Spec] | None = None  # None unless it is a layer that was called


@dataclass(frozen=True)
class Assumptions:
    model: ObjectSpec
    constants: Mapping[str, Spec]  # globals of the problem's file
    definitions: Mapping[str, Spec]  # its functions and classes, which an export need not carry
    libraries: Mapping[str, Spec]  # what it took from other modules
    conditions: Mapping[str, str]  # from a sentence to an expression in `self` and the inputs

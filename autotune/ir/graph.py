"""What a model computes, as plain data. Every name is a Python expression inside `forward`."""

import keyword
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from autotune.ir.guards import Assumptions

Size = int | str  # a str is an expression in the graph's run-time sizes


@dataclass(frozen=True)
class Value:
    """A tensor, or, with no dtype, any other result of an operation."""

    name: str
    shape: tuple[Size, ...] = ()
    dtype: str | None = None
    constant: float | None = None  # of a 0-d tensor that is written out in the source


@dataclass(frozen=True)
class Code:
    """An argument that is no tensor and no literal."""

    text: str
    is_size: bool = False


DEVICE = Code("_device")  # where the inputs are; spelled so that it hides none of them


@dataclass(frozen=True, eq=False)
class Op:
    result: Value
    function: str  # "aten.add_.Tensor"
    arguments: Mapping[str, Any]  # every argument of the schema, by name
    positional: int  # how many of them come before the keyword-only ones
    mutates: bool = False  # writes to memory that something else can see
    is_view: bool = False  # moves no data

    @property
    def name(self) -> str:
        """Without namespace, overload or in-place mark: "add"."""
        return self.function.split(".")[1].strip("_")

    @property
    def is_python(self) -> bool:
        """Arithmetic on sizes, or picking one of several results: no operator of PyTorch's."""
        return self.function.startswith(("operator.", "math.", "torch."))

    @property
    def operands(self) -> list[Value]:
        return list(values_in(self.arguments))


@dataclass(frozen=True)
class Returned:
    """How forward's result is made of a graph's first outputs."""

    source: str  # a format over those outputs and `device`
    paths: tuple[str, ...]  # of each of them, as an expression in `result`
    modules: tuple[str, ...]  # that `source` names


@dataclass(frozen=True)
class AsTraced:
    """The operations before any pass, and their layouts."""

    ops: tuple[Op, ...]
    outputs: Sequence[Any]
    not_contiguous: frozenset[str]


@dataclass(frozen=True)
class Graph:
    training: bool
    inputs: Mapping[str, Any]  # by parameter name: a Value, or a constant that is compiled in
    state: frozenset[str]  # the parameters and buffers
    ops: tuple[Op, ...]
    outputs: Sequence[Any]  # the leaves of forward's result, and then a value for each of `assigned`
    sizes: Mapping[str, int]  # each run-time size, at the largest that was seen
    conditions: tuple[str, ...]  # on the run-time sizes: what the trace assumed
    attributes: Mapping[str, Any]  # the numbers on the model, which a user's template may name
    strided: frozenset[str]  # values that no kernel may make, since the model would notice that they are contiguous
    returned: Returned
    assigned: tuple[str, ...]  # attributes that forward sets to a tensor
    assumptions: Assumptions
    as_traced: AsTraced
    other_mode: tuple[str, ...]  # the layers that are not in the model's mode
    written: tuple[str, ...] = ()  # the inputs and the tensors of the model that a call changes
    is_random: bool = False  # whether a call draws random numbers

    @cached_property
    def externals(self) -> list[Value]:
        """The inputs, and the tensors of the model that are read."""
        read = values_in([[op.operands for op in self.as_traced.ops], self.as_traced.outputs])
        state = (value for value in read if value.name.startswith(("self.", "getattr(")))
        return list({value.name: value for value in (*values_in(self.inputs), *state)}.values())

    def largest(self, size: Size) -> int:
        return size if isinstance(size, int) else int(eval(size, {"math": math}, dict(self.sizes)))

    def sizes_in(self, expressions: Iterable[Size]) -> list[str]:
        words = {word for size in expressions for word in re.findall(r"\w+", str(size))}
        return [name for name in self.sizes if name in words]


def attribute_path(qualified_name: str, path: str = "self") -> str:
    for part in filter(None, qualified_name.split(".")):
        path = f"{path}.{part}" if part.isidentifier() and not keyword.iskeyword(part) else f"getattr({path}, {part!r})"
    return path


def leaves_of(nested: Any) -> Iterator[Any]:
    if isinstance(nested, list | tuple | dict):
        for item in nested.values() if isinstance(nested, dict) else nested:
            yield from leaves_of(item)
    else:
        yield nested


def values_in(nested: Any) -> Iterator[Value]:
    return (leaf for leaf in leaves_of(nested) if isinstance(leaf, Value))


def product(sizes: Iterable[Size]) -> Size:
    sizes = list(sizes)
    fixed = math.prod(size for size in sizes if isinstance(size, int))
    factors = [size if size.isidentifier() else f"({size})" for size in sizes if isinstance(size, str)]
    return " * ".join(factors + [str(fixed)] * (fixed != 1)) if factors else fixed


def counts_a_batch(op: Op) -> bool:
    """Whether this is BatchNorm's `num_batches_tracked += 1`."""
    adds_one = op.function == "aten.add_.Tensor" and op.arguments["other"] == 1
    return adds_one and op.operands[0].name.endswith(".num_batches_tracked")

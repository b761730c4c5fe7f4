"""What a model computes, as plain data. Every name is a Python expression inside `forward`."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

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
class Graph:
    training: bool
    inputs: Mapping[str, Any]  # by parameter name: a Value, or a constant that is compiled in
    state: frozenset[str]  # the parameters and buffers
    ops: tuple[Op, ...]
    outputs: Any  # Values, nested as the model returns them
    sizes: Mapping[str, int]  # each run-time size, at the largest that was seen
    conditions: tuple[str, ...]  # on the run-time sizes: what the trace assumed
    attributes: Mapping[str, Any]  # Python attributes of the model that are compiled in
    strided: frozenset[str]  # values that no kernel may make, since the model would notice that they are contiguous
    written: tuple[str, ...] = ()  # the inputs and the tensors of the model that a call changes
    is_random: bool = False  # whether a call draws random numbers

    def largest(self, size: Size) -> int:
        return size if isinstance(size, int) else int(eval(size, {"math": math}, dict(self.sizes)))

    def sizes_in(self, expressions: Iterable[Size]) -> list[str]:
        words = {word for size in expressions for word in re.findall(r"\w+", str(size))}
        return [name for name in self.sizes if name in words]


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

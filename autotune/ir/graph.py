"""What a model computes, as plain data. Every name is a Python expression inside `forward`."""

import keyword
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from autotune.ir.sizes import Function, Size, symbols_in, value_at

FUSED_ATTENTION = re.compile(
    r"aten\._scaled_dot_product_(?P<kind>flash|efficient|cudnn)_attention(?P<cpu>_for_cpu)?(?P<backward>_backward)?\.default"
)
VIEW_OR_COPY = {"reshape", "reshape_as", "flatten", "ravel", "contiguous"}  # as the strides allow
TRANSPOSITION = "permute_copy"  # a change of layout. Only `pointwise` has tiles for one, so no other stage takes it in.


@dataclass(frozen=True)
class Value:
    """A tensor, or, with no dtype, any other result of an operation."""

    name: str
    shape: tuple[Size, ...] = ()
    dtype: str | None = None
    constant: float | None = None  # of a 0-d tensor that is written out in the source
    # As PyTorch lays it out for the example inputs. A kernel's operands and results are contiguous.
    strides: tuple[Size, ...] = field(default=(), compare=False, repr=False)
    is_contiguous: bool = field(default=True, compare=False, repr=False)


@dataclass(frozen=True)
class Code:
    """An argument that is no tensor, no size and no literal: a dtype, say."""

    text: str
    tensor: str = field(default="", repr=False)  # the name of one that the text reads


DEVICE = Code("_device")  # where the inputs are; spelled so that it hides none of them


@dataclass(frozen=True, eq=False)
class Op:
    result: Value
    function: str  # "aten.add_.Tensor"
    arguments: Mapping[str, Any]  # every argument of the schema, by name
    positional: int  # how many of them come before the keyword-only ones
    mutates: bool = False  # writes to memory that something else can see
    is_view: bool = False  # moves no data
    module: str = field(default="", repr=False)  # the path of the layer that calls it: "layers.0.conv"
    line: str = field(default="", repr=False)  # the innermost outside PyTorch: "model.py:12"
    widens: bool = field(default=False, repr=False)  # attention that PyTorch computes wholly in float32

    @property
    def name(self) -> str:
        """The operator without namespace, overload or in-place mark: "add"."""
        return self.function.split(".")[1].strip("_")

    @property
    def is_python(self) -> bool:
        """Arithmetic on sizes, or picking one of several results: no operator of PyTorch's."""
        return self.function.startswith(("operator.", "math.", "torch."))

    @property
    def operands(self) -> list[Value]:
        return list(values_in(self.arguments))


@dataclass(frozen=True)
class AsTraced:
    """The operations before any pass. They give the results PyTorch's strides."""

    ops: tuple[Op, ...]
    outputs: Sequence[Any]


@dataclass(frozen=True)
class Graph:
    training: bool
    inputs: Mapping[str, Any]  # by parameter name: a Value, a constant that is compiled in, or a list or dict of them
    state: Mapping[str, str]  # the parameters and buffers, from their names to their paths: "layers.0.weight"
    ops: tuple[Op, ...]  # functional, but for those that `mutate`
    outputs: Sequence[Any]  # tensors, sizes and constants
    sizes: Mapping[str, int]  # each run-time size, at the largest that was seen
    conditions: tuple[Function, ...]  # on the run-time sizes: what the trace assumed
    strided: frozenset[str]  # values that no kernel may make, since the model would notice that they are contiguous
    as_traced: AsTraced
    written: tuple[str, ...] = ()  # the inputs and the tensors of the model that a call changes
    is_random: bool = False  # whether a call draws random numbers
    # From torch.compile: it has one mode, and each stage gives its results the traced strides, by a copy if need be.
    is_live: bool = False
    is_backward: bool = False

    @cached_property
    def externals(self) -> list[Value]:
        """The inputs, and the tensors of the model that are read."""
        read = values_in([[op.operands for op in self.as_traced.ops], self.as_traced.outputs])
        state = (value for value in read if value.name in self.state)
        return list({value.name: value for value in (*values_in(self.inputs), *state)}.values())

    @property
    def device_input(self) -> Value:
        """The input whose device is the call's. PyTorch lets a 0-d CPU tensor meet any other."""
        return max(values_in(self.inputs), key=lambda value: bool(value.shape))

    def largest(self, size: Size | Function) -> int:
        return int(value_at(size, self.sizes))

    def allows(self, name: str, size: int) -> bool:
        """Whether the conditions on that run-time size alone hold at this value of it."""
        try:
            return all(value_at(each, {name: size}) for each in self.conditions if symbols_in([each]) == {name})
        except (ArithmeticError, ValueError):
            return True

    def sizes_in(self, numbers: Iterable[Any]) -> list[str]:
        """The run-time sizes on which they depend, in the graph's order."""
        return list(filter(symbols_in(numbers).__contains__, self.sizes))


def attribute_path(qualified_name: str, path: str = "self") -> str:
    for part in filter(None, qualified_name.split(".")):
        path = f"{path}.{part}" if part.isidentifier() and not keyword.iskeyword(part) else f"getattr({path}, {part!r})"
    return path


def identifier(expression: str) -> str:
    return re.sub(r"\W+", "_", expression).strip("_")


def leaves_of(nested: Any) -> Iterator[Any]:
    if isinstance(nested, list | tuple | dict):
        for item in nested.values() if isinstance(nested, dict) else nested:
            yield from leaves_of(item)
    else:
        yield nested


def named_leaves(inputs: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each leaf of forward's arguments, with the expression that reaches it: "pair[0]"."""
    for name, given in inputs.items():
        if isinstance(given, list | tuple | dict):
            items = given.items() if isinstance(given, dict) else enumerate(given)
            yield from named_leaves({f"{name}[{key!r}]": item for key, item in items})
        else:
            yield name, given


def map_leaves(kind: type, function: Callable[[Any], Any], nested: Any) -> Any:
    """Lists, tuples and dicts, with the function applied to each leaf of that kind."""
    if type(nested) is dict:
        return {key: map_leaves(kind, function, item) for key, item in nested.items()}
    if type(nested) in (list, tuple):
        return type(nested)(map_leaves(kind, function, item) for item in nested)
    return function(nested) if isinstance(nested, kind) else nested


def values_in(nested: Any) -> Iterator[Value]:
    return (leaf for leaf in leaves_of(nested) if isinstance(leaf, Value))


def counts_a_batch(op: Op) -> bool:
    """Whether this is BatchNorm's `num_batches_tracked += 1`."""
    adds_one = op.function == "aten.add_.Tensor" and op.arguments["other"] == 1
    return adds_one and op.operands[0].name.endswith(".num_batches_tracked")

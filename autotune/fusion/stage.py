"""A stage, and the builder with which a family describes one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from autotune.digest import digest
from autotune.ir.graph import Code, Graph, Op, Size, Value, counts_a_batch, leaves_of
from autotune.ir.loops.index import Index, unflattened
from autotune.ir.loops.lazy import Lazy, Point, canonical, in_memory
from autotune.ir.loops.lowering import deep_recursion, lower
from autotune.ir.loops.passes import Writer
from autotune.ir.loops.scalars import Loop, Scalar, needed_for, stored_as
from autotune.ir.loops.sizes import times
from autotune.ir.pointwise import FLOATS, HALVES, STORAGE_TYPES, computed_type

PRODUCTS = (0,)  # the layer of every matrix product: one switch of PyTorch's decides how they all round


@dataclass(frozen=True)
class Stage:
    """One template with its fused neighbours. The mappings are keyed by fields of `Arguments`."""

    template: str
    ops: tuple[Op, ...]
    inputs: Mapping[str, Value]
    updated: tuple[str, ...]  # inputs that the kernels write to
    outputs: Mapping[str, Value]
    sizes: Mapping[str, str]
    flags: Mapping[str, int]  # may differ between training and eval for one build
    symbols: tuple[str, ...]  # the graph's run-time sizes that shapes and `sizes` mention
    parameters: Mapping[str, Any]  # for the template and its knobs
    launches: int  # of its first variant
    layer: tuple[int, ...] | None = None  # the weight shape by which the reference's arithmetic is looked up

    @property
    def output(self) -> Value:
        return self.outputs["out"]

    @property
    def dtype(self) -> str:
        """Of its main tensor: the first of its inputs, or else of its outputs, that holds floats."""
        tensors = (*self.inputs.values(), *self.outputs.values())
        return next((value.dtype for value in tensors if value.dtype in FLOATS), "float32")

    @property
    def op_names(self) -> list[str]:
        return [op.name for op in self.ops if not counts_a_batch(op) and op.name != "getitem"]

    @property
    def key(self) -> str:
        """Equal for stages that one kernel serves."""
        tensors = [(name, value.shape, value.dtype) for name, value in {**self.inputs, **self.outputs}.items()]
        # Sizes that only PyTorch's version needs are parameters of the kernel's function too.
        words = re.findall(r"\w+", str([[shape for _, shape, _ in tensors], *self.sizes.values()]))
        unused = [name for name in self.symbols if name not in words]
        return digest(self.template, tensors, dict(self.sizes), dict(self.parameters), *unused)


@dataclass(frozen=True)
class Chain:
    """Pointwise operations as the body of a C++ function."""

    lines: tuple[str, ...]
    result: str
    type: str
    streamed: Mapping[str, str] = field(default_factory=dict)  # operands that the caller loads, with their types


class StageBuilder:
    def __init__(self, template: str, graph: Graph) -> None:
        self.template, self.graph = template, graph
        self.flags: dict[str, int] = {}
        self._inputs: dict[str, Value] = {}
        self._updated: list[str] = []
        self._sizes: dict[str, str] = {}

    def tensor(self, name: str, value: Value, *, updated: bool = False) -> None:
        """Makes `args.<name>` point at the tensor, dense and 16-byte aligned."""
        self._inputs[name] = value
        self._updated += [name] * updated

    def size(self, size: Size) -> str:
        """A C++ expression: a literal, or a field that is filled in at run time."""
        if isinstance(size, int):
            return str(size)
        name = size if size.isidentifier() and size.isascii() else f"size{len(self._sizes)}"
        return f"args.{self._sizes.setdefault(size, name)}"

    def chain(
        self,
        ops: Sequence[Op],
        source: Value,
        coordinates: Mapping[str, int],
        *,
        loaded: bool = False,
        stored: bool = False,
        **others: Value,
    ) -> Chain:
        """The operations that follow `source`, which the function gets as `value`, and `others` by their names.

        `coordinates` names the function's indices, each with the number of dimensions that it runs over.
        Floats come and go as `float`, and are rounded wherever PyTorch holds them in half precision. That is spared
        for `value` if it was `loaded` from its tensor, and for the result if it will only be `stored` in its own.
        """
        loop, writer = Loop(), self.writer()

        def parameter(name: str, value: Value) -> Lazy:
            scalar = loop.scalar(name, computed_type(value.dtype))
            if loaded and name == "value":
                scalar.fits = HALVES & {value.dtype}
            return Lazy(canonical(value.shape), scalar.dtype or "", lambda point: scalar).rounded(value.dtype)

        given = {value.name: parameter(name, value) for name, value in {"value": source, **others}.items()}
        result = ops[-1].result if ops else source
        last = _element(lower(ops, given)[result.name], coordinates, loop)
        return _chain(stored_as(last, result.dtype) if stored else last, writer, {})

    def streaming_chain(self, ops: Sequence[Op], result: Value) -> Chain:
        """The operations that make `result` from memory, at the flat index `i`."""
        lazy = lower(ops).get(result.name) or in_memory(result)
        last, flat = _element(lazy, {"i": len(result.shape)}, Loop()), Index.variable("i", times(*lazy.shape))
        loads = {each: each.place.tensor for each in needed_for([last]) if each.place and each.place.offset == flat}
        return _chain(last, self.writer(), loads)

    def writer(self, lane: str | None = None, outputs: Sequence[Value] = (), *, half: bool = False) -> Writer:
        fields = {value.name: name for name, value in _output_fields(outputs).items()}
        return Writer(lambda value: fields.get(value.name) or self._operand_field(value), self.size, lane, half)

    def finish(
        self,
        ops: Sequence[Op],
        parameters: Mapping[str, Any],
        *,
        outputs: Sequence[Value] = (),
        launches: int = 1,
        layer: tuple[int, ...] | None = None,
    ) -> Stage:
        """Without `outputs`, the stage makes the result of its last operation."""
        fields = _output_fields(outputs or [ops[-1].result])
        tensors = [*self._inputs.values(), *fields.values(), *(value for op in ops for value in op.operands)]
        # PyTorch's version of the stage gets the same parameters, and may spell sizes out.
        spelled = [leaf.text for op in ops for leaf in leaves_of(op.arguments) if isinstance(leaf, Code)]
        symbols = self.graph.sizes_in([*(size for value in tensors for size in value.shape), *self._sizes, *spelled])
        return Stage(
            self.template,
            tuple(ops),
            self._inputs,
            tuple(self._updated),
            fields,
            {name: size for size, name in self._sizes.items()},
            self.flags,
            tuple(symbols),
            parameters,
            launches,
            layer,
        )

    def _operand_field(self, value: Value) -> str:
        for name, known in self._inputs.items():
            if known.name == value.name:
                return name
        name = f"in{sum(name.startswith('in') for name in self._inputs)}"
        self.tensor(name, value)
        return name


def _output_fields(outputs: Sequence[Value]) -> dict[str, Value]:
    return {f"out{position or ''}": value for position, value in enumerate(outputs)}


def _element(lazy: Lazy, coordinates: Mapping[str, int], loop: Loop) -> Scalar:
    sizes, indices = iter(lazy.shape), list[Index]()
    for name, rank in coordinates.items():
        shape = list(islice(sizes, rank))
        indices += unflattened(Index.variable(name, times(*shape)), shape)
    with deep_recursion():
        return lazy(Point(loop, tuple(indices)))


def _chain(last: Scalar, writer: Writer, loads: Mapping[Scalar, Value]) -> Chain:
    for scalar, tensor in loads.items():
        writer.call(scalar, writer.field(tensor))
    streamed = {writer.field(tensor): STORAGE_TYPES[tensor.dtype or ""] for tensor in loads.values()}
    lines = writer.lines(scalar for scalar in needed_for([last]) if scalar not in loads)
    return Chain(tuple(lines), writer.name(last), str(STORAGE_TYPES[last.dtype or ""]), streamed)

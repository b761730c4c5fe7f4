"""A stage, and the builder with which a family describes one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from autotune.digest import digest
from autotune.ir.graph import Graph, Op, Value, counts_a_batch, leaves_of
from autotune.ir.loops.index import Place
from autotune.ir.loops.passes import Writer
from autotune.ir.pointwise import FLOATS
from autotune.ir.sizes import Expression, Size, symbols_in

PRODUCTS = (0,)  # the layer of every matrix product: one switch of PyTorch's decides how they all round


@dataclass(frozen=True)
class Stage:
    """One template with its fused neighbours. The mappings are keyed by fields of `Arguments`."""

    template: str
    ops: tuple[Op, ...]
    inputs: Mapping[str, Value]
    updated: tuple[str, ...]  # inputs that the kernels write to
    outputs: Mapping[str, Value]
    sizes: Mapping[str, Expression]
    flags: Mapping[str, int]  # may differ between training and eval for one build
    symbols: tuple[str, ...]  # the graph's run-time sizes that shapes and `sizes` mention
    parameters: Mapping[str, Any]  # for the template and its knobs
    launches: int  # of its first variant
    layer: tuple[int, ...] | None = None  # the weight shape by which the reference's arithmetic is looked up
    restrided: tuple[str, ...] = ()  # outputs that are copied into their traced strides after the launch
    recomputed: tuple[Op, ...] = ()  # those of its operations that others need too, such as a mask's
    in_place: Mapping[str, str] = field(default_factory=dict)  # outputs that are updated inputs, with those

    @property
    def output(self) -> Value:
        return self.outputs["out"]

    @property
    def dtype(self) -> str:
        """The type of the main tensor: the first of the inputs, or else of the outputs, that holds floats."""
        tensors = (*self.inputs.values(), *self.outputs.values())
        return next((value.dtype for value in tensors if value.dtype in FLOATS), "float32")

    @property
    def op_names(self) -> list[str]:
        return [op.name for op in self.ops if not counts_a_batch(op) and op.name != "getitem"]

    @cached_property
    def key(self) -> str:
        """A digest that is equal for stages that one kernel serves."""
        tensors = [(name, value.shape, value.dtype) for name, value in {**self.inputs, **self.outputs}.items()]
        # Sizes that only PyTorch's version needs are parameters of the kernel's function too.
        used = symbols_in([*(size for _, shape, _ in tensors for size in shape), *self.sizes.values()])
        unused = [name for name in self.symbols if name not in used]
        strides = [self.outputs[name].strides for name in self.restrided]
        return digest(self.template, tensors, dict(self.sizes), dict(self.parameters), *unused, *strides)


class StageBuilder:
    def __init__(self, template: str, graph: Graph) -> None:
        self.template, self.graph = template, graph
        self.flags: dict[str, int] = {}
        self._inputs: dict[str, Value] = {}
        self._updated: list[str] = []
        self._overwritten: dict[Value, str] = {}
        self._sizes: dict[Expression, str] = {}

    def tensor(self, name: str, value: Value, *, updated: bool = False) -> None:
        """Makes `args.<name>` point at the tensor, dense and 16-byte aligned."""
        self._inputs[name] = value
        self._updated += [name] * updated

    def write_in_place(self, op: Op) -> str:
        """Makes the operation's result, which has to be an output, the operand that it writes to. Names the field."""
        name = self._overwritten[op.result] = f"buffer{len(self._updated)}"
        self.tensor(name, op.operands[0], updated=True)
        return name

    def size(self, size: Size) -> str:
        """A size in C++: a literal, or a field that is filled in at run time."""
        if isinstance(size, int):
            return str(size)
        name = size.name if size.name and size.name.isascii() else f"size{len(self._sizes)}"
        return f"args.{self._sizes.setdefault(size, name)}"

    def offset(self, place: Place) -> str:
        """The offset of an element in its tensor, in C++."""
        return place.offset.text(self.size)  # type: ignore[arg-type]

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
        """The finished stage. Without `outputs`, it makes the result of its last operation."""
        fields = _output_fields(outputs or [ops[-1].result])
        tensors = [*self._inputs.values(), *fields.values(), *(value for op in ops for value in op.operands)]
        # PyTorch's version of the stage gets the same parameters, and may spell sizes out.
        spelled = leaves_of([op.arguments for op in ops])
        symbols = self.graph.sizes_in([*(size for value in tensors for size in value.shape), *self._sizes, *spelled])
        return Stage(
            template=self.template,
            ops=tuple(ops),
            inputs=self._inputs,
            updated=tuple(self._updated),
            outputs=fields,
            sizes={name: size for size, name in self._sizes.items()},
            flags=self.flags,
            symbols=tuple(symbols),
            parameters=parameters,
            launches=launches,
            layer=layer,
            restrided=tuple(name for name, it in fields.items() if self.graph.is_live and not it.is_contiguous),
            in_place={name: self._overwritten[it] for name, it in fields.items() if it in self._overwritten},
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

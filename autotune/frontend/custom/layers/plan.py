"""A replaced layer in a live plan. It is one operation while the families choose theirs, and then a stage."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import fx

from autotune.frontend.custom.binding import Signature, custom_stage
from autotune.frontend.custom.layers.operator import LAYER, PASSES, Names
from autotune.frontend.custom.layers.tracing import traced
from autotune.fusion.cover import Cover
from autotune.fusion.stage import Stage
from autotune.ir.graph import AsTraced, Graph, Op, Value, map_leaves
from autotune.ir.reader import Reader


@dataclass(frozen=True, eq=False, kw_only=True)
class LayerOp(Op):
    inner: AsTraced  # PyTorch's operations for it
    names: Names


class LayerReader(Reader):
    def __init__(self, inputs: Mapping[str, Any], state: Mapping[str, fx.Node | None]) -> None:
        super().__init__(inputs, state)
        self._traced: dict[str, fx.GraphModule] = {}

    def _op(self, node: Any) -> Op:
        op = super()._op(node)
        if node.target is not LAYER:
            return op
        key, *operands = fx.map_arg(node.args, lambda each: each.meta["val"])
        layouts = repr([key, [(fake.shape, fake.stride()) for fake in operands[0]], operands[1]])
        if layouts not in self._traced:  # with this graph's own sizes and strides
            self._traced[layouts] = traced(PASSES[key].module, [*operands[0], *operands[1]])
        graph, inner = self._traced[layouts].graph, copy.copy(self)
        given = [*op.arguments["tensors"], *op.arguments["sizes"]]
        inner._externals = dict(zip(graph.find_nodes(op="placeholder"), given, strict=True))
        inner._reserved = self._taken
        ops, outputs = inner.read(graph)
        self._taken = inner._taken
        ops = tuple(replace(each, module=op.module, line=op.line) for each in ops)
        return LayerOp(**vars(op), inner=AsTraced(ops, outputs), names=PASSES[key].names)


def as_the_model_has_it(graph: Graph) -> Graph:
    """With the layers' own operations as the reference of the whole."""
    ops = tuple(op for step in _written_out(graph.as_traced.ops) for op in _ops_of(step))
    return replace(graph, as_traced=replace(graph.as_traced, ops=ops))


def with_layers(cover: Cover) -> Cover:
    """Raises InputError for a mistake in a template."""
    if not any(isinstance(op, LayerOp) for op in cover.graph.ops):
        return cover
    ops = tuple(op for step in _written_out(cover.graph.ops) for op in _ops_of(step))
    graph = replace(cover.graph, ops=ops)
    steps = tuple(_stage(step, graph) if isinstance(step, LayerOp) else step for step in _written_out(cover.steps))
    own = {it.key: it.parameters["custom"] for it in steps if isinstance(it, Stage) and it.template == "custom"}
    for kernel in own.values():
        kernel.checked_space()
    return Cover(graph, steps)


def stored_templates(graph: Graph) -> dict[str, Any]:
    """The templates that the graph uses, by the names of their layers."""
    used = {op.names.layer: op.names.template for op in graph.ops if isinstance(op, LayerOp)}
    return {name: replace(it, path=Path(it.path.name), is_backward=False).stored() for name, it in used.items()}


def _ops_of(step: Any) -> Sequence[Op]:
    return step.inner.ops if isinstance(step, LayerOp) else [step]


def _written_out(steps: Sequence[Stage | Op]) -> Iterator[Stage | Op]:
    """Drops each `getitem` of a layer's results, and gives its name to the operation inside that makes the result."""
    layers = {step.result: step for step in steps if isinstance(step, LayerOp)}
    picks = [it for it in steps if isinstance(it, Op) and it.name == "getitem" and it.arguments["0"] in layers]
    names = {layers[it.arguments["0"]].inner.outputs[it.arguments["1"]]: it.result for it in picks}

    def renamed(nested: Any) -> Any:
        return map_leaves(Value, lambda value: names.get(value, value), nested)

    for step in steps:
        if isinstance(step, LayerOp):
            ops = (replace(op, result=renamed(op.result), arguments=renamed(op.arguments)) for op in step.inner.ops)
            yield replace(step, inner=AsTraced(tuple(ops), renamed(step.inner.outputs)))
        elif not any(step is each for each in picks):
            yield step


def _stage(op: LayerOp, graph: Graph) -> Stage:
    names, tensors = op.names, op.arguments["tensors"]
    signature = Signature(
        inputs={name: tensors[at] for name, at in names.tensors.items()},
        outputs=dict(zip(names.outputs, op.inner.outputs, strict=True)),
        numbers=names.numbers,
        training=bool(names.numbers.get("training")),
        sizes={name: op.arguments["sizes"][at] for name, at in names.sizes.items()},
        element=names.element,
    )
    return custom_stage(names.template, graph, op.inner.ops, signature)

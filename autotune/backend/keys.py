"""What a graph and a stage compute, as digests by which a bundle knows them.

They leave out the names in a graph, its printed form, the GPU's number and every version. They are part of the
bundle's format: after any change to them, the bundles that users have would lack their graphs.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from autotune.digest import digest
from autotune.fusion.stage import Stage
from autotune.ir.graph import Value, map_leaves


def graph_key(module: fx.GraphModule) -> str:
    return digest(*_Description().of_graph(module))


def step_key(graphs: Sequence[fx.GraphModule]) -> str:
    """Of a training step, before and after its rewrites."""
    return digest(*map(graph_key, graphs))


def stage_key(stage: Stage) -> str:
    """A kernel's arguments, and the operations that the gate compared it with.

    `stage.key` alone would not do: a later template may read the same parameters in another way.
    """
    names = {value.name: field for field, value in stage.inputs.items()}
    names |= {op.result.name: str(at) for at, op in enumerate(stage.ops)}

    def named(value: Value) -> object:
        return names.get(value.name) or (value.shape, value.dtype, value.constant)

    ops = [(op.function, map_leaves(Value, named, dict(op.arguments)), op.widens) for op in stage.ops]
    inputs = [(named(value), value.is_contiguous or value.strides) for value in stage.inputs.values()]
    outputs = list(map(named, stage.outputs.values()))
    return digest(stage.key, ops, inputs, outputs, stage.updated, dict(stage.in_place), dict(stage.flags))


class _Description:
    """Nodes and symbols are numbered in the order in which they come."""

    def __init__(self) -> None:
        self._nodes: dict[fx.Node, int] = {}
        self._symbols: dict[Any, Any] = {}
        self._expressions: dict[Any, str] = {}

    def of_graph(self, module: fx.GraphModule) -> Iterator[str]:
        for node in module.graph.nodes:
            self._nodes[node] = len(self._nodes)
            target: Any = "" if node.op == "placeholder" else node.target
            if node.op in ("get_attr", "call_module"):
                target = _constant(fx.graph_module._get_attr(module, target))
            marks = [mark for mark in ("is_static", "widens") if node.meta.get(mark)]
            result = None if node.op == "output" else node.meta.get("val")
            yield f"{node.op} {self._text([target, _arguments(node), result, marks])}"

    def _text(self, given: Any) -> str:
        if isinstance(given, fx.Node):
            return f"%{self._nodes[given]}"
        if isinstance(given, list | tuple):
            return f"[{','.join(map(self._text, given))}]"
        if isinstance(given, dict):
            return "{" + self._text(list(given.items())) + "}"
        if isinstance(given, slice):
            return "slice" + self._text([given.start, given.stop, given.step])
        if isinstance(given, torch.Tensor):
            layout = (given.stride(), given.storage_offset()) if given.layout == torch.strided else given.layout
            return "tensor" + self._text([given.dtype, given.device, given.shape, layout])
        if isinstance(given, torch.SymInt | torch.SymFloat | torch.SymBool):
            return self._expression(given.node.expr)
        if isinstance(given, torch.device):
            return given.type
        if isinstance(given, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
            return str(given)
        return fx.node._get_qualified_name(given) if callable(given) and hasattr(given, "__name__") else repr(given)

    def _expression(self, expression: Any) -> str:
        if expression not in self._expressions:
            for symbol in sorted(expression.free_symbols - self._symbols.keys(), key=str):
                self._symbols[symbol] = sympy.Symbol(f"s{len(self._symbols)}", **symbol.assumptions0)
            self._expressions[expression] = str(expression.xreplace(self._symbols))
        return self._expressions[expression]


def _arguments(node: fx.Node) -> object:
    """An operator's go by their names, less those at their defaults, which a trace may or may not spell out."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.args, dict(node.kwargs)
    schema = node.target._schema.arguments
    given = dict(zip((each.name for each in schema), node.args, strict=False)) | node.kwargs
    defaults = {each.name: repr(each.default_value) for each in schema if each.has_default_value()}

    def is_default(name: str) -> bool:
        return name in defaults and not isinstance(given[name], fx.Node) and repr(given[name]) == defaults[name]

    return {name: given[name] for name in sorted(given) if not is_default(name)}


def _constant(attribute: object) -> object:
    """Only a 0-d tensor's value is ever compiled in."""
    if isinstance(attribute, fx.GraphModule):
        return graph_key(attribute)
    if isinstance(attribute, torch.Tensor):
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            is_literal = not attribute.dim() and type(attribute) is torch.Tensor and not attribute.is_meta
            return attribute, attribute.item() if is_literal else None
    return repr(attribute)

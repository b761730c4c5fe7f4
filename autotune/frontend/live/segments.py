"""Cutting a graph into segments that the core can take, around the nodes that only the user's process can run.

Those are custom operators and collectives, operators with graphs of their own, whatever has a size that depends on
data, and whatever is on another device.
"""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.graph import CodeGen, _BoxedCodeGen

from autotune.frontend.custom.layers.operator import LAYER, run_in_pytorch
from autotune.ir.graph import leaves_of
from autotune.ir.nodes import can_draw, updated_by, written_by
from autotune.ir.recorder import SYMBOLIC
from autotune.runtime.attention import backward_by_cudnn

# It takes its arguments as one list, which it may empty: a caller's references would keep saved tensors alive.
Boxed = Callable[[list[Any]], Any]
Compiler = Callable[[fx.GraphModule, torch.device], Boxed]
_LIFT = torch.ops.aten.lift_fresh_copy.default
_CALLED_INSTEAD: dict[Any, Callable[..., Any]] = {
    # A real result may have other strides than its fake one had, as softplus_backward's has.
    torch.ops.aten.view.default: torch.ops.aten.reshape.default,
    torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default: backward_by_cudnn,
    LAYER: run_in_pytorch,  # so that the gate's modes see its operations
}


def with_segments(module: fx.GraphModule, compile_segment: Compiler) -> Boxed:
    """A function like the module, which calls what `compile_segment` makes of each segment."""
    nodes = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
    devices = Counter(tensor.device for node in nodes for tensor in _tensors([node]))
    device = max(devices, key=lambda each: (each.type == "cuda", devices[each]), default=None)
    if device is None or device.type not in ("cuda", "cpu"):
        return in_pytorch(module)
    foreign: set[fx.Node] = set()
    for node in nodes:
        if (node.target is operator.getitem and node.args[0] in foreign) or not _suits(node, device):
            foreign.add(node)

    def compiled(segment: fx.GraphModule) -> Boxed:
        """The gate takes its device from a tensor that is given, and has nothing to vary without one."""
        is_given_tensors = _tensors(segment.graph.find_nodes(op="placeholder"))
        return compile_segment(segment, device) if is_given_tensors else in_pytorch(segment)

    if not foreign and all(_suits(node, device) for node in module.graph.find_nodes(op="placeholder")):
        return compiled(module)
    return _joined(module, _cut(nodes, foreign), compiled)


def in_pytorch(module: fx.GraphModule) -> Boxed:
    def retarget(node: fx.Node) -> None:
        node.target = _CALLED_INSTEAD.get(node.target, node.target)

    return edited_copy(module, retarget, _BoxedCodeGen).forward


def edited_copy(
    module: fx.GraphModule, edit: Callable[[fx.Node], None], codegen: type[CodeGen] = CodeGen
) -> fx.GraphModule:
    """The edit also reaches the graphs that it holds, such as a checkpoint's or a branch of `torch.cond`."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        edit(node)
    graph.set_codegen(codegen())
    copy = fx.GraphModule(module, graph)
    copy.meta = module.meta
    for name, part in list(copy.named_children()):
        if isinstance(part, fx.GraphModule):
            setattr(copy, name, edited_copy(part, edit))
    return copy


def extracted(
    module: fx.GraphModule, inputs: Sequence[fx.Node], nodes: Iterable[fx.Node], outputs: Any
) -> fx.GraphModule:
    """Those nodes of the module, as a module of their own."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = dict(node.meta)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.map_arg(outputs, copies.__getitem__))
    return fx.GraphModule(module, graph)


def is_pure(node: fx.Node) -> bool:
    """Whether it may run at any time after its operands are there."""
    is_known = node.op == "get_attr" or node.target is operator.getitem or str(node.target).startswith("aten.")
    return is_known and bool(_tensors([node])) and not (can_draw(node) or written_by(node) or updated_by(node))


def _suits(node: fx.Node, device: torch.device) -> bool:
    values = list(leaves_of([each.meta.get("val") for each in (node, *node.all_input_nodes)]))
    if any(free_unbacked_symbols(each) for each in values if isinstance(each, (torch.Tensor, *SYMBOLIC))):
        return False
    if isinstance(node.meta.get("val"), SYMBOLIC):
        return True
    results, operands = _tensors([node]), _tensors(node.all_input_nodes)
    if not results or not all(map(_is_plain, (*results, *operands))):
        return False
    # PyTorch lets a 0-d CPU tensor meet any other.
    is_here = all(each.device == device or (each.is_cpu and not each.dim()) for each in operands)
    is_aten = node.target in (operator.getitem, LAYER) or str(node.target).startswith("aten.")
    is_here &= all(each.device == device for each in results)
    if node.op == "placeholder":
        return is_here or (results[0].is_cpu and not results[0].dim())
    return (is_aten and is_here) or _is_literal(node, device)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values are those in its memory. `z.conj().imag` has the opposite ones."""
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_neg() or tensor.is_conj())


def _is_literal(node: fx.Node, device: torch.device) -> bool:
    """Whether it is a 0-d constant that only operators on the device read. Its value is then compiled in."""
    is_constant = node.op == "get_attr" or (node.target is _LIFT and node.all_input_nodes[0].op == "get_attr")
    readers = (_is_literal(user, device) if user.target is _LIFT else _suits(user, device) for user in node.users)
    return is_constant and not node.meta["val"].dim() and all(readers)


def _cut(nodes: Sequence[fx.Node], foreign: set[fx.Node]) -> list[fx.Node | list[fx.Node]]:
    """The foreign nodes and the segments, in an order that can run."""
    steps: list[fx.Node | list[fx.Node]] = []
    segment: dict[fx.Node, None] = {}
    for node in nodes:
        # After a cut, operands may share memory without a segment's knowing.
        is_foreign = node in foreign or (bool(written_by(node)) and any(isinstance(step, list) for step in steps))
        if not is_foreign:
            segment[node] = None
            continue
        if segment and not (is_pure(node) and segment.keys().isdisjoint(node.all_input_nodes)):
            steps.append(list(segment))
            segment = {}
        steps.append(node)
    return [*steps, list(segment)] if segment else steps


def _joined(
    module: fx.GraphModule, steps: Sequence[fx.Node | list[fx.Node]], compile_segment: Callable[[fx.GraphModule], Any]
) -> Boxed:
    graph, placeholders = fx.Graph(), module.graph.find_nodes(op="placeholder")
    copies = {node: graph.node_copy(node) for node in placeholders}
    sizes = [node for node in placeholders if isinstance(node.meta.get("val"), torch.SymInt)]
    sizes = [node for node in sizes if not free_unbacked_symbols(node.meta["val"])]  # a backward is given those too
    for step in steps:
        if isinstance(step, fx.Node):
            copies[step] = graph.node_copy(step, copies.__getitem__)
            continue
        inside = set(step)
        operands = (each for node in step for each in node.all_input_nodes if each not in inside)
        inputs = list(dict.fromkeys([*sizes, *operands]))
        outputs = [node for node in step if not inside.issuperset(node.users)]
        compiled = _named(compile_segment(extracted(module, inputs, step, outputs)))
        results = graph.call_function(compiled, (graph.call_function(list, ([copies[node] for node in inputs],)),))
        copies |= {node: graph.call_function(operator.getitem, (results, at)) for at, node in enumerate(outputs)}
    graph.node_copy(module.graph.output_node(), copies.__getitem__)
    return in_pytorch(fx.GraphModule(module, graph))


def _named(compiled: Boxed) -> Boxed:
    """torch.fx calls only what has a name."""

    def segment(arguments: list[Any]) -> Any:
        return compiled(arguments)

    return segment


def _tensors(nodes: Iterable[fx.Node]) -> list[torch.Tensor]:
    return [each for each in leaves_of([node.meta.get("val") for node in nodes]) if isinstance(each, torch.Tensor)]

"""Inputs that a forward writes to, such as a moving average or the operand of an activation in place.

PyTorch's partitioner takes each input for saved, so a backward may recompute from one that has changed by then.
"""

from typing import Any

from torch import fx
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput

from autotune.frontend.live.joint_nodes import Builder, is_backward, save
from autotune.ir.fakes import aten
from autotune.ir.graph import leaves_of
from autotune.ir.nodes import storages_of, written_by


def stale_inputs(joint: fx.Graph, backward: fx.Graph) -> list[fx.Node]:
    """Those that the backward reads. One that needs a gradient is written by AOTAutograd, from a result."""
    written = {each for node in joint.nodes if not is_backward(node) for each in written_by(node)}
    inputs, output = joint.find_nodes(op="placeholder"), joint.output_node()
    for result, kind in zip(leaves_of(output.args[0]), output.meta.get("desc", ()), strict=False):
        if isinstance(kind, InputMutationAOTOutput):
            changed = (node for node in inputs if node.meta.get("desc") == kind.mutated_input)
            written |= {
                node for node in changed if storages_of([node]) != storages_of([result])
            }  # not only its strides
    saved = storages_of(backward.find_nodes(op="placeholder"))
    return [node for node in inputs if node in written and storages_of([node]) & saved]


def read_from_copy(placeholder: fx.Node) -> None:
    """The partitioner then saves that copy, or something that follows from it."""
    first = next(node for node in placeholder.graph.nodes if node.op != "placeholder")
    copy = save(Builder(first)(aten.clone.default, placeholder))
    copy.meta["partitioner_tag"] = "is_forward"
    readers: list[Any] = placeholder.replace_all_uses_with(
        copy, lambda user: user is not copy and placeholder not in written_by(user)
    )
    for node in readers:
        if storages_of([node]) & storages_of([placeholder]) and not written_by(node):  # a view, now of the copy
            fakes, keywords = fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
            node.meta["val"] = node.target(*fakes, **keywords)
            readers += node.users

"""Passes that prepare a backward's memory-bound operations for the loops."""

import functools
from typing import Any

import torch
from torch import fx

from autotune.ir.fakes import aten
from autotune.ir.nodes import are_alike, is_view, name_of, owners_in, written_in
from autotune.ir.recorder import rewrite
from autotune.ir.strides import is_contiguous

# PyTorch's decompositions of these are pointwise, and compute in float32 as its kernels do.
_DERIVATIVES = {
    f"{name}_backward"
    for name in """elu hardsigmoid hardswish hardtanh leaky_relu log_sigmoid logit mish softplus glu prelu_kernel
    mse_loss smooth_l1_loss huber_loss binary_cross_entropy soft_margin_loss""".split()
}


def take_derivatives_apart(graph: fx.Graph) -> None:
    for node in [node for node in graph.nodes if name_of(node) in _DERIVATIVES]:
        fake, parts = node.meta["val"], torch._decomp.decomposition_table.get(node.target)
        if parts and torch.is_tensor(fake) and str(node.target).endswith(".default"):
            rewrite(node, functools.partial(_called, parts))


def _called(function: Any, given: dict[str, Any]) -> Any:
    return function(*given.values())


def drop_idle_restriding(graph: fx.Graph) -> None:
    """A global pool restrides its channels_last result along sizes of 1. Its backward then scatters into zeros."""
    node: Any
    for node in graph.find_nodes(op="call_function", target=aten.as_strided_scatter.default):
        zeros, gradient, *layout = node.args
        if name_of(zeros) != "new_zeros" or not _is_of_gradient(node) or not all(_is_reshape(it, gradient) for it in node.users):
            continue
        strides = [each.meta["val"] if isinstance(each, fx.Node) else each for each in layout[1]]
        is_dense = is_contiguous(gradient.meta["val"].new_empty_strided(gradient.meta["val"].shape, strides))
        if is_dense and not any(layout[2:]) and is_contiguous(gradient.meta["val"]):
            for user in list(node.users):
                user.replace_all_uses_with(gradient)
                graph.erase_node(user)
            graph.erase_node(node)


def _is_reshape(node: fx.Node, like: fx.Node) -> bool:
    is_strided = node.target is aten.as_strided.default and not any(node.args[3:])
    return is_strided and are_alike(node, like) and is_contiguous(node.meta["val"])


def sum_columns_early(graph: fx.Graph) -> None:
    """Autograd sums a bias's gradient after the layer's products. Right behind its operand, it can join that loop."""
    written = written_in(owners := owners_in(graph))
    for node in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        moving: list[Any] = [node]
        while is_view(source := moving[0].args[0]) and moving[0].all_input_nodes == [source]:
            moving.insert(0, source)
        is_plain = moving[0].all_input_nodes == [source] and source.op != "placeholder"
        if is_plain and 0 in (node.args[1] or ()) and owners[source] not in written and _is_of_gradient(source):
            for each in reversed(moving):
                source.append(each)


def _is_of_gradient(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"

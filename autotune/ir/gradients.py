"""Passes that prepare a backward's memory-bound operations for the loops."""

import functools
from typing import Any

import torch
from torch import fx

from autotune.ir.fakes import aten
from autotune.ir.nodes import is_view, name_of, owners_in, written_in
from autotune.ir.recorder import rewrite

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

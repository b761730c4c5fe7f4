"""Passes that prepare a backward's memory-bound operations for the loops."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from autotune.ir.by_row import MEAN
from autotune.ir.fakes import aten
from autotune.ir.nodes import arguments_of, is_of_backward, is_view, name_of, owners_in, shape_of, written_in
from autotune.ir.recorder import rewrite
from autotune.ir.strides import is_contiguous

# PyTorch's decompositions of these are pointwise, and compute in float32 as its kernels do.
_DERIVATIVES = re.compile(
    r"(elu|hardsigmoid|hardswish|hardtanh|leaky_relu|log_sigmoid|logit|mish|softplus|glu"
    r"|(mse|smooth_l1|huber|soft_margin)_loss|binary_cross_entropy)_backward"
)
_PRODUCT = re.compile(r"conv|^linear$|matmul|mm$")
MOST_PAIRS = 1 << 23  # of a row and an index. Each row searches the indices, and for more PyTorch's sort is faster.


def take_derivatives_apart(graph: fx.Graph) -> None:
    own: dict[str, Callable[..., Any]] = {"smooth_l1_loss_backward": _smooth_l1_backward}
    if torch.__version__ < "2.16":
        own["logit_backward"] = _logit_backward
    for node in [node for node in graph.nodes if _DERIVATIVES.fullmatch(name_of(node))]:
        fake, parts = node.meta["val"], own.get(name_of(node)) or torch._decomp.decomposition_table.get(node.target)
        if parts and torch.is_tensor(fake) and str(node.target).endswith(".default"):
            rewrite(node, functools.partial(_called, parts))


def _smooth_l1_backward(gradient: Any, x: Any, target: Any, reduction: int, beta: float) -> Any:
    """PyTorch's decomposition takes the sign of a NaN, which is 0, and so hides it from a GradScaler."""
    wide = torch.promote_types(dtype := torch.result_type(x, target), torch.float32)
    slope = ((x.to(wide) - target.to(wide)) / beta).clamp(-1, 1)
    return (slope * gradient.to(wide) / (x.numel() if reduction == MEAN else 1)).to(dtype)


def _logit_backward(gradient: Any, x: Any, eps: float | None) -> Any:
    """PyTorch's decomposition takes a NaN for a clamped value, which its kernel does only from 2.16 on."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    low, outside = (0.0, torch.nan) if eps is None or eps < 0 else (eps, 0.0)
    slope = gradient.to(wide.dtype) / (wide * (1 - wide))
    return slope.masked_fill((wide < low) | (wide > 1 - low), outside).to(x.dtype)


def _called(function: Any, given: dict[str, Any]) -> Any:
    return function(*given.values())


def sum_looked_up_rows(graph: fx.Graph) -> None:
    """The backward of `table[indices]` is an embedding's, once negative indices count from the front."""

    def as_embedding(given: dict[str, Any]) -> Any:
        rows = given["self"].shape[0]
        return aten.embedding_dense_backward(given["values"], given["indices"][0].remainder(rows), rows, -1, False)

    node: Any
    for node in filter(is_of_backward, graph.find_nodes(op="call_function", target=aten.index_put.default)):
        zeros, indices, values, accumulates = arguments_of(node).values()
        if accumulates and zeros.target is aten.new_zeros.default and len(indices) == 1 and len(shape_of(node)) == 2:
            is_of_rows = shape_of(values) == [*shape_of(indices[0]), shape_of(node)[1]]
            index, table = indices[0].meta["val"], node.meta["val"]
            is_plain = index.dtype == torch.int64 and index.device == table.device and table.is_floating_point()
            pairs = table.shape[0] * index.numel()
            if is_of_rows and is_plain and isinstance(pairs, int) and pairs <= MOST_PAIRS:
                rewrite(node, as_embedding)


def drop_idle_restriding(graph: fx.Graph) -> None:
    """A global pool restrides its channels_last result along sizes of 1. Its backward then scatters into zeros."""
    zeros: Any
    for zeros in filter(is_of_backward, graph.find_nodes(op="call_function", target=aten.new_zeros.default)):
        scatters = [each for each in zeros.users if each.target is aten.as_strided_scatter.default]
        views: list[Any] = [user for each in (zeros, *scatters) for user in each.users if user not in scatters]
        layouts = {str(each.args[1:]) for each in views if _is_reshape(each) and each.args[0] is zeros}
        if all(map(_is_reshape, views)) and all(it.args[0] is zeros and str(it.args[2:]) in layouts for it in scatters):
            for view in views:
                view.target, view.args = aten.view.default, view.args[:2]
            for scatter in scatters:
                scatter.target, scatter.args = aten.reshape.default, (scatter.args[1], zeros.args[1])
                scatter.meta["is_view"] = True


def _is_reshape(node: Any) -> bool:
    if node.target is not aten.as_strided.default or any(node.args[3:]) or node.kwargs:
        return False
    return is_contiguous(fake := node.meta["val"]) and str(fake.numel()) == str(node.args[0].meta["val"].numel())


def sum_columns_early(graph: fx.Graph) -> None:
    """Autograd sums a bias's gradient after the layer's products. Before them, it can join the loop of its operand."""
    written = written_in(owners := owners_in(graph))
    for node in filter(is_of_backward, graph.find_nodes(op="call_function", target=aten.sum.dim_IntList)):
        moving: list[Any] = [node]
        while is_view(source := moving[0].args[0]) and moving[0].all_input_nodes == [source]:
            moving.insert(0, source)
        is_plain = moving[0].all_input_nodes == [source] and source.op != "placeholder"
        if is_plain and 0 in (node.args[1] or ()) and owners[source] not in written:
            first = min(_products_of(source), default=node)
            for each in [each for each in moving if each > first]:
                first.prepend(each)


def _products_of(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _products_of(user) if is_view(user) else [user] * bool(_PRODUCT.search(name_of(user)))

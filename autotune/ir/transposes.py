"""Passes over tensors whose last dimension is not the innermost in memory. Kernels read those slowly."""

import functools
from typing import Any

import torch
from torch import fx

from autotune.ir.fakes import aten
from autotune.ir.memory_order import inverse, is_pointwise
from autotune.ir.nodes import arguments_of, can_draw, is_view, name_of, owners_in, written_by, written_in
from autotune.ir.recorder import insert, rewrite
from autotune.ir.sharing import has_few_rows
from autotune.ir.strides import depends_on_strides, is_contiguous, memory_order

_NORM = aten.layer_norm.default  # its result is contiguous, whatever it is given


def untranspose_residuals(graph: fx.Graph) -> None:
    """A sum has the strides of its first operand. So after a convolution's tokens, all layers' sums are transposed.

    From the first that a norm reads, they become contiguous. A reader that could tell gets a copy.
    """
    if depends_on_strides(graph):
        return
    written = written_in(owners := owners_in(graph))
    changed: dict[fx.Node, list[int]] = {}  # with the order that each had
    contiguous = functools.cache(_contiguous)
    with_traced_strides = functools.cache(lambda node: _in_order(node, changed[node]))
    for node in list(graph.nodes):
        operands = [each for each in node.all_input_nodes if torch.is_tensor(each.meta.get("val"))]
        order = _transposed_order(node)
        is_free = written.isdisjoint(owners.get(each) for each in (node, *operands))
        is_plain = is_pointwise(node) and not (is_view(node) or can_draw(node) or "memory_format" in node.kwargs)
        is_wanted = any(each in changed for each in operands) or any(it.target is _NORM for it in node.users)
        if order and is_free and is_plain and is_wanted:
            changed[node] = order
            node.meta["val"] = node.meta["val"].new_empty(node.meta["val"].shape)
            for each in operands:
                if not is_contiguous(each.meta["val"]):
                    for reader in [node, *(it for it in each.users if it.target is _NORM)]:
                        reader.replace_input_with(each, contiguous(each))
        elif node.target is not _NORM:
            for each in filter(changed.__contains__, operands):
                node.replace_input_with(each, with_traced_strides(each))


def transpose_products(graph: fx.Graph) -> None:
    """`x + linear(y).mT`, with which tokens are mixed, is the weights times `y.mT`. The sum is then its epilogue."""

    def transposed(given: dict[str, Any]) -> Any:
        weights, bias = given["weight"].expand(given["input"].shape[0], -1, -1), given["bias"]
        rows = given["input"].transpose(1, 2)
        return (weights.bmm(rows) if bias is None else bias.unsqueeze(1).baddbmm(weights, rows)).transpose(1, 2)

    for node in graph.find_nodes(op="call_function", target=aten.linear.default):
        view = next(iter(node.users), None) if len(node.users) == 1 else None
        is_wanted = view and _swaps_last_two(view) and all(map(_makes_rows, view.users))
        if view and is_wanted and node.meta["val"].element_size() == 2 and not has_few_rows(node.args[0]):
            view.replace_all_uses_with(rewrite(node, transposed).all_input_nodes[0])


def swap_factors(graph: fx.Graph) -> None:
    """`(a @ b).mT - c` is `b.mT @ a.mT - c`, whose pointwise work is an epilogue."""
    written = written_in(owners := owners_in(graph))
    for node in graph.find_nodes(op="call_function", target=aten.matmul.default):
        view = next(iter(node.users)) if len(node.users) == 1 else None
        is_batched = all(each.meta["val"].dim() == 3 for each in node.all_input_nodes)
        if view and is_batched and _swaps_last_two(view) and owners[node] not in written:
            is_wanted = all(is_pointwise(it) and not (is_view(it) or can_draw(it)) for it in view.users)
            if is_wanted and not depends_on_strides(graph):
                swapped = rewrite(
                    node, lambda given: (given["other"].transpose(1, 2) @ given["self"].transpose(1, 2)).transpose(1, 2)
                )
                view.replace_all_uses_with(swapped.all_input_nodes[0])


def lay_out_biases(graph: fx.Graph) -> None:
    """A table of relative positions gives the heads innermost. Attention wants each head's keys side by side.

    The second copy keeps the traced strides for PyTorch. A kernel reads through it, and so reads the first.
    """
    for node in graph.find_nodes(op="call_function", target=aten.permute.default):
        order = _transposed_order(node)
        if order and name_of(node.args[0]) in ("embedding", "index") and _is_added_to_scores(node):
            readers = list(node.users)
            copy = _in_order(_contiguous(node), order)
            for reader in readers:
                reader.replace_input_with(node, copy)


def _transposed_order(node: fx.Node) -> list[int] | None:
    order = memory_order(node.meta.get("val"))
    return order if order and order[-1] != len(order) - 1 else None


def _swaps_last_two(view: Any) -> bool:
    if name_of(view) not in ("transpose", "permute") or _transposed_order(view) != [0, 2, 1]:
        return False
    dims = view.args[1] if name_of(view) == "permute" else view.args[1:]
    return [dim % 3 for dim in dims] in ([0, 2, 1], [1, 2], [2, 1])


def _makes_rows(node: fx.Node) -> bool:
    return is_pointwise(node) and is_contiguous(node.meta["val"]) and not (is_view(node) or written_by(node))


def _is_added_to_scores(node: fx.Node, steps: int = 6) -> bool:
    def leads_there(user: fx.Node) -> bool:
        if name_of(user) in ("scaled_dot_product_attention", "softmax"):
            return name_of(user) == "softmax" or arguments_of(user)["attn_mask"] is node
        is_copy = name_of(user) in ("clone", "contiguous")
        return (
            bool(steps)
            and (is_view(user) or is_pointwise(user))
            and not is_copy
            and _is_added_to_scores(user, steps - 1)
        )

    return any(map(leads_there, node.users))


def _contiguous(node: fx.Node) -> fx.Node:
    return insert(node, lambda x: x.clone(memory_format=torch.contiguous_format))


def _in_order(node: fx.Node, order: list[int]) -> fx.Node:
    return insert(node, lambda x: x.permute(order).clone(memory_format=torch.contiguous_format).permute(inverse(order)))

"""Kernels take and give contiguous tensors. A channels_last one is contiguous too, with its dimensions in memory order.

This pass makes operations work on that contiguous tensor, and permutes their results back. Those permutations cancel
in the loop IR, so PyTorch and our kernels can take turns without a copy.
"""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from autotune.ir.fakes import aten
from autotune.ir.graph import FUSED_ATTENTION
from autotune.ir.limits import groups_fill_packs
from autotune.ir.loops.lowering import RULES
from autotune.ir.nodes import (
    arguments_of,
    can_draw,
    is_tagged_pointwise,
    is_view,
    name_of,
    origin_of,
    owners_in,
    shape_of,
    written_by,
    written_in,
)
from autotune.ir.strides import is_contiguous, memory_order

Order = Sequence[int]  # of a tensor's dimensions in memory, the outermost first
_UNTAGGED = ("to", "to_copy", "clone", "contiguous", "hardswish", "leaky_relu")  # pointwise all the same
_WINDOW = re.compile(r"(?:conv|(?:adaptive_)?(?:max|avg)_pool)([123])d")
_READS_NO_VIEW = re.compile(r"conv|pool(?!2d_with_indices|2d_backward)|^output$")  # they would only meet two more views


def into_memory_order(graph: fx.Graph) -> None:
    owners = owners_in(graph)
    written = written_in(owners)
    for node in list(graph.nodes):
        _cancel_permutations(node)
        taker = _taker_of_channels(node)
        order = channels_last(node) if taker or _convolves_one_pixel(node) else memory_order(node.meta.get("val"))
        if order is None or is_view(node) or written_by(node) or owners[node] in written or can_draw(node):
            continue
        with graph.inserting_before(node.next):
            build = _Builder(node)
            rewrite = _rewrite_of(node)
            if taker:
                _between_permutations(build, taker, node, order)
            elif base := rewrite and rewrite(build, node, order):
                node.replace_all_uses_with(build.permuted_back(base, order))
                graph.erase_node(node)
            elif readers := [each for each in node.users if _stores_in_memory_order(node) or not _reads_no_view(each)]:
                build.show_order(node, order, readers)


class _Builder:
    """Adds nodes that have the origin of the one that they replace."""

    def __init__(self, node: fx.Node) -> None:
        self._graph, self._origin = node.graph, origin_of(node)

    def call(self, target: Any, args: Sequence[Any], fake: Any, kwargs: Any = None) -> fx.Node:
        node = self._graph.call_function(target, tuple(args), kwargs)
        node.meta |= {**self._origin, "val": fake, "is_as_written": True}
        return node

    def view(self, target: Any, source: fx.Node, *args: Any) -> fx.Node:
        sizes = fx.node.map_aggregate(args, self._size)
        return self.call(target, (source, *sizes), target(source.meta["val"], *args))

    def permuted(self, source: Any, order: Order) -> fx.Node:
        """The operand in that order, with the leading dimensions that broadcasting would give it."""
        if source.meta.get("permuted_back_from") == list(order):
            return source.args[0]  # type: ignore[no-any-return]
        while source.meta["val"].dim() < len(order):
            source = self.view(aten.unsqueeze.default, source, 0)
        return self.view(aten.permute.default, source, list(order))

    def permuted_back(self, base: fx.Node, order: Order) -> fx.Node:
        view = self.view(aten.permute.default, base, inverse(order))
        view.meta["permuted_back_from"] = list(order)
        return view

    def show_order(self, node: fx.Node, order: Order, readers: Sequence[fx.Node]) -> None:
        """Those readers get the node's result through its contiguous view."""
        view = self.permuted_back(self.permuted(node, order), order)
        for reader in readers:
            reader.replace_input_with(node, view)

    def contiguous(self, source: fx.Node) -> fx.Node:
        if is_contiguous(fake := source.meta["val"]):
            return source
        layout = {"memory_format": torch.contiguous_format}
        return self.call(aten.clone.default, (source,), fake.clone(**layout), layout)

    def _size(self, size: Any) -> Any:
        return self.call(int, (), size) if isinstance(size, torch.SymInt) else size


def channels_last(node: fx.Node) -> list[int]:
    return [0, *range(2, node.meta["val"].dim()), 1]


def inverse(order: Order) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


def is_pointwise(node: Any) -> bool:
    return is_tagged_pointwise(node) or name_of(node) in _UNTAGGED


def _convolves_one_pixel(node: Any) -> bool:
    """As squeeze-and-excitation does, or a classifier. A result of one pixel is in either layout."""
    is_one = node.target is aten.conv2d.default and shape_of(node)[2:] == ["1", "1"]
    x = node.args[0] if is_one else None
    return bool(x and (shape_of(x)[2:] == ["1", "1"] or memory_order(x.meta["val"]) == channels_last(node)))


def _cancel_permutations(node: Any) -> None:
    """A model may itself go back to memory order, as ConvNeXt does for its norms."""
    if node.target is aten.permute.default and node.args[0].meta.get("permuted_back_from") == list(node.args[1]):
        node.replace_all_uses_with(node.args[0].args[0])


def _taker_of_channels(node: Any) -> Any:
    """If the node is the channels_last result of a pool or a depthwise convolution, the node that takes its input."""
    maker = node.args[0] if node.target is operator.getitem and node.args[1] == 0 else node
    found = _WINDOW.fullmatch(name_of(maker))
    if not found or not isinstance(node.meta.get("val"), torch.Tensor) or node.meta["val"].dim() != int(found[1]) + 2:
        return None
    x, given = maker.args[0], arguments_of(maker)
    if "weight" in given and (shape_of(given["weight"])[1] != "1" or given["groups"] == 1):
        return None
    is_innermost = is_contiguous(node.meta["val"].permute(channels_last(node)))
    if not is_innermost or (is_contiguous(node.meta["val"]) and memory_order(x.meta["val"]) != channels_last(node)):
        return None
    return x if _is_padding_of_convolution(x) else maker


def _is_padding_of_convolution(node: Any) -> bool:
    """Whether a convolution can take it over."""
    readers = [name_of(user) for user in node.users]
    return node.target is aten.constant_pad_nd.default and not arguments_of(node)["value"] and readers == ["conv2d"]


def _between_permutations(build: _Builder, taker: Any, node: fx.Node, order: Order) -> None:
    """No operator has its channels last. So this one stays, between two views that its family takes into the stage."""
    build.show_order(node, order, list(node.users))
    with node.graph.inserting_before(taker):
        taker.update_arg(0, build.permuted_back(build.permuted(taker.args[0], order), order))


def _rewrite_of(node: Any) -> Callable[[_Builder, Any, Order], fx.Node | None] | None:
    """What makes the node's result in memory order, or None where it finds that it cannot."""
    if is_pointwise(node):
        return _pointwise
    return {aten.cat.default: _cat, aten.batch_norm.default: _batch_norm, aten.conv2d.default: _convolution}.get(
        node.target
    )


def _pointwise(build: _Builder, node: Any, order: Order) -> fx.Node:
    def operand(each: Any) -> Any:
        fake = each.meta.get("val")
        return build.permuted(each, order) if isinstance(fake, torch.Tensor) and fake.dim() else each

    args, kwargs = fx.map_arg((node.args, node.kwargs), operand)
    if kwargs.get("memory_format") not in (None, torch.preserve_format):
        kwargs = {**kwargs, "memory_format": torch.contiguous_format}
    return build.call(node.target, args, node.meta["val"].permute(order), kwargs)


def _cat(build: _Builder, node: Any, order: Order) -> fx.Node | None:
    pieces, dim = arguments_of(node).values()
    if any(each.meta["val"].dim() != len(order) for each in pieces):
        return None
    arguments = [build.permuted(each, order) for each in pieces], order.index(dim % len(order))
    return build.call(node.target, arguments, node.meta["val"].permute(order))


def _batch_norm(build: _Builder, node: Any, order: Order) -> fx.Node | None:
    """With the channels innermost, it is the norm of a matrix of pixels."""
    x, *others = node.args
    if order[-1] != 1 or not is_contiguous(x.meta["val"].permute(order)):
        return None
    result = node.meta["val"].permute(order)
    pixels = build.view(aten.flatten.using_ints, build.permuted(x, order), 0, -2)
    normed = build.call(node.target, (pixels, *others), result.flatten(0, -2))
    return build.view(aten.view.default, normed, list(result.shape))


def _convolution(build: _Builder, node: Any, order: Order) -> fx.Node | None:
    """With the channels innermost, it is a matrix product. In float32 the two would round differently."""
    x, weight, bias, stride, padding, dilation, groups = arguments_of(node).values()
    is_grouped = groups_fill_packs(weight.meta["val"].shape, groups)
    if not (groups == 1 or is_grouped) or list(order) != [0, 2, 3, 1] or node.meta["val"].element_size() > 2:
        return None
    if groups == 1 and list(weight.meta["val"].shape[2:]) == [1, 1] and not any(padding) and set(stride) == {1}:
        operands = build.permuted(x, order), build.view(aten.flatten.using_ints, weight, 1), bias
        return build.call(aten.linear.default, operands, node.meta["val"].permute(order))
    x, weight = (build.permuted(each, order) for each in (x, weight))
    if is_grouped:  # its kernel reads through no view
        x, weight = map(build.contiguous, (x, weight))
    x, weight = (build.permuted_back(each, order) for each in (x, weight))
    arguments = x, weight, bias, stride, padding, dilation, groups
    return build.permuted(build.call(node.target, arguments, node.meta["val"]), order)


def _stores_in_memory_order(node: fx.Node) -> bool:
    """Whether its kernel can make the contiguous view itself, if a permutation is the node's only reader."""
    maker: Any = node.args[0] if node.target is operator.getitem else node
    is_loop = name_of(maker) in RULES and not _is_padding_of_convolution(node)
    is_fused = bool(FUSED_ATTENTION.fullmatch(str(maker.target)))
    return is_loop or is_fused or node.target is aten.scaled_dot_product_attention.default


def _reads_no_view(node: fx.Node) -> bool:
    return bool(_READS_NO_VIEW.search("output" if node.op == "output" else name_of(node)))

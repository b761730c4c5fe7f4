"""Computing a tensor of a joint graph chunk by chunk along one dimension, through views and pointwise operations."""

import contextlib
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from autotune.ir.fakes import aten
from autotune.ir.memory_order import is_pointwise
from autotune.ir.nodes import arguments_of, can_draw, name_of, origin_of, written_by

RESHAPES = ("view", "unsafe_view", "unsqueeze", "squeeze")
_SPELLS_SIZES = ("view", "unsafe_view", "expand", "slice_backward", "select_backward")  # in its second argument

Dims = dict[fx.Node, int]


def shape(node: Any) -> Any:
    return node.meta["val"].shape


def is_elementwise(node: fx.Node) -> bool:
    is_plain = torch.is_tensor(node.meta.get("val")) and not (can_draw(node) or written_by(node))
    return is_plain and (is_pointwise(node) or name_of(node) in ("alias", "detach", "expand"))


def operands_along(node: Any, dim: int) -> Dims | None:
    """The operands that run along that dimension of the result, each with its own. None unless it goes one to one."""
    name, given, sizes = name_of(node), arguments_of(node), shape(node)
    if is_elementwise(node) or name == "addmm":
        tensors = [given["self"]] if name == "addmm" else node.all_input_nodes
        dims = {each: dim - len(sizes) + len(shape(each)) for each in tensors if torch.is_tensor(each.meta["val"])}
        found = {each: at for each, at in dims.items() if at >= 0 and _are_equal(shape(each)[at], sizes[dim])}
        return found if name != "addmm" else found | {given["mat2"]: 1} if dim == 1 else None
    if name == "mm":
        return {node.args[dim]: dim} if node.args[0] is not node.args[1] else None
    if name in RESHAPES and node.target is not aten.view.dtype:
        before = shape(node.args[0])
        ends = (at for at in range(len(before)) if _are_equal(math.prod(before[at:]), math.prod(sizes[dim:])))
        return next(({node.args[0]: at} for at in ends if _are_equal(before[at], sizes[dim])), None)
    if name in ("t", "transpose", "permute"):
        order, first, second = list(given.get("dims", range(len(sizes)))), given.get("dim0", 0), given.get("dim1", -1)
        if name != "permute":
            order[first], order[second] = order[second], order[first]
        return {node.args[0]: order[dim] % len(sizes)}
    if name in ("slice", "slice_backward") and given["dim"] % len(sizes) != dim:
        return {node.args[0]: dim}
    return None


def is_one_hot_scatter(node: Any, dim: int) -> bool:
    """Whether it is the backward of a gather of one element a row."""
    if node.target is not aten.scatter_add.default or name_of(node.args[0]) not in ("zeros", "new_zeros"):
        return False
    row = [1 if at == dim else size for at, size in enumerate(shape(node))]
    return node.args[1] % len(row) == dim and all(str(list(shape(each))) == str(row) for each in node.args[2:])


class Builder:
    """Adds nodes at the graph's insertion point, with their fakes and the origin of one node."""

    def __init__(self, origin: fx.Node) -> None:
        self._origin = origin

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self._origin.graph.call_function(target, args, kwargs)
        fakes, keywords = fx.map_arg((args, kwargs), lambda each: each.meta["val"])
        with self._origin.meta["val"].fake_mode, enable_python_dispatcher(), torch._C._DisableAutocast():
            node.meta |= {**origin_of(self._origin), "val": target(*fakes, **keywords)}
        return node


def compute_from_inputs(size: fx.Node, call: Builder) -> None:
    """A run-time size becomes a polynomial of the graph's inputs, so that it needs no tensor to be read from."""
    inputs = {str(node.meta.get("val")): node for node in size.graph.find_nodes(op="placeholder")}

    def computed(term: Any) -> Any:
        if not (term.is_Add or term.is_Mul):
            return int(term) if term.is_Integer else inputs[str(term)]
        combine = functools.partial(call, operator.add if term.is_Add else operator.mul)
        return functools.reduce(combine, map(computed, term.args))

    with size.graph.inserting_before(size), contextlib.suppress(KeyError):
        if isinstance(found := computed(size.meta["val"].node.expr), fx.Node):
            size.replace_all_uses_with(found)


class Chunk:
    """Tensors from `start` to `end` of a dimension. A backward computes them again, so that none is saved."""

    def __init__(self, product: fx.Node, start: int, end: int) -> None:
        self._product, self._call, self.start, self.end = product, Builder(product), start, end
        self._made: dict[tuple[fx.Node, int], fx.Node] = {}

    def of(self, node: fx.Node, dim: int) -> fx.Node:
        if (node, dim) not in self._made:
            made = self._made[node, dim] = self._computed(node, dim)
            made.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        return self._made[node, dim]

    def _computed(self, node: Any, dim: int) -> fx.Node:
        call, is_other_product = self._call, name_of(node) in ("mm", "addmm") and node is not self._product
        if is_one_hot_scatter(node, dim):
            classes = call(aten.arange.start, self.start, self.end, device=node.meta["val"].device)
            along = call(aten.view.default, classes, [-1, *[1] * (len(shape(node)) - 1 - dim)])
            return call(aten.masked_fill.Scalar, *self._spread(node.args[3], call(aten.ne.Tensor, along, node.args[2])))
        if node.op != "call_function" or is_other_product or (dims := operands_along(node, dim)) is None:
            return call(aten.slice.Tensor, node, dim, self.start, self.end)
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda it: self.of(it, dims[it]) if it in dims else it)
        if name_of(node) in _SPELLS_SIZES:
            args = args[0], _with(args[1], dim, self.end - self.start), *args[2:]
        return call(node.target, *args, **kwargs)

    def _spread(self, values: fx.Node, elsewhere: fx.Node) -> Sequence[Any]:
        sizes = [size if isinstance(size, int) else -1 for size in shape(elsewhere)]
        return self._call(aten.expand.default, values, sizes), elsewhere, 0


def _with(sizes: Sequence[Any], dim: int, size: int) -> list[Any]:
    return [size if at == dim else each for at, each in enumerate(sizes)]


def _are_equal(first: Any, second: Any) -> bool:
    return bool(statically_known_true(first == second))

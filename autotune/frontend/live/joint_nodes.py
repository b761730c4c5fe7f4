"""Adding nodes to a joint graph, moving them, and telling the partitioner what to save."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from autotune.ir.fakes import aten
from autotune.ir.memory_order import inverse
from autotune.ir.nodes import ORIGIN, can_draw, is_tagged_pointwise, is_view, name_of, shape_of
from autotune.ir.strides import is_contiguous

SHAPE_ONLY = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "new_empty_strided")
_RESHAPES = ("view", "unsafe_view", "reshape", "squeeze", "unsqueeze", "expand", "detach", "alias", "clone")
_MOVES = (*_RESHAPES, "transpose", "permute", "repeat")
_CHEAP = (*_MOVES, "to_copy", "lift_fresh_copy", "tril", "triu", "index", "masked_fill", "constant_pad_nd")


class Builder:
    """Adds nodes ahead of one, with its origin and in its pass."""

    def __init__(self, node: Any) -> None:
        self._node = node
        self._meta = {key: node.meta[key] for key in (*ORIGIN, "partitioner_tag") if key in node.meta}

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        fakes, keywords = fx.map_arg((args, kwargs), lambda each: each.meta["val"])
        with self._node.graph.inserting_before(self._node):
            node = self._node.graph.call_function(target, args, kwargs)
            node.meta |= {**self._meta, "val": target(*fakes, **keywords)}
        is_view(node)  # which keeps its answer: the partitioner may merge the operand with its like
        return node

    def size(self, size: Any) -> Any:
        """A number as an argument. One that varies is the node that has it."""
        if not isinstance(size, torch.SymInt):
            return size
        if size.node.expr.is_number:
            return int(size)
        for node in self._node.graph.nodes:
            if node is self._node:
                break
            fake = node.meta.get("val")
            if isinstance(fake, torch.SymInt) and str(fake) == str(size):
                return node
            if isinstance(fake, torch.Tensor) and str(size) in shape_of(node) and not is_backward(node):
                return self(aten.sym_size.int, node, shape_of(node).index(str(size)))
        raise AssertionError(size)

    def sizes(self, fake: torch.Tensor) -> list[Any]:
        return list(map(self.size, fake.shape))

    def shaped_like(self, node: Any, fake: torch.Tensor) -> Any:
        if shape_of(node) == list(map(str, fake.shape)):
            return node
        return self(aten.view.default, self.dense(node), self.sizes(fake))

    def cast(self, node: Any, dtype: torch.dtype = torch.float32) -> Any:
        return self(aten._to_copy.default, node, dtype=dtype)

    def transposed(self, node: Any) -> Any:
        return self(aten.transpose.int, node, 1, 2)

    def dense(self, node: Any) -> Any:
        """A stage reads through the copy where it can."""
        is_dense = is_contiguous(node.meta["val"])
        return node if is_dense else self(aten.clone.default, node, memory_format=torch.contiguous_format)

    def product_of_rows(self, first: Any, second: Any) -> Any:
        return self(aten.bmm.default, self.cast(first), self.transposed(self.cast(second)))

    def read_back(self, result: Any) -> Any:
        """The result out of its last copy, which is all that a stage writes, and which the next layer saves anyway."""
        chain = [result]
        while len(users := [each for each in chain[-1].users if not is_backward(each)]) == 1:
            if not (reshapes(users[0]) or name_of(users[0]) in ("transpose", "permute")):
                break
            chain += users
        while len(chain) > 1 and name_of(chain[-1]) != "clone":
            chain.pop()
        value = save(chain[-1])
        for node in reversed(chain[1:]):
            if name_of(node) == "transpose":
                value = self(node.target, value, *node.args[1:])
            elif name_of(node) == "permute":
                order = [dim % len(node.args[1]) for dim in node.args[1]]
                value = self(node.target, value, inverse(order))
            else:
                value = self.shaped_like(value, node.args[0].meta["val"])
        return self.dense(value)


def is_backward(node: fx.Node) -> bool:
    return bool(node.meta.get("partitioner_tag", "").endswith("backward"))


def count_of(node: fx.Node) -> str:
    """The number of its elements, as text: comparing the sizes themselves would add conditions to the graph."""
    return str(fake.numel()) if isinstance(fake := node.meta.get("val"), torch.Tensor) else ""


def reshapes(node: Any) -> bool:
    """Whether it has its operand's elements, in their order."""
    if name_of(node) == "permute":  # einsum moves dimensions of size 1
        order = [dim % len(node.args[1]) for dim in node.args[1] if shape_of(node.args[0])[dim] != "1"]
        return order == sorted(order)
    return name_of(node) in _RESHAPES and count_of(node) == count_of(node.args[0])


def save(node: fx.Node) -> fx.Node:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return node


def recompute(nodes: Iterable[fx.Node]) -> None:
    for node in nodes:
        if isinstance(node.meta.get("val"), torch.Tensor | list | tuple) and not is_backward(node):
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def recompute_moves(operands: Iterable[Any]) -> None:
    """The views and copies behind them, such as split a projection or repeat a head. A stage reads through those."""
    for node in operands:
        while name_of(node) in _MOVES or (node.op == "call_function" and is_view(node)):
            recompute([node])
            node = node.args[0]


def recompute_masks(operands: Iterable[Any]) -> None:
    """All that is cheap behind them. A kernel can skip tiles by a mask's indices, and needs no tensor for it."""
    nodes = list(operands)
    for node in nodes:
        is_cheap = not _read_by(node) or is_tagged_pointwise(node) or is_view(node) or name_of(node) in _CHEAP
        if node.op == "call_function" and count_of(node) and is_cheap and not can_draw(node):
            recompute([node])
            nodes += [each for each in _read_by(node) if each not in nodes]


def gather_after(results: Sequence[Any]) -> None:
    """Puts the copies, sums and joins that follow the results right after the last, so that one stage can make them.

    They come result by result, and all other readers come after them.
    """
    last, chains, early = max(results), list(results), list(results)
    for node in results:
        while len(node.users) == 1 and name_of(node := next(iter(node.users))) in (*_MOVES, "sum", "cat", "stack"):
            if not all(each in chains or each < last for each in node.all_input_nodes):
                break
            chains.append(node)
    for node in early:
        early += [user for user in node.users if (user < last or user in chains) and user not in early]
    waiting = {*chains, *early} - {*results}

    def place(node: Any) -> None:
        nonlocal last
        if node in waiting:
            waiting.remove(node)
            for each in node.all_input_nodes:
                place(each)
            last.append(node)
            last = node

    for node in (*chains, *early):
        place(node)


def _read_by(node: fx.Node) -> list[fx.Node]:
    sources = [] if name_of(node) in SHAPE_ONLY else node.all_input_nodes
    return [each for each in sources if each.op != "get_attr" and not isinstance(each.meta.get("val"), torch.SymInt)]

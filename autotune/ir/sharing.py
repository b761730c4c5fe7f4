"""Passes over operations that share their operands."""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from autotune.ir.fakes import aten
from autotune.ir.limits import FEW_ROWS
from autotune.ir.nodes import (
    can_draw,
    is_tagged_pointwise,
    is_view,
    name_of,
    owners_in,
    shape_of,
    updated_by,
    written_by,
    written_in,
)
from autotune.ir.recorder import rewrite

_PRODUCT = re.compile(r"conv|^linear$|matmul|mm$")  # it takes its operands from memory, and leaves its result there


def merge_repeats(graph: fx.Graph) -> None:
    """What is computed again from unchanged operands, such as a cast of shared weights, is taken from the first time.

    Only where both results would lie in memory anyway: any other costs less to compute again in its reader's loop.
    """
    owners = owners_in(graph)
    written, returned = written_in(owners), {owners[node] for node in graph.output_node().all_input_nodes}
    writes = Counter[fx.Node]()  # so far, by the owner of the memory
    firsts: dict[fx.Node, fx.Node] = {}  # the first node with the same result
    known: dict[Any, fx.Node] = {}
    for node in graph.nodes:
        writes.update(owners[each] for each in (*written_by(node), *updated_by(node)))
        firsts[node] = node
        if _is_repeatable(node) and (is_view(node) or node not in written):
            operands = fx.map_arg((node.args, node.kwargs), lambda each: (firsts[each].name, writes[owners[each]]))
            firsts[node] = known.setdefault((node.target, repr(operands)), node)  # the text tells 1 from 1.0
    for node, first in reversed(firsts.items()):
        if first is not node and not is_view(node) and node not in returned and all(map(_is_stored, (node, first))):
            node.replace_all_uses_with(first)
        if first is not node and not node.users:
            graph.erase_node(node)


def gather_siblings(graph: fx.Graph) -> None:
    """Linear layers on the same rows stand side by side, so that one launch can make them before any is read.

    One of many rows moves past no other product, or its result would hold memory for long.
    """
    latest: dict[fx.Node, fx.Node] = {}  # by the rows, since the last write
    for node in list(graph.nodes):
        if written_by(node) or updated_by(node):
            latest.clear()
        elif _PRODUCT.search(name_of(node)) or "attention" in name_of(node):
            x = node.args[0] if node.target is aten.linear.default and node.meta["val"].element_size() == 2 else None
            latest = {rows: last for rows, last in latest.items() if rows is x or has_few_rows(rows)}
            if x is None:
                continue
            if x in latest and all(each is x or each.op == "placeholder" for each in node.all_input_nodes):
                latest[x].append(node)
            latest[x] = node


def split_gated_layers(graph: fx.Graph) -> None:
    """A linear layer whose two halves are a gate and its values becomes two, so that the gating is an epilogue."""
    written = written_in(owners := owners_in(graph))
    for node in graph.find_nodes(op="call_function", target=aten.linear.default):
        halves = _halves_of(node)
        if not halves or owners[node] in written or node.meta["val"].element_size() != 2 or has_few_rows(node.args[0]):
            continue
        if not any(name_of(each) == "mul" for each in set.intersection(*map(_pointwise_after, halves))):
            continue
        [split] = node.users
        for half in halves:
            with graph.inserting_before(node):
                copy = graph.node_copy(node)
            half.replace_all_uses_with(rewrite(copy, functools.partial(_half_of_layer, half.args[1])))
        for each in (*split.users, split, node):
            graph.erase_node(each)


def _halves_of(node: fx.Node) -> list[Any]:
    """The two halves of the last dimension, if those are all that is used, and only by pointwise operations."""
    split = next(iter(node.users)) if len(node.users) == 1 else None
    if not split or name_of(split) not in ("split", "split_with_sizes", "chunk") or len(split.meta["val"]) != 2:
        return []
    halves, (*rows, columns) = list(split.users), shape_of(node)
    are_halves = columns.isdigit() and all(shape_of(each) == [*rows, f"{int(columns) / 2:.0f}"] for each in halves)
    is_pointwise = all(is_tagged_pointwise(user) for each in halves for user in each.users)
    return halves if len(halves) == 2 and are_halves and int(columns) % 2 == 0 and is_pointwise else []


def _half_of_layer(number: int, given: dict[str, Any]) -> Any:
    columns = len(given["weight"]) // 2
    weight, bias = (
        each if each is None else each.narrow(0, number * columns, columns) for each in list(given.values())[1:]
    )
    return aten.linear(given["input"], weight, bias)


def _pointwise_after(node: fx.Node, steps: int = 8) -> set[fx.Node]:
    users = set(filter(is_tagged_pointwise, node.users)) if steps else set()
    return users.union(*(_pointwise_after(user, steps - 1) for user in users))


def _is_repeatable(node: fx.Node) -> bool:
    is_aten = str(node.target).startswith("aten.") and torch.is_tensor(node.meta.get("val"))
    return is_aten and not (written_by(node) or updated_by(node) or can_draw(node) or "empty" in name_of(node))


def _is_stored(node: fx.Node) -> bool:
    return any(_PRODUCT.search(name_of(each)) for each in (node, *_readers(node)))


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user) if is_view(user) else [user]


def has_few_rows(x: fx.Node) -> bool:
    sizes = [size if isinstance(size, int) else size.node.hint for size in x.meta["val"].shape[:-1]]
    return x.meta["val"].element_size() == 2 and None not in sizes and math.prod(sizes) <= FEW_ROWS

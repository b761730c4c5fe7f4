"""Passes over operations that share their operands."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from autotune.ir.fakes import aten
from autotune.ir.nodes import can_draw, is_view, name_of, owners_in, updated_by, written_by, written_in

FEW_ROWS = 16  # a product of no more takes as long as its weights take to read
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
    """Linear layers on the same few rows stand side by side, so that one launch can make them before any is read."""
    latest: dict[fx.Node, fx.Node] = {}  # by the rows, since the last write
    for node in list(graph.nodes):
        if written_by(node) or updated_by(node):
            latest.clear()
        elif node.target is aten.linear.default and _has_few_rows(x := node.args[0]):
            if x in latest and all(each is x or each.op == "placeholder" for each in node.all_input_nodes):
                latest[x].append(node)
            latest[x] = node


def _is_repeatable(node: fx.Node) -> bool:
    is_aten = str(node.target).startswith("aten.") and torch.is_tensor(node.meta.get("val"))
    return is_aten and not (written_by(node) or updated_by(node) or can_draw(node) or "empty" in name_of(node))


def _is_stored(node: fx.Node) -> bool:
    return any(_PRODUCT.search(name_of(each)) for each in (node, *_readers(node)))


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user) if is_view(user) else [user]


def _has_few_rows(x: fx.Node) -> bool:
    sizes = [size if isinstance(size, int) else size.node.hint for size in x.meta["val"].shape[:-1]]
    return x.meta["val"].element_size() == 2 and None not in sizes and math.prod(sizes) <= FEW_ROWS

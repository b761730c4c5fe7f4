"""Passes around recurrent layers."""

from torch import fx

from autotune.ir.fakes import RECURRENCES, aten
from autotune.ir.nodes import is_view


def drop_unused_readers(graph: fx.Graph) -> None:
    """A model that returns only a last state may still feed the output to its head. Neither need be computed."""
    readers: set[fx.Node] = set()
    for node in graph.nodes:
        if node.target in RECURRENCES or not readers.isdisjoint(node.all_input_nodes):
            readers.add(node)
    for node in reversed(graph.nodes):
        if node in readers and node.op == "call_function" and not node.users:
            if node.target is aten.linear.default or is_view(node):
                graph.erase_node(node)

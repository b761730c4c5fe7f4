"""Values that a backward compares with something saved from them, as that of `amax` finds the maximum by `==`.

Computed again, by another kernel or by PyTorch, a value may differ in its last bit. No element would equal the maximum.
"""

import itertools
import operator

import torch
from torch import fx

from autotune.ir.nodes import is_view, name_of

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_COMPARE_INSIDE = ("cdist_backward", "pdist_backward", "segment_reduce_backward")
_EXACT = ("to_copy", "clone", "abs", "neg")


def recomputed_for_comparisons(joint: fx.Graph, backward: fx.Graph) -> set[fx.Node]:
    """The nodes of the joint graph that have to be saved instead."""
    in_joint, found = {node.name: node for node in joint.nodes}, set[fx.Node]()
    comparisons = filter(_compares_floats, backward.nodes)
    for value, other in (pair for node in comparisons for pair in itertools.permutations(node.all_input_nodes, 2)):
        saved = {in_joint.get(node.name) for node in _behind(other, set()) if node.op == "placeholder"}
        sources = {each for node in saved if node for each in _behind(node, set())}
        stops = {node for node in backward.nodes if in_joint.get(node.name) in sources and _may_differ(node)}
        for node in (in_joint[each.name] for each in stops & _behind(value, stops)):
            maker = node.all_input_nodes[0] if node.target is operator.getitem else None
            found |= {maker, *maker.users} if maker else {node}  # the partitioner treats all its results alike
    return found


def _compares_floats(node: fx.Node) -> bool:
    has_two = sum(map(_is_float, node.all_input_nodes)) == 2
    return name_of(node) in _COMPARE_INSIDE or (name_of(node) in _COMPARISONS and has_two)


def _may_differ(node: fx.Node) -> bool:
    return node.op == "call_function" and _is_float(node) and not is_view(node) and name_of(node) not in _EXACT


def _is_float(node: fx.Node) -> bool:
    return torch.is_tensor(fake := node.meta.get("val")) and fake.is_floating_point()


def _behind(last: fx.Node, stops: set[fx.Node]) -> set[fx.Node]:
    """A node and all that it depends on, up to and with the stops."""
    found, unvisited = {last}, [*{last} - stops]
    while unvisited:
        found |= (new := set(unvisited.pop().all_input_nodes) - found)
        unvisited += new - stops
    return found

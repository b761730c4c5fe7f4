"""The work that follows a recurrence."""

import itertools
from typing import Any

from torch import fx

from autotune.ir.fakes import RECURRENCES, aten
from autotune.ir.limits import FEWEST_STEPS
from autotune.ir.nodes import arguments_of, is_view, name_of, origin_of, owners_in, written_in
from autotune.ir.recorder import rewrite

_LONGEST_STEP = 3  # operations from one state to the next
_ENDS_OF_A_STEP = ("tanh", "relu", "getitem", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell")


def drop_unused_heads(graph: fx.Graph) -> None:
    """A model that returns only a last state may still feed the output to its head. Neither need be computed."""
    readers: set[fx.Node] = set()
    for node in graph.nodes:
        if node.target in RECURRENCES or not readers.isdisjoint(node.all_input_nodes):
            readers.add(node)
    for node in reversed(graph.nodes):
        is_unused = node in readers and node.op == "call_function" and not node.users
        if is_unused and (node.target is aten.linear.default or is_view(node)):
            graph.erase_node(node)


def hoist_heads(graph: fx.Graph) -> None:
    """A linear layer on each state of a loop, whose results are stacked, becomes one on the stacked states."""
    for node in graph.find_nodes(op="call_function", target=aten.stack.default):
        heads = list(node.args[0])
        if len(heads) < FEWEST_STEPS or not all(
            it.target is aten.linear.default and len(it.users) == 1 for it in heads
        ):
            continue
        states, layers = [head.args[0] for head in heads], {(*arguments_of(head).values(),)[1:] for head in heads}
        weights = {_weights_between(*pair) for pair in itertools.pairwise(states)}
        is_loop = len(weights) == 1 and all(weights) and name_of(states[-1]) in _ENDS_OF_A_STEP
        if is_loop and len(layers) == 1 and node.meta["val"].dim() == 3 and arguments_of(node)["dim"] % 3 < 2:
            owners = owners_in(graph)
            if written_in(owners).isdisjoint(owners[each] for head in heads for each in (head, *head.all_input_nodes)):
                _hoist(node, heads, states)


def _weights_between(earlier: fx.Node, node: fx.Node) -> frozenset[fx.Node]:
    """The model's tensors that the operations on a short way from one state to the next take beside it."""
    ways = [[node]]
    for _ in range(_LONGEST_STEP):
        ways = [[*way, each] for way in ways for each in ([earlier] if way[-1] is earlier else way[-1].all_input_nodes)]
    between = {each for way in ways if way[-1] is earlier for each in way} - {earlier}
    return frozenset(operand for each in between for operand in each.all_input_nodes if operand.op == "placeholder")


def _hoist(stack: fx.Node, heads: list[fx.Node], states: list[Any]) -> None:
    dim = arguments_of(stack)["dim"]
    stack.target, stack.args, stack.kwargs = aten.linear.default, (states, *heads[0].args[1:]), heads[0].kwargs
    stack.meta |= origin_of(heads[0])
    rewrite(stack, lambda given: aten.linear(aten.stack(given["input"], dim), given["weight"], given["bias"]))
    for head in heads:
        head.graph.erase_node(head)

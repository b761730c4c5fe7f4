"""Putting the pointwise work after a product right behind it, so that one stage can take all of that.

Autograd computes a gate's first gradient, then the two products that read it, and only then the second gradient.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from autotune.ir.fakes import aten
from autotune.ir.memory_order import is_pointwise
from autotune.ir.nodes import after_tangents, can_draw, following, is_view, name_of, updated_by, written_by
from autotune.ir.sharing import has_few_rows

_PRODUCTS = ("linear", "matmul", "mm", "addmm")
_VIEWS = ("view", "unsafe_view", "t", "alias", "detach")
MOST_MOVED = 64
LONG_SUM = 1024  # terms, beside which one more store in an epilogue takes no time


def recompute_activations(joint: fx.Graph) -> None:
    """A layer's input that follows from what the backward reads anyway, as a gated activation does, is not saved.

    The epilogue of the product for its gradient makes it again, and the product for the weight's then comes second.
    """
    backward = after_tangents(joint)
    for of_weight in [
        node for node in joint.find_nodes(op="call_function", target=aten.mm.default) if node in backward
    ]:
        saved = [each for each in map(_behind_views, of_weight.all_input_nodes) if each not in backward]
        if len(saved) != 1 or of_weight.meta["val"].element_size() != 2 or not is_pointwise(activation := saved[0]):
            continue
        steps, layers = _pointwise_behind(activation)
        of_input = next((it for it in itertools.islice(_after(of_weight), 8) if it.target is aten.mm.default), None)
        if not of_input or len(layers) > 2:  # a gate and its values, but no residual stream
            continue
        if not all(name_of(it) in _PRODUCTS and _is_read_in(backward, it, activation) for it in layers):
            continue
        depth, is_alike = of_input.all_input_nodes[0].meta["val"].shape[1], _count(of_input) == _count(activation)
        waiting = following([of_weight])
        is_long = isinstance(depth, int) and depth >= LONG_SUM
        if layers and is_alike and is_long and of_input not in waiting and not _is_read_in(backward, activation):
            for step in steps:
                step.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
            between = itertools.takewhile(lambda it: it is not of_input, _after(of_weight))  # noqa: B023
            last = of_input.next if _behind_views(of_input.next) is of_input else of_input  # they become one layer
            for node in reversed([of_weight, *filter(waiting.__contains__, between)]):
                last.append(node)


def _behind_views(node: fx.Node) -> fx.Node:
    return _behind_views(node.all_input_nodes[0]) if name_of(node) in _VIEWS else node


def _pointwise_behind(last: fx.Node) -> tuple[set[fx.Node], set[fx.Node]]:
    """The pointwise steps to a node, and the tensors of its size from which they start."""
    steps, sources, unvisited = {last}, set[fx.Node](), [last]
    while unvisited:
        for node in unvisited.pop().all_input_nodes:
            if node in steps or _count(node) != _count(last):
                continue
            is_step = (is_pointwise(node) or name_of(node) in _VIEWS) and not can_draw(node)
            (steps if is_step else sources).add(node)
            unvisited += [node] * is_step
    return steps, sources


def _is_read_in(backward: set[fx.Node], source: fx.Node, but_through: fx.Node | None = None) -> bool:
    """Whether the backward's pointwise work needs it."""
    users = [it for it in source.users if it is not but_through and (is_pointwise(it) or name_of(it) in _VIEWS)]
    return any(it in backward or _is_read_in(backward, it, but_through) for it in users)


def _count(node: fx.Node) -> str:
    return str(fake.numel()) if torch.is_tensor(fake := node.meta.get("val")) else ""


def gather_epilogues(graph: fx.Graph) -> None:
    order = list(graph.nodes)
    positions = {node: at for at, node in enumerate(order)}
    for product in [node for node in order if name_of(node) in _PRODUCTS]:
        if product.meta["val"].element_size() != 2 or has_few_rows(product):
            continue
        start, moving = positions[product], _epilogue_of(product, positions)
        end = max(map(positions.__getitem__, moving), default=start)
        others = [node for node in order[start + 1 : end] if node not in moving]
        is_parted = any(name_of(it) in _PRODUCTS and _reads(it, {product, *moving}) for it in others)
        if is_parted and not any(written_by(it) or updated_by(it) for it in others):
            order[start + 1 : end + 1] = [*sorted(moving, key=positions.__getitem__), *others]
            for at in range(start + 1, end + 1):
                positions[order[at]] = at
                if order[at - 1].next is not order[at]:
                    order[at - 1].append(order[at])


def _epilogue_of(product: fx.Node, positions: dict[fx.Node, int]) -> set[fx.Node]:
    """The pointwise work after the product, with that behind its other operands, which needs nothing later."""
    found: set[fx.Node] = set()

    def needs(node: fx.Node, depth: int = 16) -> set[fx.Node] | None:
        if node in found or positions[node] <= positions[product]:
            return set()
        is_plain = node.op == "call_function" and (is_view(node) or is_pointwise(node))
        if not (depth and is_plain) or written_by(node) or can_draw(node):
            return None
        needed = {node}
        for operand in node.all_input_nodes:
            if (behind := needs(operand, depth - 1)) is None:
                return None
            needed |= behind
        return needed

    queue = list(product.users)
    for node in queue:
        if len(found) < MOST_MOVED and (needed := needs(node)):
            found |= needed
            queue += node.users
    for node in itertools.takewhile(lambda it: name_of(it) not in _PRODUCTS, _after(product)):
        found |= (found and needs(node)) or set()  # such as an activation that the next product needs again
    return found


def _after(node: fx.Node) -> Iterator[fx.Node]:
    while (node := node.next).op != "root":
        yield node


def _reads(node: fx.Node, sources: set[fx.Node]) -> bool:
    return not sources.isdisjoint(node.all_input_nodes)

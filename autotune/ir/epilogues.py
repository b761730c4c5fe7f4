"""Putting the pointwise work after a product right behind it, so that one stage can take all of that.

Autograd computes a gate's first gradient, then the two products that read it, and only then the second gradient.
"""

from torch import fx

from autotune.ir.memory_order import is_pointwise
from autotune.ir.nodes import can_draw, is_view, name_of, updated_by, written_by
from autotune.ir.sharing import has_few_rows

_PRODUCTS = ("linear", "matmul", "mm", "addmm")
MOST_MOVED = 64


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
            queue += [user for each in needed if each is node for user in each.users]
    return found


def _reads(node: fx.Node, sources: set[fx.Node]) -> bool:
    return not sources.isdisjoint(node.all_input_nodes)

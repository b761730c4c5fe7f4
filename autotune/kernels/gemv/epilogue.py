"""Which of the operations after some products join their stage."""

import contextlib
import math
from collections.abc import Sequence

from autotune.fusion.in_place import RowWrite, are_independent
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.ir.graph import Op, Value
from autotune.ir.loops.scalars import UnfusableError
from autotune.ir.sizes import times
from autotune.kernels.gemv.pairs import Pairing
from autotune.kernels.gemv.product import Product
from autotune.kernels.gemv.prologue import exclusive_sources, is_total

MOST_FOLLOWERS = 64


def with_epilogues(products: Sequence[Product], around: Neighbourhood) -> list[Op]:
    """The products and what follows them, as far as all of it can run where the last of it stands."""
    followers, last = _followers(products, around), around.position(products[-1].op)
    while True:
        members = around.in_order(op for tree in _trees(products, followers, around) for op in _best(*tree, around))
        obstacle = _first_obstacle(members, around)
        if obstacle is None:
            return around.in_order([*members, *_positions_for(members, around)])
        if obstacle <= last:
            raise UnfusableError
        followers = [op for op in followers if around.position(op) < obstacle]


def outputs_of(members: Sequence[Op], around: Neighbourhood) -> list[Value]:
    return [op.result for op in members if op.mutates or around.is_needed_outside(op.result, members)]


def _followers(products: Sequence[Product], around: Neighbourhood) -> list[Op]:
    """The nearest operations that take elements of the products, or of each other, one by one."""
    found, frontier = list[Op](), {reader for each in products for reader in around.readers(each.op.result)}
    while frontier and len(found) < MOST_FOLLOWERS:
        frontier.remove(op := min(frontier, key=around.position))
        if RowWrite.of(op, around) and op not in around.claimed:
            found.append(op)
        elif is_total(op, around) and not around.has_statistics(op):
            found.append(op)
            frontier.update(around.readers(op.result))
    return found


def _trees(
    products: Sequence[Product], followers: Sequence[Op], around: Neighbourhood
) -> list[tuple[list[Product], list[Op]]]:
    """The products with their followers, in groups that share no operation."""
    groups = [{each.op} for each in products]
    for op in followers:
        joined = [group for group in groups if any(op in around.readers(each.result) for each in group)]
        groups = [*(group for group in groups if group not in joined), {op}.union(*joined)]
    return [([it for it in products if it.op in group], [op for op in followers if op in group]) for group in groups]


def _best(products: Sequence[Product], followers: Sequence[Op], around: Neighbourhood) -> list[Op]:
    """The products with the run of their followers that leaves the least to store, and of those the longest."""

    def stored(members: Sequence[Op]) -> float:
        outputs = outputs_of(members, around)
        if any(it.name in around.graph.strided or (around.graph.is_live and not it.is_contiguous) for it in outputs):
            return math.inf
        shapes = {op.result: write.shape for op in members if (write := RowWrite.of(op, around))}
        return sum(around.graph.largest(times(*shapes.get(value, value.shape))) for value in outputs)

    own = [each.op for each in products]
    runs = [around.in_order([*own, *followers[:count]]) for count in range(len(followers), -1, -1)]
    for members in sorted(runs, key=stored):
        with contextlib.suppress(UnfusableError):
            pairing_of(products, members, around)
            return members
    raise UnfusableError


def pairing_of(products: Sequence[Product], members: Sequence[Op], around: Neighbourhood) -> Pairing:
    factors = [value for each in products for value in each.op.operands if value != each.bias]
    return Pairing(products, around.with_views(members, factors), outputs_of(members, around), around)


def _first_obstacle(members: Sequence[Op], around: Neighbourhood) -> int | None:
    """The position of the first operation that would see a difference if the members ran where the last stands."""
    first, end = around.position(members[0]), around.position(members[-1])
    readers = {reader for op in members for reader in around.readers(op.result)}
    for position, op in enumerate(around.graph.ops[first : end + 1], first):
        if op in members:
            is_clear = are_independent(members[: members.index(op) + 1], around)
        else:
            writes = [each for each in members if each.mutates and around.position(each) < position]
            is_clear = not op.mutates and op not in readers and are_independent([*writes, op], around)
        if not is_clear:
            return position
    return None


def _positions_for(members: Sequence[Op], around: Neighbourhood) -> list[Op]:
    """The arithmetic that only gives the positions of the writes, such as `arange(rows) + length`."""
    positions = [write.positions for op in members if (write := RowWrite.of(op, around))]
    found = exclusive_sources(members, positions, around)
    is_simple = not any(map(around.has_statistics, found)) and are_independent([*found, *members], around)
    return found if is_simple else []

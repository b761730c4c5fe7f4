"""The operations between a kernel's tensor and memory, and those of them that a result can be written through."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autotune.fusion.chain import layouts_after
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.ir.graph import Op, Value
from autotune.ir.loops.index import Index, Place
from autotune.ir.loops.lazy import Lazy, Point, in_memory
from autotune.ir.loops.scalars import Loop, UnfusableError
from autotune.ir.sizes import plus
from autotune.kernels.attention.pattern import Element


@dataclass(frozen=True)
class Route:
    ops: Sequence[Op]
    lazy: Lazy
    scale: float = 1.0  # by which they multiply

    def place(self, element: Element) -> Place | None:
        try:
            place = self.lazy(Point(Loop(), element.indices)).place
        except UnfusableError:  # the index of many reshapes grows too long
            return None
        return place if place and not place.bounds else None


class _Way(NamedTuple):
    """From a result on."""

    ops: Sequence[Op]  # the first makes it
    back: Callable[[Lazy], Lazy]  # a tensor that is shaped like the last one's result, by the indices of the first's

    def then(self, way: "_Way", across: Callable[[Lazy], Lazy]) -> "_Way":
        return _Way([*self.ops, *way.ops], lambda lazy: self.back(across(way.back(lazy))))

    @property
    def route(self) -> Route:
        return Route(self.ops[1:], self.back(in_memory(self.ops[-1].result)))


def routes_out(maker: Op, around: Neighbourhood, *, may_sum: bool) -> list[Route]:
    """Through copies, and perhaps through one sum, such as the gradient of a repeated head has."""
    return [way.route for way in _ways(maker, around, may_sum=may_sum)]


def joined_routes(makers: Mapping[str, Op], around: Neighbourhood) -> Iterator[dict[str, Route]]:
    """Into the `cat` or `stack` of just these results, as the gradient of a packed Q, K and V is."""
    ends = {
        name: (way, join)
        for name, maker in makers.items()
        for way in _ways(maker, around, may_sum=name != "dq")
        if (join := around.sole_user(way.ops[-1])) and join.function in ("aten.cat.default", "aten.stack.default")
    }
    joins = {join for _, join in ends.values()}
    if len(ends) == len(makers) > 1 and len(joins) == 1 and len((whole := joins.pop()).operands) == len(makers):
        for after in _ways(whole, around, may_sum=False):
            yield {name: way.then(after, _part_of(whole, way.ops[-1].result)).route for name, (way, _) in ends.items()}


def _ways(maker: Op, around: Neighbourhood, *, may_sum: bool) -> list[_Way]:
    """Those that take a copy's place, the longest first. In a live graph, a result with other strides is copied."""
    ways = [_Way([maker, *chain.ops], chain.as_source) for chain in layouts_after(maker, around)]
    total = around.sole_user(ways[-1].ops[-1])
    if may_sum and total and total.function == "aten.sum.dim_IntList" and not total.arguments["dtype"]:
        ways += [ways[-1].then(after, _term_of(total)) for after in _ways(total, around, may_sum=False)]

    def rank(way: _Way) -> tuple[bool, int]:
        is_copied = around.graph.is_live and not way.ops[-1].result.is_contiguous
        return is_copied, -sum(not op.is_view for op in way.ops)

    return sorted(ways, key=rank)


def _term_of(total: Op) -> Callable[[Lazy], Lazy]:
    """Each term of a sum has the sum's place."""
    terms = in_memory(total.operands[0])
    dims = terms.dims(total.arguments["dim"])
    kept = [1 if dim in dims else size for dim, size in enumerate(terms.shape)]
    return lambda lazy: lazy.reshaped(kept).broadcast(terms.shape)


def _part_of(join: Op, piece: Value) -> Callable[[Lazy], Lazy]:
    dim, at = join.arguments["dim"] % len(join.result.shape), join.operands.index(piece)

    def source(point: Point) -> Point:
        if join.name == "stack":
            return point.at((*point.indices[:dim], Index(constant=at), *point.indices[dim:]))
        return point.moved(dim, point.indices[dim] + plus(0, *(each.shape[dim] for each in join.operands[:at])))

    return lambda lazy: lazy.viewed(piece.shape, source)

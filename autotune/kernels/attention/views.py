"""How Q, K, V and the result lie in memory: each as a start and the strides of batch, head and row."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from autotune.fusion.chain import COPIES, layouts_after
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.ir.graph import Op, Value
from autotune.ir.loops.index import Digit, Place
from autotune.ir.loops.lazy import Lazy, Point, in_memory
from autotune.ir.loops.lowering import lower
from autotune.ir.loops.scalars import Loop, UnfusableError
from autotune.ir.pointwise import HALVES, element_bytes, expression
from autotune.ir.sizes import Size, is_negative, known_factor
from autotune.kernels.attention.pattern import BATCH, CHANNEL, HEAD, KEY, QUERY, Element, Pattern, Term

ALIGNMENT = 16  # bytes, of each row
MAX_VIEWS = 24  # behind one operand

_MOVES = COPIES | {"repeat", "repeat_interleave", "tile"}


@dataclass(frozen=True)
class Route:
    """The operations between one of the four tensors and memory."""

    ops: Sequence[Op]
    lazy: Lazy
    scale: float = 1.0  # by which they multiply

    def place(self, element: Element) -> Place | None:
        try:
            place = self.lazy(Point(Loop(), element.indices)).place
        except UnfusableError:  # the index of many reshapes grows too long
            return None
        return place if place and not place.bounds else None


class View(NamedTuple):
    route: Route
    tensor: Value
    start: Size
    strides: tuple[Size, Size, Size]  # of batch, head and row
    group: Size | None  # neighbouring heads that share their rows, or None if all do


class Views(NamedTuple):
    q: View
    k: View
    v: View
    out: View
    detours: int  # how far the routes are from the best of each

    @property
    def four(self) -> dict[str, View]:
        return {"q": self.q, "k": self.k, "v": self.v, "out": self.out}


class Routes(NamedTuple):
    """For each tensor, the one that spares the most copies first."""

    q: Sequence[Route]
    k: Sequence[Route]
    v: Sequence[Route]
    out: Sequence[Route]

    @staticmethod
    def of(term: Term, pattern: Pattern, around: Neighbourhood) -> "Routes":
        ops, operands = pattern.ops, [term.q.tensor, term.k.tensor, term.v.tensor]
        chains = [_chain_behind(value, ops[-1], around, may_scale=at < 2) for at, value in enumerate(operands)]
        # A copy that is made anyway is as good as its source, which may then need no memory.
        shared = around.needed_elsewhere(around.in_order([*itertools.chain(*chains), *ops]), [], pattern.outputs)
        chains = [list(itertools.takewhile(lambda op: op not in shared, chain)) for chain in chains]
        q, k, v = (list(_routes_through(chain, value)) for chain, value in zip(chains, operands, strict=True))
        return Routes(q, k, v, _routes_out(ops[-1], around))

    def views(self, term: Term) -> Views | None:
        """The best routes on which the kernel can address the term's elements."""
        dtype = term.out.tensor.dtype
        q, k, v, out = (
            [(at, view) for at, route in enumerate(routes) if (view := _view(route, element, row, dtype))]
            for routes, element, row in zip(self, term[:4], (QUERY, KEY, KEY, QUERY), strict=True)
        )
        pairs = [(at + other, key, value) for at, key in k for other, value in v if _share_a_group(key, value)]
        if not (q and pairs and out):
            return None
        detours, key, value = min(pairs, key=lambda pair: pair[0])
        return Views(q[0][1], key, value, out[0][1], q[0][0] + detours + out[0][0])


def _chain_behind(value: Value, last: Op, around: Neighbourhood, *, may_scale: bool) -> list[Op]:
    """The operations that only move or scale the value's elements, the nearest first."""
    chain: list[Op] = []
    while len(chain) < MAX_VIEWS and (op := around.producer(value)):
        is_scale = may_scale and (scale := _scale_of(op)) and (around.graph.is_live or not _rounds(op, scale))
        can_skip = op.name in _MOVES or is_scale or (may_scale and _widens(op, last.result.dtype))
        if not (around.is_transparent(op) or (can_skip and around.can_join(op, last))):
            break
        chain.append(op)
        value = op.operands[0]
    return chain


def _widens(op: Op, dtype: str | None) -> bool:
    """Whether it casts from that type to float32, in which the tensor cores sum its products anyway."""
    is_cast = op.name in ("to", "to_copy") and op.result.dtype == "float32"
    return is_cast and dtype in HALVES and op.operands[0].dtype == dtype


def _scale_of(op: Op) -> float | None:
    """The number by which it multiplies."""
    number = op.arguments.get("other") if op.name in ("mul", "div") and expression(op) else None
    if not isinstance(number, int | float) or not 1e-6 < number < 1e6 or op.arguments.get("rounding_mode"):
        return None
    if op.result.dtype != op.operands[0].dtype:
        return None
    return number if op.name == "mul" else 1 / number


def _rounds(op: Op, scale: float) -> bool:
    """Whether PyTorch rounds the scaled elements. Only the accuracy gate lets a kernel leave that out."""
    return op.result.dtype in HALVES and math.frexp(scale)[0] != 0.5


def _routes_through(chain: Sequence[Op], value: Value) -> Iterator[Route]:
    for length in reversed(range(len(chain) + 1)):
        ops = chain[:length][::-1]
        if not ops or ops[0].operands[0].dtype:  # no route starts at the list that `split` gives
            scales = {op: scale for op in ops if (scale := _scale_of(op))}
            moves = [replace(op, function="aten.alias.default") if op in scales else op for op in ops]
            yield Route(ops, lower(moves).get(value.name) or in_memory(value), math.prod(scales.values()))


def _routes_out(last: Op, around: Neighbourhood) -> list[Route]:
    """Those that take a copy's place, the longest first. In a live graph, a result with other strides is copied."""
    chains = list(layouts_after(last, around))
    copies = itertools.accumulate(not chain.ops[-1].is_view if chain.ops else 0 for chain in chains)
    ranked = sorted(
        zip(chains, copies, strict=True),
        key=lambda pair: (around.graph.is_live and not pair[0].result.is_contiguous, -pair[1]),
    )
    return [Route(chain.ops, chain.as_source(in_memory(chain.result))) for chain, _ in ranked]


def _view(route: Route, element: Element, row: str, dtype: str | None) -> View | None:
    if (place := route.place(element)) is None or place.tensor.dtype != dtype:
        return None
    strides: dict[object, Size] = {}
    group: Size | None = None
    for digit, weight in place.offset.terms:
        if digit.source not in (BATCH, HEAD, row, CHANNEL) or digit.source in strides or is_negative(weight):
            return None
        if digit.wraps or (digit.divisor != 1 and not _is_a_group(digit, row)):
            return None
        strides[digit.source] = weight
        group = digit.divisor if digit.source == HEAD else group
    has_rows = any(row in index.variables for index in element.indices)
    if strides.get(CHANNEL) != 1 or (has_rows and row not in strides):
        return None
    run = ALIGNMENT // element_bytes(place.tensor.dtype)
    start, steps = place.offset.constant, (strides.get(BATCH, 0), strides.get(HEAD, 0), strides.get(row, 0))
    is_aligned = all(known_factor(size) % run == 0 for size in (start, *steps))
    return View(route, place.tensor, start, steps, group) if is_aligned else None


def _is_a_group(digit: Digit, row: str) -> bool:
    return digit.source == HEAD and row == KEY and isinstance(digit.divisor, int)


def _share_a_group(key: View, value: View) -> bool:
    return len({key.group, value.group} - {None}) < 2

"""How a kernel's tensors lie in memory: each as a start and the strides of batch, head and row."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from autotune.fusion.chain import COPIES
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.ir.graph import Op, Value
from autotune.ir.loops.index import Digit
from autotune.ir.loops.lazy import in_memory
from autotune.ir.loops.lowering import lower
from autotune.ir.pointwise import HALVES, element_bytes, expression
from autotune.ir.sizes import Size, is_negative, known_factor, quotient
from autotune.kernels.attention.pattern import (
    BATCH,
    BY_KEY,
    CHANNEL,
    HEAD,
    KEY,
    QUERY,
    STATISTICS,
    Element,
    Pattern,
    Term,
)
from autotune.kernels.attention.routes import Route, joined_routes, routes_out

ALIGNMENT = 16  # bytes, of each row
MAX_VIEWS = 24  # behind one operand

_MOVES = COPIES | {"repeat", "repeat_interleave", "tile"}


class View(NamedTuple):
    route: Route
    tensor: Value
    start: Size
    strides: tuple[Size, Size, Size]  # of batch, head and row
    group: Size | None  # neighbouring heads that share their rows, or None if all do


class Views(NamedTuple):
    by_name: Mapping[str, View]
    detours: int  # how far the routes are from the best of each


class Routes(NamedTuple):
    """For each tensor, the one that spares the most copies first."""

    by_name: Mapping[str, Sequence[Route]]
    joined: Sequence[Mapping[str, Route]]  # for all results at once, into one tensor

    @staticmethod
    def of(term: Term, pattern: Pattern, around: Neighbourhood, *, copies: bool) -> "Routes":
        """Without `copies`, the results go only through views."""
        operands = {name: it.tensor for name, it in term.elements.items() if name not in pattern.makers}
        scalable = () if pattern.is_backward else ("q", "k")
        chains = {name: _chain_behind(it, pattern, around, may_scale=name in scalable) for name, it in operands.items()}
        # A copy that is made anyway is as good as its source, which may then need no memory.
        ops = around.in_order(itertools.chain(*chains.values(), pattern.ops))
        shared = around.needed_elsewhere(ops, [], pattern.outputs)
        found = {
            name: list(_routes_through(list(itertools.takewhile(lambda op: op not in shared, chain)), operands[name]))
            for name, chain in chains.items()
        }
        for name, op in pattern.makers.items():
            routes = routes_out(op, around, may_sum=name in BY_KEY)
            found[name] = [route for route in routes if copies or all(each.is_view for each in route.ops)]
        return Routes(found, list(joined_routes(pattern.makers, around)) * copies)

    def views(self, term: Term, dtype: str) -> Views | None:
        """The best routes on which the kernel can address the term's elements."""

        def usable(name: str, routes: Sequence[Route]) -> list[tuple[int, View]]:
            views = (_view(route, name, term.elements[name], dtype) for route in routes)
            return [(at, view) for at, view in enumerate(views) if view]

        apart = {name: usable(name, routes) for name, routes in self.by_name.items()}
        for extra, whole in enumerate([*self.joined, {}]):
            options = apart | {name: usable(name, [route]) for name, route in whole.items()}
            # Those by key depend on each other, and the rest do not.
            wanted = (found if name in BY_KEY else found[:1] for name, found in options.items())
            for choice in sorted(itertools.product(*wanted), key=lambda choice: sum(at for at, _ in choice)):
                views = {name: view for name, (_, view) in zip(options, choice, strict=True)}
                if _have_groups_that_fit(views, term):
                    return Views(views, extra + sum(at for at, _ in choice))
        return None


def _chain_behind(value: Value, pattern: Pattern, around: Neighbourhood, *, may_scale: bool) -> list[Op]:
    """The operations that only move or scale the value's elements, the nearest first."""
    chain: list[Op] = []
    while len(chain) < MAX_VIEWS and (op := around.producer(value)):
        is_scale = may_scale and (scale := _scale_of(op)) and (around.graph.is_live or not _rounds(op, scale))
        can_skip = op.name in _MOVES or is_scale or (may_scale and _widens(op, pattern.dtype))
        if not (around.is_transparent(op) or (can_skip and around.can_join(op, pattern.ops[-1]))):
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


def _view(route: Route, name: str, element: Element, dtype: str) -> View | None:
    row, has_channels = KEY if name in BY_KEY else QUERY, name not in STATISTICS
    if (place := route.place(element)) is None or place.tensor.dtype != (dtype if has_channels else "float32"):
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
    if (has_channels and strides.get(CHANNEL) != 1) or (has_rows and row not in strides):
        return None
    run = ALIGNMENT // element_bytes(dtype) if has_channels else 1
    start, steps = place.offset.constant, (strides.get(BATCH, 0), strides.get(HEAD, 0), strides.get(row, 0))
    is_aligned = all(known_factor(size) % run == 0 for size in (start, *steps))
    return View(route, place.tensor, start, steps, group) if is_aligned else None


def _is_a_group(digit: Digit, row: str) -> bool:
    return digit.source == HEAD and row == KEY and isinstance(digit.divisor, int)


def _have_groups_that_fit(views: Mapping[str, View], term: Term) -> bool:
    """K and V are read for one group of heads. dK and dV are summed over a part of that, and over nothing else."""
    read = {views[name].group for name in ("k", "v")} - {None}
    written = {name: views[name] for name in ("dk", "dv") if name in views}
    has_batches = any(BATCH in index.variables for index in term.elements["out"].indices)
    if len(read) > 1 or len({view.group for view in written.values()}) > 1:
        return False
    return all(
        (view.strides[0] or not has_batches)
        and all(view.group and quotient(group, view.group) for group in read if group)
        for view in written.values()
    )

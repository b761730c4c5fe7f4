"""The score and its masks as C++, for the `Problem` that templates/attention/problem.cuh describes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.fusion.chain import Function
from autotune.fusion.stage import StageBuilder
from autotune.ir.graph import Value
from autotune.ir.loops.index import Bound, Index, Place
from autotune.ir.loops.scalars import CHOICE, DIFFERENCE, ROUNDINGS, Scalar, UnfusableError, needed_for
from autotune.ir.pointwise import HALVES, RESULT_TYPES, float_literal
from autotune.ir.sizes import Size
from autotune.kernels.attention.folding import AND, LESS, OR, SAME, SUM, TIMES, FoldingLoop, scaled, value_of
from autotune.kernels.attention.intervals import Interval, Intervals, variables_of
from autotune.kernels.attention.masks import NEGLIGIBLE, Mask, conditions_of, masks_of
from autotune.kernels.attention.pattern import BATCH, HEAD, KEY, PRODUCT, QUERY, Term

LARGEST_INT, LARGEST_EXACT_FLOAT = 2**31 - 1, 2**24
_SPANS = {QUERY: "queries", KEY: "keys"}
_TANH, _FAST_TANH = "tanhf({0})", "rough_tanh({0})"


class ScoreLoop(FoldingLoop):
    """It knows the range of each index, and so can look up a computed row where that is certain to exist."""

    def __init__(self, sizes: Mapping[str, Size]) -> None:
        super().__init__()
        self.rows: dict[Scalar, str] = {}  # the variable by which a table's index names each
        self.box = {name: self._up_to(size) for name, size in sizes.items()}
        self.box |= {f"{span}.{end}": self.box[name] for name, span in _SPANS.items() for end in ("first", "last")}
        self.ranges = Intervals(self, self.box)

    def row(self, row: Scalar, size: Size, *, wraps: bool) -> Index:
        if row.place:
            return super().row(row, size, wraps=wraps)
        low, high = self.ranges.numbers(row) or (-math.inf, math.inf)
        if not isinstance(size, int) or low < -size * wraps or high >= size:
            raise UnfusableError
        if value_of(row) is not None:
            return Index(constant=int(low) % size)
        if low < 0:
            from_end = self.scalar(SUM, "int64", row, self.constant(size, "int64"))
            row = self.scalar(CHOICE, "int64", self.scalar(LESS, "bool", row, self.constant(0, "int64")), from_end, row)
        return Index.variable(self.rows.setdefault(row, f"row{len(self.rows)}"), size)

    def scalar(self, code: str, dtype: str | None, *operands: Any) -> Scalar:
        named = {name for each in operands if not isinstance(each, Scalar) for name in each.variables}
        if rows := [row for row, name in self.rows.items() if name in named]:
            is_load = code == SAME and isinstance(operands[0], Place)
            made = super().scalar(code, dtype, *operands, *rows * is_load)  # so that they are computed before it
            if not is_load and value_of(made) is None:
                raise UnfusableError
            return made
        if code == SAME and dtype == "float32" and self._is_a_small_difference(operands[0]):
            # A thread has few queries and few keys, but many pairs.
            return self.scalar(DIFFERENCE, dtype, *(self.scalar(SAME, dtype, each) for each in operands[0].sources))
        return super().scalar(code, dtype, *operands)

    def stays_within(self, scalar: Scalar, largest: int) -> bool:
        ends = self.ranges.numbers(scalar)
        return ends is not None and scalar.dtype != "bool" and max(map(abs, ends)) <= largest

    def _is_a_small_difference(self, operand: object) -> bool:
        is_difference = isinstance(operand, Scalar) and operand.code == DIFFERENCE
        return is_difference and all(self.stays_within(each, LARGEST_EXACT_FLOAT) for each in operand.sources)  # type: ignore[attr-defined]

    def _up_to(self, size: Size) -> Interval:
        last = size - 1 if isinstance(size, int) else LARGEST_INT - 1
        return Interval(self.constant(0, "int64"), self.constant(last, "int64"))


@dataclass(frozen=True)
class Scores:
    masked: Function
    unmasked: Function
    scale: str
    slopes: "Scores | None" = None  # their derivatives by the product, both less the scale


@dataclass(frozen=True)
class Coverage:
    lines: tuple[str, ...]
    is_none: str
    is_all: str


@dataclass(frozen=True)
class Scoring:
    knob: str
    scores: Mapping[str, Scores]  # by that knob's values, the model's own first. Often there is no other.
    of_tile: Coverage | None
    of_pair: Coverage | None
    pair_reads: Mapping[str, bool]  # whether `of_pair` depends on the batch, the head and the query
    floor: str | None
    only_scales: bool
    has_bias: bool  # whether an unmasked score reads a tensor


def scoring_of(term: Term, loop: ScoreLoop, stage: StageBuilder, dtype: str, *, softmax: bool) -> Scoring:
    score = term.score
    masks = masks_of(score, loop, dtype, softmax=softmax)
    spans = {
        name: Interval(*(loop.scalar(f"{span}.{end}", "int64") for end in ("first", "last")))
        for name, span in _SPANS.items()
    }
    over_tile = Intervals(loop, spans)
    by_index, by_tensor = list[tuple[Scalar, Scalar]](), list[tuple[Scalar, Scalar]]()
    for shows, hides in conditions_of(masks, loop):
        if loop.ranges.numbers(shows) == (True, True):
            continue
        if (always := over_tile.of(shows).low) and (never := over_tile.of(hides).low):
            by_index.append((always, never))
        else:
            by_tensor.append((shows, hides))

    def coverage(conditions: Sequence[tuple[Scalar, Scalar]]) -> Coverage | None:
        if not conditions:
            return None
        showing, hiding = zip(*conditions, strict=True)
        lines, names = _written([loop.joined(OR, hiding), loop.joined(AND, showing)], loop, stage)
        return Coverage(lines, *names)

    def function(result: Scalar, fast: bool) -> Function:
        lines, [name] = _written([result], loop, stage, fast=fast)
        return Function(lines, name, "float")

    def scores(whole: Scalar, bare: Scalar, *, fast: bool = False) -> Scores:
        inner, scale = scaled(bare) if 0 < scaled(bare)[1] < math.inf else (bare, 1.0)
        return Scores(function(whole, fast), function(inner, fast), float_literal(scale), slopes(fast))

    def slopes(fast: bool) -> Scores | None:
        if term.slope is None:
            return None
        unmasked = loop.rebuilt(term.slope, neutral)
        scale = value_of(unmasked) or 1.0
        both = (loop.scalar(TIMES, "float32", it, loop.constant(1 / scale, "float32")) for it in (term.slope, unmasked))
        whole, inner = (loop.constant(1, "float32") if value_of(term.slope) else each for each in both)
        return Scores(function(whole, fast), function(inner, fast), float_literal(scale))

    floor = _floor(masks, loop) if softmax else None
    neutral = {mask.source: mask.neutral for mask in masks}
    bare = loop.rebuilt(score, neutral)
    unrounded = loop.rebuilt(bare, {}, lambda scalar: scalar.code in ROUNDINGS)
    knob, versions = "SCORES", {"rounded": scores(score, bare)}
    if "total" in term.elements and dtype in HALVES and any(each.code == _TANH for each in needed_for([bare])):
        knob, versions = "TANH", {"exact": versions["rounded"], "approximate": scores(score, bare, fast=True)}
    elif unrounded is not bare:
        # A row that a finite fill hides wholly depends on how the sum with the fill is rounded.
        kept = {mask.source for mask in masks if floor is not None}
        whole = loop.rebuilt(score, {}, lambda it: it.code in ROUNDINGS and kept.isdisjoint(needed_for([it])))
        versions["float32"] = scores(whole, unrounded, fast=dtype in HALVES)
    reads = variables_of(*(shows for shows, _ in by_tensor))
    return Scoring(
        knob=knob,
        scores=versions,
        of_tile=coverage(by_index),
        of_pair=coverage(by_tensor),
        pair_reads={name: name in reads for name in (BATCH, HEAD, QUERY)},
        floor=None if floor is None else float_literal(floor),
        only_scales=scaled(unrounded)[0].code == PRODUCT,
        has_bias=any(each.place for each in needed_for([bare])),
    )


def _floor(masks: Sequence[Mask], loop: ScoreLoop) -> float | None:
    """Between the scores of hidden keys and of all others. None where no row can depend on a hidden key."""
    fill = max((mask.fill for mask in masks), default=-math.inf)
    at_first_key = Intervals(loop, loop.box | {KEY: Interval(*[loop.constant(0, "int64")] * 2)})
    all_see_it = all(at_first_key.numbers(mask.shows) == (True, True) for mask in masks)
    return None if fill == -math.inf or (all_see_it and fill <= NEGLIGIBLE) else fill / 2


def _written(
    results: Sequence[Scalar], loop: ScoreLoop, stage: StageBuilder, *, fast: bool = False
) -> tuple[tuple[str, ...], list[str]]:
    """The lines that compute the results, and their names. Integers have 32 bits wherever those are enough."""
    writer, lines = stage.writer(), []
    for row, name in loop.rows.items():
        writer.call(row, name)

    def spell(what: Size | Value) -> str:
        return f"args.{writer.field(what)}" if isinstance(what, Value) else writer.size(what)

    def operand(scalar: Scalar | Index | Bound | Place, user: Scalar) -> str:
        if isinstance(scalar, Place):  # with __ldg, nvcc would not fold a key's constant part into the address
            load = f"{spell(scalar.tensor)}[{scalar.offset.text(spell)}]"
            return f"{scalar.guard(spell)} ? {RESULT_TYPES[user.dtype or '']}({load}) : 0" if scalar.bounds else load
        if not isinstance(scalar, Scalar):
            return scalar.text(spell)
        name, is_short = writer.name(scalar), loop.stays_within(scalar, LARGEST_INT)
        if user.dtype == "int64" and not loop.stays_within(user, LARGEST_INT):
            return f"int64_t({name})" if is_short and value_of(scalar) is None else name
        return name.replace("LL", "") if is_short else name

    for scalar in needed_for(results):
        if scalar.operands:
            operands = [operand(each, scalar) for each in scalar.operands]
            code = _FAST_TANH if fast and scalar.code == _TANH else scalar.code
            kind = "int" if loop.stays_within(scalar, LARGEST_INT) else RESULT_TYPES[scalar.dtype or ""]
            note = f"  // {scalar.note}" * bool(scalar.note and not scalar.place)
            lines.append(f"const {kind} {writer.name(scalar)} = {code.format(*operands)};{note}")
    return tuple(lines), list(map(writer.name, results))

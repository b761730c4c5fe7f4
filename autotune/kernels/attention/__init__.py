"""Attention, however it is written: two products, and between them a score function and perhaps a softmax."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from autotune.fusion.family import Family
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.space import Config, Knob, Space, Target, Variant
from autotune.fusion.stage import Stage, StageBuilder
from autotune.ir.graph import Op
from autotune.ir.loops.index import Index, unflattened
from autotune.ir.loops.lowering import deep_recursion
from autotune.ir.loops.scalars import UnfusableError, needed_for
from autotune.ir.pointwise import FLOATS, HALVES
from autotune.ir.sizes import Size, quotient, times
from autotune.kernels.attention import backward_knobs, knobs, sdpa, written_backward, written_out
from autotune.kernels.attention.folding import TIMES
from autotune.kernels.attention.pattern import BATCH, HEAD, KEY, PRODUCT, QUERY, Pattern, Term
from autotune.kernels.attention.score import ScoreLoop, scoring_of
from autotune.kernels.attention.shape import Shape
from autotune.kernels.attention.sides import side_choices
from autotune.kernels.attention.views import Routes, Views

MAX_LOADS = 6  # for one score. Beyond that, another stage had better put them together.


class _Reading(NamedTuple):
    """A pattern by batch and head."""

    loop: ScoreLoop
    term: Term
    batches: Size
    heads: Size

    @staticmethod
    def of(pattern: Pattern, sides: Sequence[Op], heads: Size) -> "_Reading":
        batches = quotient(times(*pattern.outer), heads) or 0
        loop = ScoreLoop({BATCH: batches, HEAD: heads, QUERY: pattern.queries, KEY: pattern.keys})
        outer = unflattened(Index.variable(BATCH, batches) * heads + Index.variable(HEAD, heads), pattern.outer)
        return _Reading(loop, pattern.term(loop, outer, sides), batches, heads)


def match(op: Op, around: Neighbourhood) -> Stage | None:
    for pattern in (it for way in (sdpa, written_out, written_backward) for it in way.patterns_at(op, around)):
        sizes = (*pattern.outer, pattern.queries, pattern.keys, pattern.head_size, pattern.value_size)
        fits = all(isinstance(size, int) and size % 8 == 0 for size in sizes[-2:]) and 0 not in sizes
        # Scores or weights that anything else needs have to be written out.
        if fits and pattern.dtype in FLOATS and not around.needed_elsewhere(pattern.ops, [], pattern.outputs):
            # Where one result is read before another is copied, the stage cannot take that copy's place.
            for sides, copies in itertools.product(
                side_choices(pattern, around), (True, False)[: 1 + pattern.is_backward]
            ):
                with deep_recursion(), contextlib.suppress(UnfusableError):
                    return _stage(pattern, sides, around, copies=copies)
    return None


def _stage(pattern: Pattern, sides: Sequence[Op], around: Neighbourhood, *, copies: bool) -> Stage:
    (loop, term, batches, heads), views = _addressed(pattern, sides, around, copies=copies)
    graph, dtype = around.graph, pattern.dtype
    stage = StageBuilder("attention", graph)
    by_name = views.by_name
    outputs = list(dict.fromkeys(by_name[name].tensor for name in pattern.makers))
    fields = {name: f"out{outputs.index(by_name[name].tensor) or ''}" for name in pattern.makers}
    for name in [name for name in by_name if name not in fields]:
        stage.tensor(fields.setdefault(name, "result" if name == "out" else name), by_name[name].tensor)
    product = loop.scalar(PRODUCT, "float32")
    scale = loop.constant(by_name["q"].route.scale * by_name["k"].route.scale, "float32")
    score = loop.rebuilt(term.score, {product: loop.scalar(TIMES, "float32", product, scale)})
    scoring = scoring_of(term._replace(score=score), loop, stage, dtype, softmax=pattern.softmax)

    group = by_name["k"].group or by_name["v"].group or (heads if isinstance(heads, int) else 1)
    summed = next((by_name[name].group or heads for name in ("dk", "dv") if name in by_name), 1)
    if not isinstance(summed, int):
        raise UnfusableError
    shape = Shape(
        dtype,
        batches=graph.largest(batches),
        heads=graph.largest(heads),
        queries=graph.largest(pattern.queries),
        keys=graph.largest(pattern.keys),
        head_size=graph.largest(pattern.head_size),
        value_size=graph.largest(pattern.value_size),
        group=graph.largest(group),
        softmax=pattern.softmax,
        mask="tensor" if scoring.of_pair else "indices" if scoring.of_tile else "none",
        fill_is_finite=scoring.floor is not None,
        only_scales=scoring.only_scales,
        mask_by_query=scoring.pair_reads[QUERY],
        keys_vary=not isinstance(pattern.keys, int),
        splits_weights=dtype in HALVES and pattern.ops[-1].widens,
        summed_heads=summed * pattern.is_backward,
    )
    kept = pattern.makers.get("log_sum_exp")
    widest = max(shape.head_size, shape.value_size)  # a single row may have any stride but 0
    parameters = {
        "shape": shape,
        "sizes": list(map(stage.size, (batches, heads, pattern.queries, pattern.keys))),
        "views": {
            name: [fields[name], *map(stage.size, (view.start, *view.strides[:2], view.strides[2] or widest))]
            for name, view in by_name.items()
        },
        "scoring": scoring,
        "empty_row_is_zero": pattern.empty_row_is_zero,
        "written": list(pattern.makers),
        "operators_rows": stage.size(kept.result.shape[2]) if kept and pattern.is_operator else None,
        "rounds_by_default": not graph.is_live,
    }
    ops = around.in_order([*sides, *pattern.ops, *(op for view in by_name.values() for op in view.route.ops)])
    made = stage.finish(ops, parameters, outputs=outputs)
    recomputed = around.needed_elsewhere(ops, made.inputs.values(), outputs)
    readers = (around.position(reader) for value in outputs for reader in around.readers(value) if reader not in ops)
    if not set(recomputed).isdisjoint(pattern.ops) or any(at <= around.position(ops[-1]) for at in readers):
        raise UnfusableError
    return replace(made, recomputed=tuple(recomputed))


def _addressed(pattern: Pattern, sides: Sequence[Op], around: Neighbourhood, *, copies: bool) -> tuple[_Reading, Views]:
    """Of the ways to count batches and heads, the first of those that spare the most copies."""
    flat = _Reading.of(pattern, sides, 1)
    loads = sum(scalar.place is not None for scalar in needed_for([flat.term.score]))
    if loads > MAX_LOADS and not all(op.is_view for op in sides):
        raise UnfusableError
    routes, found = Routes.of(flat.term, pattern, around, copies=copies), list[tuple[_Reading, Views]]()
    for heads in dict.fromkeys(_head_counts(pattern, flat.term, routes)):
        reading = _Reading.of(pattern, sides, heads)
        if views := routes.views(reading.term, pattern.dtype):
            found.append((reading, views))
            if not views.detours:
                break
    if not found:
        raise UnfusableError
    return min(found, key=lambda pair: pair[1].detours)


def _head_counts(pattern: Pattern, flat: Term, routes: Routes) -> Iterator[Size]:
    """The model's own dimensions first. Where it folds the heads into the batch, a tensor's index may part them."""
    outer = pattern.outer
    yield from (times(*outer[dim:]) for dim in range(1, len(outer)))
    places = [scalar.place for scalar in needed_for([flat.score])]
    places += [route.place(element) for name, element in flat.elements.items() for route in routes.by_name[name]]
    for place in filter(None, places):
        digits = (digit for digit, _ in place.offset.terms if digit.source == BATCH)
        counts = {
            digit.count if digit.divisor == 1 else digit.divisor
            for digit in digits
            if digit.wraps or digit.divisor != 1
        }
        yield from sorted((count for count in counts if quotient(times(*outer), count)), key=str)
    yield from (1, times(*outer))


def _knobs_of(stage: Stage) -> Any:
    return backward_knobs if stage.parameters["shape"].summed_heads else knobs


def space(stage: Stage, target: Target) -> Space:
    found: Space = _knobs_of(stage).space(stage.parameters["shape"], target)
    scoring = stage.parameters["scoring"]
    if len(scoring.scores) == 1:
        return found
    # Under the evaluator's tolerance, large scores have to be rounded as the model rounds them.
    own, fast = scoring.scores
    knob = Knob(scoring.knob, (own, fast), own if stage.parameters["rounds_by_default"] else fast)
    other = {knob.name: own if knob.name == "TANH" and knob.default == fast else fast}

    def extended(variant: Variant) -> Variant:
        return replace(variant, knobs=(*variant.knobs, knob), runners_up=(other, *variant.runners_up))

    return Space(tuple(map(extended, found.variants)))


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    scoring = stage.parameters["scoring"]
    scores = scoring.scores[config.get(scoring.knob, next(iter(scoring.scores)))]
    return {**_knobs_of(stage).variables(stage.parameters["shape"], config), "scores": scores}


def launches(stage: Stage, config: Config) -> int:
    return int(_knobs_of(stage).launches(stage.parameters["shape"], config))


FAMILY = Family(match, space, rank=5, variables=variables, launches=launches)

"""Pointwise operations, those that only move elements, and writes to caches and counters, that no other stage took."""

from collections.abc import Mapping
from typing import Any

from autotune.fusion.family import Family
from autotune.fusion.in_place import writes_ending_at, written_shape
from autotune.fusion.joins import WRITE, copying
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.region import Region, grow
from autotune.fusion.space import Knob, Space, Target, Variant
from autotune.fusion.stage import Stage, StageBuilder
from autotune.ir.graph import Graph, Op
from autotune.ir.loops.index import SECTOR
from autotune.ir.sizes import Size, quotient, times

ONE_EACH = 256  # elements. For so few, all that counts is how long one thread takes.
FEW_GATHERED = 1 << 17  # the same, where a pack would be loaded element by element


def match(op: Op, around: Neighbourhood) -> Stage | None:
    writes = writes_ending_at(op, around) if op.mutates else copying(op, around) if op.function == WRITE else None
    region = writes or grow(op, around, with_statistics=False)
    if region is None:
        return None
    stage = StageBuilder("pointwise", around.graph)
    buffers = [stage.write_in_place(each) for each in region.ops if writes and each.result in region.outputs]
    writer = stage.writer(region.lane, region.outputs, half=region.has_halves)
    sweep = writer.elementwise(region.stores)
    count = stage.size(times(*(written_shape(op, around) or () if writes else region.outputs[0].shape)))
    starts = [f"uintptr_t(args.{name}) / sizeof *args.{name}" for name in buffers]  # no copy aligns those
    parameters = {"sweep": sweep, "count": count, "multiples": [*writer.multiples, *starts]}
    if not writes and (row_length := _transposed_row(region, around.graph)):
        parameters["row_length"] = stage.size(row_length)
    return stage.finish(region.ops, parameters, outputs=region.outputs)


def space(stage: Stage, target: Target) -> Space:
    sweep = stage.parameters["sweep"]
    streams, widths = sum(load.step != 0 for load in sweep.loads), (1, 2, 4, 8) if sweep.has_halves else (1, 2, 4)
    vec = 8 if sweep.suits_packs_of_eight else 4
    count = stage.parameters["count"]
    few = FEW_GATHERED if any(load.step is None or load.pack == 1 for load in sweep.loads) else ONE_EACH
    if sweep.has_halves and count.isdigit() and int(count) <= few and "row_length" not in stage.parameters:
        vec = 1

    def allows(config: Mapping[str, Any]) -> bool:
        across = config.get("ACROSS", 1)
        return bool(config["VEC"] in widths and across > 0 and config["THREADS"] % across == 0)

    knobs = (
        Knob("THREADS", (64, 128, 256, 512, 1024), 256),
        Knob("VEC", widths, vec),
        Knob("UNROLL", (1, 2, 4, 8), 2 if streams <= 2 else 1),
    )
    if "row_length" not in stage.parameters:
        return Space((Variant(knobs, allows, runners_up=({"THREADS": 512, "UNROLL": 1},) * sweep.has_halves),))
    tiles = (Knob("VARIANT", ("tiles",), "tiles"), *knobs, Knob("ACROSS", (2, 4, 8, 16), 16 // vec))
    return Space((Variant(tiles, allows), Variant((Knob("VARIANT", ("flat",), "flat"), *knobs), allows)))


def _transposed_row(region: Region, graph: Graph) -> Size | None:
    """How far apart in the output the neighbours of a scattered operand lie, where tiles would gather them."""
    count = times(*region.outputs[0].shape)
    for place in region.scattered:
        for digit, weight in place.offset.terms:
            is_innermost = digit.source == region.lane and weight == 1 and quotient(count, digit.divisor)
            if is_innermost and min(graph.largest(digit.divisor) // 2, graph.largest(digit.count)) >= SECTOR:
                return digit.divisor
    return None


FAMILY = Family(match, space, rank=90)

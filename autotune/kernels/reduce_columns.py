"""Statistics of rows beside sums of columns: a norm's backward with the gradients of its weight and of biases."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from autotune.fusion.family import Family
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.region import grow
from autotune.fusion.space import REGISTERS_PER_SM, Config, Knob, Space, Target, Variant, ceil_div, round_up
from autotune.fusion.stage import Stage, StageBuilder
from autotune.ir.graph import Op
from autotune.ir.loops.columns import column_sums, is_of_columns
from autotune.ir.loops.passes import Store
from autotune.ir.loops.scalars import ROW, STEP, Scalar, needed_for
from autotune.ir.sizes import times
from autotune.kernels.reduce import power_under, words_of

KNOBS = {"THREADS": (128, 256, 512, 1024), "PACKS": (1, 2, 3, 4, 8), "VEC": (1, 2, 4, 8), "AHEAD": (0, 1, 2)}
NEARBY = 64  # operations on either side, among which a sum of columns is looked for


def match(op: Op, around: Neighbourhood) -> Stage | None:
    region = grow(op, around, with_statistics=True, sums_columns=True) if _may_sum_columns(op, around) else None
    if region is None or region.rows is None or not (sums := column_sums(region.stores)):
        return None
    if len(region.stores) > len(region.outputs) or 2 * len(region.scattered) > len(region.places):
        return None
    stage, length = StageBuilder("reduce_columns", around.graph), times(*region.rows.along)
    writer = stage.writer(STEP, region.outputs, half=region.has_halves)
    of_rows = [store for store in region.stores if not is_of_columns(store)]
    parameters = {
        "settlements": writer.settlements(of_rows, sums),
        "keeping": writer.passes(of_rows, sums, keeping=True),
        "row": writer.row,
        "columns": list(map(writer.name, sums)),
        "finish": writer.elementwise(list(filter(is_of_columns, region.stores)), sums),
        "of_row": [writer.access(place, each) for each in _loads_of_a_row(region.stores) if (place := each.place)],
        "rows": stage.size(times(*region.rows.across)),
        "length": length,
        "widest_pack": 1 if writer.multiples else math.gcd(writer.widest_pack, around.graph.largest(length)),
    }
    return stage.finish(region.ops, parameters, outputs=region.outputs, launches=2)


def _loads_of_a_row(stores: Sequence[Store]) -> Iterator[Scalar]:
    """Such as a saved mean. It comes from memory too, and the row has to wait for it."""
    scalars = needed_for(scalar for _, scalar in stores)
    return (each for each in scalars if each.place and each.place.variables == {ROW} and not each.place.bounds)


def _may_sum_columns(op: Op, around: Neighbourhood) -> bool:
    """Whether it is a backward's statistic of rows that have a fixed length. Growing a region costs more than this."""
    is_written_out = op.name == "sum" and around.graph.is_backward
    first = around.first_result(op) if is_written_out or op.name.endswith("norm_backward") else None
    rows = first and first.rows
    if not rows or rows.dims != tuple(range(len(rows.shape)))[-len(rows.dims) :]:
        return False
    length, at = times(*rows.along), around.position(op)
    if not isinstance(length, int) or 1 in (length, times(*rows.across)):
        return False
    nearby = around.graph.ops[max(0, at - NEARBY) : at + NEARBY]
    sums = (each for each in nearby if each.name == "sum" and 0 in (each.arguments.get("dim") or ()))
    return not is_written_out or any(times(*each.result.shape) == length for each in sums)


def space(stage: Stage, target: Target) -> Space:
    work = _Work(stage.parameters)
    default = work.default()
    knobs = tuple(Knob(name, values, default[name]) for name, values in KNOBS.items())
    return Space((Variant(knobs, work.allows, runners_up=({"THREADS": 256, "PACKS": 2}, {"AHEAD": 0})),))


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    work = _Work(stage.parameters)
    blocks = REGISTERS_PER_SM // (work.registers(config) * work.threads(config))
    shape = {"team": work.team(config), "threads": work.threads(config), "min_blocks": max(1, blocks)}
    # What include/row_passes.cu.j2 asks of a stage whose rows are always kept.
    passes = {"KEEP": 1, "falls_back": False, "lane": STEP, "streaming": work.parameters["keeping"]}
    return {**config, **shape, **passes, "kept_types": work.kept_types}


@dataclass(frozen=True)
class _Work:
    """What a stage asks of a configuration."""

    parameters: Mapping[str, Any]

    @cached_property
    def kept_types(self) -> dict[str, str]:
        return {name: kind for each in self.parameters["keeping"] for kind, name in each.recalls}

    def team(self, knobs: Mapping[str, Any]) -> int:
        """The threads that share a row: whole warps, or a power of two."""
        needed = ceil_div(self.parameters["length"], knobs["VEC"] * knobs["PACKS"])
        return round_up(needed, 32) if needed > 32 else power_under(2 * needed - 1)

    def threads(self, knobs: Mapping[str, Any]) -> int:
        return int(max(1, knobs["THREADS"] // self.team(knobs)) * self.team(knobs))

    def registers(self, knobs: Mapping[str, Any]) -> int:
        first, *later = ([load.type for load in each.loads] for each in self.parameters["keeping"])
        held = max(words_of(types, knobs["VEC"]) for types in (first, self.kept_types.values()))
        held += sum(words_of(types, knobs["VEC"]) for types in later) + len(self.parameters["columns"]) * knobs["VEC"]
        return round_up(held * knobs["PACKS"] + 32, 8)

    def allows(self, knobs: Mapping[str, Any]) -> bool:
        vec, packs = knobs["VEC"], knobs["PACKS"]
        if min(vec, packs) < 1 or knobs["AHEAD"] < 0 or self.parameters["widest_pack"] % vec or knobs["THREADS"] % 32:
            return False
        threads, all_are_used = self.threads(knobs), (packs - 1) * vec * self.team(knobs) < self.parameters["length"]
        most = min(255, REGISTERS_PER_SM // round_up(threads, 128))
        return all_are_used and threads <= 1024 and self.registers(knobs) <= most

    def default(self) -> dict[str, int]:
        widest = 8 if all(each.suits_packs_of_eight for each in self.parameters["keeping"]) else 4
        usual = {"THREADS": 512, "VEC": min(widest, self.parameters["widest_pack"]), "AHEAD": 1}
        choices = [usual | {"PACKS": packs} for packs in KNOBS["PACKS"]]
        return next(filter(self.allows, choices), choices[0])


FAMILY = Family(match, space, rank=49, variables=variables)

"""Grouped convolution of channels_last images in half precision."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from autotune.fusion.by_channel import ByChannel, between_permutations
from autotune.fusion.chain import epilogue_of
from autotune.fusion.family import Family
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.space import REGISTERS_PER_SM, SMS, Config, Knob, Space, Target, Variant, ceil_div, round_up
from autotune.fusion.stage import Stage, StageBuilder
from autotune.fusion.windows import Window, windows_of
from autotune.ir.graph import Op
from autotune.ir.limits import groups_fill_packs
from autotune.ir.pointwise import HALVES, has_one_float_type

PACK = 8  # channels in 16 bytes
MOST_COLUMNS, WIDEST_TILE = 128, 32
WARPS, M_TILES = (2, 4, 8), (1, 2, 4)


class Tile(NamedTuple):
    height: int
    width: int


@dataclass(frozen=True)
class Layer:
    """Sizes that vary at run time are given at their largest."""

    groups: int
    group_in: int
    group_out: int
    down: Window
    across: Window
    lines: int  # of all output images
    width: int

    @property
    def sharers(self) -> int:
        """The groups in a unit, which has whole packs of channels."""
        return ceil_div(PACK, self.group_in)

    @property
    def column_counts(self) -> tuple[int, ...]:
        unit, whole = self.sharers * self.group_out, self.groups * self.group_out
        counts = range(PACK, MOST_COLUMNS + 1, PACK)
        return tuple(count for count in counts if whole % count == 0 and 0 in (count % unit, unit % count))

    def tile(self, knobs: Mapping[str, Any]) -> Tile:
        width = ceil_div(self.width, ceil_div(self.width, WIDEST_TILE))
        return Tile(_pixels(knobs) // width, width)

    def operand_bytes(self, knobs: Mapping[str, Any]) -> int:
        """A block's patch and weights, as they lie in shared memory."""
        tile, packs = self.tile(knobs), self.sharers * self.group_in // PACK
        units = ceil_div(knobs["COLUMNS"], self.sharers * self.group_out)
        patch = self.down.reach(tile.height) * self.across.reach(tile.width) * (units * packs | 1)
        return int(16 * (patch + knobs["COLUMNS"] * (round_up(self.down.kernel * self.across.kernel * packs, 4) + 1)))

    def shared_bytes(self, knobs: Mapping[str, Any]) -> int:
        return max(self.operand_bytes(knobs), 16 * _pixels(knobs) * (int(knobs["COLUMNS"]) // PACK | 1))

    def registers(self, knobs: Mapping[str, Any]) -> int:
        of_unit = min(knobs["COLUMNS"], self.sharers * self.group_out)
        held = knobs["M_TILES"] * (knobs["COLUMNS"] // 4 + of_unit * self.sharers // 2 + 5) + of_unit // 2
        return round_up(max(held + 24, 72), 8)

    def resident(self, knobs: Mapping[str, Any], target: Target) -> int:
        """Blocks on an SM."""
        by_registers = REGISTERS_PER_SM // (32 * int(knobs["WARPS"]) * self.registers(knobs))
        return min(by_registers, target.shared_bytes // self.shared_bytes(knobs))

    def cycles(self, knobs: Mapping[str, Any], target: Target) -> float:
        """An estimate. A block's steps wait for each other, and overlap only with those of the others on its SM."""
        tile, columns, resident = self.tile(knobs), knobs["COLUMNS"], self.resident(knobs, target)
        blocks = ceil_div(self.lines, tile.height) * ceil_div(self.width, tile.width) * self.groups * self.group_out
        turns = ceil_div(blocks // columns, SMS)
        moving = (self.operand_bytes(knobs) + 2 * _pixels(knobs) * columns) / 24 * (1 + 16 / columns)
        steps = self.down.kernel * self.across.kernel * self.sharers * self.group_in / 16
        units = ceil_div(columns, self.sharers * self.group_out)
        reading = knobs["WARPS"] * steps * (4 * knobs["M_TILES"] * units + columns / 4)
        alone = moving + reading * max(1, 8 / knobs["WARPS"]) + 3000
        return float(max(moving, reading) * turns + alone * ceil_div(turns, resident))


def match(op: Op, around: Neighbourhood) -> Stage | None:
    if op.function != "aten.conv2d.default" or op.result.dtype not in HALVES or not has_one_float_type(op):
        return None
    weight, bias, groups = (op.arguments[name] for name in ("weight", "bias", "groups"))
    views, windows, weight_view = between_permutations(op, op, around), windows_of(op, 2), around.producer(weight)
    if not (views and windows and weight_view and groups_fill_packs(weight.shape, groups)) or 0 in op.result.shape:
        return None
    is_permuted = weight_view.name == "permute" and list(weight_view.arguments["dims"]) == [0, 3, 1, 2]
    if not (is_permuted and around.is_transparent(weight_view)):
        return None
    before, after = views
    x, (images, _, *outputs), largest = before.operands[0], op.result.shape, around.graph.largest

    stage, epilogue = StageBuilder("grouped", around.graph), epilogue_of(after, around)
    stage.tensor("x", x)
    stage.tensor("weight", weight_view.operands[0])
    if bias:
        stage.tensor("bias", bias)
    lines, width = largest(images) * largest(outputs[0]), largest(outputs[1])
    parameters = {
        "layer": Layer(groups, weight.shape[1], weight.shape[0] // groups, windows[0], windows[1], lines, width),
        "images": stage.size(images),
        "inputs": tuple(map(stage.size, x.shape[1:3])),
        "outputs": tuple(map(stage.size, outputs)),
        "has_bias": bool(bias),
        "epilogue": ByChannel.of(epilogue, stage),
    }
    ops = around.in_order([before, weight_view, op, after, *epilogue.ops])
    return stage.finish(ops, parameters, outputs=[epilogue.result])


def space(stage: Stage, target: Target) -> Space:
    layer: Layer = stage.parameters["layer"]
    choices = {"COLUMNS": layer.column_counts, "WARPS": WARPS, "M_TILES": M_TILES}

    def allows(knobs: Mapping[str, Any]) -> bool:
        is_known = all(knobs[name] in values for name, values in choices.items())
        return (
            target.capability >= 80 and is_known and layer.registers(knobs) < 256 and layer.resident(knobs, target) > 0
        )

    points = [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
    first, *others = sorted(filter(allows, points), key=lambda knobs: layer.cycles(knobs, target)) or points
    knobs = (Knob(name, values, first[name]) for name, values in choices.items())
    arithmetic = Knob("ARITHMETIC", (stage.dtype,), stage.dtype)
    return Space((Variant((arithmetic, *knobs), allows, runners_up=tuple(others[:3])),))


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    layer: Layer = stage.parameters["layer"]
    return {**config, "tile": layer.tile(config), "min_blocks": layer.resident(config, Target())}


def _pixels(knobs: Mapping[str, Any]) -> int:
    return int(16 * knobs["WARPS"] * knobs["M_TILES"])


FAMILY = Family(match, space, rank=8, variables=variables)

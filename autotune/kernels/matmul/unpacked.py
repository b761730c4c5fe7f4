"""The knobs of a float32 product that is too small to pack an operand for, or a batch of such."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from autotune.fusion.space import REGISTERS_PER_SM, SMS, Config, Knob, Target, Variant, at_most, ceil_div
from autotune.fusion.stage import Stage
from autotune.ir.sizes import times

NAME = "unpacked"
SIDES, DEPTHS = (4, 8, 16, 32, 64, 128, 256), (4, 8, 16, 32, 64, 128, 256, 512)
TEAMS, SPLITS = (1, 2, 4, 8, 16, 32, 64), (1, 2, 4, 8, 16, 32)
SHORT = 1 << 26  # multiplications, which the GPU makes in about the time of two launches
FEW_PER_ELEMENT = 24  # multiplications for each element that is moved, up to which memory is slower than FMA


class _Sizes(NamedTuple):
    batches: int
    m: int
    n: int
    k: int

    @classmethod
    def of(cls, stage: Stage) -> "_Sizes":
        given, largest = stage.parameters, stage.parameters["largest"]
        sizes = largest["batches"], given["left"]["largest_rows"], given["right"]["largest_rows"], largest["depth"]
        return cls(*(max(1, size) for size in sizes))

    def tiles(self, tile_m: int, tile_n: int) -> int:
        return self.batches * ceil_div(self.m, tile_m) * ceil_div(self.n, tile_n)

    @property
    def per_element(self) -> float:
        return self.m * self.n * self.k / (self.m * self.n + (self.m + self.n) * self.k)


def goes_first(stage: Stage) -> bool:
    sizes = _Sizes.of(stage)
    are_batched = stage.parameters["left"]["is_batched"] and stage.parameters["right"]["is_batched"]
    is_small = sizes.k <= 128 and min(sizes.m, sizes.n) <= 64 and sizes.per_element <= FEW_PER_ELEMENT
    is_short = (
        sizes.batches * sizes.k * max(sizes.m, sizes.n) * max(32, min(sizes.m, sizes.n)) <= SHORT
    )  # few rows still read all weights
    return is_short or (are_batched and is_small)


def is_worth_a_trial(stage: Stage) -> bool:
    sizes = _Sizes.of(stage)
    return math.prod(sizes) <= 4 * SHORT or (sizes.batches > 1 and sizes.per_element <= 2 * FEW_PER_ELEMENT)


def launches_on(knobs: Mapping[str, Any], target: Target) -> bool:
    return target.capability >= 80 and _shared_bytes(knobs, buffers=2) <= target.shared_bytes


def variant(stage: Stage, target: Target) -> Variant:
    sizes, is_chained = _Sizes.of(stage), "first" in stage.parameters

    def allows(knobs: Mapping[str, Any]) -> bool:
        sides = knobs["TILE_M"], knobs["TILE_N"], knobs["TILE_K"]
        if (
            any(it < 1 or it & it - 1 for it in (*sides, knobs["TEAMS"]))
            or min(sides) < 4
            or knobs["PATCH"] not in (4, 8)
        ):
            return False
        if is_chained:  # each thread makes as much of the left operand as of the result
            is_whole = knobs["TILE_K"] == knobs["TILE_N"] >= sizes.k and knobs["TEAMS"] == knobs["SPLIT"] == 1
            return bool(is_whole and max(sides) <= 64 and _threads(knobs) >= 32 and launches_on(knobs, target))
        return bool(
            launches_on(knobs, target)
            and knobs["ARITHMETIC"] == "float32"
            and (32 <= _threads(knobs) <= REGISTERS_PER_SM // _registers(knobs) or _threads(knobs) == 32)
            and all(side < 2 * size or side <= 32 for side, size in zip(sides, sizes[1:], strict=True))
            and 4 * knobs["TEAMS"] <= knobs["TILE_K"]
            and 1 <= knobs["SPLIT"] <= ceil_div(sizes.k, knobs["TILE_K"])
        )

    values = {"TILE_M": SIDES, "TILE_N": SIDES, "TILE_K": DEPTHS, "PATCH": (4, 8), "TEAMS": TEAMS, "SPLIT": SPLITS}
    others = (value for name, value in stage.inputs.items() if name not in ("left", "right"))
    default = _default(sizes, has_addend=times(*stage.output.shape) in (times(*value.shape) for value in others))
    if is_chained:
        default |= {"TILE_M": _covering(sizes.m), "TEAMS": 1, "SPLIT": 1}
        default |= dict.fromkeys(("TILE_N", "TILE_K"), _covering(max(sizes.n, sizes.k)))
    return Variant(
        (
            Knob("VARIANT", (NAME,), NAME),
            Knob("ARITHMETIC", ("float32",), "float32"),
            *(Knob(name, each, default[name]) for name, each in values.items()),
            Knob("STORES", ("kept", "evicted"), "kept"),
        ),
        allows,
    )


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    depth = stage.parameters["depth"]
    buffers = 1 if depth.isdigit() and int(depth) <= int(config["TILE_K"]) * int(config["SPLIT"]) else 2
    blocks = REGISTERS_PER_SM // (_registers(config) * _threads(config))
    blocks = min(blocks, Target().shared_bytes // (_shared_bytes(config, buffers) + 1024), 16)
    vectors = [name for name, value in stage.inputs.items() if value.shape == (_Sizes.of(stage).n,)]
    return {"buffers": buffers, "vectors": vectors, "min_blocks": max(1, blocks)}


def _default(sizes: _Sizes, *, has_addend: bool) -> dict[str, int]:
    """The largest tiles of which each SM gets one, and teams that make up for small ones."""
    m, n = (min(64, _covering(size)) for size in (sizes.m, sizes.n))
    m, n = min(_covering(sizes.m), 4096 // n, SIDES[-1]), min(_covering(sizes.n), 4096 // m, SIDES[-1])
    while 3 * sizes.tiles(m, n) < 2 * SMS and m * n > 64:
        m, n = (m // 2, n) if m > n else (m, n // 2)
    is_crowded = sizes.tiles(m, n) > 4 * SMS  # then other blocks hide a block's waits
    patch = 8 if is_crowded and m * n >= 4096 and not has_addend else 4  # whose loads need more threads to hide behind
    team = m * n // patch**2
    depth = at_most(
        min(_covering(sizes.k), (64 if sizes.k <= 64 else 32) if is_crowded else (40 << 10) // (4 * (m + n))), DEPTHS
    )
    teams = max(32 // team, 1 if is_crowded else min(256 // team, depth // 8))
    split = at_most(min(SMS // sizes.tiles(m, n), sizes.k // (2 * depth)), SPLITS) if sizes.k > 8 * depth else 1
    return {"TILE_M": m, "TILE_N": n, "TILE_K": max(depth, 4 * teams), "PATCH": patch, "TEAMS": teams, "SPLIT": split}


def _covering(size: int) -> int:
    return max(4, 1 << (size - 1).bit_length())


def _threads(knobs: Mapping[str, Any]) -> int:
    down, across = (max(1, knobs[side] // knobs["PATCH"]) for side in ("TILE_M", "TILE_N"))
    return int(down * across * knobs["TEAMS"])


def _registers(knobs: Mapping[str, Any]) -> int:
    return 168 if knobs["PATCH"] == 8 else 80


def _shared_bytes(knobs: Mapping[str, Any], buffers: int) -> int:
    m, n = knobs["TILE_M"], knobs["TILE_N"]
    return int(4 * max(buffers * (m + n) * (knobs["TILE_K"] + 4), m * n * knobs["TEAMS"] * (knobs["TEAMS"] > 1)))

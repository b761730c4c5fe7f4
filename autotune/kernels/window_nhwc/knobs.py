"""The knobs of both variants, and the estimate that chooses a strip."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from autotune.fusion.by_channel import ByChannel
from autotune.fusion.space import (
    REGISTERS_PER_SM,
    SMS,
    Config,
    Knob,
    Space,
    Target,
    Variant,
    at_most,
    ceil_div,
    round_up,
)
from autotune.fusion.stage import Stage
from autotune.fusion.windows import Window

VECS, RUNS, AHEADS, BANDS = (1, 2, 4, 8), (1, 2, 3, 4, 5, 6, 7, 8), (1, 2), (1, 2, 3, 4, 7, 8, 14, 16)
TEAMS, BATCHES = (1, 2, 4, 8, 16, 32), (1, 2, 4, 8)
THREADS, SHORTLIST, MOST_NORMED_BY_A_LANE = 128, 12, 32
# For the estimate, in cycles of an SM.
TRIP_TO_MEMORY, MEMORY_BYTES, L2_BYTES = 900, 14, 28


class Strip(NamedTuple):
    """The knobs of sliding.cu.j2."""

    vec: int
    run: int
    rows: int
    ahead: int

    @classmethod
    def of(cls, config: Config) -> "Strip":
        return cls(*(int(config[name.upper()]) for name in cls._fields))

    @property
    def knobs(self) -> dict[str, int]:
        return {name.upper(): value for name, value in self._asdict().items()}


class Axis:
    """An axis as `Pieces` of sliding.cu.j2 cuts it."""

    def __init__(self, described: Mapping[str, Any]) -> None:
        self.window = window = Window(*(described[field] for field in Window._fields))
        self.out: int = described["largest_out"]
        self.taps: int = window.kernel or described["largest_size"] // self.out + 1
        shared = math.gcd(window.stride, window.dilation)
        self.spacing, self.step = window.dilation // shared, window.stride // shared

    def pieces(self, length: int) -> int:
        return self.spacing * ceil_div(ceil_div(self.out, self.spacing), length)

    def loads(self, outputs: int) -> int:
        return min(self.step, self.taps) * (outputs - 1) + self.taps


class Layer:
    """A stage's parameters, and what follows from them for each variant's knobs."""

    def __init__(self, stage: Stage) -> None:
        parameters = stage.parameters
        self.axes = tuple(map(Axis, parameters["axes"].values()))
        self.down, self.across = self.axes[1], self.axes[2]
        self.images: int = parameters["largest_images"]
        self.channels: int = parameters["largest_channels"]
        self.prologue: ByChannel = parameters["prologue"]
        self.epilogue: ByChannel = parameters["epilogue"]
        self.in_bytes, self.out_bytes = int(parameters["in_bytes"]), int(parameters["out_bytes"])
        self.convolves, self.has_norm = bool(parameters["kind"] == "convolution"), bool(parameters["norm"])
        self.can_slide = not parameters["volume"] and not any(axis.window.adaptive for axis in self.axes)
        self.taps: int = math.prod(axis.taps for axis in self.axes)
        self.outputs = self.images * self.channels * math.prod(axis.out for axis in self.axes)
        self.open, self.lines = ceil_div(self.down.taps, self.down.step), min(self.down.step, self.down.taps)
        widest = math.gcd(self.channels, 16 // self.in_bytes) if parameters["multiplier"] == 1 else 1
        self.vecs = tuple(vec for vec in VECS if vec <= widest)

    def threads(self, strip: Strip) -> int:
        return round_up(self.channels // strip.vec, 32) if self.has_norm else THREADS

    def norm_teams(self) -> tuple[int, ...]:
        return tuple(
            team for team in TEAMS if self.channels % team == 0 and self.channels <= team * MOST_NORMED_BY_A_LANE
        )

    def shared_bytes(self, strip: Strip, batch: int = 1) -> int:
        staged = 2 * batch if batch < strip.rows else strip.rows
        weights = self.convolves * min(self.channels, self.threads(strip) * strip.vec) * self.taps * self.in_bytes
        return weights + self.has_norm * self.channels * (8 + staged * strip.run * self.out_bytes) + 32

    def registers(self, strip: Strip) -> int:
        vec, run, _, ahead = strip
        loads, words = self.lines * self.across.loads(run), ceil_div(vec * self.in_bytes, 4)
        held = self.convolves * (self.taps + 1) + self.open * run + len(self.prologue.row) + len(self.epilogue.row)
        in_flight = ahead * loads * len(self.prologue.sweep.loads) + run * len(self.epilogue.sweep.loads)
        return vec * (held + self.across.loads(run)) + words * in_flight + 24 + 8 * self.has_norm

    def resident_blocks(self, strip: Strip) -> int:
        registers = round_up(self.registers(strip), 8)
        warps = 4 * min(REGISTERS_PER_SM // (4 * 32 * registers), 16) if registers < 256 else 0
        return min(32 * warps // self.threads(strip), 32)

    def cycles(self, strip: Strip) -> float:
        """Roughly how long the kernel takes: by its instructions, by its bytes, and by its trips to memory."""
        vec, run, rows, ahead = strip
        threads, bands = self.threads(strip), self.down.pieces(rows)
        strips = self.images * bands * self.across.pieces(run)
        blocks = ceil_div(strips if self.has_norm else ceil_div(strips * self.channels, vec * threads), SMS)
        resident = min(blocks, self.resident_blocks(strip))
        padding = 2 * self.down.window.pad / self.down.window.stride * self.down.spacing / bands
        steps = rows + max(0.0, self.open - 1 - padding)

        loads = self.lines * self.across.loads(run)
        widening = (self.in_bytes == 2) + len(self.prologue.sweep.lines) + (not self.convolves)
        arithmetic = self.taps if self.convolves else self.lines * self.across.taps + self.down.taps
        finishing = 2 + vec * (len(self.epilogue.sweep.lines) + 10 * self.has_norm)
        setting_up = 100 + self.convolves * self.taps * (2 + vec) + vec * len(self.epilogue.row) * 2
        instructions = setting_up + steps * (25 + loads * (1 + vec * widening) + run * vec * arithmetic)
        instructions += rows * run * finishing
        # An SM has four schedulers, each of which needs a few warps to keep busy.
        issuing = ceil_div(blocks * threads, 128) * instructions * (1 + 32 / max(resident * threads, 128))

        inputs = self.outputs * self.lines * min(self.across.step, self.across.taps)
        from_l2 = strips * self.channels * (steps * loads * self.in_bytes + rows * run * self.out_bytes)
        moving = max((inputs * self.in_bytes + self.outputs * self.out_bytes) / MEMORY_BYTES, from_l2 / L2_BYTES) / SMS
        waiting = ceil_div(blocks, resident) * TRIP_TO_MEMORY * (1 + ceil_div(math.ceil(steps), ahead))
        return float((issuing**3 + moving**3 + waiting**3) ** (1 / 3))

    def strips(self) -> list[Strip]:
        """Those that fit, the likeliest winner first."""
        height = ceil_div(self.down.out, self.down.spacing)
        heights = {ceil_div(height, bands) for bands in BANDS} | {rows for rows in (1, 2, 4, 8, 16) if rows < height}
        runs = [run for run in RUNS if run == 1 or self.across.pieces(run) < self.across.pieces(run - 1)]
        strips = itertools.starmap(Strip, itertools.product(self.vecs, runs, sorted(heights), AHEADS))
        useful = (strip for strip in strips if strip.ahead < strip.rows + self.open and self.resident_blocks(strip))
        return sorted(useful, key=self.cycles) if self.can_slide else []

    def batch(self, team: int) -> int:
        """Taps that a thread of direct.cu.j2 loads at once."""
        share = ceil_div(self.taps, team)
        return ceil_div(share, ceil_div(share, max(1, 9 // max(1, len(self.prologue.sweep.loads)))))


def space(stage: Stage, target: Target) -> Space:
    layer = Layer(stage)
    sliding = _sliding(layer, target)
    if layer.convolves:
        return Space(tuple(sliding))
    # Small windows overlap in L1. Walking down the image saves more than it costs only where they share most taps.
    shares_most = layer.taps > 4 * layer.down.step * layer.across.step
    return Space((*sliding, _direct(layer)) if shares_most else (_direct(layer), *sliding))


def _sliding(layer: Layer, target: Target) -> list[Variant]:
    """The sliding variant, with only the strips that the estimate likes. A value that the user adds only has to fit."""
    shortlist = [strip for strip in layer.strips() if layer.shared_bytes(strip) <= target.shared_bytes][:SHORTLIST]
    teams = layer.norm_teams()
    if not shortlist or (layer.has_norm and not teams):
        return []
    offered = [tuple(sorted(set(values))) for values in zip(*shortlist, strict=True)]

    def allows(knobs: Mapping[str, Any]) -> bool:
        strip, batch = Strip.of(knobs), knobs.get("BATCH", 1)
        if min(*strip, batch) < 1 or strip.vec not in layer.vecs or (layer.has_norm and knobs["TEAM"] not in teams):
            return False
        is_users = any(value not in values for value, values in zip(strip, offered, strict=True))
        fits = layer.resident_blocks(strip) > 0 and layer.shared_bytes(strip, batch) <= target.shared_bytes
        return fits and (is_users or strip in shortlist)

    knobs = [Knob("VARIANT", ("sliding",), "sliding"), *map(Knob, shortlist[0].knobs, offered, shortlist[0])]
    if layer.has_norm:
        knobs += [Knob("TEAM", teams, at_most(layer.channels / 12, teams)), Knob("BATCH", BATCHES, 1)]
    return [Variant(tuple(knobs), allows, runners_up=tuple(strip.knobs for strip in shortlist[1:3]))]


def _direct(layer: Layer) -> Variant:
    def allows(knobs: Mapping[str, Any]) -> bool:
        team, threads = knobs["TEAM"], knobs["THREADS"]
        is_team = team == 1 or (team > 1 and threads % team == 0 and 4 * team <= layer.taps)
        return bool(is_team and knobs["VEC"] in layer.vecs and 0 < threads <= 1024)

    vec = layer.vecs[-1]
    knobs = (
        Knob("VARIANT", ("direct",), "direct"),
        Knob("VEC", layer.vecs[-2:], vec),
        Knob("TEAM", TEAMS, at_most(min(layer.taps / 8, 1024 * SMS * vec / layer.outputs), TEAMS)),
        Knob("THREADS", (128, 256), 128),
    )
    return Variant(knobs, allows)


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    layer = Layer(stage)
    if config["VARIANT"] == "direct":
        return {**config, "BATCH": layer.batch(int(config["TEAM"]))}
    strip = Strip.of(config)
    return {**config, "THREADS": layer.threads(strip), "min_blocks": max(1, layer.resident_blocks(strip))}


def launches_on(stage: Stage, config: Config, target: Target) -> bool:
    if config["VARIANT"] == "direct":
        return True
    return Layer(stage).shared_bytes(Strip.of(config), int(config.get("BATCH", 1))) <= target.shared_bytes

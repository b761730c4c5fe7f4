"""Sliding windows in 1 to 3 dimensions: max, average and adaptive pooling, and depthwise convolution."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping
from functools import cache
from statistics import fmean
from typing import Any, NamedTuple

from autotune.fusion.chain import epilogue_of, prologue_of
from autotune.fusion.family import Family
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.region import FLAT
from autotune.fusion.sliding import sliding_of, work_before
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
from autotune.fusion.stage import Stage, StageBuilder
from autotune.fusion.windows import Window
from autotune.ir.graph import Op
from autotune.ir.pointwise import HALVES

RUNS, ROWS, TILED_THREADS, WALKS = (1, 3, 5, 7, 9, 15), (1, 2, 4, 7, 8), (64, 128, 256), (1, 2, 4, 8, 16, 64)
TEAMS, UNROLLS = (1, 2, 4, 8, 16, 32, 128, 256), (1, 2, 4, 8)
MAX_HELD_TAPS, MAX_UNROLLED_TAPS, SHORTLIST = 128, 2048, 8
REGISTERS_PER_QUARTER_SM = REGISTERS_PER_SM // 4


def match(op: Op, around: Neighbourhood) -> Stage | None:
    sliding = sliding_of(op, around)
    if sliding is None:
        return None
    stage, x, ops, rank = StageBuilder("window", around.graph), sliding.x, sliding.ops, len(sliding.windows)
    prologue = prologue_of(x, around, work_before(ops[0], x, around))
    epilogue = epilogue_of(ops[-1], around, may_cast=True)
    if not prologue.ops:
        stage.tensor("x", x)
    coordinates = {"image": len(x.shape) - rank - 1, "channel": 1, "pixel": rank}
    parameters = {
        **sliding.parameters(stage),
        "has_prologue": bool(prologue.ops),
        "prologue": prologue.function(stage, {FLAT: len(x.shape)}),
        "epilogue": epilogue.function(stage, coordinates, stored=True),
    }
    return stage.finish(list(dict.fromkeys([*prologue.ops, *ops, *epilogue.ops])), parameters)


class Tile(NamedTuple):
    """The constants of tiled.cu.j2, which explains them."""

    across: int
    down: int
    planes: int
    runs: int  # of neighbouring outputs
    vec: int
    box_width: int
    box_height: int
    copy_width: int
    copy_height: int
    pitch: int
    plane_pitch: int
    passes: float  # through the banks, for one read of a warp

    @property
    def threads(self) -> int:
        return round_up(self.across * self.down * self.planes, 32)


class Layer:
    """A stage's parameters, and what follows from them for each variant's knobs."""

    def __init__(self, stage: Stage) -> None:
        parameters, axes = stage.parameters, list(stage.parameters["axes"].values())
        self.half = stage.dtype in HALVES
        self.widens = self.half and not parameters["has_prologue"]
        self.windows = [Window(*(axis[field] for field in Window._fields)) for axis in axes]
        self.depth, self.height, self.width = self.windows
        self.out_depth, self.out_height, self.out_width = (int(axis["largest_out"]) for axis in axes)
        self.fixed_height, self.fixed_width = (int(axis["fixed_size"] or 0) for axis in axes[1:])  # 0: it varies
        self.volume, self.convolves = bool(parameters["volume"]), parameters["kind"] == "convolution"
        images, channels = int(parameters["largest_images"]), int(parameters["largest_channels"])
        self.planes, self.length = (images * channels, self.out_depth) if self.volume else (channels, images)
        self.outputs = self.planes * self.length * self.out_height * self.out_width
        self.taps: int = math.prod(axis["kernel"] or axis["largest_size"] // axis["largest_out"] + 1 for axis in axes)
        self.rolled = self.taps > MAX_HELD_TAPS
        self.open = ceil_div(self.depth.reach(1), self.depth.stride)

        width = self.width
        dense = self.fixed_width and width.dilation == 1 and not width.adaptive
        widest = 8 if self.half else 4
        self.pack = math.gcd(self.fixed_width, width.kernel, width.stride, width.pad, widest) if dense else 1
        self.packs = self.taps // self.pack

    def batch(self, team: int) -> int:
        """Packs that a thread of direct.cu.j2 loads of one window at once."""
        share = ceil_div(self.packs, team)
        return ceil_div(share, ceil_div(share, 32 // self.pack))

    def tile(self, run: int, rows: int, threads: int) -> Tile:
        """A block's tile: as wide as the threads allow, then as high, then as many planes, each evened out."""
        all_across, all_down = ceil_div(self.out_width, run), ceil_div(self.out_height, rows)
        across = _evened(all_across, threads)
        if across < all_across:
            across = round_up(across, 8)  # so that each tile starts on a sector
        elif not self.fixed_width:
            across = round_up(across, 4)  # a wider input needs a second tile, which must start on a pack
        down = _evened(all_down, threads // across)
        whole_planes = across >= all_across and down == all_down
        planes = _evened(self.planes, threads // (across * down)) if whole_planes else 1
        runs = min(down * rows, self.out_height) if across < all_across else planes if self.volume else 1

        def with_copies_of(vec: int) -> Tile:
            width = round_up(-self.width.pad % vec + self.width.reach(across * run), vec)
            height, pack = self.height.reach(down * rows), math.gcd(self.width.stride, 4)
            copy_width, copy_height = min(width, self.fixed_width or width), min(height, self.fixed_height or height)
            strides = rows * self.height.stride, run * self.width.stride
            pitches = _pitches((planes, down, across), strides, (height, width), min(vec, 4), pack)
            return Tile(across, down, planes, runs, vec, width, height, copy_width, copy_height, *pitches)

        # Narrower copies allow more pitches, which pays where the arithmetic outweighs the copying.
        widths = (8, 4, 2) if self.widens and self.fixed_width else (4, 2, 1)
        vecs = [vec for vec in widths if self.fixed_width % vec == 0] or [1]
        tiles = map(with_copies_of, vecs if self.convolves and self.taps >= 25 else vecs[:1])
        return min(tiles, key=lambda tile: tile.passes + 1 / tile.vec)

    def tiles(self, tile: Tile, run: int, rows: int) -> int:
        """The number of tiles in one step of the walk."""
        across, down = ceil_div(self.out_width, tile.across * run), ceil_div(self.out_height, tile.down * rows)
        return across * down * ceil_div(self.planes, tile.planes)

    def resident_blocks(self, tile: Tile, patch: int, stages: int, shared_bytes: int) -> int:
        registers = 56 + (self.open + 1) * patch + (self.taps if self.convolves and not self.rolled else 0)
        landing = self.widens * tile.copy_height * tile.copy_width * 5 // 8  # some of the threads' places stay empty
        words = tile.planes * (stages * tile.plane_pitch + landing + tile.across * tile.down * patch)
        warps = 4 * (REGISTERS_PER_QUARTER_SM // (32 * round_up(registers, 8))) if registers < 256 else 0
        return min(shared_bytes // (4 * words + 1024), 32 * warps // tile.threads, 32)

    def cost(self, run: int, rows: int, threads: int, stages: int, shared_bytes: int) -> float:
        """Roughly the cycles that all tiles of one step take, or infinity where the patch does not fit."""
        tile, patch = self.tile(run, rows, threads), run * rows
        blocks = self.resident_blocks(tile, patch, stages, shared_bytes)
        unrolled = patch * (self.taps // self.height.kernel if self.rolled else self.taps)
        too_high = rows > 1 and (self.rolled or self.height.reach(rows) > 96)
        if blocks < 2 or unrolled > MAX_UNROLLED_TAPS or too_high or self.depth.stride > 16:
            return math.inf

        slices = min(self.depth.stride, self.depth.kernel)
        lines = slices * min(self.height.reach(rows), rows * self.height.kernel)
        reads = lines * min(self.width.reach(run), run * self.width.kernel) + self.rolled * self.convolves * self.taps
        arithmetic = patch * self.taps if self.convolves else lines * run * (self.width.kernel + 1)
        copied = slices * tile.planes * tile.copy_height * tile.copy_width
        instructions = tile.threads * (reads + arithmetic + 5 * patch + 120 * slices) + 4 * copied / tile.vec
        shared = tile.threads * (reads * tile.passes + 3 * patch) + copied
        # Each piece of a row that is read, and each run that is written, starts and ends within a line.
        pieces = tile.runs + (slices * tile.copy_height if tile.across * run < self.out_width else 0)
        cycles: float = instructions / 128 + shared / 32 + copied / 2 + 80 * pieces
        # With few warps or few blocks, an SM idles while they wait.
        tiles = self.tiles(tile, run, rows)
        blocks = min(blocks, ceil_div(tiles * self.length, SMS))
        return tiles * cycles * (1 + 4 / (blocks * tile.threads / 32)) * (1 + 1 / blocks)


@cache
def _pitches(
    patches: tuple[int, int, int], strides: tuple[int, int], box: tuple[int, int], vec: int, pack: int
) -> tuple[int, int, float]:
    """The pitches of a box's rows and planes, widened a little where a warp's lanes would meet on a bank."""
    step, lanes = max(vec, pack), 32 // pack
    first_two_warps = list(itertools.islice(itertools.product(*map(range, patches)), 64))

    def passes(pitch: int, plane_pitch: int) -> float:
        banks = [
            (plane * plane_pitch + y * strides[0] * pitch + x * strides[1]) % 32 for plane, y, x in first_two_warps
        ]
        return fmean(max(Counter(banks[at : at + lanes]).values()) for at in range(0, len(banks), lanes))

    height, width = box[0], round_up(box[1], step)
    options = (
        (pitch, pitch * height + gap, passes(pitch, pitch * height + gap))
        for pitch in range(width, width + min(32, width // 4 + 1), step)
        for gap in range(0, min(8 * step, width * height // 8 + 1) if patches[0] > 1 else 1, step)
    )
    return min(options, key=lambda option: option[2] * option[1] ** 2)  # the last conflicts are not worth much space


def space(stage: Stage, target: Target) -> Space:
    layer = Layer(stage)
    if not _can_tile(layer, target):
        return Space((_direct(layer),))
    direct, tiled = _direct(layer), _tiled(layer, target.shared_bytes)
    overlaps = any(each.kernel > each.stride // math.gcd(each.stride, each.dilation) for each in layer.windows)
    # The lanes of direct read neighbouring packs where a window's row is about one pack, or long enough for a team.
    coalesces = not 2 * layer.pack < layer.width.kernel < 16 or layer.out_width == 1
    return Space((direct, tiled) if coalesces and not overlaps else (tiled, direct))


def launches_on(stage: Stage, config: Config, target: Target) -> bool:
    if config["VARIANT"] == "direct":
        return True
    layer = Layer(stage)
    run, rows, threads, stages = (int(config[name]) for name in ("RUN", "ROWS", "THREADS", "STAGES"))
    blocks = layer.resident_blocks(layer.tile(run, rows, threads), run * rows, stages, target.shared_bytes)
    return _can_tile(layer, target) and blocks > 0


def _can_tile(layer: Layer, target: Target) -> bool:
    return target.capability >= 80 and not any(window.adaptive for window in layer.windows)


def _direct(layer: Layer) -> Variant:
    def allows(knobs: Mapping[str, Any]) -> bool:
        team, unroll = knobs["TEAM"], knobs["UNROLL"]
        if min(team, unroll, knobs["THREADS"]) < 1:
            return False
        words = unroll * layer.batch(team) * layer.pack * (1 + layer.convolves)
        is_team = team & (team - 1) == 0 and knobs["THREADS"] % max(team, 32) == 0
        return bool(is_team and (team == 1 or 4 * team <= layer.packs) and (unroll == 1 or words <= 64))

    # By default a thread has about 64 bytes in flight, and a warp shares a window before a block does.
    few_outputs = layer.outputs < 16 * SMS
    team = max(size for size in TEAMS if size == 1 or 8 * size <= layer.packs > 32 and (size <= 32 or few_outputs))
    wanted = min(16 * (1 + layer.half) // (layer.batch(team) * layer.pack), layer.outputs * team // (2048 * SMS))
    knobs = (
        Knob("VARIANT", ("direct",), "direct"),
        Knob("TEAM", TEAMS, team),
        Knob("UNROLL", UNROLLS, at_most(wanted, UNROLLS)),
        Knob("THREADS", (128, 256), 256),
    )
    return Variant(knobs, allows)


def _tiled(layer: Layer, shared_bytes: int) -> Variant:
    """The tiled variant, with only the patches that the estimate likes. A value that the user adds only has to fit."""
    # Of the THREADS that give one tile, the fewest.
    distinct = {
        (run, rows, layer.tile(run, rows, threads)): (run, rows, threads)
        for run, rows, threads in itertools.product(RUNS, ROWS, reversed(TILED_THREADS))
    }
    costs = {patch: layer.cost(*patch, 1, shared_bytes) for patch in distinct.values()}
    shortlist = sorted(costs, key=costs.__getitem__)[:SHORTLIST]
    shortlist = [patch for patch in shortlist if costs[patch] <= 1.5 * costs[shortlist[0]]]
    offered = [tuple(sorted(set(values))) for values in zip(*shortlist, strict=True)]

    def allows(knobs: Mapping[str, Any]) -> bool:
        patch = run, rows, threads = knobs["RUN"], knobs["ROWS"], knobs["THREADS"]
        if min(*patch, knobs["WALK"]) < 1 or threads % 32 or threads > 1024 or knobs["STAGES"] not in (1, 2):
            return False
        if patch not in shortlist and all(value in values for value, values in zip(patch, offered, strict=True)):
            return False
        has_a_next_slice = knobs["WALK"] > 1 or layer.depth.kernel > 1
        fits = layer.cost(run, rows, threads, knobs["STAGES"], shared_bytes) < math.inf
        return fits and (knobs["STAGES"] == 1 or has_a_next_slice and not layer.widens)

    # The longest walk that leaves enough blocks to even out. Along the batch, a long one gains little.
    run, rows, threads = shortlist[0]
    tiles = layer.tiles(layer.tile(run, rows, threads), run, rows)
    walks = [walk for shorter, walk in itertools.pairwise((0, *WALKS)) if shorter < layer.length]
    longest, blocks = (WALKS[-1], 12 * SMS) if layer.open > 1 else (4, 24 * SMS)
    at = sum(walk <= longest and tiles * ceil_div(layer.length, walk) >= blocks for walk in walks[1:])
    knobs = (
        Knob("VARIANT", ("tiled",), "tiled"),
        *map(Knob, ("RUN", "ROWS", "THREADS"), offered, shortlist[0]),
        Knob("WALK", tuple(walks[max(0, at - 2) :][:4]), walks[at]),
        Knob("STAGES", (1, 2), 1),
    )
    return Variant(knobs, allows)


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    layer = Layer(stage)
    if config["VARIANT"] == "direct":
        return {**config, "PACK": layer.pack, "BATCH": layer.batch(int(config["TEAM"]))}
    run, rows, threads, stages = (int(config[name]) for name in ("RUN", "ROWS", "THREADS", "STAGES"))
    tile = layer.tile(run, rows, threads)
    min_blocks = max(1, layer.resident_blocks(tile, run * rows, stages, Target().shared_bytes))
    return {**config, "tile": tile, "min_blocks": min_blocks, "rolled": layer.rolled, "widens": layer.widens}


def _evened(count: int, most: int) -> int:
    """The smallest piece that cuts `count` into as few pieces as `most` does."""
    return ceil_div(count, ceil_div(count, most))


FAMILY = Family(match, space, rank=20, variables=variables, launches_on=launches_on)

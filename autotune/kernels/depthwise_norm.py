"""A depthwise convolution with its BatchNorm, in float32: one launch, in which a cluster has a whole channel."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from autotune.fusion.chain import Chain, epilogue_of, prologue_of
from autotune.fusion.epilogue import norm_described
from autotune.fusion.family import Family
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.region import FLAT
from autotune.fusion.sliding import Sliding, sliding_of
from autotune.fusion.space import (
    REGISTERS_PER_SM,
    SMS,
    Config,
    Knob,
    Space,
    Target,
    Variant,
    ceil_div,
    round_up,
)
from autotune.fusion.stage import Stage, StageBuilder
from autotune.fusion.windows import Window
from autotune.ir.graph import Op
from autotune.ir.loops.statistics import Tracking
from autotune.kernels.conv.input_norm import InputNorm

KNOBS = {"ROWS": (1, 2, 4, 7), "THREADS": (32, 64, 96, 160, 256, 320, 512), "CLUSTER": (1, 2, 4, 8, 16)}
MOST_TAPS, LONGEST_REACH = 49, 24  # of a window, and of the windows of a run
MOST_KEPT_BYTES = 160 << 10  # by a block. The rest of an SM's memory is its L1
FEW_OUTPUTS = 1 << 14  # of a block, which even by itself is then done as soon as a second launch would be
MOST_READ_TWICE = 64 << 20
BY_CHANNEL = ("bias", "gamma", "beta", "running_mean", "running_var")


def match(op: Op, around: Neighbourhood) -> Stage | None:
    sliding = sliding_of(op, around) if op.name in ("conv1d", "conv2d") else None
    if sliding is None or not _suits(sliding, around):
        return None
    before = epilogue_of(sliding.ops[-1], around)
    norm = _norm_after(before, op, around)
    if norm is None:
        return None
    stage, x, shape = StageBuilder("depthwise_norm", around.graph), sliding.x, norm.result.shape
    coordinates, run = {"image": 1, "channel": 1, "pixel": len(shape) - 2}, math.gcd(4, around.graph.largest(shape[-1]))
    after = epilogue_of(norm, around, store_run=run)
    place = after.place(coordinates)
    assert place
    input_norm = _norm_before(sliding, around)
    stage.tensor("x", input_norm.op.operands[0] if input_norm else x)
    parameters = {
        **sliding.parameters(stage),
        "norm": norm_described(norm, around, stage),
        "input_norm": input_norm and _described(input_norm, around, stage),
        "before_norm": before.function(stage, coordinates),
        "after_norm": after.function(stage, coordinates, stored=True),
        "place": stage.offset(place),
        "run": run,
    }
    ops = [*(input_norm.ops(around) if input_norm else ()), *sliding.ops, *before.ops, *around.inseparable(norm)]
    return stage.finish(around.in_order([*ops, *after.ops]), parameters)


def _suits(sliding: Sliding, around: Neighbourhood) -> bool:
    """Whether its planes are fixed and dense, and a thread can hold its weights."""
    x, windows, result = sliding.x, sliding.windows, sliding.ops[-1].result
    is_fixed = len(x.shape) == len(windows) + 2 and all(type(it) is int for it in (*x.shape[1:], *result.shape[1:]))
    is_small = math.prod(each.kernel for each in windows) <= MOST_TAPS
    is_small &= all(each.reach(4) <= LONGEST_REACH for each in windows)
    is_plain = x.dtype == result.dtype == "float32" and x.is_contiguous
    if not (is_fixed and is_small and is_plain) or math.prod(map(around.graph.largest, x.shape[2:])) >> 30:
        return False
    return not prologue_of(x, around).ops


def _norm_before(sliding: Sliding, around: Neighbourhood) -> InputNorm | None:
    """The input's norm, where the second of two passes over the input finds it in L2."""
    x, is_unpadded = sliding.x, sliding.op is sliding.ops[0]
    is_small = 4 * math.prod(map(around.graph.largest, x.shape)) <= MOST_READ_TWICE
    suits = is_small and is_unpadded and x.shape[1] == sliding.op.result.shape[1]
    found = InputNorm.before(sliding.op, around, from_any=True) if suits else None
    return found if found and not found.op.mutates and not prologue_of(found.op.operands[0], around).ops else None


def _described(norm: InputNorm, around: Neighbourhood, stage: StageBuilder) -> dict[str, Any]:
    chain = norm.chain.function(stage, {FLAT: len(norm.op.result.shape)})
    return norm_described(norm.op, around, stage, prefix="input_") | {"chain": chain}


def _norm_after(before: Chain, convolution: Op, around: Neighbourhood) -> Op | None:
    value = before.result
    norm, *others = around.users(value) or [None]
    if others or not norm or norm.function != "aten.batch_norm.default" or not around.is_free_beside(norm, convolution):
        return None
    is_plain = before.source and value.shape == before.source.shape and not before.permutations
    is_plain = is_plain and norm.operands[0] == value and {it.dtype for it in norm.operands} == {"float32"}
    # A cumulative momentum needs the count of batches, which the same launch changes.
    return norm if is_plain and Tracking.of(norm.arguments.get).momentum is not None else None


class _Layer:
    """A stage at its largest batch, and what follows from its knobs."""

    def __init__(self, stage: Stage) -> None:
        parameters = stage.parameters
        height, width = parameters["axes"]["height"], parameters["axes"]["width"]
        self.height, self.width = (Window(*(axis[field] for field in Window._fields)) for axis in (height, width))
        self.images, self.channels, self.run = (
            int(parameters[it]) for it in ("largest_images", "largest_channels", "run")
        )
        self.out_height, self.out_width = int(height["largest_out"]), int(width["largest_out"])
        self.vec = math.gcd(4, width["fixed_size"], self.run * self.width.stride)
        self.taps = self.height.kernel * self.width.kernel

    def turns(self, rows: int, threads: int, cluster: int) -> int:
        """The patches of a thread."""
        return ceil_div(self.images * ceil_div(self.out_height, rows) * self.out_width // self.run, threads * cluster)

    def kept(self, rows: int, threads: int, cluster: int) -> int:
        return min(self.turns(rows, threads, cluster), MOST_KEPT_BYTES // (4 * rows * self.run * threads))

    def shared_bytes(self, rows: int, threads: int, cluster: int) -> int:
        return 4 * rows * self.run * threads * self.kept(rows, threads, cluster) + 2048

    def registers(self, rows: int) -> int:
        return round_up(self.taps + rows * self.run + 2 * self.width.reach(self.run) + 28, 16)

    def blocks_per_sm(self, rows: int, threads: int, cluster: int) -> int:
        by_memory = Target().shared_bytes // self.shared_bytes(rows, threads, cluster)
        return min(REGISTERS_PER_SM // (self.registers(rows) * round_up(threads, 64)), by_memory, 16)

    def cost(self, rows: int, threads: int, cluster: int) -> float:
        """Roughly the cycles: those of an SM's instructions, and of the round trips that no other block hides."""
        turns, blocks = self.turns(rows, threads, cluster), ceil_div(self.channels * cluster, SMS)
        resident, again = (
            min(blocks, self.blocks_per_sm(rows, threads, cluster)),
            turns - self.kept(rows, threads, cluster),
        )
        loads = self.height.reach(rows) * ceil_div(self.width.reach(self.run) + self.vec - 1, self.vec)
        patch = rows * self.run * (self.taps + 10) + loads * max(4, 4 * self.run * self.width.stride) + 80
        work = blocks * threads / 128 * ((turns + again) * patch + 150)
        waits = 1200 * (turns + again) + 2 * patch + 600 + 1500 * (cluster > 1)
        return work + ceil_div(blocks, resident) * waits


def space(stage: Stage, target: Target) -> Space:
    layer = _Layer(stage)

    def allows(knobs: Mapping[str, Any]) -> bool:
        rows, threads, cluster = shape = knobs["ROWS"], knobs["THREADS"], knobs["CLUSTER"]
        if min(shape) < 1 or threads % 32 or cluster > target.largest_cluster or rows > layer.out_height:
            return False
        # With few channels, `window` and `reduce` fill the GPU better.
        is_spread = (
            2 * layer.channels * cluster >= SMS or layer.turns(*shape) * threads * rows * layer.run <= FEW_OUTPUTS
        )
        fits = layer.kept(*shape) > 0 and layer.shared_bytes(*shape) <= target.shared_bytes
        return bool(is_spread and fits and layer.blocks_per_sm(*shape) > 0)

    shapes = [shape for shape in itertools.product(*KNOBS.values()) if allows(dict(zip(KNOBS, shape, strict=True)))]
    best = min(shapes, key=lambda shape: layer.cost(*shape), default=(1, 32, 1))
    return Space((Variant(tuple(map(Knob, KNOBS, KNOBS.values(), best)), allows),))


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    layer, shape = _Layer(stage), [int(config[name]) for name in KNOBS]
    wanted = ceil_div(layer.channels * shape[2], SMS)
    return {
        **config,
        "vec": layer.vec,
        "kept": layer.kept(*shape),
        "min_blocks": min(wanted, layer.blocks_per_sm(*shape)),
        "by_channel": [name for name in stage.inputs if name.removeprefix("input_") in BY_CHANNEL],
    }


FAMILY = Family(match, space, rank=7, variables=variables)

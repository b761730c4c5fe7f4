"""The flat kernel: the variant for small images and 1x1 layers, with pointwise work and BatchNorm fused in."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from autotune.fusion.chain import Function
from autotune.fusion.epilogue_links import Link
from autotune.fusion.space import Config, Knob, Target, Variant, at_most, ceil_div
from autotune.fusion.stage import Stage, StageBuilder
from autotune.kernels.conv.estimate import L2_BYTES, floor_ms
from autotune.kernels.conv.flat_tiling import SHARED_BYTES_AN_SM, FlatLayer, FlatTiling

VARIANT = "flat"
VALUES = {
    "WARPGROUPS": (1, 2, 3),
    "POSITIONS": (32, 64, 96, 128, 160, 192, 256),
    "CHUNK": (8, 16, 24, 32, 48, 64, 96, 128),
    "SPLIT": (1, 2, 3, 4, 6, 8, 12, 16),
    "MIN_BLOCKS": (1, 2, 3, 4),
}
MOST_TAPS, RUNNERS_UP = 25, 2
LONG_MS, NARROW = 0.5, 66  # the time of a layer's floor, and the positions of its rows


@dataclass(frozen=True)
class Flat:
    """What templates/conv/flat needs beside the layer."""

    layer: FlatLayer
    has_bias: bool
    by_channel: tuple[str, ...]  # the fields with a value for each output channel
    epilogue: Function
    after_norm: Function | None


def takes(layer: FlatLayer) -> bool:
    has_aligned_filters = layer.layer.inputs * layer.taps % 4 == 0  # for TMA
    return (
        not layer.layer.axes[0].transposed and layer.taps <= MOST_TAPS and has_aligned_filters and any(_tilings(layer))
    )


def goes_first(layer: FlatLayer) -> bool:
    """Whether the flat kernel is likely to beat the implicit GEMM."""
    if layer.layer.inputs < 8 or (layer.layer.inputs <= 128 and floor_ms(layer.layer) > LONG_MS):
        return False
    return layer.taps == 1 or layer.pitches[1] <= NARROW


def leaves_the_rest(layer: FlatLayer) -> bool:
    """Whether it gains more than another stage costs, for the pooling or the reduction that it cannot fuse."""
    terms = layer.layer.inputs * layer.taps
    is_small, is_deep = terms >= 128 and layer.output_bytes < 10e6, layer.taps > 1 and terms >= 1024
    return goes_first(layer) and (is_small or is_deep)


def links_taken(links: Sequence[Link]) -> Sequence[Link]:
    """The convolution's own link, and a BatchNorm's if that comes next."""
    return links[: 2 if links[1:] and links[1].op.name == "batch_norm" else 1]


def described(layer: FlatLayer, links: Sequence[Link], stage: StageBuilder) -> Flat:
    op, coordinates = links[0].op, {"image": 1, "channel": 1, "pixel": len(links[0].op.result.shape) - 2}
    fields, after_norm = {"bias": op.arguments["bias"]}, None
    for norm in links[1:]:
        after_norm = norm.chain.function(stage, coordinates, stored=True, streams=True, unnormed=norm.op.operands[0])
        names = {"gamma": "weight", "beta": "bias", "running_mean": "running_mean", "running_var": "running_var"}
        fields |= {field: norm.op.arguments[name] for field, name in names.items()}
    by_channel = tuple(field for field, value in fields.items() if value is not None)
    return Flat(layer, "bias" in by_channel, by_channel, links[0].chain.function(stage, coordinates), after_norm)


@lru_cache(maxsize=16)
def ranked(layer: FlatLayer, *, is_split: bool) -> list[tuple[float, Config]]:
    """The tilings that fit Hopper, each with as many blocks an SM as it can use, by their estimated time."""
    found = []
    for tiling in _tilings(layer):
        blocks = min(tiling.blocks_an_sm, tiling.most_blocks, VALUES["MIN_BLOCKS"][-1])
        times = {norm: tiling.ms(blocks, norm, is_split=is_split) for norm in layer.norm_choices}
        norm, point = (
            min(times, key=times.__getitem__),
            (tiling.warpgroups, tiling.positions, tiling.chunk, tiling.split),
        )
        knobs: dict[str, Any] = dict(zip(VALUES, (*point, blocks), strict=True))
        found.append((times[norm], knobs | ({"NORM": norm} if norm else {})))
    return sorted(found, key=lambda entry: entry[0])


def variants(stage: Stage, target: Target) -> tuple[Variant, ...]:
    layer, tf32 = stage.parameters["flat"].layer, target.reference_arithmetic
    arithmetics = [tf32] * (tf32 != "float32") + ["split_bf16"] * target.split
    if target.capability != 90 or not arithmetics:
        return ()

    def allows(knobs: Config) -> bool:
        tiling = _tiling(layer, knobs)
        fits = tiling.is_valid and 1 <= int(knobs["MIN_BLOCKS"]) <= tiling.blocks_an_sm
        return fits and tiling.shared_bytes <= target.shared_bytes and knobs["ARITHMETIC"] in arithmetics

    best, *others = (knobs for _, knobs in ranked(layer, is_split=tf32 == "float32"))
    values: dict[str, Any] = {**VALUES, "NORM": layer.norm_choices}
    knobs = (
        Knob("VARIANT", (VARIANT,), VARIANT),
        Knob("ARITHMETIC", tuple(arithmetics), arithmetics[0]),
        *(Knob(name, values[name], default) for name, default in best.items()),
    )
    # The estimate errs least between tilings of one shape.
    shapes: dict[tuple[object, ...], Config] = {}
    for each in (best, *others):
        shapes.setdefault((each["WARPGROUPS"], each["POSITIONS"]), each)
    runners_up = tuple(shapes.values())[1 : 1 + RUNNERS_UP]
    return (Variant(knobs, allows, template="conv/flat", runners_up=runners_up),)


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    layer: FlatLayer = stage.parameters["flat"].layer
    axes = zip(layer.sizes, layer.layer.axes[1:], layer.pitches, strict=True)
    blocks = int(config["MIN_BLOCKS"])
    a_round = 16 if layer.pixels % 4 == 0 else 8 * math.gcd(layer.pixels, 2)  # a thread's values in `normalise`
    return {
        "axis_arguments": [
            (size, axis.outputs, axis.kernel, axis.stride, axis.dilation, axis.pad, pitch) for size, axis, pitch in axes
        ],
        "vec": layer.vec,
        "box_octets": _tiling(layer, config).box_octets,
        "least_shared_bytes": SHARED_BYTES_AN_SM // (blocks + 1) if blocks < VALUES["MIN_BLOCKS"][-1] else 0,
        "waits_for_memory": layer.taps == 1 and layer.layer.input_bytes > L2_BYTES,
        "is_large": layer.is_large,
        "norm_threads": at_most(2 * ceil_div(layer.layer.images * layer.pixels, a_round) - 1, (32, 64, 128, 256)),
    }


def launches(stage: Stage, config: Config) -> int:
    measures = bool(stage.parameters["norm"] and stage.flags.get("training", True))
    return 1 + measures * (1 + (config.get("NORM") == "recompute" or stage.parameters["flat"].layer.is_large))


def _tilings(layer: FlatLayer) -> Iterator[FlatTiling]:
    tilings = (FlatTiling(layer, *point) for point in itertools.product(*list(VALUES.values())[:-1]))
    return (tiling for tiling in tilings if tiling.is_worthwhile and tiling.blocks_an_sm)


def _tiling(layer: FlatLayer, knobs: Config) -> FlatTiling:
    return FlatTiling(layer, *(int(knobs[name]) for name in list(VALUES)[:-1]))

"""The thin kernel: the variant for layers whose weights fit in shared memory, with the epilogue in registers."""

import itertools
import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from autotune.fusion.epilogue import Epilogue
from autotune.fusion.space import Config, Knob, Target, Variant, ceil_div, round_up
from autotune.fusion.stage import Stage
from autotune.ir.loops.index import SECTOR
from autotune.kernels.conv.layer import Layer
from autotune.kernels.conv.thin.tiling import Ending, Tiling

VARIANT = "thin"
MOST_INPUTS, MOST_TERMS, MOST_OUTPUTS, MOST_PHASES = 64, 2048, 128, 8
OCCUPANCIES = ((4, 4), (4, 3), (8, 2), (4, 2), (12, 1), (16, 1), (8, 1))  # warps a team, and teams
MOST_GROUPS, MOST_PIXELS = 4096, 1 << 30
FEW_INPUTS, LARGE, WIDE, RECOMPUTED_TERMS = 16, 1 << 23, 24, 128
LEAST_WGMMA_CHANNELS, SHORTLIST = 24, 64


def takes(stage: Stage) -> bool:
    given, layer = stage.parameters, stage.parameters["layer"]
    if stage.dtype != "float32" or not given["has_gemm"] or not all(size.isdigit() for size in given["in_sizes"]):
        return False
    if given["viewed"] or given["input_norm"] or "gaps" in given:
        return False
    is_thin = layer.inputs <= MOST_INPUTS and layer.inputs * sum(layer.taps) <= MOST_TERMS
    is_thin &= layer.outputs <= MOST_OUTPUTS and len(layer.taps) <= MOST_PHASES and layer.groups <= MOST_GROUPS
    planes = math.prod(map(int, given["in_sizes"])), math.prod(given["epilogue"].source.largest[2:])
    return is_thin and 0 < min(planes) <= max(planes) < MOST_PIXELS and _ending_of(given["epilogue"]) is not None


def suits(layer: Layer) -> bool:
    """Whether the layer has few channels and enough work, so that this kernel is the likely winner."""
    outputs = layer.images * layer.groups * layer.outputs * math.prod(axis.outputs for axis in layer.axes)
    is_large = outputs >= LARGE and layer.axes[2].positions >= WIDE
    return is_large and layer.inputs <= FEW_INPUTS and all(axis.step == 1 for axis in layer.axes)


def goes_first(stage: Stage) -> bool:
    """Whether it is likely to beat the implicit GEMM, which stores unaligned rows well, and can run once for a norm."""
    layer, epilogue = stage.parameters["layer"], stage.parameters["epilogue"]
    if not suits(layer) or not takes(stage) or (epilogue.norm and layer.inputs * max(layer.taps) > RECOMPUTED_TERMS):
        return False
    shrinks = epilogue.reduction or math.prod(epilogue.last.largest) < math.prod(epilogue.source.largest)
    return bool(shrinks) or epilogue.last.largest[4] % SECTOR == 0


def launches(stage: Stage) -> int:
    epilogue = stage.parameters["epilogue"]
    of_norm = (2 if stage.flags.get("training", True) else 1) if epilogue.norm else 0
    return 1 + of_norm + bool(epilogue.reduction and epilogue.reduction["whole_planes"])


def variants(stage: Stage, target: Target) -> tuple[Variant, ...]:
    layer, epilogue = stage.parameters["layer"], stage.parameters["epilogue"]
    arithmetics = [target.reference_arithmetic] * (target.reference_arithmetic != "float32")
    arithmetics += ["split_bf16"] * target.split
    if target.capability < 80 or not arithmetics or not takes(stage):
        return ()
    ending = _ending_of(epilogue)
    whole, shared_kb = round_up(layer.outputs, 8), target.shared_bytes >> 10
    parts = {round_up(ceil_div(layer.outputs, count), 16) for count in (2, 4, 8)}
    values: dict[str, tuple[Any, ...]] = {
        "VARIANT": (VARIANT,),
        "ENGINE": ("wgmma", "mma") if target.capability == 90 and whole >= LEAST_WGMMA_CHANNELS else ("mma",),
        "ARITHMETIC": tuple(arithmetics),
        "WEIGHTS": ("registers", "shared"),
        "OC_TILE": (*sorted(part for part in parts if part < whole and not epilogue.needs.all_channels), whole),
        "PLANES": tuple(side for side in (1, 2, 4) if side <= layer.axes[0].positions),
        "ROWS": tuple(side for side in (1, 2, 3, 4, 8) if side <= layer.axes[1].positions),
        "COLUMNS": (2, 4),
        "WARPS": (4, 8, 12, 16),
        "TEAMS": (1, 2, 3, 4),
        "STORES": ("direct",) if epilogue.reduction else ("direct", "tile"),
        "SHARED_KB": (shared_kb,),
    }

    def is_valid(knobs: Config) -> bool:
        if any(knobs[name] not in values[name] for name in ("ENGINE", "ARITHMETIC", "OC_TILE", "STORES")):
            return False
        if knobs["ENGINE"] == "wgmma" and (knobs["WEIGHTS"] != "shared" or int(knobs["WARPS"]) % 4):
            return False
        is_positive = min(int(knobs[name]) for name in ("PLANES", "ROWS", "COLUMNS", "WARPS", "TEAMS")) > 0
        return is_positive and int(knobs["COLUMNS"]) % 2 == 0 and int(knobs["SHARED_KB"]) <= shared_kb

    def tiling(knobs: Config) -> Tiling:
        return _tiling_of(layer, ending, knobs)

    start = values | {"ARITHMETIC": arithmetics[:1], "COLUMNS": (2,), "WARPS": (0,), "TEAMS": (0,)}
    points: Iterator[dict[str, Any]] = (
        dict(zip(start, point, strict=True)) for point in itertools.product(*start.values())
    )
    configs = (point | {"WARPS": warps, "TEAMS": teams} for point in points for warps, teams in OCCUPANCIES)
    fitting = [(tiling(knobs), knobs) for knobs in filter(is_valid, configs) if tiling(knobs).fits()]
    shortlist = sorted(fitting, key=lambda pair: pair[0].least_cycles)[:SHORTLIST]
    best, least = None, math.inf
    for each, knobs in shortlist:
        if each.least_cycles < least and each.is_possible() and each.cycles < least:
            best, least = knobs, each.cycles
    if not best:
        return ()

    def allows(knobs: Config) -> bool:
        return is_valid(knobs) and tiling(knobs).is_possible()

    return (
        Variant(tuple(Knob(name, each, best[name]) for name, each in values.items()), allows, template="conv/thin"),
    )


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    return {**config, **tiling_of(stage, config).variables(), "kernel": "thin", "has_bias": "bias" in stage.inputs}


def tiling_of(stage: Stage, knobs: Config) -> Tiling:
    return _tiling_of(stage.parameters["layer"], _ending_of(stage.parameters["epilogue"]), knobs)


def _tiling_of(layer: Layer, ending: Ending | None, knobs: Config) -> Tiling:
    sizes = (int(knobs[name]) for name in ("OC_TILE", "PLANES", "ROWS", "COLUMNS", "WARPS", "TEAMS"))
    kind = knobs["ARITHMETIC"] == "split_bf16", knobs["ENGINE"], knobs["WEIGHTS"] == "registers"
    has_tile = knobs["STORES"] == "tile"
    return _tiling(layer, ending, *kind, has_tile, *sizes, int(knobs["SHARED_KB"]) << 10)


_tiling = lru_cache(maxsize=4096)(Tiling)


def _ending_of(epilogue: Epilogue) -> Ending | None:
    """None where a step needs values that other quads hold."""
    steps, reduction, last = [*epilogue.steps, *epilogue.later_steps], epilogue.reduction, epilogue.last
    windows = [tuple(step["window"]) for step in steps if step["kind"] == "pool"]
    across = [step for step in steps if step["kind"] != "pointwise"]
    drops_channels = [step["kind"] == "channels" and not step["function"].endswith("softmax") for step in across]
    if any(drops_channels[:-1]) or any(step["kind"] not in ("pool", "channels", "rows") for step in across):
        return None
    folds_depth = bool(reduction and not reduction["whole_planes"])
    if reduction and folds_depth:
        if reduction["axes"] != ("d",) or not last.has_channels or epilogue.norm:
            return None
        windows.append((last.largest[2], 1, 1))
    width = last.largest[4] if folds_depth or not reduction else 0
    return Ending(tuple(windows), folds_depth, width, last.has_channels, bool(epilogue.norm), epilogue.needs.whole_rows)

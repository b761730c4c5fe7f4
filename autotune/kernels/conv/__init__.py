"""Dense, grouped and transposed convolution in 1 to 3 dimensions, with its epilogue fused in.

The variants are those of an implicit GEMM (knobs.py), of a kernel for small images and 1x1 layers (flat.py) and, for
few input channels, of a direct one (direct.py) and of one that keeps its epilogue in registers (thin/).
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from autotune.fusion.chain import Chain, prologue_of
from autotune.fusion.epilogue import Needs, described
from autotune.fusion.epilogue_links import SPATIAL, Link, links_after
from autotune.fusion.family import Family
from autotune.fusion.joins import write_after
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.space import Config, Space, Target
from autotune.fusion.stage import Stage, StageBuilder
from autotune.fusion.windows import Window, windows_of, zero_padding
from autotune.ir.graph import Op, Value
from autotune.ir.pointwise import has_one_float_type
from autotune.kernels.conv import direct, flat, thin
from autotune.kernels.conv.estimate import LAUNCH_MS, floor_ms, moving_ms
from autotune.kernels.conv.flat_tiling import FlatLayer
from autotune.kernels.conv.input_norm import InputNorm, image_stride
from autotune.kernels.conv.knobs import Tilings, engines_of, gemm_variants, tilings_of
from autotune.kernels.conv.layer import Axis, Layer

FUNCTION = re.compile(r"aten\.conv(_transpose)?([123])d\.(?:default|padding|input)")
MOST_STRIDE_PHASES = 4096
# Where the packed weights borrow the end of the output: the most terms a sum, and the least outputs a borrowed one.
BORROWING_TERMS, BORROWING_RATIO = 512, 64
ESTIMATE_MARGIN = 1.1
EARLY_MS = 0.15  # a longer layer keeps its loads through the read-only path, and so cannot start early


def match(op: Op, around: Neighbourhood, *, has_gemm: bool = True) -> Stage | None:
    """A convolution's stage. Without the implicit GEMM, it has only what the direct kernel can fuse."""
    found = FUNCTION.fullmatch(op.function)
    if not found or not has_one_float_type(op):
        return None
    transposed, rank, weight = bool(found[1]), int(found[2]), op.arguments["weight"]
    padding = zero_padding(op, rank, around) if has_gemm and not transposed else None
    x = (padding or op).operands[0]
    layer = _layer_of(op, transposed, windows_of(op, rank, padding), around) if len(x.shape) == rank + 2 else None
    if layer is None:
        return None
    may_normalise = has_gemm and not transposed and not padding and not direct.goes_first(layer, rank)
    input_norm = InputNorm.before(op, around) if may_normalise else None
    x = input_norm.op.operands[0] if input_norm else x
    views, width = prologue_of(x, around) if has_gemm else Chain([], x), x.shape[-1]
    place = views.place(dict.fromkeys(("image", "channel", *SPATIAL[-rank:]), 1)) if views.ops else None
    runs = (run for run in (4, 2) if isinstance(width, int) and width % run == 0)
    layer = replace(layer, alignment=next((run for run in runs if not place or views.moves_runs_of(run)), 1))
    if not (tilings_of(layer, Needs()).has_any() if has_gemm else direct.takes(layer)):
        return None

    offered = list(links_after(op, around))
    flat_layer = _flat_layer(layer, x, offered, input_norm, around) if has_gemm else None
    if flat_layer and flat.leaves_the_rest(flat_layer):
        offered = [*flat.links_taken(offered)]
    links = _worth_fusing(offered, layer, around) if has_gemm else direct.links_taken(offered)
    has_flat = flat_layer and flat.links_taken(offered) == links
    has_direct = direct.takes(layer) and not padding and not input_norm and direct.links_taken(links) == links
    stage = StageBuilder("conv", around.graph)
    stage.tensor("x", place.tensor if place else x)
    stage.tensor("weight", weight)
    epilogue = described(links, around, stage)
    # Pooling drops what fills no window.
    used = epilogue.source if epilogue.needs.whole_rows else epilogue.used
    axes = tuple(replace(axis, outputs=size) for axis, size in zip(layer.axes, used.largest[2:], strict=True))
    parameters = {
        "layer": replace(layer, axes=axes),
        "rank": rank,
        "viewed": place and stage.offset(place),
        "batch": stage.size(x.shape[0]),
        "in_sizes": [stage.size(size) for size in (1, 1, *x.shape[2:])[-3:]],
        "out_sizes": used.extent,
        "epilogue": epilogue,
        "norm": epilogue.norm,
        "has_gemm": has_gemm,
        "direct": direct.described(layer, links, around, stage) if has_direct else None,
        "flat": flat.described(flat_layer, links, stage) if flat_layer and has_flat else None,
        "x_stride": image_stride(x, around),
        "input_norm": input_norm and input_norm.described(around, stage),
    }
    linked = (each for link in links for each in (*around.inseparable(link.op), *link.chain.ops))
    ops = around.in_order(
        [*views.ops, *filter(None, [padding]), *(input_norm.ops(around) if input_norm else ()), *linked]
    )
    is_dense = epilogue.norm or epilogue.reduction or links[-1].chain.result.shape != op.result.shape
    if found_write := None if is_dense else write_after(epilogue.output, around):
        ops.append(found_write[0])
        stage.write_in_place(ops[-1])
        parameters["gaps"] = [stage.size(size) for size in found_write[1]]
    made = stage.finish(
        ops, parameters, outputs=[ops[-1].result if found_write else epilogue.output], layer=weight.shape
    )
    return replace(made, launches=launches(made, {"VARIANT": _first_variant(made)}))


def space(stage: Stage, target: Target) -> Space:
    layer, epilogue = stage.parameters["layer"], stage.parameters["epilogue"]
    gemms = gemm_variants(layer, epilogue, target, stage.dtype) if stage.parameters["has_gemm"] else ()
    directs = direct.variants(stage, target) if stage.parameters["direct"] else ()
    flats = flat.variants(stage, target) if stage.parameters["flat"] else ()
    if _is_direct_first(stage):
        return Space((*directs, *gemms, *flats))
    first, thins = _first_variant(stage), thin.variants(stage, target)
    if first == thin.VARIANT:
        return Space((*thins, *gemms, *directs, *flats))
    return Space((*flats, *gemms, *directs, *thins) if first == flat.VARIANT else (*gemms, *directs, *flats, *thins))


def has_config(stage: Stage, target: Target) -> bool:
    if stage.parameters["has_gemm"] and engines_of(target) and _tilings(stage).has_any(target.shared_bytes >> 10 << 10):
        return True
    return bool(stage.parameters["direct"]) and Space(direct.variants(stage, target)).has_config()


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    if config["VARIANT"] in direct.VARIANTS:
        return {**config, "kernel": "direct"}
    if config["VARIANT"] == thin.VARIANT:
        return thin.variables(stage, config)
    if config["VARIANT"] == flat.VARIANT:
        return {**config, **flat.variables(stage, config), "kernel": "flat"}
    tiling = _tilings(stage).of(config)
    assert tiling
    of_tiling = tiling.variables(int(config["MIN_BLOCKS"]), int(config["SHARED_KB"]) << 10)
    own = {"least_ratio": BORROWING_RATIO * _borrows(stage), "starts_early": floor_ms(tiling.layer) < EARLY_MS}
    return {**config, **of_tiling, **own, "kernel": "gemm"}


def launches(stage: Stage, config: Config) -> int:
    if config["VARIANT"] in direct.VARIANTS:
        return direct.launches(stage)
    if config["VARIANT"] == thin.VARIANT:
        return thin.launches(stage)
    own = flat.launches(stage, config) if config["VARIANT"] == flat.VARIANT else _gemm_launches(stage)
    return own + bool(stage.parameters["input_norm"])


def launches_on(stage: Stage, config: Config, target: Target) -> bool:
    """Whether one block fits the target, with as many k-tiles of weights as were compiled in."""
    if config["VARIANT"] in direct.VARIANTS:
        return Space(direct.variants(stage, target)).allows({**config, "MIN_BLOCKS": 1})
    if config["VARIANT"] == flat.VARIANT:
        return Space(flat.variants(stage, target)).allows(config)
    if config["VARIANT"] == thin.VARIANT:
        return config["ENGINE"] in engines_of(target) and thin.tiling_of(stage, config).bytes <= target.shared_bytes
    tiling = _tilings(stage).of(config)
    assert tiling
    k_tiles = tiling.stages(int(config["MIN_BLOCKS"]), int(config["SHARED_KB"]) << 10)
    return config["ENGINE"] in engines_of(target) and tiling.stages(1, target.shared_bytes) >= k_tiles


def _layer_of(op: Op, transposed: bool, windows: Sequence[Window], around: Neighbourhood) -> Layer | None:
    """The layer's geometry, or None where it varies or does not suit this family."""
    weight, groups, (images, _, *sizes) = op.arguments["weight"], op.arguments["groups"], op.result.shape
    if not windows or not all(isinstance(size, int) and size for size in (*weight.shape, groups)):
        return None
    inputs, outputs = weight.shape[0] // groups, weight.shape[1]
    if not transposed:
        inputs, outputs = outputs, inputs
        if inputs == 1 and groups > 1:
            return None  # depthwise, with nothing for the tensor cores to sum over
    axes = (Axis(transposed),) * (3 - len(windows)) + tuple(
        Axis(transposed, window.kernel, window.stride, window.dilation, window.pad, around.graph.largest(size))
        for window, size in zip(windows, sizes, strict=True)
    )
    has_few_phases = math.prod(axis.phases for axis in axes) <= MOST_STRIDE_PHASES
    return Layer(axes, around.graph.largest(images), groups, inputs, outputs) if has_few_phases else None


def _flat_layer(
    layer: Layer, x: Value, links: Sequence[Link], input_norm: InputNorm | None, around: Neighbourhood
) -> FlatLayer | None:
    """The layer as the flat kernel sees it, if that can compute it."""
    if x.dtype != "float32" or len(x.shape) > 4 or not (stride := image_stride(x, around)):
        return None
    sizes, has_norm = tuple(map(around.graph.largest, (1, *x.shape[2:])[-2:])), len(flat.links_taken(links)) > 1
    found = FlatLayer(layer, sizes, stride, has_norm, bool(input_norm))
    return found if flat.takes(found) else None


def _worth_fusing(links: Sequence[Link], layer: Layer, around: Neighbourhood) -> Sequence[Link]:
    """The most links whose needs some tiling meets.

    Fewer where meeting them slows the convolution down by more than it costs to leave the last ones to another stage.
    """
    has_fixed_width = isinstance(links[0].op.result.shape[-1], int)

    def is_possible(links: Sequence[Link]) -> bool:
        needs = Needs.of(links)
        if links[-1].chain.result.name in around.graph.strided or (needs.all_channels and layer.groups > 1):
            return False
        return (has_fixed_width or not needs.whole_rows) and tilings_of(layer, needs).has_any()

    starts = (links[:count] for count in range(len(links), 0, -1))
    chosen = next(filter(is_possible, starts), links[:1])
    if has_fixed_width and links[0].op.result.dtype == "float32" and thin.suits(layer):
        return chosen  # the estimates below are the implicit GEMM's
    for shorter in filter(is_possible, starts):
        if Needs.of(shorter) != Needs.of(chosen):
            size = math.prod(map(around.graph.largest, shorter[-1].chain.result.shape))
            another_stage = LAUNCH_MS + moving_ms(2 * 4 * size)
            saving = tilings_of(layer, Needs.of(chosen)).least_ms() / ESTIMATE_MARGIN - another_stage
            if saving > 0 and tilings_of(layer, Needs.of(shorter)).least_ms() < saving:
                chosen = shorter
    return chosen


def _tilings(stage: Stage) -> Tilings:
    return tilings_of(stage.parameters["layer"], stage.parameters["epilogue"].needs)


def _first_variant(stage: Stage) -> str:
    """A variant of the kernel that is likeliest to win on Hopper."""
    if _is_direct_first(stage):
        return direct.VARIANTS[0]
    if thin.goes_first(stage):
        return thin.VARIANT
    return flat.VARIANT if stage.parameters["flat"] and flat.goes_first(stage.parameters["flat"].layer) else "single"


def _is_direct_first(stage: Stage) -> bool:
    is_likelier = direct.goes_first(stage.parameters["layer"], stage.parameters["rank"])
    return bool(stage.parameters["direct"]) and (is_likelier or not stage.parameters["has_gemm"])


def _gemm_launches(stage: Stage) -> int:
    """The launches of the implicit GEMM, of which the first packs the weights."""
    return int(1 + stage.parameters["epilogue"].launches + _borrows(stage))


def _borrows(stage: Stage) -> bool:
    """Whether to pack the weights into the output: with few channels, cuDNN often needs no workspace either."""
    layer, epilogue = stage.parameters["layer"], stage.parameters["epilogue"]
    weights = layer.groups * layer.inputs * layer.outputs * sum(layer.taps)
    is_large = math.prod(epilogue.source.largest) >= 2 * BORROWING_RATIO * weights
    return len(stage.ops) == 1 and is_large and layer.inputs * max(layer.taps) <= BORROWING_TERMS


FAMILY = Family(
    match,
    space,
    rank=10,
    variables=variables,
    plain_match=partial(match, has_gemm=False),
    has_config=has_config,
    launches=launches,
    launches_on=launches_on,
)

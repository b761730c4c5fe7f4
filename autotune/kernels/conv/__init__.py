"""Dense, grouped and transposed convolution in 1 to 3 dimensions, with its epilogue fused in.

The variants are those of an implicit GEMM (knobs.py) and, for few input channels, those of a direct kernel (direct.py).
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from autotune.fusion.chain import Chain, prologue_of, zero_padding
from autotune.fusion.epilogue import Needs, described, links_worth_fusing
from autotune.fusion.epilogue_links import SPATIAL, links_after, per_axis
from autotune.fusion.family import Family
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.space import Config, Space, Target
from autotune.fusion.stage import Stage, StageBuilder
from autotune.ir.graph import Op
from autotune.ir.pointwise import has_one_float_type
from autotune.kernels.conv import direct
from autotune.kernels.conv.knobs import Tilings, engines_of, gemm_variants, tilings_of
from autotune.kernels.conv.layer import Axis, Layer

FUNCTION = re.compile(r"aten\.conv(_transpose)?([123])d\.(?:default|padding|input)")
MOST_STRIDE_PHASES = 4096
# Where the packed weights borrow the end of the output: the most terms a sum, and the least outputs a borrowed one.
BORROWING_TERMS, BORROWING_RATIO = 512, 64


def match(op: Op, around: Neighbourhood, *, has_gemm: bool = True) -> Stage | None:
    """A convolution's stage. Without the implicit GEMM, it has only what the direct kernel can fuse."""
    found = FUNCTION.fullmatch(op.function)
    if not found or not has_one_float_type(op):
        return None
    transposed, rank, given = bool(found[1]), int(found[2]), op.arguments
    x, weight, groups = given["input"], given["weight"], given["groups"]
    if len(x.shape) != rank + 2 or not all(isinstance(size, int) and size for size in (*weight.shape, groups)):
        return None
    inputs, outputs = weight.shape[0] // groups, weight.shape[1]
    if not transposed:
        inputs, outputs = outputs, inputs
        if inputs == 1 and groups > 1:
            return None  # depthwise, with nothing for the tensor cores to sum over

    padding = zero_padding(op, rank, around) if has_gemm and not transposed else None
    x = padding.operands[0] if padding else x
    axes = _axes(op, transposed, padding.arguments["pad"] if padding else [], around)
    if not axes or axes[0].phases * axes[1].phases * axes[2].phases > MOST_STRIDE_PHASES:
        return None
    views, width = prologue_of(x, around) if has_gemm else Chain([], x), x.shape[-1]
    place = views.place(dict.fromkeys(("image", "channel", *SPATIAL[-rank:]), 1)) if views.ops else None
    runs = [run for run in (4, 2) if isinstance(width, int) and width % run == 0]
    alignment = next((run for run in runs if not place or views.moves_runs_of(run)), 1)
    layer = Layer(axes, around.graph.largest(x.shape[0]), groups, inputs, outputs, alignment)
    if not (tilings_of(layer, Needs()).has_any() if has_gemm else direct.takes(layer)):
        return None

    links = list(links_after(op, around))
    links = links_worth_fusing(links, around, partial(tilings_of, layer)) if has_gemm else direct.links_taken(links)
    has_direct = direct.takes(layer) and not padding and direct.links_taken(links) == links
    stage = StageBuilder("conv", around.graph)
    stage.tensor("x", place.tensor if place else x)
    stage.tensor("weight", weight)
    epilogue = described(links, around, stage)
    # Pooling drops what fills no window.
    used = epilogue.source if epilogue.needs.whole_rows else epilogue.used
    axes = tuple(replace(axis, outputs=size) for axis, size in zip(axes, used.largest[2:], strict=True))
    parameters = {
        **asdict(replace(layer, axes=axes)),
        "rank": rank,
        "viewed": place and stage.offset(place),
        "batch": stage.size(x.shape[0]),
        "in_sizes": [stage.size(size) for size in (1, 1, *x.shape[2:])[-3:]],
        "out_sizes": used.extent,
        "epilogue": epilogue,
        "norm": epilogue.norm,
        "has_gemm": has_gemm,
        "direct": direct.described(layer, links, around, stage) if has_direct else None,
    }
    ops = around.in_order([*views.ops, *filter(None, [padding]), *(each for link in links for each in link.ops)])
    made = stage.finish(ops, parameters, outputs=[epilogue.output], layer=weight.shape)
    return replace(made, launches=direct.launches(made) if _is_direct_first(made) else _gemm_launches(made))


def space(stage: Stage, target: Target) -> Space:
    layer, epilogue = Layer.of(stage.parameters), stage.parameters["epilogue"]
    gemms = gemm_variants(layer, epilogue, target, stage.dtype) if stage.parameters["has_gemm"] else ()
    directs = direct.variants(stage, target) if stage.parameters["direct"] else ()
    return Space((*directs, *gemms) if _is_direct_first(stage) else (*gemms, *directs))


def has_config(stage: Stage, target: Target) -> bool:
    if stage.parameters["has_gemm"] and engines_of(target) and _tilings(stage).has_any(target.shared_bytes >> 10 << 10):
        return True
    return bool(stage.parameters["direct"]) and Space(direct.variants(stage, target)).has_config()


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    if config["VARIANT"] in direct.VARIANTS:
        return {**config, "kernel": "direct"}
    tiling = _tilings(stage).of(config)
    assert tiling
    of_tiling = tiling.variables(int(config["MIN_BLOCKS"]), int(config["SHARED_KB"]) << 10)
    return {**config, **of_tiling, "kernel": "gemm", "least_ratio": BORROWING_RATIO * _borrows(stage)}


def launches(stage: Stage, config: Config) -> int:
    return direct.launches(stage) if config["VARIANT"] in direct.VARIANTS else _gemm_launches(stage)


def launches_on(stage: Stage, config: Config, target: Target) -> bool:
    """Whether one block fits the target, with as many k-tiles of weights as were compiled in."""
    if config["VARIANT"] in direct.VARIANTS:
        return Space(direct.variants(stage, target)).allows({**config, "MIN_BLOCKS": 1})
    tiling = _tilings(stage).of(config)
    assert tiling
    k_tiles = tiling.stages(int(config["MIN_BLOCKS"]), int(config["SHARED_KB"]) << 10)
    return config["ENGINE"] in engines_of(target) and tiling.stages(1, target.shared_bytes) >= k_tiles


def _tilings(stage: Stage) -> Tilings:
    return tilings_of(Layer.of(stage.parameters), stage.parameters["epilogue"].needs)


def _is_direct_first(stage: Stage) -> bool:
    is_likelier = direct.goes_first(Layer.of(stage.parameters), stage.parameters["rank"])
    return bool(stage.parameters["direct"]) and (is_likelier or not stage.parameters["has_gemm"])


def _gemm_launches(stage: Stage) -> int:
    """The launches of the implicit GEMM, of which the first packs the weights."""
    return int(1 + stage.parameters["epilogue"].launches + _borrows(stage))


def _borrows(stage: Stage) -> bool:
    """Whether to pack the weights into the output: with few channels, cuDNN often needs no workspace either."""
    layer, epilogue = Layer.of(stage.parameters), stage.parameters["epilogue"]
    weights = layer.groups * layer.inputs * layer.outputs * sum(layer.taps)
    is_large = math.prod(epilogue.source.largest) >= 2 * BORROWING_RATIO * weights
    return len(stage.ops) == 1 and is_large and layer.inputs * max(layer.taps) <= BORROWING_TERMS


def _axes(op: Op, transposed: bool, pads: Sequence[int], around: Neighbourhood) -> tuple[Axis, ...] | None:
    """The layer's three axes, or None if a stride or the like varies. `pads` is that of an F.pad before it."""
    kernel, axes = op.arguments["weight"].shape[2:], [Axis(transposed)] * 2
    settings = (per_axis(op.arguments[name], len(kernel)) for name in ("stride", "dilation", "padding"))
    for axis, (size, stride, dilation, pad) in enumerate(zip(kernel, *settings, strict=True)):
        if not isinstance(stride, int) or not isinstance(dilation, int) or not isinstance(pad, int | str):
            return None
        pad = {"same": dilation * (size - 1) // 2, "valid": 0}[pad] if isinstance(pad, str) else pad
        pad += sum(pads[2 * (len(kernel) - 1 - axis) :][:1])
        axes.append(Axis(transposed, size, stride, dilation, pad, around.graph.largest(op.result.shape[2 + axis])))
    return tuple(axes[-3:])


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

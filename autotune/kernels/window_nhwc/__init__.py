"""Pooling and depthwise convolution with the channels innermost, and the layer norm over those that may follow."""

from functools import partial
from typing import Any

from autotune.fusion.by_channel import ByChannel, between_permutations
from autotune.fusion.chain import epilogue_of, prologue_of
from autotune.fusion.family import Family
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.sliding import sliding_of, work_before
from autotune.fusion.stage import Stage, StageBuilder
from autotune.ir.graph import Op
from autotune.ir.pointwise import STORAGE_TYPES, element_bytes, float_literal, has_one_float_type
from autotune.ir.sizes import Size
from autotune.kernels.window_nhwc.knobs import launches_on, space, variables

# A block holds all channels of a pixel. With more, its threads have too few registers for a window.
MOST_NORMED_CHANNELS = 512


def match(op: Op, around: Neighbourhood, *, with_norm: bool = True) -> Stage | None:
    sliding = sliding_of(op, around)
    views = sliding and between_permutations(sliding.ops[0], sliding.ops[-1], around)
    if not sliding or not views or len(sliding.x.shape) != len(sliding.windows) + 2:
        return None
    before, after = views
    x, channels = before.operands[0], after.result.shape[-1]
    if not all(isinstance(size, int) and size for size in (channels, x.shape[-1])):
        return None

    is_private = around.sole_user(before) is sliding.ops[0] and sliding.ops[0].operands.count(sliding.x) == 1
    prologue = prologue_of(x, around, work_before(before, x, around) if is_private else [])
    epilogue = epilogue_of(after, around, may_cast=True)
    ops = around.in_order([*prologue.ops, before, *sliding.ops, after, *epilogue.ops])
    norm = _layer_norm_after(ops[-1], channels, around) if with_norm and sliding.kind == "convolution" else None

    stage = StageBuilder("window_nhwc", around.graph)
    parameters = {
        "prologue": ByChannel.of(prologue, stage),
        **sliding.parameters(stage),
        "epilogue": ByChannel.of(epilogue, stage),
        "weight_type": STORAGE_TYPES[x.dtype or ""],
        "in_bytes": element_bytes(x.dtype),
        "out_bytes": element_bytes(epilogue.result.dtype),
        "norm": norm and _described(norm, stage),
    }
    if len(sliding.windows) == 1:  # strips run down the height
        axes = parameters["axes"]
        parameters["axes"] = {**axes, "height": axes["width"], "width": axes["height"]}
    return stage.finish([*ops, norm] if norm else ops, parameters)


def _layer_norm_after(op: Op, channels: Size, around: Neighbourhood) -> Op | None:
    norm = around.sole_user(op)
    if not norm or norm.function != "aten.layer_norm.default" or not has_one_float_type(norm):
        return None
    is_over_channels = list(norm.arguments["normalized_shape"]) == [channels] and norm.operands.count(op.result) == 1
    fits = around.graph.largest(channels) <= MOST_NORMED_CHANNELS and isinstance(norm.arguments["eps"], float)
    return norm if is_over_channels and fits and norm.arguments["input"] == op.result else None


def _described(norm: Op, stage: StageBuilder) -> dict[str, Any]:
    has = {name: norm.arguments[name] is not None for name in ("weight", "bias")}
    for name in filter(has.__getitem__, has):
        stage.tensor(f"norm_{name}", norm.arguments[name])
    return {**has, "eps": float_literal(norm.arguments["eps"]), "type": STORAGE_TYPES[norm.result.dtype or ""]}


FAMILY = Family(
    match, space, rank=19, variables=variables, plain_match=partial(match, with_norm=False), launches_on=launches_on
)

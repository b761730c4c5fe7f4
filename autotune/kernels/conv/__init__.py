"""Dense, grouped and transposed convolution in 1 to 3 dimensions, as an implicit GEMM with its tail fused in."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from autotune.fusion.epilogue import Needs, fuse_tail
from autotune.fusion.family import Family
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.padding import zero_padding
from autotune.fusion.space import Config, Space, Target
from autotune.fusion.stage import Stage, StageBuilder
from autotune.ir.graph import Op
from autotune.ir.pointwise import has_one_float_type
from autotune.kernels.conv.knobs import engines_of, space_for, tilings_of, variant_names_for
from autotune.kernels.conv.layer import Axis, Layer

FUNCTION = re.compile(r"aten\.conv(_transpose)?([123])d\.(?:default|padding|input)")
MOST_STRIDE_PHASES = 4096
# Where the packed weights borrow the end of the output: the most terms a sum, and the least outputs a borrowed one.
BORROWING_TERMS, BORROWING_RATIO = 512, 64


def match(op: Op, around: Neighbourhood) -> Stage | None:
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

    padding = None if transposed else zero_padding(op, rank, around)
    x = padding.operands[0] if padding else x
    axes = _axes(op, transposed, padding.arguments["pad"] if padding else [], around)
    if not axes or axes[0].phases * axes[1].phases * axes[2].phases > MOST_STRIDE_PHASES:
        return None
    width = x.shape[-1]
    alignment = next(size for size in (4, 2, 1) if width % size == 0) if isinstance(width, int) else 1
    layer = Layer(axes, around.graph.largest(x.shape[0]), groups, inputs, outputs, alignment)
    if not tilings_of(layer, Needs()).has_any():
        return None

    stage = StageBuilder("conv", around.graph)
    stage.tensor("x", x)
    stage.tensor("weight", weight)
    tail_ops, tail = fuse_tail(
        op,
        around,
        stage,
        lambda needs: tilings_of(layer, needs).has_any(),
        lambda needs: tilings_of(layer, needs).least_ms(),
    )
    # Pooling drops what fills no window.
    used = tail.source if tail.needs.whole_rows else tail.used
    axes = tuple(replace(axis, outputs=size) for axis, size in zip(axes, used.largest[2:], strict=True))
    parameters = {
        **asdict(replace(layer, axes=axes)),
        "batch": stage.size(x.shape[0]),
        "in_sizes": [stage.size(size) for size in (1, 1, *x.shape[2:])[-3:]],
        "out_sizes": used.extent,
        "tail": tail,
    }
    ops = around.in_order([*filter(None, [padding]), op, *tail_ops])
    made = stage.finish(ops, parameters, outputs=[tail.output], launches=1 + tail.launches, layer=weight.shape)
    return replace(made, launches=made.launches + _borrows(made))


def space(stage: Stage, target: Target) -> Space:
    return space_for(Layer.of(stage.parameters), stage.parameters["tail"], target, stage.dtype)


def variant_names(stage: Stage, target: Target) -> Sequence[str]:
    return variant_names_for(Layer.of(stage.parameters), stage.parameters["tail"], target)


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    tiling = tilings_of(Layer.of(stage.parameters), stage.parameters["tail"].needs).of(config)
    assert tiling
    of_tiling = tiling.variables(int(config["MIN_BLOCKS"]), int(config["SHARED_KB"]) << 10)
    return {**config, **of_tiling, "least_ratio": BORROWING_RATIO * _borrows(stage)}


def launches_on(stage: Stage, config: Config, target: Target) -> bool:
    """One block has to fit, with as many slabs of weights as were compiled in."""
    tiling = tilings_of(Layer.of(stage.parameters), stage.parameters["tail"].needs).of(config)
    assert tiling
    slabs = tiling.stages(int(config["MIN_BLOCKS"]), int(config["SHARED_KB"]) << 10)
    return config["ENGINE"] in engines_of(target) and tiling.stages(1, target.shared_bytes) >= slabs


def merit(stage: Stage) -> int:
    """Against the direct kernel, which is the better one while a 2-D filter is small."""
    layer = Layer.of(stage.parameters)
    return 1 if layer.inputs >= 16 or max(layer.taps) > 25 or len(stage.inputs["x"].shape) != 4 else -1


def _borrows(stage: Stage) -> bool:
    """Where PyTorch may need no memory but the output: with few channels, cuDNN often has no workspace."""
    layer, tail = Layer.of(stage.parameters), stage.parameters["tail"]
    weights = layer.groups * layer.inputs * layer.outputs * sum(layer.taps)
    is_large = math.prod(tail.source.largest) >= 2 * BORROWING_RATIO * weights
    return len(stage.ops) == 1 and is_large and layer.inputs * max(layer.taps) <= BORROWING_TERMS


def _axes(op: Op, transposed: bool, pads: Sequence[int], around: Neighbourhood) -> tuple[Axis, ...] | None:
    """Always three. `pads` is that of an F.pad before the layer. None where a stride or the like is no literal."""
    kernel, axes = op.arguments["weight"].shape[2:], [Axis(transposed)] * 2

    def along(name: str, axis: int) -> Any:
        value = op.arguments[name]
        return value[axis % len(value)] if isinstance(value, list | tuple) else value

    for axis, size in enumerate(kernel):
        stride, dilation, pad = (along(name, axis) for name in ("stride", "dilation", "padding"))
        if not isinstance(stride, int) or not isinstance(dilation, int) or not isinstance(pad, int | str):
            return None
        pad = {"same": dilation * (size - 1) // 2, "valid": 0}[pad] if isinstance(pad, str) else pad
        pad += sum(pads[2 * (len(kernel) - 1 - axis) :][:1])
        axes.append(Axis(transposed, size, stride, dilation, pad, around.graph.largest(op.result.shape[2 + axis])))
    return tuple(axes[-3:])


FAMILY = Family(
    match, space, rank=10, variables=variables, merit=merit, variant_names=variant_names, launches_on=launches_on
)

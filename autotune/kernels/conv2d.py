"""Direct convolution in 1 to 3 dimensions for few input channels, with pointwise work and BatchNorm fused in."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from autotune.fusion.batch_norm import fuse_batch_norm
from autotune.fusion.family import Family
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.space import REGISTERS_PER_SM, THREADS_PER_SM, Config, Knob, Space, Target, Variant, round_up
from autotune.fusion.stage import Stage, StageBuilder
from autotune.ir.graph import Op
from autotune.ir.pointwise import element_bytes, float_literal, has_one_float_type

FUNCTION = re.compile(r"aten\.conv([123])d\.(?:default|padding)")
MAX_IN_CHANNELS = 64  # times the kernel's depth
ARITHMETICS = ("float32", "split_bf16", "tf32_away", "tf32_even")
SHIFTS = {"add": "+", "sub": "-"}


class Depth(NamedTuple):
    """The third dimension. The defaults are those of a layer that has none."""

    inputs: str = "1"
    outputs: str = "1"
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0  # of both ends together


def match(op: Op, around: Neighbourhood) -> Stage | None:
    if not (found := FUNCTION.fullmatch(op.function)) or op.arguments["groups"] != 1:
        return None
    rank = int(found[1])
    x, weight, bias = (op.arguments[name] for name in ("input", "weight", "bias"))
    if not has_one_float_type(op) or len(x.shape) != rank + 2:
        return None
    kernel, stride, dilation = (
        _three(given, rank, 1) for given in (weight.shape[2:], op.arguments["stride"], op.arguments["dilation"])
    )
    padding = [0] * 3 if isinstance(op.arguments["padding"], str) else _three(op.arguments["padding"], rank, 0)
    if not all(isinstance(size, int) for size in (*weight.shape, *stride, *dilation, *padding)):
        return None
    out_channels, in_channels = weight.shape[0], weight.shape[1] * kernel[0]
    if not 0 < in_channels <= MAX_IN_CHANNELS:
        return None
    total = [2 * pad for pad in padding]
    if op.arguments["padding"] == "same":
        total = [step * (size - 1) for step, size in zip(dilation, kernel, strict=True)]

    coordinates = {"image": 1, "channel": 1, "pixel": rank}
    stage = StageBuilder("conv2d", around.graph)
    stage.tensor("x", x)
    stage.tensor("weight", weight)
    if bias is not None:
        stage.tensor("bias", bias)
    tail = around.tail(op)
    shifts = _leading_shifts(op, tail, around) if x.dtype == "float32" else []  # PyTorch rounds halves after each
    epilogue = stage.chain([each for each in tail if each not in shifts], [op, *shifts][-1].result, coordinates)
    norm_ops, norm = fuse_batch_norm(tail[-1] if tail else op, around, stage, coordinates)
    depth, height, width = _three(x.shape[2:], rank, 1)
    out_depth, out_height, out_width = _three(op.result.shape[2:], rank, 1)
    sizes = {"batch": x.shape[0], "height": height, "width": width, "out_height": out_height, "out_width": out_width}
    parameters = {
        **{name: stage.size(size) for name, size in sizes.items()},
        "largest": {name: around.graph.largest(size) for name, size in sizes.items()},
        "in_channels": in_channels,
        "out_channels": out_channels,
        "kernel": kernel[1:],
        "stride": stride[1:],
        "dilation": dilation[1:],
        "padding": [pad // 2 for pad in total[1:]],
        "pad_right": total[2] - total[2] // 2,
        "padded": any(total[1:]),
        "has_bias": bias is not None,
        "shifts": "".join(f" {SHIFTS[each.name]} {float_literal(each.arguments['other'])}" for each in shifts),
        "epilogue": epilogue,
        "norm": norm,
    }
    if rank == 3:
        parameters["depth"] = Depth(
            stage.size(depth), stage.size(out_depth), kernel[0], stride[0], dilation[0], total[0]
        )._asdict()
    launches = 3 if norm and stage.flags.get("training", True) else 1
    return stage.finish(around.in_order([op, *tail, *norm_ops]), parameters, launches=launches, layer=weight.shape)


def space(stage: Stage, target: Target) -> Space:
    parameters = stage.parameters
    is_half = stage.dtype != "float32"
    tf32 = None if is_half or target.reference_arithmetic == "float32" else target.reference_arithmetic
    for_tensor_cores = (stage.dtype,) if is_half else (tf32, "split_bf16" if target.split else None)
    taps, plane = (
        math.prod(parameters["kernel"]),
        parameters["largest"]["out_height"] * parameters["largest"]["out_width"],
    )
    steps = math.ceil(parameters["in_channels"] / 8) * taps

    def fits(knobs: Mapping[str, Any], *, registers: int, shared_bytes: int, smallest_oc_tile: int) -> bool:
        threads = knobs["THREADS"] * knobs["MIN_BLOCKS"]
        return bool(
            knobs["THREADS"] % 32 == 0
            and knobs["OC_TILE"] % 4 == 0
            and threads <= THREADS_PER_SM
            and registers <= min(255, REGISTERS_PER_SM // threads)
            and (shared_bytes + 1024) * knobs["MIN_BLOCKS"] <= target.shared_bytes + 1024
            and (knobs["OC_TILE"] < 2 * parameters["out_channels"] or knobs["OC_TILE"] <= smallest_oc_tile)
        )

    def mma_allows(knobs: Mapping[str, Any]) -> bool:
        if target.capability < 80 or knobs["ARITHMETIC"] not in for_tensor_cores:
            return False
        if knobs["OC_TILE"] % 16 or knobs["TILE"] % (16 * knobs["UNROLL"]) or knobs["VEC"] > 2:
            return False
        m_tiles, warps = knobs["OC_TILE"] // 16, knobs["THREADS"] // 32
        block_groups = math.gcd(warps, math.ceil(parameters["out_channels"] / knobs["OC_TILE"]))
        in_registers = knobs["WEIGHTS"] == "registers"
        registers = (
            m_tiles * ((2 if is_half else 4) * steps if in_registers else 8) + m_tiles * 8 * knobs["UNROLL"] + 24
        )
        words = 0 if in_registers else block_groups * math.ceil(steps / 2) * m_tiles * 256
        words += (
            math.ceil(parameters["in_channels"] / 8)
            * 8
            * (1 + knobs["STAGES"] * _strip_words(stage, knobs["TILE"], knobs["VEC"]))
        )
        every_warp_works = warps // block_groups * 16 * knobs["UNROLL"] <= knobs["TILE"]
        tile_is_needed = knobs["TILE"] < 2 * plane or knobs["TILE"] <= 256
        return (
            every_warp_works
            and tile_is_needed
            and fits(knobs, registers=registers, shared_bytes=4 * words, smallest_oc_tile=16)
        )

    def fma_allows(knobs: Mapping[str, Any]) -> bool:
        pixels = knobs["VEC"] * knobs["RUNS"]
        registers = knobs["OC_TILE"] * (pixels + (3 if parameters["norm"] else 0)) + 4 * pixels + 16
        shared_bytes = 4 * (taps * parameters["in_channels"] + 1) * knobs["OC_TILE"]
        return (
            knobs["ARITHMETIC"] in (tf32, "float32")
            and knobs["UNROLL"] <= parameters["in_channels"]
            and knobs["UNROLL"] * knobs["OC_TILE"] * pixels <= 512
            and fits(knobs, registers=registers, shared_bytes=shared_bytes, smallest_oc_tile=4)
        )

    waves = Knob("WAVES", (1, 2, 4, 8, 16), 2)
    mma = (
        Knob("VARIANT", ("mma",), "mma"),
        Knob("ARITHMETIC", (stage.dtype,) if is_half else ARITHMETICS, tf32 or "split_bf16"),
        Knob("WEIGHTS", ("registers", "shared"), "registers"),
        Knob("OC_TILE", (16, 32, 64), 32),
        Knob("TILE", (256, 512, 768, 1024, 1536, 2048), 1024),
        Knob("STAGES", (1, 2), 2),
        Knob("THREADS", (128, 256, 384, 512), 256),
        Knob("MIN_BLOCKS", (1, 2, 3, 4), 2),
        Knob("VEC", (1, 2), 2),
        Knob("UNROLL", (1, 2, 4), 1),
        waves,
    )
    fma = (
        Knob("VARIANT", ("fma",), "fma"),
        Knob("ARITHMETIC", ARITHMETICS, tf32 or "float32"),
        Knob("OC_TILE", (4, 8, 16, 32), 16),
        Knob("THREADS", (64, 128, 256), 128),
        Knob("MIN_BLOCKS", (1, 2, 3, 4), 3),
        Knob("VEC", (1, 2, 4), 2),
        Knob("RUNS", (1, 2, 4), 2),
        Knob("UNROLL", (1, 2, 4, 8), 4),
        waves,
    )
    return Space((Variant(mma, mma_allows), Variant(fma, fma_allows)))


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    return {**config} if "depth" in stage.parameters else {**config, "depth": Depth()._asdict()}


def launches_on(stage: Stage, config: Config, target: Target) -> bool:
    return space(stage, target).allows({**config, "MIN_BLOCKS": 1})


def _leading_shifts(convolution: Op, tail: list[Op], around: Neighbourhood) -> list[Op]:
    """Additions of a constant that can go into the bias, where they cost nothing an output."""
    shifts = [convolution]
    while (op := around.sole_user(shifts[-1])) and op in tail and op.name in SHIFTS:
        if not isinstance(op.arguments["other"], int | float) or op.arguments["alpha"] != 1:
            break
        shifts.append(op)
    return shifts[1:]


def _strip_words(stage: Stage, tile: int, vec: int) -> int:
    """`Strip::words` of mma.cu.j2."""
    parameters = stage.parameters
    out_width, pixels = max(1, parameters["largest"]["out_width"]), tile + 32 // element_bytes(stage.dtype)
    pitch = round_up(
        round_up(parameters["padding"][1], vec) + parameters["largest"]["width"] + parameters["pad_right"], vec
    )
    reach = (
        (parameters["kernel"][0] - 1) * parameters["dilation"][0] * pitch
        + (parameters["kernel"][1] - 1) * parameters["dilation"][1]
        + 1
    )
    row_jump = max(0, parameters["stride"][0] * pitch - out_width * parameters["stride"][1])
    return round_up(pixels * parameters["stride"][1] + (pixels // out_width + 1) * row_jump + reach + 2 * vec, 32) + 32


def _three(given: Any, rank: int, missing: int) -> list[Any]:
    """For depth, height and width."""
    return [missing] * (3 - rank) + (list(given) * rank if isinstance(given, list | tuple) else [given] * rank)[:rank]


FAMILY = Family(match, space, rank=10, variables=variables, launches_on=launches_on)

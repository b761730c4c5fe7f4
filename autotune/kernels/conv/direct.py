"""The direct kernel: the variants for few input channels, with pointwise work and BatchNorm fused in."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autotune.fusion.chain import Function
from autotune.fusion.epilogue_links import Link
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.space import REGISTERS_PER_SM, THREADS_PER_SM, Knob, Target, Variant, ceil_div, round_up
from autotune.fusion.stage import Stage, StageBuilder
from autotune.ir.graph import Op
from autotune.ir.pointwise import element_bytes, float_literal
from autotune.kernels.conv.layer import Layer

VARIANTS = ("mma", "fma")
MAX_IN_CHANNELS = 64  # times the kernel's depth
ARITHMETICS = ("float32", "split_bf16", "tf32_away", "tf32_even")
SHIFTS = {"add": "+", "sub": "-"}


@dataclass(frozen=True)
class Direct:
    """What templates/conv/direct needs beside the layer."""

    padding: tuple[int, ...]  # of both ends of each axis together
    largest_width: int
    bias: str  # C++
    epilogue: Function
    after_norm: Function | None


def takes(layer: Layer) -> bool:
    is_plain = layer.groups == 1 and not layer.axes[0].transposed
    return is_plain and layer.inputs * layer.axes[0].kernel <= MAX_IN_CHANNELS


def links_taken(links: Sequence[Link]) -> Sequence[Link]:
    """The convolution's own link, and a BatchNorm's if that comes next."""
    return links[: 2 if links[1:] and links[1].op.name == "batch_norm" else 1]


def goes_first(layer: Layer, rank: int) -> bool:
    """Whether the direct kernel is likely to beat the implicit GEMM, as it does while a 2-D filter is small."""
    return rank == 2 and layer.inputs < 16 and max(layer.taps) <= 25


def described(layer: Layer, links: Sequence[Link], around: Neighbourhood, stage: StageBuilder) -> Direct:
    op, chain = links[0].op, links[0].chain
    x, coordinates = op.arguments["input"], {"image": 1, "channel": 1, "pixel": len(op.result.shape) - 2}
    is_same = op.arguments["padding"] == "same"
    padding = tuple(axis.dilation * (axis.kernel - 1) if is_same else 2 * axis.pad for axis in layer.axes)
    shifts = _leading_shifts(op, chain.ops, around) if x.dtype == "float32" else []  # PyTorch rounds halves after each
    bias = "0.f" if op.arguments["bias"] is None else "__ldg(args.bias + channel)"
    bias += "".join(f" {SHIFTS[each.name]} {float_literal(each.arguments['other'])}" for each in shifts)
    rest = replace(chain, ops=[each for each in chain.ops if each not in shifts], source=[op, *shifts][-1].result)
    epilogue = rest.function(stage, coordinates)
    after_norm = None
    for norm in links[1:]:
        after_norm = norm.chain.function(stage, coordinates, stored=True, unnormed=norm.op.operands[0])
    return Direct(padding, around.graph.largest(x.shape[-1]), bias, epilogue, after_norm)


def launches(stage: Stage) -> int:
    return 3 if stage.parameters["norm"] and stage.flags.get("training", True) else 1


def variants(stage: Stage, target: Target) -> tuple[Variant, ...]:
    layer, is_half = stage.parameters["layer"], stage.dtype != "float32"
    tf32 = None if is_half or target.reference_arithmetic == "float32" else target.reference_arithmetic
    for_tensor_cores = (stage.dtype,) if is_half else (tf32, "split_bf16" if target.split else None)
    depth, height, width = layer.axes
    in_channels, taps, plane = layer.inputs * depth.kernel, height.kernel * width.kernel, height.outputs * width.outputs
    steps = ceil_div(in_channels, 8) * taps

    def fits(knobs: Mapping[str, Any], *, registers: int, shared_bytes: int, smallest_oc_tile: int) -> bool:
        threads = knobs["THREADS"] * knobs["MIN_BLOCKS"]
        return bool(
            knobs["THREADS"] % 32 == 0
            and knobs["OC_TILE"] % 4 == 0
            and threads <= THREADS_PER_SM
            and registers <= min(255, REGISTERS_PER_SM // threads)
            and (shared_bytes + 1024) * knobs["MIN_BLOCKS"] <= target.shared_bytes + 1024
            and (knobs["OC_TILE"] < 2 * layer.outputs or knobs["OC_TILE"] <= smallest_oc_tile)
        )

    def mma_allows(knobs: Mapping[str, Any]) -> bool:
        if target.capability < 80 or knobs["ARITHMETIC"] not in for_tensor_cores:
            return False
        if knobs["OC_TILE"] % 16 or knobs["TILE"] % (16 * knobs["UNROLL"]) or knobs["VEC"] > 2:
            return False
        m_tiles, warps = knobs["OC_TILE"] // 16, knobs["THREADS"] // 32
        block_groups = math.gcd(warps, ceil_div(layer.outputs, knobs["OC_TILE"]))
        in_registers = knobs["WEIGHTS"] == "registers"
        registers = m_tiles * (((2 if is_half else 4) * steps if in_registers else 8) + 8 * knobs["UNROLL"]) + 24
        words = 0 if in_registers else block_groups * ceil_div(steps, 2) * m_tiles * 256
        strip = _strip_words(stage, layer, knobs["TILE"], knobs["VEC"])
        words += round_up(in_channels, 8) * (1 + knobs["STAGES"] * strip)
        every_warp_works = warps // block_groups * 16 * knobs["UNROLL"] <= knobs["TILE"]
        tile_is_needed = knobs["TILE"] < 2 * plane or knobs["TILE"] <= 256
        return (
            every_warp_works
            and tile_is_needed
            and fits(knobs, registers=registers, shared_bytes=4 * words, smallest_oc_tile=16)
        )

    def fma_allows(knobs: Mapping[str, Any]) -> bool:
        pixels = knobs["VEC"] * knobs["RUNS"]
        registers = knobs["OC_TILE"] * (pixels + (3 if stage.parameters["norm"] else 0)) + 4 * pixels + 16
        shared_bytes = 4 * (taps * in_channels + 1) * knobs["OC_TILE"]
        return (
            knobs["ARITHMETIC"] in (tf32, "float32")
            and knobs["UNROLL"] <= in_channels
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
    return Variant(mma, mma_allows, template="conv/direct"), Variant(fma, fma_allows, template="conv/direct")


def _leading_shifts(convolution: Op, epilogue: Sequence[Op], around: Neighbourhood) -> list[Op]:
    """Additions of a constant that can go into the bias, where they cost nothing an output."""
    shifts = [convolution]
    while (op := around.sole_user(shifts[-1])) and op in epilogue and op.name in SHIFTS:
        if not isinstance(op.arguments["other"], int | float) or op.arguments["alpha"] != 1:
            break
        shifts.append(op)
    return shifts[1:]


def _strip_words(stage: Stage, layer: Layer, tile: int, vec: int) -> int:
    """The length of a strip in shared memory, as `Strip::words` of mma.cu.j2 computes it."""
    (_, height, width), direct = layer.axes, stage.parameters["direct"]
    out_width, pixels = max(1, width.outputs), tile + 32 // element_bytes(stage.dtype)
    pitch = round_up(round_up(width.pad, vec) + int(direct.largest_width + direct.padding[2]) - width.pad, vec)
    reach = (height.kernel - 1) * height.dilation * pitch + (width.kernel - 1) * width.dilation + 1
    row_jump = max(0, height.stride * pitch - out_width * width.stride)
    return round_up(pixels * width.stride + (pixels // out_width + 1) * row_jump + reach + 2 * vec, 32) + 32

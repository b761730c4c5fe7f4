"""A pool or a depthwise convolution, as the families that slide a window read it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from autotune.fusion.chain import values_of
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.space import ceil_div
from autotune.fusion.stage import StageBuilder
from autotune.fusion.windows import Window, windows_of, zero_padding
from autotune.ir.graph import Op, Value
from autotune.ir.pointwise import FLOATS
from autotune.ir.sizes import Expression, Size, quotient, times

FUNCTION = re.compile(r"aten\.(adaptive_)?(max_pool|avg_pool|conv)([123])d(?:_with_indices)?\.(?:default|padding)")
KINDS = {"max_pool": "max", "avg_pool": "average", "conv": "convolution"}
AXES = ("depth", "height", "width")
AXIS_BITS = 30  # places along an axis and within a window are 32-bit integers, with room to add two


@dataclass(frozen=True)
class Sliding:
    op: Op
    kind: str
    ops: Sequence[Op]  # with the padding before it, and the crops after it
    windows: Sequence[Window]
    sets_its_size: bool  # by being adaptive or cropped

    @property
    def x(self) -> Value:
        return self.ops[0].operands[0]

    def parameters(self, stage: StageBuilder) -> dict[str, Any]:
        """What include/windows.cu.j2 needs. The weight and the bias become the stage's inputs."""
        given, largest = self.op.arguments, stage.graph.largest
        rank, shape = len(self.windows), self.ops[-1].result.shape
        for name in ("weight", "bias"):
            if given.get(name) is not None:
                stage.tensor(name, given[name])
        missing, images, channels = (1,) * (3 - rank), times(*shape[: -rank - 1]), shape[-rank - 1]
        windows = [*[Window()] * (3 - rank), *self.windows]
        extents = zip(AXES, windows, missing + self.x.shape[-rank:], missing + shape[-rank:], strict=True)
        axes = {
            name: {
                **window._asdict(),
                "size": stage.size(size),
                "out": stage.size(out),
                "fixed_size": size if isinstance(size, int) else None,
                "largest_size": max(1, largest(size)),
                "largest_out": max(1, largest(out)),
                "needs_output": not (self.sets_its_size or isinstance(out, int)),
            }
            for name, window, size, out in extents
        }
        return {
            "kind": self.kind,
            "axes": axes,
            "axis_bits": AXIS_BITS,
            "volume": rank == 3,
            "images": stage.size(images),
            "channels": stage.size(channels),
            "largest_images": max(1, largest(images)),
            "largest_channels": max(1, largest(channels)),
            "multiplier": quotient(channels, self.x.shape[-rank - 1]) or 1,
            "has_bias": given.get("bias") is not None,
            "counts_padding": bool(given.get("count_include_pad")),
            "divisor": given.get("divisor_override") or 0,
        }


def sliding_of(op: Op, around: Neighbourhood) -> Sliding | None:
    found = FUNCTION.fullmatch(op.function)
    if not found or any(value.dtype not in FLOATS for value in op.operands):
        return None
    kind, rank = KINDS[found[2]], int(found[3])
    values = values_of(op, around)
    if not values or (kind == "convolution" and not _is_depthwise(op, rank)):
        return None
    ops = [*(each for each in around.inseparable(op) if each is not values), values]
    x, shape = op.operands[0], values.result.shape
    if found[1] and kind == "average" and set(shape[-rank:]) == {1}:
        return None  # a plain mean
    if not isinstance(op.arguments.get("divisor_override"), int | None):
        return None

    if padding := zero_padding(op, rank, around) if kind == "convolution" else None:
        ops, x = [padding, *ops], padding.operands[0]
    sizes = x.shape[-rank:]
    windows = list(map(_adaptive_window, sizes, shape[-rank:])) if found[1] else windows_of(op, rank, padding)
    crops = [] if found[1] else _crops(ops[-1], rank, around)
    ops, shape = [*ops, *crops], [*ops, *crops][-1].result.shape
    if not windows or not _fits_in_integers(windows, [around.graph.largest(size) for size in (*sizes, *shape[-rank:])]):
        return None
    return Sliding(op, kind, ops, windows, bool(found[1] or crops))


def work_before(op: Op, x: Value, around: Neighbourhood) -> list[Op]:
    """The pointwise work that makes `x`. What makes a weight is left out."""
    producer = around.producer(x)
    fuses = producer and producer in around.with_head([op]) and op.operands.count(x) == 1
    return around.with_head([producer]) if producer and fuses else []


def _is_depthwise(op: Op, rank: int) -> bool:
    channels, (out_channels, per_group, *_) = op.operands[0].shape[-rank - 1], op.arguments["weight"].shape
    multiplier_is_fixed = channels == out_channels or isinstance(channels, int) and isinstance(out_channels, int)
    return bool(per_group == 1 and channels not in (0, 1) and multiplier_is_fixed)


def _adaptive_window(size: Size, out: Size) -> Window:
    if size == out:
        return Window()
    if isinstance(size, Expression) or isinstance(out, Expression) or 0 in (size, out):
        return Window(kernel=0, adaptive=True)
    if size % out == 0:
        return Window(size // out, size // out)
    return Window(ceil_div(size + out - math.gcd(size, out), out), adaptive=True)


def _fits_in_integers(windows: Sequence[Window], sizes: Sequence[int]) -> bool:
    taps = math.prod(window.kernel for window in windows)
    return max(taps, *sizes, *(window.reach(2) + window.pad for window in windows)) < 1 << AXIS_BITS


def _crops(op: Op, rank: int, around: Neighbourhood) -> list[Op]:
    """Slices that only drop the last outputs of an axis, as a causal convolution's `[..., :length]` does."""
    user = around.sole_user(op)
    if not user or user.function not in ("aten.slice.Tensor", "aten.alias.default") or user.result.dtype is None:
        return []
    is_prefix = user.arguments.get("start") in (None, 0) and user.arguments.get("step", 1) == 1
    keeps_planes = user.result.shape[:-rank] == op.result.shape[:-rank]
    is_crop = is_prefix and keeps_planes and not around.is_read_through(user)
    return [user, *_crops(user, rank, around)] if is_crop else []

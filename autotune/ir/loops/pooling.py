"""Small pools in a training step: a maximum with its index, and the backward of pools and of nearest resizing.

In a backward each pixel gathers from the few windows that hold it, so nothing is scattered.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from autotune.ir.loops.layouts import repeated, sliced
from autotune.ir.loops.lazy import Lazy, Point, apply, constant, placed, positions
from autotune.ir.loops.rules import Call, rule
from autotune.ir.loops.scalars import CHOICE, Scalar, UnfusableError
from autotune.ir.sizes import Size, quotient

MOST_TAPS = 25


class _Axis(NamedTuple):
    dim: int
    size: int
    kernel: int
    stride: int
    padding: int

    def count(self, ceil_mode: bool) -> int:
        count = (self.size + 2 * self.padding - self.kernel + (self.stride - 1) * ceil_mode) // self.stride + 1
        return count - ((count - 1) * self.stride >= self.size + self.padding)


@rule("max_pool2d_with_indices")
def _maximum(call: Call) -> list[Lazy]:
    """Of equal values the first wins, and of NaNs the last, as in PyTorch."""
    (down, across), top, offset = _axes(call), constant(-math.inf), constant(-1, "int64")
    for taps in itertools.product(range(down.kernel), range(across.kernel)):
        value = call.self
        for axis, tap in zip((down, across), taps, strict=True):
            count = axis.count(call.ceil_mode)
            shifted = _shifted(value, axis.dim, axis.padding - tap, count * axis.stride, -math.inf)
            value = sliced(shifted, axis.dim, 0, count, axis.stride)
        wins = apply("!({0} <= {1}) && ({1} == {1} || {0} != {0})", value, top, dtype="bool")
        top = apply(CHOICE, wins, value, top)
        offset = apply(f"{{0}} ? {taps[0] * across.size + taps[1]} : {{1}}", wins, offset, dtype="int32")
    y, x = (
        apply(f"{{0}} * {it.stride} - {it.padding}", positions(top.shape, it.dim), dtype="int64")
        for it in (down, across)
    )
    code = f"{{0}} < 0 ? larger({{1}}, 0) * {across.size} + larger({{2}}, 0) : {{1}} * {across.size} + {{2}} + {{0}}"
    return [top, apply(code, offset, y, x, dtype="int64")]


@rule("max_pool2d_with_indices_backward")
def _maximum_backward(call: Call) -> Lazy:
    axes, shape = _axes(call), call.result_shape
    own = apply(f"{{0}} * {axes[1].size} + {{1}}", positions(shape, -2), positions(shape, -1), dtype="int32")
    windows = zip(_windows(call.indices, axes), _windows(call.grad_output, axes), strict=True)
    terms = (apply("int32_t({0}) == {1} ? {2} : 0.f", index, own, share) for (_, index), (_, share) in windows)
    total: Lazy = reduce(operator.add, terms)

    def element(point: Point) -> Scalar:
        if point.loop.step is not None:  # each pass along a row would load all these indices again
            raise UnfusableError
        return total(point)

    return Lazy(total.shape, total.dtype, element)


@rule("avg_pool2d_backward")
def _average_backward(call: Call) -> Lazy:
    axes, terms = _axes(call), []
    is_cut = call.ceil_mode or (any(axis.padding for axis in axes) and not call.count_include_pad)
    if is_cut and not call.divisor_override:  # windows at the edges have divisors of their own
        raise UnfusableError
    for steps, share in _windows(call.grad_output, axes):
        for axis, back in zip(axes, steps, strict=True):
            if (reach := axis.kernel - back * axis.stride) < axis.stride:
                code = f"({{0}} + {axis.padding}) % {axis.stride} < {reach} ? {{1}} : 0.f"
                share = apply(code, positions(share.shape, axis.dim), share)
        terms.append(share)
    return reduce(operator.add, terms) * (1 / (call.divisor_override or axes[0].kernel * axes[1].kernel))


@rule("adaptive_avg_pool2d_backward")
def _adaptive_backward(call: Call) -> Lazy:
    gradient, each = call.grad_output, [1] * (len(call.result_shape) - 2)
    for size, count in zip(call.result_shape[-2:], gradient.shape[-2:], strict=True):
        if not (isinstance(size, int) and isinstance(count, int) and size and count) or size % count:
            raise UnfusableError
        each.append(size // count)
    return repeated(gradient, [1] * len(each), each) * (1 / math.prod(each))


@rule("upsample_nearest2d_backward")
def _nearest_backward(call: Call) -> Lazy:
    """By a factor of 1, 2 or 4, where no rounding decides which pixel is whose."""
    total: Lazy = call.grad_output
    for dim, scale in ((2, call.scales_h), (3, call.scales_w)):
        size = call.result_shape[dim]
        factor = quotient(total.shape[dim], size) if size else None
        if not isinstance(factor, int) or factor not in (1, 2, 4) or scale not in (None, factor):
            raise UnfusableError
        total = reduce(operator.add, [sliced(total, dim, start, size, factor) for start in range(factor)])
    return total


def _axes(call: Call) -> list[_Axis]:
    shape, settings = call.self.shape, (call.kernel_size, call.stride or call.kernel_size, call.padding)
    pairs = [([each] if isinstance(each, int) else list(each)) * 2 for each in (*settings, call.get("dilation", 1))]
    axes = [_Axis(len(shape) - 2 + at, shape[at - 2], *(pair[at] for pair in pairs[:3])) for at in (0, 1)]  # type: ignore[arg-type]
    if not all(isinstance(number, int) for axis in axes for number in axis) or call.self.dtype != "float32":
        raise UnfusableError
    if set(pairs[3]) != {1} or axes[0].kernel * axes[1].kernel > MOST_TAPS or axes[0].size * axes[1].size >> 31:
        raise UnfusableError
    return axes


def _windows(pooled: Lazy, axes: Sequence[_Axis]) -> Iterator[tuple[tuple[int, ...], Lazy]]:
    """At each pixel, the last window that starts at or before it, and those some steps back. Else 0."""
    rank = len(pooled.shape)
    spread = repeated(pooled, [1] * rank, [*[1] * (rank - 2), *(axis.stride for axis in axes)])
    for steps in itertools.product(*(range(-(-axis.kernel // axis.stride)) for axis in axes)):
        window = spread
        for axis, back in zip(axes, steps, strict=True):
            window = _shifted(window, axis.dim, back * axis.stride - axis.padding, axis.size, 0)
        yield steps, window


def _shifted(x: Lazy, dim: int, by: int, size: Size, fill: float) -> Lazy:
    return placed(x, dim, by, constant(fill, x.dtype).broadcast((*x.shape[:dim], size, *x.shape[dim + 1 :])))

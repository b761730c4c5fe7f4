"""Nearest and linear resizing in 1 to 3 dimensions. Sources are found in float32, as PyTorch finds them."""

from collections.abc import Iterator
from dataclasses import dataclass

from autotune.ir.loops.index import Formula, Index
from autotune.ir.loops.layouts import repeated
from autotune.ir.loops.lazy import Lazy, Point, apply
from autotune.ir.loops.rules import Call, rule
from autotune.ir.loops.scalars import UnfusableError
from autotune.ir.pointwise import float_literal
from autotune.ir.sizes import Size, quotient

# Formats over an output's index, the input's size and the output's.
_RATIO, _CORNER_RATIO = "(float({1}) / float({2}))", "({2} > 1 ? float({1} - 1) / float({2} - 1) : 0.f)"


@dataclass(frozen=True)
class _Axis:
    dim: int
    size: Size
    out: Size
    step: str  # from one output to the next, in inputs
    factor: Size | None  # where it is whole

    def operands(self, point: Point) -> tuple[Index, ...]:
        return point.indices[self.dim], Index(constant=self.size), Index(constant=self.out)

    def taken(self, x: Lazy, source: str) -> Lazy:
        """The tensor at that index, which stops at the last one."""

        def moved(point: Point) -> Point:
            formula = Formula(f"int64_t(min(int({source}), int({{1}}) - 1))", self.operands(point))
            return point.moved(self.dim, Index.variable(formula, self.size))

        return x.viewed((*x.shape[: self.dim], self.out, *x.shape[self.dim + 1 :]), moved)

    def blended(self, x: Lazy, position: str) -> Lazy:
        low, high = (self.taken(x, f"int({position}){beyond}") for beyond in ("", " + 1"))
        code = f"{position} - float(min(int({position}), int({{1}}) - 1))"
        weight = Lazy(low.shape, "float32", lambda point: point.loop.scalar(code, "float32", *self.operands(point)))
        return apply("(1.f - {0}) * {1} + {0} * {2}", weight, low, high)


@rule("upsample_nearest1d upsample_nearest2d upsample_nearest3d")
@rule("upsample_nearest_exact1d upsample_nearest_exact2d upsample_nearest_exact3d")
def _nearest(call: Call) -> Lazy:
    x: Lazy = call.arguments[0]
    for axis in _axes(call):
        if axis.factor in (1, 2, 4, 8, 16):  # no rounding, and so an index whose neighbours can be seen
            each = [axis.factor if dim == axis.dim else 1 for dim in range(len(x.shape))]
            x = repeated(x, [1] * len(each), each)
        else:
            x = axis.taken(x, f"(float({{0}}){' + 0.5f' * ('exact' in call.name)}) * {axis.step}")
    return x


@rule("upsample_linear1d upsample_bilinear2d upsample_trilinear3d")
def _linear(call: Call) -> Lazy:
    x: Lazy = call.arguments[0]
    axes = list(_axes(call))
    if x.dtype != "float32":
        raise UnfusableError
    if all(axis.factor == 1 for axis in axes):
        return x
    for axis in reversed(axes):
        # An explicit FMA: the index and the weight each compute this, and have to agree to the last bit.
        centred = f"fmaxf(fmaf(float({{0}}) + 0.5f, {axis.step}, -0.5f), 0.f)"
        x = axis.blended(x, f"fmaxf(float({{0}}) * {_CORNER_RATIO}, 0.f)" if call.align_corners else centred)
    return x


def _axes(call: Call) -> Iterator[_Axis]:
    shape, rank = call.arguments[0].shape, int(call.name[-2])
    scales = call.get("scale_factors") or [None] * rank if call.get("input") else call.arguments[-rank:]
    for dim, scale in enumerate(scales, 2):
        size, out = shape[dim], call.result_shape[dim]
        factor = quotient(out, size)
        # Where a scale was rounded down to the same size or to twice it, only some of PyTorch's kernels use it.
        is_ambiguous = scale is not None and scale != factor and (factor in (1, 2) or not isinstance(size, int))
        if not isinstance(scale, float | int | None) or is_ambiguous or not size:
            raise UnfusableError
        step = float_literal(1 / scale) if scale else _RATIO
        yield _Axis(dim, size, out, step, factor if scale in (None, factor) else None)

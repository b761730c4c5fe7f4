"""Tensors that are never stored: each is a function from an index to a scalar."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise
from typing import Any

from autotune.ir.graph import Value
from autotune.ir.loops.index import Bound, Index, Place, flattened, meets_all, unflattened
from autotune.ir.loops.scalars import (
    CHECKED,
    CHOICE,
    COLUMN_SUM,
    DIFFERENCE,
    EXPONENTIAL,
    LARGEST,
    MEAN,
    QUOTIENT,
    ROW,
    RUN,
    RUN_SUM,
    SQUARE,
    STEP,
    TOTAL,
    Loop,
    Scalar,
    UnfusableError,
)
from autotune.ir.pointwise import HALVES, STORAGE_TYPES, computed_type, float_literal
from autotune.ir.sizes import Expression, Size, times

Shape = tuple[Size, ...]
Indices = tuple[Index, ...]
Several = Callable[[int], "Lazy"]  # an operation's results by their number, so that only those in use are made

MAX_INDEX_LENGTH = 32


@dataclass(frozen=True)
class Point:
    """An element of a tensor within a loop. Outside the bounds its indices may be anything, and it is not used."""

    loop: Loop
    indices: Indices
    bounds: tuple[Bound, ...] = ()

    def at(self, indices: Sequence[Index]) -> "Point":
        return Point(self.loop, tuple(indices), self.bounds)

    def broadcast_from(self, shape: Shape) -> "Point":
        trailing = self.indices[len(self.indices) - len(shape) :]
        return self.at([Index() if size == 1 else index for index, size in zip(trailing, shape, strict=True)])

    def moved(self, dim: int, index: Index) -> "Point":
        return self.at((*self.indices[:dim], index, *self.indices[dim + 1 :]))


@dataclass(frozen=True)
class Rows:
    """A shape, and the dimensions of it that a statistic runs over."""

    shape: Shape
    dims: tuple[int, ...]

    @property
    def along(self) -> Shape:
        return tuple(self.shape[dim] for dim in self.dims)

    @property
    def across(self) -> Shape:
        return tuple(1 if dim in self.dims else size for dim, size in enumerate(self.shape))

    def indices(self, row: Indices, step: Index) -> Indices:
        along = dict(zip(self.dims, unflattened(step, self.along), strict=True))
        return tuple(along.get(dim, index) for dim, index in enumerate(row))


@dataclass(frozen=True, eq=False)
class Lazy:
    shape: Shape
    dtype: str  # float32 for every type of float: half precision is a matter of `rounded`
    element: Callable[[Point], Scalar]
    rows: Rows | None = None  # of a statistic that went into it
    stored: Value | None = None  # the tensor in memory that it is
    updates: "tuple[tuple[Value | None, Lazy], ...]" = ()  # buffers that its operation writes to
    checks: "tuple[Check, ...]" = ()  # of its operation's operands
    _known: dict[Point, Scalar] = field(default_factory=dict, init=False)

    def __call__(self, point: Point) -> Scalar:
        if point not in self._known:
            self._known[point] = self.element(point)
        return self._known[point]

    def rounded(self, dtype: str | None) -> "Lazy":
        """The values as a tensor of that type would hold them."""
        if dtype not in HALVES:
            return self
        return replace(self, element=lambda point: point.loop.rounded(self(point), dtype), stored=None)

    def viewed(self, shape: Sequence[Size], source: Callable[[Point], Point]) -> "Lazy":
        return Lazy(tuple(shape), self.dtype, lambda point: self(source(point)), self.rows)

    def reshaped(self, shape: Sequence[Size]) -> "Lazy":
        """The tensor in another shape. Dimensions that stay as they are keep their indices."""
        old, new = self.shape, tuple(shape)
        if times(*old) != times(*new):
            raise UnfusableError

        def source(point: Point) -> Point:
            indices = list[Index]()
            for (i, j), (n, m) in _runs(old, new):
                indices += unflattened(flattened(point.indices[j:m], new[j:m]), old[i:n])
            if any(index.length > MAX_INDEX_LENGTH for index in indices):
                raise UnfusableError
            return point.at(indices)

        return self.viewed(new, source)

    def broadcast(self, shape: Sequence[Size]) -> "Lazy":
        return self if tuple(shape) == self.shape else self.viewed(shape, lambda at: at.broadcast_from(self.shape))

    def dims(self, dims: int | Sequence[int] | None) -> tuple[int, ...]:
        """The dimensions, counted from the front. None and [] mean all."""
        given = [dims] if isinstance(dims, int) else dims or range(len(self.shape))
        return tuple(sorted({dim % len(self.shape) for dim in given})) if self.shape else ()

    def count(self, dims: int | Sequence[int] | None, dtype: str = "float32") -> "Lazy":
        return constant(times(*(self.shape[dim] for dim in self.dims(dims))), dtype, is_size=True)

    def statistic(self, reducer: str, result: str, dims: Any, dtype: str = "float32") -> "Lazy":
        """A reduction over `dims`, which stay with a size of 1."""
        rows = Rows(self.shape, self.dims(dims))

        def element(point: Point) -> Scalar:
            if all(map(Index.lies_within, point.indices, rows.across)):  # then no bound along the row guards its loads
                point = replace(point, bounds=tuple(each for each in point.bounds if each.variables != {STEP}))
            loop, which = point.loop, point.indices + point.bounds
            if loop.height == times(*rows.along) and {name for i in which for name in i.variables} == {STEP}:
                if (reducer, result) != ("Sum<float>", TOTAL) or point.bounds:
                    raise UnfusableError
                down = Index.variable(ROW, times(*rows.along))
                return loop.scalar(COLUMN_SUM, dtype, self(point.at(rows.indices(point.indices, down))))
            if loop.sums_runs and loop.step and times(*rows.along) == RUN and not point.bounds:
                if (reducer, result) != ("Sum<float>", TOTAL) or not all(map(_rests_within_runs, point.indices)):
                    raise UnfusableError
                _, within = loop.step.divided(RUN, loop.length or 0)
                return loop.scalar(RUN_SUM, dtype, self(point.at(rows.indices(point.indices, within))))
            if loop.step is None or loop.length != times(*rows.along) or any(STEP in i.variables for i in which):
                raise UnfusableError
            return loop.statistic(reducer, result, dtype, self(point.at(rows.indices(point.indices, loop.step))))

        if 0 in self.shape or (self.dtype != "float32" and reducer != "Sum<int64_t>"):
            raise UnfusableError
        return Lazy(rows.across, dtype, element, rows)

    def sum(self, dims: Any) -> "Lazy":
        return self.statistic("Sum<float>", TOTAL, dims)

    def mean(self, dims: Any) -> "Lazy":
        return self.statistic("Sum<float>", MEAN, dims)

    def max(self, dims: Any) -> "Lazy":
        return self.statistic("Largest", LARGEST, dims)

    def exp(self) -> "Lazy":
        return apply(EXPONENTIAL, self)

    def log(self) -> "Lazy":
        return apply("logf({0})", self)

    def square(self) -> "Lazy":
        return apply(SQUARE, self)

    def __add__(self, other: Any) -> "Lazy":
        return apply("{0} + {1}", self, other)

    def __sub__(self, other: Any) -> "Lazy":
        return apply(DIFFERENCE, self, other)

    def __mul__(self, other: Any) -> "Lazy":
        return apply("{0} * {1}", self, other)

    def __truediv__(self, other: Any) -> "Lazy":
        return apply(QUOTIENT, self, other)


@dataclass(frozen=True, eq=False)
class Check:
    """What PyTorch requires of every element of an operand. A kernel that finds it false fails with the message."""

    holds: Lazy
    message: str
    _made: dict[Scalar, Point] = field(default_factory=dict, init=False)

    def on(self, result: Lazy) -> Lazy:
        """`result`, which makes the check as its elements are computed, so that no load waits for it."""

        def element(point: Point) -> Scalar:
            checked, outside = point.broadcast_from(self.holds.shape), range(2, 2 + len(point.bounds))
            valid = " || ".join(["{1}", *(f"!{{{bound}}}" for bound in outside)])
            code = f'{CHECKED}, {valid}, "{self.message}")'
            scalar = point.loop.scalar(code, result.dtype, result(point), self.holds(checked), *point.bounds)
            self._made[scalar] = checked
            return scalar

        return Lazy(result.shape, result.dtype, element, result.rows)

    def is_complete(self, computed: Collection[Scalar]) -> bool:
        """Whether a loop that computes these scalars checks every element."""
        points = (point for scalar, point in self._made.items() if scalar in computed)
        return any(meets_all({*map(Bound, point.indices, self.holds.shape), *point.bounds}) for point in points)


def _rests_within_runs(index: Index) -> bool:
    step, multiples = index.along(STEP)
    return step == 0 and all(isinstance(size, int) and size % RUN == 0 for size in multiples)


@cache
def _runs(old: Shape, new: Shape) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """The shortest runs of dimensions that a reshape turns into each other: where each starts and ends in both."""
    cuts = [(0, 0)]
    for i in range(1, len(old)):
        cuts += [(i, j) for j in range(cuts[-1][1], len(new)) if times(*old[:i]) == times(*new[:j])][:1]
    return list(pairwise([*cuts, (len(old), len(new))]))


def in_memory(value: Value) -> Lazy:
    shape, dtype = value.shape, computed_type(value.dtype)
    if value.constant is not None:
        return constant(value.constant, dtype if dtype in STORAGE_TYPES else "float32").rounded(value.dtype)

    def element(point: Point) -> Scalar:
        if value.dtype not in STORAGE_TYPES:
            raise UnfusableError
        return point.loop.scalar("{0}", dtype, Place(value, flattened(point.indices, shape), point.bounds))

    return Lazy(shape, dtype, element, stored=value)


def constant(number: float | Expression, dtype: str | None = "float32", *, is_size: bool = False) -> Lazy:
    """A Python number or a run-time size, as a float or else as an integer."""
    dtype = "float32" if dtype == "float32" else "int64"
    if isinstance(number, Expression) or (is_size and isinstance(number, int)):
        code, size = "float({0})" if dtype == "float32" else "{0}", Index(constant=number)
        return Lazy((), dtype, lambda point: point.loop.scalar(code, dtype, size))
    if not isinstance(number, int | float) or (dtype != "float32" and not abs(number) < 2**63):
        raise UnfusableError
    text = float_literal(number) if dtype == "float32" else f"({int(number)}LL)"
    return Lazy((), dtype, lambda point: point.loop.scalar(text, dtype))


def positions(shape: Sequence[Size], dim: int) -> Lazy:
    """Each element's own index along a dimension."""
    return Lazy(tuple(shape), "int64", lambda point: point.loop.scalar("{0}", "int64", point.indices[dim]))


def apply(code: str, *operands: Any, dtype: str = "float32") -> Lazy:
    """A C++ expression of the operands, which broadcast. Numbers count as floats."""
    tensors = [operand if isinstance(operand, Lazy) else constant(operand) for operand in operands]
    shape = common_shape(tensors)
    spread = [tensor.broadcast(shape) for tensor in tensors]

    def element(point: Point) -> Scalar:
        scalars = [tensor(point) for tensor in spread]
        if code == "{0}" and scalars[0].dtype == dtype:
            return scalars[0]
        # `x * x` is to be the same scalar as `x ** 2`.
        distinct = list(dict.fromkeys(scalars))
        return point.loop.scalar(code.format(*(f"{{{distinct.index(s)}}}" for s in scalars)), dtype, *distinct)

    return Lazy(shape, dtype, element, next((tensor.rows for tensor in tensors if tensor.rows), None))


def cast(tensor: Lazy, dtype: str) -> Lazy:
    return tensor if tensor.dtype == dtype else apply("{0}", tensor, dtype=dtype)


def placed(inner: Lazy, dim: int, start: Size, around: Lazy) -> Lazy:
    """`around`, with `inner` in place of it from `start` on along a dimension."""

    def element(point: Point) -> Scalar:
        bound = Bound(point.indices[dim] - start, inner.shape[dim])
        within = point.moved(dim, bound.index)
        if bound.index.lies_within(bound.size):
            return inner(within)
        if bound.size == 1:
            within = point.moved(dim, Index())
        ours = inner(replace(within, bounds=(*point.bounds, bound)))
        return point.loop.scalar(CHOICE, around.dtype, bound, ours, around(point))

    return Lazy(around.shape, around.dtype, element, inner.rows or around.rows)


def looked_up(table: Lazy, dim: int, *rows: Lazy, wraps: bool = False) -> tuple[Lazy, Lazy]:
    """`table` at the `rows`, which index its dimensions from `dim` on, and whether it has each. No other is read.

    The rows broadcast, and their shape replaces those dimensions. A negative one `wraps` around, or is missing.
    """
    shape, sizes, trailing = common_shape(rows), table.shape[dim : dim + len(rows)], table.shape[dim + len(rows) :]
    end = dim + len(shape)

    def readings(point: Point) -> list[Bound]:
        given = (each(point.broadcast_from(each.shape)) for each in rows)
        return [Bound(point.loop.row(row, size, wraps=wraps), size) for row, size in zip(given, sizes, strict=True)]

    def element(point: Point) -> Scalar:
        before, after, bounds = point.indices[:dim], point.indices[end:], readings(point.at(point.indices[dim:end]))
        return table(Point(point.loop, (*before, *(each.index for each in bounds), *after), (*point.bounds, *bounds)))

    def exists(point: Point) -> Scalar:
        return point.loop.scalar(" && ".join(f"{{{at}}}" for at in range(len(rows))), "bool", *readings(point))

    if any(each.dtype not in ("int32", "int64") for each in rows):
        raise UnfusableError
    return (
        Lazy((*table.shape[:dim], *shape, *trailing), table.dtype, element, table.rows),
        Lazy(shape, "bool", exists).reshaped([*shape, *[1] * len(trailing)]),
    )


def common_shape(tensors: Sequence[Lazy]) -> Shape:
    rank = max(len(tensor.shape) for tensor in tensors)
    padded = [(1,) * (rank - len(tensor.shape)) + tensor.shape for tensor in tensors]
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*padded, strict=True))

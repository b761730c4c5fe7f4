"""Outputs as pairs of sums. A thread ends with two sums of a row, and makes all that needs only those two.

They are neighbours in a plain product, the gate's and the value's in a gated one, and under a rotary embedding the
two that turn together. No such pattern is spelled out here: an output is asked for two of its elements at a time, in
each likely way, until it reads no more than two columns of the products.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autotune.fusion.in_place import RowWrite
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.stage import StageBuilder
from autotune.ir.graph import Op, Value
from autotune.ir.loops.index import Bound, Index, Place, flattened, unflattened
from autotune.ir.loops.lazy import Indices, Lazy, Point, Shape
from autotune.ir.loops.lowering import deep_recursion, lower
from autotune.ir.loops.passes import Pass, Store, Writer
from autotune.ir.loops.scalars import ROW, Loop, Scalar, UnfusableError, stored_as
from autotune.ir.sizes import quotient, times
from autotune.kernels.gemv.product import Product
from autotune.kernels.matmul.contraction import after_product

PAIR = "pair"
MOST_ORDERS = 24  # of an output's dimensions
_ANY_SIZE = 1 << 62

Column = tuple[Product, Index]


@dataclass(frozen=True)
class Part:
    """Pairs that are alike, in C++."""

    count: int
    weights: tuple[str, ...]  # where the two rows of a pair start
    epilogue: Pass  # of `row`, `pair` and `sums`


@dataclass(frozen=True)
class _Spread:
    """How the elements of an output are dealt to the pairs of a row."""

    output: Value
    count: int
    elements: tuple[Indices, ...]  # of one pair


class Pairing:
    """Raises UnfusableError unless `ops`, with the products among them, make the outputs and read no weight twice."""

    def __init__(
        self, products: Sequence[Product], ops: Sequence[Op], outputs: Sequence[Value], around: Neighbourhood
    ) -> None:
        self._rows, self._outputs = times(*products[0].x.shape[:-1]), outputs
        self._writes = {op.result: write for op in ops if (write := RowWrite.of(op, around))}
        self._columns: dict[Loop, list[Column]] = defaultdict(list)
        steps, given = {op: [op] * (op.result not in self._writes) for op in ops}, {}
        for product in products:
            bare, steps[product.op] = after_product(product.op, product.bias)
            given[bare.name] = self._sums_of(product).rounded(bare.dtype)
        self._lowered = lower(itertools.chain(*steps.values()), given)
        # Whatever swaps halves shows their width in a slice.
        widths = {size for op in ops for size in op.result.shape[-2:] if isinstance(size, int) and size}
        self._distances = sorted({1, *widths, *(size // 2 for size in widths if size % 2 == 0)})
        self._spreads: dict[tuple[int, frozenset[Column]], list[_Spread]] = defaultdict(list)
        for output in outputs:
            spread, columns = self._spread_of(output)
            self._spreads[spread.count, frozenset(columns)].append(spread)
        if sum(2 * count for count, _ in self._spreads) > sum(each.columns + each.columns % 2 for each in products):
            raise UnfusableError

    def parts(self, stage: StageBuilder) -> list[Part]:
        parts = []
        for (count, _), spreads in self._spreads.items():
            loop, writer = Loop(), stage.writer(outputs=self._outputs)
            stores = [store for spread in spreads for store in self._stores(spread, loop, writer)]
            weights = [
                f"args.{writer.field(product.weights)} + ({(column * product.pitch + product.start).text(str)})"
                for product, column in self._columns[loop]
            ]
            parts.append(Part(count, tuple(weights), writer.elementwise(stores)))
        return parts

    def _sums_of(self, product: Product) -> Lazy:
        shape = product.op.result.shape

        def element(point: Point) -> Scalar:
            if any(map(_never_holds, point.bounds)):
                return point.loop.scalar("0.f", "float32")
            column, known = (product, point.indices[-1]), self._columns[point.loop]
            is_own_row = flattened(point.indices[:-1], shape[:-1]) == Index.variable(ROW, self._rows)
            known += [column] * (column not in known)
            if len(known) > 2 or not (
                is_own_row and column[1].variables <= {PAIR} and column[1].lies_within(shape[-1])
            ):
                raise UnfusableError
            return point.loop.scalar(f"sums[{known.index(column)}]", "float32")

        return Lazy(shape, "float32", element)

    def _spread_of(self, output: Value) -> tuple[_Spread, list[Column]]:
        shape = self._writes[output].shape if output in self._writes else output.shape
        width = quotient(times(*shape), self._rows)
        if not isinstance(width, int) or not width:
            raise UnfusableError
        for count, columns in self._dealings(width):
            for order in _orders(shape):
                flat = (Index.variable(ROW, self._rows) * width + column for column in columns)
                spread, loop = _Spread(output, count, tuple(_placed(each, shape, order) for each in flat)), Loop()
                with contextlib.suppress(UnfusableError):
                    self._stores(spread, loop, None)
                    if len(self._columns[loop]) == 2:
                        return spread, self._columns[loop]
        raise UnfusableError

    def _dealings(self, width: int) -> Iterator[tuple[int, list[Index]]]:
        """A count of pairs, and a pair's elements in a row of that width. Together they meet every element."""
        for distance in (each for each in self._distances if width % (2 * each) == 0):
            run, within = Index.variable(PAIR, width // 2).divided(distance, width // 2 // distance)
            yield width // 2, [run * (2 * distance) + within + start for start in (0, distance)]
        if width % 2:  # two pairs make the middle element, to the same bits
            yield width // 2 + 1, [Index.variable(PAIR, width // 2 + 1) + start for start in (0, width // 2)]
        yield width, [Index.variable(PAIR, width)]

    def _stores(self, spread: _Spread, loop: Loop, writer: Writer | None) -> list[Store]:
        output, points = spread.output, [Point(loop, indices) for indices in spread.elements]
        with deep_recursion():
            if write := self._writes.get(output):
                return [write.store(self._lowered, at, writer.name if writer else lambda _: "") for at in points]
            values = [stored_as(self._lowered[output.name](at), output.dtype) for at in points]
        return [(Place(output, flattened(at.indices, output.shape)), it) for at, it in zip(points, values, strict=True)]


def _orders(shape: Shape) -> Iterator[tuple[int, ...]]:
    return itertools.islice(itertools.permutations(dim for dim, size in enumerate(shape) if size != 1), MOST_ORDERS)


def _placed(flat: Index, shape: Shape, order: Sequence[int]) -> Indices:
    """The element at that flat index, when the dimensions are counted through in that order."""
    found = dict(zip(order, unflattened(flat, tuple(shape[dim] for dim in order)), strict=True))
    return tuple(found.get(dim, Index()) for dim in range(len(shape)))


def _never_holds(bound: Bound) -> bool:
    return (bound.index * -1 - 1).lies_within(_ANY_SIZE) or (bound.index - bound.size).lies_within(_ANY_SIZE)

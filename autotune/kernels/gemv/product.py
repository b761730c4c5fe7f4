"""A product of few rows with a matrix of weights, and the others that take the same rows."""

from dataclasses import dataclass

from autotune.fusion.neighbourhood import Neighbourhood
from autotune.ir.graph import Op, Value
from autotune.ir.limits import FEW_ROWS
from autotune.ir.loops.index import Index
from autotune.ir.pointwise import HALVES, has_one_float_type
from autotune.ir.sizes import times
from autotune.kernels.matmul.contraction import Contraction, as_einsum

MOST_SIBLINGS = 4
PACK = 8  # elements that one load brings
DEEPEST = 1 << 15  # blocks share no sum, so a deeper product is better split as `matmul` does


@dataclass(frozen=True)
class Product:
    """out[row, column] = the sum over k of x[row, k] * weights[start + column * pitch + k]."""

    op: Op
    x: Value
    bias: Value | None
    weights: Value
    views: tuple[Op, ...]  # through which it reads the weights
    start: int
    pitch: int
    columns: int
    depth: int

    @staticmethod
    def of(op: Op, around: Neighbourhood) -> "Product | None":
        spelled = as_einsum(op)
        if not spelled or op in around.claimed or op.result.dtype not in HALVES or not has_one_float_type(op):
            return None
        x, matrix, kept, bias = spelled
        if not (x.labels and kept) or list(x.labels[:-1]) != list(kept[:-1]) or x.labels[-1] in kept:
            return None
        columns, depth = op.result.shape[-1], x.value.shape[-1]
        if not isinstance(columns, int) or not isinstance(depth, int) or depth % PACK or not 0 < depth <= DEEPEST:
            return None
        is_matrix = len(matrix.labels) == 2 and matrix.sizes == {kept[-1]: columns, x.labels[-1]: depth}
        has_few_rows = 0 < around.graph.largest(times(*x.value.shape[:-1])) <= FEW_ROWS
        if not (is_matrix and has_few_rows and columns and len(set(kept)) == len(kept)):
            return None
        views = around.with_views([op], [value for value in op.operands if value != matrix.value])[:-1]
        place = Contraction(x, matrix, (), kept[:-1], kept[-1:], x.labels[-1:]).place(matrix, views)
        if place is None:
            return None
        start, (pitch, _) = place.offset.constant, place.offset.along("row")
        if not isinstance(start, int) or not isinstance(pitch, int) or start % PACK or pitch % PACK:
            return None
        if place.offset != Index.variable("row", columns) * pitch + Index.variable("k", depth) + start:
            return None
        return Product(op, x.value, bias, place.tensor, tuple(views), start, pitch, columns, depth)

    def with_siblings(self, around: Neighbourhood) -> list["Product"]:
        """It, after the nearest products before it that take the same rows."""
        earlier = (
            op for op in around.in_order(filter(None, around.users(self.x))) if around.is_free_beside(op, self.op)
        )
        found = (Product.of(op, around) for op in earlier if around.position(op) <= around.position(self.op))
        return [each for each in found if each and each.x == self.x][-MOST_SIBLINGS:]

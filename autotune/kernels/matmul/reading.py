"""An operation as a product with its epilogue, and the other products that can share its launch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune.fusion.chain import Chain, epilogue_of
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.stored_results import with_stored_results
from autotune.ir.graph import Op, Value
from autotune.ir.loops.index import SECTOR, Place
from autotune.ir.pointwise import HALVES, element_bytes, has_one_float_type
from autotune.ir.sizes import known_factor, times
from autotune.kernels.matmul.contraction import Contraction, Factor, after_product, as_einsum, readings_of
from autotune.kernels.matmul.operand import is_strided

STORE_BYTES = 16  # the shortest runs in which a permuted result is written
MOST_SIBLINGS = 4
LEAST_COPIED = 1 << 20  # elements


@dataclass(frozen=True)
class Reading:
    op: Op
    product: Contraction
    bias: Value | None
    views: Sequence[Op]  # through which it reads its operands
    epilogue: Chain

    @classmethod
    def of(cls, op: Op, around: Neighbourhood) -> "Reading | None":
        spelled = as_einsum(op)
        # What a loop can compute, such as a matrix times a vector, is bound by memory and left to the loops.
        if not spelled or not has_one_float_type(op) or around.lowered(op) is not None:
            return None
        first, second, kept, bias = spelled
        views = around.with_views([op])[:-1]
        readings = list(readings_of(first, second, kept))
        if not readings or any(0 in value.shape for value in op.operands):
            return None
        if not all(readings[0].place(factor, views) for factor in (first, second)):
            views = []
        product = next((each for each in readings if is_strided(each.place(each.left, views), "row")), readings[0])
        if any(_is_gathered(product, factor, views, around) for factor in (product.left, product.right)):
            views, product = [], readings[0]
        epilogue = epilogue_of(op, around, store_run=STORE_BYTES // element_bytes(op.result.dtype))
        if op.result.dtype in HALVES:
            epilogue = with_stored_results(epilogue, op, around)
        return cls(op, product, bias, views, epilogue)

    @property
    def ops(self) -> list[Op]:
        return [*self.views, self.op, *self.epilogue.ops]

    @property
    def coordinates(self) -> dict[str, int]:
        return {"batch": len(self.product.batch), "m": len(self.product.m), "n": len(self.product.n)}

    @property
    def places(self) -> tuple[Place, Place]:
        """Of the left and the right operand's element (batch, row, k)."""
        left, right = (self.product.place(factor, self.views) for factor in (self.product.left, self.product.right))
        assert left and right
        return left, right

    def from_bare_product(self, chain: Chain, around: Neighbourhood) -> Chain:
        """A chain that starts at the operation's result, with the operation's own scaling and addend before it."""
        source, scaling = after_product(self.op, self.bias)
        ops = around.in_order([*self.views, self.op, *chain.ops])
        return replace(chain, ops=[step for op in ops for step in (scaling if op is self.op else [op])], source=source)

    @property
    def is_plain_layer(self) -> bool:
        """Whether its right operand is a whole aligned matrix, with at most a vector added."""
        weight = self.places[1].tensor
        is_whole = self.op.name == "linear" and weight == self.op.arguments["weight"] and weight.is_contiguous
        is_aligned = all(isinstance(size, int) for size in weight.shape) and known_factor(weight.shape[-1]) % 8 == 0
        return is_whole and is_aligned and self.product.right.value == weight and self.adds_only_a_vector

    @property
    def adds_only_a_vector(self) -> bool:
        is_unscaled = all(self.op.arguments.get(name, 1) == 1 for name in ("alpha", "beta"))
        return is_unscaled and (not self.bias or self.bias.shape == (self.product.size(self.product.n),))


def with_siblings(last: Reading, around: Neighbourhood) -> list[Reading]:
    """The reading, after those of earlier layers with the same input whose results can wait for it."""
    group, left = [last], last.places[0]
    if not last.is_plain_layer:
        return group
    earlier = (op for op in around.readers(left.tensor) if around.position(op) < around.position(last.op))
    for op in reversed(around.in_order(earlier)[-MOST_SIBLINGS:]):
        other = Reading.of(op, around) if op.name == "linear" and around.is_free_beside(op, last.op) else None
        is_alike = other and other.is_plain_layer and other.places[0] == left and _rows(other) == _rows(last)
        if other and is_alike and len(group) < MOST_SIBLINGS and _are_independent([other, *group], around):
            group.insert(0, other)
    return group


def _is_gathered(product: Contraction, factor: Factor, views: Sequence[Op], around: Neighbourhood) -> bool:
    """Whether each element of a large operand would come from a sector of its own. A copy ahead is then far quicker."""
    place = product.place(factor, views)
    is_large = around.graph.largest(times(*factor.value.shape)) >= LEAST_COPIED
    return is_large and place is not None and place.distance("k") == place.distance("row") == SECTOR


def _rows(reading: Reading) -> object:
    return [reading.product.size(labels) for labels in (reading.product.batch, reading.product.m, reading.product.k)]


def _are_independent(group: Sequence[Reading], around: Neighbourhood) -> bool:
    work = [op for each in group for op in each.ops if not around.is_transparent(op)]
    end = max(around.position(op) for each in group for op in each.ops)
    results = ((each.ops, result) for each in group for result in each.epilogue.results)
    readers = (reader for own, result in results for reader in around.readers(result) if reader not in own)
    return len(set(work)) == len(work) and all(around.position(reader) > end for reader in readers)

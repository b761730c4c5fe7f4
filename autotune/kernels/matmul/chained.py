"""Two batches of small float32 products in a row, as in chunked linear attention: the first is never stored."""

from typing import Any

from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.stage import StageBuilder
from autotune.ir.loops.index import Index, Place
from autotune.ir.sizes import known_factor
from autotune.kernels.matmul.operand import operand_of, stride_along
from autotune.kernels.matmul.reading import Reading

SIDES, MOST_TERMS = range(17, 65), 32  # of both results, and of the first sum


def product_before(second: Reading, around: Neighbourhood) -> Reading | None:
    """The product whose result, after its epilogue, is only the left operand of the second, matrix by matrix."""
    place, sizes = second.places[0], _sizes(second)
    tensor, (batches, rows, _, depth) = place.tensor, sizes
    if batches == 1 or second.bias or not all(isinstance(size, int) and size in SIDES for size in sizes[1:]):
        return None
    is_in_order = (stride_along(place, "row"), stride_along(place, "k"), place.offset.constant) == (depth, 1, 0)
    is_in_order &= all(known_factor(weight) % (rows * depth) == 0 for _, weight in _start(place).terms)
    is_private = not around.is_needed_outside(tensor, [second.op]) and second.places[1].tensor != tensor
    if not is_in_order or not is_private:
        return None
    values = [tensor]
    for value in values:
        if not (op := around.producer(value)) or not around.is_free_beside(op, second.op):
            continue
        if not (first := Reading.of(op, around)):
            values += (each for each in op.operands if each.shape == tensor.shape and each not in values)
        elif first.epilogue.result == tensor and not first.epilogue.permutations and op.result.dtype == "float32":
            *outer, terms = _sizes(first)
            is_short = isinstance(terms, int) and terms <= MOST_TERMS
            return first if is_short and outer == [batches, rows, depth] else None
    return None


def described(first: Reading, second: Reading, around: Neighbourhood, stage: StageBuilder) -> dict[str, Any]:
    """The parameters that stand for the second product's left operand."""
    left, right = (
        operand_of(side, first.product, first.views, stage, field)
        for side, field in (("left", "left"), ("right", "inner"))
    )
    place = second.places[0]
    return {
        "left": left | {"is_batched": True, "along_k": True},
        "first": {
            "left": left,
            "right": right,
            "depth": _sizes(first)[-1],
            "start": stage.offset(Place(place.tensor, _start(place))),
            "epilogue": first.from_bare_product(first.epilogue, around).function(stage, first.coordinates),
        },
    }


def _start(place: Place) -> Index:
    """Where a batch's matrix starts."""
    return Index(frozenset(term for term in place.offset.terms if "batch" in term[0].variables))


def _sizes(reading: Reading) -> list[Any]:
    product = reading.product
    return list(map(product.size, (product.batch, product.m, product.n, product.k)))

"""How a factor lies in memory."""

import math
from collections.abc import Sequence
from typing import TypedDict

from autotune.fusion.stage import StageBuilder
from autotune.ir.graph import Op
from autotune.ir.loops.index import Digit, Place
from autotune.ir.sizes import Size, is_negative, known_factor
from autotune.kernels.matmul.contraction import Contraction

SIDES = ("left", "right")


class Operand(TypedDict):
    """A float32 factor as the template sees it. Texts are C++."""

    field: str
    rows: str
    offset: str  # of the element (batch, row, k)
    is_batched: bool
    along_k: bool  # whether neighbours in memory differ in k, and not in their row
    width: int  # how many of those neighbours may move at once
    strides: tuple[str, str, str] | None  # for TMA: start, the other dimension's, and the batch's
    largest_rows: int


def stride_along(place: Place, variable: str) -> Size | None:
    """The stride along a variable, or None where the offset is not simply a multiple of it."""
    terms = [(digit, weight) for digit, weight in place.offset.terms if variable in digit.variables]
    if not terms:
        return 0
    digit, weight = terms[0]
    is_plain = len(terms) == 1 and digit == Digit(variable, 1, digit.count, False) and not is_negative(weight)
    return weight if is_plain else None


def is_strided(place: Place | None, variable: str) -> bool:
    return place is not None and stride_along(place, variable) is not None


def is_along_k(place: Place) -> bool:
    return place.along("k")[0] == 1 or place.along("row")[0] != 1


def operand_of(side: str, product: Contraction, views: Sequence[Op], stage: StageBuilder, field: str = "") -> Operand:
    factor, rows = (product.left, product.m) if side == "left" else (product.right, product.n)
    place = product.place(factor, views)
    assert place is not None
    stage.tensor(field := field or side, place.tensor)
    along_k = is_along_k(place)
    inner, outer, length = ("k", "row", product.k) if along_k else ("row", "k", rows)
    step, multiples = place.along(inner)
    start, pitch, batch_stride = place.offset.constant, stride_along(place, outer), stride_along(place, "batch")
    strides = None
    if stride_along(place, inner) == 1 and pitch and batch_stride is not None:
        is_aligned = all(known_factor(size) % 4 == 0 for size in (start, pitch, batch_stride))
        strides = (stage.size(start), stage.size(pitch), stage.size(batch_stride)) if is_aligned else None
    return Operand(
        field=field,
        rows=stage.size(product.size(rows)),
        offset=stage.offset(place),
        is_batched=batch_stride != 0,
        along_k=along_k,
        width=math.gcd(4, *map(known_factor, [*multiples, product.size(length)])) if step == 1 else 1,
        strides=strides,
        largest_rows=stage.graph.largest(product.size(rows)),
    )

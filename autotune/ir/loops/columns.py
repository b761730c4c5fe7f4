"""Sums over all the rows of a loop, such as a weight's gradient. A second launch merges them, and does what follows."""

from collections.abc import Sequence

from autotune.ir.loops.passes import Store
from autotune.ir.loops.scalars import COLUMN_SUM, ROW, STEP, Scalar, UnfusableError, needed_for


def is_of_columns(store: Store) -> bool:
    return store[0].variables == {STEP}


def column_sums(stores: Sequence[Store]) -> list[Scalar]:
    return [each for each in needed_for(scalar for _, scalar in stores) if each.code == COLUMN_SUM]


def require_columns_last(stores: Sequence[Store]) -> None:
    """Refuses a loop in which a row needs a column's sum, or what follows such a sum needs a row."""
    sums = column_sums(stores)
    during = [*(store[1] for store in stores if not is_of_columns(store)), *(each.sources[0] for each in sums)]
    after = set(needed_for((store[1] for store in stores if is_of_columns(store)), sums)).difference(sums)
    operands = (operand for scalar in after for operand in scalar.operands if not isinstance(operand, Scalar))
    needs_a_row = any(not scalar.varies and scalar.operands for scalar in after)
    if needs_a_row or any(ROW in each.variables for each in operands) or not set(needed_for(during)).isdisjoint(sums):
        raise UnfusableError

"""The sums that a backward's loop takes beside the statistics of its rows, such as a weight's gradient.

That of a column runs over all rows: a second launch merges it, and does what follows. That of a run is only stored.
"""

from collections.abc import Sequence

from autotune.ir.loops.passes import Store
from autotune.ir.loops.scalars import COLUMN_SUM, ROW, RUN, RUN_SUM, STEP, Loop, Scalar, UnfusableError, needed_for
from autotune.ir.sizes import Size, quotient, times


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


def require_runs_last(stores: Sequence[Store], loop: Loop, rows: Size) -> None:
    """Refuses a loop that goes on with a run's sum, or has anything else to store once a run."""
    is_used = any(it.code == RUN_SUM for each in needed_for(scalar for _, scalar in stores) for it in each.sources)
    count = times(rows, quotient(loop.length or 0, RUN) or 0)
    if is_used or any((scalar.code == RUN_SUM) != (times(*place.tensor.shape) == count) for place, scalar in stores):
        raise UnfusableError

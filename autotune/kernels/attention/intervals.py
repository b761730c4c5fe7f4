"""Interval arithmetic on integers and conditions: the least and the most that a scalar can be over a box of indices."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from autotune.ir.loops.index import Index
from autotune.ir.loops.scalars import CHOICE, DIFFERENCE, Scalar, needed_for
from autotune.kernels.attention.folding import (
    AND,
    AT_LEAST,
    AT_MOST,
    EQUAL,
    FLOORED,
    LARGER,
    LESS,
    MORE,
    NEGATIVE,
    NOT,
    OR,
    SAME,
    SMALLER,
    SUM,
    TIMES,
    UNEQUAL,
    FoldingLoop,
    scaled,
    value_of,
)

_MAGNITUDE, _REMAINDER = "larger({0}, -{0})", "{0} - floored_quotient({0}, {1}) * {1}"
# For each operand, whether the result rises with it, or else falls.
_RISES = {
    **dict.fromkeys([SUM, AND, OR, LARGER, SMALLER], (True, True)),
    **dict.fromkeys([DIFFERENCE, MORE, AT_LEAST], (True, False)),
    **dict.fromkeys([LESS, AT_MOST], (False, True)),
    **dict.fromkeys([NEGATIVE, NOT], (False,)),
    SAME: (True,),
}


class Interval(NamedTuple):
    """An end is None where it is unknown. Of a condition, the ends say that it always holds, and that it may."""

    low: Scalar | None = None
    high: Scalar | None = None


class Intervals:
    """Over the box in which each of the named variables has its interval. The ends are scalars too."""

    def __init__(self, loop: FoldingLoop, box: Mapping[str, Interval]) -> None:
        self._loop, self._box = loop, box
        self.of = cache(self._of)

    def numbers(self, scalar: Scalar) -> tuple[float, float] | None:
        """The ends, if both are literals."""
        low, high = map(value_of, self.of(scalar))
        return None if low is None or high is None else (low, high)

    def _of(self, scalar: Scalar) -> Interval:
        if scalar.dtype not in ("bool", "int32", "int64"):
            return Interval()
        if scalar.code in self._box:
            return self._box[scalar.code]
        if not variables_of(scalar) & self._box.keys():
            return Interval(scalar, scalar)
        if scalar.code == SAME and isinstance(scalar.operands[0], Index):
            return self._of_index(scalar.operands[0])
        if len(scalar.sources) < len(scalar.operands):  # a load
            return Interval()
        operands = list(map(self.of, scalar.sources))
        if scalar.dtype != "bool":
            return self._of_arithmetic(scalar, operands)
        if scalar.code == SAME:
            return self._monotone(NOT, "bool", self._equal(operands[0], self._exactly(0)))
        if scalar.code in (EQUAL, UNEQUAL):
            equal = self._equal(*operands)
            return equal if scalar.code == EQUAL else self._monotone(NOT, "bool", equal)
        is_known = scalar.code in _RISES and scalar.code not in (SUM, DIFFERENCE)
        return self._monotone(scalar.code, "bool", *operands) if is_known else Interval()

    def _of_arithmetic(self, scalar: Scalar, operands: list[Interval]) -> Interval:
        code, dtype, divisor = scalar.code, scalar.dtype, value_of(scalar.operands[-1]) or 0
        if code in _RISES:
            return self._monotone(code, dtype, *operands)
        if code == TIMES and (term := scaled(scalar))[0] is not scalar:
            return self._with_number(TIMES, self.of(term[0]), term[1])
        if code == FLOORED and divisor > 0:
            return self._with_number(FLOORED, operands[0], divisor)
        if code == _REMAINDER and divisor > 0:
            return Interval(self._exactly(0).low, self._exactly(divisor - 1).high)
        if code == _MAGNITUDE:
            either = self._monotone(LARGER, dtype, operands[0], self._monotone(NEGATIVE, dtype, operands[0]))
            return self._monotone(LARGER, dtype, either, self._exactly(0))
        if code == CHOICE:
            return self._choice(dtype, *operands)
        return Interval()

    def _of_index(self, index: Index) -> Interval:
        total = self.of(self._loop.scalar(SAME, "int64", Index(constant=index.constant)))
        for digit, weight in sorted(index.terms, key=str):
            is_plain = isinstance(digit.source, str) and not digit.wraps
            if not (is_plain and isinstance(digit.divisor, int) and isinstance(weight, int)):
                return Interval()
            whole = self._loop.scalar(str(digit.source), "int64")
            part = self.of(whole) if digit.divisor == 1 else self._with_number(FLOORED, self.of(whole), digit.divisor)
            total = self._monotone(SUM, "int64", total, self._with_number(TIMES, part, weight))
        return total

    def _monotone(self, code: str, dtype: str | None, *operands: Interval) -> Interval:
        def end(high: bool) -> Scalar | None:
            ends = [operand[high == rises] for operand, rises in zip(operands, _RISES[code], strict=True)]
            known = [each for each in ends if each]
            if len(known) == len(ends):
                return self._loop.scalar(code, dtype, *known)
            return known[0] if known and code == (SMALLER if high else LARGER) else None

        return Interval(end(False), end(True))

    def _with_number(self, code: str, operand: Interval, number: float) -> Interval:
        ends = [end and self._loop.scalar(code, "int64", end, self._loop.constant(number, "int64")) for end in operand]
        return Interval(*ends[:: 1 if number >= 0 else -1])

    def _equal(self, first: Interval, second: Interval) -> Interval:
        sides = (self._monotone(code, "bool", first, second) for code in (AT_MOST, AT_LEAST))
        return self._monotone(AND, "bool", *sides)

    def _choice(self, dtype: str | None, condition: Interval, first: Interval, second: Interval) -> Interval:
        always = condition.low or self._loop.constant(False, "bool")
        ever = condition.high or self._loop.constant(True, "bool")

        def end(code: str, one: Scalar | None, other: Scalar | None) -> Scalar | None:
            if not (one and other):
                return None
            either = self._loop.scalar(CHOICE, dtype, ever, self._loop.scalar(code, dtype, one, other), other)
            return self._loop.scalar(CHOICE, dtype, always, one, either)

        return Interval(end(SMALLER, first.low, second.low), end(LARGER, first.high, second.high))

    def _exactly(self, number: float) -> Interval:
        return Interval(*[self._loop.constant(number, "int64")] * 2)


def variables_of(*scalars: Scalar) -> set[str]:
    """The names of the indices and parameters on which the scalars depend."""
    found = set[str]()
    for scalar in needed_for(scalars):
        found.update(*(each.variables for each in scalar.operands if not isinstance(each, Scalar)))
        if not scalar.operands and value_of(scalar) is None:
            found.add(scalar.code)
    return found

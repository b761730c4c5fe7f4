"""A loop that simplifies its scalars as they are made, so that masks and scales show however they were spelled."""

import math
import operator
import re
import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from autotune.ir.loops.index import Bound, Index, Place
from autotune.ir.loops.scalars import CHECKED, CHOICE, DIFFERENCE, QUOTIENT, ROUNDINGS, Loop, Scalar, UnfusableError
from autotune.ir.pointwise import float_literal

SAME, SUM, TIMES, NEGATIVE = "{0}", "{0} + {1}", "{0} * {1}", "-{0}"
NOT, AND, OR = "!{0}", "{0} && {1}", "{0} || {1}"
LESS, AT_MOST, MORE, AT_LEAST, EQUAL, UNEQUAL = (f"{{0}} {sign} {{1}}" for sign in ("<", "<=", ">", ">=", "==", "!="))
LARGER, SMALLER, FLOORED = "larger({0}, {1})", "smaller({0}, {1})", "floored_quotient({0}, {1})"

_LITERAL = re.compile(r"\(?(-?(?:INFINITY|\d[\d.e+-]*))(?:f|LL)?\)?|true|false")
_BY_A_CONSTANT = ("divide_by_constant({0}, {1})", QUOTIENT)


def _in_float32(value: float) -> float:
    return (
        float(struct.unpack("f", struct.pack("f", value))[0]) if abs(value) < 2.0**128 - 2.0**103 else value * math.inf
    )


def _rounding(bits: int, lowest_exponent: int, overflow: float) -> Callable[[float], float]:
    def rounded(value: float) -> float:
        if not math.isfinite(value):
            return value
        step = 2.0 ** (max(math.frexp(value)[1], lowest_exponent) - bits)
        nearest = round(value / step) * step
        return nearest if abs(nearest) < overflow else value * math.inf

    return rounded


_HALVES = {"bfloat16": _rounding(8, -125, 2.0**128), "float16": _rounding(11, -13, 2.0**16)}
# What each code gives on numbers.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{SAME: lambda value: value, SUM: operator.add, DIFFERENCE: operator.sub, TIMES: operator.mul},
    **{NEGATIVE: operator.neg, NOT: operator.not_, AND: min, OR: max, LARGER: max, SMALLER: min},
    **{LESS: operator.lt, AT_MOST: operator.le, MORE: operator.gt, AT_LEAST: operator.ge},
    **{EQUAL: operator.eq, UNEQUAL: operator.ne, FLOORED: lambda value, divisor: value // divisor if divisor else 0},
    **{code: _HALVES[half] for code, half in ROUNDINGS.items()},
    "maximum({0}, 0.f)": lambda value: max(value, 0.0),
    "{0} * {0}": lambda value: value * value,
}


def value_of(scalar: object) -> float | None:
    """The value of a literal other than NaN."""
    literal = _LITERAL.fullmatch(scalar.code) if isinstance(scalar, Scalar) else None
    if not literal or not literal[1]:
        return literal and literal[0] == "true"
    return int(literal[1]) if literal[1].lstrip("-").isdigit() else _in_float32(float(literal[1]))


class FoldingLoop(Loop):
    def constant(self, value: float, dtype: str | None) -> Scalar:
        if dtype == "bool":
            return super().scalar("true" if value else "false", dtype)
        return super().scalar(float_literal(value) if dtype == "float32" else f"({int(value)}LL)", dtype)

    def scalar(self, code: str, dtype: str | None, *operands: Any) -> Scalar:
        if code.startswith(CHECKED):  # a kernel also computes on the padding of its tiles, so it makes no checks
            if not value_of(operands[1]):
                raise UnfusableError
            return operands[0]  # type: ignore[no-any-return]
        if code == "smaller(larger({0}, {1}), {2})":
            return self.scalar(SMALLER, dtype, self.scalar(LARGER, dtype, *operands[:2]), operands[2])
        if code in _BY_A_CONSTANT and dtype == "float32" and 1e-30 < abs(divisor := value_of(operands[1]) or 0) < 1e30:
            return self.scalar(TIMES, dtype, operands[0], self.constant(1 / divisor, dtype))
        conditions = {NOT: 1, CHOICE: 1, AND: 2, OR: 2}.get(code, 0)
        operands = (*map(self._truth, operands[:conditions]), *operands[conditions:])
        if code == SAME and not isinstance(operands[0], Scalar):
            return self._leaf(dtype, *operands)
        return self._folded(code, dtype, operands) or super().scalar(code, dtype, *operands)

    def negated(self, condition: Scalar) -> Scalar:
        return self.scalar(NOT, "bool", condition)

    def joined(self, code: str, conditions: Iterable[Scalar]) -> Scalar:
        """AND or OR of any number of conditions."""
        result = self.constant(code == AND, "bool")
        for condition in conditions:
            result = self.scalar(code, "bool", result, condition)
        return result

    def rebuilt(
        self, root: Scalar, replaced: Mapping[Scalar, Scalar], skips: Callable[[Scalar], bool] | None = None
    ) -> Scalar:
        """The root with other scalars in place of some. Where it `skips` a scalar, that one's operand stands for it."""
        made = dict(replaced)

        def again(scalar: Scalar) -> Scalar:
            if scalar in made or scalar.place or not scalar.sources or (skips and scalar.dtype != "float32"):
                return made.get(scalar, scalar)
            operands = [again(each) if isinstance(each, Scalar) else each for each in scalar.operands]
            self.note = scalar.note
            made[scalar] = operands[0] if skips and skips(scalar) else self.scalar(scalar.code, scalar.dtype, *operands)  # type: ignore[assignment]
            self.note = ""
            return made[scalar]

        return again(root)

    def _truth(self, operand: Scalar | Bound) -> Scalar:
        return self.scalar(SAME, "bool", operand)

    def _leaf(self, dtype: str | None, operand: Index | Bound | Place, *needed: Scalar) -> Scalar:
        if isinstance(operand, Place):
            operand = replace(operand, bounds=tuple(it for it in operand.bounds if not it.index.lies_within(it.size)))
        elif isinstance(operand, Bound) and operand.index.lies_within(operand.size):
            return self.constant(True, "bool")
        elif isinstance(operand, Index) and not operand.terms and isinstance(operand.constant, int):
            return self.constant(operand.constant, dtype)
        return super().scalar(SAME, dtype, operand, *needed)

    def _folded(self, code: str, dtype: str | None, operands: tuple[Any, ...]) -> Scalar | None:
        if code == CHOICE:
            return self._choice(dtype, *operands)
        # Narrow integers wrap around.
        if code not in FUNCTIONS or dtype not in ("bool", "int32", "int64", "float32"):
            return None
        unknown = [each for each in operands if value_of(each) is None]
        if not unknown:
            value = FUNCTIONS[code](*map(value_of, operands))
            return self.constant(value, dtype) if dtype == "float32" or abs(value) < 2**31 else None
        if code == SAME and operands[0].dtype == dtype:
            return operands[0]  # type: ignore[no-any-return]
        if code == SAME and operands[0].dtype == "bool":
            return self.scalar(CHOICE, dtype, operands[0], self.constant(1, dtype), self.constant(0, dtype))
        if unknown[1:]:
            return None
        [other] = unknown
        if other.code == CHOICE and None not in map(value_of, other.sources[1:]):
            condition, *branches = other.sources
            cases = (self.scalar(code, dtype, *(it if each is other else each for each in operands)) for it in branches)
            return self.scalar(CHOICE, dtype, condition, *cases)
        if code in ROUNDINGS and _is_exact(other, ROUNDINGS[code]):
            return other  # type: ignore[no-any-return]
        if code == NOT and other.code == NOT:
            return other.sources[0]  # type: ignore[no-any-return]
        if len(operands) == 2 and other.dtype == dtype:
            is_first = other is operands[0]
            return self._with_number(code, other, value_of(operands[is_first]) or 0, is_first=is_first)
        return None

    def _choice(self, dtype: str | None, condition: Scalar, first: Scalar, second: Scalar) -> Scalar | None:
        if value_of(condition) is not None or first is second:
            return self.scalar(SAME, dtype, first if value_of(condition) else second)
        if dtype == "bool" and (chosen := value_of(first)) is not None:
            second = self._truth(second)
            return (
                self.joined(OR, [condition, second]) if chosen else self.joined(AND, [self.negated(condition), second])
            )
        if dtype == "bool" and value_of(second) is not None:
            return self._choice(dtype, self.negated(condition), second, first)
        return None

    def _with_number(self, code: str, other: Scalar, number: float, *, is_first: bool) -> Scalar | None:
        if code in (AND, OR):
            return other if number == (code == AND) else self.constant(number, "bool")
        if (code, number) in ((SUM, 0), (TIMES, 1)) or (code, number, is_first) == (DIFFERENCE, 0, True):
            return other
        inner, factor = scaled(other)
        if code == TIMES and inner is not other and other.dtype == "float32" and 1e-30 < abs(number * factor) < 1e30:
            return self.scalar(TIMES, "float32", inner, self.constant(number * factor, "float32"))
        return None


def scaled(scalar: Scalar) -> tuple[Scalar, float]:
    """The scalar as another times a number."""
    for inner, factor in (scalar.sources, scalar.sources[::-1]) if scalar.code == TIMES else ():
        if (number := value_of(factor)) is not None:
            return inner, number
    return scalar, 1.0


def _is_exact(scalar: Scalar, half: str) -> bool:
    """Whether the type holds it. Only bfloat16 has the range to scale any of its numbers by a power of two."""
    inner, factor = scaled(scalar)
    return half in scalar.fits or (half == "bfloat16" and half in inner.fits and abs(math.frexp(factor)[0]) == 0.5)

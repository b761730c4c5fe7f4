"""Sizes that are known only at run time, as polynomials, so that equal sizes are equal values.

The repr of each is the Python that computes it.
"""

import contextlib
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, TypeAlias

_Monomial: TypeAlias = "tuple[str | Function, ...]"  # names of run-time sizes, and whatever else is no sum or product
_Polynomial: TypeAlias = "dict[_Monomial, int]"

_INFIX: dict[str, Callable[[Any, Any], Any]] = {
    **{"+": operator.add, "*": operator.mul, "/": operator.truediv, "**": operator.pow},
    **{"//": operator.floordiv, "%": operator.mod, "and": operator.and_, "or": operator.or_},
    **{"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
}
_CALLED: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (max, min, abs, round, float)},
    **{f"math.{name}": each for name, each in vars(math).items()},
    "operator.not_": operator.not_,
}


@dataclass(frozen=True)
class Function:
    """An operator or function of Python's on sizes and numbers: `batch // 2`, `math.sqrt(length)`, `batch != 1`."""

    name: str
    arguments: tuple[Any, ...]

    def __repr__(self) -> str:
        return source(self, {})


@dataclass(frozen=True)
class Expression:
    """A whole number that depends on run-time sizes. Its terms are monomials with their coefficients, highest first."""

    terms: tuple[tuple[_Monomial, int], ...]

    @staticmethod
    def of(factor: str | Function) -> "Expression":
        """The run-time size of that name, or a function whose value is a whole number."""
        return Expression((((factor,), 1),))

    @property
    def name(self) -> str | None:
        """The name of the run-time size, if it is one and no more."""
        return next((name for name in symbols_in([self]) if self == Expression.of(name)), None)

    def __repr__(self) -> str:
        return source(self, {})


Size = int | Expression


def value_at(number: Any, sizes: Mapping[str, int]) -> Any:
    """The value of a size, a condition or any other number."""
    if isinstance(number, Expression):
        return sum(count * math.prod(value_at(each, sizes) for each in factors) for factors, count in number.terms)
    if isinstance(number, Function):
        values = [value_at(each, sizes) for each in number.arguments]
        return reduce(_INFIX[number.name], values) if number.name in _INFIX else _CALLED[number.name](*values)
    return sizes[number] if isinstance(number, str) else number


def symbols_in(numbers: Iterable[Any]) -> set[str]:
    """The names of the run-time sizes on which any of them depends."""
    found = set()
    for number in numbers:
        if isinstance(number, Function):
            found |= symbols_in(number.arguments)
        for factors, _ in number.terms if isinstance(number, Expression) else ():
            found |= {each for each in factors if isinstance(each, str)} | symbols_in(factors)
    return found


def source(number: Any, names: Mapping[str, str]) -> str:
    """A number as Python, with other names for some of the run-time sizes."""

    def operand(each: Any) -> str:
        text = source(each, names)
        return f"({text})" if " " in text or text.startswith("-") else text

    if isinstance(number, Function) and number.name in _INFIX:
        return f" {number.name} ".join(map(operand, number.arguments))
    if isinstance(number, Function):
        return f"{number.name}({', '.join(source(each, names) for each in number.arguments)})"
    if not isinstance(number, Expression):
        return names.get(number, number) if isinstance(number, str) else repr(number).replace("inf", "math.inf")
    text = ""
    for factors, count in number.terms:
        product = map(operand, factors if factors and abs(count) == 1 else (*factors, abs(count)))
        text += (" - " if count < 0 else " + ") + " * ".join(product)
    return text.removeprefix(" + ").strip()


@cache
def plus(*sizes: Size) -> Size:
    return _size(reduce(_add, map(_polynomial, sizes), {}))


@cache
def times(*sizes: Size) -> Size:
    return _size(reduce(_multiply, map(_polynomial, sizes), {(): 1}))


def minus(size: Size, other: Size) -> Size:
    return plus(size, times(-1, other))


@cache
def quotient(size: Size, divisor: Size) -> Size | None:
    """The quotient, or None unless the division is exact whatever the run-time sizes are."""
    rest, by = _polynomial(size), _polynomial(divisor)
    result: _Polynomial = {}
    if not by:
        return None
    while rest:
        top, lead = min(rest, key=_order), min(by, key=_order)
        if Counter(lead) - Counter(top) or rest[top] % by[lead]:
            return None
        term = {tuple(sorted((Counter(top) - Counter(lead)).elements(), key=str)): rest[top] // by[lead]}
        result, rest = _add(result, term), _add(rest, _multiply(_multiply(term, by), {(): -1}))
    return _size(result)


def at_most(size: Size, other: Size) -> bool:
    """Whether size <= other is certain."""
    return all(coefficient > 0 for coefficient in _polynomial(minus(other, size)).values())


def is_negative(size: Size) -> bool:
    """Whether it is negative for large run-time sizes."""
    if isinstance(size, int):
        return size < 0
    if len(names := symbols_in([size])) == 1:  # the first term need not be the largest, as in `n - (n + 1) // 2`
        with contextlib.suppress(ArithmeticError, ValueError):
            if large := value_at(size, dict.fromkeys(names, 1 << 40)):
                return bool(large < 0)
    return size.terms[0][1] < 0


def known_factor(size: Size) -> int:
    return math.gcd(*_polynomial(size).values())


def _polynomial(size: Size) -> _Polynomial:
    return dict(size.terms) if isinstance(size, Expression) else _add({}, {(): size})


def _add(first: _Polynomial, second: _Polynomial) -> _Polynomial:
    return {term: total for term in first | second if (total := first.get(term, 0) + second.get(term, 0))}


def _multiply(first: _Polynomial, second: _Polynomial) -> _Polynomial:
    return reduce(_add, ({tuple(sorted(a + b, key=str)): first[a] * second[b]} for a in first for b in second), {})


def _order(monomial: _Monomial) -> tuple[int, list[str]]:
    return -len(monomial), list(map(str, monomial))


def _size(polynomial: _Polynomial) -> Size:
    if not any(polynomial):
        return polynomial.get((), 0)
    return Expression(tuple((monomial, polynomial[monomial]) for monomial in sorted(polynomial, key=_order)))

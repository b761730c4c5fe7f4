"""Arithmetic on sizes that may only be known at run time. Equal polynomials get equal text."""

import ast
import math
from collections import Counter
from functools import cache, reduce

from autotune.ir.graph import Size

_Monomial = tuple[str, ...]  # names, and whatever else is no sum or product: `batch // 2`
_Polynomial = dict[_Monomial, int]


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
    """None unless the division is exact whatever the run-time sizes are."""
    rest, by, result = _polynomial(size), _polynomial(divisor), _Polynomial()
    if not by:
        return None
    while rest:
        top, lead = _leading(rest), _leading(by)
        if Counter(lead) - Counter(top) or rest[top] % by[lead]:
            return None
        term = {tuple(sorted((Counter(top) - Counter(lead)).elements())): rest[top] // by[lead]}
        result, rest = _add(result, term), _add(rest, _multiply(_multiply(term, by), {(): -1}))
    return _size(result)


def at_most(size: Size, other: Size) -> bool:
    """False where it depends on the run-time sizes."""
    return all(coefficient > 0 for coefficient in _polynomial(minus(other, size)).values())


def is_negative(size: Size) -> bool:
    """For large run-time sizes."""
    polynomial = _polynomial(size)
    return bool(polynomial) and polynomial[_leading(polynomial)] < 0


def known_factor(size: Size) -> int:
    return math.gcd(*_polynomial(size).values())


@cache
def _polynomial(size: Size) -> _Polynomial:
    return _add({}, {(): size}) if isinstance(size, int) else _parsed(ast.parse(size, mode="eval").body)


def _parsed(node: ast.expr) -> _Polynomial:
    match node:
        case ast.Constant(int(number)):
            return _polynomial(number)
        case ast.UnaryOp(ast.USub(), operand):
            return _multiply(_parsed(operand), {(): -1})
        case ast.BinOp(left, ast.Add(), right):
            return _add(_parsed(left), _parsed(right))
        case ast.BinOp(left, ast.Sub(), right):
            return _add(_parsed(left), _multiply(_parsed(right), {(): -1}))
        case ast.BinOp(left, ast.Mult(), right):
            return _multiply(_parsed(left), _parsed(right))
        case ast.BinOp(left, ast.Pow(), ast.Constant(int(power))) if power > 0:
            return reduce(_multiply, [_parsed(left)] * power)
    return {(node.id if isinstance(node, ast.Name) else f"({ast.unparse(node)})",): 1}


def _add(first: _Polynomial, second: _Polynomial) -> _Polynomial:
    return {term: total for term in first | second if (total := first.get(term, 0) + second.get(term, 0))}


def _multiply(first: _Polynomial, second: _Polynomial) -> _Polynomial:
    return reduce(_add, ({tuple(sorted(a + b)): first[a] * second[b]} for a in first for b in second), {})


def _order(monomial: _Monomial) -> tuple[int, _Monomial]:
    return -len(monomial), monomial


def _leading(polynomial: _Polynomial) -> _Monomial:
    return min(polynomial, key=_order)


def _size(polynomial: _Polynomial) -> Size:
    if not any(polynomial):
        return polynomial.get((), 0)
    text = ""
    for monomial in sorted(polynomial, key=_order):
        count = abs(polynomial[monomial])
        factors = [*monomial, *[str(count)] * (count != 1 or not monomial)]
        text += (" - " if polynomial[monomial] < 0 else " + ") + " * ".join(factors)
    return text.removeprefix(" + ").strip()

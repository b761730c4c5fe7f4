"""Products that use each element of their largest tensor once, and so are bound by memory."""

import operator
from functools import reduce

from autotune.ir.loops.layouts import permuted
from autotune.ir.loops.lazy import Lazy, apply, cast
from autotune.ir.loops.rules import Call, rule
from autotune.ir.loops.scalars import UnfusableError
from autotune.ir.sizes import Size, times


@rule("outer")
def _outer(call: Call) -> Lazy:
    column, row = (cast(tensor, call.result_dtype) for tensor in call.arguments)
    return apply("{0} * {1}", column.reshaped([*column.shape, 1]), row, dtype=call.result_dtype)


@rule("matmul mm bmm mv dot linear")
def _matrix_times_vector(call: Call) -> Lazy:
    """Any product in which one side is a single row or column."""
    left, right, *bias = call.arguments
    if call.name == "linear" and times(*right.shape[:-1]) == 1:
        terms, dim = left * right.reshaped(right.shape[-1:]), -1
    elif call.name == "linear":
        raise UnfusableError
    elif len(right.shape) == 1 or right.shape[-1] == 1:
        terms, dim = left * right.reshaped(_as_row(right.shape)), -1
    elif len(left.shape) == 1 or left.shape[-2] == 1:
        terms, dim = left.reshaped([*left.shape[:-2], left.shape[-1], 1]) * right, -2
    else:
        raise UnfusableError
    if call.result_dtype != "float32":
        raise UnfusableError
    product: Lazy = terms.sum(dim).reshaped(call.result_shape)
    return product + bias[0] if bias and bias[0] is not None else product


@rule("einsum")
def _einsum(call: Call) -> Lazy:
    """An einsum with an explicit output, and no ellipsis or repeated letter."""
    given, arrow, kept = call.equation.replace(" ", "").partition("->")
    operands = list(zip(given.split(","), call.tensors, strict=True))
    letters = list(dict.fromkeys(kept + given.replace(",", "")))
    is_plain = arrow and all(len(set(labels)) == len(x.shape) and "." not in labels for labels, x in operands)
    if not is_plain or call.result_dtype != "float32":
        raise UnfusableError
    summed = range(len(kept), len(letters))
    if summed and all(len(labels) < len(letters) for labels, _ in operands):  # a matrix product
        raise UnfusableError

    def aligned(labels: str, x: Lazy) -> Lazy:
        ordered = permuted(x, [labels.index(letter) for letter in letters if letter in labels])
        return ordered.reshaped([x.shape[labels.index(letter)] if letter in labels else 1 for letter in letters])

    terms: Lazy = reduce(operator.mul, (aligned(*operand) for operand in operands))
    return (terms.sum(summed) if summed else terms).reshaped(call.result_shape)


def _as_row(column: tuple[Size, ...]) -> tuple[Size, ...]:
    return column if len(column) == 1 else (*column[:-2], 1, column[-2])

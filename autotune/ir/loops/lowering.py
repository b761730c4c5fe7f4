"""From operations to lazy tensors."""

import contextlib
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from autotune.ir.graph import Op, Value, counts_a_batch
from autotune.ir.loops import gradients, layouts, losses, pooling, products, resizing, statistics  # noqa: F401  RULES
from autotune.ir.loops.lazy import Check, Lazy, Point, Several, apply, cast, constant, in_memory
from autotune.ir.loops.rules import RULES as RULES
from autotune.ir.loops.rules import Call
from autotune.ir.loops.scalars import Scalar, UnfusableError
from autotune.ir.pointwise import (
    HALVES,
    RESULT_TYPES,
    STORAGE_TYPES,
    argument_names,
    computed_type,
    formula,
    may_divide_by_zero,
)

Lowered = dict[str, Any]  # a Lazy, or Several, by the name of its value
# Most operations take a Python number in float32. These first round it to the tensors' half-precision type.
_ROUNDS_NUMBERS = {
    **dict.fromkeys(["pow", "fmod", "remainder", "hardshrink"], "round_to"),
    **dict.fromkeys(["add", "sub", "rsub", "subtract"], "round_on_cpu"),
    **dict.fromkeys(["threshold", "softshrink"], "round_on_gpu"),
}


def lower(ops: Iterable[Op], given: Mapping[str, Lazy] | None = None, unrounded: Collection[Op] = ()) -> Lowered:
    """The operations' lazy results. Operands that are neither given nor made by `ops` are read from memory."""
    known: Lowered = dict(given or {})

    def lazy(argument: Any) -> Any:
        if isinstance(argument, Value):
            if argument.name not in known:
                known[argument.name] = in_memory(argument)
            return known[argument.name]
        return list(map(lazy, argument)) if isinstance(argument, list) else argument

    for op in ops:
        result = _lowered(op, {name: lazy(argument) for name, argument in op.arguments.items()})
        is_kept = not isinstance(result, Lazy) or op in unrounded
        known[op.result.name] = result if is_kept else result.rounded(op.result.dtype)  # type: ignore[union-attr]
    return known


def lowered_alone(op: Op) -> Lazy | Several | None:
    """The operation on operands in memory, or None where no loop can compute it."""
    with contextlib.suppress(UnfusableError):
        return lower([op])[op.result.name]  # type: ignore[no-any-return]
    return None


@contextlib.contextmanager
def deep_recursion() -> Iterator[None]:
    """Raises the recursion limit: asking for an element goes several calls deep for each operation behind it."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 50_000))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def _lowered(op: Op, arguments: Mapping[str, Any]) -> Lazy | Several:
    if op.function == "operator.getitem" and not isinstance(arguments["0"], Lazy) and callable(arguments["0"]):
        return arguments["0"](arguments["1"])  # type: ignore[no-any-return]
    if counts_a_batch(op):
        counted = apply("{0} + 1", arguments["self"], dtype="int64")
        return replace(counted, updates=((arguments["self"].stored, counted),))
    if code := formula(op):
        pointwise = _pointwise(op, code, arguments)
        return _named(_by_nonzero(pointwise, op, arguments["other"]) if may_divide_by_zero(op) else pointwise, op)
    fits = all(value.dtype in STORAGE_TYPES or value.constant is not None for value in op.operands)
    if op.name not in RULES or not op.function.startswith("aten.") or op.mutates or not fits:
        raise UnfusableError
    call = Call(op, arguments)
    result = RULES[op.name](call)
    if not isinstance(result, Lazy):
        pick = result.__getitem__ if isinstance(result, list) else result
        return lambda at: _noted(pick(at), op.name)
    if op.result.dtype not in RESULT_TYPES or result.dtype != computed_type(op.result.dtype):
        raise UnfusableError
    return _named(replace(result, checks=tuple(call.checks)), op)


def _pointwise(op: Op, code: str, arguments: Mapping[str, Any]) -> Lazy:
    given = {name: arguments[name] for name in argument_names(code)}
    if op.name == "prelu":
        given["weight"] = statistics.along_channels(given["weight"], given["self"])
    has_floats = any(isinstance(each, float) or getattr(each, "dtype", "") == "float32" for each in given.values())
    dtype = computed_type(op.result.dtype)
    # Integers stay exact beside a fill value of 1.0.
    numbers = "float32" if dtype == "float32" or (has_floats and "int" not in dtype) else "int64"

    def operand(name: str, argument: Any) -> Lazy:
        if not isinstance(argument, Lazy):
            number, rounding = constant(argument, numbers), _ROUNDS_NUMBERS.get(op.name)
            is_exact = isinstance(argument, int | float) and argument in range(-256, 257)
            if rounding and op.result.dtype in HALVES and not is_exact:
                return apply(f"{rounding}<{STORAGE_TYPES[op.result.dtype]}>({{0}})", number)
            return number
        if numbers == "int64" and "int" in argument.dtype and not argument.shape and (common := _common_integer(op)):
            return cast(argument, common)  # beside an int8, a 0-d 300 is 44
        if numbers != "float32" or argument.dtype == "float32" or name in ("condition", "mask"):
            return argument
        return cast(argument, numbers).rounded(op.result.dtype)

    positional = code.format_map({name: f"{{{position}}}" for position, name in enumerate(given)})
    operands = [operand(name, argument) for name, argument in given.items()] or [constant(0)]
    if dtype == "bool":  # PyTorch compares in the tensors' type: 0.1 in bfloat16 equals 0.1
        operands = [each.rounded(_common_float(op)) for each in operands]
    return apply(positional, *operands, dtype=dtype).broadcast(op.result.shape)


def _by_nonzero(quotient: Lazy, op: Op, divisor: Any) -> Lazy:
    """The quotient with a check of its divisor. Only on the CPU does PyTorch refuse to divide integers by zero."""
    divisor = divisor if isinstance(divisor, Lazy) else constant(divisor, "int64")
    check = Check(apply("ON_GPU || {0} != 0", divisor, dtype="bool"), f"ZeroDivisionError in {op.name}")
    return replace(check.on(quotient), checks=(check,))


def _common_float(op: Op) -> str | None:
    """The one type of float among the operands, where a 0-d tensor gives way to the others."""
    floats = [value for value in op.operands if "float" in (value.dtype or "")]
    dtypes = {value.dtype for value in floats if value.shape} or {value.dtype for value in floats}
    return dtypes.pop() if len(dtypes) == 1 else None


def _common_integer(op: Op) -> str | None:
    """The one type of integer among the operands that are not 0-d."""
    dtypes = {value.dtype for value in op.operands if value.shape and "int" in (value.dtype or "")}
    return dtypes.pop() if len(dtypes) == 1 else None


def _named(result: Lazy, op: Op) -> Lazy:
    if len(result.shape) != len(op.result.shape):
        raise UnfusableError
    return replace(_noted(result, op.name), shape=op.result.shape)


def _noted(result: Lazy, note: str) -> Lazy:
    def element(point: Point) -> Scalar:
        outer, point.loop.note = point.loop.note, note
        try:
            return result(point)
        finally:
            point.loop.note = outer

    return replace(result, element=element, stored=None)

"""PyTorch's symbolic numbers as ours, which need neither sympy nor torch, and are quick to compare."""

from collections.abc import Mapping
from typing import Any

from autotune.ir.sizes import Expression, Function, plus, times

_PYTHON = {
    "+": "Add",
    "*": "Mul",
    "/": "IntTrueDiv FloatTrueDiv",
    "//": "FloorDiv CleanDiv",
    "%": "Mod PythonMod",
    "**": "Pow FloatPow PowByNatural",
    "and": "And",
    "or": "Or",
    "operator.not_": "Not",
    "max": "Max",
    "min": "Min",
    "abs": "Abs",
    "round": "RoundToInt RoundDecimal",
    "float": "ToFloat",
    "math.floor": "floor FloorToInt",
    "math.ceil": "ceiling CeilToInt",
    "math.trunc": "TruncToInt",
}
_BY_CLASS = {kind: name for name, kinds in _PYTHON.items() for kind in kinds.split()}
_OF_MATH = "OpaqueUnaryFn_"


def from_sympy(expression: Any, names: Mapping[Any, str]) -> Any:
    """A number, an Expression if it is whole, or else a Function. `names` are those of the symbols."""
    if expression.is_Symbol:
        return Expression.of(names[expression])
    if expression.is_Boolean and expression.is_Atom:
        return bool(expression)
    if expression.is_number:
        return int(expression) if expression.is_Integer else float(expression)
    kind, arguments = type(expression).__name__, tuple(from_sympy(each, names) for each in expression.args)
    if all(isinstance(each, int | Expression) for each in arguments):
        if kind in ("Add", "Mul"):
            return (plus if kind == "Add" else times)(*arguments)
        if kind in ("Pow", "PowByNatural") and isinstance(arguments[1], int) and arguments[1] > 0:
            return times(*[arguments[0]] * arguments[1])
    name = getattr(expression, "rel_op", None) or _BY_CLASS.get(kind) or kind.replace(_OF_MATH, "math.")
    if name == kind:
        raise RuntimeError(f"forward computes {expression} of its sizes, which cannot be left to run time")
    function = Function(name, arguments)
    return Expression.of(function) if getattr(expression, "is_integer", False) else function

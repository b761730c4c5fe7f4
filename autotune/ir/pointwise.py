"""Pointwise operations, each as a C++ expression that treats NaN and infinity as PyTorch does."""

import math
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from autotune.ir.graph import Op, Value
from autotune.ir.sizes import Expression

STORAGE_TYPES = {
    "float32": "float",
    "float16": "Float16",
    "bfloat16": "BFloat16",
    "bool": "uint8_t",
    "uint8": "uint8_t",
    "int8": "int8_t",
    "int16": "int16_t",
    "int32": "int32_t",
    "int64": "int64_t",
}
HALVES = frozenset({"float16", "bfloat16"})
FLOATS = HALVES | {"float32"}
HALF_TYPES = frozenset(STORAGE_TYPES[half] for half in HALVES)
RESULT_TYPES = STORAGE_TYPES | dict.fromkeys(FLOATS, "float") | {"bool": "bool"}
_RANGES = {"uint8": range(256), **{f"int{bits}": range(-(2 ** (bits - 1)), 2 ** (bits - 1)) for bits in (8, 16, 32)}}

_Rule = str | Callable[[Mapping[str, Any]], str | None]  # a format over the schema's argument names


def _power(arguments: Mapping[str, Any]) -> str:
    dtype = getattr(arguments["self"], "dtype", None)
    square = f"round_to<{STORAGE_TYPES[dtype]}>({{self}} * {{self}})" if dtype in HALVES else "{self} * {self}"
    exact = {
        0: "1.f",
        1: "{self}",
        2: "{self} * {self}",
        3: f"{square} * {{self}}",
        0.5: "sqrtf({self})",
        -0.5: "rsqrtf({self})",
        -1: "1.f / {self}",
        -2: f"1.f / ({square})",
    }
    return exact.get(arguments["exponent"], "powf({self}, {exponent})")


def _clamp(arguments: Mapping[str, Any], larger: str = "maximum", smaller: str = "minimum") -> str:
    raised = "{self}" if arguments.get("min") is None else f"{larger}({{self}}, {{min}})"
    return raised if arguments.get("max") is None else f"{smaller}({raised}, {{max}})"


def _scaled(plain: str, with_alpha: str) -> _Rule:
    return lambda arguments: plain if arguments["alpha"] == 1 else with_alpha


def _gelu(arguments: Mapping[str, Any]) -> str:
    if arguments["approximate"] == "tanh":
        return "0.5f * {self} * (1.f + tanhf(0.79788456f * ({self} + 0.044715f * {self} * {self} * {self})))"
    return "polynomial_gelu({self})"


def _divide(arguments: Mapping[str, Any]) -> str | None:
    by_number = isinstance(arguments["other"], int | float)
    plain = "divide_by_constant({self}, {other})" if by_number else "{self} / {other}"
    # In half precision PyTorch may round the quotient first, up to the next whole number.
    has_halves = any(getattr(arguments[name], "dtype", None) in HALVES for name in ("self", "other"))
    truncated = None if has_halves else "truncf({self} / {other})"
    return {None: plain, "trunc": truncated}.get(arguments.get("rounding_mode"))


def _without_specials(arguments: Mapping[str, Any]) -> str:
    largest = {"float16": "65504.f", "bfloat16": "0x1.FEp127f"}.get(arguments["self"].dtype, "3.4028235e38f")
    defaults = {"nan": "0.f", "posinf": largest, "neginf": f"-{largest}"}
    nan, high, low = (text if arguments[name] is None else f"{{{name}}}" for name, text in defaults.items())
    return f"{{self}} != {{self}} ? {nan} : {{self}} == INFINITY ? {high} : {{self}} == -INFINITY ? {low} : {{self}}"


_LIBM = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_RULES: dict[str, _Rule] = {
    **{name: f"{name}f({{self}})" for name in [*_LIBM.split(), "erf", "erfc", "floor", "ceil", "trunc"]},
    **{name: f"{{self}} {symbol} {{other}}" for name, symbol in _COMPARISONS.items()},
    **dict.fromkeys(["clone", "to", "to_copy", "type_as", "positive", "expand", "expand_as"], "{self}"),
    **dict.fromkeys(["clamp", "clamp_min", "clamp_max"], _clamp),
    **dict.fromkeys(["and", "iand", "bitwise_and", "logical_and"], "{self} && {other}"),
    **dict.fromkeys(["or", "ior", "bitwise_or", "logical_or"], "{self} || {other}"),
    **dict.fromkeys(["xor", "ixor", "bitwise_xor", "logical_xor"], "!{self} != !{other}"),
    **dict.fromkeys(["bitwise_not", "logical_not"], "!{self}"),
    **dict.fromkeys(["max", "maximum"], "maximum({self}, {other})"),
    **dict.fromkeys(["min", "minimum"], "minimum({self}, {other})"),
    **dict.fromkeys(["sign", "sgn"], "({self} > 0.f) - ({self} < 0.f)"),
    "add": _scaled("{self} + {other}", "{self} + {alpha} * {other}"),
    "sub": _scaled("{self} - {other}", "{self} - {alpha} * {other}"),
    "rsub": _scaled("{other} - {self}", "{other} - {alpha} * {self}"),
    "mul": "{self} * {other}",
    "div": _divide,
    "pow": _power,
    "neg": "-{self}",
    "abs": "fabsf({self})",
    "square": "{self} * {self}",
    "reciprocal": "1.f / {self}",
    "round": lambda arguments: None if arguments.get("decimals") else "rintf({self})",
    "frac": "{self} - truncf({self})",
    "fmod": "fmodf({self}, {other})",
    "remainder": "floored_remainder({self}, {other})",
    "logit": lambda arguments: "logf({self} / (1.f - {self}))" if arguments["eps"] is None else None,
    "xlogy": "{self} == 0.f && {other} == {other} ? 0.f : {self} * logf({other})",
    "fmax": "fmaxf({self}, {other})",
    "fmin": "fminf({self}, {other})",
    "atan2": "atan2f({self}, {other})",
    "hypot": "hypotf({self}, {other})",
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
    "addcdiv": "{self} + {value} * ({tensor1} / {tensor2})",
    "lerp": (
        "fabsf({weight}) < 0.5f ? {self} + {weight} * ({end} - {self}) : {end} - ({end} - {self}) * (1.f - {weight})"
    ),
    "nan_to_num": _without_specials,
    "isnan": "{self} != {self}",
    "isinf": "fabsf({self}) == INFINITY",
    "isfinite": "fabsf({self}) < INFINITY",
    "where": "{condition} ? {self} : {other}",
    "masked_fill": "{mask} ? {value} : {self}",
    "zeros_like": "0.f",
    "ones_like": "1.f",
    "full_like": "{fill_value}",
    "zero": "0.f",
    "fill": "{value}",
    "copy": "{src}",
    "dropout": lambda arguments: "{input}" if arguments["p"] == 0 or not arguments["train"] else None,
    # The activations of torch.nn; Softsign and Tanhshrink arrive as the operations above.
    "relu": "maximum({self}, 0.f)",
    "relu6": "minimum(maximum({self}, 0.f), 6.f)",
    "leaky_relu": "{self} > 0.f ? {self} : {self} * {negative_slope}",
    "prelu": "{self} > 0.f ? {self} : {self} * {weight}",
    "rrelu": lambda a: None if a["training"] else "{self} > 0.f ? {self} : {self} * (0.5f * ({lower} + {upper}))",
    "elu": "{scale} * ({self} > 0.f ? {self} : {alpha} * expm1f({self} * {input_scale}))",
    "celu": "{self} > 0.f ? {self} : {alpha} * expm1f({self} / {alpha})",
    "selu": "1.05070099f * ({self} > 0.f ? {self} : 1.67326324f * expm1f({self}))",
    "gelu": _gelu,
    "sigmoid": "sigmoid({self})",
    "silu": "{self} * sigmoid({self})",
    "mish": "mish({self})",
    "log_sigmoid": "minimum({self}, 0.f) - log1pf(expf(-fabsf({self})))",
    "softplus": "{self} * {beta} > {threshold} ? {self} : polynomial_softplus({self} * {beta}) / {beta}",
    "hardtanh": "minimum(maximum({self}, {min_val}), {max_val})",
    "hardsigmoid": "minimum(maximum({self} + 3.f, 0.f), 6.f) * (1.f / 6.f)",
    "hardswish": "{self} * minimum(maximum({self} + 3.f, 0.f), 6.f) * (1.f / 6.f)",
    "hardshrink": "fabsf({self}) <= {lambd} ? 0.f : {self}",
    "softshrink": "fabsf({self}) <= {lambd} ? 0.f : {self} - copysignf({lambd}, {self})",
    "threshold": "{self} <= {threshold} ? {value} : {self}",
    # The common derivatives. The others are taken apart by ir/gradients.py.
    "threshold_backward": "{self} <= {threshold} ? 0.f : {grad_output}",
    "gelu_backward": lambda a: f"{{grad_output}} * {'tanh_' * (a['approximate'] == 'tanh')}gelu_slope({{self}})",
    "silu_backward": "{grad_output} * sigmoid({self}) * (1.f + {self} * (1.f - sigmoid({self})))",
    "sigmoid_backward": "{grad_output} * (1.f - {output}) * {output}",
    "tanh_backward": "{grad_output} * (1.f - {output} * {output})",
    "native_dropout_backward": "{grad_output} * {mask} * {scale}",
}
_SAME_ON_INTEGERS = (
    "add sub rsub mul neg square where masked_fill full_like zeros_like ones_like clone to to_copy type_as"
)
_INTEGER_RULES: dict[str, _Rule] = {
    **{name: _RULES[name] for name in [*_SAME_ON_INTEGERS.split(), "expand", "expand_as", "zero", "fill", "copy"]},
    **dict.fromkeys(["and", "bitwise_and"], "{self} & {other}"),
    **dict.fromkeys(["or", "bitwise_or"], "{self} | {other}"),
    **dict.fromkeys(["xor", "bitwise_xor"], "{self} ^ {other}"),
    **dict.fromkeys(["lshift", "bitwise_left_shift"], "within({other}, 64) ? uint64_t({self}) << {other} : 0"),
    **dict.fromkeys(["rshift", "bitwise_right_shift"], "int64_t({self}) >> (within({other}, 64) ? {other} : 63)"),
    **dict.fromkeys(["clamp", "clamp_min", "clamp_max"], partial(_clamp, larger="larger", smaller="smaller")),
    **dict.fromkeys(["max", "maximum"], "larger({self}, {other})"),
    **dict.fromkeys(["min", "minimum"], "smaller({self}, {other})"),
    **dict.fromkeys(["sign", "sgn"], "({self} > 0) - ({self} < 0)"),
    "abs": "larger({self}, -{self})",
    "floor_divide": "floored_quotient({self}, {other})",
    "div": lambda arguments: "floored_quotient({self}, {other})" if arguments["rounding_mode"] == "floor" else None,
    "remainder": "{self} - floored_quotient({self}, {other}) * {other}",
}
_ALIASES = {
    "absolute": "abs", "clip": "clamp", "divide": "div", "true_divide": "div", "multiply": "mul", "subtract": "sub",
    "negative": "neg", "greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "not_equal": "ne",
    "arcsin": "asin", "arccos": "acos", "arctan": "atan", "arctan2": "atan2", "fix": "trunc",
    "special_expit": "sigmoid", "special_erf": "erf", "special_expm1": "expm1", "special_log1p": "log1p",
}  # fmt: skip


def has_formula(name: str) -> bool:
    """Whether some overload of that operator has one."""
    return _ALIASES.get(name, name) in _RULES.keys() | _INTEGER_RULES.keys()


def expression(op: Op) -> str | None:
    """The formula of an operation that cannot fail. Any family may fuse it, and compute it on padding too."""
    return None if may_divide_by_zero(op) else formula(op)


def formula(op: Op) -> str | None:
    """The operation as a format over its argument names, or None where it cannot be fused."""
    rule = (_INTEGER_RULES if "int" in (op.result.dtype or "") else _RULES).get(_ALIASES.get(op.name, op.name))
    if rule is None or not op.function.startswith("aten.") or op.mutates or op.result.dtype not in RESULT_TYPES:
        return None
    text = rule if isinstance(rule, str) else rule(op.arguments)
    if text is None:
        return None
    # max(x) and where(mask) share their names with pointwise overloads, and lack their arguments.
    operands = [op.arguments.get(name) for name in argument_names(text)]
    usable = all(map(_is_operand, operands)) and (op.result.dtype in FLOATS or not _wraps_a_number(operands))
    return text if usable else None


def may_divide_by_zero(op: Op) -> bool:
    """Whether it divides integers by what may be zero: they have no infinity to give."""
    divides = _ALIASES.get(op.name, op.name) in ("floor_divide", "div", "remainder")
    divisor = op.arguments.get("other")
    number = divisor.constant if isinstance(divisor, Value) else divisor
    return divides and "int" in (op.result.dtype or "") and not (isinstance(number, int) and number)


def computed_type(dtype: str | None) -> str:
    """Whatever floats are stored in, they are computed in float32."""
    return "float32" if dtype in FLOATS else dtype or ""


def element_bytes(dtype: str | None) -> int:
    return int(re.sub(r"\D", "", dtype or "") or 8) // 8


def has_one_float_type(op: Op) -> bool:
    """Under autocast, an operation's operands and its result may differ."""
    return op.result.dtype in FLOATS and all(value.dtype == op.result.dtype for value in op.operands)


def argument_names(text: str) -> list[str]:
    return list(dict.fromkeys(part.partition("}")[0] for part in text.split("{")[1:]))


def float_literal(value: float) -> str:
    """The shortest text that gives the float32 to which PyTorch rounds the scalar."""
    if math.isnan(value):
        return "NAN"
    if abs(value) >= 2.0**128 - 2.0**103:
        return "INFINITY" if value > 0 else "(-INFINITY)"
    bits = struct.pack("f", value)
    single = struct.unpack("f", bits)[0]
    texts = (float(f"{single:.{digits}g}") for digits in range(1, 10))
    shortest = next(text for text in texts if abs(text) < 2.0**128 - 2.0**103 and struct.pack("f", text) == bits)
    return f"({shortest!r}f)" if repr(shortest).startswith("-") else f"{shortest!r}f"


def _wraps_a_number(operands: Sequence[object]) -> bool:
    """PyTorch first casts it to the tensor's type: a uint8 of 255 equals -1."""
    numbers = [each.constant if isinstance(each, Value) else each for each in operands]
    ranges = [_RANGES[each.dtype] for each in operands if isinstance(each, Value) and each.dtype in _RANGES]
    return any(isinstance(number, int) and number not in fitting for number in numbers for fitting in ranges)


def _is_operand(argument: object) -> bool:
    if isinstance(argument, Value):
        return argument.constant is not None or argument.dtype in STORAGE_TYPES
    return isinstance(argument, int | float | Expression)

"""Finding the masks in a score, so that a kernel can skip the keys that they hide, and ignore them elsewhere."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from autotune.ir.loops.scalars import CHOICE, DIFFERENCE, ROUNDINGS, Scalar, needed_for
from autotune.kernels.attention.folding import (
    AND,
    AT_MOST,
    EQUAL,
    FUNCTIONS,
    NOT,
    OR,
    SUM,
    TIMES,
    FoldingLoop,
    value_of,
)
from autotune.kernels.attention.intervals import variables_of
from autotune.kernels.attention.pattern import HEAD, PRODUCT

# What a mask has to add to hide a key from a softmax: no product makes up for it. In float16 that is the lowest number.
NEGLIGIBLE, NEGLIGIBLE_IN_FLOAT16 = -1e8, -6e4
CUDNN_FILLS = (-65504, -65536)  # what PyTorch makes of a boolean mask's False for cuDNN, and that in bfloat16
HIGHEST_FILL = -1e3  # that takes a score's place. Beside half of it, its exponential vanishes.

_AT_MINUS_INFINITY = {"sigmoid({0})": 0.0, "expf({0})": 0.0}


@dataclass(frozen=True)
class Mask:
    source: Scalar  # a condition in the score, or an operand that is added or multiplied
    neutral: Scalar  # the source where it leaves the score alone
    shows: Scalar  # whether it is so
    hides: Scalar
    fill: float  # about the most that a hidden key's score is


def masks_of(score: Scalar, loop: FoldingLoop, dtype: str, *, softmax: bool) -> list[Mask]:
    was_boolean = dtype == "bfloat16" and any(value_of(each) in CUDNN_FILLS for each in needed_for([score]))
    negligible = NEGLIGIBLE_IN_FLOAT16 if dtype == "float16" or was_boolean else NEGLIGIBLE
    masks: dict[Scalar, Mask] = {}

    def fill_at(source: Scalar, value: float) -> float | None:
        fill = _value_if(score, source, value, negligible)
        return fill if fill is not None and (fill <= HIGHEST_FILL if softmax else fill == 0) else None

    for scalar in needed_for([score]):
        if scalar.code == CHOICE and PRODUCT not in variables_of(condition := scalar.sources[0]):
            for hiding in (False, True):
                if (fill := fill_at(condition, hiding)) is not None:
                    hides = condition if hiding else loop.negated(condition)
                    masks[condition] = Mask(
                        condition, loop.constant(not hiding, "bool"), loop.negated(hides), hides, fill
                    )
        for operand in scalar.sources if scalar.code == (SUM if softmax else TIMES) else ():
            hidden, neutral = (loop.constant(each, "float32") for each in ((negligible, 0) if softmax else (0, 1)))
            if _may_be_a_mask(operand, [*masks]) and (fill := fill_at(operand, value_of(hidden) or 0)) is not None:
                hides = loop.scalar(AT_MOST if softmax else EQUAL, "bool", operand, hidden)
                masks[operand] = Mask(operand, neutral, loop.scalar(EQUAL, "bool", operand, neutral), hides, fill)
    return list(masks.values())


def conditions_of(masks: Sequence[Mask], loop: FoldingLoop) -> Iterator[tuple[Scalar, Scalar]]:
    """The masks' smallest parts, all of which apply: for each, whether it shows a key and whether it hides it."""
    for mask in masks:
        if mask.source.dtype == "bool":
            yield from ((shows, loop.negated(shows)) for shows in _conjuncts(mask.shows, loop))
        else:
            yield mask.shows, mask.hides


def _conjuncts(condition: Scalar, loop: FoldingLoop) -> list[Scalar]:
    if condition.code == AND:
        parts = condition.sources
    elif condition.code == NOT and condition.sources[0].code == OR:
        parts = list(map(loop.negated, condition.sources[0].sources))
    else:
        return [condition]
    return [each for part in parts for each in _conjuncts(part, loop)]


def _may_be_a_mask(operand: Scalar, known: Sequence[Scalar]) -> bool:
    """Whether it is read from a tensor that all heads share. One for each head is a bias, and not worth a search."""
    behind = list(needed_for([operand]))
    is_new = operand.dtype == "float32" and not any(each in known for each in behind)
    return is_new and any(each.place for each in behind) and not variables_of(operand) & {PRODUCT, HEAD}


def _value_if(score: Scalar, source: Scalar, given: float, negligible: float) -> float | None:
    """The score where the source has that value, if that settles it, and all else is of an ordinary size."""

    @cache
    def value(scalar: Scalar) -> float | None:
        if scalar is source or scalar.place or not scalar.sources:
            return given if scalar is source else value_of(scalar)
        code, operands = scalar.code, list(map(value, scalar.sources))
        known = [each for each in operands if each is not None]
        if code == CHOICE and operands[0] is not None:
            return operands[1 if operands[0] else 2]
        if code == CHOICE:
            return max(known) if len(known) == 2 and (known[0] == known[1] or max(known) <= negligible) else None
        if len(known) == len(operands) and scalar.dtype == "float32":
            if code in (SUM, DIFFERENCE, TIMES, *ROUNDINGS) or (code in FUNCTIONS and source.dtype == "bool"):
                return float(FUNCTIONS[code](*known))
            return _AT_MINUS_INFINITY.get(code) if known == [-math.inf] else None
        if code == TIMES and 0 in known:
            return 0.0
        added = -known[0] if known and code == DIFFERENCE and operands[0] is None else min(known, default=0)
        return added if code in (SUM, DIFFERENCE) and added <= negligible else None

    return value(score)

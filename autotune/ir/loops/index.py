"""Indices as sums of digits, so that a reshape and its inverse cancel and neighbours in memory can be seen."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import combinations, permutations

from autotune.ir.graph import Value
from autotune.ir.pointwise import HALVES
from autotune.ir.sizes import Size, at_most, is_negative, minus, plus, quotient, times

SECTOR = 8  # elements. Neighbours that lie this far apart share nothing that they fetch.
REMEMBERED = 4096  # indices: a growing region asks for the same ones at each attempt

Spelling = Callable[[Size | Value], str]  # in C++


@dataclass(frozen=True)
class Bound:
    """The condition 0 <= index < size."""

    index: "Index"
    size: Size

    @property
    def variables(self) -> frozenset[str]:
        return self.index.variables

    def text(self, spell: Spelling) -> str:
        return f"within({self.index.text(spell)}, {spell(self.size)})"


@dataclass(frozen=True)
class Place:
    """An element of a dense tensor. It may only be touched within the bounds."""

    tensor: Value
    offset: "Index"
    bounds: tuple[Bound, ...] = ()

    @property
    def variables(self) -> frozenset[str]:
        return self.offset.variables.union(*(bound.variables for bound in self.bounds))

    def along(self, variable: str) -> tuple[Size, list[Size]]:
        """The offset's `Index.along`, where a run also lies either within the bounds or outside them."""
        step, multiples = self.offset.along(variable)
        for bound in self.bounds:
            its_step, needed = bound.index.along(variable)
            multiples += [*needed, *([] if its_step == 0 else [bound.size if its_step == 1 else 1])]
        return step, multiples

    def distance(self, variable: str) -> int:
        """How far apart in memory the elements at neighbouring values of the variable lie, up to a sector."""
        step, _ = self.offset.along(variable)
        return min(abs(step), SECTOR) if isinstance(step, int) else SECTOR

    def guard(self, spell: Spelling) -> str:
        return " && ".join(bound.text(spell) for bound in self.bounds)

    def text(self, spell: Spelling) -> str:
        load = f"__ldg({spell(self.tensor)} + ({self.offset.text(spell)}))"
        if self.bounds and self.tensor.dtype in HALVES:  # a half and a number would each convert to the other
            load = f"float({load})"
        return f"({self.guard(spell)} ? {load} : 0)" if self.bounds else load


@dataclass(frozen=True)
class Formula:
    """An index that is no sum of digits. It is spelled out where it is used, so a load needs no scalar before it."""

    code: str  # a format over the operands
    operands: "tuple[Index | Place | Bound | Formula, ...]"

    @property
    def variables(self) -> frozenset[str]:
        return frozenset().union(*(each.variables for each in self.operands))

    def along(self, variable: str) -> tuple[Size, list[Size]]:
        """All that is known of its step is that it stands still where its operands do."""
        steps = [(each.index if isinstance(each, Bound) else each).along(variable) for each in self.operands]
        return 0, [size for step, multiples in steps for size in (multiples if step == 0 else [1])]

    def text(self, spell: Spelling) -> str:
        return self.code.format(*(f"({each.text(spell)})" for each in self.operands))


@dataclass(frozen=True)
class Digit:
    """The digit `source / divisor % count` of a loop's variable, of another index, or of a read or computed one."""

    source: "str | Index | Place | Formula"
    divisor: Size
    count: Size
    wraps: bool  # False where it stays under `count` by itself

    @property
    def variables(self) -> frozenset[str]:
        return frozenset([self.source]) if isinstance(self.source, str) else self.source.variables


@dataclass(frozen=True)
class Index:
    terms: frozenset[tuple[Digit, Size]] = frozenset()  # each digit with its weight
    constant: Size = 0

    @staticmethod
    def variable(source: str | Place | Formula, count: Size) -> "Index":
        return _summed([(Digit(source, 1, count, False), 1)], 0)

    def __add__(self, other: "Index | Size") -> "Index":
        if isinstance(other, Index):
            return _summed([*self.terms, *other.terms], plus(self.constant, other.constant))
        return Index(self.terms, plus(self.constant, other))

    def __mul__(self, factor: Size) -> "Index":
        return _summed([(digit, times(weight, factor)) for digit, weight in self.terms], times(self.constant, factor))

    def __sub__(self, other: "Index | Size") -> "Index":
        return self + (other * -1 if isinstance(other, Index) else times(other, -1))

    @cached_property
    def variables(self) -> frozenset[str]:
        return frozenset().union(*(digit.variables for digit, _ in self.terms))

    @cached_property
    def length(self) -> int:
        """The number of digits in the index's text. Each reshape that cancels nothing repeats the index before it."""
        return sum(digit.source.length if isinstance(digit.source, Index) else 1 for digit, _ in self.terms)

    def lies_within(self, size: Size) -> bool:
        """Whether 0 <= index < size is certain."""
        lowest, highest = self._ends()
        return at_most(0, lowest) and at_most(highest, minus(size, 1))

    def spans(self, size: Size) -> bool:
        """Whether the index is certain to take every value from 0 to size - 1, if its digits are independent."""
        counts = {times(weight, -1 if is_negative(weight) else 1): digit.count for digit, weight in self.terms}
        reach: Size = 1
        for _ in self.terms:
            if reach not in counts:
                return False
            reach = times(reach, counts[reach])
        lowest, highest = self._ends()
        return at_most(lowest, 0) and at_most(minus(size, 1), highest)

    def _ends(self) -> tuple[Size, Size]:
        ends = [(times(weight, minus(digit.count, 1)), is_negative(weight)) for digit, weight in self.terms]
        lowest, highest = (plus(self.constant, *(end for end, down in ends if down == side)) for side in (True, False))
        return lowest, highest

    def divided(self, size: Size, count: Size) -> tuple["Index", "Index"]:
        """The quotient by `size`, which is under `count`, and the remainder."""
        if size == 1:
            return self, Index()
        high: list[tuple[Digit, Size]] = []
        low: list[tuple[Digit, Size]] = []
        for digit, weight in self.terms:
            fitting = None if is_negative(weight) else quotient(size, weight)
            if (scaled := quotient(weight, size)) is not None:
                high.append((digit, scaled))
            elif fitting is not None and (rest := quotient(digit.count, fitting)) is not None:
                high.append((Digit(digit.source, times(digit.divisor, fitting), rest, digit.wraps), 1))
                low.append((Digit(digit.source, digit.divisor, fitting, digit.wraps or rest != 1), weight))
            else:
                low.append((digit, weight))
        carry = quotient(self.constant, size) or 0
        if isinstance(self.constant, int) and isinstance(size, int) and size:
            carry = self.constant // size
        remainder = _summed(low, minus(self.constant, times(carry, size)))
        if remainder.lies_within(size):
            return _summed(high, carry), remainder
        return _summed([(Digit(self, size, count, False), 1)], 0), _summed([(Digit(self, 1, size, True), 1)], 0)

    def along(self, variable: str) -> tuple[Size, list[Size]]:
        """The step from one value of the variable to the next, within any aligned run of N values.

        It holds where N divides each of the sizes returned. A step of 1 then also starts at a multiple of N.
        """
        step: Size = 0
        multiples: list[Size] = []
        others = [self.constant]
        for digit, weight in self.terms:
            inner, needed = _along(digit.source, variable)
            multiples += needed if inner in (0, 1) else [1]
            if inner != 0 and digit.divisor == 1:
                step = plus(step, times(weight, inner))
                multiples += [digit.count] * digit.wraps
            else:
                others.append(weight)
                multiples += [digit.divisor] * (inner != 0)
        return step, multiples + (others if step == 1 else [])

    def text(self, spell: Spelling) -> str:
        """The index in C++. Anything but a lone digit is summed in 64 signed bits."""
        parts = []
        for digit, weight in sorted(self.terms, key=lambda term: _rank(*term)):
            part = digit.source if isinstance(digit.source, str) else digit.source.text(spell)
            if digit.divisor != 1 or digit.wraps:
                part = f"natural({part})" + (f" / {spell(digit.divisor)}" if digit.divisor != 1 else "")
                part += f" % {spell(digit.count)}" if digit.wraps else ""
            if weight != 1 or len(self.terms) > 1 or self.constant:
                part = f"int64_t({part})"
            parts.append(part if weight == 1 else f"{part} * {spell(weight)}")
        return " + ".join([*parts, *([spell(self.constant)] if self.constant or not parts else [])])


@lru_cache(REMEMBERED)
def flattened(indices: tuple[Index, ...], shape: tuple[Size, ...]) -> Index:
    total = Index()
    for index, size in zip(indices, shape, strict=True):
        total = total * size + index
    return total


@lru_cache(REMEMBERED)
def unflattened(index: Index, shape: tuple[Size, ...]) -> tuple[Index, ...]:
    indices: list[Index] = []
    for dim in reversed(range(len(shape))):
        outer = times(*shape[:dim])
        index, last = (Index(), index) if outer == 1 else index.divided(shape[dim], outer)
        indices.insert(0, Index() if shape[dim] == 1 else last)
    return tuple(indices)


def meets_all(bounds: Collection[Bound]) -> bool:
    """Whether a loop is certain to meet every combination of indices within the bounds."""

    def are_independent(one: Digit, other: Digit) -> bool:
        above = (quotient(high.divisor, times(low.divisor, low.count)) for low, high in permutations((one, other)))
        return one.source != other.source or any(above)

    digits = [digit for bound in bounds for digit, _ in bound.index.terms]
    return (
        all(isinstance(digit.source, str) for digit in digits)
        and all(are_independent(*pair) for pair in combinations(digits, 2))
        and all(bound.index.spans(bound.size) for bound in bounds)
    )


def _summed(terms: Iterable[tuple[Digit, Size]], constant: Size) -> Index:
    weights: dict[Digit, Size] = {}
    for digit, weight in terms:
        weights[digit] = plus(weights.get(digit, 0), weight)
    weights = {digit: weight for digit, weight in weights.items() if weight and digit.count != 1}
    for digit, weight in weights.items():
        if isinstance(digit.source, Index) and digit.divisor == 1 and not digit.wraps:
            del weights[digit]
            return _summed(weights.items(), constant) + digit.source * weight
    can_join = any(digit.wraps for digit in weights)
    ranked = sorted(weights, key=lambda digit: _rank(digit, weights[digit])) if can_join else []
    for low, high in permutations(ranked, 2):
        adjacent = low.wraps and low.source == high.source and high.divisor == times(low.divisor, low.count)
        if adjacent and weights[high] == times(weights[low], low.count):
            del weights[high]
            joined = Digit(low.source, low.divisor, times(low.count, high.count), high.wraps), weights.pop(low)
            return _summed([*weights.items(), joined], constant)
    return Index(frozenset(weights.items()), constant)


def _along(source: str | Index | Place | Formula, variable: str) -> tuple[Size, list[Size]]:
    if isinstance(source, str):
        return int(source == variable), []
    step, multiples = source.along(variable)
    return (0, [1]) if isinstance(source, Place) and step != 0 else (step, multiples)


def _rank(digit: Digit, weight: Size) -> tuple[object, ...]:
    """A term's key for sorting: the weightiest first, and the same in every process."""
    source = digit.source if isinstance(digit.source, str) else digit.source.text(str)
    return -abs(weight) if isinstance(weight, int) else -(1 << 64), str((weight, source, digit.divisor, digit.count))

"""The values that one turn of a loop computes. Each is made once, however often it is asked for."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.ir.loops.index import Bound, Formula, Index, Place
from autotune.ir.pointwise import HALVES, RESULT_TYPES, STORAGE_TYPES
from autotune.ir.sizes import Expression, Size

ROW, STEP = "row", "k"  # the variables of a loop with statistics: which row, and where in it
MAX_SCALARS, MAX_FORMULA_DEPTH = 8000, 4
UNKNOWN = Expression.of("unknown")  # a size of which nothing can be proved
DIFFERENCE, QUOTIENT, SQUARE, EXPONENTIAL = "{0} - {1}", "{0} / {1}", "{0} * {0}", "expf({0})"
MEAN, TOTAL, LARGEST = "{0}.mean({1})", "{0}.total()", "{0}.largest()"
DEVIATIONS, FINITE_MEAN = "{0}.squared_deviations()", "fabsf({0}) < INFINITY ? {0} : NAN"
CHOICE = "{0} ? {1} : {2}"
COLUMN_SUM = "column_sum({0})"  # of a term over all rows. It is known only after the loop.
# A sum over each run of RUN elements of a row, which neighbouring lanes merge as they store it. Warps must be whole.
RUN_SUM, RUN, WARP_OF_PACKS = "float(+{0})", 128, 256
CHECKED = "checked({0}"  # how the code of a check begins
ROUNDINGS = {f"round_to<{STORAGE_TYPES[half]}>({{0}})": half for half in sorted(HALVES)}
# By a term's function of `value - centre`, and that centre: the reducer that gives both, and the term's sum from it.
_SHARED_PASSES = {
    (EXPONENTIAL, LARGEST): ("Exponentials", "{0}.exponentials()"),
    (SQUARE, MEAN): ("Moments", DEVIATIONS),
}
# What hands one of its operands on, but for the sign, and so needs no rounding.
_SELECTION = re.compile(r"(-?((maximum|minimum|fabsf)\()*(\{\d\}|[06]\.f)\)*(, |$))+|Largest|Exponentials")
# What is NaN if any of its operands is.
_ARITHMETIC = re.compile(r"(\{\d\}|[-+*/(), \d]|\.f|r?sqrtf|maximum|divide_by_constant|(round_to|group_moment)<\w+>)+")


class UnfusableError(Exception):
    """These operations do not fit one loop."""


@dataclass(eq=False)
class Scalar:
    code: str  # a format over the operands; of a reducer, its C++ type
    operands: "tuple[Scalar | Index | Bound | Place, ...]"
    dtype: str | None  # None for a reducer
    note: str  # the operation that asked for it
    number: int
    varies: bool  # along the row
    phase: int  # how many passes along the row must end before it is known
    fits: frozenset[str] = frozenset()  # the half-precision types that hold it exactly

    @property
    def place(self) -> Place | None:
        return self.operands[0] if self.operands and isinstance(self.operands[0], Place) else None

    @property
    def sources(self) -> "list[Scalar]":
        return [operand for operand in self.operands if isinstance(operand, Scalar)]


class Loop:
    """The scalars of one loop. `step` is the index along a row, if the loop has rows.

    A loop that is given its `height`, the number of its rows, can also sum columns. One that `sums_runs` can
    store partial sums along a row.
    """

    def __init__(self, length: Size | None = None, height: Size | None = None, *, sums_runs: bool = False) -> None:
        self.height = height
        self.sums_runs = sums_runs and isinstance(length, int) and length % WARP_OF_PACKS == 0
        self.length, self.step = length, None if length is None else Index.variable(STEP, length)
        self.note = ""
        self._made: dict[tuple[Any, ...], Scalar] = {}

    def __len__(self) -> int:
        return len(self._made)

    def scalar(self, code: str, dtype: str | None, *operands: Scalar | Index | Bound | Place) -> Scalar:
        if (key := (code, dtype, operands)) not in self._made:
            if len(self._made) >= MAX_SCALARS:
                raise UnfusableError
            sources = [operand for operand in operands if isinstance(operand, Scalar)]
            varies = any(each.varies if isinstance(each, Scalar) else STEP in each.variables for each in operands)
            phase = max((source.phase + (source.dtype is None) for source in sources), default=0)
            made = Scalar(code, operands, dtype, self.note, len(self._made), varies and bool(dtype), phase)
            self._made[key], made.fits = made, _fitting_halves(made)
        return self._made[key]

    def rounded(self, scalar: Scalar, dtype: str | None) -> Scalar:
        """The scalar as a tensor of that type would hold it."""
        code = next((code for code, half in ROUNDINGS.items() if half == dtype and half not in scalar.fits), None)
        return self.scalar(code, "float32", scalar) if code else scalar

    def row(self, row: Scalar, size: Size, *, wraps: bool) -> Index:
        """The scalar as an index of a table of that size. If it `wraps`, a negative one counts from the end."""
        source = row.place or spelled_out(row)
        if wraps:
            source = Formula("({0} < 0 ? int64_t({0}) + {1} : {0})", (source, Index(constant=size)))
        return Index.variable(source, UNKNOWN)

    def statistic(self, reducer: str, result: str, dtype: str, term: Scalar) -> Scalar:
        """A term's statistic over the row. A softmax's sum and a variance share the pass of the statistic before."""
        count = self.scalar("float({0})", "float32", Index(constant=self.length or 0))
        if reducer == "Sum<float>" and term.sources and term.sources[0].code == DIFFERENCE:
            value, centre = term.sources[0].sources
            earlier = centre.sources[0] if centre.code in (MEAN, LARGEST) else None
            shared = _SHARED_PASSES.get((term.code, centre.code))
            if shared and earlier and earlier.sources == [value]:
                earlier.code, total = shared[0], self.scalar(shared[1], dtype, earlier)
                return total if result == TOTAL else self.scalar(QUOTIENT, dtype, total, count)
        return self.scalar(result, dtype, self.scalar(reducer, None, term), *[count] * (result == MEAN))


def spelled_out(row: Scalar, depth: int = MAX_FORMULA_DEPTH) -> Formula:
    """Short arithmetic on integers. Any other row has to be the output of an earlier stage."""
    if not depth or row.phase or row.dtype in ("float32", None) or row.code.startswith(CHECKED):
        raise UnfusableError
    operands = (spelled_out(each, depth - 1) if isinstance(each, Scalar) else each for each in row.operands)
    return Formula(f"{RESULT_TYPES[row.dtype or '']}({row.code})", tuple(operands))


def _fitting_halves(scalar: Scalar) -> frozenset[str]:
    if scalar.dtype == "bool" or scalar.code in ("NAN", "INFINITY", "(-INFINITY)"):
        return HALVES
    if scalar.place or scalar.code in ROUNDINGS:
        return HALVES & {scalar.place.tensor.dtype if scalar.place else ROUNDINGS[scalar.code]}
    if not scalar.operands:
        return HALVES if re.fullmatch(r"\(?-?\d\d?\.[05]f\)?", scalar.code) else frozenset()
    selects = scalar.code in (CHOICE, LARGEST) or scalar.code.startswith(CHECKED) or _SELECTION.fullmatch(scalar.code)
    return HALVES.intersection(*(each.fits for each in scalar.sources)) if selects and scalar.sources else frozenset()


def keep_infinite_means(results: Sequence[Scalar]) -> None:
    """The mean of `Moments` is NaN on a row with an infinity. Adds a plain sum wherever a result would show that.

    A norm's does not, because its variance is NaN too.
    """
    scalars = list(needed_for(results))
    for moments in (scalar for scalar in scalars if scalar.code == "Moments"):
        nan_anyway, affected = set[Scalar](), {moments}
        for scalar in scalars:
            is_nan = scalar.code == DEVIATIONS and scalar.sources == [moments]
            hands_on = scalar.dtype == "float32" and _ARITHMETIC.fullmatch(scalar.code)
            if is_nan or (hands_on and nan_anyway.intersection(scalar.sources)):
                nan_anyway.add(scalar)
            elif affected.intersection(scalar.sources) and scalar.code != FINITE_MEAN:
                affected.add(scalar)
        if affected.intersection(results):
            moments.code = "MomentsAndSum"


def stored_as(scalar: Scalar, dtype: str | None) -> Scalar:
    """The scalar without the rounding that the store does anyway."""
    return scalar.sources[0] if ROUNDINGS.get(scalar.code, "") == dtype else scalar


def needed_for(results: Iterable[Scalar], known: Iterable[Scalar] = ()) -> Iterator[Scalar]:
    """The scalars behind the results, in an order that computes them. Those behind a known one are left out."""
    found, unvisited, stops = set[Scalar](), list(results), set(known)
    while unvisited:
        if (scalar := unvisited.pop()) not in found:
            found.add(scalar)
            unvisited += [] if scalar in stops else scalar.sources
    return iter(sorted(found, key=lambda scalar: scalar.number))

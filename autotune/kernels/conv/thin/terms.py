"""A convolution's terms, laid out along K for the tensor cores with little padding.

A unit is the 16 bytes of one pixel that `ldmatrix` reads as a row: four TF32 values, or eight bfloat16 parts. A step
along K takes two units. Where the channels would leave a unit mostly empty, it holds several taps of a row, or both
parts of a value. No zero of the padding meets an input, so infinities and NaN stay within their own outputs.
"""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple, TypeVar

from autotune.fusion.space import ceil_div
from autotune.kernels.conv.layer import Axis, Layer

NO_WEIGHT, SLICE = -1, 8
SPLIT_PARTS = ((False, False), (True, False), (False, True))  # whether the input and the weight are low parts
Item = TypeVar("Item")


class Slot(NamedTuple):
    """One value of a unit, by its distance in columns from the unit's own."""

    channel: int
    column: int
    is_low: bool


class Term(NamedTuple):
    slot: Slot
    weight: int  # twice its offset among the weights of an output channel, plus 1 for a low part


class Half(NamedTuple):
    """Half a step: a unit at some distance from the position, with its weights."""

    shift: tuple[int, int, int]
    unit: tuple[Slot, ...]
    weights: tuple[int, ...]


class Step(NamedTuple):
    phase: int
    halves: tuple[Half, ...]  # two, or a last one


class Terms:
    def __init__(self, layer: Layer, is_split: bool, vec: int) -> None:
        self.layer, self.is_split, self.slots = layer, is_split, 8 if is_split else 4
        lowest = [min(itertools.chain(*axis.shifts)) for axis in layer.axes]
        self.first = (lowest[0], lowest[1], lowest[2] // vec * vec)  # the input that a patch starts with
        # The slots of a tap that fill no unit.
        left, taps = layer.inputs * (3 if is_split else 1) % self.slots, map(len, layer.axes[2].shifts)
        self.joins_taps = any(0 < ceil_div(count * left, self.slots) < count for count in taps)
        self.steps = self._steps()
        halves = [half for step in self.steps for half in step.halves]
        self.units = sorted({half.unit for half in halves})
        # Runs of channels whose units are alike, and can be made by the same code.
        self.slices = layer.inputs // SLICE if layer.inputs % SLICE == 0 else 1
        self.weights = list(dict.fromkeys(map(self.weights_of, self.steps)))
        self.fragments = cache(self._fragments)
        self.unit_reach = max(slot.column for unit in self.units for slot in unit)
        self.reach = tuple(map(max, zip(*(half.shift for half in halves), strict=True)))

    def _fragments(self, brick: tuple[int, ...]) -> int:
        """How many different fragments the products of a brick of positions read."""
        depth, height, width = (axis.step for axis in self.layer.axes)
        starts: dict[object, set[tuple[int, ...]]] = {}
        for _, (first, *others) in self.steps:
            kind = first.unit, *((it.unit, *map(operator.sub, it.shift, first.shift)) for it in others)
            starts.setdefault(kind, set()).add(first.shift)
        moves = [
            (d * depth, h * height, w * width)
            for d, h, w in itertools.product(range(brick[0]), range(brick[1]), range(0, brick[2], 2))
        ]
        return sum(
            count * len({(d + i, h + j, w + k) for d, h, w in shifts for i, j, k in moves})
            for shifts, count in Counter(map(frozenset, starts.values())).items()
        )

    def weights_of(self, step: Step) -> tuple[int, ...]:
        halves = [half.weights for half in step.halves] + [()] * (2 - len(step.halves))
        return tuple(code for half in halves for code in half + (NO_WEIGHT,) * (self.slots - len(half)))

    def _steps(self) -> list[Step]:
        """All steps, in an order that keeps those together which read the same units from neighbouring rows."""
        ranked: list[tuple[tuple[float, ...], Step]] = []
        for phase, (planes, rows, columns) in enumerate(itertools.product(*map(_taps, self.layer.axes))):
            odd: list[Half] = []
            for (kd, d), (kh, h) in itertools.product(planes, rows):
                shift = d - self.first[0], h - self.first[1]
                for rank, halves in self._row(kd * self.layer.axes[1].kernel + kh, shift, columns):
                    if len(halves) == 2:
                        ranked.append(((rank, *shift), Step(phase, tuple(halves))))
                    else:
                        odd += halves
            ranked += [((math.inf,), Step(phase, pair)) for pair in _cut(odd, 2)]
        return [step for _, step in sorted(ranked, key=lambda entry: entry[0])]

    def _row(
        self, row: int, shift: tuple[int, int], taps: Sequence[tuple[int, int]]
    ) -> Iterator[tuple[int, Sequence[Half]]]:
        """The steps of one row of the filter, each with its rank in the row."""
        layer = self.layer
        per_channel = math.prod(axis.kernel for axis in layer.axes) * (layer.outputs if layer.axes[0].transposed else 1)
        whole: list[list[Half]] = []  # for each full unit of channels, its products
        rest: list[Half] = []
        joined: list[Term] = []
        for kw, w in taps:
            at, weight = (*shift, w - self.first[2]), row * layer.axes[2].kernel + kw
            for channels in _cut(range(layer.inputs), self.slots):
                is_full = len(channels) == self.slots
                # Two channels share a word, and are split together.
                order = [
                    (channel, *parts)
                    for run in ([channels] if is_full else _cut(channels, 2))
                    for parts in (SPLIT_PARTS if self.is_split else SPLIT_PARTS[:1])
                    for channel in run
                ]
                terms = [Term(Slot(c, 0, x_low), 2 * (c * per_channel + weight) + low) for c, x_low, low in order]
                units = _cut(terms, self.slots)
                if self.joins_taps and len(units[-1]) < self.slots:
                    joined += [Term(slot._replace(column=at[2]), code) for slot, code in units.pop()]
                if is_full:
                    whole.append([_half(at, unit) for unit in units])
                else:
                    rest += [_half(at, unit) for unit in units]
        rest += [_half((*shift, 0), unit) for unit in _cut(joined, self.slots)]
        if len(whole) % 2:
            rest = whole.pop() + rest
        for rank, (one, other) in enumerate(_cut(whole, 2)):
            yield from ((rank, pair) for pair in zip(one, other, strict=True))
        yield from enumerate(_cut(rest, 2), len(whole) // 2)


terms_of = lru_cache(maxsize=16)(Terms)


def _half(shift: tuple[int, int, int], terms: Sequence[Term]) -> Half:
    return Half(shift, tuple(term.slot for term in terms), tuple(term.weight for term in terms))


def _taps(axis: Axis) -> list[list[tuple[int, int]]]:
    """For each phase, its taps with their distances from the position, the leftmost first."""
    reaches = [tap * axis.dilation - axis.pad for tap in range(axis.kernel)]
    taps = (
        [tap for tap, reach in enumerate(reaches) if (phase - reach) % axis.phases == 0] for phase in range(axis.phases)
    )
    return [sorted(zip(*pair, strict=True), key=lambda tap: tap[1]) for pair in zip(taps, axis.shifts, strict=True)]


def _cut(items: Sequence[Item], size: int) -> list[tuple[Item, ...]]:
    return [tuple(items[first : first + size]) for first in range(0, len(items), size)]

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
Item = TypeVar("Item")


class Slot(NamedTuple):
    """One value of a unit, by its distance in columns from the unit's own."""

    channel: int
    column: int
    is_low: bool


class Term(NamedTuple):
    channel: int
    column: int
    weight: int  # its offset among the weights of an output channel


class Half(NamedTuple):
    """Half a step: a unit at some distance from the position, and its weights as `2 * offset + is_low`."""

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
        taps = [len(shifts) for shifts in layer.axes[2].shifts]
        apart = sum(count * self._halves(layer.inputs) for count in taps)
        self.joins_taps = sum(self._halves(count * layer.inputs) for count in taps) < apart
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

    def _halves(self, terms: int) -> int:
        return ceil_div(terms * (3 if self.is_split else 1), self.slots)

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
        whole: list[list[Half]] = []  # for each full unit of terms, its products
        rest: list[Half] = []
        for run in [taps] if self.joins_taps and taps else _cut(taps, 1):
            column = 0 if self.joins_taps else run[0][1] - self.first[2]
            terms = [
                Term(channel, w - self.first[2] - column, channel * per_channel + row * layer.axes[2].kernel + kw)
                for kw, w in run
                for channel in range(layer.inputs)
            ]
            for group in _cut(terms, self.slots):
                halves = self._products(group, (*shift, column))
                if len(group) == self.slots:
                    whole.append(halves)
                else:
                    rest += halves
        if len(whole) % 2:
            rest = whole.pop() + rest
        for rank, (one, other) in enumerate(_cut(whole, 2)):
            yield from ((rank, pair) for pair in zip(one, other, strict=True))
        yield from enumerate(_cut(rest, 2), len(whole) // 2)

    def _products(self, terms: Sequence[Term], shift: tuple[int, int, int]) -> list[Half]:
        parts = [(False, False), (True, False), (False, True)] if self.is_split else [(False, False)]
        slots = [(Slot(it.channel, it.column, x_low), 2 * it.weight + low) for x_low, low in parts for it in terms]
        return [Half(shift, *map(tuple, zip(*unit, strict=True))) for unit in _cut(slots, self.slots)]


terms_of = lru_cache(maxsize=16)(Terms)


def _taps(axis: Axis) -> list[list[tuple[int, int]]]:
    """For each phase, its taps with their distances from the position, the leftmost first."""
    reaches = [tap * axis.dilation - axis.pad for tap in range(axis.kernel)]
    taps = (
        [tap for tap, reach in enumerate(reaches) if (phase - reach) % axis.phases == 0] for phase in range(axis.phases)
    )
    return [sorted(zip(*pair, strict=True), key=lambda tap: tap[1]) for pair in zip(taps, axis.shifts, strict=True)]


def _cut(items: Sequence[Item], size: int) -> list[tuple[Item, ...]]:
    return [tuple(items[first : first + size]) for first in range(0, len(items), size)]

"""A convolution's geometry, as axis.cuh sees it."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from autotune.fusion.space import ceil_div, round_up


class Reach(NamedTuple):
    """What a patch holds along one axis."""

    first: int
    extent: int
    span: int


@dataclass(frozen=True)
class Axis:
    transposed: bool
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0  # before the first element
    outputs: int = 1  # at the largest sizes

    @cached_property
    def phases(self) -> int:
        return self.stride if self.transposed else 1

    @cached_property
    def step(self) -> int:
        return 1 if self.transposed else self.stride

    @cached_property
    def positions(self) -> int:
        return max(1, ceil_div(self.outputs, self.phases))

    @cached_property
    def shifts(self) -> list[list[int]]:
        """The distances from a position to the inputs that its taps read, for each phase."""
        reaches = [tap * self.dilation - self.pad for tap in range(self.kernel)]
        if not self.transposed:
            return [reaches]
        return [
            [(phase - reach) // self.stride for reach in reaches if (phase - reach) % self.stride == 0]
            for phase in range(self.stride)
        ]

    @cached_property
    def _farthest(self) -> tuple[int, int]:
        return min(itertools.chain(*self.shifts)), max(itertools.chain(*self.shifts))

    def reach(self, positions: int, vec: int = 1) -> Reach:
        lowest, highest = self._farthest
        first, run = lowest // vec * vec, (positions - 1) * self.step + 1
        span = round_up(lowest - first + run, vec)
        if self.phases == 1 and self.dilation > span and self.dilation % vec == 0:
            return Reach(first, self.kernel * span, span)
        return Reach(first, round_up(highest - first + run, vec), 0)


@dataclass(frozen=True)
class Layer:
    axes: tuple[Axis, ...]  # depth, height and width
    images: int
    groups: int
    inputs: int  # channels of one group
    outputs: int
    alignment: int = 1  # elements of a row of the input that are always aligned neighbours: 1, 2 or 4

    @cached_property
    def taps(self) -> list[int]:
        """The number of taps of each phase, the last axis running fastest."""
        return [math.prod(map(len, phase)) for phase in itertools.product(*(axis.shifts for axis in self.axes))]

    @cached_property
    def input_bytes(self) -> int:
        """Roughly the size of the input."""
        return 4 * self.images * self.groups * self.inputs * math.prod(axis.positions * axis.step for axis in self.axes)

    def box_phases(self, phase_axes: int) -> tuple[int, ...]:
        return (1,) * (3 - phase_axes) + tuple(axis.phases for axis in self.axes[3 - phase_axes :])

    def phase_sets(self, phase_axes: int) -> list[list[int]]:
        """The taps of the phases that share a box."""
        together = math.prod(self.box_phases(phase_axes))
        return [self.taps[first : first + together] for first in range(0, len(self.taps), together)]

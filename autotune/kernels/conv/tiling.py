"""What follows from a configuration: its box, and what it takes of an SM."""

import math
import operator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from autotune.fusion.epilogue import tile_bytes
from autotune.fusion.space import REGISTERS_PER_SM, THREADS_PER_SM, ceil_div, round_up
from autotune.kernels.conv.layer import Layer, Reach

STEP_K, TILE_K, ROW_BYTES = 16, 32, 128
RESERVED_BYTES = 1024
FEWEST_STAGES, MOST_STAGES, SMALL_WEIGHTS = 3, 8, 32 << 10


@dataclass(frozen=True)
class Tiling:
    layer: Layer
    sides: tuple[int, ...]  # of the box, in positions
    phase_axes: int
    oc_tile: int
    warps: int
    m_tiles: int
    chunk: int
    boxes: int

    @cached_property
    def box(self) -> tuple[int, ...]:
        """The box's sides, in pixels of the output."""
        return tuple(map(operator.mul, self.sides, self.layer.box_phases(self.phase_axes)))

    @cached_property
    def gaps(self) -> tuple[int, ...]:
        """The distances between the box's planes, and between its rows."""
        return tuple(
            axis.phases * side // size
            for axis, side, size in zip(self.layer.axes[:2], self.sides, self.box, strict=False)
        )

    @property
    def spans_rows(self) -> bool:
        return self.sides[2] >= self.layer.axes[2].positions

    @property
    def input_run(self) -> int:
        """About how many floats of a patch are neighbours in global memory."""
        return self.sides[2] * self.layer.axes[2].step * (self.sides[1] if self.spans_rows else 1)

    @property
    def output_run(self) -> int:
        return self.box[2] * (self.box[1] if self.spans_rows and self.gaps[1] == 1 else 1)

    @cached_property
    def vec(self) -> int:
        """The elements that one copy moves: rows and patches must start at multiples of it."""
        between_patches = 0 if self.spans_rows else self.sides[2] * self.layer.axes[2].step
        return math.gcd(self.layer.alignment, between_patches)

    @cached_property
    def reaches(self) -> list[Reach]:
        return [
            axis.reach(side, vec) for axis, side, vec in zip(self.layer.axes, self.sides, (1, 1, self.vec), strict=True)
        ]

    @cached_property
    def patch_words(self) -> int:
        """The size of one channel of a patch."""
        return math.prod(reach.extent for reach in self.reaches)

    @cached_property
    def pitch(self) -> int:
        """The distance between a patch's channels. Of three, one is read at two taps and needs over eight banks."""
        skew, period = (12, 32) if self.chunk == 3 else (8, 16)
        return round_up(self.patch_words - skew, period) + skew

    @cached_property
    def chunks(self) -> int:
        return ceil_div(self.layer.inputs, self.chunk)

    @cached_property
    def steps(self) -> list[list[int]]:
        """The steps along k of one chunk, for each phase of each set."""
        sets = self.layer.phase_sets(self.phase_axes)
        return [[ceil_div(self.chunk * taps, STEP_K) for taps in phases] for phases in sets]

    @cached_property
    def k_tiles(self) -> list[int]:
        """The k-tiles of one chunk, for each set of phases."""
        return [sum(ceil_div(steps, 2) for steps in phases) for phases in self.steps]

    @cached_property
    def sums(self) -> int:
        """The number of a thread's accumulators."""
        phases = max(sum(map(bool, phases)) for phases in self.steps)
        return phases * self.m_tiles * self.oc_tile // 2

    @cached_property
    def registers(self) -> int:
        return self.sums + 18 * self.m_tiles + 28

    def stages(self, blocks: int, shared_bytes: int) -> int:
        """The k-tiles of weights in shared memory, with that many blocks an SM. 0 where they do not fit."""
        threads = 32 * self.warps * blocks
        if threads > THREADS_PER_SM or self.registers > min(255, REGISTERS_PER_SM // threads // 8 * 8):
            return 0
        offsets = 4 * max(self.k_tiles) * (TILE_K if self.chunk % STEP_K else 2)
        room = (shared_bytes + RESERVED_BYTES) // blocks // 128 * 128 - RESERVED_BYTES - offsets - 16 * MOST_STAGES - 32
        tile, patches = tile_bytes(self.box, self.oc_tile), 4 * min(2, self.chunks) * (self.chunk * self.pitch + 4)
        k_tile, needed = self.oc_tile * ROW_BYTES, self.chunks * max(self.k_tiles)
        fitting = (room - patches - tile * (self.boxes > 1)) // k_tile if tile <= room else 0
        if needed <= fitting and (self.boxes > 1 or needed * k_tile <= SMALL_WEIGHTS or needed <= MOST_STAGES):
            return needed
        return min(fitting, MOST_STAGES) if fitting >= FEWEST_STAGES else 0

    def variables(self, blocks: int, shared_bytes: int) -> dict[str, Any]:
        places = self.patch_words // self.vec
        bundles = [size for size in range(1, 9) if self.chunk % size == 0]
        together = [number >= 3 - self.phase_axes for number in range(3)]
        return {
            "axis_arguments": [
                (axis.kernel, axis.stride, axis.dilation, axis.pad, *box, *reach)
                for axis, *box, reach in zip(self.layer.axes, self.sides, together, self.reaches, strict=True)
            ],
            "vec": self.vec,
            # An address costs about as many instructions as eight copies.
            "bundle": min(
                bundles, key=lambda size: ceil_div(places * self.chunk // size, 32 * self.warps) * (8 + size)
            ),
            "pitch": self.pitch,
            "chunk_k_tiles": max(self.k_tiles),
            "pads_k": any(self.chunk * taps % STEP_K for taps in self.layer.taps),
            "stages": self.stages(blocks, shared_bytes),
        }


def best_sides(layer: Layer, rows: int, columns: int, multiple: tuple[int, ...]) -> tuple[int, ...] | None:
    """The box of at most `rows` positions that covers an image with the least waste and halo."""
    depth, height, width = layer.axes
    unit_d, unit_h, unit_w = (
        side // math.gcd(side, axis.phases) for side, axis in zip(multiple, layer.axes, strict=True)
    )
    lines, found = rows // columns, []
    for deep in range(unit_d, min(lines // unit_h, round_up(depth.positions, unit_d)) + 1, unit_d):
        down = ceil_div(height.positions, lines // deep // unit_h * unit_h)
        high = round_up(ceil_div(height.positions, down), unit_h)
        patch = depth.reach(deep).extent * height.reach(high).extent * width.reach(columns).extent
        products = rows * sum(layer.taps) / len(layer.taps)
        found.append((ceil_div(depth.positions, deep) * down * (products + 2 * patch), (deep, high, columns)))
    return min(found)[1] if found and columns % unit_w == 0 else None

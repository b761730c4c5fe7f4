"""What follows from a configuration of the flat kernel: its patch, what it takes of an SM, and its estimated time."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

from autotune.fusion.epilogue import BYTES_PER_MS
from autotune.fusion.space import REGISTERS_PER_SM, SMS, Target, ceil_div, round_up
from autotune.kernels.conv.estimate import CLOCKS_PER_MS, L2_BYTES, LAUNCH_MS, moving_ms
from autotune.kernels.conv.layer import Axis, Layer
from autotune.kernels.conv.tiling import RESERVED_BYTES

SHARED_BYTES_AN_SM = Target.shared_bytes + RESERVED_BYTES
CLUSTER_GROUPS = (18, 18, 16, 16, 16, 16, 16, 8)  # the SMs of an H100 that can form clusters of more than two
MOST_BOX_WORDS = 256
MOST_STEPS, MOST_STAGED = 50, 64  # of a chunk, which is unrolled; and a thread's registers for a patch


@dataclass(frozen=True)
class FlatLayer:
    layer: Layer
    sizes: tuple[int, ...]  # the input's height and width
    image_stride: int
    has_norm: bool
    has_input_norm: bool

    @cached_property
    def pitches(self) -> tuple[int, ...]:
        return tuple(map(_pitch, self.layer.axes[1:], self.sizes))

    @cached_property
    def taps(self) -> int:
        return max(self.layer.taps)

    @cached_property
    def pixels(self) -> int:
        return math.prod(axis.outputs for axis in self.layer.axes)

    @cached_property
    def positions(self) -> int:
        return self.layer.images * math.prod(self.pitches)

    @cached_property
    def vec(self) -> int:
        axes = zip(self.layer.axes[1:], self.sizes, strict=True)
        is_pointwise = all(axis.kernel == axis.stride == 1 and axis.outputs == size for axis, size in axes)
        return math.gcd(self.pixels, 4) if is_pointwise else 1

    @cached_property
    def lines(self) -> int:
        return math.prod(map(_phases, self.layer.axes))

    @cached_property
    def halo(self) -> int:
        return _reach(self.layer.axes[1]) * self.pitches[1] + _reach(self.layer.axes[2])

    @cached_property
    def output_bytes(self) -> int:
        return 4 * self.layer.images * self.layer.groups * self.layer.outputs * self.pixels

    @property
    def is_large(self) -> bool:
        """Whether BatchNorm's moments are worth a launch that merges them once, and not in each block."""
        return self.output_bytes > L2_BYTES / 2

    @property
    def norm_choices(self) -> tuple[str, ...]:
        return ("store", "recompute") if self.has_norm else ("",)


class FlatTiling:
    def __init__(self, flat: FlatLayer, warpgroups: int, positions: int, chunk: int, split: int) -> None:
        self.flat, self.layer = flat, flat.layer
        self.warpgroups, self.positions, self.chunk, self.split = warpgroups, positions, chunk, split
        self.rows, self.chunks = min(64 * warpgroups, self.layer.outputs), ceil_div(self.layer.inputs, max(1, chunk))
        self.steps, self.slots = chunk // 8 * flat.taps, flat.lines * (positions + flat.halo)

    @property
    def is_valid(self) -> bool:
        is_whole = self.positions % 32 == 0 and self.chunk % 8 == 0 and min(self.warpgroups, self.steps) >= 1
        if not is_whole or not 32 <= self.positions <= 256 or not 1 <= self.split <= min(16, self.chunks):
            return False
        # The offsets within a patch have 32 bits.
        images = (self.positions + self.flat.halo) // math.prod(self.flat.pitches) + 2
        return images * self.flat.image_stride + self.chunk * math.prod(self.flat.sizes) < 1 << 31

    @property
    def is_worthwhile(self) -> bool:
        if self.steps > MOST_STEPS or 64 * (self.warpgroups - 1) >= self.layer.outputs:
            return False
        is_filled = self.chunk < self.layer.inputs + 16 and self.positions < self.flat.positions + 32
        is_split_needed = self.split == 1 or self.tiles * self.split <= 4 * SMS
        return is_filled and is_split_needed and self.staged <= MOST_STAGED and self.is_valid

    @property
    def tiles(self) -> int:
        channel_tiles = self.layer.groups * ceil_div(self.layer.outputs, self.rows)
        return channel_tiles * max(1, ceil_div(self.flat.positions, self.positions))

    @property
    def most_blocks(self) -> int:
        """The blocks of the SM that has most."""
        groups = [sms for sms in CLUSTER_GROUPS if sms >= self.split] if self.split > 2 else [SMS]
        counts = itertools.count(ceil_div(self.tiles * self.split, SMS))
        return next(count for count in counts if sum(sms * count // self.split for sms in groups) >= self.tiles)

    @property
    def box_octets(self) -> int:
        """The octets of input channels in one box of weights."""
        most = (MOST_BOX_WORDS - 4) // (8 * self.flat.taps)
        return max(count for count in range(1, most + 1) if self.chunk // 8 % count == 0)

    @property
    def staged(self) -> int:
        """The values of a patch that a thread holds."""
        return 8 * self.flat.vec * ceil_div(self.chunk // 8 * self.slots // self.flat.vec, 128 * self.warpgroups)

    @property
    def shared_bytes(self) -> int:
        """As `Shared` of kernel.cu.j2 adds up."""
        flat, turns = self.flat, ceil_div(self.chunks, self.split)
        box = round_up(self.rows * (8 * self.box_octets * flat.taps + 4), 32)
        operands = 4 * min(2, turns) * (self.chunk * self.slots + self.chunk // 8 // self.box_octets * box)
        operands += 16 * turns * self.chunk * flat.has_input_norm
        sums = 4 * self.rows * (self.positions + (4 if flat.vec == 4 else 8 * flat.vec))
        return max(operands, sums) + 16 * self.rows * flat.has_norm + 16

    @property
    def blocks_an_sm(self) -> int:
        # A single chunk's patch has left the registers before there are sums.
        sums, staged = self.positions // 2 + 24, self.staged + self.staged // 8 // self.flat.vec
        registers = round_up(22 + (sums + staged if self.chunks > self.split else max(sums + 8, staged)), 8)
        by_registers = REGISTERS_PER_SM // (128 * self.warpgroups * registers) if registers <= 256 else 0
        return min(by_registers, SHARED_BYTES_AN_SM // (round_up(self.shared_bytes, 128) + RESERVED_BYTES))

    def ms(self, blocks: int, norm: str, *, is_split: bool) -> float:
        """The stage's time, but for the statistics of a norm before it."""
        read, written = self.layer.input_bytes, self.flat.output_bytes
        if norm == "recompute":
            runs = self._run_ms(blocks, read, is_split) + self._run_ms(blocks, read + written, is_split)
            return runs + 2 * LAUNCH_MS
        return self._run_ms(blocks, read + written, is_split) + (LAUNCH_MS + moving_ms(2 * written) if norm else 0)

    def _run_ms(self, blocks: int, moved: int, is_split: bool) -> float:
        """One launch. A block's chain of waits, and what an SM's blocks ask of its units, overlap in part.

        The weights are clocks, or bytes a clock, and are fitted to some 280 timings of 46 layers on an H100.
        """
        flat, most, split = self.flat, self.most_blocks, self.split
        turns, together = ceil_div(self.chunks, split), min(blocks, most)
        weights, patch = 4 * self.chunk * self.rows * flat.taps, 4 * self.chunk * self.slots
        tensor = 0.93 * self.steps * self.warpgroups * self.positions / 2 * (1 + is_split) + patch / 91
        readers = min(ceil_div(flat.positions, self.positions), SMS)  # of the same weights, at the same time
        fetch = weights / 53 * (1 + 0.003 * readers) + patch / 150
        staging = self.staged * (13 + 26 * flat.has_input_norm)
        sums = 4 * self.rows * self.positions
        leaving = sums / split / 23 + sums * (split - 1) / split / 9.6
        passes = ceil_div(self.rows, split * 4 * self.warpgroups * flat.vec)

        alone = 2200 + turns * (400 + staging + 68 * self.steps + 0.11 * tensor + fetch)
        alone += sums / 43 + 210 * passes + leaving + 220 * (split > 1) + 15 * (split - 1)
        neighbour = 0.45 * (fetch + leaving) + self.warpgroups * (2700 + 11 * turns * self.steps)
        waves = ceil_div(most, together) if most <= 2 * together else most / together
        chain = alone * waves + (together - 1) * neighbour
        traffic = self.tiles * self.chunks * (weights + patch) / SMS / 28 + most * leaving
        memory = moved / BYTES_PER_MS * CLOCKS_PER_MS * (moved > L2_BYTES)
        parts = chain, most * self.chunks / split * tensor, traffic, memory
        return float(sum(part**3 for part in parts) ** (1 / 3) / CLOCKS_PER_MS)


def _phases(axis: Axis) -> int:
    return min(axis.stride, (axis.kernel - 1) * axis.dilation + 1)


def _reach(axis: Axis) -> int:
    return (axis.kernel - 1) * axis.dilation // axis.stride


def _pitch(axis: Axis, size: int) -> int:
    """The positions along an axis. The zeros at its start also serve as those at the end of the line before."""
    needed, zeros = axis.outputs + _reach(axis), max(0, (axis.pad - _phases(axis)) // axis.stride + 1)
    return min(needed, max(axis.outputs, needed - zeros, ceil_div(size + axis.pad, axis.stride)))

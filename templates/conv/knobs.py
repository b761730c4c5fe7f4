"""The knobs of a layer, with the defaults that the estimate likes best."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any

from autotune.plan.space import Knob, Space, Target, Variant, ceil_div, round_up
from autotune.plan.tails import Needs, Tail

from .estimate import estimate_ms
from .layer import Layer
from .tiling import Tiling, best_sides

ARITHMETICS = ("float32", "split_bf16", "tf32_away", "tf32_even")
MIN_BLOCKS = (1, 2, 3, 4, 6)
MOST_ROWS, MOST_PHASES = 1024, 64


@dataclass(frozen=True)
class Tilings:
    """Those of a layer that meet the needs of a tail."""

    layer: Layer
    needs: Needs

    @cached_property
    def values(self) -> dict[str, tuple[int, ...]]:
        """Of the knobs that shape a tiling."""
        return {
            "TILE_OC": self._channel_tiles(),
            "WARPS": (4, 8, 12, 16),
            "M_TILES": (1, 2, 4),
            "COLUMNS": self._columns(),
            "CHUNK": self._chunks(),
            "BOXES": (1, 4, 16),
            "PHASE_AXES": self._phase_axes(),
        }

    def of(self, knobs: Mapping[str, Any]) -> Tiling | None:
        return _tiling(self, *(knobs[name] for name in self.values))

    def fitting(self, shared_bytes: int) -> Iterator[tuple[dict[str, int], Tiling, int]]:
        """Each with as many blocks an SM as fit, and its stages."""
        for point in itertools.product(*self.values.values()):
            if tiling := _tiling(self, *point):
                for blocks in reversed(MIN_BLOCKS):
                    if stages := tiling.stages(blocks, shared_bytes):
                        yield dict(zip(self.values, point, strict=True), MIN_BLOCKS=blocks), tiling, stages
                        break

    def _channel_tiles(self) -> tuple[int, ...]:
        outputs = self.layer.outputs
        if self.needs.all_channels:
            return (round_up(outputs, 8),) if outputs <= 256 else ()
        sizes = {round_up(ceil_div(outputs, ceil_div(outputs, most)), 8) for most in (8, 16, 32, 64, 128)}
        return tuple(sorted(sizes)[0 if len(self.layer.taps) > 4 else -3 :])

    def _columns(self) -> tuple[int, ...]:
        width = self.layer.axes[2]
        unit = self.needs.multiple[2] // math.gcd(self.needs.multiple[2], width.phases)
        whole = {round_up(width.positions, unit), round_up(width.positions, math.lcm(unit, 4))}
        parts = {round_up(ceil_div(width.positions, count), math.lcm(unit, 4)) for count in (2, 3)}
        powers = {round_up(8 << power, unit) for power in range(8) if 8 << power < width.positions}
        sizes = whole if self.needs.whole_rows else whole | parts | powers
        return tuple(sorted(size for size in sizes if size <= MOST_ROWS))

    def _chunks(self) -> tuple[int, ...]:
        inputs, taps = self.layer.inputs, max(self.layer.taps)
        sizes = {size for size in (4, 8, 16, 32, 64) if size < inputs} | ({inputs} if inputs <= 64 else set())
        worthwhile = {size for size in sizes if size * taps >= 32} or {max(sizes)}
        return tuple(sorted(worthwhile | ({1} if taps > 100 else set())))

    def _phase_axes(self) -> tuple[int, ...]:
        """A pooling window needs all the phases of its axis in one box."""
        fewest = 3 if self.needs.multiple[0] > 1 else 2 if self.needs.multiple[1] > 1 else 1
        distinct = {math.prod(self.layer.box_phases(axes)): axes for axes in range(3, fewest - 1, -1)}
        return tuple(sorted(axes for phases, axes in distinct.items() if phases <= MOST_PHASES))


@lru_cache(maxsize=1 << 15)
def _tiling(
    tilings: Tilings, tile_oc: int, warps: int, m_tiles: int, columns: int, chunk: int, boxes: int, phase_axes: int
) -> Tiling | None:
    layer, needs, rows = tilings.layer, tilings.needs, 16 * warps * m_tiles
    if m_tiles * tile_oc > 384 or columns > rows or min(chunk, boxes, columns) < 1 or tile_oc % 8 or warps % 4:
        return None
    sides = best_sides(layer, rows, columns, needs.multiple)
    if not sides or (2 * math.prod(sides) <= rows and rows > 64):
        return None
    return Tiling(layer, sides, phase_axes, tile_oc, warps, m_tiles, chunk, boxes)


@cache
def has_any(tilings: Tilings) -> bool:
    return any(tilings.fitting(Target.shared_bytes))


def ranked(tilings: Tilings, tail: Tail, shared_bytes: int, *, split: bool) -> list[tuple[float, dict[str, int]]]:
    """Estimated times with their knobs, the best first."""
    store_ms = cache(tail.store_ms)
    times = [
        (
            estimate_ms(tiling, knobs["MIN_BLOCKS"], stages, split=split, store_ms=store_ms(tiling.box, tiling.gaps)),
            knobs,
        )
        for knobs, tiling, stages in tilings.fitting(shared_bytes)
    ]
    return sorted(times, key=lambda entry: entry[0])


def space_for(layer: Layer, tail: Tail, target: Target) -> Space:
    tilings = Tilings(layer, tail.needs)
    tf32 = target.reference_arithmetic if target.reference_arithmetic != "float32" else None
    on_tensor_cores = [name for name in (tf32, target.split and "split_bf16") if name and target.capability >= 80]
    best = ranked(tilings, tail, target.shared_bytes, split=not tf32)

    def variant(name: str, engines: tuple[str, ...], arithmetics: list[Any], boxes: tuple[int, ...]) -> Variant:
        def allows(knobs: Mapping[str, Any]) -> bool:
            if knobs["ARITHMETIC"] not in arithmetics or (knobs["ENGINE"] == "wgmma" and target.capability != 90):
                return False
            tiling = tilings.of(knobs)
            fits = tiling and tiling.stages(knobs["MIN_BLOCKS"], min(knobs["SHARED_KB"] << 10, target.shared_bytes))
            return bool(tiling and fits and tail.allows(tiling.box, tiling.tile_oc, tiling.gaps))

        values = tilings.values | {"BOXES": boxes, "MIN_BLOCKS": MIN_BLOCKS}
        start = next((knobs for _, knobs in best if knobs["BOXES"] in boxes), None)
        if not start or not arithmetics:
            return Variant((Knob("VARIANT", (name,), name),), lambda knobs: False)
        tiling = tilings.of(start)
        assert tiling
        stages = tiling.stages(start["MIN_BLOCKS"], target.shared_bytes)
        producer_ms = estimate_ms(tiling, start["MIN_BLOCKS"], stages, split=not tf32, store_ms=0)
        knobs = (
            Knob("VARIANT", (name,), name),
            Knob("ENGINE", engines, engines[0]),
            Knob("ARITHMETIC", tuple(arithmetics), arithmetics[0]),
            *(Knob(knob, options, start[knob]) for knob, options in values.items()),
            Knob("SHARED_KB", (target.shared_bytes >> 10,), target.shared_bytes >> 10),
            *tail.knobs(producer_ms),
        )
        return Variant(knobs, allows)

    engines = ("wgmma", "mma") if target.capability == 90 else ("mma",)
    single, series = (
        variant("single", engines, on_tensor_cores, (1,)),
        variant("series", engines, on_tensor_cores, (4, 16)),
    )
    plain = variant("plain", ("fma",), [name for name in (tf32, "float32") if name], (1,))
    return Space((series, single, plain) if best and best[0][1]["BOXES"] > 1 else (single, series, plain))

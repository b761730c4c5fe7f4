"""The knobs of the implicit GEMM, with the defaults that the estimate likes best."""

import itertools
import math
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple

from autotune.fusion.epilogue import Epilogue, Needs
from autotune.fusion.space import Knob, Target, Variant, ceil_div, round_up
from autotune.kernels.conv.estimate import Load, load_of
from autotune.kernels.conv.layer import Layer
from autotune.kernels.conv.tiling import Tiling, best_sides

MIN_BLOCKS = (1, 2, 3, 4, 6)
MOST_ROWS, MOST_PHASES, MOST_SUMS = 1024, 64, 192
MOST_VALUES = {"COLUMNS": 5, "CHUNK": 4}  # of all that a layer offers, the most promising
FAVOURITES, SHORTLIST, UNLIKENESS = 4, 200, 0.05  # each knob that differs is worth so much of the time


class Option(NamedTuple):
    knobs: dict[str, int]
    tiling: Tiling
    load: Load


class Tilings:
    """The tilings of a layer that meet the needs of an epilogue."""

    def __init__(self, layer: Layer, needs: Needs) -> None:
        self.layer, self.needs = layer, needs
        self.values = {
            "OC_TILE": self._channel_tiles(),
            "WARPS": (4, 8, 12, 16),
            "M_TILES": (1, 2, 4),
            "COLUMNS": self._columns(),
            "CHUNK": self._chunks(),
            "BOXES": (1, 4),  # longer series are left to the search
            "PHASE_AXES": self._phase_axes(),
        }
        self._sides = cache(lambda rows, columns: best_sides(layer, rows, columns, needs.multiple))
        self._at, self.options = cache(self._tiling), cache(self._options)

    def of(self, knobs: Mapping[str, Any]) -> Tiling | None:
        return self._at(*(knobs[name] for name in self.values))

    def has_any(self, shared_bytes: int = Target.shared_bytes) -> bool:
        tilings = itertools.starmap(self._at, itertools.product(*self.values.values()))
        return any(tiling and tiling.stages(1, shared_bytes) for tiling in tilings)

    def least_ms(self) -> float:
        """The best tiling's estimated time, without stores and before the arithmetic is known."""
        return min(option.load.ms(split=False, store_ms=0) for option in self.options(Target.shared_bytes))

    def _options(self, shared_bytes: int) -> list[Option]:
        """Each tiling with as many blocks an SM as fit."""
        options = []
        for point in itertools.product(*self.values.values()):
            if tiling := self._at(*point):
                for blocks in reversed(MIN_BLOCKS):
                    if stages := tiling.stages(blocks, shared_bytes):
                        knobs = dict(zip(self.values, point, strict=True), MIN_BLOCKS=blocks)
                        options.append(Option(knobs, tiling, load_of(tiling, blocks, stages)))
                        break
        return options

    def _tiling(
        self, oc_tile: int, warps: int, m_tiles: int, columns: int, chunk: int, boxes: int, phase_axes: int
    ) -> Tiling | None:
        rows = 16 * warps * m_tiles
        if min(oc_tile, rows, columns, chunk, boxes) < 1 or oc_tile % 8 or warps % 4 or phase_axes not in (1, 2, 3):
            return None
        sides = self._sides(rows, columns)
        if not sides or m_tiles * oc_tile // 2 > MOST_SUMS or (2 * math.prod(sides) <= rows and rows > 64):
            return None
        return Tiling(self.layer, sides, phase_axes, oc_tile, warps, m_tiles, chunk, boxes)

    def _channel_tiles(self) -> tuple[int, ...]:
        outputs = self.layer.outputs
        if self.needs.all_channels:
            return (round_up(outputs, 8),) if outputs <= 256 else ()
        sizes = {round_up(ceil_div(outputs, ceil_div(outputs, most)), 8) for most in (8, 16, 32, 64, 128)}
        return tuple(sorted(sizes)[-4 if len(self.layer.taps) > 4 else -3 :])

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
        """The values of PHASE_AXES. A pooling window needs all the phases of its axis in one box."""
        fewest = 3 if self.needs.multiple[0] > 1 else 2 if self.needs.multiple[1] > 1 else 1
        distinct = {math.prod(self.layer.box_phases(axes)): axes for axes in range(3, fewest - 1, -1)}
        return tuple(sorted(axes for phases, axes in distinct.items() if phases <= MOST_PHASES))


tilings_of = lru_cache(maxsize=16)(Tilings)


def engines_of(target: Target) -> list[str]:
    """The target's engines, the fastest first. All need sm_80's asynchronous copies."""
    return [*["wgmma"] * (target.capability == 90), "mma", "fma"] if target.capability >= 80 else []


def gemm_variants(layer: Layer, epilogue: Epilogue, target: Target, dtype: str) -> tuple[Variant, ...]:
    tilings, shared_kb = tilings_of(layer, epilogue.needs), target.shared_bytes >> 10
    is_half = dtype != "float32"
    unsplit = [dtype] if is_half else [target.reference_arithmetic] * (target.reference_arithmetic != "float32")
    store_ms = cache(epilogue.store_ms)
    rated = (
        (option.load.ms(split=not unsplit, store_ms=store_ms(option.tiling.box, option.tiling.gaps)), option)
        for option in tilings.options(shared_kb << 10)
    )
    ranked = sorted(rated, key=lambda entry: entry[0])
    favourites = _favourites(ranked)
    promising = [*favourites, *(option for _, option in ranked)]

    def variant(name: str, engines: list[str], arithmetics: list[str], boxes: tuple[int, ...]) -> Variant:
        def allows(knobs: Mapping[str, Any]) -> bool:
            if knobs["ENGINE"] not in engines or knobs["ARITHMETIC"] not in arithmetics:
                return False
            if any(knobs[knob.name] not in knob.values for knob in epilogue.knobs(0)):
                return False
            tiling = tilings.of(knobs)
            if not tiling or not knobs["SHARED_KB"] <= shared_kb or knobs["MIN_BLOCKS"] < 1:
                return False
            fits = tiling.stages(knobs["MIN_BLOCKS"], knobs["SHARED_KB"] << 10)
            return bool(fits and epilogue.allows(tiling.box, tiling.oc_tile, tiling.gaps))

        label = Knob("VARIANT", (name,), name)
        fitting = [option for option in promising if option.knobs["BOXES"] in boxes]
        if not fitting or not arithmetics or not engines_of(target):
            return Variant((label,), lambda knobs: False)
        values = tilings.values | {"BOXES": boxes, "MIN_BLOCKS": MIN_BLOCKS}
        for knob, most in MOST_VALUES.items():
            values[knob] = tuple(sorted(list(dict.fromkeys(option.knobs[knob] for option in fitting))[:most]))
        knobs = (
            label,
            Knob("ENGINE", tuple(engines), engines[0]),
            Knob("ARITHMETIC", tuple(arithmetics), arithmetics[0]),
            *(Knob(knob, options, fitting[0].knobs[knob]) for knob, options in values.items()),
            Knob("SHARED_KB", (shared_kb,), shared_kb),
            *epilogue.knobs(fitting[0].load.ms(split=not unsplit, store_ms=0)),
        )
        runners_up = [option.knobs for option in favourites if option.knobs["BOXES"] in boxes and name != "plain"]
        return Variant(knobs, allows, runners_up=tuple(runners_up[1:]))

    engines = [engine for engine in engines_of(target) if engine != "fma"]
    arithmetics = unsplit + ["split_bf16"] * (target.split and not is_half)
    fast = [variant("single", engines, arithmetics, (1,)), variant("series", engines, arithmetics, (4, 16))]
    if favourites and favourites[0].knobs["BOXES"] > 1:
        fast.reverse()
    return (*fast, variant("plain", ["fma"], ["float32"] if is_half else [*unsplit, "float32"], (1,)))


def _favourites(ranked: list[tuple[float, Option]]) -> list[Option]:
    """The best option by the estimate, and others that are nearly as good but unlike it, in case the estimate errs."""
    shortlist = ranked[:SHORTLIST]
    chosen = [option for _, option in shortlist[:1]]

    def appeal(entry: tuple[float, Option]) -> float:
        ms, option = entry
        unlike = min(sum(value != other.knobs[name] for name, value in option.knobs.items()) for other in chosen)
        return min(unlike, 3) * UNLIKENESS - ms / ranked[0][0] if unlike else -math.inf

    while len(chosen) < min(FAVOURITES, len(shortlist)):
        chosen.append(max(shortlist, key=appeal)[1])
    return chosen

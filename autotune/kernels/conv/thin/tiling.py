"""What follows from a configuration of the thin kernel: its bricks, its box, and the products of a brick in order."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from autotune.fusion.space import REGISTERS_PER_SM, SMS, ceil_div, round_up
from autotune.ir.loops.index import SECTOR
from autotune.kernels.conv.layer import Layer
from autotune.kernels.conv.thin.terms import Half, Terms, terms_of

QUADS, UNIT_BYTES, STEPS_A_TILE, MOST_THREADS, MOST_TEAMS = 8, 16, 4, 1024, 15
MOST_SUMS, MOST_LOADED, MOST_PRODUCTS, MOST_CELLS = 128, 96, 1400, 32
ENOUGH_WARPS = 12
BATCH = 3  # fragments that are loaded ahead of a run of wgmmas
# In cycles of one of an SM's four schedulers.
MMA_CYCLES, WGMMA_CYCLES, LEAST_WGMMA_CYCLES, LOAD_CYCLES = 6, 4, 18, 16
UNIT_CYCLES, VALUE_CYCLES, BOX_CYCLES, SPLIT_SECTOR_CYCLES = 1.2, 3, 1200, 80


class Ending(NamedTuple):
    """What the epilogue asks of a tiling."""

    windows: tuple[tuple[int, ...], ...]  # of its pools
    folds_depth: bool  # the last window is the whole depth
    stored_width: int  # of the result, unless that is merged
    has_channels: bool
    has_norm: bool
    whole_rows: bool  # a warp needs them


@dataclass(frozen=True)
class Tiling:
    layer: Layer
    ending: Ending
    is_split: bool
    engine: str
    holds_weights: bool
    has_tile: bool
    oc_tile: int
    planes: int
    rows: int
    columns: int  # at least
    warps: int
    teams: int
    shared_bytes: int

    @cached_property
    def window(self) -> tuple[int, ...]:
        return tuple(map(math.prod, zip((1, 1, 1), *self.ending.windows, strict=True)))

    @cached_property
    def brick(self) -> tuple[int, ...]:
        """The positions that a quad computes at once. Two neighbours in a row make its two rows of an mma."""
        width = self.layer.axes[2]
        unit = math.lcm(self.columns, self.window[2] // math.gcd(self.window[2], width.phases))
        return (
            self.planes,
            self.rows,
            round_up(ceil_div(width.positions, QUADS), unit) if self.ending.whole_rows else unit,
        )

    @cached_property
    def pixels(self) -> tuple[int, ...]:
        return tuple(side * axis.phases for side, axis in zip(self.brick, self.layer.axes, strict=True))

    @cached_property
    def cell(self) -> tuple[int, ...]:
        """The bricks that a quad takes in turn to fill a pool's window."""
        d, h, w = (ceil_div(window, side) for window, side in zip(self.window, self.pixels, strict=True))
        return 1 if self.ending.folds_depth else d, h, w

    @property
    def pitch(self) -> int:
        """The columns of the input from one quad to the next."""
        return self.brick[2] * self.layer.axes[2].step

    @property
    def vec(self) -> int:
        return math.gcd(self.layer.alignment, self.pitch)

    @cached_property
    def terms(self) -> Terms:
        return terms_of(self.layer, self.is_split, self.vec)

    @property
    def span(self) -> int:
        """The columns of the input from which a thread makes the units of `pitch` columns."""
        return round_up(self.pitch + self.terms.unit_reach, self.vec)

    @property
    def sums(self) -> int:
        return math.prod(self.pixels) * self.oc_tile // 4

    @property
    def kinds(self) -> int:
        return self.layer.groups * ceil_div(self.layer.outputs, self.oc_tile)

    @property
    def products(self) -> int:
        return len(self.terms.steps) * math.prod(self.brick) // 2

    @property
    def registers(self) -> int:
        weights = len(self.terms.weights) * self.oc_tile // 4 if self.holds_weights else 8
        return self.sums + weights + 40 + self.oc_tile // 4 * (3 if self.ending.has_norm else 1)

    def is_possible(self) -> bool:
        return self.fits() and self._best is not None

    def fits(self) -> bool:
        threads, inner = 32 * self.warps * self.teams, self.ending.windows[:-1]
        within = map(math.prod, zip((1, 1, 1), *inner, strict=True))  # only the last pool may span bricks
        nests = all(
            side % before == 0 and (side % window == 0 or window % side == 0)
            for side, before, window in zip(self.pixels, within, self.window, strict=True)
        )
        return (
            nests
            and self.sums <= MOST_SUMS
            and self.span * self.layer.inputs // self.terms.slices <= MOST_LOADED
            and threads <= MOST_THREADS
            and self.teams <= MOST_TEAMS
            and self.registers <= min(255, REGISTERS_PER_SM // threads // 8 * 8)
            and self.products * (1 if self.engine == "wgmma" else self.oc_tile // 8) <= MOST_PRODUCTS
            and self._bytes((1, 1, self._cells[2] if self.has_tile else 1)) <= self.shared_bytes
        )

    @property
    def cycles(self) -> float:
        """An estimate for one run, by which to rank configurations."""
        assert self._best
        return self._best[0] * self._unhidden

    @property
    def bytes(self) -> int:
        assert self._best
        return self._bytes(self._best[1])

    @property
    def least_cycles(self) -> float:
        """About the least that `cycles` can be, whatever the box."""
        bricks = self.layer.images * self.kinds * math.prod(self._cells) * math.prod(self.cell)
        stores = 0 if self.ending.folds_depth else self._store_cycles((1, *self._cells[1:])) * self._cells[0]
        return (bricks * self.brick_cycles + self.layer.images * self.kinds * stores) / SMS / 4 * self._unhidden

    def variables(self) -> dict[str, Any]:
        assert self._best
        box, terms = self._best[1], self.terms
        patch = self._patch(box)
        return {
            "brick": self.brick,
            "cell": self.cell,
            "box": box,
            "patch": patch,
            "terms": terms,
            "vec": self.vec,
            "span": self.span,
            "batches": list(self._batches(patch)),
            "folds_depth": self.ending.folds_depth,
        }

    @cached_property
    def _cells(self) -> tuple[int, ...]:
        """The cells of an image, with those of a warp counted as one."""
        sides = (brick * cell * quads for brick, cell, quads in zip(self.brick, self.cell, (1, 1, QUADS), strict=True))
        return tuple(ceil_div(axis.positions, side) for axis, side in zip(self.layer.axes, sides, strict=True))

    def _patch(self, box: tuple[int, ...]) -> tuple[int, ...]:
        """The planes and rows of a box's input, and its columns in runs of `pitch`."""
        d, h, w = (
            (cells * cell * brick * quads - 1) * axis.step + reach + 1
            for cells, cell, brick, quads, axis, reach in zip(
                box, self.cell, self.brick, (1, 1, QUADS), self.layer.axes, self.terms.reach, strict=True
            )
        )
        return d, h, ceil_div(w, self.pitch)

    @property
    def _unhidden(self) -> float:
        """The slowdown by latencies that few warps leave open, and by copies that few teams do."""
        return math.sqrt(max(1, ENOUGH_WARPS / (self.warps * self.teams))) * (
            1 + (0.8 if self.has_tile else 0.2) / self.teams
        )

    def _units(self, box: tuple[int, ...]) -> int:
        return math.prod(self._patch(box)) * self.pitch * len(self.terms.units)

    def _bytes(self, box: tuple[int, ...]) -> int:
        """The size of `Shared`."""
        weights = 2 * round_up(len(self.terms.weights), STEPS_A_TILE) * self.oc_tile
        channels = self.oc_tile if self.ending.has_channels else 1
        results = channels * (round_up(math.prod(self._results(box)), 32) + 8) if self.has_tile else 4
        return UNIT_BYTES * weights + self.teams * (UNIT_BYTES * self._units(box) + 4 * results)

    @cached_property
    def _best(self) -> tuple[float, tuple[int, ...]] | None:
        """The box, in cells, that fits and takes the fewest cycles."""
        found, brick_cycles = [], self.brick_cycles * math.prod(self.cell)
        sides = ({ceil_div(cells, boxes) for boxes in range(1, cells + 1)} | {1, 2, 4, 8, 16} for cells in self._cells)
        depths, heights, widths = ([side for side in each if side <= MOST_CELLS] for each in sides)
        for box in self._boxes(sorted(depths), sorted(heights), [self._cells[2]] if self.has_tile else sorted(widths)):
            layers = box[0] if self.ending.folds_depth else 1  # a warp then keeps its place from box to box
            turns = ceil_div(math.prod(box) // layers, self.warps)
            if self.ending.folds_depth and turns > 1:
                continue
            deep, high, wide = map(ceil_div, self._cells, box)
            series = deep if self.ending.folds_depth else 1
            tasks = self.layer.images * self.kinds * deep // series * high * wide
            cycles = turns * layers * self.warps * brick_cycles + BOX_CYCLES * self.warps / 4
            cycles += self._units(box) * UNIT_CYCLES + self._store_cycles(box) / series
            found.append(((ceil_div(tasks, SMS) + self.teams / 4) * series * cycles / 4, box))
        return min(found, default=None)

    def _boxes(self, depths: list[int], heights: list[int], widths: list[int]) -> Iterator[tuple[int, ...]]:
        """Those that fit in shared memory."""
        for width, depth in itertools.product(widths, depths):
            boxes = ((depth, height, width) for height in heights)
            yield from itertools.takewhile(lambda box: self._bytes(box) <= self.shared_bytes, boxes)

    def _store_cycles(self, box: tuple[int, ...]) -> float:
        """What it costs that runs of the result end within sectors, or that they go through the tile."""
        (planes, rows, width), channels = self._results(box), self.oc_tile if self.ending.has_channels else 1
        if self.has_tile:
            return channels * planes * (SPLIT_SECTOR_CYCLES + rows * width / QUADS)
        is_aligned = width % SECTOR == 0 and (self.pixels[2] // self.window[2] in (1, 2, 4) or channels == 1)
        return 0 if is_aligned else channels * planes * rows * box[2] * SPLIT_SECTOR_CYCLES

    def _results(self, box: tuple[int, ...]) -> tuple[int, int, int]:
        """The planes and rows of the result that a box makes, and their whole width."""
        d, h, _ = (
            ceil_div(cells * cell * side, window)
            for cells, cell, side, window in zip(box, self.cell, self.pixels, self.window, strict=True)
        )
        return d, h, self.ending.stored_width

    @cached_property
    def brick_cycles(self) -> float:
        n_tiles = self.oc_tile // 8
        loads = self.terms.fragments(self.brick)
        if self.engine == "wgmma":
            products = self.products * max(LEAST_WGMMA_CYCLES, WGMMA_CYCLES * n_tiles)
        else:
            products = self.products * n_tiles * MMA_CYCLES
            loads += 0 if self.holds_weights else len(self.terms.weights) * ceil_div(n_tiles, 2)
        return math.hypot(products, loads * LOAD_CYCLES) + self.sums * VALUE_CYCLES + 40

    def _products(self, patch: tuple[int, ...]) -> Iterator[tuple[tuple[int, int], int, tuple[int, ...]]]:
        """Each product's sums, its step of the weights, and the places of its fragment's rows in the patch."""
        terms, (depth, height, width) = self.terms, self.layer.axes
        units, weights = ({it: number for number, it in enumerate(each)} for each in (terms.units, terms.weights))

        def place(half: Half, d: int, h: int, w: int) -> int:
            row = (d * depth.step + half.shift[0]) * patch[1] + h * height.step + half.shift[1]
            run, column = divmod(w * width.step + half.shift[2], self.pitch)
            return ((row * len(units) + units[half.unit]) * self.pitch + column) * patch[2] + run

        pairs = list(itertools.product(range(self.planes), range(self.rows), range(0, self.brick[2], 2)))
        for step in terms.steps:
            number = weights[terms.weights_of(step)]
            for tile, (d, h, w) in enumerate(pairs):
                places = tuple(place(half, d, h, w + i) for half in step.halves for i in range(2))
                yield (tile, step.phase), number, places

    def _batches(self, patch: tuple[int, ...]) -> Iterator[dict[str, list[Any]]]:
        """Runs of products, each with the fragments and weights that no earlier one has loaded."""
        fragments: dict[tuple[int, ...], int] = {}
        weights: set[int] = set()
        batch: dict[str, list[Any]] = {"fragments": [], "weights": [], "products": []}
        products = list(self._products(patch))
        if self.engine == "wgmma":  # it loads no weights, so each fragment can be used up at once
            order = {places: rank for rank, places in enumerate(dict.fromkeys(places for *_, places in products))}
            products.sort(key=lambda product: order[product[2]])
        for sums, step, places in products:
            is_full = len(batch["fragments"]) == BATCH and places not in fragments
            if batch["products"] and (is_full if self.engine == "wgmma" else step not in weights):
                yield batch
                batch = {name: [] for name in batch}
            if places not in fragments:
                batch["fragments"].append((fragments.setdefault(places, len(fragments)), places))
            if step not in weights:
                weights.add(step)
                batch["weights"].append(step)
            batch["products"].append((sums, fragments[places], step, len(places) // 2))
        yield batch

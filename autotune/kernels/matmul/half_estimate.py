"""The tilings of a product in half precision, and an estimate of their times, from which the defaults follow.

Its constants are fitted to timings on an H100, of the layers of benchmarks/workloads.py and of some other shapes.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from autotune.fusion.space import SMS, ceil_div
from autotune.fusion.stage import Stage
from autotune.kernels.matmul.float_knobs import ROW_BYTES
from autotune.kernels.matmul.half_products import Product

TILE_K = 64
INTO_AN_SM, FROM_L2, FROM_MEMORY = 85, 10_000, 1400  # bytes a cycle
TRIP_TO_L2, CLUSTER_START, EARLY_START, SECOND_LAUNCH = 1300, 800, 470, 2500  # cycles


class Tiling(NamedTuple):
    warpgroups: int
    m_tiles: int
    columns: int
    split: int
    finishers: int
    blocks: int
    cluster: int = 1
    multicast: str = "right"

    @staticmethod
    def of(knobs: Mapping[str, Any]) -> "Tiling":
        names = ("WARPGROUPS", "M_TILES", "TILE_N", "SPLIT", "FINISHERS", "BLOCKS", "CLUSTER", "MULTICAST")
        return Tiling(*(knobs[name] for name in names if name in knobs))

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups * self.m_tiles

    @property
    def cluster_shape(self) -> tuple[int, int]:
        return (self.cluster, 1) if self.multicast == "right" else (1, self.cluster)


class Workload:
    """A stage at its largest sizes."""

    def __init__(self, stage: Stage) -> None:
        left, products, largest, taps = (stage.parameters[name] for name in ("left", "products", "largest", "taps"))
        self.batches: int = largest["batches"]
        self.rows: int = largest["rows"]
        self.products = products
        self.columns: list[int] = [each.right.largest_rows for each in products]
        window = stage.parameters["window"]
        phases = self.batches if window and "phases" in window else 1  # which share out the taps
        self.k_tiles: int = ceil_div(taps * ceil_div(largest["depth"], TILE_K), phases)
        self.gathered: str | None = window and window["side"]  # no block can fetch windows for another
        self.outputs = self.batches * self.rows * sum(self.columns)
        # Of an element's epilogue, with its share of a pack's addresses.
        self.instructions: int = max(_addressing(each) + sum(map(_instructions, each.sweep.lines)) for each in products)
        lines, layers = left.largest_rows * self.batches**left.is_batched, self.batches * taps // phases
        lines += sum(each.right.largest_rows * layers**each.right.is_batched for each in products)
        if self.gathered == "right":
            lines = left.largest_rows + window["channels"]
        streams = max(len(each.sweep.stores) + len(each.streamed_loads) for each in products)
        # Of an element's operands, which a thread shares among the packs of one step.
        self.fetching = max(8 * len(each.column_loads) + 23 * len(each.element_loads) for each in products)
        self.bytes: int = 2 * (lines * largest["depth"] + streams * self.outputs)

    def tiles(self, tiling: Tiling) -> int:
        """With those that only fill a cluster."""
        down, across = tiling.cluster_shape
        columns = sum(ceil_div(each, across * tiling.columns) for each in self.columns)
        return self.batches * ceil_div(self.rows, down * tiling.rows) * columns * tiling.cluster

    def suits(self, tiling: Tiling) -> bool:
        shares_left = max(self.columns) > tiling.columns and tiling.cluster > 1 and self.gathered != "left"
        shares_right = self.rows > tiling.rows and self.gathered != "right"
        return (
            tiling.m_tiles * tiling.columns <= 256
            and (tiling.columns < 2 * max(self.columns) or tiling.columns == 64)
            and (tiling.m_tiles == 1 or tiling.rows < 2 * self.rows)
            and (shares_left if tiling.multicast == "left" else tiling.cluster == 1 or shares_right)
            and (tiling.split == 1 or tiling.split <= min(self.k_tiles, 8 * SMS / self.tiles(tiling)))
        )

    def cycles(self, tiling: Tiling, stages: int, panels: int, packs: int) -> float:
        """A k-tile waits for the tensor cores or its copies, a tile for those or its epilogue, and all for memory."""
        rows, columns, (down, across) = min(tiling.rows, self.rows), tiling.columns, tiling.cluster_shape
        tiles = self.tiles(tiling) * tiling.split
        waves = ceil_div(tiles, SMS)
        side_by_side = min(tiling.blocks, waves)
        k_tile = _slowest(
            tiling.rows * max(columns, 48 + columns / 2) / 32,
            (rows + columns + 0.3 * {None: 0, "left": rows, "right": columns}[self.gathered]) * ROW_BYTES / INTO_AN_SM,
            (rows / across + columns / down) * ROW_BYTES * min(tiles, SMS) / FROM_L2,
            TRIP_TO_L2 / (stages - 1) / side_by_side,
        )
        k_tile *= 1 + 0.025 * (across > 1) + 0.18 * (bool(self.gathered) and tiling.cluster > 1)
        products = k_tile * ceil_div(self.k_tiles, tiling.split) + 500 + 5 * tiling.m_tiles * columns
        if tiling.split == 1:
            an_element = (self.instructions + self.fetching / packs) * (0.3 + 6.7 / tiling.finishers / side_by_side)
            epilogue, adding = an_element * rows * columns / 128, 0.0
            products += 0.35 * epilogue * max(0, 1 - 64 * panels / columns)  # the rest waits for a free panel
        else:
            epilogue, adding = rows * columns / 30, SECOND_LAUNCH + 5.3 * tiling.split * self.outputs / FROM_MEMORY
        starting = CLUSTER_START * (tiling.cluster - 1) - EARLY_START * (tiling.blocks > waves)
        all_tiles = starting + products + _slowest(products, epilogue) * (waves - 1) + epilogue
        return _slowest(all_tiles, self.bytes / FROM_MEMORY) + adding


def _slowest(*times: float) -> float:
    """A little over the longest, as work never overlaps perfectly."""
    return float(sum(each**4 for each in times) ** 0.25)


def _addressing(product: Product) -> int:
    return 26 if product.shifts_packs else len(product.sweep.stores) * (64 // product.vec - 5)


def _instructions(line: str) -> int:
    return 14 if "gelu" in line else 6 if any(word in line for word in ("sigmoid", "tanh", "exp", "mish")) else 1

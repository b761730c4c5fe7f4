"""The tilings of a product in half precision, and an estimate of their times, from which the defaults follow."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from autotune.fusion.space import SMS, ceil_div
from autotune.fusion.stage import Stage
from autotune.kernels.matmul.float_knobs import ROW_BYTES

TILE_K = 64
# Bytes a cycle on an H100.
INTO_AN_SM, FROM_L2, FROM_MEMORY = 60, 4400, 1600
LAUNCH_CYCLES = 3500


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
        self.columns: list[int] = [each.right.largest_rows for each in products]
        self.k_tiles: int = taps * ceil_div(largest["depth"], TILE_K)
        self.is_gathered = bool(stage.parameters["window"])
        self.outputs = self.batches * self.rows * sum(self.columns)
        # Of an element's epilogue.
        self.instructions: int = max(3 + sum(map(_instructions, each.sweep.lines)) for each in products)
        lines = left.largest_rows * self.batches**left.is_batched
        lines += sum(each.right.largest_rows * (self.batches * taps) ** each.right.is_batched for each in products)
        streams = 1 + max(len(each.element_loads) for each in products)
        self.bytes: int = 2 * (lines * largest["depth"] + streams * self.outputs)

    def tiles(self, tiling: Tiling) -> int:
        """With those that only fill a cluster."""
        down, across = tiling.cluster_shape
        columns = sum(ceil_div(each, across * tiling.columns) for each in self.columns)
        return self.batches * ceil_div(self.rows, down * tiling.rows) * columns * tiling.cluster

    def suits(self, tiling: Tiling) -> bool:
        shares_left = max(self.columns) > tiling.columns and tiling.cluster > 1 and not self.is_gathered
        return (
            tiling.m_tiles * tiling.columns <= 256
            and (tiling.columns < 2 * max(self.columns) or tiling.columns == 64)
            and (tiling.m_tiles == 1 or tiling.rows < 2 * self.rows)
            and (shares_left if tiling.multicast == "left" else tiling.cluster == 1 or self.rows > tiling.rows)
            and (tiling.split == 1 or tiling.split <= min(self.k_tiles, 8 * SMS / self.tiles(tiling)))
        )

    def cycles(self, tiling: Tiling) -> float:
        """A tile waits for the tensor cores, for L2 or for its epilogue, and the whole for the tiles or for memory."""
        rows, columns, (down, across) = tiling.rows, tiling.columns, tiling.cluster_shape
        tiles = self.tiles(tiling) * tiling.split
        copied = (min(rows, self.rows) + columns) * ROW_BYTES / INTO_AN_SM
        fetched = (min(rows, self.rows) / across + columns / down) * ROW_BYTES * min(tiles, SMS) / FROM_L2
        k_tile = max(rows * max(columns, 64 + columns / 2) / 32, copied, fetched) + 20 * (3 - tiling.warpgroups)
        products = k_tile * ceil_div(self.k_tiles, tiling.split) + 300 + tiling.m_tiles * columns
        share = min(rows, self.rows) * columns / 128
        epilogue = share * (self.instructions * (0.4 + 4.8 / tiling.finishers) if tiling.split == 1 else 16)
        all_tiles = (
            max(products, epilogue) * ceil_div(tiles, SMS) + min(products, epilogue) + 500 * (tiling.cluster - 1)
        )
        all_tiles -= 1000 * (tiling.blocks > 1 and tiles <= SMS) - 0.05 * all_tiles * (tiling.blocks > 1)
        adding = (LAUNCH_CYCLES + 4 * tiling.split * self.outputs / FROM_MEMORY) * (tiling.split > 1)
        return max(all_tiles, self.bytes / FROM_MEMORY) + all_tiles / 10 + adding


def _instructions(line: str) -> int:
    return 14 if "gelu" in line else 6 if any(word in line for word in ("sigmoid", "tanh", "exp", "mish")) else 1

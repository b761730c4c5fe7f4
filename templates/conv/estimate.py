"""A rough model of a tiling's time on Hopper, good enough to choose where the search starts."""

import math
from typing import NamedTuple

from autotune.plan.space import ceil_div

from .tiling import SLAB_ROW_BYTES, STEP_K, Tiling

SMS, CLOCKS_PER_MS, DRAM_BYTES_PER_MS = 132, 1.7e6, 2.8e9
SHARED_BYTES_PER_CLOCK, L2_BYTES_PER_CLOCK, LOAD_LATENCY = 128, 30, 1500


class Load(NamedTuple):
    """The work of an average box."""

    tiling: Tiling
    blocks: int  # an SM
    boxes_an_sm: float
    steps: float
    is_resident: bool
    weight_bytes: float
    patch_bytes: float
    outputs: int

    def ms(self, *, split: bool, store_ms: float) -> float:
        """A box takes as long as the busiest unit of its SM needs, or as its own chain of waits with few blocks."""
        tiling, blocks, boxes_an_sm, steps, is_resident, weights, patches, outputs = self
        columns, products = tiling.tile_oc, steps * tiling.warps // 4 * tiling.m_tiles  # of 64 rows and one step
        passes = 3 if split else 2
        tensor = products * passes * max(columns, 16) / 2
        shared = products * (32 + passes * columns / 4) + (weights + patches + 8 * outputs) / SHARED_BYTES_PER_CLOCK
        per_product = (36 if split else 20) + 8 * bool(tiling.chunk % STEP_K)
        per_product += (8 if is_resident else 16) // tiling.m_tiles
        gathering, tail = products * per_product + patches / tiling.vec / 64, outputs / 10
        issue = gathering + tail + tiling.warps * (25 + 40 / tiling.boxes)
        dram = (store_ms + tiling.layer.input_bytes / DRAM_BYTES_PER_MS) * CLOCKS_PER_MS / boxes_an_sm
        l2 = (weights + patches) / L2_BYTES_PER_CLOCK + dram / 3

        waits = LOAD_LATENCY * 1.5 / tiling.boxes + 150 * tiling.chunks
        chain = max(steps * (100 + 30 * tiling.m_tiles), LOAD_LATENCY * (tiling.chunks - 1) / 1.5)
        alone = waits + max(tensor, shared, gathering, chain) + max(tail * max(1, 12 / tiling.warps), dram / 2)
        clocks = _soft_max(tensor, shared, issue, dram, l2, alone / blocks)
        return (clocks * boxes_an_sm + alone * tiling.boxes / 2) / CLOCKS_PER_MS


def load_of(tiling: Tiling, blocks: int, stages: int) -> Load:
    layer, sets = tiling.layer, len(tiling.steps)
    kinds = layer.groups * ceil_div(layer.outputs, tiling.tile_oc) * sets
    boxes = layer.images * math.prod(map(ceil_div, (axis.positions for axis in layer.axes), tiling.sides))
    is_resident = stages >= tiling.chunks * max(tiling.slabs)
    weight_bytes = tiling.chunks * sum(tiling.slabs) / sets * tiling.tile_oc * SLAB_ROW_BYTES
    return Load(
        tiling,
        blocks,
        boxes_an_sm=max(1, kinds * boxes) / SMS,
        steps=tiling.chunks * sum(map(sum, tiling.steps)) / sets,
        is_resident=is_resident,
        weight_bytes=weight_bytes / (tiling.boxes if is_resident else 1),
        patch_bytes=4 * tiling.chunks * tiling.chunk * tiling.patch_words * sum(map(bool, tiling.slabs)) / sets,
        outputs=math.prod(tiling.box) * tiling.tile_oc,
    )


def _soft_max(*values: float) -> float:
    return float(sum(value**4 for value in values) ** 0.25)

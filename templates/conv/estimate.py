"""A rough model of a tiling's time on Hopper, good enough to choose where the search starts."""

import math

from autotune.plan.space import ceil_div

from .tiling import SLAB_ROW_BYTES, STEP_K, Tiling

SMS, CLOCKS_PER_MS, DRAM_BYTES_PER_MS = 132, 1.7e6, 2.8e9
SHARED_BYTES_PER_CLOCK, L2_BYTES_PER_CLOCK, LOAD_LATENCY = 128, 30, 1500


def estimate_ms(tiling: Tiling, blocks: int, stages: int, *, split: bool, store_ms: float) -> float:
    """A box takes as long as the busiest unit of its SM needs, or as its own chain of waits with few blocks an SM."""
    layer, columns = tiling.layer, tiling.tile_oc
    kinds = layer.groups * ceil_div(layer.outputs, columns) * len(tiling.steps)
    boxes = layer.images * math.prod(
        ceil_div(a.positions, side) for a, side in zip(layer.axes, tiling.sides, strict=True)
    )
    boxes_an_sm = max(1, kinds * boxes) / SMS

    steps = tiling.chunks * sum(map(sum, tiling.steps)) / len(tiling.steps)
    products = steps * tiling.warps // 4 * tiling.m_tiles  # of 64 rows and one step
    slabs = tiling.chunks * sum(tiling.slabs) / len(tiling.slabs)
    is_resident = stages >= tiling.chunks * max(tiling.slabs)
    weights = slabs * columns * SLAB_ROW_BYTES / (tiling.boxes if is_resident else 1)
    patches = 4 * tiling.chunks * tiling.chunk * tiling.patch_words * sum(map(bool, tiling.slabs)) / len(tiling.slabs)
    outputs = math.prod(tiling.box) * columns

    passes = 3 if split else 2
    tensor = products * passes * max(columns, 16) / 2
    shared = products * (32 + passes * columns / 4) + (weights + patches + 8 * outputs) / SHARED_BYTES_PER_CLOCK
    per_product = (36 if split else 20) + 8 * bool(tiling.chunk % STEP_K) + (8 if is_resident else 16) / tiling.m_tiles
    gathering, tail = products * per_product + patches / tiling.vec / 64, outputs / 10
    issue = gathering + tail + tiling.warps * (25 + 40 / tiling.boxes)
    dram = (store_ms + layer.input_bytes / DRAM_BYTES_PER_MS) * CLOCKS_PER_MS / boxes_an_sm
    l2 = (weights + patches) / L2_BYTES_PER_CLOCK + dram / 3

    waits = LOAD_LATENCY * 1.5 / tiling.boxes + 150 * tiling.chunks
    main = max(tensor, shared, gathering, steps * (100 + 30 * tiling.m_tiles), LOAD_LATENCY * (tiling.chunks - 1) / 1.5)
    alone = waits + main + max(tail * max(1, 12 / tiling.warps), dram / 2)
    clocks = _soft_max(tensor, shared, issue, dram, l2, alone / blocks)
    last_wave = alone * tiling.boxes / 2
    return (clocks * boxes_an_sm + last_wave) / CLOCKS_PER_MS


def _soft_max(*values: float) -> float:
    return float(sum(value**4 for value in values) ** 0.25)

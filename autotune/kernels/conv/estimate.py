"""A model of a tiling's time, by which to choose where the search starts.

Its weights are fitted to some 500 timings of 60 layers on an H200. Within a layer it is off by about 8%.
"""

import math
from typing import NamedTuple

from autotune.fusion.epilogue import BYTES_PER_MS
from autotune.fusion.space import SMS, ceil_div
from autotune.kernels.conv.layer import Layer
from autotune.kernels.conv.tiling import ROW_BYTES, STEP_K, Tiling

CLOCKS_PER_MS = 1.7e6
LAUNCH_MS = 0.003
L2_BYTES, L2_BYTES_PER_MS = 30e6, 5e9
SHORT_RUN = 18  # floats: memory moves runs of this length at half its speed


class Load(NamedTuple):
    """The work of an average box."""

    tiling: Tiling
    blocks: int  # an SM
    boxes_an_sm: float
    most_boxes: int  # of the SM that has most
    steps: float
    drains: float  # waits for the tensor cores to fall idle
    is_resident: bool
    weight_bytes: float
    patch_bytes: float
    outputs: int

    def ms(self, *, split: bool, store_ms: float) -> float:
        """The layer's time. What each unit of an SM spends on a box, and the box's chain of waits, overlap in part."""
        tiling, weights, patches = self.tiling, self.weight_bytes, self.patch_bytes
        products = self.steps * tiling.warps / 4 * tiling.m_tiles  # of 64 rows and one step
        columns = tiling.oc_tile * (3 if split else 2)
        tensor = products * columns / 4
        shared = (products * (32 + columns / 4) + (weights + patches + 8 * self.outputs) / 128) / 3

        instructions = 20 + 16 * split + 16 * bool(tiling.chunk % STEP_K)
        instructions += (20 if self.is_resident else 40) // tiling.m_tiles
        gathering, epilogue = products * instructions + patches / tiling.vec / 70, self.outputs / 8
        issue = gathering + epilogue + tiling.warps * (25 + 30 / tiling.boxes)

        read_ms = tiling.layer.input_bytes / BYTES_PER_MS * _slowdown(tiling.input_run)
        dram = 0.56 * (read_ms + store_ms * _slowdown(tiling.output_run)) * CLOCKS_PER_MS / self.boxes_an_sm
        l2 = weights / 66 + patches / 24 + dram / 10

        waits = (740 + patches / tiling.chunks / 175) / tiling.boxes + 136 * tiling.chunks
        chain = self.steps * (133 + 84 * tiling.m_tiles) + 50 * self.drains
        alone = waits + math.hypot(tensor, shared, gathering, chain)
        alone += math.hypot(epilogue * max(1, 10 / tiling.warps), 0.4 * dram)
        # The blocks of a series fall into step, and so overlap less.
        clocks = math.hypot(tensor, shared, issue, dram, l2, alone / self.blocks) * (1 + math.log2(tiling.boxes) / 40)
        return (clocks * self.most_boxes + alone * tiling.boxes / 2) / CLOCKS_PER_MS


def load_of(tiling: Tiling, blocks: int, stages: int) -> Load:
    layer, share = tiling.layer, tiling.chunks / len(tiling.steps)
    kinds = layer.groups * ceil_div(layer.outputs, tiling.oc_tile) * len(tiling.steps)
    boxes = layer.images * math.prod(map(ceil_div, (axis.positions for axis in layer.axes), tiling.sides))
    is_resident = stages >= tiling.chunks * max(tiling.k_tiles)
    phases = [steps for each in tiling.steps for steps in each if steps]
    weight_bytes = share * sum(tiling.k_tiles) * tiling.oc_tile * ROW_BYTES
    series = max(1, ceil_div(kinds * ceil_div(boxes, tiling.boxes), SMS))
    return Load(
        tiling,
        min(blocks, series),
        boxes_an_sm=max(1, kinds * boxes) / SMS,
        most_boxes=series * tiling.boxes,
        steps=share * sum(phases),
        drains=share * sum(1 + (steps > 1 and steps % 2) for steps in phases),
        is_resident=is_resident,
        weight_bytes=weight_bytes / (tiling.boxes if is_resident else 1),
        patch_bytes=share * sum(map(bool, tiling.k_tiles)) * 4 * tiling.chunk * tiling.patch_words,
        outputs=math.prod(tiling.box) * tiling.oc_tile,
    )


def floor_ms(layer: Layer) -> float:
    """The time of the layer's products in TF32, or of its bytes."""
    outputs = layer.images * layer.groups * layer.outputs * math.prod(axis.outputs for axis in layer.axes)
    products = outputs * layer.inputs * sum(layer.taps) / len(layer.taps)
    return max(products / (1024 * SMS * CLOCKS_PER_MS), (layer.input_bytes + 4 * outputs) / BYTES_PER_MS)


def moving_ms(size: float) -> float:
    """The time to move that many bytes, of tensors that the launches before and after have too."""
    return size / (L2_BYTES_PER_MS if size < L2_BYTES else BYTES_PER_MS)


def _slowdown(run: int) -> float:
    return float(1 + (SHORT_RUN / run) ** 1.5)

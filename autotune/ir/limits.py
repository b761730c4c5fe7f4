"""Sizes on which passes, kernels and the gate agree. The passes import torch, which the coordinator must not."""

from collections.abc import Sequence
from typing import Any

FEW_ROWS = 16  # a product of no more takes as long as its weights take to read
FEWEST_STEPS = 4  # of a loop that counts as a recurrence


def largest_gated(size: int) -> int:
    """Of a live graph's run-time size that is tuned at this value."""
    return 2 * size + 1


def groups_fill_packs(weight_shape: Sequence[Any], groups: Any) -> bool:
    """Whether a grouped convolution has its channels in packs of 8: whole packs a group, or whole groups a pack."""
    columns, channels = weight_shape[:2]
    if not all(isinstance(size, int) for size in (columns, channels, groups)) or groups == 1 or not columns * channels:
        return False
    is_narrow = channels in (2, 4) and columns == groups * channels
    return bool(columns % 8 == 0 if is_narrow else channels % 8 == 0 and columns // groups % 8 == 0)

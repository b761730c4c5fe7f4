"""What the knobs need to know of an attention."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Shape:
    """Sizes that vary at run time are given at their largest. templates/attention/problem.cuh defines the terms."""

    dtype: str
    batches: int
    heads: int  # of Q
    queries: int
    keys: int
    head_size: int
    value_size: int
    group: int = 1  # heads of Q for each of K and V
    softmax: bool = True
    mask: Literal["none", "indices", "tensor"] = "none"  # "tensor" if any part of it is one
    fill_is_finite: bool = False
    only_scales: bool = True  # whether an unmasked score is the product times a constant
    mask_by_query: bool = True  # whether the mask's tensors differ from one query to the next
    keys_vary: bool = False  # whether a call may have more keys than `keys`
    splits_weights: bool = False  # into two half-precision parts, where PyTorch has them in float32
    summed_heads: int = 0  # in a backward: heads of Q that add to one head of dK and dV

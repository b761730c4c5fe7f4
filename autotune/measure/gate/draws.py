"""Other values for inputs and weights, of the same kind as those given."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def is_data(tensor: torch.Tensor) -> bool:
    """Whether a tensor may be scaled. Masks and indices may not, even where they are stored as floats."""
    if not tensor.is_floating_point():
        return False
    sample = tensor.flatten()[: 1 << 20]
    return not bool(((sample == sample.round()) | sample.isnan()).all())


def signed(inputs: Sequence[Any], scale: float) -> list[Any]:
    def changed(tensor: torch.Tensor) -> torch.Tensor:
        return torch.randint_like(tensor, 2).mul_(2 * scale).sub_(scale).mul_(tensor) if is_data(tensor) else tensor

    return list(tree_map_only(torch.Tensor, changed, list(inputs)))


def halved(inputs: Sequence[Any]) -> list[Any]:
    return list(tree_map_only(torch.Tensor, lambda tensor: tensor / 2 if is_data(tensor) else tensor, list(inputs)))


def redrawn(tensor: torch.Tensor, may_flip: bool) -> torch.Tensor:
    """New values of about the same size. Zeros move too, or a bias that is ignored would never show."""
    start = torch.where(tensor.any(), tensor, 0.3)
    scaled = start * (0.5 + torch.rand_like(tensor))
    return scaled * (2 * torch.randint_like(tensor, 2) - 1) if may_flip else scaled


def takes_draws(tensor: torch.Tensor) -> bool:
    """Whether random values can be written into it: it has floats of 16 bits or more, and is not expanded."""
    return tensor.is_floating_point() and tensor.itemsize > 1 and 0 not in tensor.stride()


def as_if_trained(blank: torch.Tensor, seed: int) -> torch.Tensor:
    """Values near those of a weight that is all zeros or all ones. They are the same in each run."""
    draws = torch.Generator(blank.device).manual_seed(seed)
    noise = torch.empty_like(blank, memory_format=torch.contiguous_format).uniform_(-1, 1, generator=draws)
    return noise.mul_(0.25).add_(1) if blank.any() else noise.mul_(0.03)

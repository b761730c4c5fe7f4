"""Cross-entropy in parts, for AOTAutograd to trace where a backward is needed.

Whole, `log_softmax` would have its result saved. In parts, the partitioner saves the scores, as they were before any
cast, and two numbers a row. The forward then reads the scores once, and the backward reads them and writes once.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decompositions, get_decompositions

from autotune.ir.by_row import MEAN
from autotune.ir.fakes import aten


def _loss(scores: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    """PyTorch's decomposition, with the float32 sums of its kernel."""
    if scores.dim() < 2 or labels.dtype != torch.int64:
        return NotImplemented
    wide = torch.promote_types(scores.dtype, torch.float32)
    weight = None if weight is None else weight.to(wide)
    results = decompositions._nll_loss_forward(scores.to(wide), labels, weight, reduction, ignored)
    return tuple(each.to(scores.dtype) for each in results)


def _loss_backward(
    gradient: Tensor, scores: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Any:
    """PyTorch's decomposition scatters into zeros, which the partitioner would save."""
    if scores.dim() < 2 or labels.dtype != torch.int64:
        return NotImplemented
    along_classes = [-1, *[1] * (scores.dim() - 2)]
    share = -(gradient / total if reduction == MEAN else gradient)
    share = share.unsqueeze(1) if share.dim() else share
    labels = labels.unsqueeze(1)
    share = share if weight is None else share * weight[torch.where(labels != ignored, labels, 0)]
    # In 32 bits, as every score makes this comparison. The forward has refused any label beyond them.
    classes = torch.arange(scores.shape[1], dtype=torch.int32, device=scores.device).view(along_classes)
    return torch.where(classes == labels.int(), torch.where(labels != ignored, share, 0), 0)


CROSS_ENTROPY: dict[Any, Callable[..., Any]] = {
    **get_decompositions([aten._log_softmax.default, aten._log_softmax_backward_data.default]),
    **dict.fromkeys([aten.nll_loss_forward.default, aten.nll_loss2d_forward.default], _loss),
    **dict.fromkeys([aten.nll_loss_backward.default, aten.nll_loss2d_backward.default], _loss_backward),
}

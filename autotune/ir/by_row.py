"""A loss that reduces each row and then all rows is two stages, and so has to be two operations."""

from functools import partial
from typing import Any

import torch
from torch import fx

from autotune.ir.fakes import aten
from autotune.ir.nodes import arguments_of
from autotune.ir.recorder import rewrite

NONE, MEAN, SUM = range(3)  # values of `reduction`
_BY_LABEL = (aten.cross_entropy_loss.default, aten.nll_loss_nd.default)
_BY_ROW = (*_BY_LABEL, aten.triplet_margin_loss.default, aten.cosine_embedding_loss.default)


def split_losses(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target in (*_BY_ROW, aten.kl_div.default) and _has_two_steps(node):
            rewrite(node, partial(_in_two_steps, node.target))


def _has_two_steps(loss: fx.Node) -> bool:
    """Whether to split it. A divergence mostly follows a softmax, which stays on chip if rows are summed first."""
    given = arguments_of(loss)
    if loss.target in _BY_ROW:
        return bool(given["reduction"] != NONE)
    shape = given["self"].meta["val"].shape
    return given["reduction"] == SUM and len(shape) > 1 and isinstance(shape[-1], int) and shape[-1] >= 32


def _in_two_steps(loss: Any, given: dict[str, Any]) -> Any:
    def by_row(function: Any, **changed: Any) -> Any:
        return function(**{each.name: (given | changed)[each.name] for each in function._schema.arguments})

    losses = by_row(loss, reduction=NONE)
    # Inside PyTorch's loss the sums are float32: in float16 a few thousand rows would overflow.
    wide: dict[str, Any] = {"dtype": torch.float32} if losses.element_size() == 2 else {}
    if loss is aten.kl_div.default:
        total = losses.sum(-1, **wide).sum()
    elif given["reduction"] == SUM:
        return losses.sum()
    elif loss not in _BY_LABEL or given["target"].is_floating_point():
        return losses.mean()
    else:
        if given["weight"] is None:
            weights = given["target"] != given["ignore_index"]
        else:
            weights = by_row(aten.nll_loss_nd.default, self=torch.full_like(given["self"], -1), reduction=NONE)
        total = losses.sum(**wide) / weights.sum(**wide)
    return total.to(losses.dtype) if wide else total

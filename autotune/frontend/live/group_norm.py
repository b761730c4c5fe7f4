"""Keeping channels_last through a GroupNorm in a training step.

PyTorch's CUDA kernels copy to NCHW in both passes, and the layers around them would be traced so. In Dynamo's graph
the norm becomes a function whose result and gradient have the input's layout.
"""

import math
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from autotune.ir.channels_last_norms import group_norm_by_channel
from autotune.ir.strides import memory_order

_ARGUMENTS = {"input": None, "num_groups": None, "weight": None, "bias": None, "eps": 1e-5}
_ACTIVATIONS = (F.silu, F.relu, F.gelu, F.mish, F.leaky_relu, torch.relu)


def keep_layout_of_group_norms(module: fx.GraphModule) -> None:
    for part in module.children():  # such as what a checkpoint holds
        if isinstance(part, fx.GraphModule):
            keep_layout_of_group_norms(part)
    for node in module.graph.find_nodes(op="call_function", target=F.group_norm):
        given: Any = _ARGUMENTS | dict(zip(_ARGUMENTS, node.args, strict=False)) | node.kwargs
        x, result = given["input"].meta.get("example_value"), node.meta["example_value"]
        if _has_channels_last(x) and isinstance(given["num_groups"], int):
            keeps_layout = _has_channels_last(result) or _only_feeds_convolutions(node)
            node.target, node.args, node.kwargs = _group_norm, (result.dtype, keeps_layout, *given.values()), {}
            module.recompile()


def _group_norm(dtype: torch.dtype, keeps_layout: bool, x: Tensor, *others: Any) -> Tensor:
    result: Tensor = _GroupNorm.apply(x.to(dtype), *others)  # type: ignore[no-untyped-call]
    return result if keeps_layout else result.contiguous()


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, ctx.groups, weight, *_ = arguments
        result, mean, scale = group_norm_by_channel(dict(zip(_ARGUMENTS, arguments, strict=True)))
        ctx.save_for_backward(x, weight, mean.squeeze(2), scale.squeeze(2))
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """The plan reads through the copies that PyTorch's operator needs."""
        x, weight, mean, scale = ctx.saved_tensors
        weight = x.new_ones(x.shape[1]) if weight is None else weight
        operands = gradient.contiguous(), x.contiguous(), mean.to(weight.dtype), scale.to(weight.dtype), weight
        sizes, wanted = (
            (*x.shape[:2], math.prod(x.shape[2:]), ctx.groups),
            [ctx.needs_input_grad[at] for at in (0, 2, 3)],
        )
        of_input, *of_affine = torch.ops.aten.native_group_norm_backward(*operands, *sizes, wanted)
        layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
        return of_input.contiguous(memory_format=layout) if wanted[0] else None, None, *of_affine, None


def _has_channels_last(fake: Any) -> bool:
    is_float = torch.is_tensor(fake) and fake.dtype != torch.float64
    return is_float and fake.dim() in (4, 5) and memory_order(fake) == [0, *range(2, fake.dim()), 1]


def _only_feeds_convolutions(node: fx.Node) -> bool:
    """Whether nothing could tell its layout: all that comes of it is channels_last anyway."""

    def hides_layout(user: fx.Node) -> bool:
        if user.target in (torch.conv2d, torch.conv3d):
            return _has_channels_last(user.meta.get("example_value"))
        is_idle = user.target is F.dropout and not all(user.args[1:3])
        return (is_idle or user.target in _ACTIVATIONS) and _only_feeds_convolutions(user)

    return all(map(hides_layout, node.users))

"""GroupNorm in a training step. Its forward is traced in parts, so that the backward of an activation after it can
recompute the norm's result. Its backward sums over each channel of each image, and is pointwise from there.
"""

import functools
from typing import Any

import torch
from torch import Tensor, fx

from autotune.ir.fakes import aten
from autotune.ir.memory_order import is_pointwise
from autotune.ir.nodes import can_draw, is_view
from autotune.ir.recorder import rewrite_results
from autotune.ir.strides import is_contiguous

MOST_REPEATED = 32  # operations


def group_norm_in_parts(x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes: Any) -> Any:
    images, channels, pixels, groups, eps = sizes
    if not x.numel() or not x.is_contiguous():
        return NotImplemented
    wide = x.to(torch.promote_types(x.dtype, torch.float32)).view(images, groups, channels // groups * pixels)
    variance, mean = torch.var_mean(wide, 2, correction=0, keepdim=True)
    scale, along_channels = (variance + eps).rsqrt(), [channels, *[1] * (x.dim() - 2)]
    result = ((wide - mean) * scale).view(x.shape)
    result = result if weight is None else result * weight.view(along_channels)
    result = result if bias is None else result + bias.view(along_channels)
    saved = next((each.dtype for each in (weight, bias) if each is not None), x.dtype)
    return result.to(x.dtype), mean.squeeze(2).to(saved), scale.squeeze(2).to(saved)


def split_group_norm_backward(graph: fx.Graph) -> None:
    node: Any
    for node in graph.find_nodes(op="call_function", target=aten.native_group_norm_backward.default):
        gradient, x = node.args[:2]
        if x.meta["val"].dim() > 2 and all(isinstance(size, int) for size in (x.meta["val"].shape[1], node.args[8])):
            # The sums and the result are two loops. Each computes the gradient, which spares it a trip through memory.
            again = _repeated(gradient, x, node) if node.args[-1][0] else gradient
            layout = torch.contiguous_format if is_contiguous(node.meta["val"][0]) else torch.preserve_format
            rewrite_results(node, functools.partial(_backward, layout), again=again)


def _backward(layout: torch.memory_format, given: dict[str, Any]) -> list[Tensor | None]:
    x, weight, wanted = given["input"], given["weight"], given["output_mask"]
    images, channels, *pixel = x.shape
    wide, dims = torch.promote_types(x.dtype, torch.float32), list(range(2, x.dim()))
    grouped, spread = (images, given["group"], channels // given["group"]), (images, channels, *[1] * len(pixel))
    mean, scale = (given[name].to(wide).unsqueeze(2) for name in ("mean", "rstd"))

    def by_channel(tensor: Tensor) -> Tensor:
        return tensor.expand(grouped).reshape(spread)

    gradient = given["grad_out"].to(wide)
    of_bias = gradient.sum(dims).view(grouped)
    of_weight = (gradient * (x - by_channel(mean))).sum(dims).view(grouped) * scale
    stored = x.dtype if weight is None else weight.dtype
    affine = [it.view(images, channels).sum(0).to(stored) if is_wanted else None for it, is_wanted in zip((of_weight, of_bias), wanted[1:], strict=True)]
    if not wanted[0]:
        return [None, *affine]
    gain = scale if weight is None else scale * weight.view(grouped[1:])
    slope, shift = ((each * gain).mean(2, keepdim=True) / given["HxW"] for each in (of_weight, of_bias))
    result = given["again"] * by_channel(gain) - (x - by_channel(mean)) * by_channel(slope * scale) - by_channel(shift)
    return [result.to(x.dtype, memory_format=layout), *affine]


def _repeated(gradient: fx.Node, x: fx.Node, reader: fx.Node) -> fx.Node:
    """A copy of the pointwise work that only the reader needs, if that reads no more than `x` and one like it."""
    work: set[fx.Node] = set()
    node = reader.prev
    while node.op == "call_function" and len(work) < MOST_REPEATED:
        is_plain = (is_pointwise(node) or is_view(node)) and torch.is_tensor(node.meta.get("val")) and not can_draw(node)
        if is_plain and node is not x and node.users and all(it in work or (it, node) == (reader, gradient) for it in node.users):
            work.add(node)
        node = node.prev
    operands = {each for node in work for each in node.all_input_nodes} - work - {x}
    count = str(x.meta["val"].numel())
    if sum(torch.is_tensor(fake := it.meta["val"]) and str(fake.numel()) == count for it in operands) > 1:
        return gradient
    copies: dict[fx.Node, fx.Node] = {}
    with reader.graph.inserting_before(reader):
        for node in sorted(work):
            copies[node] = reader.graph.node_copy(node, lambda each: copies.get(each, each))
    return copies.get(gradient, gradient)

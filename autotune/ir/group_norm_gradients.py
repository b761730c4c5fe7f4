"""GroupNorm in a training step. Its forward is traced in parts, so that the backward of an activation after it can
recompute the norm's result. Its backward is one loop over each group where the planes allow that.
"""

import functools
from typing import Any

import torch
from torch import Tensor, fx

from autotune.ir.fakes import aten
from autotune.ir.loops.scalars import RUN, WARP_OF_PACKS
from autotune.ir.memory_order import is_pointwise
from autotune.ir.nodes import can_draw, is_view, name_of
from autotune.ir.recorder import rewrite_results
from autotune.ir.strides import is_contiguous

MOST_REPEATED = 32  # operations


def group_norm_in_parts(x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes: Any) -> Any:
    images, channels, pixels, groups, eps = sizes
    if not x.numel() or not x.is_contiguous() or x.dtype == torch.float64:
        return NotImplemented
    wide = x.float().view(images, groups, channels // groups * pixels)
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
        traced, result = node.args[1].meta["val"], node.meta["val"][0]
        is_fixed = all(isinstance(size, int) for size in (traced.shape[1], node.args[8]))
        if traced.dim() < 3 or traced.dtype == torch.float64 or not is_fixed:
            continue
        for at in range(4):
            _read_through_copies(node, at, may_narrow=at > 1)
        pixels, channels = node.args[7], traced.shape[1] // node.args[8]
        is_dense = all(is_contiguous(each.meta["val"]) for each in node.args[:2]) and node.args[-1][0]
        if is_dense and isinstance(pixels, int) and pixels % RUN == 0 and channels * pixels % WARP_OF_PACKS == 0:
            rewrite_results(node, functools.partial(_by_group, traced.dtype))
            continue
        # The sums and the result are two loops. Each computes the gradient, which spares it a trip through memory.
        copies = _repeated(node.args[0], node.args[1], node) if node.args[-1][0] else []
        readers = [user for pick in node.users if pick.args[1] == 0 for user in pick.users]
        is_shown = is_contiguous(result) and any(user.target is not aten.clone.default for user in readers)
        layout = torch.contiguous_format if is_shown else torch.preserve_format
        rewrite_results(node, functools.partial(_by_channel, traced.dtype, layout), again=[node.args[0], *copies][-1])
        for copy in reversed(copies):  # behind the sums, or their loop would take it
            min(copy.users).prepend(copy)


def _read_through_copies(node: Any, at: int, *, may_narrow: bool) -> None:
    """An operand before the copies and casts that PyTorch's kernel asks for."""
    while name_of(copy := node.args[at]) in ("alias", "clone", "to", "to_copy"):
        source = copy.args[0].meta["val"]
        narrows = source.element_size() > copy.meta["val"].element_size()
        if not source.is_floating_point() or (narrows and not may_narrow):
            return
        node.update_arg(at, copy.args[0])
        if not copy.users:
            node.graph.erase_node(copy)


def _by_group(dtype: torch.dtype, given: dict[str, Any]) -> list[Tensor | None]:
    """The loop that makes the input's gradient leaves partial sums of each channel for the other two."""
    x, weight, (mean, scale) = given["input"], given["weight"], _statistics(given)
    images, channels, groups = x.shape[0], x.shape[1], given["group"]
    grouped = (images, groups, channels // groups, given["HxW"])
    gradient, wide = (each.to(mean.dtype).view(grouped) for each in (given["grad_out"], x))
    product, mean, scale = gradient * wide, mean.unsqueeze(3), scale.unsqueeze(3)
    runs = [
        it.view(*grouped[:3], given["HxW"] // RUN, RUN).sum(4)
        for it in (product, gradient)
        if any(given["output_mask"][1:])
    ]
    gain = 1 if weight is None else weight.view(*grouped[1:3], 1)
    of_product, of_gradient = ((each * gain).mean((2, 3), keepdim=True) for each in (product, gradient))
    slope = (of_gradient * mean - of_product) * scale * scale * scale
    result = (gradient * (scale * gain) + wide * slope - (slope * mean + of_gradient * scale)).to(dtype).view(x.shape)
    mean, scale = (each.unsqueeze(3) for each in _statistics(given))
    return [result, *(_of_affine(dtype, given, (runs[0] - runs[1] * mean) * scale, runs[1]) if runs else [None] * 2)]


def _by_channel(dtype: torch.dtype, layout: torch.memory_format, given: dict[str, Any]) -> list[Tensor | None]:
    """One loop sums over each channel of each image, and from there the input's gradient is pointwise."""
    x, weight, (mean, scale) = given["input"], given["weight"], _statistics(given)
    images, channels, *pixel = x.shape
    grouped, spread = (images, given["group"], channels // given["group"]), (images, channels, *[1] * len(pixel))
    gradient, dims = given["grad_out"].to(mean.dtype), list(range(2, x.dim()))
    of_bias = gradient.sum(dims).view(grouped)
    of_weight = ((gradient * x).sum(dims).view(grouped) - of_bias * mean) * scale
    affine = _of_affine(dtype, given, of_weight, of_bias)
    if not given["output_mask"][0]:
        return [None, *affine]
    gain = scale.expand(grouped) * (1 if weight is None else weight.view(grouped[1:]))
    of_scale, of_mean = ((each * gain).mean(2, keepdim=True) / -given["HxW"] for each in (of_weight, of_bias))
    slope = of_scale.expand(grouped) * scale  # three numbers a channel, so that the last loop loads them in packs
    shift = of_mean - slope * mean
    result = given["again"] * gain.view(spread) + x * slope.view(spread) + shift.view(spread)
    return [result.to(dtype, memory_format=layout), *affine]


def _statistics(given: dict[str, Any]) -> list[Tensor]:
    return [given[name].float().unsqueeze(2) for name in ("mean", "rstd")]


def _of_affine(dtype: torch.dtype, given: dict[str, Any], of_weight: Tensor, of_bias: Tensor) -> list[Tensor | None]:
    """From their terms by image, group and channel, and by whatever comes after those."""
    dims, stored = [0, *range(3, of_bias.dim())], dtype if given["weight"] is None else given["weight"].dtype

    def total(terms: Tensor, at: int) -> Tensor | None:
        return terms.sum(dims).flatten().to(stored) if given["output_mask"][at] else None

    return [total(of_bias, 2), total(of_weight, 1)][::-1]  # a stage grows from the later, which leads to the other


def _repeated(gradient: fx.Node, x: fx.Node, reader: fx.Node) -> list[fx.Node]:
    """A copy of the pointwise work that only the reader needs, if that reads no more than `x` and one like it."""

    def is_large(node: fx.Node) -> bool:
        return torch.is_tensor(fake := node.meta.get("val")) and str(fake.numel()) == str(x.meta["val"].numel())

    work, node = set[fx.Node](), reader.prev
    while node.op == "call_function" and len(work) < MOST_REPEATED:
        is_private = node.users and all(it in work or (it, node) == (reader, gradient) for it in node.users)
        if is_private and node is not x and is_large(node) and (is_pointwise(node) or is_view(node)):
            work |= set() if can_draw(node) else {node}
        node = node.prev
    if sum(map(is_large, {each for node in work for each in node.all_input_nodes} - work - {x})) > 1:
        return []
    copies: dict[fx.Node, fx.Node] = {}
    with reader.graph.inserting_before(reader):
        for node in sorted(work):
            copies[node] = reader.graph.node_copy(node, lambda each: copies.get(each, each))
    return list(copies.values())

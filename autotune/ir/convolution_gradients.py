"""A convolution's backward in half precision and channels_last, as one operation for each of its three gradients."""

import operator
from typing import Any

import torch
from torch import fx

from autotune.ir.fakes import aten
from autotune.ir.nodes import arguments_of
from autotune.ir.recorder import insert, rewrite
from autotune.ir.strides import is_contiguous

NHWC, NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
DATA, WEIGHT, BIAS = range(3)


def split_convolution_gradients(graph: fx.Graph) -> None:
    for node in filter(_suits, graph.find_nodes(op="call_function", target=aten.convolution_backward.default)):
        if not _has_channels_last(node.args[0]):
            node.update_arg(0, insert(node.args[0], _in_channels_last))
        for pick in [user for user in node.users if user.users]:
            _compute_alone(pick, node)
        for each in (*node.users, node):
            graph.erase_node(each)
    for node in graph.find_nodes(op="call_function", target=operator.getitem):
        if node.args[0].target is aten.convolution_backward.default and not node.users:
            graph.erase_node(node)


def _compute_alone(pick: Any, node: fx.Node) -> None:
    wanted, traced, readers = pick.args[1], pick.meta["val"], list(pick.users)
    pick.target, pick.args, pick.kwargs = node.target, node.args, node.kwargs
    gradient = rewrite(pick, {DATA: _of_data, WEIGHT: _of_weight, BIAS: _of_bias}[wanted])
    if gradient.target in (aten.conv2d.default, operator.getitem):  # the recorder's convolutions are all NCHW
        gradient.meta["val"] = traced
    if wanted == WEIGHT and gradient.target is operator.getitem:  # a kernel makes its contiguous view
        view = insert(gradient, lambda each: each.permute(NHWC).permute(NCHW))
        for reader in readers:
            reader.replace_input_with(gradient, view)


def _suits(node: fx.Node) -> bool:
    given = arguments_of(node)
    dy, x, weight = (given[name].meta["val"] for name in ("grad_output", "input", "weight"))
    numbers = [*weight.shape, *given["stride"], *given["padding"], *given["dilation"], given["groups"]]
    if given["transposed"] or len(numbers) != 11 or not all(isinstance(each, int) for each in numbers):
        return False
    images = [given["input"], *(user for user in node.users if user.users and user.args[1:] != (BIAS,))]
    is_half = dy.element_size() == 2 and dy.dtype == x.dtype == weight.dtype and weight.numel() > 0
    is_picked = all(user.target is operator.getitem for user in node.users)
    return is_half and is_picked and not is_contiguous(x) and all(map(_has_channels_last, images))


def _of_data(given: dict[str, Any]) -> Any:
    """With a stride of 1, it is the convolution with the filter mirrored, and its two kinds of channel swapped."""
    dy, weight, groups = given["grad_output"], given["weight"], given["groups"]
    axes = zip(weight.shape[2:], given["dilation"], given["padding"], strict=True)
    padding = [dilation * (kernel - 1) - pad for kernel, dilation, pad in axes]
    if _is_product(given):
        return (dy.permute(NHWC) @ weight.flatten(1)).permute(NCHW)
    if set(given["stride"]) != {1} or min(padding) < 0 or is_contiguous(dy):  # then PyTorch's result could be NCHW
        return _in_pytorch(DATA, given)
    swapped = weight.flip(2, 3).unflatten(0, (groups, -1)).permute(0, 2, 3, 4, 1)
    mirrored = swapped.clone(memory_format=torch.contiguous_format).flatten(0, 1).permute(NCHW)
    return aten.conv2d(dy, mirrored, None, [1, 1], padding, given["dilation"], groups)


def _of_weight(given: dict[str, Any]) -> Any:
    """It is a product over the pixels. No operator gathers windows for one, so kernels/im2col.py matches PyTorch's."""
    if given["groups"] != 1:
        return _in_pytorch(WEIGHT, given)
    dy, x = (given[name].permute(NHWC) for name in ("grad_output", "input"))
    if _is_product(given):
        return (dy.flatten(0, 2).t() @ x.flatten(0, 2)).view(given["weight"].shape)
    images = {"grad_output": dy.permute(NCHW), "input": x.permute(NCHW)}
    return _in_pytorch(WEIGHT, given | images)


def _of_bias(given: dict[str, Any]) -> Any:
    return given["grad_output"].permute(NHWC).sum((0, 1, 2))


def _is_product(given: dict[str, Any]) -> bool:
    return {*given["weight"].shape[2:], *given["stride"], given["groups"]} == {1} and not any(given["padding"])


def _in_pytorch(wanted: int, given: dict[str, Any]) -> Any:
    return aten.convolution_backward(*(given | {"output_mask": [at == wanted for at in range(3)]}).values())[wanted]


def _has_channels_last(node: Any) -> bool:
    return is_contiguous(node.meta["val"].permute(NHWC))


def _in_channels_last(image: Any) -> Any:
    return image.clone(memory_format=torch.channels_last)

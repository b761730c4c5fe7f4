"""A convolution's backward in half precision, as one operation in channels_last for each of its three gradients.

cuDNN would copy NCHW operands into that layout for each gradient. Here one copy serves all.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from autotune.ir.fakes import aten
from autotune.ir.nodes import arguments_of, shape_of
from autotune.ir.recorder import insert, rewrite
from autotune.ir.strides import is_contiguous

NHWC, NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
DATA, WEIGHT, BIAS = range(3)


def split_convolution_gradients(graph: fx.Graph) -> None:
    for node in filter(_suits, graph.find_nodes(op="call_function", target=aten.convolution_backward.default)):
        if len(shape_of(node.args[0])) == 3:
            _as_images(node)
        _into_channels_last(node)
        for pick in [user for user in node.users if user.users]:
            _compute_alone(pick, node)
        for each in (*node.users, node):
            graph.erase_node(each)


def drop_unwanted_gradients(graph: fx.Graph) -> None:
    """A family takes a convolution's backward whose one reader picks its one gradient."""
    for node in graph.find_nodes(op="call_function", target=operator.getitem):
        if node.args[0].target is aten.convolution_backward.default and not node.users:
            graph.erase_node(node)


def _suits(node: Any) -> bool:
    given = arguments_of(node)
    dy, x, weight = (given[name].meta["val"] for name in ("grad_output", "input", "weight"))
    settings = [given[name] for name in ("stride", "padding", "dilation")]
    numbers = [*weight.shape, *(each for setting in settings for each in setting), *given["output_padding"]]
    is_half = dy.element_size() == 2 and dy.dtype == x.dtype == weight.dtype
    if not is_half or x.dim() > 4 or any(len(each) != x.dim() - 2 for each in settings) or node.kwargs:
        return False
    if not all(isinstance(each, int) for each in (*numbers, given["groups"])) or not weight.numel():
        return False
    if any(user.target is not operator.getitem for user in node.users):
        return False
    if given["transposed"] and any(map(operator.ge, given["output_padding"], given["stride"])):
        return False
    # PyTorch takes its results' layout from the image that the windows lie on. One pixel, or one channel, shows none.
    _, channels, *plane = shape_of(given["grad_output" if given["transposed"] else "input"])
    if channels == "1" or set(plane) == {"1"}:
        return _is_product(given | {"weight": weight}) and not given["transposed"]
    return _has_channels_last(given["input"]) or _is_worth_copies(node, x, weight, given["groups"])


def _is_worth_copies(node: fx.Node, x: Any, weight: Any, groups: int) -> bool:
    """cuDNN needs none for a 1 x 1 filter. The copy back is slow unless a channel's pixels come in packs of 8."""
    wanted, pixels = [pick.args[1] for pick in _images_of(node)], math.prod(x.shape[2:])
    if groups != 1:
        return WEIGHT in wanted and weight.shape[:2] == (groups, 1)
    has_packs = isinstance(pixels, int) and pixels % 8 == 0
    return WEIGHT in wanted and math.prod(weight.shape[2:]) > 1 and (has_packs or DATA not in wanted)


def _as_images(node: Any) -> None:
    """A line is an image with a height of 1."""
    for at in range(3):
        node.update_arg(at, insert(node.args[at], lambda line: line.unsqueeze(2)))
    for at, along_height in {4: 1, 5: 0, 6: 1, 8: 0}.items():
        node.update_arg(at, [along_height, *node.args[at]])
    for pick in _images_of(node):
        _hand_on(pick, pick.meta["val"].unsqueeze(2), lambda image: image.squeeze(2))


def _into_channels_last(node: Any) -> None:
    for at in () if _has_channels_last(node.args[1]) else (0, 1):
        if not _has_channels_last(node.args[at]):
            view: Any = insert(node.args[at], lambda image: aten.permute_copy(image, NHWC).permute(NCHW))
            node.update_arg(at, view)
            for each in (view.args[0], view):  # or the copies of all saved images would be made at the start
                node.prepend(each)
    if not _has_channels_last(node.args[0]):
        node.update_arg(0, insert(node.args[0], _in_channels_last))
    for pick in _images_of(node):
        if not _has_channels_last(pick):
            _hand_on(
                pick, _in_channels_last(pick.meta["val"]), lambda image: aten.permute_copy(image.permute(NHWC), NCHW)
            )


def _compute_alone(pick: Any, node: fx.Node) -> None:
    wanted, traced = pick.args[1], pick.meta["val"]
    pick.target, pick.args, pick.kwargs = node.target, node.args, node.kwargs
    gradient = rewrite(pick, {DATA: _of_data, WEIGHT: _of_weight, BIAS: _of_bias}[wanted])
    if gradient.target is aten.conv2d.default:  # the recorder's convolutions are all NCHW
        gradient.meta["val"] = traced
    elif gradient.target is operator.getitem:  # a kernel makes its contiguous view
        _hand_on(gradient, traced, _through_memory_order)


def _of_data(given: dict[str, Any]) -> Any:
    """With a stride of 1, it is the convolution with the filter mirrored, and its two kinds of channel swapped."""
    dy, weight, groups = given["grad_output"], given["weight"], given["groups"]
    if given["transposed"]:
        return aten.conv2d(dy, weight, None, given["stride"], given["padding"], given["dilation"], groups)
    axes = zip(weight.shape[2:], given["dilation"], given["padding"], strict=True)
    padding = [dilation * (kernel - 1) - pad for kernel, dilation, pad in axes]
    if _is_product(given):
        return (dy.permute(NHWC) @ weight.flatten(1)).permute(NCHW)
    if set(given["stride"]) != {1} or min(padding) < 0 or is_contiguous(dy):  # then PyTorch's result could be NCHW
        return _in_pytorch(DATA, given | {"grad_output": _through_memory_order(dy)})
    swapped = weight.flip(2, 3).unflatten(0, (groups, -1)).permute(0, 2, 3, 4, 1)
    mirrored = swapped.clone(memory_format=torch.contiguous_format).flatten(0, 1).permute(NCHW)
    return aten.conv2d(dy, mirrored, None, [1, 1], padding, given["dilation"], groups)


def _of_weight(given: dict[str, Any]) -> Any:
    """It is a sum over the pixels. No operator gathers windows for one, so the families match PyTorch's."""
    dy, x = (given[name] for name in ("grad_output", "input")[:: -1 if given["transposed"] else 1])
    if _is_product(given):
        return (dy.permute(NHWC).flatten(0, 2).t() @ x.permute(NHWC).flatten(0, 2)).view(given["weight"].shape)
    images = {"grad_output": _through_memory_order(dy), "input": _through_memory_order(x)}
    return _in_pytorch(WEIGHT, given | images | {"bias_sizes": None, "transposed": False, "output_padding": [0, 0]})


def _of_bias(given: dict[str, Any]) -> Any:
    return given["grad_output"].permute(NHWC).sum((0, 1, 2))


def _is_product(given: dict[str, Any]) -> bool:
    return {*given["weight"].shape[2:], *given["stride"], given["groups"]} == {1} and not any(given["padding"])


def _in_pytorch(wanted: int, given: dict[str, Any]) -> Any:
    return aten.convolution_backward(*(given | {"output_mask": [at == wanted for at in range(3)]}).values())[wanted]


def _images_of(node: fx.Node) -> list[Any]:
    return [pick for pick in node.users if pick.users and pick.args[1] != BIAS]


def _hand_on(node: fx.Node, fake: Any, function: Callable[[Any], Any]) -> None:
    """The node gives that result from now on, and its readers get what the function makes of it."""
    readers, node.meta["val"] = list(node.users), fake
    made = insert(node, function)
    for reader in readers:
        reader.replace_input_with(node, made)


def _has_channels_last(node: Any) -> bool:
    return is_contiguous(node.meta["val"].movedim(1, -1))


def _in_channels_last(image: Any) -> Any:
    return image.clone(memory_format=torch.channels_last)


def _through_memory_order(image: Any) -> Any:
    return image.permute(NHWC).permute(NCHW)

"""The tensor cores want an image's channels innermost, so a half-precision model in NCHW is planned in channels_last.

From a convolution on, operations that take either layout keep that one. All others get a copy with the traced strides,
which a loop reads through for nothing.
"""

import functools
import re
from typing import Any

import torch
from torch import fx

from autotune.ir.fakes import aten
from autotune.ir.limits import groups_fill_packs
from autotune.ir.nodes import (
    arguments_of,
    can_draw,
    is_tagged_pointwise,
    name_of,
    origin_of,
    owners_in,
    shape_of,
    written_in,
)
from autotune.ir.recorder import rewrite
from autotune.ir.strides import depends_on_strides, is_contiguous

_KEEPS_LAYOUT = re.compile(r"conv2d|batch_norm|(max|avg)_pool2d|cat|constant_pad_nd|hardswish|leaky_relu")
LAST = torch.channels_last


def convolve_lines_as_images(graph: fx.Graph) -> None:
    """A dense convolution in one dimension is one of an image with a single line."""

    def as_image(given: dict[str, Any]) -> Any:
        x, weight, bias, stride, padding, dilation, _ = given.values()
        settings = [1, *stride], [0, *padding], [1, *dilation]
        return aten.conv2d(x.contiguous().unsqueeze(2), weight.contiguous().unsqueeze(2), bias, *settings).squeeze(2)

    for node in graph.find_nodes(op="call_function", target=aten.conv1d.default):
        fake = node.meta["val"]
        if fake.element_size() == 2 and fake.dim() == 3 and is_contiguous(fake) and arguments_of(node)["groups"] == 1:
            rewrite(node, as_image)


def multiply_patches(graph: fx.Graph) -> None:
    """Where an NCHW convolution's windows tile the image, a patch is a row of a linear layer, whose weights stay put.

    That pays where the image has too few channels to be gathered, or is one patch, and so smaller than the weights.
    """

    def as_layer(given: dict[str, Any]) -> Any:
        x, weight = given["input"], given["weight"]
        patches = x.unflatten(3, (-1, weight.shape[3])).unflatten(2, (-1, weight.shape[2])).permute(0, 2, 4, 1, 3, 5)
        rows = patches.contiguous().flatten(3)
        return aten.linear(rows, weight.flatten(1), given["bias"]).permute(0, 3, 1, 2).contiguous()

    for node in graph.find_nodes(op="call_function", target=aten.conv2d.default):
        x, weight, _, stride, padding, dilation, groups = arguments_of(node).values()
        is_nchw = all(is_contiguous(each.meta["val"]) for each in (node, x, weight))
        sizes = (*x.meta["val"].shape[1:], *weight.meta["val"].shape[2:])
        is_plain = groups == 1 and not any(padding) and set(dilation) == {1} and node.meta["val"].element_size() == 2
        if is_nchw and is_plain and _is_image(x) and all(isinstance(size, int) for size in sizes):
            channels, height, width, *kernel = sizes
            tiles = list(stride) == kernel and not (height % kernel[0] or width % kernel[1])
            if kernel != [1, 1] and ([height, width] == kernel or (tiles and channels < 8)):
                rewrite(node, as_layer)


def choose_channels_last(graph: fx.Graph) -> None:
    if depends_on_strides(graph):
        return
    owners = owners_in(graph)
    written, returned = written_in(owners), set(graph.output_node().all_input_nodes)
    changed: set[fx.Node] = set()

    @functools.cache
    def copy(source: fx.Node, layout: torch.memory_format) -> fx.Node:
        with graph.inserting_after(source if source.op != "placeholder" else graph.find_nodes(op="placeholder")[-1]):
            node = graph.call_function(aten.clone.default, (source,), {"memory_format": layout})
        node.meta |= {**origin_of(source), "val": source.meta["val"].clone(memory_format=layout), "is_view": False}
        return node

    for node in list(graph.nodes):
        images = [each for each in node.all_input_nodes if _is_image(each) and each is not _weight_of(node)]
        is_free = _is_image(node) and written.isdisjoint(owners.get(each) for each in (node, *images))
        # What a backward needs is returned, and would be copied at every layer.
        starts = is_free and _starts(node) and returned.isdisjoint([node, *images])
        if starts or (is_free and _follows(node) and not changed.isdisjoint(images)):
            changed.add(node)
            node.meta["val"] = node.meta["val"].clone(memory_format=LAST)
            for image in images:
                if image not in changed and shape_of(image)[2:] != ["1", "1"]:
                    node.replace_input_with(image, copy(image, LAST))
        else:
            for image in filter(changed.__contains__, node.all_input_nodes):
                node.replace_input_with(image, copy(image, torch.contiguous_format))


def _is_image(node: fx.Node) -> bool:
    fake = node.meta.get("val")
    return isinstance(fake, torch.Tensor) and fake.dim() == 4 and fake.layout == torch.strided


def _weight_of(node: Any) -> Any:
    return node.args[1] if node.target is aten.conv2d.default else None


def _starts(node: Any) -> bool:
    return node.target is aten.conv2d.default and node.meta["val"].element_size() == 2 and _follows(node)


def _follows(node: Any) -> bool:
    given = arguments_of(node)
    is_grouped = node.target is aten.conv2d.default and given["groups"] != 1 and shape_of(given["weight"])[1] != "1"
    if is_grouped and not groups_fill_packs(given["weight"].meta["val"].shape, given["groups"]):
        return False
    takes_either = is_tagged_pointwise(node) or _KEEPS_LAYOUT.fullmatch(name_of(node))
    is_plain = "memory_format" not in node.kwargs and not (can_draw(node) or given.get("training"))
    is_nchw = is_contiguous(node.meta["val"]) and not is_contiguous(node.meta["val"].permute(0, 2, 3, 1))
    return bool(takes_either and is_plain and is_nchw and not node.target._schema.is_mutable)

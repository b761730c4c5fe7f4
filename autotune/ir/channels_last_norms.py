"""Keeping channels_last through group and instance norms.

PyTorch's kernels for them copy their input to NCHW, and all that follows stays so until a convolution copies it back.
This pass gives those results channels_last strides in the trace, and copies only for a reader that could tell.
"""

import re
from typing import Any

import torch
from torch import fx

from autotune.ir.fakes import aten
from autotune.ir.memory_order import channels_last, inverse, is_pointwise
from autotune.ir.nodes import can_draw, is_view, name_of, origin_of, owners_in, written_by, written_in
from autotune.ir.recorder import rewrite
from autotune.ir.strides import depends_on_strides, is_contiguous, memory_order

_NORMS = (aten.group_norm.default, aten.instance_norm.default)
_COPIES = (aten.clone.default, aten.contiguous.default)
_HANDS_LAYOUT_ON = re.compile(r"cat|batch_norm|constant_pad_nd|upsample_\w+|(conv|max_pool|avg_pool)[23]d")


def keep_channels_last(graph: fx.Graph) -> None:
    if not any(node.target in _NORMS for node in graph.nodes) or depends_on_strides(graph):
        return
    written = written_in(owners := owners_in(graph))
    changed: dict[fx.Node, None] = {}  # the results that PyTorch makes contiguous
    for node in list(graph.nodes):
        if is_view(node) or written_by(node) or owners[node] in written or can_draw(node):
            continue
        if node.target in _NORMS and (x := _source_of(node.args[0])) and owners.get(x) not in written:
            was_contiguous, copy = is_contiguous(node.meta["val"]), node.args[0]
            node.update_arg(0, x)
            if not copy.users:  # type: ignore[union-attr]
                graph.erase_node(copy)
            has_fixed_groups = node.target is aten.group_norm.default and isinstance(x.meta["val"].shape[1], int)
            result = _split_group_norm(node) if has_fixed_groups else _with_channels_last(node)
            changed |= {result: None} if was_contiguous else {}
        elif any(each in changed for each in node.all_input_nodes) and _can_follow(node):
            changed[_with_channels_last(node)] = None
    for node in changed:
        _copy_for_readers(node)


def _source_of(x: Any) -> Any:
    """The operand, or what it is a copy of, if that is channels_last."""
    sources = (x, x.args[0]) if x.target in _COPIES else (x,)
    return next((each for each in sources if memory_order(each.meta["val"]) == channels_last(each)), None)


def _can_follow(node: Any) -> bool:
    fake = node.meta.get("val")
    if not isinstance(fake, torch.Tensor) or not is_contiguous(fake) or node.target in _COPIES:
        return False
    keeps_rank = all(each.meta["val"].dim() == fake.dim() for each in node.all_input_nodes if _is_channels_last(each))
    return keeps_rank and (is_pointwise(node) or bool(_HANDS_LAYOUT_ON.fullmatch(name_of(node))))


def _is_channels_last(node: fx.Node) -> bool:
    fake = node.meta.get("val")
    return isinstance(fake, torch.Tensor) and fake.dim() > 2 and is_contiguous(fake.permute(channels_last(node)))


def _with_channels_last(node: fx.Node) -> fx.Node:
    fake, order = node.meta["val"], channels_last(node)
    node.meta["val"] = fake.new_empty([fake.shape[dim] for dim in order]).permute(inverse(order))
    return node


def _copy_for_readers(node: fx.Node) -> None:
    readers = [each for each in node.users if is_view(each) or not _is_channels_last(each)]
    readers = [each for each in readers if not each.meta.get("takes_channels_last")]
    if readers:
        with node.graph.inserting_after(node):
            copy = node.graph.call_function(aten.clone.default, (node,), {"memory_format": torch.contiguous_format})
        copy.meta |= {**origin_of(node), "val": node.meta["val"].new_empty(node.meta["val"].shape)}
        for reader in readers:
            reader.replace_input_with(node, copy)


def group_norm_by_channel(given: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The result, each group's mean and the reciprocal of its deviation.

    A group's elements lie in short runs, so each channel's moments are taken first, and merged afterwards.
    """
    order = [0, *range(2, given["input"].dim()), 1]
    x = given["input"].permute(order)
    images, *pixel, channels = x.shape
    grouped, spread = (given["num_groups"], channels // given["num_groups"]), (images, *[1] * len(pixel), channels)
    moments = torch.var_mean(x.flatten(1, -2).float(), 1, correction=0)
    variances, means = (each.view(images, *grouped) for each in moments)
    mean = means.mean(2, keepdim=True)
    variance = variances.mean(2, keepdim=True) + (means - mean).square().mean(2, keepdim=True)
    reciprocal = (variance + given["eps"]).rsqrt()
    scale = reciprocal.expand(images, *grouped)
    scale = scale.clone() if given["weight"] is None else scale * given["weight"].view(grouped)
    shift = -mean * scale if given["bias"] is None else given["bias"].view(grouped) - mean * scale
    return (x * scale.view(spread) + shift.view(spread)).to(x.dtype).permute(inverse(order)), mean, reciprocal


def _split_group_norm(norm: fx.Node) -> fx.Node:
    order = channels_last(norm)
    x: Any = norm.args[0]
    readers = set(x.users)
    result = rewrite(norm, lambda given: group_norm_by_channel(given)[0])
    for view in x.users.keys() - readers:
        view.meta["takes_channels_last"] = True
    result.meta["permuted_back_from"] = order
    return result

"""Passes over the joint graph of a training step that let the partitioner save less for the backward."""

import operator
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from autotune.ir.fakes import aten
from autotune.ir.nodes import arguments_of, name_of, shape_of
from autotune.ir.strides import is_contiguous

_NATIVE_NORMS = ("native_layer_norm", "native_batch_norm_legit", "native_batch_norm_legit_functional")


def see_through_detach(graph: fx.Graph) -> None:
    """Autograd detaches a result that it saves, and the partitioner recomputes nothing behind that."""
    for node in graph.find_nodes(op="call_function", target=aten.detach.default):
        if graph.output_node() not in node.users:
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)


def gather_first(graph: fx.Graph) -> None:
    """A loss picks its label's score before the casts and shifts of a log-softmax, which then need not be stored."""
    waiting: list[Any] = list(graph.find_nodes(op="call_function", target=aten.gather.default))
    for node in waiting:
        source, dim, index = node.args[:3]
        _cast_last(source)
        if source.target not in (aten._to_copy.default, aten.sub.Tensor) or source.kwargs.keys() - {"dtype"}:
            continue
        x, *shifts = source.args
        of_rows = shape_of(source)
        of_rows[dim : dim + 1 or None] = ["1"]
        are_of_rows = all(isinstance(it, fx.Node) and shape_of(it) == of_rows for it in (index, *shifts))
        if are_of_rows and shape_of(x) == shape_of(source):
            with graph.inserting_before(node):
                waiting.append(picked := graph.call_function(node.target, (x, dim, index)))
            picked.meta = node.meta | {"val": node.meta["val"].to(x.meta["val"].dtype, copy=True)}
            node.target, node.args, node.kwargs = source.target, (picked, *shifts), source.kwargs


def _cast_last(view: Any) -> None:
    """A view of a cast becomes the cast of a view."""
    cast = view.args[0] if view.target is aten.view.default else None
    if cast and cast.target is aten._to_copy.default and is_contiguous((source := cast.args[0]).meta["val"]):
        with view.graph.inserting_before(view):
            viewed = view.graph.call_function(view.target, (source, *view.args[1:]))
        viewed.meta = view.meta | {"val": source.meta["val"].view(view.meta["val"].shape)}
        view.target, view.args, view.kwargs = cast.target, (viewed,), cast.kwargs
        view.meta["val"] = view.meta["val"].clone()


def save_before_copies(graph: fx.Graph) -> None:
    """A norm's backward takes its input as a copy in another layout or a wider type, which a loop can read through."""
    for node in [node for node in graph.nodes if name_of(node).endswith("_norm_backward")]:
        copy: Any = node.args[1]
        while copy.target in (aten.clone.default, aten._to_copy.default):
            source, result = copy.args[0].meta["val"], copy.meta["val"]
            if source.element_size() > result.element_size() or source.device != result.device:
                break
            copy.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
            copy = copy.args[0]


def forget_unread_statistics(graph: fx.Graph) -> None:
    """A BatchNorm's backward takes the running statistics and the batch's. In eval the latter may be empty."""
    for node in graph.find_nodes(op="call_function", target=aten.native_batch_norm_backward.default):
        given = arguments_of(node)
        changes: dict[str, Any] = dict.fromkeys(["running_mean", "running_var"] if given["train"] else [])
        if not given["train"] and given["save_mean"]:
            traced, running = (given[name].meta["val"] for name in ("save_mean", "running_mean"))
            fake = traced.new_empty(0, dtype=torch.promote_types(traced.dtype, running.dtype))  # as the kernels demand
            with graph.inserting_before(node):
                empty = graph.call_function(aten.zeros.default, ([0],), {"dtype": fake.dtype, "device": fake.device})
            empty.meta = node.meta | {"val": fake, "recompute": CheckpointPolicy.MUST_RECOMPUTE}
            changes = dict.fromkeys(["save_mean", "save_invstd"], empty)
        node.args, node.kwargs = tuple((given | changes).values()), {}


def correct_types_of_statistics(graph: fx.Graph) -> None:
    """A norm with float32 weights saves float32 statistics. On the CPU, a trace gives them the input's type."""
    for node in [node for node in graph.nodes if name_of(node) in _NATIVE_NORMS]:
        others = [each.meta["val"] for each in node.all_input_nodes[1:] if torch.is_tensor(each.meta["val"])]
        result, mean, scale, *rest = node.meta["val"]
        if mean.element_size() == 2 and any(each.dtype == torch.float32 for each in others):
            node.meta["val"] = (result, mean.float(), scale.float(), *rest)
            for pick in (user for user in node.users if user.target is operator.getitem and user.args[1] in (1, 2)):
                pick.meta["val"] = node.meta["val"][pick.args[1]]


SAVING_LESS = (
    see_through_detach,
    gather_first,
    save_before_copies,
    forget_unread_statistics,
    correct_types_of_statistics,
)

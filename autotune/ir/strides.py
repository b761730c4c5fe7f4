"""Where a model's result depends on the strides that it is called with, which a trace cannot know."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from autotune.ir.graph import VIEW_OR_COPY
from autotune.ir.nodes import arguments_of, is_view, name_of, owners_in, written_by, written_in

_READ_STRIDES = ("aten.view_as_complex.", "aten.view.dtype", "aten.as_strided")


def mark_strided(graph: fx.Graph) -> None:
    """Marks the values that no kernel may make, since the model would notice that they are contiguous."""
    written = written_in(owners := owners_in(graph))
    reshapes = (node for node in graph.nodes if name_of(node) in ("view", "view_as") or _may_copy(node))
    if depends_on_strides(graph) or any(owners[node] in written for node in reshapes):
        shown = showing_strides(graph)
        for node in graph.nodes:
            node.meta["is_strided"] = node in shown or not is_contiguous(node.meta.get("val"))


def depends_on_strides(graph: fx.Graph) -> bool:
    return any(str(node.target).startswith(_READ_STRIDES) for node in graph.nodes) or bool(showing_strides(graph))


def showing_strides(graph: fx.Graph) -> set[fx.Node]:
    """The values whose strides decide a result, and all that they are made from: PyTorch hands strides on."""
    found = {node.all_input_nodes[0] for node in graph.nodes if name_of(node).startswith("as_strided")}
    found.update(_perhaps_overwritten(graph))
    for node in reversed(graph.nodes):
        if node in found:
            found.update(node.all_input_nodes)
    return found


def is_contiguous(fake: Any) -> bool:
    """Whether it is so at the traced sizes. Asking the tensor itself would add conditions to the graph."""
    if not isinstance(fake, torch.Tensor) or fake.layout != torch.strided:
        return True
    dense = 1
    for pair in zip(fake.shape[::-1], fake.stride()[::-1], strict=True):
        size, stride = (each if isinstance(each, int) else each.node.hint for each in pair)
        if size is None or (size != 1 and stride != dense):  # None where it depends on data
            return False
        dense *= size
    return True


def memory_order(fake: Any) -> list[int] | None:
    """The dimensions of a tensor that is dense but not contiguous, the outermost first. Else None."""
    if is_contiguous(fake):
        return None
    sizes, strides = (
        [each if isinstance(each, int) else each.node.hint for each in it] for it in (fake.shape, fake.stride())
    )
    if None in (*sizes, *strides):
        return None
    order = sorted(range(len(sizes)), key=lambda dim: (-strides[dim], sizes[dim] == 1))
    if sizes[0] == 1:  # so that a batch of one, whatever its stride, has the order of any other
        order.sort(key=bool)
    return order if is_contiguous(fake.permute(order)) else None


def _may_copy(node: fx.Node) -> bool:
    """Whether its operand's strides decide if it is a view or a copy."""
    memory_format = arguments_of(node).get("memory_format") if name_of(node) == "to" else None
    return name_of(node) in VIEW_OR_COPY or memory_format not in (None, torch.preserve_format)


def _perhaps_overwritten(graph: fx.Graph) -> Iterator[fx.Node]:
    """Each written tensor, and what is read after the write and shares its memory only if a reshape was a view."""
    lineages: dict[fx.Node, tuple[fx.Node, ...]] = {}  # the tensor that owns the memory, then each such reshape
    for node in graph.nodes:
        may_copy = _may_copy(node)
        sources = written_by(node) or (node.all_input_nodes if may_copy or is_view(node) else [])
        lineages[node] = lineages[sources[0]] + (node,) * may_copy if sources else (node,)

    read_later = {lineage[0]: set[fx.Node]() for lineage in lineages.values() if len(lineage) > 1}  # by their owner
    for node in graph.find_nodes(op="placeholder"):
        read_later.get(node, set()).add(node)
    for node in reversed(graph.nodes):
        read_later.get(lineages[node][0], set()).discard(node)
        for target in written_by(node):
            for other in read_later.get(lineages[target][0], ()):
                yield from (target, other) if lineages[other] != lineages[target] else ()
        for operand in node.all_input_nodes:
            read_later.get(lineages[operand][0], set()).add(operand)

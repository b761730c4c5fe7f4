"""Passes over writes. Only those that the caller can see stay: to inputs, parameters and buffers."""

import collections
import contextlib
import operator
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch.fx.experimental.sym_node import SymNode

from autotune.ir.fakes import Fakes, aten, storage_of
from autotune.ir.graph import leaves_of
from autotune.ir.nodes import (
    are_alike,
    arguments_of,
    can_draw,
    changes_strides,
    is_idle_dropout,
    is_view,
    name_of,
    origin_of,
    owners_in,
    updated_by,
    written_by,
)
from autotune.ir.recorder import Recorder
from autotune.ir.strides import depends_on_strides

_VIEW_OF = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}
_EVERYTHING = ((), (0, sys.maxsize))  # the bounds of `:`
_DEFINED: dict[Any, Any] = {
    aten.empty.memory_format: aten.zeros.default,
    aten.empty_like.default: aten.zeros_like.default,
    aten.new_empty.default: aten.new_zeros.default,
}


def functionalise(graph: fx.Graph) -> None:
    """Writes to the model's own tensors become operations that make new ones, and so can move and be fused.

    PyTorch's functionalisation gets only those writes and the views before them, as it would take other operators
    apart. It would also settle whether a reshape is a view, so a graph whose result depends on that stays as it is.
    """
    owners = owners_in(graph)
    last_writes = {owners[target]: node for node in graph.nodes for target in written_by(node)}
    statistics = {owners[target] for node in graph.nodes for target in updated_by(node)}
    last_writes = {
        owner: last for owner, last in last_writes.items() if owner.op == "call_function" and owner not in statistics
    }
    if not last_writes or depends_on_strides(graph):
        return
    recorder = Recorder(graph, Fakes(next(iter(last_writes)).meta["val"].fake_mode))
    try:
        with recorder.recording(), _keeping_views(), mock.patch.object(SymNode, "guard_int", _fixed_size):
            replaced, operands = _replayed(recorder, owners, last_writes)
    except Exception:  # PyTorch refuses some, such as a custom operator's write. Left in place, they are right too.
        for node in reversed(recorder.recorded):
            graph.erase_node(node)
        return
    for node, (args, kwargs) in operands.items():
        node.args, node.kwargs = args, kwargs
    for node in reversed(replaced):
        graph.erase_node(node)
    for node in reversed(recorder.recorded):
        if not node.users and not can_draw(node):
            graph.erase_node(node)
    for owner in last_writes:  # a kernel can compute zeros, where it would have to load what is undefined
        owner.target = _DEFINED.get(owner.target, owner.target)


def _replayed(
    recorder: Recorder, owners: dict[fx.Node, fx.Node], last_writes: dict[fx.Node, fx.Node]
) -> tuple[list[fx.Node], dict[fx.Node, Any]]:
    """Adds the new nodes. Returns those that they replace, and the new arguments of those that read them."""
    functional: dict[fx.Node, Any] = {}
    replaced, operands, unfinished = [], {}, dict(last_writes)

    def tensor(node: fx.Node) -> Any:
        return functional[node] if node in functional else recorder.tensors(node)

    def present_value(node: fx.Node) -> Any:
        if node not in functional:
            return node
        torch._sync(functional[node])  # type: ignore[attr-defined, no-untyped-call]
        return recorder.nodes(torch._from_functional_tensor(functional[node]))

    for node, owner in owners.items():
        recorder.origin = origin_of(node)
        picks = node.target is operator.getitem and node.args[0] in functional
        with recorder.graph.inserting_before(node):
            if picks or (owner in unfinished and owner is not node):
                args, kwargs = fx.map_arg((node.args, node.kwargs), tensor)
                functional[node] = _called_again(node, args, kwargs)
                replaced.append(node)
                if written_by(node):  # PyTorch would put the part back only when the whole is next read
                    present_value(owner)
            elif any(each in functional for each in node.all_input_nodes):
                operands[node] = fx.map_arg((node.args, node.kwargs), present_value)
        if node in last_writes:
            functional[node] = torch._to_functional_tensor(recorder.tensors(node))
        if unfinished.get(owner) is node:
            del unfinished[owner]
    return replaced, operands


def _called_again(node: Any, args: Any, kwargs: Any) -> Any:
    """A view or a write, on functional tensors."""
    if is_idle_dropout(node) or (node.target is aten.slice.Tensor and node.args[2:] in _EVERYTHING):
        return args[0]
    if node.target is operator.getitem or written_by(node) or node.target.is_view:
        return node.target(*args, **kwargs)
    # `type_as`, `einsum` and others may return a view, though their schemas deny it. PyTorch would see a copy.
    result = node.target.decompose(*args, **kwargs)
    if result is NotImplemented or not _memory_of(result) <= _memory_of(args):
        raise NotImplementedError(f"{node.target} hides that it makes a view")
    return result


def _memory_of(nested: Any) -> set[int]:
    return {storage_of(leaf) for leaf in leaves_of(nested) if isinstance(leaf, torch.Tensor)}


def _fixed_size(size: SymNode, *where: Any) -> int:
    """Stands in for `guard_int`, by which undoing `unbind` or `unfold` would tie the graph to the traced batch."""
    if not size.expr.is_number:
        raise NotImplementedError(f"{size.expr} is known only at run time")
    return int(size.expr)


@contextlib.contextmanager
def _keeping_views() -> Iterator[None]:
    before = torch._functionalize_enable_reapply_views(True)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._functionalize_enable_reapply_views(before)  # type: ignore[attr-defined]


def write_in_place(graph: fx.Graph) -> None:
    """AOTAutograd writes one row of a cache by making a new cache, and copying that over the old one at the end."""
    copies = [node for node in graph.nodes if node.target is aten.copy_.default and node.args[0].op == "placeholder"]
    for copy in (each for each in copies if not each.meta.get("is_as_written")):
        buffer, newest = copy.args[:2]
        versions = [newest]
        while versions[0] is not buffer and (older := _overwritten_by(versions[0])):
            versions.insert(0, older)
        is_returned = any(reader.op == "output" for each in versions[1:] for reader in _readers(each))
        if versions[0] is buffer and not copy.users and not is_returned and _are_successive(versions, copy):
            graph.erase_node(copy)
            for node in versions[1:]:
                _write(node)


def _overwritten_by(node: Any) -> fx.Node | None:
    """The operand of which the node makes a new version, if it has a spelling in place."""
    if not isinstance(node, fx.Node) or not node.args or not (node.target in _VIEW_OF or _in_place(node)):
        return None
    return node.args[0] if are_alike(node.args[0], node) else None  # type: ignore[arg-type, return-value]


def _in_place(node: Any) -> Any:
    name, _, overload = getattr(node.target, "__name__", "").partition(".")
    is_plain = str(node.target).startswith("aten.") and isinstance(node.args[0], fx.Node) and not is_view(node)
    return getattr(getattr(aten, f"{name}_", None), overload, None) if is_plain else None


def _steps(node: Any) -> list[Any]:
    """A scatter, and in turn what makes the new version of its part from the old one."""
    if node.target not in _VIEW_OF or len((part := node.args[1]).users) > 1 or not (old := _overwritten_by(part)):
        return [node]
    where = [*arguments_of(node).values()]
    is_that_part = old.target is _VIEW_OF[node.target] and _same([*arguments_of(old).values()], [where[0], *where[2:]])
    return [node, *_steps(part)] if is_that_part else [node]


def _same(first: Any, second: Any) -> bool:
    """Whether two arguments are equal. A view is made anew each time that it is needed."""
    if isinstance(first, fx.Node) and isinstance(second, fx.Node) and is_view(first):
        return first.target is second.target and _same(first.args, second.args)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    return bool(first == second)


def _are_successive(versions: list[fx.Node], copy: fx.Node) -> bool:
    """Whether none is read while or after the next is written, but as what is overwritten."""
    for old, new in zip(versions, versions[1:], strict=False):
        steps, memory = _steps(new), set(_with_views(old))
        if any(reader > steps[-1] and reader not in (copy, *steps) for reader in _readers(old)):
            return False
        if not memory.isdisjoint(steps[-1].all_input_nodes[1:]):
            return False
    return True


def _with_views(node: fx.Node) -> list[fx.Node]:
    return [node, *(view for user in node.users if is_view(user) for view in _with_views(user))]


def _readers(node: fx.Node) -> list[fx.Node]:
    """A node's users, seen through its views."""
    return [user for each in _with_views(node) for user in each.users if not is_view(user)]


def _write(node: Any) -> None:
    *scatters, last = _steps(node)
    if last.target in _VIEW_OF:
        whole, part, *where = last.args
        with last.graph.inserting_before(last):
            view = last.graph.call_function(_VIEW_OF[last.target], (whole, *where))
            copy = last.graph.call_function(aten.copy_.default, (view, part))
        view.meta |= {**origin_of(last), "val": part.meta["val"], "is_view": True}
        copy.meta |= {**origin_of(last), "val": part.meta["val"]}
        scatters.append(last)
    else:
        last.target = _in_place(last)
    for scatter in scatters:
        scatter.replace_all_uses_with(scatter.args[0])
        scatter.graph.erase_node(scatter)


def count_last(graph: fx.Graph) -> None:
    """Counters that nothing reads again, such as each layer's length of its cache, move on at the end, side by side.

    One launch then serves them all, and none stands between operations that could be fused.
    """
    owners, end = owners_in(graph), graph.output_node()
    last_use = {owners[operand]: node for node in graph.nodes for operand in node.all_input_nodes}
    for node in graph.find_nodes(op="call_function", target=aten.add_.Tensor):
        counter, *others = (each for each in node.all_input_nodes if torch.is_tensor(each.meta["val"]))
        is_counter = counter.op == "placeholder" and not (others or counter.meta["val"].is_floating_point())
        if is_counter and last_use[counter] is node:
            end.prepend(node)


def mark_hidden_writes(graph: fx.Graph) -> None:
    """Marks what must keep its place: a norm whose statistics others use, and a view of a tensor that meets `t_`.

    So must the `to` of a tensor that may be on another device than it was traced on: it is then no view.
    """
    owners = owners_in(graph)
    users = collections.Counter(
        owner
        for node in graph.nodes
        if node.op != "output"
        for owner in {owners[each] for each in node.all_input_nodes}
    )
    reshaped = {owners[node] for node in graph.nodes if changes_strides(node)}
    for node in graph.nodes:
        is_shared = any(users[owners[each]] > 1 for each in updated_by(node))
        names_a_device = name_of(node) in ("to", "type_as") and any(map(arguments_of(node).get, ("device", "other")))
        may_move = names_a_device and owners[node.all_input_nodes[0]].meta.get("may_be_elsewhere", False)
        node.meta["keeps_its_place"] = is_shared or may_move or (is_view(node) and owners[node] in reshaped)

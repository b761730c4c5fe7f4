"""Writes to slices of a tensor that the model made itself, as operations that make a new tensor and so can be fused."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.utils._pytree import tree_map_only

from autotune.ir.graph import Op, Value, values_in

_SCATTERS = {"aten.slice.Tensor": "aten.slice_scatter.default", "aten.select.int": "aten.select_scatter.default"}
_DEFINED = {
    "aten.empty.memory_format": "aten.zeros.default",
    "aten.empty_like.default": "aten.zeros_like.default",
    "aten.new_empty.default": "aten.new_zeros.default",
}


def as_new_tensors(
    ops: Sequence[Op], results: Any, origin: Op, twins: Mapping[str, str]
) -> tuple[list[Op], Any] | None:
    """With no write left to what `origin` makes. None where a view from before a write is used after it.

    `twins` holds the out-of-place spelling of each write, by the name of its result.
    """
    whole = origin.result
    renamed: dict[str, Value] = {}
    paths: dict[str, list[Op] | None] = {whole.name: []}  # of each view, where it is slices and selections alone
    outdated, found, is_needed = set[str](), [], False

    def current(nested: Any) -> Any:
        return tree_map_only(Value, lambda value: renamed.get(value.name, value), nested)

    for given in ops:
        is_affected = any(value.name in renamed for value in given.operands)
        op = replace(given, arguments=current(dict(given.arguments))) if is_affected else given
        names = [value.name for value in op.operands]
        if not outdated.isdisjoint(names):
            return None
        if op.mutates and not paths.keys().isdisjoint(names) and op.result.name not in twins:
            return None
        if op.mutates and names[0] in paths:
            if (path := paths[names[0]]) is None:
                return None
            found += [replace(op, function=twins[op.result.name], mutates=False), *_scatters(op.result, path)]
            versions = [name for name, own in paths.items() if own == []]
            outdated |= paths.keys() - {*versions}
            whole, is_needed = found[-1].result, is_needed or bool(path)
            renamed = dict.fromkeys([*renamed, *versions], whole)
            paths = {op.result.name: None, whole.name: []}
            continue
        if op.is_view and not paths.keys().isdisjoint(names):
            path = paths.get(names[0])
            paths[op.result.name] = [*path, op] if path is not None and op.function in _SCATTERS else None
        found.append(replace(op, function=_DEFINED[op.function]) if op is origin and op.function in _DEFINED else op)
    results = current(results)
    return (found, results) if is_needed and outdated.isdisjoint(value.name for value in values_in(results)) else None


def _scatters(part: Value, path: Sequence[Op]) -> Iterator[Op]:
    """Puts the part back, from the innermost view outwards."""
    for view in reversed(path):
        (_, around), *where = view.arguments.items()
        arguments = {"self": around, "src": part, **dict(where)}
        part = replace(around, name=f"with_{part.name}")
        yield Op(part, _SCATTERS[view.function], arguments, len(arguments))

"""Which values share memory, and what follows from writes to it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from autotune.ir.graph import Op, Value, values_in
from autotune.ir.slice_writes import as_new_tensors
from autotune.ir.strides import VIEW_OR_COPY, showing_strides

_RESHAPES = {"view", "view_as", *VIEW_OR_COPY}
_READ_STRIDES = ("aten.view_as_complex.", "aten.view.dtype")


class Memory:
    """Filled in while a graph is read, from tensors that have storages and strides but no data."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        self.external: set[str] = set()  # inputs, parameters and buffers
        self.twins: dict[str, str] = {}  # the out-of-place spelling of a write, by its result
        self.reshaping: set[str] = set()  # writes that change a tensor's shape or strides: `t_`
        self._storages: dict[str, int] = {}
        self._merged: dict[int, int] = {}
        self.not_contiguous: set[str] = set()
        graphs = [each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
        nodes = [node for graph in graphs for node in graph.nodes if writes(node.target) and not reshapes(node.target)]
        results = [node.meta.get("val") for node in nodes]
        self._written = {_storage(fake) for fake in results if isinstance(fake, torch.Tensor)}

    def add(self, name: str, fake: torch.Tensor) -> None:
        self._storages[name] = self._merged.get(_storage(fake), _storage(fake))
        if not _is_contiguous(fake):
            self.not_contiguous.add(name)

    def is_written(self, fake: Any) -> bool:
        return isinstance(fake, torch.Tensor) and _storage(fake) in self._written

    def is_external(self, fake: torch.Tensor) -> bool:
        return any(self._storages.get(name) == _storage(fake) for name in self.external)

    def merge(self, fake: torch.Tensor, source: Value) -> None:
        """For a result that is a copy in the trace, and the source itself when the model runs."""
        if source.name in self._storages:
            self._merged[_storage(fake)] = self._storages[source.name]

    def lies_in(self, fake: torch.Tensor, sources: Iterable[Value]) -> bool:
        return self._merged.get(_storage(fake), _storage(fake)) in self._of(sources)

    def written_externals(self, ops: Sequence[Op]) -> tuple[str, ...]:
        written = self._of(value for op in ops for value in (*_running_statistics(op), *[op.result] * op.mutates))
        written |= self._written
        return tuple(name for name, storage in self._storages.items() if name in self.external and storage in written)

    def settled(self, ops: Sequence[Op], results: Any) -> tuple[tuple[Op, ...], Any, frozenset[str]]:
        """The operations, the model's results, and the values whose strides count.

        Only those operations still mutate that must keep their place.
        """
        shown = showing_strides(ops, {*self.external, *(value.name for value in values_in(results))})
        reads_strides = bool(shown) or any(op.function.startswith(_READ_STRIDES) for op in ops)
        if not reads_strides:
            ops, results = self._without_slice_writes(self._with_twins(ops, values_in(results)), results)
        written = self._of(op.result for op in ops if op.mutates)
        strides_count = reads_strides or any(op.name in _RESHAPES and self._of([op.result]) & written for op in ops)
        return (
            tuple(self._with_hidden_writes(ops)),
            results,
            frozenset(self.not_contiguous | shown if strides_count else ()),
        )

    def _without_slice_writes(self, ops: Sequence[Op], results: Any) -> tuple[Sequence[Op], Any]:
        if self.reshaping:
            return ops, results
        written = self._of(op.result for op in ops if op.mutates)
        for name in [op.result.name for op in ops if self._of([op.result]) & written - self._of(op.operands)]:
            origin = next(op for op in ops if op.result.name == name)
            ops, results = as_new_tensors(ops, results, origin, self.twins) or (ops, results)
        return ops, results

    def _with_twins(self, ops: Sequence[Op], results: Iterable[Value]) -> list[Op]:
        """Where nothing can tell, an in-place operation gives way to its plain twin, which is free to move."""
        needed = {*self.external, *(value.name for value in results)}
        found = []
        for op in reversed(ops):
            needed.discard(op.result.name)
            target = self._storages.get(op.operands[0].name) if op.result.name in self.twins else None
            is_seen = target is None or any(self._storages.get(name) == target for name in needed)
            found.append(op if is_seen else replace(op, function=self.twins[op.result.name], mutates=False))
            needed |= {value.name for value in op.operands}
        return found[::-1]

    def _with_hidden_writes(self, ops: Sequence[Op]) -> Iterable[Op]:
        """A norm's schema is silent on its running statistics, and a view of a tensor does not follow its `t_`."""
        users: dict[int, set[Op]] = defaultdict(set)
        for op in ops:
            for storage in self._of(op.operands):
                users[storage].add(op)
        reshaped = self._of(op.result for op in ops if op.result.name in self.reshaping)
        for op in ops:
            is_shared = any(len(users[storage]) > 1 for storage in self._of(_running_statistics(op)))
            yield replace(op, mutates=True) if is_shared or (op.is_view and self._of(op.operands) & reshaped) else op

    def _of(self, values: Iterable[Value]) -> set[int]:
        return {self._storages[value.name] for value in values if value.name in self._storages}


def writes(target: Any) -> bool:
    parameters = target._schema.arguments if isinstance(target, torch._ops.OpOverload) else []
    return any(parameter.alias_info and parameter.alias_info.is_write for parameter in parameters)


def reshapes(target: Any) -> bool:
    return writes(target) and torch.Tag.inplace_view in target.tags


def _running_statistics(op: Op) -> list[Value]:
    """Those that the operation updates."""
    updates = op.arguments.get("training") or op.arguments.get("use_input_stats")
    return [value for name in ("running_mean", "running_var") if updates and (value := op.arguments.get(name))]


def _storage(fake: torch.Tensor) -> int:
    return int(fake.untyped_storage()._cdata)


def _is_contiguous(fake: torch.Tensor) -> bool:
    """At the traced sizes. Asking the tensor itself would add conditions to the graph."""
    sizes, strides = ([_traced(each) for each in numbers] for numbers in (fake.shape, fake.stride()))
    dense = 1
    for size, stride in zip(sizes[::-1], strides[::-1], strict=True):
        if size is None or (size != 1 and stride != dense):
            return False
        dense *= size
    return True


def _traced(number: Any) -> int | None:
    """None where it depends on data."""
    return number if isinstance(number, int) else number.node.hint  # type: ignore[no-any-return]

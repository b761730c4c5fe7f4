"""Where a model's result depends on the strides that it is called with, which a trace cannot know."""

from collections.abc import Iterable, Iterator, Sequence

from autotune.ir.graph import Op

VIEW_OR_COPY = {"reshape", "reshape_as", "flatten", "ravel", "contiguous"}  # as the strides allow


def showing_strides(ops: Sequence[Op], seen_afterwards: Iterable[str]) -> set[str]:
    """The values whose strides decide a result, and all that they are made from: PyTorch hands strides on."""
    found = {op.operands[0].name for op in ops if op.function.startswith("aten.as_strided")}
    found.update(_perhaps_overwritten(ops, seen_afterwards))
    for op in reversed(ops):
        if op.result.name in found:
            found.update(value.name for value in op.operands)
    return found


def _perhaps_overwritten(ops: Sequence[Op], seen_afterwards: Iterable[str]) -> Iterator[str]:
    """Each written tensor, and what is read after the write and shares its memory only if a reshape was a view."""
    lineages: dict[str, tuple[str, ...]] = {}  # the tensor that owns the memory, then each such reshape on the way

    def lineage(name: str) -> tuple[str, ...]:
        return lineages.get(name, (name,))

    for op in ops:
        if op.operands and (op.is_view or op.mutates or op.name in VIEW_OR_COPY):
            lineages[op.result.name] = lineage(op.operands[0].name) + (op.result.name,) * (op.name in VIEW_OR_COPY)

    read_later = set(seen_afterwards)
    for op in reversed(ops):
        read_later.discard(op.result.name)
        if op.mutates and op.operands:
            written = lineage(target := op.operands[0].name)
            for name in read_later:
                if lineage(name)[0] == written[0] and lineage(name) != written:
                    yield from (target, name)
        read_later.update(value.name for value in op.operands)

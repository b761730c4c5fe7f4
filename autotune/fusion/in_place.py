"""Writes to a live graph's inputs that a kernel can make: rows of a cache, and counters."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from autotune.fusion.joins import WRITE
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.region import FLAT, MAX_ACCESSES, Region
from autotune.ir.graph import Op, Value
from autotune.ir.loops.index import Bound, Formula, Index, Place, flattened, unflattened
from autotune.ir.loops.lazy import Lazy, Point, Shape, in_memory
from autotune.ir.loops.lowering import Lowered, lower
from autotune.ir.loops.passes import Store
from autotune.ir.loops.scalars import CHECKED, UNKNOWN, Loop, Scalar, UnfusableError, spelled_out, stored_as
from autotune.ir.pointwise import RESULT_TYPES, expression
from autotune.ir.sizes import times


@dataclass(frozen=True)
class RowWrite:
    """`cache.index_copy_(dim, positions, rows)`, or `cache[:, :, positions] = rows`."""

    op: Op
    dim: int
    positions: Value
    rows: Value
    wraps: bool  # whether a negative position counts from the end

    @staticmethod
    def of(op: Op, around: Neighbourhood) -> "RowWrite | None":
        given = op.arguments
        if op.function == "aten.index_copy_.default" and op.result.shape:
            write = RowWrite(op, given["dim"] % len(op.result.shape), given["index"], given["source"], wraps=False)
        elif op.function == "aten.index_put_.default" and not given["accumulate"] and len(op.operands) == 3:
            write = RowWrite(op, given["indices"].index(op.operands[1]), op.operands[1], given["values"], wraps=True)
        else:
            return None
        is_plain = write.positions.dtype == "int64" and len(write.positions.shape) == 1
        is_whole = is_plain and write.rows.shape == write.shape and write.rows.dtype == op.result.dtype
        return write if is_whole and _writes_an_input(op, around) else None

    @property
    def shape(self) -> Shape:
        """Of what is written."""
        whole = self.op.result.shape
        return (*whole[: self.dim], *self.positions.shape, *whole[self.dim + 1 :])

    def store(self, lowered: Lowered, point: Point, named: Callable[[Scalar], str | Place | Formula]) -> Store:
        """An element's store, which is left out where its position fails the check. `named` spells the position."""
        whole, size = self.op.result, self.op.result.shape[self.dim]
        position = _lazy(self.positions, lowered)(point.at([point.indices[self.dim]]))
        row, lowest = Index.variable(named(position), UNKNOWN), size if self.wraps else 0
        bound = Bound(row + lowest, times(1 + self.wraps, size))
        if self.wraps:
            _, row = bound.index.divided(size, 2)
        code = f'{CHECKED}, within({{1}} + {{2}}, {{3}}), "index out of range in {self.op.name}")'
        value = stored_as(_lazy(self.rows, lowered)(point), whole.dtype)
        value = point.loop.scalar(code, value.dtype, value, position, Index() + lowest, Index() + bound.size)
        return Place(whole, flattened(point.moved(self.dim, row).indices, whole.shape), (bound,)), value


def writes_ending_at(last: Op, around: Neighbourhood) -> Region | None:
    """A write, with those just before it that are of its size and independent of it, as one loop."""
    writes: list[Op] = []
    for op in reversed(around.graph.ops[: around.position(last) + 1]):
        if op.is_view and not op.mutates:
            continue
        shape = None if op in around.claimed else written_shape(op, around)
        is_alike = shape is not None and (not writes or shape == written_shape(last, around))
        if not is_alike or 2 * len(writes) >= MAX_ACCESSES or not are_independent([op, *writes], around):
            break
        writes.insert(0, op)
    if not writes:
        return None
    with contextlib.suppress(UnfusableError):
        return _region_of(writes, _positions_before(writes, around), around)
    return _region_of(writes, [], around)


def _positions_before(writes: Sequence[Op], around: Neighbourhood) -> list[Op]:
    """The arithmetic right before the writes that only gives their positions, such as `arange(rows) + length`."""
    found, wanted = list[Op](), {write.positions for op in writes if (write := RowWrite.of(op, around))}
    for op in reversed(around.graph.ops[: around.position(writes[0])]):
        if op.is_view and not op.mutates:
            continue
        is_simple = op.result in wanted and op not in around.claimed and (op.name == "arange" or expression(op))
        if not is_simple or around.is_needed_outside(op.result, [*found, *writes]):
            break
        found.append(op)
        wanted.update(op.operands)
    return found if are_independent([*found, *writes], around) else []


def _region_of(writes: Sequence[Op], positions: Sequence[Op], around: Neighbourhood) -> Region:
    ops, loop = around.with_views([*positions, *writes]), Loop()
    lowered = lower(op if op not in writes else replace(op, mutates=False) for op in ops if not RowWrite.of(op, around))
    stores = list[Store]()
    for op in writes:
        write = RowWrite.of(op, around)
        shape = write.shape if write else op.result.shape
        point = Point(loop, unflattened(flat := Index.variable(FLAT, times(*shape)), shape))
        if write:
            stores.append(write.store(lowered, point, lambda position: position.place or spelled_out(position)))
        else:
            stores.append((Place(op.result, flat), lowered[op.result.name](point)))
    return Region(frozenset(writes), ops, [op.result for op in writes], stores, None)


def are_independent(ops: Sequence[Op], around: Neighbourhood) -> bool:
    """Whether nothing among them uses memory that one of them writes to, but for that write itself."""
    targets = [op.operands[0] for op in ops if op.mutates]
    used = _memory_of((value for op in ops if not op.is_view for value in op.operands), around)
    return all(used.count(target.name) == 1 for target in targets)


def _memory_of(values: Iterable[Value], around: Neighbourhood) -> list[str]:
    """For each value, the names of the tensors in whose memory it may lie."""
    names = list[str]()
    for value in values:
        op = around.producer(value)
        if op and (op.is_view or op.mutates or op.name == "getitem"):
            names += dict.fromkeys(_memory_of(op.operands[: 1 if RowWrite.of(op, around) else None], around))
        else:
            names.append(value.name)
    return names


def written_shape(op: Op, around: Neighbourhood) -> Shape | None:
    """The shape of what the operation writes, if a kernel can make that write."""
    if write := RowWrite.of(op, around):
        return write.shape
    if op.function == WRITE:
        return op.operands[1].shape
    counts = op.function == "aten.add_.Tensor" and len(op.operands) == 1 and op.result.dtype in ("int32", "int64")
    return (
        op.result.shape if counts and _writes_an_input(op, around) and expression(replace(op, mutates=False)) else None
    )


def _writes_an_input(op: Op, around: Neighbourhood) -> bool:
    """Only torch.compile guards an input's strides, and knows that no other input shares its memory."""
    target = op.operands[0]
    is_input = around.graph.is_live and target.name in around.graph.inputs
    return is_input and target.is_contiguous and target.dtype in RESULT_TYPES


def _lazy(value: Value, lowered: Lowered) -> Lazy:
    return lowered.get(value.name) or in_memory(value)

"""The rows that the weights meet: as they lie in memory, or a norm of those, which each block computes for itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.stage import StageBuilder
from autotune.ir.graph import Op, Value
from autotune.ir.loops.index import Index, Place, flattened, unflattened
from autotune.ir.loops.lazy import Lazy, Point, in_memory
from autotune.ir.loops.lowering import deep_recursion, lower
from autotune.ir.loops.passes import Pass, Settlement
from autotune.ir.loops.scalars import ROW, STEP, Loop, UnfusableError, keep_infinite_means, stored_as
from autotune.ir.sizes import times
from autotune.kernels.gemv.product import PACK

MOST_OPERATIONS = 32


@dataclass(frozen=True)
class Prologue:
    """An element (row, k) in C++. With a statistic there are two passes, the first of which gathers it."""

    passes: Sequence[Pass]
    settlements: Sequence[Settlement]
    row: dict[str, str]  # the type of each scalar that belongs to the row
    every_load: Pass
    result: str
    address: str | None  # of the element, where packs of it lie in memory


def norm_before(x: Value, readers: Sequence[Op], around: Neighbourhood) -> list[Op]:
    """The statistics behind `x` and all after them, if only the readers need any of that, with the casts before them.

    A residual before the norm is left out: the kernel that makes its operand adds it once, and not in each block.
    """
    inside = exclusive_sources(readers, [x], around)
    after = set[Op]()
    for op in around.with_views(inside):
        if around.has_statistics(op) or any(around.producer(value) in after for value in op.operands):
            after.add(op)
    wanted = {op for op in inside if op in after or len(set(op.operands)) == 1}
    return exclusive_sources(readers, [x], around, wanted) if after else []


def exclusive_sources(
    readers: Sequence[Op], values: Sequence[Value], around: Neighbourhood, among: set[Op] | None = None
) -> list[Op]:
    """The operations behind the values that cannot fail, and whose results only they and the readers need."""
    inside, unvisited = set(readers), list(values)
    while unvisited and len(inside) < len(readers) + MOST_OPERATIONS:
        op = around.producer(unvisited.pop())
        if op is None or op in inside:
            continue
        if around.is_transparent(op):
            unvisited += op.operands
            continue
        may_join = (among is None or op in among) and around.is_free_beside(op, readers[0]) and is_total(op, around)
        if may_join and not around.is_needed_outside(op.result, inside):
            inside.add(op)
            unvisited += op.operands
    return around.in_order(inside.difference(readers))


def is_total(op: Op, around: Neighbourhood) -> bool:
    """Whether a loop can compute the operation's one result, with nothing to check and nothing to update."""
    lazy = around.lowered(op) if not op.mutates and op.name != "getitem" and around.can_join(op, op) else None
    return isinstance(lazy, Lazy) and not (lazy.checks or lazy.updates)


def prologue_of(x: Value, ops: Sequence[Op], stage: StageBuilder) -> Prologue:
    """`ops` make `x`. It raises UnfusableError unless they take at most one pass of statistics along its rows."""
    loop, rows = Loop(x.shape[-1]), x.shape[:-1]
    indices = (*unflattened(Index.variable(ROW, times(*rows)), rows), Index.variable(STEP, x.shape[-1]))
    with deep_recursion():
        result = stored_as((lower(ops).get(x.name) or in_memory(x))(Point(loop, indices)), x.dtype)
    if result.phase > 1 or not result.varies:
        raise UnfusableError
    keep_infinite_means([result])
    # The passes are those of a loop that would store x.
    writer = stage.writer(STEP, [x] if ops else [], half=True)
    stores = [(Place(x, flattened(indices, x.shape)), result)]
    settlements = writer.settlements(stores)
    passes = [replace(each, stores=()) for each in writer.passes(stores, keeping=False)]
    if writer.multiples:  # only the call would show whether packs are aligned
        raise UnfusableError
    loads = tuple(dict.fromkeys(load for each in passes for load in each.loads))
    is_packed = result.place and result.place.tensor.dtype == x.dtype and (loads[0].step, loads[0].pack) == (1, PACK)
    address = f"args.{loads[0].field} + ({loads[0].offset})" if is_packed and not loads[0].guard else None
    return Prologue(passes, settlements, writer.row, Pass(loads, (), ()), writer.name(result), address)

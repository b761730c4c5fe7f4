"""Epilogues with several results. A forward saves the value before its activation, and a gate has two gradients."""

from autotune.fusion.chain import Chain, Permutations, can_store_in_runs, permutations_after
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.region import MAX_OPERATIONS
from autotune.ir.graph import Op, Value
from autotune.ir.pointwise import STORAGE_TYPES, expression
from autotune.ir.sizes import times

MOST_RESULTS = 4
RUN = 8  # elements that a permuted result keeps together


def with_stored_results(epilogue: Chain, producer: Op, around: Neighbourhood) -> Chain:
    """The epilogue, and beside it the work that leads to values which have to be in memory anyway, of any type."""
    source = producer.result
    made, following = _following(producer, around)
    wanted = [op for op in following if not op.is_view and _is_stored_anyway(op.result, around)]
    for count in range(len(wanted), 0, -1):
        taken = _leading_to({*wanted[:count], *set(following).intersection(epilogue.ops)}, following)
        taken += _beside(taken, producer, around)
        ops = around.with_views(around.with_head(taken), [source])
        work = {op for op in ops if not around.is_transparent(op)}
        values = [source, *(op.result for op in taken if op in work)]
        results = [Chain([], it, source, made.get(it.name, ())) for it in values if around.is_needed_outside(it, work)]
        if [each.result for each in results] == [epilogue.result]:
            break
        readers = {reader for each in results for reader in around.readers(each.result)} - work
        can_wait = all(around.position(reader) > around.position(ops[-1]) for reader in readers)
        if can_wait and len(results) <= MOST_RESULTS and all(_suits(each, epilogue, around) for each in results):
            return Chain(ops, results[-1].result, source, results[-1].permutations, results[:-1])
    return epilogue


def _following(producer: Op, around: Neighbourhood) -> tuple[dict[str, Permutations], list[Op]]:
    """What takes the producer's elements one by one, up to the first reader that does not: the stage ends before it."""
    made: dict[str, Permutations] = {producer.result.name: ()}
    ops, open_uses = list[Op](), set(filter(None, around.users(producer.result)))
    while open_uses and len(ops) < MAX_OPERATIONS:
        op = around.in_order(open_uses)[0]
        permutations = permutations_after(op, made, around) if around.is_free_beside(op, producer) else None
        if permutations is None:
            break
        ops.append(op)
        made[op.result.name] = permutations
        open_uses = open_uses.union(filter(None, around.users(op.result))) - {op}
    return made, ops


def _beside(taken: list[Op], producer: Op, around: Neighbourhood) -> list[Op]:
    """Pointwise work among the epilogue's that a product needs in memory, and that loads nothing more."""

    def loads(ops: list[Op]) -> int:
        ops = around.with_views(around.with_head(ops))
        return len({value for op in ops for value in op.operands if value.shape} - {op.result for op in ops})

    count, found = times(*producer.result.shape), []
    for op in around.graph.ops[around.position(producer) + 1 : around.position(taken[-1])]:
        is_alike = op not in taken and expression(op) and times(*op.result.shape) == count and not op.is_view
        if is_alike and around.is_free_beside(op, producer) and _is_stored_anyway(op.result, around):
            found += [op] * (loads([*taken, op]) <= loads(taken))
    return found


def _leading_to(wanted: set[Op], ops: list[Op]) -> list[Op]:
    names = {op.result.name for op in wanted}
    for op in reversed(ops):
        if op.result.name in names:
            names.update(value.name for value in op.operands)
    return [op for op in ops if op.result.name in names]


def _is_stored_anyway(value: Value, around: Neighbourhood) -> bool:
    """Whether the caller gets it, or something that no loop computes reads it."""

    def stores(user: Op | None) -> bool:
        if user and around.is_transparent(user):
            return _is_stored_anyway(user.result, around)
        return user is None or around.lowered(user) is None

    return any(map(stores, around.users(value)))


def _suits(stored: Chain, plain: Chain, around: Neighbourhood) -> bool:
    value = stored.result
    is_dense = value.name not in around.graph.strided and (value.is_contiguous or not around.graph.is_live)
    is_in_runs = not stored.permutations or can_store_in_runs(stored, RUN, may_cancel=False)
    is_free = value.dtype in STORAGE_TYPES and _is_stored_anyway(value, around)
    return value == plain.result or (is_free and is_dense and is_in_runs)

"""A cell that a Python loop repeats over the steps of one tensor, rolled up again."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autotune.fusion.neighbourhood import Neighbourhood
from autotune.ir.graph import Op, Value, values_in
from autotune.ir.limits import FEWEST_STEPS
from autotune.kernels.recurrent.layers import CELLS, Recurrence, Weights


class _Cell(NamedTuple):
    """What all steps of a loop have in common."""

    kind: str
    weights: Weights
    joined: str = ""


class _Step(NamedTuple):
    cell: _Cell
    ops: Sequence[Op]
    x: Value
    before: Sequence[Value]
    after: Sequence[Value]


class _Slice(NamedTuple):
    source: Value
    dim: int
    position: object


def rolled_up(op: Op, around: Neighbourhood) -> Recurrence | None:
    """The loop whose states this operation stacks, or whose last step it is."""
    stacked = op.arguments["tensors"] if op.name == "stack" else []
    for last in _steps_that_give(stacked[-1] if stacked else op.result, around):
        if not (steps := _loop_up_to(last, around)):
            continue
        (x, dim, _), _ = _slice_of(last.x, around)
        if stacked and (stacked != [step.after[0] for step in steps] or op.arguments["dim"] % 3 != dim):
            continue
        slicing = [each for step in steps for each in _slice_of(step.x, around)[1]]
        ops = around.in_order([op, *slicing, *(each for step in steps for each in step.ops)])
        own, names = set(ops), {op.result: "out"} | dict(zip(last.after, ("hn", "cn"), strict=False))
        outside = {each.result: users for each in ops if (users := around.users(each.result) - own)}
        # The stage runs where its last operation stood.
        readers = (user for users in outside.values() for user in users if user)
        is_early = any(around.position(each) < around.position(ops[-1]) for each in readers)
        if not is_early and outside.keys() <= names.keys() and all(around.is_free_beside(each, op) for each in ops):
            kind, weights, joined = last.cell
            results = {names[value]: value for value in outside}
            return Recurrence(kind, ops, x, steps[0].before, [weights], results, batch_first=dim == 1, joined=joined)
    return None


def _loop_up_to(last: _Step, around: Neighbourhood) -> list[_Step]:
    """All steps in order, if they take one slice after another of a whole tensor."""
    (x, dim, position), slicing = _slice_of(last.x, around)
    if not (slicing and dim < 2 and isinstance(count := x.shape[dim], int) and count >= FEWEST_STEPS):
        return []
    steps = [last] * (position == count - 1)
    while 0 < len(steps) < count:
        wanted = last.cell, list(steps[-1].before), _Slice(x, dim, count - 1 - len(steps))
        found = _steps_that_give(steps[-1].before[0], around)
        if not (step := next((it for it in found if (it.cell, it.after, _slice_of(it.x, around)[0]) == wanted), None)):
            return []
        steps.append(step)
    return steps[::-1]


def _slice_of(value: Value, around: Neighbourhood) -> tuple[_Slice, list[Op]]:
    """Where a step's input lies, and the views that take it from there, if any do."""
    op = around.producer(value)
    source = around.producer(op.operands[0]) if op and op.name == "getitem" else None
    if op and op.name == "select":
        return _Slice(op.operands[0], op.arguments["dim"] % 3, op.arguments["index"]), [op]
    if op and source and source.name == "unbind":
        return _Slice(source.operands[0], source.arguments["dim"] % 3, op.arguments["1"]), [source, op]
    return _Slice(value, 0, None), []


def _steps_that_give(h: Value, around: Neighbourhood) -> Iterator[_Step]:
    """The ways to read what makes a state as a step. Either operand of a cell that is written out may be its input."""

    def made_by(value: object, name: str) -> Op | None:
        found = around.producer(value) if isinstance(value, Value) else None
        return found if found and found.name == name and not found.mutates else None

    op = around.producer(h)
    op = (op and op.name == "getitem" and made_by(op.operands[0], "lstm_cell")) or op
    if op and op.name.endswith("_cell") and (kind := op.name.removesuffix("_cell")) in CELLS:
        ops, given = around.inseparable(op), op.arguments
        cell = _Cell(kind, tuple(given[name] for name in ("w_ih", "w_hh", "b_ih", "b_hh")))
        before, after = list(values_in(given["hx"])), [each.result for each in ops if each.result.dtype]
        if len(after) == len(before):
            yield _Step(cell, ops, given["input"], before, after)
    if not (op and op.name in ("tanh", "relu")):
        return
    kind, linear, add = f"rnn_{op.name}", made_by(op.operands[0], "linear"), made_by(op.operands[0], "add")
    if linear and (cat := made_by(linear.operands[0], "cat")) and len(cat.operands) == 2 and cat.arguments["dim"] % 2:
        weights = linear.operands[1], linear.operands[1], linear.arguments["bias"], None
        for joined, (x, state) in (("input", cat.operands), ("hidden", cat.operands[::-1])):
            yield _Step(_Cell(kind, weights, joined), [cat, linear, op], x, [state], [h])
    terms = [made_by(each, "linear") for each in add.operands] if add and add.arguments.get("alpha") == 1 else []
    if add and len(linears := list(filter(None, terms))) == 2:
        for pair in (linears, linears[::-1]):
            x, state, *tensors = (each.arguments[name] for name in ("input", "weight", "bias") for each in pair)
            yield _Step(_Cell(kind, tuple(tensors)), [*pair, add, op], x, [state], [h])

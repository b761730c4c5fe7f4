"""Where a backward's groups must end, so that it needs no more memory than launching stage by stage would.

A group takes all its results before its first launch, and lets go of its operands after its last. A backward in one
group would hold every saved tensor and every gradient at once.
"""

import operator
from collections.abc import Collection, Iterable

from autotune.fusion.cover import Cover
from autotune.fusion.stage import Stage
from autotune.ir.graph import Op, Value, values_in
from autotune.ir.pointwise import element_bytes
from autotune.ir.sizes import times

FEW_BYTES = 16 << 20  # for which a launch's time on the host matters more


def group_starts(cover: Cover, static: Collection[str]) -> list[Stage]:
    """The stages at which a group that went on could exceed that peak. The `static` inputs stay in any case."""
    graph, steps, owners = cover.graph, cover.steps, dict[Value, Value]()
    for op in graph.ops:
        if op.is_view and op.operands:
            owners[op.result] = owners.get(op.operands[0], op.operands[0])
    read = [step.inputs.values() if isinstance(step, Stage) else step.operands for step in steps]
    read.append(list(values_in(graph.outputs)))
    last_use = {owners.get(value, value): at for at, values in enumerate(read) for value in values}
    freed = [0] * len(read)

    def take(values: Iterable[Value], at: int) -> int:
        sizes = {it: graph.largest(times(element_bytes(it.dtype), *it.shape)) for it in values if it.dtype}
        for value, size in sizes.items():
            freed[last_use.get(owners.get(value, value), at)] += size
        return sum(sizes.values())

    before = [take((it for it in values_in(graph.inputs) if it.name not in static and it in last_use), 0)]
    taken = [take(_made_by(step), at) for at, step in enumerate(steps)]
    for new, old in zip(taken, freed, strict=False):
        before.append(before[-1] + new - old)
    limit = max([FEW_BYTES, *map(operator.add, before, taken)])

    starts, held = [], before[0]
    for step, live, new in zip(steps, before, taken, strict=False):
        if isinstance(step, Stage) and held + new > limit:
            starts.append(step)
            held = live
        held += new
    return starts


def _made_by(step: Stage | Op) -> list[Value]:
    if isinstance(step, Stage):
        return [value for name, value in step.outputs.items() if name not in step.in_place]
    return [] if step.is_view else [step.result]

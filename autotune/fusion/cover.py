"""Covering a graph with stages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from autotune.fusion.family import Family
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.space import Target
from autotune.fusion.stage import Stage
from autotune.ir.graph import Graph, Op, values_in

HOPPER = Target()


@dataclass(frozen=True)
class Cover:
    graph: Graph
    steps: tuple[Stage | Op, ...]

    @property
    def stages(self) -> list[Stage]:
        return [step for step in self.steps if isinstance(step, Stage)]


def cover(graph: Graph, families: Mapping[str, Family], target: Target = HOPPER) -> Cover:
    around = Neighbourhood(graph)
    ending_at: dict[Op, Stage] = {}
    for family in families.values():
        for op in reversed(graph.ops):
            if op not in around.claimed and not op.is_view and (stage := family.stage_at(op, around, target)):
                around.claim(stage.ops, stage.outputs.values(), stage.recomputed)
                ending_at[stage.ops[-1]] = stage
    steps = [ending_at.get(op, op) for op in graph.ops if op in ending_at or op not in around.claimed]
    return Cover(graph, _with_views_after_sources(_without_unread_views(steps, graph)))


def _without_unread_views(steps: Sequence[Stage | Op], graph: Graph) -> list[Stage | Op]:
    """The steps, less the views that stages only read through."""
    needed, kept = {value.name for value in values_in(graph.outputs)}, []
    for step in reversed(steps):
        if isinstance(step, Stage) or not step.is_view or step.result.name in needed:
            ops = step.ops if isinstance(step, Stage) else [step]
            needed |= {value.name for op in ops for value in op.operands} - {op.result.name for op in ops}
            kept.append(step)
    return kept[::-1]


def _with_views_after_sources(steps: Sequence[Stage | Op]) -> tuple[Stage | Op, ...]:
    """The steps in an order that can run: a stage may end later than a view of one of its results stood."""
    stages = [(at, step) for at, step in enumerate(steps) if isinstance(step, Stage)]
    made_at = {value.name: at for at, stage in stages for value in stage.outputs.values()}
    order = {at: (at, 0) for at, _ in stages}
    for at, op in enumerate(steps):
        if isinstance(op, Op):
            made_at[op.result.name] = max([at, *(made_at.get(value.name, 0) for value in op.operands)])
            order[at] = made_at[op.result.name], 1
    return tuple(steps[at] for at in sorted(order, key=order.__getitem__))

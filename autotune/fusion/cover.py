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
                around.claim(stage.ops, stage.outputs.values())
                ending_at[stage.ops[-1]] = stage
    steps = [ending_at.get(op, op) for op in graph.ops if op in ending_at or op not in around.claimed]
    return Cover(graph, _with_views_in_place(steps, graph))


def _with_views_in_place(steps: Sequence[Stage | Op], graph: Graph) -> tuple[Stage | Op, ...]:
    """Views that only stages read through are dropped. Any other waits until its source has been made."""
    needed = {value.name for value in values_in(graph.outputs)}
    views = [step for step in steps if isinstance(step, Op) and step.is_view]
    for step in steps:
        needed |= set() if isinstance(step, Op) and step.is_view else _reads(step)
    for view in reversed(views):
        needed |= _reads(view) if view.result.name in needed else set()

    unmade = {op.result.name for op in graph.ops}
    placed: list[Stage | Op] = []
    waiting: list[Op] = []
    for step in steps:
        if isinstance(step, Op) and step.is_view and step.result.name not in needed:
            continue
        # A step is tried first, and then the views that waited for it, each after those that it views.
        for each in [step, *waiting]:
            if isinstance(each, Stage) or not _reads(each) & unmade:
                placed.append(each)
                unmade -= {
                    value.name for value in (each.outputs.values() if isinstance(each, Stage) else [each.result])
                }
        waiting = [view for view in (*waiting, step) if isinstance(view, Op) and view.result.name in unmade]
    assert not waiting
    return tuple(placed)


def _reads(step: Stage | Op) -> set[str]:
    ops = step.ops if isinstance(step, Stage) else [step]
    return {value.name for op in ops for value in op.operands} - {op.result.name for op in ops}

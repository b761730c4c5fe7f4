"""Covering a graph with stages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from autotune.plan.families import Family, families, variant_names
from autotune.plan.fusion import Neighbourhood
from autotune.plan.graph import Graph, Op, values_in
from autotune.plan.space import Target
from autotune.plan.stage import Stage
from autotune.problem.source import Problem

# Other views are strided, so PyTorch has to copy them before a kernel can take them.
_DENSE_VIEWS = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "alias"}
_DENSE_VIEWS |= {"detach", "contiguous", "to", "type_as", "dropout", "feature_dropout", "alpha_dropout"}
HOPPER = Target()


@dataclass(frozen=True)
class Cover:
    graph: Graph
    steps: tuple[Stage | Op, ...]

    @property
    def stages(self) -> list[Stage]:
        return [step for step in self.steps if isinstance(step, Stage)]


@dataclass(frozen=True)
class Plan:
    problem: Problem  # as it is run: with the settings of `shrunk`
    shrunk: Mapping[str, Any]
    tuned: Cover  # in the mode that the constructor leaves, which is how the evaluator runs it
    other: Cover  # in the other of train() and eval()
    constructor_arguments: Mapping[str, Any]
    shapes_vary: bool  # from one call of get_inputs() to the next
    helpers: Mapping[str, str]  # the modules beside the problem, by their paths
    # The same two for inputs as KernelBench's evaluator hands them over, where it casts any: masks become floats.
    cast: tuple[Cover, ...] = ()

    @property
    def covers(self) -> tuple[Cover, ...]:
        return self.tuned, self.other, *self.cast

    @cached_property
    def stages(self) -> dict[str, Stage]:
        """Those to tune, by name. Layers that are alike share one."""
        distinct: dict[str, Stage] = {}
        for stage in self.tuned.stages:
            distinct.setdefault(stage.key, stage)
        return {f"{stage.template}_{number}": stage for number, stage in enumerate(distinct.values())}

    def on(self, target: Target) -> "Plan":
        """An older GPU may have no kernel for a stage. Other families then get its operations, or PyTorch does."""
        choices = (stage.by_template.values() for stage in self.stages.values())
        if target == HOPPER or all(any(variant_names(each, target) for each in choice) for choice in choices):
            return self
        tuned, other, *cast = (cover(each.graph, target=target) for each in self.covers)
        return replace(self, tuned=tuned, other=other, cast=tuple(cast))

    @property
    def library_ops(self) -> list[str]:
        """Those that move data."""
        taken = {value.name for stage in self.tuned.stages for value in stage.inputs.values()}
        names = []
        for op in reversed([step for step in self.tuned.steps if isinstance(step, Op)]):
            if op.is_view and op.result.name in taken and _stays_dense(op):
                taken.add(op.operands[0].name)
            elif op.result.name in taken if op.is_view else not op.is_python:
                names.append(op.name)
        return names[::-1]


def _stays_dense(view: Op) -> bool:
    is_whole = view.name == "slice" and view.result.shape == view.operands[0].shape  # the `:` of t[:, :, None]
    return is_whole or view.name in _DENSE_VIEWS or view.name == "getitem"


def cover(graph: Graph, among: Sequence[Family] = (), target: Target = HOPPER) -> Cover:
    """By default with all families."""
    among = among or list(families().values())
    around = Neighbourhood(graph)
    ending_at: dict[Op, Stage] = {}
    for rank in dict.fromkeys(family.rank for family in among):
        rivals = [family for family in among if family.rank == rank]
        for op in reversed(graph.ops):
            if op not in around.claimed and not op.is_view and (stage := _best_stage(op, around, rivals, target)):
                around.claim(stage.ops, stage.outputs.values())
                ending_at[stage.ops[-1]] = stage
    steps = [ending_at.get(op, op) for op in graph.ops if op in ending_at or op not in around.claimed]
    return Cover(graph, _with_views_in_place(steps, graph))


def _best_stage(op: Op, around: Neighbourhood, rivals: Sequence[Family], target: Target) -> Stage | None:
    """The one that fuses most, of those that can run. Between those that fuse the same, the search chooses."""

    def can_run(stage: Stage) -> bool:
        keeps_strides = around.graph.strided.isdisjoint(value.name for value in stage.outputs.values())
        return keeps_strides and bool(variant_names(stage, target))

    stages = [stage for family in rivals if (stage := family.match(op, around))]
    stages.sort(key=lambda stage: (len(stage.op_names), families()[stage.template].merit(stage)), reverse=True)
    best = next(filter(can_run, stages), None)
    if best is None:
        return None
    alike = filter(None, (_called_like(other, best) for other in stages if other is not best))
    return replace(best, rivals={name: each for each in alike for name in variant_names(each, target)})


def _called_like(stage: Stage, other: Stage) -> Stage | None:
    """With its inputs in the order of the other's, if one call can serve both."""
    fields = {value: name for name, value in stage.inputs.items()}
    same = all(getattr(stage, name) == getattr(other, name) for name in ("ops", "outputs", "symbols", "flags"))
    if (
        not same
        or fields.keys() != {*other.inputs.values()}
        or not len(fields) == len(stage.inputs) == len(other.inputs)
    ):
        return None
    return replace(stage, inputs={fields[value]: value for value in other.inputs.values()})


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

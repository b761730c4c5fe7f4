"""A problem's plan: its graphs in each mode, covered with stages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from autotune.frontend.guard_specs import Assumptions
from autotune.frontend.problem.source import Problem
from autotune.fusion.cover import HOPPER, Cover, cover
from autotune.fusion.joins import joined_in_place
from autotune.fusion.space import Target
from autotune.fusion.stage import Stage
from autotune.ir.graph import Graph, Op
from autotune.kernels.families import families

# Other views are strided, so PyTorch has to copy them before a kernel can take them.
_DENSE_VIEWS = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "alias"}
_DENSE_VIEWS |= {"detach", "contiguous", "to", "type_as", "dropout", "feature_dropout", "alpha_dropout"}


@dataclass(frozen=True)
class Returned:
    """How forward's result is made of a graph's first outputs."""

    source: str  # a format over those outputs and `device`
    paths: tuple[str, ...]  # of each of them, as an expression in `result`
    modules: tuple[str, ...]  # that `source` names


@dataclass(frozen=True)
class Forward:
    """The Python around one graph, which an export of the problem has to do or to check."""

    returned: Returned
    assigned: tuple[str, ...]  # the paths of the attributes that it sets to the graph's last outputs
    assumptions: Assumptions
    attributes: Mapping[str, Any]  # the numbers on the model, which a user's template may name
    other_mode: tuple[str, ...]  # the layers that are not in the model's mode


class Covered:
    """What a search needs of a plan, be it a problem's or a live graph's."""

    tuned: Cover
    shapes_vary: bool

    @cached_property
    def stages(self) -> dict[str, Stage]:
        """The stages to tune, by name. Layers that are alike share one."""
        distinct: dict[str, Stage] = {}
        for stage in self.tuned.stages:
            distinct.setdefault(stage.key, stage)
        return {f"{stage.template}_{number}": stage for number, stage in enumerate(distinct.values())}

    @property
    def library_ops(self) -> list[str]:
        """The operations that stay in PyTorch and move data."""
        taken = {value.name for stage in self.tuned.stages for value in stage.inputs.values()}
        names = []
        for op in reversed([step for step in self.tuned.steps if isinstance(step, Op)]):
            if op.is_view and self.tuned.graph.is_live and op.result.is_contiguous:  # whose strides are guarded
                continue
            if op.is_view and op.result.name in taken and stays_dense(op):
                taken.add(op.operands[0].name)
            elif op.result.name in taken if op.is_view else not op.is_python:
                names.append(op.name)
        return names[::-1]


@dataclass(frozen=True)
class Plan(Covered):
    problem: Problem  # as it is run: with the settings of `shrunk`
    shrunk: Mapping[str, Any]
    tuned: Cover  # in the mode that the constructor leaves, which is how the evaluator runs it
    other: Cover  # in the other of train() and eval()
    constructor_arguments: Mapping[str, Any]
    shapes_vary: bool  # from one call of get_inputs() to the next
    helpers: Mapping[str, str]  # the modules beside the problem, by their paths
    forwards: tuple[Forward, ...]  # one for each of `covers`
    # The same two for inputs as KernelBench's evaluator hands them over, where it casts any: masks become floats.
    cast: tuple[Cover, ...] = ()
    tf32_convolutions: bool = False  # whether PyTorch's flag allowed them, as it does by default
    tf32_recurrences: bool = False

    @property
    def covers(self) -> tuple[Cover, ...]:
        return self.tuned, self.other, *self.cast

    def forward_of(self, cover: Cover) -> Forward:
        return next(forward for each, forward in zip(self.covers, self.forwards, strict=True) if each is cover)

    def on(self, target: Target) -> "Plan":
        """The plan for that GPU. Where it has no kernel for a stage, other families get the operations, or PyTorch."""
        if target == HOPPER or all(families()[each.template].can_run(each, target) for each in self.stages.values()):
            return self
        tuned, other, *cast = covers_of([each.graph for each in self.covers], target)
        return replace(self, tuned=tuned, other=other, cast=tuple(cast))


def covers_of(graphs: Sequence[Graph], target: Target = HOPPER) -> list[Cover]:
    """A cover of each graph. Where forward does not ask for its mode, two share their operations and stages."""
    found = {graph.ops: graph for graph in graphs}
    steps = {ops: cover(joined_in_place(graph), families(), target).steps for ops, graph in found.items()}
    return [Cover(graph, steps[graph.ops]) for graph in graphs]


def stays_dense(view: Op) -> bool:
    is_whole = view.name == "slice" and view.result.shape == view.operands[0].shape  # the `:` of t[:, :, None]
    return is_whole or view.name in _DENSE_VIEWS or view.name == "getitem"

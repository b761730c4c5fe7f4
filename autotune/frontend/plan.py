"""A problem's plan: its graphs in each mode, covered with stages."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from autotune.frontend.problem.source import Problem
from autotune.fusion.cover import HOPPER, Cover, cover
from autotune.fusion.space import Target
from autotune.fusion.stage import Stage
from autotune.ir.graph import Op
from autotune.kernels.families import families

# Other views are strided, so PyTorch has to copy them before a kernel can take them.
_DENSE_VIEWS = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "alias"}
_DENSE_VIEWS |= {"detach", "contiguous", "to", "type_as", "dropout", "feature_dropout", "alpha_dropout"}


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
        if target == HOPPER or all(families()[each.template].can_run(each, target) for each in self.stages.values()):
            return self
        tuned, other, *cast = (cover(each.graph, families(), target) for each in self.covers)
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

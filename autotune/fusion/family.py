"""What a kernel family tells the planner and the search."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.space import Config, Space, Target
from autotune.fusion.stage import Stage
from autotune.ir.graph import Op
from autotune.ir.loops.scalars import UnfusableError

Match = Callable[[Op, Neighbourhood], Stage | None]


@dataclass(frozen=True)
class Family:
    match: Match
    space: Callable[[Stage, Target], Space]
    rank: int  # families with a lower rank choose their operations first
    # What the template gets beside the stage's parameters.
    variables: Callable[[Stage, Config], Mapping[str, Any]] = lambda stage, config: config
    # A match that fuses less: for a GPU that cannot run the whole stage, and for the family's starter.
    plain_match: Match | None = None
    # Whether the space has an allowed configuration, where the space itself is slow to make.
    has_config: Callable[[Stage, Target], bool] | None = None
    launches: Callable[[Stage, Config], int] = lambda stage, config: stage.launches
    # Whether a configuration from another GPU launches on this one, where that takes less than its space asks.
    launches_on: Callable[[Stage, Config, Target], bool] | None = None

    def can_run(self, stage: Stage, target: Target) -> bool:
        return self.has_config(stage, target) if self.has_config else self.space(stage, target).has_config()

    def stage_at(self, op: Op, around: Neighbourhood, target: Target) -> Stage | None:
        """The stage that this family makes of an operation and its neighbours, if the target can run it."""
        for match in filter(None, (self.match, self.plain_match)):
            stage = _matched(match, op, around)
            keeps_strides = stage and around.graph.strided.isdisjoint(value.name for value in stage.outputs.values())
            if stage and keeps_strides and self.can_run(stage, target):
                return stage
        return None


def _matched(match: Match, op: Op, around: Neighbourhood) -> Stage | None:
    """The match's stage. A view that it takes from memory in one place is not read through in another."""
    try:
        stage = match(op, around)
    except UnfusableError:  # a chain is beyond the loop IR's limits
        return None
    if stage and (views := {each for each in stage.ops if each.result in stage.inputs.values()} - around.claimed):
        with around.leaving_out(views):
            return _matched(match, op, around)
    return stage

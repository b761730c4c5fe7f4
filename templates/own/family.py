"""The frame around a user's template. It matches nothing by itself: --template puts it in the plan."""

from typing import Any

from autotune.own.render import render
from autotune.plan.families import Family
from autotune.plan.pointwise import FLOATS, STORAGE_TYPES
from autotune.plan.space import Config, Space, Target
from autotune.plan.stage import Stage


def variables(stage: Stage, config: Config) -> dict[str, Any]:
    """`Element` is the output's type, since a user's inputs are in no order that means anything."""
    dtype = stage.output.dtype if stage.output.dtype in FLOATS else stage.dtype
    return {**render(stage.facts["own"], config), "element": STORAGE_TYPES[dtype]}


def space(stage: Stage, target: Target) -> Space:
    """Renders the default, so that a mistake in the file is told by `plan`, and before a search's first trial."""
    found: Space = stage.facts["own"].space()
    for config in found.defaults():
        render(stage.facts["own"], config)
    return found


FAMILY = Family(
    match=lambda op, around: None,
    space=space,
    rank=100,
    variables=variables,
)

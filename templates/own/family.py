"""The frame around a user's template. It matches nothing by itself: --template puts it in the plan."""

from typing import Any

from autotune.own.render import render
from autotune.plan.families import Family
from autotune.plan.pointwise import FLOATS, STORAGE_TYPES
from autotune.plan.space import Config
from autotune.plan.stage import Stage


def variables(stage: Stage, config: Config) -> dict[str, Any]:
    """`Element` is the output's type, since a user's inputs are in no order that means anything."""
    dtype = stage.output.dtype if stage.output.dtype in FLOATS else stage.dtype
    return {**render(stage.facts["own"], config), "element": STORAGE_TYPES[dtype]}


FAMILY = Family(
    match=lambda op, around: None,
    space=lambda stage, target: stage.facts["own"].space(),
    rank=100,
    variables=variables,
)

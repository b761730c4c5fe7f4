"""The frame around a user's template. It matches nothing by itself: --template puts it in the plan."""

from typing import Any

from autotune.fusion.family import Family
from autotune.fusion.space import Config, Space, Target
from autotune.fusion.stage import Stage
from autotune.ir.pointwise import FLOATS, STORAGE_TYPES


def variables(stage: Stage, config: Config) -> dict[str, Any]:
    """The user's rendered CUDA. `Element` is the output's type, since the inputs are in no meaningful order."""
    dtype = stage.output.dtype if stage.output.dtype in FLOATS else stage.dtype
    return {**stage.parameters["custom"].rendered(config), "element": STORAGE_TYPES[dtype]}


def space(stage: Stage, target: Target) -> Space:
    """The template's space. Rendering its default lets `plan` tell a mistake in the file, before any trial."""
    found: Space = stage.parameters["custom"].space()
    for config in found.defaults():
        stage.parameters["custom"].rendered(config)
    return found


FAMILY = Family(lambda op, around: None, space, rank=100, variables=variables)

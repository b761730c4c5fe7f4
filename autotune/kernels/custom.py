"""The frame around a user's template. It matches nothing by itself: --template puts it in the plan."""

from typing import Any

from autotune.fusion.family import Family
from autotune.fusion.space import Config, Space, Target
from autotune.fusion.stage import Stage


def variables(stage: Stage, config: Config) -> dict[str, Any]:
    rendered: dict[str, Any] = stage.parameters["custom"].rendered(config)
    return rendered


def space(stage: Stage, target: Target) -> Space:
    found: Space = stage.parameters["custom"].checked_space()
    return found


FAMILY = Family(lambda op, around: None, space, rank=100, variables=variables)

"""The frame around a user's template. It matches nothing by itself: --template puts it in the plan."""

from typing import Any

from autotune.fusion.family import Family
from autotune.fusion.space import Config, Space, Target
from autotune.fusion.stage import Stage


def variables(stage: Stage, config: Config) -> dict[str, Any]:
    rendered: dict[str, Any] = stage.parameters["custom"].rendered(config)
    return rendered


def space(stage: Stage, target: Target) -> Space:
    """The template's space. Rendering its default lets `plan` tell a mistake in the file, before any trial."""
    found: Space = stage.parameters["custom"].space()
    for config in found.defaults():
        stage.parameters["custom"].rendered(config)
    return found


FAMILY = Family(lambda op, around: None, space, rank=100, variables=variables)

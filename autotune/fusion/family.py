"""What a kernel family tells the planner and the search."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.space import Config, Space, Target
from autotune.fusion.stage import Stage
from autotune.ir.graph import Op


@dataclass(frozen=True)
class Family:
    match: Callable[[Op, Neighbourhood], Stage | None]
    space: Callable[[Stage, Target], Space]
    rank: int  # families with a lower rank choose their operations first; those of one rank compete
    variables: Callable[[Stage, Config], Mapping[str, Any]] = lambda stage, config: (
        config
    )  # beside the stage's parameters
    merit: Callable[[Stage], int] = lambda stage: 0  # of competing stages that fuse the same, the best is tried first
    # Where a space is slow to make: the names of its variants, or none if no configuration is allowed.
    variant_names: Callable[[Stage, Target], Sequence[str]] | None = None
    # Whether a configuration from another GPU launches on this one, where that takes less than its space asks.
    launches_on: Callable[[Stage, Config, Target], bool] | None = None

    def variants_on(self, stage: Stage, target: Target) -> Sequence[str]:
        """The names of a stage's variants, or none where it cannot run."""
        if self.variant_names:
            return self.variant_names(stage, target)
        variants = self.space(stage, target).variants
        # Showing that a variant allows nothing takes all its points, so the smallest goes first.
        can_run = any(variant.defaults() for variant in sorted(variants, key=lambda variant: variant.points))
        return [str(variant.knobs[0].default) for variant in variants if can_run]

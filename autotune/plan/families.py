"""Finding the kernel families: each folder of templates/ that holds a family.py."""

import importlib.util
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from autotune.plan.fusion import Neighbourhood
from autotune.plan.graph import Op
from autotune.plan.space import SHARED_KB, Config, Space, Target
from autotune.plan.stage import Stage

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
TEMPLATES = _PACKAGE / "templates" if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent / "templates"


@dataclass(frozen=True)
class Family:
    match: Callable[[Op, Neighbourhood], Stage | None]
    space: Callable[[Stage, Target], Space]
    rank: int  # families with a lower rank choose their operations first; those of one rank compete
    variables: Callable[[Stage, Config], Mapping[str, Any]] = lambda stage, config: config  # beside the stage's facts
    merit: Callable[[Stage], int] = lambda stage: 0  # of competing stages that fuse the same, the best is tried first
    # Where a space is slow to make: the names of its variants, or none if no configuration is allowed.
    variant_names: Callable[[Stage, Target], Sequence[str]] | None = None
    # Whether a configuration from another GPU launches on this one, where that takes less than its space asks.
    launches_on: Callable[[Stage, Config, Target], bool] | None = None


@cache
def families() -> dict[str, Family]:
    found = {}
    for path in sorted(TEMPLATES.glob("*/family.py")):
        # As a package, so that it can import the files beside it.
        name, folder = f"autotune_family_{path.parent.name}", [str(path.parent)]
        spec = importlib.util.spec_from_file_location(name, path, submodule_search_locations=folder)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        found[path.parent.name] = module.FAMILY
    return dict(sorted(found.items(), key=lambda item: item[1].rank))


def variant_names(stage: Stage, target: Target) -> Sequence[str]:
    """Of the stage's own template. None of them where it cannot run."""
    family = families()[stage.template]
    if family.variant_names:
        return family.variant_names(stage, target)
    variants = family.space(stage, target).variants
    # Showing that a variant allows nothing takes all its points, so the smallest goes first.
    can_run = any(variant.defaults() for variant in sorted(variants, key=lambda variant: variant.points))
    return [str(variant.knobs[0].default) for variant in variants if can_run]


def architectures(stage: Stage, config: Config) -> list[tuple[int, int | None]]:
    """The compute capabilities on which a configuration runs, as ranges that include both ends.

    There can be gaps, because a newer GPU may have less shared memory. 0 and None mean that no limit is known.
    """
    stage, arithmetic = stage.for_config(config), str(config.get("ARITHMETIC"))
    family, reference = families()[stage.template], arithmetic if arithmetic.startswith("tf32") else "float32"

    def runs(capability: int) -> bool:
        target = Target(SHARED_KB[capability] << 10, capability, reference_arithmetic=reference)
        if family.launches_on:
            return family.launches_on(stage, config, target)
        return family.space(stage, target).allows(config)

    spans = [list(span) for can_run, span in itertools.groupby(SHARED_KB, runs) if can_run]
    oldest, newest = min(SHARED_KB), max(SHARED_KB)
    return [(0 if oldest in span else span[0], None if newest in span else span[-1]) for span in spans]


def space_of(stage: Stage, target: Target) -> Space:
    spaces = {name: families()[name].space(each, target) for name, each in stage.by_template.items()}
    return Space(tuple(replace(variant, template=name) for name, space in spaces.items() for variant in space.variants))

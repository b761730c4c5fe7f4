"""Finding the kernel families: each module of this package that defines a FAMILY."""

import importlib
import itertools
import pkgutil
from dataclasses import replace
from functools import cache
from pathlib import Path

from autotune.fusion.family import Family
from autotune.fusion.space import SHARED_KB, Config, Space, Target
from autotune.fusion.stage import Stage

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
TEMPLATES = _PACKAGE / "templates" if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent / "templates"


@cache
def families() -> dict[str, Family]:
    names = [module.name for module in pkgutil.iter_modules([str(_PACKAGE / "kernels")])]
    modules = {name: importlib.import_module(f"autotune.kernels.{name}") for name in names}
    found = {name: module.FAMILY for name, module in modules.items() if hasattr(module, "FAMILY")}
    return dict(sorted(found.items(), key=lambda item: item[1].rank))


def architectures(stage: Stage, config: Config) -> list[tuple[int, int | None]]:
    """The compute capabilities on which a configuration runs, as ranges that include both ends.

    There can be gaps, because a newer GPU may have less shared memory. 0 and None mean that no limit is known.
    """
    arithmetic = str(config.get("ARITHMETIC"))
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
    variants = families()[stage.template].space(stage, target).variants
    return Space(tuple(replace(variant, template=variant.template or stage.template) for variant in variants))


def launches_of(stage: Stage, config: Config) -> int:
    return families()[stage.template].launches(stage, config)

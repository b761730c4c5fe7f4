"""--knob: narrowing and widening the knobs of a plan."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from autotune.errors import InputError
from autotune.plan.space import Space, Variant


def with_knobs(spaces: Mapping[str, Space], values: Mapping[str, Sequence[Any]]) -> dict[str, Space]:
    """Gives each named knob other values. A variant that lacks one of those knobs stays as it is.

    Where templates compete for a stage, only those stay that have the most of the named knobs.
    """
    known = dict.fromkeys(
        knob.name for space in spaces.values() for variant in space.variants for knob in variant.knobs
    )
    for name, given in values.items():
        if name not in known:
            raise InputError(f"There is no knob {name}. There are: {', '.join(known)}.")
        own = [value for space in spaces.values() for value in space.values(name)]
        if any(isinstance(value, str) != isinstance(own[0], str) for value in given):
            raise InputError(f"The knob {name} takes values like {', '.join(map(str, dict.fromkeys(own)))}.")

    # A variant of one family says nothing about the stages of another.
    named = [space for space in spaces.values() if set(space.values("VARIANT")) & set(values.get("VARIANT", ()))]

    def changed(variant: Variant, space: Space) -> Variant:
        asked = {name: given for name, given in values.items() if name != "VARIANT" or space in named or not named}
        label, *knobs = (
            replace(knob, values=tuple(given), default=knob.default if knob.default in given else given[0])
            if (given := asked.get(knob.name))
            else knob
            for knob in variant.knobs
        )
        if len(space.variants) == 1:
            return replace(variant, knobs=(label, *knobs))
        name = variant.knobs[0]  # it names the variant, so it can only switch it off
        allows = variant.allows if name.default in label.values else lambda config: False
        return replace(variant, knobs=(name, *knobs), allows=allows)

    result = {
        stage: Space(tuple(changed(variant, space) for variant in _meant(space, values)))
        for stage, space in spaces.items()
    }
    for stage, space in result.items():
        if not space.defaults():
            raise InputError(
                f"No configuration of {stage} meets its constraints{' with these --knob values' * bool(values)}."
            )
    return result


def _meant(space: Space, values: Mapping[str, Sequence[Any]]) -> list[Variant]:
    named: dict[str, set[str]] = defaultdict(set)
    for variant in space.variants:
        named[variant.template] |= values.keys() & {knob.name for knob in variant.knobs}
    return [variant for variant in space.variants if len(named[variant.template]) == max(map(len, named.values()))]

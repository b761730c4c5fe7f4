"""--knob: narrowing and widening the knobs of a plan."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from autotune.errors import InputError
from autotune.fusion.space import Space, Variant


def with_knobs(spaces: Mapping[str, Space], values: Mapping[str, Sequence[Any]]) -> dict[str, Space]:
    """Gives each named knob other values. A variant that lacks one of those knobs stays as it is.

    Where templates compete for a stage, only those stay that have the most of the named knobs.
    """
    known = dict.fromkeys(
        knob.name for space in spaces.values() for variant in space.variants for knob in variant.knobs
    )
    is_built_in = all(variant.template != "custom" for space in spaces.values() for variant in space.variants)
    for name, given in values.items():
        if name not in known:
            raise InputError(f"There is no knob {name}. There are: {', '.join(known)}.")
        listed = [value for space in spaces.values() for value in space.values(name)]
        if not all(_is_like(value, listed, is_count=is_built_in) for value in given):
            raise InputError(f"The knob {name} takes values like {', '.join(map(str, dict.fromkeys(listed)))}.")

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
        if name.default not in label.values:  # without its knobs, or their points would be listed and drawn in vain
            return replace(variant, knobs=(name,), allows=lambda config: False)
        return replace(variant, knobs=(name, *knobs))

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


def _is_like(value: Any, listed: Sequence[Any], *, is_count: bool) -> bool:
    """Whether a value is of a knob's kind. The built-in constraints divide by their knobs, and index with them."""
    if isinstance(value, str) or isinstance(listed[0], str):
        return isinstance(value, str) == isinstance(listed[0], str)
    return not is_count or (isinstance(value, int) and value >= min(1, *listed))


def _meant(space: Space, values: Mapping[str, Sequence[Any]]) -> list[Variant]:
    named: dict[str, set[str]] = defaultdict(set)
    for variant in space.variants:
        named[variant.template] |= values.keys() & {knob.name for knob in variant.knobs}
    return [variant for variant in space.variants if len(named[variant.template]) == max(map(len, named.values()))]

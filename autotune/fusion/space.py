"""Knobs, and the configurations that they span."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

KnobValue = int | float | str
Config = Mapping[str, KnobValue]

MAX_LISTED = 1_000_000  # points; a larger space is only ever sampled
REGISTERS_PER_SM, THREADS_PER_SM = 1 << 16, 2048
SMS = 132  # of an H100. Only defaults and estimates may assume it.
# The most shared memory that a block can have, by compute capability.
SHARED_KB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 101: 227, 103: 227, 110: 227, 120: 99}


@dataclass(frozen=True)
class Knob:
    name: str
    values: tuple[KnobValue, ...]
    default: KnobValue

    @property
    def start(self) -> KnobValue:
        """The default, unless the knob was narrowed to other values."""
        return self.default if self.default in self.values else self.values[0]


@dataclass(frozen=True)
class Target:
    """What the machine and the user allow. The defaults are Hopper's."""

    shared_bytes: int = 227 << 10
    capability: int = 90
    split: bool = True
    reference_arithmetic: str = "float32"
    deterministic: bool = False  # whether each run must give the same bits, which atomic sums of floats do not

    @property
    def largest_cluster(self) -> int:
        """The most blocks a cluster: 8 are portable, and only the data-centre GPUs take 16."""
        return 16 if self.capability in (90, 100, 103) else 8 if self.capability >= 90 else 1


@dataclass(frozen=True)
class Variant:
    """One kernel's knobs. In a family of several, the first knob has one value and names it."""

    knobs: tuple[Knob, ...]
    allows: Callable[[Config], bool] = lambda config: True
    template: str = field(default="", kw_only=True)  # its folder: a family may have several kernels
    runners_up: tuple[Config, ...] = field(default=(), kw_only=True)  # to try after the default, as changes to it

    @property
    def points(self) -> int:
        return math.prod(len(knob.values) for knob in self.knobs)

    def __contains__(self, config: Config) -> bool:
        return all(config.get(knob.name) in knob.values for knob in self.knobs) and self.allows(config)

    def defaults(self) -> list[Config]:
        if not (first := next(self.nearest({}), None)):
            return []
        others = ({**first, **changes} for changes in self.runners_up)
        return [first, *(config for config in others if config != first and config in self)]

    def draw(self, rng: random.Random) -> Config:
        """Any point, allowed or not."""
        return {knob.name: rng.choice(knob.values) for knob in self.knobs}

    def nearest(self, wanted: Config) -> Iterator[Config]:
        """Allowed configurations with the wanted values, by how many other knobs leave their default."""
        start = {knob.name: wanted.get(knob.name, knob.start) for knob in self.knobs}
        free = [knob for knob in self.knobs if knob.name not in wanted]

        def points() -> Iterator[Config]:
            for count in range(len(free) + 1):
                for moved in itertools.combinations(free, count):
                    others = ([value for value in knob.values if value != knob.start] for knob in moved)
                    for values in itertools.product(*others):
                        yield start | {knob.name: value for knob, value in zip(moved, values, strict=True)}

        return filter(self.allows, itertools.islice(points(), MAX_LISTED))


@dataclass(frozen=True)
class Space:
    variants: tuple[Variant, ...]

    def __contains__(self, config: Config) -> bool:
        return any(config in variant for variant in self.variants)

    def takes(self, config: Config) -> bool:
        """Whether a configuration from elsewhere has the knobs of one of the variants, and meets its constraints."""
        return config.keys() == {knob.name for knob in self.variant_of(config).knobs} and self.allows(config)

    def allows(self, config: Config) -> bool:
        """Whether a configuration meets its variant's constraints. A user may give a knob values that it lacks."""
        labels = ((variant, variant.knobs[0]) for variant in self.variants)
        named = (variant for variant, label in labels if label.name != "VARIANT" or config["VARIANT"] in label.values)
        return any(variant.allows(config) for variant in named)

    def variant_of(self, config: Config) -> Variant:
        """A configuration's variant, by the first knob alone, so that a part of a configuration will do."""
        named = (variant for variant in self.variants if config.get(variant.knobs[0].name) in variant.knobs[0].values)
        return next(named, self.variants[0])

    def values(self, name: str) -> list[KnobValue]:
        found = (
            value for variant in self.variants for knob in variant.knobs if knob.name == name for value in knob.values
        )
        return list(dict.fromkeys(found))

    def defaults(self) -> list[Config]:
        """Each variant's default configuration, if it allows any, with its runners-up. The likeliest winner first."""
        return [config for variant in self.variants for config in variant.defaults()]

    def has_config(self) -> bool:
        # Showing that a variant allows nothing takes all its points, so the smallest goes first.
        return any(variant.defaults() for variant in sorted(self.variants, key=lambda variant: variant.points))

    def count(self, most_listed: int = MAX_LISTED) -> int:
        """The number of configurations: exact where the space can be listed, else estimated from a sample."""
        rng, samples = random.Random(0), min(10_000, most_listed)
        return sum(
            sum(1 for _ in variant.nearest({}))
            if variant.points <= most_listed
            else variant.points * sum(variant.allows(variant.draw(rng)) for _ in range(samples)) // samples
            for variant in self.variants
        )


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def at_most(limit: float, values: Sequence[int]) -> int:
    """The largest of a knob's rising values that is within the limit, or else the first."""
    return max((value for value in values if value <= limit), default=values[0])

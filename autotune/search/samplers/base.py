"""What every sampler promises: only allowed configurations, and none twice."""

import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial

from autotune.fusion.space import Config, KnobValue, Space, Variant

DRAWS = 2000

Key = frozenset[tuple[str, KnobValue]]


class SpaceSampler(optuna.samplers.BaseSampler):
    """A sampler that tries the given starts and each variant's default, then what `_choose` prefers, then the rest.

    Knobs interact through registers and shared memory, so it chooses whole configurations.
    Results come through `note`, because reading them from the study takes longer with every trial.
    """

    def __init__(
        self, space: Space, seed: int, stored: Mapping[str, BaseDistribution], *, defaults_first: bool = True
    ) -> None:
        """`stored` holds the parameters that the study already has."""
        names = dict.fromkeys(knob.name for variant in space.variants for knob in variant.knobs)
        self.parameters = {name: _parameter(name, space.values(name), stored) for name in names}
        self.space, self._rng = space, random.Random(seed)
        self._tried: dict[Key, Config] = {}
        self._results: list[tuple[Config, float | None]] = []  # inside the space, as they came
        firsts = (itertools.islice(variant.nearest({}), int(defaults_first)) for variant in space.variants)
        self._defaults: Iterator[Config] = itertools.chain.from_iterable(firsts)
        self._unlisted = (config for variant in space.variants for config in variant.nearest({}))
        self._spare: Config | None = None

    def start_with(self, configs: Iterable[Config]) -> None:
        """Puts these allowed configurations before all others."""
        self._defaults = itertools.chain(configs, self._defaults)

    def prepare(self) -> None:
        """Does now, while the caller has time, what would hold up a later choice."""

    def suggest(self, handle: optuna.Trial) -> Config:
        """Gives a trial its knobs."""
        names = [name for name, (stored, _) in self.parameters.items() if stored in handle.relative_params]
        config = {name: self._suggest(handle, name) for name in names}
        self._tried[key_of(config)] = config
        return config

    def note(self, config: Config, ms: float | None) -> None:
        """Notes a finished trial, with no time if it failed."""
        self._tried[key_of(config)] = config
        if self._variant_with(config):
            self._results.append((config, ms))

    @property
    def is_spent(self) -> bool:
        if self._spare is None or not self._is_new(self._spare):
            self._spare = self._first_new(self._unlisted)
        return self._spare is None

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return dict(self.parameters.values())

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        config = self._first_new(self._defaults) or self._choose() or (None if self.is_spent else self._spare)
        assert config, "ask only while the space is not spent"
        return {self.parameters[name][0]: value for name, value in config.items()}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise NotImplementedError("every knob is chosen in sample_relative")

    def _choose(self) -> Config | None:
        """An allowed and untried configuration, or None to take the next of the grid."""
        raise NotImplementedError

    def _suggest(self, handle: optuna.Trial, name: str) -> Any:
        name, distribution = self.parameters[name]
        if isinstance(distribution, IntDistribution):
            return handle.suggest_int(name, distribution.low, distribution.high)
        assert isinstance(distribution, CategoricalDistribution)
        return handle.suggest_categorical(name, distribution.choices)

    def _random_points(self, draws: int = DRAWS, *, power: float = 1.0) -> Iterator[Config]:
        """Allowed configurations, drawn uniformly. A `power` below 1 favours small variants."""
        weights = [variant.points**power for variant in self.space.variants]
        for _ in range(draws):
            [variant] = self._rng.choices(self.space.variants, weights)
            if variant.allows(config := variant.draw(self._rng)):
                yield config

    def _variant_with(self, config: Config) -> Variant | None:
        """A configuration's variant, or None for one from before the knobs were changed."""
        return next((each for each in self.space.variants if len(config) == len(each.knobs) and config in each), None)

    def _is_new(self, config: Config) -> bool:
        return key_of(config) not in self._tried

    def _first_new(self, configs: Iterable[Config]) -> Config | None:
        return next(filter(self._is_new, configs), None)


class RandomSampler(SpaceSampler):
    def _choose(self) -> Config | None:
        return self._first_new(self._random_points())


class GridSampler(SpaceSampler):
    """Goes variant by variant, outwards from the default: one knob changed, then two, and so on."""

    def _choose(self) -> None:
        return None


def key_of(config: Config) -> Key:
    return frozenset(config.items())


def config_of(parameters: Mapping[str, Any]) -> Config:
    return {name.rstrip("'"): value for name, value in parameters.items()}


def _parameter(
    name: str, values: Sequence[KnobValue], stored: Mapping[str, BaseDistribution]
) -> tuple[str, BaseDistribution]:
    """A knob's name and distribution in Optuna, which lets a range change within a study, but not a set.

    So numbers are stored as a range, and a set that gains a value goes on under its name with a prime.
    """
    numbers = [value for value in values if isinstance(value, int)]
    is_range = numbers == values
    while known := stored.get(name):
        if isinstance(known, IntDistribution) and is_range:
            break
        if isinstance(known, CategoricalDistribution) and set(values) <= set(known.choices):
            return name, known
        name += "'"
    return name, IntDistribution(min(numbers), max(numbers)) if is_range else CategoricalDistribution(values)

"""Optuna's TPE, held to allowed and untried configurations."""

import math
from functools import cached_property

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from autotune.fusion.space import Config, KnobValue
from autotune.search.samplers.base import SpaceSampler
from autotune.search.samplers.encoding import ordered

# TPE proposes the best of so many draws. After a rejection it gets fewer, or it would insist.
ATTEMPTS = (24, 12, 6, 3, 1, 1)
VARIANT = ""  # no knob has this name


class TPESampler(SpaceSampler):
    """TPE works in a study of its own, where a value is its index and a failure is infinitely slow."""

    _copied = 0  # results

    @cached_property
    def _values(self) -> dict[str, list[KnobValue]]:
        return {name: ordered(self.space.values(name)) for name in self.parameters}

    @cached_property
    def _distributions(self) -> dict[str, BaseDistribution]:
        found: dict[str, BaseDistribution] = {VARIANT: CategoricalDistribution(range(len(self.space.variants)))}
        for name, values in self._values.items():
            has_order = len(values) > 2 and not isinstance(values[0], str)
            found[name] = (
                IntDistribution(0, len(values) - 1) if has_order else CategoricalDistribution(range(len(values)))
            )
        return {name: distribution for name, distribution in found.items() if not distribution.single()}

    @cached_property
    def _study(self) -> optuna.Study:
        return optuna.create_study()

    def _choose(self) -> Config | None:
        for config, ms in self._results[self._copied :]:
            # Not `add_trial`, after which TPE goes on reading the trials that it has cached.
            self._study.enqueue_trial(self._indices(config))
            self._study.tell(self._study.ask(self._distributions), math.inf if ms is None else ms)
        self._copied = len(self._results)
        for draws in ATTEMPTS:
            tpe = optuna.samplers.TPESampler(
                n_ei_candidates=draws, seed=self._rng.getrandbits(32), multivariate=True, constant_liar=False
            )
            indices = tpe.sample_relative(self._study, create_trial(state=TrialState.RUNNING), self._distributions)
            if not indices:  # too few results so far
                break
            variant = self.space.variants[indices.get(VARIANT, 0)]
            config = {
                knob.name: self._values[knob.name][indices[knob.name]] if len(knob.values) > 1 else knob.values[0]
                for knob in variant.knobs
            }
            if config in variant and self._is_new(config):
                return config
        return self._first_new(self._random_points())

    def _indices(self, config: Config) -> dict[str, int]:
        """A configuration as TPE's indices. A knob that the variant lacks gets any value, so that it says nothing."""
        indices = {
            name: values.index(config[name]) if name in config else self._rng.randrange(len(values))
            for name, values in self._values.items()
        }
        indices[VARIANT] = self.space.variants.index(self._variant_with(config))
        return {name: indices[name] for name in self._distributions}

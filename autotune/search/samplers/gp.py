"""The default sampler: the untried configuration with the highest expected improvement."""

import heapq
import math
from collections.abc import Iterator
from functools import cache, cached_property

import numpy as np
from threadpoolctl import ThreadpoolController

from autotune.fusion.space import Config
from autotune.search.samplers.base import SpaceSampler, key_of
from autotune.search.samplers.encoding import Codes, Encoding, Floats
from autotune.search.samplers.surrogate import CAPACITY, Kernel, Pool, Process

FIRST_RESULTS = 8  # before which there is nothing to model
GROWTH = 1.25  # of the results, between two fits
KEPT = 160  # results that a fit takes: half of them the fastest, half a sample of the rest
MAX_IN_FLIGHT = 64  # that a fit takes
MAX_POINTS = 200_000  # of a space that is listed: each costs a call of `allows`
WIDE, NARROW = 32_768, 4096  # candidates
WORK = 1 << 20  # results times candidates, which is what ranking them costs
ELITE, MOVES, NEAR_TRIALS = 4, 64, 8


class GPSampler(SpaceSampler):
    """Ranks the whole space where it can, and else a sample of it and the neighbours of the fastest."""

    _process: Process | None = None
    _near: Pool | None = None
    _near_until = 0  # trials, at which the neighbours are drawn again
    _fitted = 0  # results at the last fit

    def prepare(self) -> None:
        if len(self._tried) >= 2 * FIRST_RESULTS:  # else the search may be over before it needs a model
            _ = self._listed, _libraries()

    def _choose(self) -> Config | None:
        if len(self._results) >= FIRST_RESULTS and any(ms for _, ms in self._results):
            with _libraries().limit(limits=1, user_api="blas"):  # the other cores are compiling
                if config := self._most_promising():
                    return config
            self._process = None  # its pools are spent
        return self._first_new(self._random_points(power=0.5))

    @cached_property
    def _encoding(self) -> Encoding:
        return Encoding(self.space)

    @cached_property
    def _kernel(self) -> Kernel:
        return Kernel(self._encoding)

    @cached_property
    def _listed(self) -> Codes | None:
        if sum(variant.points for variant in self.space.variants) > MAX_POINTS:
            return None
        return self._encoding.encode(config for variant in self.space.variants for config in variant.nearest({}))

    def _most_promising(self) -> Config | None:
        process = self._process
        if process is None or len(self._results) >= GROWTH * self._fitted or len(self._known) >= CAPACITY:
            process = self._process = self._refit()
        self._catch_up(process)
        if not self._ranks_all and (self._near is None or len(self._tried) >= self._near_until):
            self._near = Pool(process, self._encoding.encode(filter(self._is_new, self._neighbours())))
            self._near_until = len(self._tried) + NEAR_TRIALS
        whitened, best = process.whiten(self._target())
        pools = [pool for pool in (self._wide, self._near) if pool and len(pool.codes)]
        ranked = [(pool, pool.improvement(whitened, best)) for pool in pools]
        while ranked:
            pool, gains = max(ranked, key=lambda entry: entry[1].max())
            if not pool.is_open[index := gains.argmax()]:
                break
            pool.is_open[index], gains[index] = False, -1
            if self._is_new(config := self._encoding.decode(pool.codes[index])):
                self._known[key_of(config)] = None
                process.add(pool.codes[index][None])
                return config
        return None

    def _refit(self) -> Process:
        """Fits the kernel to a bounded number of results, so that a trial never costs more than the 200th."""
        self._fitted = len(self._results)
        self._times = {key_of(config): ms or math.inf for config, ms in self._results}
        self._noted = len(self._results)
        kept = sorted(self._times, key=self._times.__getitem__)
        if len(kept) > KEPT:
            kept = kept[: KEPT // 2] + self._rng.sample(kept[KEPT // 2 :], KEPT // 2)
        self._known = dict.fromkeys(kept)  # the rows of the process
        self._kernel.fit(self._encoding.encode(self._tried[key] for key in kept), self._target())
        in_flight = [
            key for key, config in self._tried.items() if key not in self._times and self._variant_with(config)
        ]
        self._known |= dict.fromkeys(in_flight[-MAX_IN_FLIGHT:])
        process = Process(self._kernel, self._encoding.encode(self._tried[key] for key in self._known))
        self._wide = Pool(process, self._candidates())
        if len(self._wide.codes) > (size := max(NARROW, WORK // len(self._results))):
            # The more the model knows, the smaller the part of the space that can win before the next fit.
            self._wide.keep(np.argsort(-self._wide.improvement(*process.whiten(self._target())))[:size])
        self._near = None
        return process

    def _catch_up(self, process: Process) -> None:
        for config, ms in self._results[self._noted :]:
            self._times[key := key_of(config)] = ms or math.inf
            if key not in self._known and len(self._known) < CAPACITY:
                self._known[key] = None
                process.add(self._encoding.encode([config]))
        self._noted = len(self._results)

    def _target(self) -> Floats:
        """Speeds, standardised. A failure counts as the slowest, and a trial in flight is NaN."""
        speeds = 1 / np.array([self._times.get(key, math.nan) for key in self._known])
        passed = speeds[speeds > 0]
        if passed.min() < passed.max():  # else it would look as good as the best
            speeds[speeds == 0] = passed.min()
        speeds /= passed.max()
        target: Floats = (speeds - np.nanmean(speeds)) / max(float(np.nanstd(speeds)), 1e-9)
        return target

    @property
    def _ranks_all(self) -> bool:
        return self._listed is not None and len(self._listed) <= WIDE

    def _candidates(self) -> Codes:
        if self._listed is None:
            return self._encoding.encode(self._random_points(NARROW, power=0.5))
        # Shuffled, so that a tie does not go to whichever is listed first.
        return self._listed[np.random.default_rng(self._rng.getrandbits(32)).permutation(len(self._listed))[:WIDE]]

    def _neighbours(self) -> Iterator[Config]:
        """The neighbours of the fastest: all that differ in one knob, and some that differ in two or three."""
        for key in heapq.nsmallest(ELITE, self._known, key=lambda key: self._times.get(key, math.inf)):
            parent = self._tried[key]
            variant = self._variant_with(parent)
            assert variant
            knobs = [knob for knob in variant.knobs if len(knob.values) > 1]
            moves = [
                {knob.name: value}
                for knob in knobs
                for value in self._rng.sample(knob.values, min(len(knob.values), MOVES))
            ]
            for _ in range(MOVES):
                moved = self._rng.sample(knobs, min(len(knobs), self._rng.choice((2, 3))))
                moves.append({knob.name: self._rng.choice(knob.values) for knob in moved})
            yield from filter(variant.allows, ({**parent, **move} for move in moves))


@cache
def _libraries() -> ThreadpoolController:
    """The BLAS libraries, which take milliseconds to find."""
    return ThreadpoolController()

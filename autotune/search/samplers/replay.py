"""A sampler's score on a recorded space, with no compiler and no GPU."""

import math
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState

from autotune.errors import InputError
from autotune.fusion.space import Config, Knob, Space, Variant
from autotune.search.samplers.base import Key, SpaceSampler, key_of
from autotune.search.samplers.by_name import SAMPLER_CLASSES
from autotune.search.samplers.encoding import ordered
from autotune.search.samplers.space_csv import read_space

MARKS = (25, 50, 100, 200)  # trials


@dataclass(frozen=True)
class RecordedVariant(Variant):
    """A recording's variant. Its rows are all its points, however few they are among those that its knobs span."""

    rows: Sequence[Config] = ()

    @property
    def points(self) -> int:
        return len(self.rows)

    def draw(self, rng: random.Random) -> Config:
        return rng.choice(self.rows)

    def nearest(self, wanted: Config) -> Iterator[Config]:
        return (row for row in self.rows if wanted.items() <= row.items())


def score_sampler(
    sampler: str, path: Path, stage: str | None, *, trials: int, seeds: int, batch: int, seed: int
) -> dict[str, Any]:
    """Replay's report. `score` is the optimum's time over the best found, by trials, as the mean over the seeds."""
    for name, count in (("trials", trials), ("seeds", seeds), ("batch", batch)):
        if count < 1:
            raise InputError(f"{name} must be at least 1, not {count}.")
    kind, rows = SAMPLER_CLASSES[sampler], read_space(path, stage)
    times = {key_of(config): ms for config, ms in rows}
    optimum = min((ms for ms in times.values() if ms), default=None)
    if optimum is None:
        raise InputError(f"{path}: no row has a time, so there is no optimum to find.")
    space = _space_of([config for config, _ in rows], times)
    verbosity, started = optuna.logging.get_verbosity(), time.perf_counter()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        # A recording has no defaults, and its first row must not stand in for one.
        runs = [_search(kind(space, seed + i, {}, defaults_first=False), times, trials, batch) for i in range(seeds)]
    finally:
        optuna.logging.set_verbosity(verbosity)
    seconds = time.perf_counter() - started
    return {
        "sampler": sampler,
        "configs": len(times),
        "score": {
            str(mark): statistics.fmean(optimum / min(times.get(key) or math.inf for key in run[:mark]) for run in runs)
            for mark in [*(mark for mark in MARKS if mark < trials), trials]
        },
        "repeated": sum(len(run) - len(set(run)) for run in runs),
        "invalid": sum(key not in times for run in runs for key in run),
        "sampler_ms": 1000 * seconds / sum(map(len, runs)),
    }


def _search(sampler: SpaceSampler, times: Mapping[Key, float | None], trials: int, batch: int) -> list[Key]:
    study = optuna.create_study(sampler=sampler)
    tried: list[Key] = []
    while len(tried) < trials and not sampler.is_spent:
        in_flight: list[tuple[optuna.Trial, Config]] = []
        while len(in_flight) < min(batch, trials - len(tried)) and not sampler.is_spent:
            in_flight.append((handle := study.ask(), sampler.suggest(handle)))
        for handle, config in in_flight:
            tried.append(key_of(config))
            ms = times.get(tried[-1])
            study.tell(handle, ms, TrialState.FAIL if ms is None else TrialState.COMPLETE)
            sampler.note(config, ms)
    return tried


def _space_of(configs: Sequence[Config], times: Mapping[Key, float | None]) -> Space:
    """A recording's space. Rows that have the same knobs are one variant."""
    groups = defaultdict(list)
    for config in configs:
        groups[tuple(config)].append(config)
    variants = []
    for names, rows in groups.items():
        values = {name: tuple(ordered(dict.fromkeys(row[name] for row in rows))) for name in names}
        knobs = tuple(Knob(name, values[name], rows[0][name]) for name in names)
        variants.append(RecordedVariant(knobs, lambda config: key_of(config) in times, rows))
    return Space(tuple(variants))

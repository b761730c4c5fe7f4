"""Runs and trials in Optuna's terms.

A stage's trials are an Optuna study that is named after the stage's key, and every run with that stage shares it.
A run is an Optuna study with no trials: its record names its stages, and the numbers that it gave to others' trials.
"""

import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import asdict, dataclass, replace
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from autotune.digest import digest
from autotune.fusion.parts import Part
from autotune.fusion.space import Config, Space
from autotune.measure.results import TrialResult
from autotune.search.samplers.base import SpaceSampler, config_of
from autotune.search.samplers.by_name import SAMPLER_CLASSES
from autotune.search.store.migration import migrate, stored_runs
from autotune.search.store.records import FORMAT_VERSION, Run, Trial, Winner, run_name, verdict_from_json
from autotune.search.store.rows import Storage

TRIALS_PER_DRAFT = 100  # the samplers keep their own history, so memory need not hold it twice

_History = Mapping[str, Sequence[FrozenTrial]]  # all the trials of some stages, by the stages' keys


@dataclass(frozen=True)
class Pending:
    """A trial that is being built or measured."""

    number: int
    stage: str
    config: Config
    handle: optuna.Trial


def read_runs(storage: Storage, is_wanted: Callable[[Mapping[str, Any]], bool] = bool) -> list[Run]:
    """A study's runs, the most recently used first. `is_wanted` chooses them by their conditions."""
    stored = {name: found for name, found in stored_runs(storage).items() if is_wanted(found["run"]["conditions"])}
    history = _history(storage, {key for found in stored.values() for key in found["run"]["stages"].values()})
    return sorted((_run(name, found, history) for name, found in stored.items()), key=lambda run: -run.last_used)


class TrialStore:
    """The run for the present conditions, open for more trials. The caller is the study's only writer.

    Opening it inherits the trials that other runs have made of its stages. New trials are asked for and told in
    memory, and each is stored in one transaction when it has finished. So a kill leaves none running or half written.
    """

    def __init__(
        self,
        storage: Storage,
        *,
        problem: str,
        conditions: Mapping[str, Any],
        keys: Mapping[str, str],
        spaces: Mapping[str, Space],
        seed: int,
        sampler: str = "gp",
    ) -> None:
        """`keys` and `spaces` go by the names that the run gives to its stages."""
        kind, name = SAMPLER_CLASSES[sampler], run_name(conditions, keys)
        migrate(storage)
        self._storage, self._keys = storage, keys
        stored, history = (
            storage.attributes("run", "winner", "passes", study=name).get(name),
            _history(storage, keys.values()),
        )
        # Where no trial has passed, the cause may have been the rest of that model: its values, or its memory.
        self._failed = {key for key, past in history.items() if past and not any(trial.values for trial in past)}
        numbers = _inherit(name, stored["run"]["numbers"] if stored else {}, history, self._failed)
        record = {"format": FORMAT_VERSION, "problem": problem, "conditions": conditions, "last_used": time.time()}
        record |= {"stages": keys, "numbers": numbers, "parts": stored["run"].get("parts", []) if stored else []}
        storage.write({**{key: {} for key in keys.values()}, name: {"run": record}})
        self._record = record
        self.run = _run(name, {**(stored or {}), "run": record}, history)
        self.inherited = sum(map(len, numbers.values()))
        self.is_new = not (stored and self.run.trials)

        taken = {trial.number for trial in self.run.trials}
        self._numbers = (number for number in itertools.count() if number not in taken)
        self._samplers: dict[str, SpaceSampler] = {}
        self._drafts: dict[str, optuna.Study] = {}
        for stage, space in spaces.items():
            past = history[keys[stage]]
            parameters = {knob: distribution for trial in past for knob, distribution in trial.distributions.items()}
            # A resumed search with the same seed would begin by drawing what it has already tried.
            self._samplers[stage] = kind(space, seed + 1_000_003 * len(past), parameters)
        for trial in self.run.trials:
            self._samplers[trial.stage].note(trial.config, trial.verdict.ms)

    def previous_run(self) -> Run | None:
        """The latest of the study's other runs that has trials, without its winner."""
        others = {name: found for name, found in self._storage.attributes("run").items() if name != self.run.key}
        for name, found in sorted(others.items(), key=lambda item: -item[1]["run"]["last_used"]):
            if (run := _run(name, found, _history(self._storage, found["run"]["stages"].values()))).trials:
                return run
        return None

    def tuned_stages(self, budget: int) -> set[str]:
        """The stages that have been through a finished search of at least so many trials, in any run."""
        budgets = {key: found["budget"] for key, found in self._storage.attributes("budget").items()}
        return {stage for stage, key in self._keys.items() if budgets.get(key, 0) >= budget and key not in self._failed}

    def mark_tuned(self, budget: int) -> None:
        """Notes that a search of so many trials has finished."""
        stages = self._keys.keys() - self.tuned_stages(budget)
        self._storage.write({self._keys[stage]: {"budget": budget} for stage in stages})

    def start_with(self, stage: str, configs: Iterable[Config]) -> None:
        self._samplers[stage].start_with(configs)

    def prepare(self) -> None:
        for sampler in self._samplers.values():
            sampler.prepare()

    def has_more(self, stage: str) -> bool:
        return not self._samplers[stage].is_spent

    def ask(self, stage: str) -> Pending:
        sampler = self._samplers[stage]
        if stage not in self._drafts:
            self._drafts[stage] = optuna.create_study(sampler=sampler)
        handle = self._drafts[stage].ask()
        if handle.number >= TRIALS_PER_DRAFT:
            del self._drafts[stage]
        return Pending(next(self._numbers), stage, sampler.suggest(handle), handle)

    def tell(self, pending: Pending, verdict: TrialResult) -> Trial:
        handle, state = pending.handle, TrialState.COMPLETE if verdict.passed else TrialState.FAIL
        for key, value in (("run", self.run.key), ("number", pending.number), ("verdict", asdict(verdict))):
            handle.set_user_attr(key, value)
        self._storage.append_trial(self._keys[pending.stage], handle.study.tell(handle, verdict.ms, state))
        self._samplers[pending.stage].note(pending.config, verdict.ms)
        self.run.trials.append(trial := Trial(pending.number, pending.stage, pending.config, verdict))
        return trial

    def set_parts(self, parts: Sequence[Part]) -> None:
        self._storage.write({self.run.key: {"run": self._record | {"parts": list(map(asdict, parts))}}})
        self.run.parts = parts

    def set_winner(self, winner: Winner) -> None:
        winner = replace(winner, checksum=digest(winner.submission))
        self._storage.write({self.run.key: {"winner": asdict(winner)}})
        self.run.winner = winner


def set_passes(storage: Storage, run: Run, source: str, version: str) -> None:
    run.passes = {"source": source, "version": version}
    storage.write({run.key: {"passes": run.passes}})


def _history(storage: Storage, keys: Iterable[str]) -> _History:
    return {key: storage.trials(key) for key in keys}


def _number(run: str, numbers: Mapping[str, int], trial: FrozenTrial) -> int | None:
    """A trial's number in a run, if the run has made it or inherited it."""
    return trial.user_attrs["number"] if trial.user_attrs.get("run") == run else numbers.get(str(trial.number))


def _inherit(
    run: str, numbers: Mapping[str, Mapping[str, int]], history: _History, left_out: Set[str]
) -> dict[str, dict[str, int]]:
    """Adds numbers for the trials that a run does not hold yet. Each keeps its first number, where that is free."""
    result = {key: dict(numbers.get(key, {})) for key in history}
    found = [(key, trial, _number(run, result[key], trial)) for key, trials in history.items() for trial in trials]
    taken = {number for _, _, number in found}
    wanted = taken | {trial.user_attrs["number"] for _, trial, number in found if number is None}
    free = (number for number in itertools.count() if number not in wanted)
    for key, trial, number in found:
        if number is None and key not in left_out:
            first = trial.user_attrs["number"]
            result[key][str(trial.number)] = next(free) if first in taken else first
            taken.add(first)
    return result


def _run(name: str, stored: Mapping[str, Any], history: _History) -> Run:
    record, trials = stored["run"], []
    for stage, key in record["stages"].items():
        timed: dict[str | None, int] = {}  # `same_as` is stored as a number of the run that made the trial
        for trial in history[key]:
            if (number := _number(name, record["numbers"][key], trial)) is not None:
                verdict = verdict_from_json(trial.user_attrs["verdict"])
                if verdict.same_as is not None:
                    verdict = replace(verdict, same_as=timed.get(verdict.binary))
                elif verdict.passed:
                    timed.setdefault(verdict.binary, number)
                trials.append(Trial(number, stage, config_of(trial.params), verdict))
    trials.sort(key=lambda trial: trial.number)
    winner = Winner.from_json(stored["winner"]) if "winner" in stored else None
    parts = [Part(**each) for each in record.get("parts", [])]
    passes = stored.get("passes")
    return Run(name, record["problem"], record["conditions"], record["last_used"], trials, winner, parts, passes)

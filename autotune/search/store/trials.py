"""Runs and trials in Optuna's terms: one Optuna study for each stage of each run."""

import itertools
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from autotune.digest import digest
from autotune.fusion.space import Config, Space
from autotune.measure.results import TrialResult
from autotune.search.samplers.base import SpaceSampler, config_of
from autotune.search.samplers.by_name import sampler_named
from autotune.search.store.file import require_known_format
from autotune.search.store.records import Run, Trial, Winner, verdict_from_json, winner_from_json
from autotune.search.store.rows import Storage

TRIALS_PER_DRAFT = 100  # the samplers keep their own history, so memory need not hold it twice


@dataclass(frozen=True)
class Pending:
    number: int
    stage: str
    config: Config
    handle: optuna.Trial


def read_runs(storage: Storage) -> list[Run]:
    """The most recently used first."""
    runs: dict[str, Run] = {}
    for study in storage.stages():
        attributes = storage.attributes(study)
        if "run" not in attributes:
            continue
        about = attributes["run"]
        require_known_format(f"The study of {about['problem']}", about.get("format", 1))
        run = runs.setdefault(
            about["key"], Run(about["key"], about["problem"], about["conditions"], about["last_used"])
        )
        trials = storage.get_all_trials(study, deepcopy=False)
        run.trials += [_finished(trial, about["stage"]) for trial in trials if _is_finished(trial)]
        if "winner" in attributes:
            run.winner = winner_from_json(attributes["winner"])
    for run in runs.values():
        run.trials.sort(key=lambda trial: trial.number)
    return sorted(runs.values(), key=lambda run: -run.last_used)


class TrialStore:
    """The run for the present conditions, open for more trials. The caller is the only writer.

    Trials are asked for and told in memory, and each is stored in one transaction when it has
    finished. So a kill leaves none running or half written.
    """

    def __init__(
        self,
        storage: Storage,
        *,
        problem: str,
        conditions: Mapping[str, Any],
        spaces: Mapping[str, Space],
        seed: int,
        sampler: str = "gp",
    ) -> None:
        kind = sampler_named(sampler)
        key, runs = digest(sorted(conditions.items())), read_runs(storage)
        self.run = next((run for run in runs if run.key == key), Run(key, problem, conditions))
        self.other_runs = [run for run in runs if run.key != key]
        self._storage = storage
        self._studies: dict[str, int] = {}
        self._samplers: dict[str, SpaceSampler] = {}
        self._drafts: dict[str, optuna.Study] = {}
        taken = {trial.number for trial in self.run.trials}
        self._numbers = (number for number in itertools.count() if number not in taken)
        for stage, space in spaces.items():
            study = self._studies[stage] = storage.stage_named(f"{stage}-{key}")
            past = storage.get_all_trials(study, deepcopy=False)
            stored = {knob: distribution for trial in past for knob, distribution in trial.distributions.items()}
            # A resumed search with the same seed would begin by drawing what it has already tried.
            self._samplers[stage] = kind(space, seed + 1_000_003 * len(past), stored)
            about = {"key": key, "stage": stage, "problem": problem, "conditions": conditions, "last_used": time.time()}
            storage.set_attribute(study, "run", about)
        for trial in self.run.trials:
            self._samplers[trial.stage].note(trial.config, trial.verdict.ms)

    def start_with(self, starts: Mapping[str, Iterable[Config]]) -> None:
        for stage, configs in starts.items():
            self._samplers[stage].start_with(configs)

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
        handle.set_user_attr("number", pending.number)
        handle.set_user_attr("verdict", asdict(verdict))
        finished = handle.study.tell(handle, verdict.ms, state)
        self._storage.append_trial(self._studies[pending.stage], finished)
        self._samplers[pending.stage].note(pending.config, verdict.ms)
        self.run.trials.append(trial := Trial(pending.number, pending.stage, pending.config, verdict))
        return trial

    def set_winner(self, winner: Winner) -> None:
        winner = replace(winner, checksum=digest(winner.submission))
        self._storage.set_attribute(next(iter(self._studies.values())), "winner", asdict(winner))
        self.run.winner = winner


def _is_finished(trial: FrozenTrial) -> bool:
    return trial.state.is_finished() and "verdict" in trial.user_attrs


def _finished(trial: FrozenTrial, stage: str) -> Trial:
    return Trial(
        trial.user_attrs["number"], stage, config_of(trial.params), verdict_from_json(trial.user_attrs["verdict"])
    )

"""The search loop: ask, build, measure, tell, with builds running ahead of the workers."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from enum import StrEnum
from typing import Protocol

from autotune.fusion.space import Config, Space
from autotune.measure.build.pool import Job
from autotune.measure.build.result import Build
from autotune.measure.client import WorkerClient
from autotune.measure.results import Cause, TrialResult
from autotune.search.dispatcher import Dispatcher, Lane
from autotune.search.rig import Rig
from autotune.search.store.records import Run
from autotune.search.store.trials import Pending, TrialStore
from autotune.workers.device_pool import DeviceWorker

GIVE_UP_AFTER = 24  # failures of a stage, with no success


class Stop(StrEnum):
    TRIALS = "trials"
    SPENT = "space_spent"
    TIMEOUT = "timeout"
    FAILING = "every_trial_fails"
    HANGING = "trials_hang"


class Tuning(Protocol):
    """What is being searched."""

    @property
    def rig(self) -> Rig: ...

    @property
    def spaces(self) -> Mapping[str, Space]: ...

    def job(self, stage: str, config: Config) -> Job: ...

    def measure(
        self, client: WorkerClient, stage: str, config: Config, build: Build, best_ms: float | None
    ) -> TrialResult: ...


class Builds(Protocol):
    """Where candidates are built. Results come in the order they finish."""

    jobs: int

    def submit(self, ticket: Pending, job: Job) -> None: ...

    def next_done(self, timeout: float | None = None) -> tuple[Pending, Build] | None: ...


class Search:
    """Goes on until the run holds `trials` finished trials."""

    def __init__(self, tuning: Tuning, ledger: TrialStore, pool: Builds, *, trials: int) -> None:
        self._tuning, self._ledger, self._pool, self._trials = tuning, ledger, pool, trials
        run, self._in_flight = ledger.run, 0
        self._finished = Counter(trial.stage for trial in run.trials)
        self._asked = self._finished.copy()
        self._best_ms = {stage: passed[0].verdict.ms or 0.0 for stage in tuning.spaces if (passed := run.passed(stage))}
        self._timed = {
            (t.stage, t.verdict.binary): t for t in run.passed() if t.verdict.binary and t.verdict.same_as is None
        }

    def build_ahead(self) -> None:
        """Enough to keep every builder busy while the workers measure, and few enough to learn from results."""
        window = self._pool.jobs + max(1, self._pool.jobs // 4) + len(self._tuning.rig.stations) - 1
        missing = self._trials - len(self._ledger.run.trials)
        while self._in_flight < min(window, missing) and (stage := self._neediest_stage()):
            pending = self._ledger.ask(stage)
            self._pool.submit(pending, self._tuning.job(stage, pending.config))
            self._asked[stage] += 1
            self._in_flight += 1

    def run(
        self, *, deadline: float, on_trial: Callable[[Run], None] = lambda run: None, hangs: float = math.inf
    ) -> Stop:
        """Says why it stopped. It gives up after so many `hangs` on the device."""
        stations = self._tuning.rig.stations
        with (Dispatcher if len(stations) > 1 else Lane)(stations, self._pool.next_done, self._measure) as lanes:
            while not (stop := self._feed_or_stop(left := deadline - time.monotonic(), hangs)):
                if measured := lanes.next_done(None if math.isinf(left) else left):
                    pending, build, verdict = measured
                    self._finish(pending, verdict)
                    hangs -= verdict.cause == Cause.TIMEOUT and build.library is not None
                    on_trial(self._ledger.run)
            for pending, _, verdict in lanes.rest():
                self._finish(pending, verdict)
                on_trial(self._ledger.run)
        return stop

    def _feed_or_stop(self, seconds_left: float, hangs_left: float) -> Stop | None:
        if len(self._ledger.run.trials) >= self._trials:
            return Stop.TRIALS
        if seconds_left <= 0 or hangs_left <= 0:
            return Stop.TIMEOUT if seconds_left <= 0 else Stop.HANGING
        self.build_ahead()
        if not self._in_flight:
            return Stop.FAILING if any(map(self._is_failing, self._tuning.spaces)) else Stop.SPENT
        return None

    def _measure(self, station: DeviceWorker, pending: Pending, build: Build) -> TrialResult:
        """May run in a thread of the station's, and so only reads what `_finish` writes."""
        stage = pending.stage
        if twin := self._timed.get((stage, build.binary or "")):
            return replace(twin.verdict, same_as=twin.number)
        client = self._tuning.rig.client_of(station)
        verdict = self._tuning.measure(client, stage, pending.config, build, self._best_ms.get(stage))
        station.trials += build.library is not None
        return verdict

    def _finish(self, pending: Pending, verdict: TrialResult) -> None:
        stage = pending.stage
        trial = self._ledger.tell(pending, verdict)
        if verdict.passed and verdict.binary:
            self._timed.setdefault((stage, verdict.binary), trial)
        self._in_flight -= 1
        self._finished[stage] += 1
        if verdict.ms is not None:
            self._best_ms[stage] = min(verdict.ms, self._best_ms.get(stage, math.inf))

    def _is_failing(self, stage: str) -> bool:
        return stage not in self._best_ms and self._finished[stage] >= GIVE_UP_AFTER

    def _neediest_stage(self) -> str | None:
        """Each gets one trial, and then trials in proportion to its time."""
        best_ms, asked = self._best_ms, self._asked
        typical_ms = max(best_ms.values(), default=1.0)
        open_stages = [s for s in self._tuning.spaces if not self._is_failing(s) and self._ledger.has_more(s)]
        return max(
            open_stages, key=lambda s: best_ms.get(s, typical_ms) / asked[s] if asked[s] else math.inf, default=None
        )

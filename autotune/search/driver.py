"""The one driver of every search: ask, build, measure and tell, with builds ahead of the workers; then select."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from enum import StrEnum
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from autotune.fusion.space import Config
from autotune.measure.build.result import Build
from autotune.measure.results import Cause, TrialResult
from autotune.search.builds import Builds
from autotune.search.clients import Clients
from autotune.search.constants import Constants
from autotune.search.dispatcher import Dispatcher
from autotune.search.known import Entry, starts
from autotune.search.selection import Selection
from autotune.search.stages import Stages
from autotune.search.store.records import Run
from autotune.workers.device_pool import DeviceWorker

if TYPE_CHECKING:  # Optuna is slow to import
    from autotune.search.store.rows import Storage
    from autotune.search.store.trials import Pending

    _Built = tuple[Pending, Future[Build]]

GIVE_UP_AFTER = 24  # failures of a stage, with no success
LEAST_GAIN = 0.05  # of a stage's time: a floor is only an estimate


class Stop(StrEnum):
    TRIALS = "trials"
    SPENT = "space_spent"
    TIMEOUT = "timeout"
    FAILING = "every_trial_fails"
    HANGING = "trials_hang"


class Driver:
    """Tunes a plan's stages, or a submission's constants, into a study: `start`, `search`, and then `select`.

    A suite starts several problems before it searches the first, and an export only selects.
    """

    def __init__(self, subject: Stages[Any] | Constants, clients: Clients, storage: "Storage") -> None:
        from autotune.search.store.trials import TrialStore

        self._subject, self._clients = subject, clients
        self.store = TrialStore(
            storage,
            problem=subject.name,
            conditions=subject.conditions,
            keys=subject.keys,
            spaces=subject.spaces,
            seed=subject.options.seed,
            sampler=subject.options.sampler,
        )
        self.run = run = self.store.run
        self._finished = Counter(trial.stage for trial in run.trials)
        self._asked = self._finished.copy()
        self._best_ms = run.best_ms()
        timed = (trial for trial in run.passed() if trial.verdict.binary and trial.verdict.same_as is None)
        self._timed = {(trial.stage, trial.verdict.binary): trial for trial in timed}
        self._built: SimpleQueue[_Built] = SimpleQueue()

    def start(
        self,
        builds: Builds,
        trials: int,
        table: Sequence[Entry],
        *,
        caps: Mapping[str, int] | None = None,
        firsts: Mapping[str, Sequence[Config]] | None = None,
    ) -> None:
        """Sets the builders to work, and needs no device. `table` has the best known configurations.

        `caps` are the trials that each stage may hold, in place of `trials` for all. `firsts` go before the table's.
        """
        subject, self._builds, self._budget, self._caps = self._subject, builds, trials, caps
        self._tuned = self.store.tuned_stages(trials) if caps is None else set()
        for stage, workload in subject.workloads.items():
            self.store.start_with(stage, starts(table, subject.conditions["device"], workload, subject.spaces[stage]))
        for stage, configs in (firsts or {}).items():
            self.store.start_with(stage, configs)
        # Where the trials do not go round, the profile has to say who gets them.
        untried = sum(not self._asked[stage] for stage in subject.spaces)
        if self.run.parts or caps is not None or untried <= max(1, trials - self._asked.total()):
            self._build_ahead()

    def profile(self) -> None:
        """Times eager's parts, unless the run has them. `search` does so too."""
        if not self.run.parts and (parts := self._clients.on_one_device(self._subject.profile)):
            self.store.set_parts(parts)

    def search(
        self,
        deadline: float,
        on_trial: Callable[[Run], None] = lambda run: None,
        hangs: float = math.inf,
        *,
        further_deadline: float = math.inf,
    ) -> Stop:
        """Measures until the run holds its trials, and says why it stopped. It gives up after so many `hangs`.

        From `further_deadline` on, it only waits for each stage's first trial. After Ctrl-C, `select` still works.
        """
        try:
            if time.monotonic() < deadline:
                self.profile()
            if self._asked != self._finished and self._stages_in_budget():
                self.store.prepare()  # while the first builds run
            stop = self._measure_all(deadline, further_deadline, on_trial, hangs)
        except KeyboardInterrupt:
            for worker in self._clients.workers:  # or the next call would get the answer to the one in flight
                worker.process.close()
            raise
        if stop == Stop.TRIALS and self._caps is None:
            self.store.mark_tuned(self._budget)
        return stop

    def has_winner(self) -> bool:
        """Whether the run's winner was chosen from all its trials, under today's rules, and would ship as it is."""
        subject, winner = self._subject, self.run.winner
        if not winner or (winner.trials, winner.options) != (len(self.run.trials), subject.options.rules):
            return False
        if winner.submission and isinstance(subject, Stages):  # the runtime that it carries is in no condition
            return not winner.is_damaged and subject.renders(winner)
        return not winner.is_damaged

    def select(self, builds: Builds) -> None:
        """Chooses the run's winner from all its trials, and stores it."""
        self.store.set_winner(Selection(self._subject, self.run, self._clients, builds).winner())

    def _measure_all(self, deadline: float, further: float, on_trial: Callable[[Run], None], hangs: float) -> Stop:
        with (
            Dispatcher(self._clients.workers, self._built, self._measure) as dispatcher,
            ThreadPoolExecutor(1) as asker,
        ):
            while True:
                now = time.monotonic()
                if stop := self._feed_or_stop(deadline - now, hangs, only_firsts=now >= further):
                    break
                asking = asker.submit(self._build_ahead, only_firsts=now >= further)
                left = (min(deadline, further) if now < further else deadline) - now
                measured = dispatcher.next_done(None if math.isinf(left) else left)
                asking.result()
                if measured:
                    pending, build, verdict = measured
                    self._finish(pending, verdict)
                    hangs -= verdict.cause == Cause.TIMEOUT and build.library is not None
                    on_trial(self.run)
            for pending, _, verdict in dispatcher.rest():
                self._finish(pending, verdict)
                on_trial(self.run)
        return stop

    def _feed_or_stop(self, seconds_left: float, hangs_left: float, *, only_firsts: bool) -> Stop | None:
        if self._asked == self._finished and not self._stages_in_budget():
            return Stop.TRIALS
        if seconds_left <= 0 or hangs_left <= 0:
            return Stop.TIMEOUT if seconds_left <= 0 else Stop.HANGING
        if only_firsts or self._built.empty():  # else the device should not wait: the sampler runs while it measures
            self._build_ahead(only_firsts=only_firsts)
        if only_firsts and all(self._finished[stage] for stage in self._asked):
            return Stop.TIMEOUT
        if self._asked == self._finished:
            return Stop.FAILING if any(map(self._is_failing, self._subject.spaces)) else Stop.SPENT
        return None

    def _build_ahead(self, *, only_firsts: bool = False) -> None:
        """Asks for enough trials to keep every builder busy, and few enough to learn from results."""
        window = self._builds.jobs + max(1, self._builds.jobs // 4) + len(self._clients.workers) - 1
        while self._asked.total() - self._finished.total() < window and (stage := self._neediest_stage()):
            if only_firsts and self._asked[stage]:
                break
            self._build(self.store.ask(stage))

    def _build(self, pending: "Pending") -> None:
        self._asked[pending.stage] += 1
        future = self._builds.start(self._subject.job(pending.stage, pending.config))
        future.add_done_callback(lambda _: self._built.put((pending, future)))

    def _stages_in_budget(self) -> list[str]:
        """The stages that may get another trial. Inherited trials count, but leave no new stage without its first."""
        stages, asked = self._subject.spaces, self._asked.total()
        if self._caps is not None:
            return [stage for stage in stages if self._asked[stage] < self._caps.get(stage, 0)]
        if asked < self._budget:
            return list(stages)
        has_room = asked - self.store.inherited < self._budget
        return [stage for stage in stages if has_room and not self._asked[stage] and stage not in self._tuned]

    def _neediest_stage(self) -> str | None:
        """The stage to try next. Each gets one trial, the longest first, and then its share by the time to gain."""
        parts, typical_ms = {part.name: part for part in self.run.parts}, max(self._best_ms.values(), default=1.0)

        def need(stage: str) -> tuple[bool, bool, float]:
            part, asked = parts.get(stage), self._asked[stage]
            times = filter(None, (self._best_ms.get(stage), part.eager_ms if part else None))
            ms, floor_ms = min(times, default=typical_ms), (part.floor_ms if part else None) or 0.0
            gain = max(ms - floor_ms, LEAST_GAIN * ms) / asked if asked else ms
            return not asked, stage not in self._tuned, gain * (part.repeats if part else 1)

        is_open = (stage for stage in self._stages_in_budget() if not self._is_failing(stage))
        return max(filter(self.store.has_more, is_open), key=need, default=None)

    def _is_failing(self, stage: str) -> bool:
        return stage not in self._best_ms and self._finished[stage] >= GIVE_UP_AFTER

    def _measure(self, worker: DeviceWorker, built: "_Built") -> "tuple[Pending, Build, TrialResult]":
        """Measures a trial. This may run in the worker's own thread, and so only reads what `_finish` writes."""
        pending, build = built[0], built[1].result()
        if twin := self._timed.get((pending.stage, build.binary or "")):
            return pending, build, replace(twin.verdict, same_as=twin.number)
        best_ms = self._best_ms.get(pending.stage)
        verdict = self._subject.measure(self._clients.of(worker), pending.stage, pending.config, build, best_ms)
        worker.trials += build.library is not None
        return pending, build, verdict

    def _finish(self, pending: "Pending", verdict: TrialResult) -> None:
        stage, trial = pending.stage, self.store.tell(pending, verdict)
        self._finished[stage] += 1
        if verdict.passed and verdict.binary:
            self._timed.setdefault((stage, verdict.binary), trial)
        if verdict.ms is not None:
            self._best_ms[stage] = min(verdict.ms, self._best_ms.get(stage, math.inf))

"""One problem's way through a suite: its baseline, its first builds, and later its search and its row."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autotune.codegen.cuda import Candidate
from autotune.codegen.program import Program, with_untuned
from autotune.frontend.plan import Plan
from autotune.kernels.families import launches_of
from autotune.measure.build.result import Build
from autotune.measure.results import Baseline, ModelResult
from autotune.report import summaries as reports
from autotune.search.known import Entry
from autotune.search.loop import Search, Stop
from autotune.search.rig import Rig
from autotune.search.selection import Selection
from autotune.search.session import Session, target_of
from autotune.search.store.location import Place, open_study
from autotune.search.store.trials import TrialStore
from autotune.suite.builds import Share
from autotune.suite.row import Row, Status

HANGS = 2  # trials, each of which keeps the device for a whole time-out, before a search gives up


@dataclass(frozen=True)
class _SharingSession(Session):
    share: Share

    def build(self, candidates: Sequence[Candidate]) -> list[Build]:
        return self.share.build_all(list(map(self.job_of, candidates)))


class ProblemRun:
    """Each step adds to `row`, so that what a failed step leaves is still of use."""

    def __init__(self, row: Row, share: Share, study: Place) -> None:
        self.row, self._share, self._study = row, share, study
        self.submission: str | None = None
        self.is_searching = False
        self._stack = contextlib.ExitStack()
        self._stack.callback(share.close)

    def close(self) -> None:
        self._stack.close()

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """An error closes the study, which puts it into its own words if it is the cause."""
        with contextlib.ExitStack() as on_error:
            on_error.push(self._stack)
            yield
            on_error.pop_all()

    def take_baseline(self, rig: Rig) -> None:
        self._rig, self._baseline = rig, rig.client.baseline()
        self.row.constant_output = self._baseline.is_constant
        self._note_baselines(self._baseline)

    def begin(self, plan: Plan, table: Sequence[Entry]) -> None:
        """Needs no device, and leaves the builders at work."""
        rig = self._rig
        plan = plan.on(target_of(rig))
        session = self._session = _SharingSession(rig, plan, self._baseline.arithmetic, self._share)
        session.require_something_to_tune()
        self._ledger = TrialStore(
            self._stack.enter_context(open_study(self._study, writing=True)),
            problem=str(rig.problem.path),
            conditions=session.conditions,
            spaces=session.spaces,
            seed=rig.options.seed,
            sampler=rig.options.sampler,
        )
        self._ledger.start_with(session.starts(table))
        self._search = Search(session, self._ledger, self._share, trials=self.row.asked.trials)
        self._search.build_ahead()
        for for_other_mode in Program.of(plan, with_untuned(plan, {}, session.target), rig.device.type).kernels:
            self._share.start(session.job_of(for_other_mode))
        self.is_searching = True

    def tune(self, deadline: float, present: str | None) -> None:
        """At the deadline the row stays pending, and the trials so far are in the study.

        The study's winner may carry an older runtime, so it stands only where it is the row's `present` submission.
        """
        row, run, session = self.row, self._ledger.run, self._session
        rules = session.rig.options.rules
        try:
            row.stopped = self._search.run(deadline=deadline, hangs=HANGS).value
        finally:
            row.trials = len(run.trials)
        if row.stopped == Stop.TIMEOUT:
            return
        if row.stopped == Stop.HANGING:
            row.notes.append(f"Its search was given up after {HANGS} trials had hung.")
        if not (present and run.winner and run.winner.submission == present and run.is_decided(rules)):
            self._ledger.set_winner(Selection(session, run).winner())
        winner, report = run.winner, reports.of_run(run, self._study)
        if not (winner and winner.submission and winner.judgement):
            row.status, row.reason = (Status.EAGER_WINS if report["best"] else Status.FAILED).value, report["why"]
            return
        ours = {session.plan.stages[trial.stage].key: trial.config for trial in run.winning_trials()}
        stages = session.plan.tuned.stages
        left = [name for stage in stages if stage.key not in ours for name in stage.op_names]
        row.library_ops = list(dict.fromkeys([*winner.library_ops, *left]))
        row.launches = sum(launches_of(stage, ours[stage.key]) for stage in stages if stage.key in ours)
        row.arithmetic, row.error = report["best"]["arithmetic"], winner.judgement.verdict.error
        row.notes += winner.judgement.verdict.notes
        row.families = sorted({stage.template for each in session.plan.covers for stage in each.stages})
        row.known = [entry.cells() for entry in session.entries(run)]
        self._note_times(winner.judgement)
        row.status, self.submission = Status.TUNED.value, winner.submission

    def time_compile(self) -> None:
        """All the row's times are taken again beside it, so that they compare."""
        if self.submission:
            judgement = Selection(self._session, self._ledger.run).against_compile()
            self._note_times(judgement)
            self.row.compile_ms = judgement.compile_ms
        else:
            self.row.eager_ms, self.row.compile_ms = self._rig.client.eager_and_compiled()

    def _note_times(self, judgement: ModelResult) -> None:
        self.row.ms = judgement.verdict.ms
        self.row.peak_bytes, self.row.eager_peak_bytes = judgement.peak_bytes, judgement.eager_peak_bytes
        self._note_baselines(judgement)

    def _note_baselines(self, found: Baseline | ModelResult) -> None:
        if self._rig.device.is_gpu:
            self.row.eager_ms, self.row.floor_ms, self.row.floor_by = found.eager_ms, found.floor_ms, found.floor_by

"""One problem's result, with the card and the baselines that it was measured against."""

from dataclasses import dataclass, field
from enum import StrEnum

from autotune.kernels.families import launches_of
from autotune.measure.results import Baseline, ModelResult
from autotune.report.summaries import of_winner, why_no_submission
from autotune.search.known import entries_of
from autotune.search.problem_stages import ProblemStages
from autotune.search.store.records import Run


class Status(StrEnum):
    TUNED = "tuned"  # it has a submission that passed the whole gate
    EAGER_WINS = "eager_wins"
    NOT_COVERED = "not_covered"
    FAILED = "failed"
    PENDING = "pending"


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What is asked of every problem."""

    trials: int
    compile: bool = False
    each_stage: bool = False  # whether each distinct stage gets a trial besides

    def with_all_of(self, other: "Demand") -> "Demand":
        return Demand(**{name: max(value, getattr(other, name)) for name, value in vars(self).items()})


@dataclass(kw_only=True)
class Row:
    """A problem's result, which is filled in step by step. On the host, `ms` is its only time."""

    status: str = Status.PENDING.value
    reason: str = ""
    device: str | None = None
    torch: str | None = None
    ms: float | None = None
    eager_ms: float | None = None
    tf32_share: float | None = None  # of eager's time that is left with TF32 in its matrix products
    compile_ms: float | None = None
    compile_failure: str = ""
    floor_ms: float | None = None
    floor_by: str | None = None
    peak_bytes: int | None = None
    eager_peak_bytes: int | None = None
    error: float | None = None
    arithmetic: list[str] = field(default_factory=list)
    launches: int | None = None  # of our kernels, in one forward
    library_ops: list[str] = field(default_factory=list)  # that remain in the submission
    constant_output: bool | None = None
    trials: int = 0
    stopped: str | None = None  # why its search ended
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0  # for which it had the device
    asked: Demand = Demand(trials=0)
    known: list[dict[str, str]] = field(default_factory=list)  # its lines for the table of best known configurations
    families: list[str] = field(default_factory=list)  # that competed for the stages of its submission
    made_by: str | None = None  # the digest of their templates and of the runtime
    checksum: str | None = None  # of its export

    def meets(self, demand: Demand, *, retry: bool = False) -> bool:
        """Whether measuring it again would add nothing that is asked for."""
        lacks_trials = self.stopped == "trials" and self.trials < demand.trials
        if demand.each_stage and self.stopped == "trials":
            lacks_trials = not self.asked.each_stage or self.asked.trials < demand.trials
        lacks_compile = demand.compile and self.eager_ms is not None and not self.asked.compile
        is_retried = retry and (self.status != Status.TUNED or bool(self.compile_failure))
        return not (lacks_trials or lacks_compile or is_retried)

    def note_baseline(self, found: Baseline | ModelResult) -> None:
        self.eager_ms, self.floor_ms, self.floor_by = found.eager_ms, found.floor_ms, found.floor_by

    def note_times(self, result: ModelResult, *, on_gpu: bool) -> None:
        self.ms, self.peak_bytes, self.eager_peak_bytes = result.verdict.ms, result.peak_bytes, result.eager_peak_bytes
        if on_gpu:
            self.note_baseline(result)

    def note_winner(self, run: Run, stages: ProblemStages) -> str | None:
        """Fills in what the run's winner decides, and returns its submission."""
        winner, plan = run.winner, stages.plan
        assert winner is not None
        best = of_winner(run, winner).get("best")
        if not (best and winner.submission and winner.result):
            self.status = (Status.EAGER_WINS if best else Status.FAILED).value
            self.reason = why_no_submission(run, winner)
            return None
        ours = {plan.stages[trial.stage].key: trial.config for trial in run.winning_trials()}
        left = [name for stage in plan.tuned.stages if stage.key not in ours for name in stage.op_names]
        self.library_ops = list(dict.fromkeys([*winner.library_ops, *left]))
        self.launches = sum(launches_of(each, ours[each.key]) for each in plan.tuned.stages if each.key in ours)
        self.arithmetic, self.error = best["arithmetic"], best["error"]
        self.notes += winner.result.verdict.notes
        self.families = sorted({stage.template for cover in plan.covers for stage in cover.stages})
        self.known = [entry.cells() for entry in entries_of(run, stages.workloads)]
        self.note_times(winner.result, on_gpu=run.on_gpu)
        self.status = Status.TUNED.value
        return winner.submission

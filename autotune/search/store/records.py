"""What a study holds, as plain values."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from autotune.digest import digest
from autotune.errors import InputError
from autotune.frontend.problem.source import MODES
from autotune.fusion.space import Config
from autotune.measure.results import ModelResult, TrialResult
from autotune.options import SAMPLERS


def require_sampler(name: str) -> None:
    if name not in SAMPLERS:
        raise InputError(f"There is no sampler {name!r}. Choose from {', '.join(SAMPLERS)}.")


@dataclass(frozen=True)
class Trial:
    """A finished trial. Numbers count through all stages of a run."""

    number: int
    stage: str
    config: Config
    verdict: TrialResult


@dataclass(frozen=True)
class StageResult:
    """`trial` is None where the stage is left to PyTorch; `fastest` is then the kernel that lost."""

    name: str
    trial: int | None
    fastest: int | None
    ms: float | None
    eager_ms: float | None


@dataclass(frozen=True)
class Winner:
    """The outcome of the finals. With no submission, every stage, or the whole model, was left to PyTorch."""

    trials: int  # that the run held at the time
    options: Mapping[str, Any]
    stages: Sequence[StageResult]
    library_ops: Sequence[str]
    rejected: Mapping[int, str]  # finalists that the whole gate turned down, and why
    judgement: ModelResult | None
    submission: str | None
    # With these, the submission is rendered again. A stored winner may lack all three.
    kernels: Mapping[str, Config] = field(default_factory=dict)  # by stage, those that are not tuned included
    template: Mapping[str, Any] | None = None  # the user's own
    checksum: str | None = None  # of the submission, as it was stored

    @property
    def is_damaged(self) -> bool:
        return self.checksum not in (None, digest(self.submission))


@dataclass
class Run:
    """All that was measured under one set of conditions."""

    key: str
    problem: str
    conditions: Mapping[str, Any]
    last_used: float = 0.0
    trials: list[Trial] = field(default_factory=list)
    winner: Winner | None = None

    @property
    def mode(self) -> str:
        return str(self.conditions.get("mode", MODES[0]))

    def passed(self, stage: str | None = None) -> list[Trial]:
        """Fastest first."""
        found = [trial for trial in self.trials if trial.verdict.passed and stage in (None, trial.stage)]
        return sorted(found, key=lambda trial: trial.verdict.ms or 0.0)

    def failures(self) -> dict[str, int]:
        return dict(Counter(trial.verdict.cause for trial in self.trials if trial.verdict.cause).most_common())

    def first_failure(self, cause: str) -> Trial:
        return min((trial for trial in self.trials if trial.verdict.cause == cause), key=lambda trial: trial.number)

    def trial(self, number: int) -> Trial | None:
        return next((trial for trial in self.trials if trial.number == number), None)

    def winning_trials(self) -> list[Trial]:
        """Those in the submission, which have passed the whole gate."""
        stages = self.winner.stages if self.winner and self.winner.submission else ()
        return [found for stage in stages if stage.trial is not None and (found := self.trial(stage.trial))]

    def is_decided(self, rules: Mapping[str, Any]) -> bool:
        """Whether the winner was chosen from all the trials, and under these rules."""
        winner = self.winner
        return bool(winner and (winner.trials, winner.options) == (len(self.trials), rules) and not winner.is_damaged)


def verdict_from_json(data: Mapping[str, Any]) -> TrialResult:
    return TrialResult(**{**data, "notes": tuple(data["notes"])})


def winner_from_json(data: Mapping[str, Any]) -> Winner:
    judged = data["judgement"]
    rest = judged and {**judged, "verdict": verdict_from_json(judged["verdict"]), "checks": tuple(judged["checks"])}
    judgement = rest and ModelResult(**rest)
    stages = [StageResult(**stage) for stage in data["stages"]]
    rejected = {int(number): reason for number, reason in data["rejected"].items()}
    return Winner(**{**data, "stages": stages, "rejected": rejected, "judgement": judgement})

"""What a study holds, as plain values."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from autotune.digest import digest
from autotune.errors import InputError
from autotune.frontend.problem.source import MODES
from autotune.fusion.parts import Part
from autotune.fusion.space import Config
from autotune.measure.results import ModelResult, TrialResult

FORMAT_VERSION = 2


def require_known_format(what: str, version: int, newest: int = FORMAT_VERSION) -> None:
    if version > newest:
        raise InputError(f"{what} has format {version}, and this autotune reads up to {newest}. Upgrade autotune.")


def run_name(conditions: Mapping[str, Any], stage_keys: Mapping[str, str]) -> str:
    return f"run-{digest(sorted(conditions.items()), sorted(stage_keys.items()))}"


@dataclass(frozen=True)
class Trial:
    """A finished trial. Numbers count through all stages of a run."""

    number: int
    stage: str
    config: Config
    verdict: TrialResult


@dataclass(frozen=True)
class StageResult:
    """One stage of a winner. `trial` is None where it is left to PyTorch; `fastest` is then the kernel that lost."""

    name: str
    trial: int | None
    fastest: int | None
    ms: float | None
    eager_ms: float | None


@dataclass(frozen=True)
class Winner:
    """The outcome of the selection. With no submission, every stage, or the whole model, was left to PyTorch."""

    trials: int  # that the run held at the time
    options: Mapping[str, Any]
    stages: Sequence[StageResult]
    library_ops: Sequence[str]
    rejected: Mapping[int, str]  # trials that the whole gate turned down, and why
    result: ModelResult | None
    submission: str | None
    # With these two, the submission is rendered again.
    kernels: Mapping[str, Config] = field(default_factory=dict)  # by stage, those that are not tuned included
    template: Mapping[str, Any] | None = None  # the user's own
    checksum: str = ""  # of the submission, as it was stored

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Winner":
        if result := data["result"]:
            parts = {"verdict": verdict_from_json(result["verdict"]), "checks": tuple(result["checks"])}
            result = ModelResult(**result | parts)
        stages = [StageResult(**stage) for stage in data["stages"]]
        rejected = {int(number): reason for number, reason in data["rejected"].items()}
        return cls(**{**data, "stages": stages, "rejected": rejected, "result": result})

    @property
    def is_damaged(self) -> bool:
        return self.checksum != digest(self.submission)


@dataclass
class Run:
    """One model under one set of conditions: the trials of its stages, and its winner."""

    key: str
    problem: str
    conditions: Mapping[str, Any]
    last_used: float = 0.0
    trials: list[Trial] = field(default_factory=list)
    winner: Winner | None = None
    parts: Sequence[Part] = ()  # none in a run that is older than profiles, or that tunes a submission's constants
    passes: Mapping[str, str] | None = None  # of `search --backward`: the `source`, and the `version` that it fits

    @property
    def is_live(self) -> bool:
        """Whether it is a graph from torch.compile, and not a problem file."""
        return "live" in self.conditions

    @property
    def mode(self) -> str:
        return str(self.conditions.get("mode", MODES[0]))

    @property
    def on_gpu(self) -> bool:
        return bool(self.conditions["device_type"] == "cuda")

    def passed(self, stage: str | None = None) -> list[Trial]:
        """The trials that passed, fastest first."""
        found = [trial for trial in self.trials if trial.verdict.passed and stage in (None, trial.stage)]
        return sorted(found, key=lambda trial: trial.verdict.ms or 0.0)

    def best_ms(self) -> dict[str, float]:
        """The best time of each stage that has one."""
        return {trial.stage: trial.verdict.ms or 0.0 for trial in reversed(self.passed())}

    def failures(self) -> dict[str, int]:
        return dict(Counter(trial.verdict.cause for trial in self.trials if trial.verdict.cause).most_common())

    def first_failure(self, cause: str) -> Trial:
        return min((trial for trial in self.trials if trial.verdict.cause == cause), key=lambda trial: trial.number)

    def trial(self, number: int) -> Trial | None:
        return next((trial for trial in self.trials if trial.number == number), None)

    def winning_trials(self) -> list[Trial]:
        """The trials in the submission, which have passed the whole gate."""
        stages = self.winner.stages if self.winner and self.winner.submission else ()
        return [found for stage in stages if stage.trial is not None and (found := self.trial(stage.trial))]


def verdict_from_json(data: Mapping[str, Any]) -> TrialResult:
    return TrialResult(**{**data, "notes": tuple(data["notes"])})

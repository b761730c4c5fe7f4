"""What the worker is told and what it reports, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any, NamedTuple

from autotune.frontend.problem.source import Problem
from autotune.measure.build.result import Build

if TYPE_CHECKING:
    from autotune.measure.tour import Tour

EVALUATOR, ACCURACY = "evaluator", "accuracy"  # the gates
FACTOR = 2.0  # how many times as far from a wider-precision result as eager the accuracy gate lets any result be
RAN_PREBUILT = "its prebuilt binaries"  # among the checks, where all that ran came from them
TIE = 1.03  # PyTorch counts as faster only by more than this
HOPELESS = 2.0  # times the best so far
STRAGGLER_MS = 0.05


class Cause(StrEnum):
    COMPILE = "compile"
    LAUNCH = "launch"
    CRASH = "crash"
    TIMEOUT = "timeout"
    MEMORY = "out_of_memory"
    WRONG = "wrong"
    STRAY_WRITE = "stray_write"


@dataclass(frozen=True)
class Setup:
    """All that a fresh worker needs in order to go on where the last one died."""

    problem: Problem
    device: str
    seed: int
    weights_on_device: bool = False  # drawn there, which is far quicker, and gives other values than the evaluator's
    helpers: Mapping[str, str] = field(default_factory=dict)  # the modules beside the problem, for another machine
    crowded: bool = False  # whether other problems' builds keep the CPU busy throughout
    gate: str = EVALUATOR
    in_series: bool = False  # whether stages are timed as they run in a live model: back to back


class BuiltKernel(NamedTuple):
    name: str
    code: str  # the Python that launches it
    library: str


@dataclass(frozen=True)
class TrialResult:
    """What came of checking and timing a candidate. It has a time only where it has no cause of failure."""

    cause: str | None = None
    detail: str = ""
    ms: float | None = None
    error: float | None = None  # in units of the evaluator's tolerance, or the accuracy bound, so up to 1 passes
    max_error: float | None = None
    mean_error: float | None = None
    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None
    occupancy: float | None = None
    binary: str | None = None
    same_as: int | None = None  # the trial that was timed in this one's place, having the same binary
    notes: tuple[str, ...] = ()

    @classmethod
    def of_failed(cls, build: Build) -> "TrialResult":
        return cls((Cause.TIMEOUT if build.timed_out else Cause.COMPILE).value, build.error)

    @property
    def passed(self) -> bool:
        return self.cause is None


@dataclass(frozen=True)
class ModelResult:
    """The whole gate's verdict on a whole model and, if it passed on a GPU, its baselines."""

    verdict: TrialResult
    checks: tuple[str, ...] = ()
    eager_ms: float | None = None
    floor_ms: float | None = None
    floor_by: str | None = None  # "memory" or "arithmetic"
    compile_ms: float | None = None
    peak_bytes: int | None = None  # of device memory that one call takes, its outputs included
    eager_peak_bytes: int | None = None
    replayed: bool = False  # whether a live model's time is that of replaying it from a CUDA graph
    # What an audit has found, by stage.
    failed_stages: Mapping[str, str] = field(default_factory=dict)
    stage_errors: Mapping[str, float] = field(default_factory=dict)

    @property
    def shortfall(self) -> str | None:
        """A warning where stages that each won lose as a whole: to their launches, or to a copy between them."""
        ms, eager_ms = self.verdict.ms, self.eager_ms
        if not (ms and eager_ms and ms > TIE * eager_ms):
            return None
        return f"Slower than eager PyTorch as a whole model: {eager_ms / ms:.2f}x, {ms:.4g} ms against {eager_ms:.4g}."


@dataclass(frozen=True)
class Baseline:
    """The figures of the problem's own model, with no submission beside it."""

    eager_ms: float
    is_constant: bool  # whether its output is the same for every draw of its inputs
    arithmetic: Mapping[tuple[int, ...], str] = field(default_factory=dict)  # by layer
    floor_ms: float | None = None
    floor_by: str | None = None
    tf32_share: float | None = None  # of eager's time that is left with TF32 in its matrix products


@dataclass(frozen=True, kw_only=True)
class GateOptions:
    """How to gate and time a submission."""

    libraries: Mapping[str, str] = field(default_factory=dict)  # our kernels that are built already, by name
    extensions: str | None = None  # a folder in which it has built itself; by default it builds anew
    arithmetic: Mapping[tuple[int, ...], str] | None = None  # how it rounds each layer; by default as the reference
    audit: "Tour | None" = None  # of our own program's stages
    kernels: Sequence[BuiltKernel] = ()  # for the audit of a live program, whose text has no function for each
    may_replay: bool = False  # whether a live program is also tried from a CUDA graph
    whole_gate: bool = True
    against_compile: bool = False  # a failure of torch.compile then raises InputError


@dataclass(frozen=True)
class StandaloneResult:
    """What came of running an export by itself."""

    failure: str | None = None
    sanitized: tuple[str, ...] = ()  # the tools that found nothing
    skipped: str | None = None  # why they could not run


class RejectedError(Exception):
    """A candidate has failed. `figures` are fields of its TrialResult."""

    def __init__(self, cause: Cause, detail: str, **figures: Any) -> None:
        super().__init__(detail)
        self.cause, self.detail, self.figures = cause, detail, figures

    def __str__(self) -> str:
        return self.detail

    def result(self) -> TrialResult:
        return TrialResult(self.cause.value, self.detail, **self.figures)


def is_hopeless(ms: float, best_ms: float) -> bool:
    """Whether a time is too slow for a better measurement to change anything."""
    return ms > HOPELESS * best_ms + STRAGGLER_MS

"""The coordinator's side of the worker: a crash or a hang becomes a verdict like any other."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.codegen.cuda import Candidate
from autotune.codegen.python import launch_code
from autotune.errors import InputError
from autotune.frontend.plan import Plan
from autotune.measure.build.result import Build
from autotune.measure.results import Baseline, Cause, GateOptions, ModelResult, Setup, TrialResult
from autotune.measure.stage_reference import stage_reference
from autotune.workers.calls import call_users_code
from autotune.workers.remote import LostError, Remote

STANDALONE = "autotune.measure.standalone:Standalone"
KILLED = "the process was killed from outside, or for lack of memory"
CHECK_TRIALS = 3  # the time-outs of a trial that one check may take
CALLS_PER_WORKER = 450  # libraries cannot be unloaded safely, so memory stays flat by starting anew


class WorkerClient:
    def __init__(self, worker: Remote, setup: Setup, *, timeout: float, build_timeout: float = 300) -> None:
        """`timeout` is for one trial. A check of the gate, or a race, may take several times that."""
        self._worker, self._setup, self._timeout = worker, setup, timeout
        self._phases = {"building": build_timeout + timeout, "checking": CHECK_TRIALS * timeout, "racing": 10 * timeout}

    def measure(self, plan: Plan, candidate: Candidate, build: Build, best_ms: float | None) -> TrialResult:
        if build.library is None:
            return TrialResult.of_failed(build)
        if self._worker.calls >= CALLS_PER_WORKER:
            self._worker.close()
        # A spoiled bench or a killed worker may be another's doing. A second time, it is this candidate's.
        for _attempt in range(2):
            library = self._library(build)
            self._prepare(plan, candidate)
            verdict = self._call("measure", candidate.name, launch_code(candidate), library, best_ms)
            if verdict and verdict.detail != KILLED:
                break
        verdict = verdict or TrialResult(Cause.STRAY_WRITE.value, "it writes to memory that is not its own")
        return replace(verdict, registers=build.registers, spill_bytes=build.spill_bytes, binary=build.binary)

    def race(self, plan: Plan, entrants: Sequence[tuple[Candidate, Build]]) -> list[float] | None:
        """Fresh times of candidates for one stage, and last of PyTorch. None if one of them failed."""
        codes = [(launch_code(candidate), self._library(build)) for candidate, build in entrants]
        self._prepare(plan, entrants[0][0])
        times = self._call("race", entrants[0][0].name, codes)
        if isinstance(times, list):
            return times
        self._worker.close()
        return None

    @contextlib.contextmanager
    def surveying(self) -> Iterator[None]:
        """The worker wakes the GPU up and surveys the problem, while the caller does something else."""
        self._worker.begin("survey", self._setup)
        yield
        with contextlib.suppress(LostError):
            self._worker.result()

    def survey(self) -> Mapping[tuple[int, ...], str]:
        """How the reference rounds each layer."""
        return dict(call_users_code(self._worker, self._setup.problem.path, "survey", self._setup))

    def baseline(self) -> Baseline:
        path, timeout = self._setup.problem.path, self._phases["checking"]
        found: Baseline = call_users_code(self._worker, path, "baseline", self._setup, timeout=timeout)
        return found

    def eager_and_compiled(self) -> list[float]:
        """Their times. Raises InputError where torch.compile fails in any way."""
        times: list[float] | TrialResult = self._call("eager_and_compiled", self._setup, first_phase="building")
        if isinstance(times, TrialResult):
            raise InputError(times.detail)
        return times

    def start_afresh(self) -> None:
        self._worker.close()

    def judge(self, text: str, path: Path, builds: Mapping[str, Build] | None = None, **how: Any) -> ModelResult:
        """`builds` are our kernels in it, by name. `how` holds the other fields of GateOptions."""
        libraries = {name: self._library(build) for name, build in (builds or {}).items()}
        for _attempt in range(2):
            result = self._call("judge", self._setup, text, path, GateOptions(libraries=libraries, **how))
            if not isinstance(result, TrialResult) or result.detail != KILLED:
                break
        judgement: ModelResult = ModelResult(result) if isinstance(result, TrialResult) else result
        if not judgement.verdict.passed:
            self._worker.close()
        return judgement

    def _library(self, build: Build) -> str:
        """Its path on the worker's machine."""
        if build.content is None:
            return str(build.library)
        return str(call_users_code(self._worker, self._setup.problem.path, "receive", build.content))

    def _prepare(self, plan: Plan, candidate: Candidate) -> None:
        # Where shapes vary, the seed must not choose the one on which all trials are timed.
        input_seed = 0 if plan.shapes_vary else self._setup.seed
        reference = stage_reference(plan.tuned, candidate.stage)
        call_users_code(
            self._worker, self._setup.problem.path, "prepare", self._setup, candidate.name, reference, input_seed
        )

    def _call(self, method: str, *arguments: object, first_phase: str = "") -> Any:
        try:
            self._worker.begin(method, *arguments)
            result = self._worker.result(self._phases.get(first_phase, self._timeout), self._phases)
        except LostError as lost:
            cause = Cause.TIMEOUT if lost.timed_out else Cause.CRASH
            return TrialResult(cause.value, KILLED if lost.killed else str(lost))
        if isinstance(result, TrialResult) and result.cause == Cause.CRASH:
            self._worker.close()  # a CUDA context does not recover from a fault
        return result

"""The coordinator's side of the worker: a crash or a hang becomes a result like any other."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.codegen.cuda import Candidate
from autotune.codegen.python import launch_code
from autotune.errors import InputError
from autotune.frontend.plan import Covered
from autotune.fusion.parts import Part, parts_of
from autotune.measure.build.result import Build
from autotune.measure.results import Baseline, BuiltKernel, Cause, GateOptions, ModelResult, Setup, TrialResult
from autotune.measure.stage_reference import reference_pass
from autotune.measure.tour import profile_tour
from autotune.workers.calls import call_users_code
from autotune.workers.remote import LostError, Remote

STANDALONE = "autotune.measure.standalone:Standalone"
KILLED = "the process was killed from outside, or for lack of memory"
CHECK_TRIALS = 3  # the time-outs of a trial that one check may take
RETIMING_MS = 400.0  # for one stage's fastest trials
CALLS_PER_WORKER = 450  # libraries cannot be unloaded safely, so memory stays flat by starting anew


class WorkerClient:
    def __init__(self, worker: Remote, setup: Setup, *, timeout: float, build_timeout: float = 300) -> None:
        """`timeout` is for one trial. A check of the gate, or an interleaved timing, may take several times that."""
        self._worker, self._setup, self._timeout = worker, setup, timeout
        self._phases = {"building": build_timeout + timeout, "checking": CHECK_TRIALS * timeout, "timing": 10 * timeout}

    def measure(self, plan: Covered, candidate: Candidate, build: Build, best_ms: float | None) -> TrialResult:
        """Checks and times a kernel on its stage's bench."""
        if build.library is None:
            return TrialResult.of_failed(build)
        if self._worker.calls >= CALLS_PER_WORKER:
            self._worker.close()
        # A spoiled bench or a killed worker may be another's doing. A second time, it is this candidate's.
        for _attempt in range(2):
            kernel = self.kernel(candidate, build)
            result = self._call("measure", self._prepare(plan, candidate), kernel, best_ms)
            if result and result.detail != KILLED:
                break
        result = result or TrialResult(Cause.STRAY_WRITE.value, "it writes to memory that is not its own")
        return replace(result, registers=build.registers, spill_bytes=build.spill_bytes, binary=build.binary)

    def retime(
        self,
        plan: Covered,
        candidates: Sequence[tuple[Candidate, Build]],
        budget_ms: float = RETIMING_MS,
    ) -> list[float] | None:
        """Fresh, interleaved times of candidates for one stage, and last of PyTorch. None if one of them failed."""
        kernels = [self.kernel(*each) for each in candidates]
        times = self._call("retime", self._setup, self._prepare(plan, candidates[0][0]), kernels, budget_ms)
        if isinstance(times, list):
            return times
        self._worker.close()
        return None

    def profile(self, plan: Covered) -> list[Part]:
        """The model's parts, with eager's time and the floor of each."""
        times = self._call_problem("profile", self._setup, profile_tour(plan.tuned), self._input_seed(plan))
        parts = parts_of(plan.tuned)
        return [replace(part, eager_ms=times[part.name][0], floor_ms=times[part.name][1]) for part in parts]

    @contextlib.contextmanager
    def surveying(self) -> Iterator[None]:
        """Has the worker wake the GPU up and survey the problem, while the caller does something else."""
        self._worker.begin("survey", self._setup)
        yield
        with contextlib.suppress(LostError):
            self._worker.result()

    def survey(self) -> Mapping[tuple[int, ...], str]:
        """How the reference rounds each layer. Also finds out whether the problem fits on the device."""
        return dict(self._call_problem("survey", self._setup))

    def baseline(self) -> Baseline:
        found: Baseline = self._call_problem("baseline", self._setup, timeout=self._phases["checking"])
        return found

    def eager_and_compiled(self) -> list[float]:
        """The times of eager and torch.compile. Raises InputError where torch.compile fails in any way."""
        times: list[float] | TrialResult = self._call("eager_and_compiled", self._setup, first_phase="building")
        if isinstance(times, TrialResult):
            raise InputError(times.detail)
        return times

    def restart(self) -> None:
        self._worker.close()

    def gate(self, text: str, path: Path, builds: Mapping[str, Build] | None = None, **how: Any) -> ModelResult:
        """Gates a submission and times it. `builds` are our kernels in it, by name; `how` is for GateOptions."""
        libraries = {name: self._library(build) for name, build in (builds or {}).items()}
        for _attempt in range(2):
            reply = self._call("gate", self._setup, text, path, GateOptions(libraries=libraries, **how))
            if not isinstance(reply, TrialResult) or reply.detail != KILLED:
                break
        result: ModelResult = ModelResult(reply) if isinstance(reply, TrialResult) else reply
        if not result.verdict.passed:
            self._worker.close()
        return result

    def kernel(self, candidate: Candidate, build: Build) -> BuiltKernel:
        return BuiltKernel(candidate.name, launch_code(candidate), self._library(build))

    def _library(self, build: Build) -> str:
        """The library's path on the worker's machine."""
        return str(build.library if build.content is None else self._call_problem("receive", build.content))

    def _prepare(self, plan: Covered, candidate: Candidate) -> str:
        """Has the worker set up the stage's bench, and returns its key. One pass of the model serves all."""
        if not self._call_problem("prepare", self._setup, key := candidate.stage.key):
            self._call_problem("prepare", self._setup, key, reference_pass(plan.tuned), self._input_seed(plan))
        return key

    def _input_seed(self, plan: Covered) -> int:
        """Where shapes vary, the seed must not choose the one on which all trials are timed."""
        return 0 if plan.shapes_vary else self._setup.seed

    def _call_problem(self, method: str, *arguments: object, **timeout: float) -> Any:
        """A call that runs no candidate, so that a death is the problem's fault."""
        return call_users_code(self._worker, self._setup.problem.path, method, *arguments, **timeout)

    def _call(self, method: str, *arguments: object, first_phase: str = "") -> Any:
        """A call that runs a candidate, whose death or time-out comes back as a TrialResult."""
        try:
            self._worker.begin(method, *arguments)
            result = self._worker.result(self._phases.get(first_phase, self._timeout), self._phases)
        except LostError as lost:
            cause = Cause.TIMEOUT if lost.timed_out else Cause.CRASH
            return TrialResult(cause.value, KILLED if lost.killed else str(lost))
        if isinstance(result, TrialResult) and result.cause == Cause.CRASH:
            self._worker.close()  # a CUDA context does not recover from a fault
        return result

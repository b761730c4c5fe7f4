"""The worker of a live graph, whose trials are those of any problem."""

from pathlib import Path
from typing import Any

from autotune.frontend.problem.loaded import LoadedProblem
from autotune.measure.audit import Audit
from autotune.measure.bench import load
from autotune.measure.failures import blaming_candidate
from autotune.measure.gate.live import LiveGate
from autotune.measure.results import TIE, GateOptions, ModelResult, RejectedError, Setup, TrialResult
from autotune.measure.worker import Worker
from autotune.runtime.live.program import LiveProgram
from autotune.workers.fork_server import announce


class _LiveProblem(LoadedProblem):
    def inputs(self, seed: int = 0) -> list[Any]:
        """Each stays on its device: PyTorch may keep a seed on the host, whatever its trace says."""
        given = enumerate(self.namespace["get_inputs"]())
        return [each.to(self.device) if at in self.namespace["ON_HOST"] else each for at, each in given]


class LiveWorker(Worker):
    _problem_class = _LiveProblem

    def gate(self, setup: Setup, text: str, path: Path, options: GateOptions) -> ModelResult:
        """Gates a live program, and times it beside its graph: as it is, and replayed from a CUDA graph."""
        announce("checking")
        self._use(setup)
        self._operands = None
        problem, device = self._problem, self._problem.device
        may_replay = problem.namespace["CAN_REPLAY"] and options.may_replay
        programs = [LiveProgram.load(text, options.libraries, device, replayed=how) for how in {False, may_replay}]
        forwards = [program.forward for program in programs]
        assert options.audit
        audit = Audit(options.audit, {each.name: load(each, device)[0] for each in options.kernels}, device, setup.gate)
        try:
            with self._problems_fault():
                gate = LiveGate(problem, programs[0], audit)
                errors = gate.run(forwards)
            announce("timing")
            with blaming_candidate():
                ms, *others = self._timer.interleaved(list(map(gate.repeatable, (*forwards, gate.model.forward))))
        except RejectedError as miss:
            return ModelResult(miss.result(), **audit.findings)
        replayed = may_replay and TIE * others[0] < ms
        verdict = TrialResult(ms=others[0] if replayed else ms, notes=tuple(gate.notes), **errors.figures())
        eager_ms = others[-1] if self._on_gpu else None
        return ModelResult(verdict, tuple(gate.checks), eager_ms, replayed=replayed, **audit.findings)

"""The one process that runs kernels. It may die at any time; the coordinator then starts another."""

import contextlib
import functools
import gc
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.utils.cpp_extension

from autotune.digest import digest
from autotune.errors import InputError
from autotune.frontend.lost_arguments import keeping_arguments
from autotune.frontend.problem.loaded import LoadedProblem, tensors_in
from autotune.frontend.problem.ranges import Sizes, require_run_time_sizes, timed_sizes
from autotune.frontend.problem.source import blaming, describe_error
from autotune.measure import machine
from autotune.measure.arithmetic import Layer, Probe
from autotune.measure.bench import Bench, RangeBench, each_over_range, over_range
from autotune.measure.build.cache import keep_files, private_folder
from autotune.measure.build.toolchain import Check, require_compiler
from autotune.measure.failures import blaming_candidate, is_out_of_memory
from autotune.measure.gate.model import Gate, has_constant_output
from autotune.measure.gate.structure import Structure
from autotune.measure.results import Baseline, Cause, GateOptions, ModelResult, RejectedError, Setup, TrialResult
from autotune.measure.stage_reference import StageReference
from autotune.measure.timing import Timer, Work, synchronize
from autotune.workers.devices import Device
from autotune.workers.fork_server import announce

BASELINE_BUDGET_MS = 100  # where there is a submission, eager is timed again beside it
_timer_of = functools.cache(Timer)  # a device's rates are measured once, for all problems


@dataclass(frozen=True)
class _Survey:
    arithmetic: dict[Layer, str]
    least_bytes: int
    bfloat16_operations: int


class Worker:
    def __init__(self) -> None:
        torch.set_grad_enabled(False)
        self._setup: Setup | None = None
        self._benches: dict[str, Bench | RangeBench] = {}
        self._surveys: dict[str, _Survey] = {}  # by the digest of a setup

    def describe(self, spec: str | None) -> Device:
        return machine.describe_device(spec)

    def gpus(self) -> list[str]:
        """Where there is none, the one that `describe` will miss."""
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cuda"]

    def receive(self, library: bytes) -> str:
        """Its path on this machine."""
        return str(keep_files({"kernel.so": library}) / "kernel.so")

    def compiler(self, device_type: str) -> str:
        return require_compiler(device_type)

    def examine(self) -> list[Check]:
        return machine.examine()

    def survey(self, setup: Setup) -> dict[Layer, str]:
        """How the reference rounds each convolution. Also finds out whether the problem fits."""
        self._use(setup)
        return self._survey(setup).arithmetic

    def baseline(self, setup: Setup) -> Baseline:
        self._use(setup)
        with self._problems_fault():
            model = self._problem.model(setup.seed)
            is_constant = has_constant_output(self._problem, model, setup.seed)
            [eager_ms] = self._time([model], self._problem.inputs(setup.seed), setup.seed, budget_ms=BASELINE_BUDGET_MS)
        if self._problem.device.type != "cuda":
            return Baseline(eager_ms, is_constant)
        return Baseline(eager_ms, is_constant, self._survey(setup, model).arithmetic, *self._floor(setup))

    def eager_and_compiled(self, setup: Setup) -> list[float]:
        """Their times, for a problem that has no submission."""
        self._use(setup)
        with self._problems_fault():
            model, inputs = self._problem.model(setup.seed), self._problem.inputs(setup.seed)
            return self._time([model, self._compiled(setup, inputs)], inputs, setup.seed)

    def release(self) -> None:
        """Gives back all memory of the present problem, and keeps the context for the next."""
        if "torch._dynamo" in sys.modules:
            torch.compiler.reset()
        if self._setup is not None:
            self._problem.unload()
        self._setup, self._benches = None, {}
        gc.collect()
        torch.cuda.empty_cache()

    def prepare(self, setup: Setup, name: str, stage: StageReference, input_seed: int) -> None:
        self._use(setup)
        if name in self._benches:
            return
        if self._problem.device.type == "cuda" and torch.cuda.memory_allocated() > torch.cuda.mem_get_info()[1] // 4:
            self._benches.clear()
        with self._problems_fault():
            if setup.problem.vary:
                arithmetic = self._survey(setup).arithmetic if self._problem.device.type == "cuda" else {}
                self._benches[name] = RangeBench(self._problem, stage, setup.seed, input_seed, arithmetic)
            else:
                self._benches[name] = Bench(self._problem, stage, setup.seed, input_seed)

    def measure(self, name: str, code: str, library: str, best_ms: float | None) -> TrialResult | None:
        """None where an earlier candidate turns out to have spoiled the bench: prepare and ask again."""
        bench = self._benches[name]
        try:
            return bench.measure(name, code, library, self._timer, best_ms)
        except RejectedError as miss:
            if miss.cause == Cause.CRASH or (miss.cause != Cause.MEMORY and bench.is_intact()):
                return miss.verdict()
            self._benches.clear()
            return miss.verdict() if miss.cause == Cause.MEMORY else None

    def race(self, name: str, entrants: Sequence[tuple[str, str]]) -> list[float] | None:
        announce("racing")
        try:
            return self._benches[name].race(name, entrants, self._interleaved)
        except RejectedError:
            return None

    def judge(self, setup: Setup, text: str, path: Path, gate_options: GateOptions) -> ModelResult:
        """Gates a submission, and then times it."""
        announce("building")
        self._use(setup)
        self._benches.clear()
        on_gpu = self._problem.device.type == "cuda"
        probed = self.survey(setup) if on_gpu and gate_options.whole_gate else {}
        try:
            with private_folder() as fresh:
                # Neither an old build nor its lock can then decide the verdict.
                os.environ["TORCH_EXTENSIONS_DIR"] = gate_options.extensions or str(fresh)
                submission = self._construct(text, path, gate_options.libraries, setup.seed)
                arithmetic = probed if gate_options.arithmetic is None else gate_options.arithmetic
                with self._problems_fault():
                    gate = Gate(self._problem, submission, arithmetic, setup.seed)
                    errors = gate.run() if gate_options.whole_gate else gate.run_first_check()
            models: list[Any] = [
                submission,
                *[gate.model] * (on_gpu and gate_options.whole_gate or gate_options.against_compile),
            ]
            inputs = self._problem.inputs(setup.seed)
            if gate_options.against_compile:
                models.append(self._compiled(setup, inputs))
            with blaming_candidate():
                times = self._time(models, inputs, setup.seed)
                peaks = [_peak_bytes(model, inputs) for model in models[:2] if on_gpu]
        except RejectedError as miss:
            return ModelResult(miss.verdict())
        baselines = dict(zip(("eager_ms", "compile_ms"), times[1:], strict=False))
        floor_ms, floor_by = self._floor(setup) if baselines and on_gpu else (None, None)
        too_fast = ["The time is under the floor: look for work that is left out."] * (times[0] < (floor_ms or 0))
        verdict = TrialResult(ms=times[0], notes=(*gate.notes, *too_fast), **errors.figures())  # type: ignore[arg-type]
        measured: dict[str, Any] = baselines | dict(zip(("peak_bytes", "eager_peak_bytes"), peaks, strict=False))
        return ModelResult(verdict, tuple(gate.checks), floor_ms=floor_ms, floor_by=floor_by, **measured)

    def _construct(self, text: str, path: Path, libraries: Mapping[str, str], seed: int) -> torch.nn.Module:
        """In the problem's own globals, as the evaluator does it."""
        namespace, device = dict(self._problem.namespace), self._problem.device
        if device.type == "cpu":
            _refuse_cuda_builds(path)
        with blaming_candidate():
            try:
                exec(compile(text, str(path), "exec", dont_inherit=True), namespace)
            except (ImportError, NameError) as error:
                raise RejectedError(Cause.COMPILE, describe_error(error, path)) from None
            if "ModelNew" not in namespace:
                raise InputError(f"{path} defines no ModelNew.")
            for name, library in libraries.items():
                namespace[name.upper()].load(device, library)
            return self._problem.construct(namespace["ModelNew"], seed)  # type: ignore[no-any-return]

    def _compiled(self, setup: Setup, inputs: Sequence[Any]) -> Any:
        """A model of its own, under torch.compile and past its first call."""
        announce("building")
        with self._problems_fault():
            model = self._problem.model(setup.seed)
        try:
            compiled = torch.compile(model)
            compiled(*inputs)
            synchronize(self._problem.device)
        except Exception as error:
            raise InputError(f"torch.compile fails on {describe_error(error, self._problem.path)}") from None
        return compiled

    def _time(self, models: Sequence[Any], inputs: Sequence[Any], seed: int, **budget: float) -> list[float]:
        """On `inputs`, and under --vary at the other sizes of the range too."""
        announce("racing")
        cases = [inputs, *(self._problem.at(sizes).inputs(seed) for sizes in timed_sizes(self._problem)[1:])]
        return each_over_range(
            self._interleaved([functools.partial(model, *case) for model in models], **budget) for case in cases
        )

    def _interleaved(self, works: Sequence[Work], **budget: float) -> list[float]:
        assert self._setup
        return self._timer.interleaved(works, **budget, crowded=self._setup.crowded)

    def _survey(self, setup: Setup, model: torch.nn.Module | None = None, sizes: Sizes | None = None) -> _Survey:
        if (key := digest(setup, sizes)) not in self._surveys:
            with self._problems_fault():
                model = self._problem.model(setup.seed) if model is None else model
                inputs = self._problem.at(sizes or {}).inputs(setup.seed)
                with Probe() as probe:
                    outputs = Structure(model(*inputs)).tensors
            moved = sum(tensor.nbytes for tensor in tensors_in((inputs, model.state_dict(), outputs)))
            self._surveys[key] = _Survey(probe.arithmetic, moved, probe.bfloat16_operations)
        return self._surveys[key]

    def _floor(self, setup: Setup) -> tuple[float, str]:
        floors = [self._floor_of(self._survey(setup, sizes=sizes)) for sizes in (None, *timed_sizes(self._problem)[1:])]
        return over_range([ms for ms, _ in floors]), floors[0][1]

    def _floor_of(self, survey: _Survey) -> tuple[float, str]:
        operations = survey.bfloat16_operations
        computing = operations / self._timer.bfloat16_operations_per_ms if operations else 0.0
        return max((survey.least_bytes / self._timer.bytes_per_ms, "memory"), (computing, "arithmetic"))

    def _use(self, setup: Setup) -> None:
        if setup == self._setup:
            return
        device = torch.device(setup.device)
        if device.type == "cuda":
            torch.cuda.set_device(device)
            require_run_time_sizes(setup.problem)  # for the host, shrinking has seen to it
        else:
            torch.set_num_threads(1)  # the other cores are compiling
        if setup.helpers:
            sys.path.append(str(keep_files({name: text.encode() for name, text in setup.helpers.items()})))
        self._problem = LoadedProblem(setup.problem, device, weights_on_device=setup.weights_on_device)
        self._timer = _timer_of(device)
        self._setup, self._benches = setup, {}

    @contextlib.contextmanager
    def _problems_fault(self) -> Iterator[None]:
        """For code that runs the reference; a candidate's rejection goes through."""
        rejection = None
        try:
            with blaming(self._problem.path), keeping_arguments():
                try:
                    yield
                except RejectedError as miss:
                    rejection = miss
        except InputError as error:
            if is_out_of_memory(error.__cause__):
                advice = "Checking needs room for two copies of the inputs and outputs; make it smaller with --set."
                raise InputError(
                    f"{self._problem.path} does not fit in the memory of {self._problem.device}. {advice}"
                ) from None
            raise
        if rejection:
            raise rejection


def _peak_bytes(model: torch.nn.Module, inputs: Sequence[Any]) -> int:
    """As asked for: the allocator's rounding depends on what it happens to hold."""
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_stats()["requested_bytes.all.current"]
    model(*inputs)
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - held)


def _refuse_cuda_builds(path: Path) -> None:
    """On the host, a kernel that needs a GPU is not wrong: it cannot be judged."""
    original = torch.utils.cpp_extension.load_inline

    def load_inline(name: str, cpp_sources: Any, cuda_sources: Any = None, *arguments: Any, **options: Any) -> Any:
        if cuda_sources:
            raise InputError(f"{path} builds CUDA code of its own, so it can only be judged on a GPU.")
        return original(name, cpp_sources, cuda_sources, *arguments, **options)  # type: ignore[no-untyped-call]

    torch.utils.cpp_extension.load_inline = load_inline  # type: ignore[assignment]

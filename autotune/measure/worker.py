"""The one process of a device that runs kernels. It may die at any time; the coordinator then starts another."""

import contextlib
import functools
import gc
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.utils.cpp_extension

from autotune.digest import digest
from autotune.errors import InputError
from autotune.frontend.lost_arguments import keeping_arguments
from autotune.frontend.precision import with_tf32_products
from autotune.frontend.problem.loaded import LoadedProblem, seed_everything, tensors_in
from autotune.frontend.problem.ranges import Sizes, described, require_run_time_sizes, timed_sizes
from autotune.frontend.problem.source import blaming, describe_error
from autotune.measure.arithmetic import Arithmetic, Probe
from autotune.measure.audit import Audit
from autotune.measure.bench import RangeBench
from autotune.measure.build.cache import keep_files, private_folder
from autotune.measure.failures import blaming_candidate, is_out_of_memory
from autotune.measure.gate.binaries import note_binaries, require_whole_binaries
from autotune.measure.gate.model import Gate, has_constant_output
from autotune.measure.gate.structure import Structure
from autotune.measure.machine import Machine
from autotune.measure.operands import OperandStore, room_on
from autotune.measure.profile import profile
from autotune.measure.results import (
    EVALUATOR,
    Baseline,
    BuiltKernel,
    Cause,
    GateOptions,
    ModelResult,
    RejectedError,
    Setup,
    TrialResult,
)
from autotune.measure.stage_reference import ReferencePass
from autotune.measure.timing import Timer, each_over_range, over_range, synchronize
from autotune.measure.tour import Tour
from autotune.workers.fork_server import announce

CROWDED_BUDGET_MS = 150  # of one timing in a suite, whose samples are steadier, as their launches are hidden
BASELINE_BUDGET_MS = 100  # where there is a submission, eager is timed again beside it
_HARMLESS = (Cause.WRONG, Cause.STRAY_WRITE)  # failures after which the worker can go on
_timer_of = functools.cache(Timer)  # a device's rates are measured once, for all problems


class _Survey(NamedTuple):
    arithmetic: Arithmetic
    least_bytes: int
    bfloat16_operations: int


class Worker(Machine):
    """What a worker process serves. WorkerClient makes the calls, and says what each is for."""

    _problem_class = LoadedProblem

    def __init__(self) -> None:
        torch.set_grad_enabled(False)
        self._setup: Setup | None = None
        self._operands: OperandStore | None = None
        self._surveys: dict[str, _Survey] = {}  # by the digest of a setup

    def survey(self, setup: Setup) -> Arithmetic:
        self._use(setup)
        return self._survey(setup).arithmetic

    def baseline(self, setup: Setup) -> Baseline:
        self._use(setup)
        with self._problems_fault():
            model = self._problem.model(setup.seed)
            is_constant = has_constant_output(self._problem, model, setup.seed)
            models = [model, with_tf32_products()(model.__call__)] if self._on_gpu else [model]
            inputs = self._problem.inputs(setup.seed)
            times = self._time(setup, models, inputs, budget_ms=BASELINE_BUDGET_MS)
            del inputs
        if not self._on_gpu:
            return Baseline(times[0], is_constant)
        arithmetic = self._survey(setup, model).arithmetic
        return Baseline(times[0], is_constant, arithmetic, *self._floor(setup), tf32_share=times[1] / times[0])

    def eager_and_compiled(self, setup: Setup) -> list[float]:
        self._use(setup)
        with self._problems_fault():
            model, inputs = self._problem.model(setup.seed), self._problem.inputs(setup.seed)
            return self._time(setup, [model, self._compiled(setup, inputs)], inputs)

    def profile(self, setup: Setup, tour: Tour, input_seed: int) -> dict[str, tuple[float, float | None]]:
        self._use(setup)
        by_size = []
        with self._problems_fault():
            for at, sizes in enumerate(timed_sizes(self._problem)):
                problem = self._problem.at(sizes if at else {})
                by_size.append(
                    profile(tour, problem.model(setup.seed), problem.inputs(input_seed), self._timer, setup.in_series)
                )
        times = {name: each_over_range(found[name] for found in by_size) for name in by_size[0]}
        return {name: (ms, floor_ms if self._on_gpu else None) for name, (ms, floor_ms) in times.items()}

    def release(self) -> None:
        """Gives back all memory of the present problem, and keeps the context for the next."""
        if "torch._dynamo" in sys.modules:
            torch.compiler.reset()
        if self._setup is not None:
            self._problem.unload()
        self._setup = self._operands = None
        gc.collect()
        torch.cuda.empty_cache()

    def prepare(self, setup: Setup, key: str, source: ReferencePass | None = None, input_seed: int = 0) -> bool:
        """Sets up the bench of the stage with that key. False where it needs `source`, to find the operands."""
        self._use(setup)
        with self._problems_fault():
            if source:
                self._operands = None
                self._operands = self._gathered(setup, source, input_seed)
            return bool(self._operands and self._operands.bench(key))

    def measure(self, key: str, kernel: BuiltKernel, best_ms: float | None) -> TrialResult | None:
        """A trial's result, or None where an earlier kernel turns out to have spoiled the bench: prepare it again."""
        bench = self._bench(key)
        try:
            return bench.measure(kernel, self._timer, best_ms)
        except RejectedError as miss:
            if miss.cause == Cause.CRASH or (miss.cause != Cause.MEMORY and bench.is_intact()):
                return miss.result()
            self._operands = None
            return miss.result() if miss.cause == Cause.MEMORY else None

    def retime(self, setup: Setup, key: str, kernels: Sequence[BuiltKernel], budget_ms: float) -> list[float] | None:
        announce("timing")
        time = functools.partial(self._timer.interleaved, budget_ms=_capped(setup, budget_ms), crowded=setup.crowded)
        try:
            return self._bench(key).retime(kernels, time)
        except RejectedError:
            return None

    def gate(self, setup: Setup, text: str, path: Path, options: GateOptions) -> ModelResult:
        announce("building")
        self._use(setup)
        self._operands = None
        beside_eager = self._on_gpu and options.whole_gate
        probed = self.survey(setup) if beside_eager else {}
        audit = None
        try:
            with private_folder() as fresh:
                # Neither an old build nor its lock can then decide the result.
                os.environ["TORCH_EXTENSIONS_DIR"] = options.extensions or str(fresh)
                submission, namespace = self._construct(text, path, options.libraries, setup.seed)
                if tour := options.audit:
                    kernels = {each.name: run for each in tour.visits if (run := namespace.get(f"run_{each.name}"))}
                    audit = Audit(tour, kernels, self._problem.device, setup.gate)
                arithmetic = probed if options.arithmetic is None else options.arithmetic
                with self._problems_fault():
                    gate = Gate(self._problem, submission, arithmetic, setup.seed, setup.gate, audit)
                    has_groups = "LAUNCHER" in namespace
                    errors = gate.run(has_groups=has_groups) if options.whole_gate else gate.run_first_check()
                note_binaries(namespace, gate.checks, gate.notes)
            models: list[Any] = [submission, gate.model] if beside_eager or options.against_compile else [submission]
            inputs = self._problem.inputs(setup.seed)
            if options.against_compile:
                models.append(self._compiled(setup, inputs))
            with blaming_candidate():
                ms, *others = self._time(setup, models, inputs)
                peaks = [_peak_bytes(model, inputs) for model in models[:2] if self._on_gpu]
        except RejectedError as miss:
            if audit and setup.gate == EVALUATOR and len(audit.kernels) > 1 and miss.cause in _HARMLESS:
                with contextlib.suppress(RejectedError, InputError), self._problems_fault():  # to find its stage
                    audit.run(self._problem.model(setup.seed), self._problem.inputs(setup.seed))
            return ModelResult(miss.result(), **(audit.findings if audit else {}))
        figures: dict[str, Any] = dict(zip(("eager_ms", "compile_ms"), others, strict=False))
        figures |= zip(("peak_bytes", "eager_peak_bytes"), peaks, strict=False)
        if others and self._on_gpu:
            figures["floor_ms"], figures["floor_by"] = self._floor(setup)
            if ms < figures["floor_ms"]:
                gate.notes.append("The time is under the floor: look for work that is left out.")
        return ModelResult(
            TrialResult(ms=ms, notes=tuple(gate.notes), **errors.figures()), tuple(gate.checks), **figures
        )

    def _bench(self, key: str) -> RangeBench:
        bench = self._operands and self._operands.bench(key)
        assert bench, "`prepare` comes first"
        return bench

    def _gathered(self, setup: Setup, source: ReferencePass, input_seed: int) -> OperandStore:
        """The operands at each size that is timed."""
        store = OperandStore(source, self._problem.device, room_on(self._problem.device), setup.gate, setup.in_series)
        # cuDNN's arithmetic changes with the shape and a kernel's does not, so the highest size decides for all.
        arithmetic = self.survey(setup) if setup.problem.vary and self._on_gpu else {}
        for at, sizes in enumerate(timed_sizes(self._problem)):
            problem = self._problem.at(sizes if at else {})
            model, inputs = problem.model(setup.seed), problem.inputs(input_seed)
            seed_everything(setup.seed)
            store.gather(model, inputs, described([sizes]) if sizes else "", arithmetic if at else {})
            del model, inputs
        return store

    def _construct(
        self, text: str, path: Path, libraries: Mapping[str, str], seed: int
    ) -> tuple[torch.nn.Module, dict[str, Any]]:
        """The submission's ModelNew and its globals. Its text runs in the problem's own, as under the evaluator."""
        namespace = dict(self._problem.namespace)
        if not self._on_gpu:
            _refuse_cuda_builds(path)
        with blaming_candidate():
            try:
                exec(compile(text, str(path), "exec", dont_inherit=True), namespace)
            except (ImportError, NameError) as error:
                raise RejectedError(Cause.COMPILE, describe_error(error, path)) from None
            if "ModelNew" not in namespace:
                raise InputError(f"{path} defines no ModelNew.")
            require_whole_binaries(namespace)
            for name, library in libraries.items():
                namespace[name.upper()].load(self._problem.device, library)
            return self._problem.construct(namespace["ModelNew"], seed), namespace

    def _compiled(self, setup: Setup, inputs: Sequence[Any]) -> Any:
        """Another instance of the model, under torch.compile and past its first call."""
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

    def _time(self, setup: Setup, models: Sequence[Any], inputs: Sequence[Any], budget_ms: float = 400) -> list[float]:
        """The models' times on `inputs`, and under --vary at the other sizes of the range too."""
        announce("timing")
        cases = [inputs, *(self._problem.at(sizes).inputs(setup.seed) for sizes in timed_sizes(self._problem)[1:])]
        calls = ([functools.partial(model, *case) for model in models] for case in cases)
        budget_ms = _capped(setup, budget_ms)
        return each_over_range(self._timer.interleaved(each, budget_ms, crowded=setup.crowded) for each in calls)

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
        surveys = [self._survey(setup, sizes=sizes) for sizes in (None, *timed_sizes(self._problem)[1:])]
        floors = [self._timer.floor(each.least_bytes, each.bfloat16_operations) for each in surveys]
        return over_range([ms for ms, _ in floors]), floors[0][1]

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
        self._problem = self._problem_class(setup.problem, device, weights_on_device=setup.weights_on_device)
        self._timer, self._on_gpu = _timer_of(device), device.type == "cuda"
        self._setup, self._operands = setup, None

    @contextlib.contextmanager
    def _problems_fault(self) -> Iterator[None]:
        """Blames the problem for what is raised inside, but for a candidate's rejection."""
        problem = self._problem
        try:
            with blaming(problem.path), keeping_arguments():
                yield
        except InputError as error:
            if isinstance(error.__cause__, RejectedError):
                raise error.__cause__ from None
            if is_out_of_memory(error.__cause__):
                advice = "Checking needs room for two copies of the inputs and outputs; make it smaller with --set."
                raise InputError(f"{problem.path} does not fit in the memory of {problem.device}. {advice}") from None
            raise


def _capped(setup: Setup, budget_ms: float) -> float:
    return min(budget_ms, CROWDED_BUDGET_MS) if setup.crowded else budget_ms


def _peak_bytes(model: torch.nn.Module, inputs: Sequence[Any]) -> int:
    """The most memory that a call asks for. What it is given depends on what the allocator happens to hold."""
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_stats()["requested_bytes.all.current"]
    model(*inputs)
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - held)


def _refuse_cuda_builds(path: Path) -> None:
    """Makes a CUDA build an InputError: on the host, a kernel that needs a GPU is not wrong, it cannot be checked."""
    original = torch.utils.cpp_extension.load_inline

    def load_inline(name: str, cpp_sources: Any, cuda_sources: Any = None, *arguments: Any, **options: Any) -> Any:
        if cuda_sources:
            raise InputError(f"{path} builds CUDA code of its own, so it can only be gated on a GPU.")
        return original(name, cpp_sources, cuda_sources, *arguments, **options)  # type: ignore[no-untyped-call]

    torch.utils.cpp_extension.load_inline = load_inline  # type: ignore[assignment]

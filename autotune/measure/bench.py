"""One stage on the test bench: its real operands, its reference, and the checks of every trial."""

import ctypes
import functools
import math
import operator
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from autotune import runtime
from autotune.frontend.problem.loaded import LoadedProblem, seed_everything, tensors_in
from autotune.frontend.problem.ranges import described, timed_sizes
from autotune.measure.arithmetic import Declared, Layer
from autotune.measure.failures import blaming_candidate
from autotune.measure.gate.compare import Reference, chunks
from autotune.measure.gate.guard_bands import run_guarded
from autotune.measure.gate.like_gpu import like_gpu, unaltered
from autotune.measure.results import RejectedError, TrialResult
from autotune.measure.stage_reference import StageReference
from autotune.measure.timing import Timer, Work

Race = Callable[[Sequence[Work]], list[float]]


def define(code: str) -> dict[str, Any]:
    """Runs generated code beside the runtime, as an export would."""
    namespace = {**vars(runtime), "math": math, "operator": operator, "PRELUDES": {}}
    exec(code, namespace)
    return namespace


class Bench:
    def __init__(self, problem: LoadedProblem, stage: StageReference, seed: int, input_seed: int) -> None:
        self.device, self._updated = problem.device, stage.updated
        functions = define(stage.code)
        self._eager: Callable[..., list[torch.Tensor]] = functions["reference"]
        model, inputs = problem.model(seed), problem.inputs(input_seed)
        seed_everything(seed)
        self._arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, functions["arguments"](model, *inputs))
        with like_gpu(self.device, sources := tensors_in(self._arguments)):
            self._reference = Reference(self._eager(*self._scratch_arguments()), self._in_float64, sources)
        self._checksum = self._present_checksum()

    def measure(self, name: str, code: str, library: str, timer: Timer, best_ms: float | None) -> TrialResult:
        """Raises RejectedError; nothing is timed that has not passed."""
        with blaming_candidate():
            stage, loaded = self._load(name, code, library)
            unchanged = [None if position in self._updated else value for position, value in enumerate(self._arguments)]
            outputs, copies = run_guarded(stage, self._arguments, self.device, unchanged)
            errors = self._reference.check(tensors_in(outputs), like_evaluator=True)
            del outputs
            ms = timer.trial(lambda: stage(*copies), best_ms)
        shared_bytes, occupancy = ctypes.c_int64(0), ctypes.c_int64(0)
        loaded.usage(ctypes.byref(shared_bytes), ctypes.byref(occupancy))
        return TrialResult(
            ms=ms,
            error=errors.evaluator,
            max_error=errors.largest,
            mean_error=errors.mean,
            shared_bytes=shared_bytes.value,
            occupancy=occupancy.value / 100 or None,
        )

    def race(self, name: str, entrants: Sequence[tuple[str, str]], time: Race) -> list[float]:
        """Fresh, interleaved times of each (code, library), and last of PyTorch."""
        arguments = self._scratch_arguments()
        functions = [*(self._load(name, code, library)[0] for code, library in entrants), self._eager]
        with blaming_candidate():
            return time([functools.partial(function, *arguments) for function in functions])

    def is_intact(self) -> bool:
        """A wild write can land beyond the guard bands, in the data that later trials rely on."""
        return self._present_checksum() == self._checksum

    def _load(self, name: str, code: str, library: str) -> tuple[Callable[..., torch.Tensor], Any]:
        namespace = define(code)
        return namespace[f"run_{name}"], namespace[name.upper()].load(self.device, library)

    def _scratch_arguments(self) -> list[Any]:
        return [value.clone() if position in self._updated else value for position, value in enumerate(self._arguments)]

    def _in_float64(self) -> list[torch.Tensor]:
        widened = tree_map_only(
            torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, self._scratch_arguments()
        )
        return self._eager(*widened)

    def _present_checksum(self) -> int:
        tensors = tensors_in((self._arguments, self._reference.outputs))
        parts = (part.resolve_conj().resolve_neg().contiguous() for tensor in tensors for (part,) in chunks(tensor))
        words = {1: torch.uint8, 2: torch.int16}
        return sum(int(part.view(words.get(part.itemsize, torch.int32)).sum()) for part in parts)


class RangeBench:
    """A bench at each size at which --vary is timed. A candidate must pass on all of them."""

    def __init__(
        self, problem: LoadedProblem, stage: StageReference, seed: int, input_seed: int, arithmetic: Mapping[Layer, str]
    ) -> None:
        """`arithmetic` is the reference's at the high end. cuDNN's changes with the shape, and a kernel's does not."""
        highest, *others = timed_sizes(problem)
        self._benches = {described([highest]): Bench(problem, stage, seed, input_seed)}
        with unaltered(), Declared(arithmetic):
            self._benches |= {described([each]): Bench(problem.at(each), stage, seed, input_seed) for each in others}

    def measure(self, name: str, code: str, library: str, timer: Timer, best_ms: float | None) -> TrialResult:
        """No one size shows that a candidate is hopeless, so `best_ms` is of no use."""
        verdicts = []
        for sizes, bench in self._benches.items():
            try:
                verdicts.append(bench.measure(name, code, library, timer, None))
            except RejectedError as miss:
                miss.detail = f"At {sizes}, {miss.detail}"
                raise
        worst = max(verdicts, key=lambda verdict: verdict.error or 0.0)
        figures: dict[str, Any] = {name: getattr(worst, name) for name in ("error", "max_error", "mean_error")}
        return replace(verdicts[0], ms=over_range([verdict.ms or 0.0 for verdict in verdicts]), **figures)

    def race(self, name: str, entrants: Sequence[tuple[str, str]], time: Race) -> list[float]:
        return each_over_range(bench.race(name, entrants, time) for bench in self._benches.values())

    def is_intact(self) -> bool:
        return all(bench.is_intact() for bench in self._benches.values())


def over_range(times: Sequence[float]) -> float:
    """One time for several sizes. In a geometric mean a tenth gained counts the same at each of them."""
    return statistics.geometric_mean(times) if len(times) > 1 and all(times) else max(times)


def each_over_range(times_by_size: Iterable[Sequence[float]]) -> list[float]:
    return list(map(over_range, zip(*times_by_size, strict=True)))

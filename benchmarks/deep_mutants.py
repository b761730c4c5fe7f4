"""Bugs in one middle layer of deep_model.py, which the accuracy gate has to reject and to place."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from autotune.codegen.cuda import Candidate
from autotune.codegen.program import Program
from autotune.codegen.python import launch_code
from autotune.codegen.submission import submission_text
from autotune.fusion.parts import parts_of
from autotune.fusion.space import Target
from autotune.kernels.families import space_of
from autotune.measure.client import WorkerClient
from autotune.measure.results import ACCURACY, ModelResult, Setup
from autotune.measure.tour import audit_tour
from autotune.options import Options
from autotune.search.problem import PLANNER
from autotune.workers.calls import WORKER
from autotune.workers.remote import ForkServer, Remote

DTYPES = BF16, F32 = "bfloat16", "float32"
# Where the bugs go: the last operation of a stage, and its layer. The other stages stay in PyTorch, to save builds.
NORM, ATTENTION = ("layer_norm", "blocks.6.norm2"), ("matmul", "blocks.6.attention")
GELU, DOWN = ("gelu", "blocks.6.up"), ("add", "blocks.6.down")
# Sends one occurrence of a stage to the mutant, and all others to the right kernel.
IN_ONE_LAYER = """
import itertools
_right, _calls = run_{stage}, itertools.count()

def run_{stage}(*operands):
    return (run_mutant if next(_calls) % {repeats} == {occurrence} else _right)(*operands)
"""
TRUNCATED = r"__uint_as_float(__float_as_uint(\1) & 0xFFFF0000u)"


@dataclass(frozen=True)
class DeepMutant:
    bug: str
    dtype: str
    site: tuple[str, str]
    old: str  # a regular expression
    new: str


MUTANTS = (
    DeepMutant("A causal mask is off by one", BF16, ATTENTION, r"(t\d+ > t\d+);  // gt", r"\1 + 1;"),
    DeepMutant("A residual is dropped", BF16, DOWN, r"= t\d+ \+ (float\(value\[e\]\));  // add", r"= \1;"),
    DeepMutant("A bias is dropped", BF16, GELU, "HAS_BIAS = true", "HAS_BIAS = false"),
    DeepMutant("A norm's eps is 1e-2", BF16, NORM, "1e-05f", "1e-2f"),
    DeepMutant("A norm truncates its result", BF16, NORM, r"(?<=out\[e\] = )(t\d+)", TRUNCATED),
    DeepMutant("A product truncates its result", BF16, DOWN, r"(?<=out\[e\] = )(t\d+)", TRUNCATED),
    DeepMutant("A softmax truncates its sum", BF16, ATTENTION, r"(lane_sum<4>\(sum\[h\]\))", TRUNCATED),
    DeepMutant("A variance divides by n - 1", BF16, NORM, r"(r\.t\d+) / (r\.t\d+);", r"\1 / (\2 - 1.f);"),
    DeepMutant(
        "GELU is x * sigmoid(1.702 x)",
        BF16,
        GELU,
        r"polynomial_gelu(\(float\(value\[e\]\)\))",
        r"\1 / (1.f + expf(-1.702f * \1))",
    ),
    DeepMutant("A causal mask is off by one", F32, ATTENTION, r"(t\d+ > t\d+);  // gt", r"\1 + 1;"),
    DeepMutant("A norm's eps is 1e-3", F32, NORM, "1e-05f", "1e-3f"),
    DeepMutant(
        "A softmax keeps its sum in bfloat16", F32, ATTENTION, r"(lane_sum<4>\(sum\[h\]\))", r"float(BFloat16(\1))"
    ),
)


class DeepRunner:
    """Gates the model, with or without a bug. Builds are shared through TORCH_EXTENSIONS_DIR."""

    def __init__(self, fork_server: ForkServer, device: str) -> None:
        self._device, self._planner = "cuda:0" if device == "cuda" else device, Remote(fork_server, PLANNER)
        self._worker, self._program = Remote(fork_server, WORKER), cache(self._planned)

    def stage_of(self, mutant: DeepMutant) -> Candidate:
        return self._program(mutant.dtype)[1][mutant.site]

    def gate(self, dtype: str, mutant: DeepMutant | None = None, *, audited: bool = True) -> ModelResult:
        program, _ = self._program(dtype)
        plan, text = program.plan, submission_text(program)
        if mutant:
            kernel = self.stage_of(mutant)
            code, count = re.subn(mutant.old, mutant.new, launch_code(Candidate("mutant", kernel.stage, kernel.config)))
            if count != 1:
                raise ValueError(f"{mutant.old!r} stands {count} times in the kernel, not once")
            [part] = [part for part in parts_of(plan.tuned) if part.name == kernel.name]
            occurrence = part.modules.index(mutant.site[1])
            text += f"\n{code}{IN_ONE_LAYER.format(stage=kernel.name, repeats=part.repeats, occurrence=occurrence)}"
        client = WorkerClient(self._worker, Setup(plan.problem, self._device, 0, gate=ACCURACY), timeout=120)
        audit, builds = audit_tour(plan.tuned) if audited else None, os.environ["TORCH_EXTENSIONS_DIR"]
        return client.gate(text, Path("deep"), arithmetic={}, audit=audit, extensions=builds)

    def _planned(self, dtype: str) -> tuple[Program, dict[tuple[str, str], Candidate]]:
        plan = self._planner.call(
            "plan", Options(dtype=dtype).problem(Path(__file__).with_name("deep_model.py")), False
        )
        kernels = {}
        for last, layer in dict.fromkeys(mutant.site for mutant in MUTANTS if mutant.dtype == dtype):
            [name] = [part.name for part in parts_of(plan.tuned) if part.ops[-1] == last and layer in part.modules]
            stage = plan.stages[name]
            kernels[last, layer] = Candidate(name, stage, space_of(stage, Target()).defaults()[0])
        return Program(plan, list(kernels.values()), self._device.partition(":")[0]), kernels


@contextlib.contextmanager
def deep_runner(device: str) -> Iterator[DeepRunner]:
    with ForkServer() as fork_server:
        yield DeepRunner(fork_server, device)


def report(device: str) -> None:
    print("| Bug in one layer | Type | Without the audit | The accuracy gate |\n|---|---|---|---|")
    rejected = let_through = 0
    with deep_runner(device) as runner:
        for mutant in MUTANTS:
            verdict, whole = (runner.gate(mutant.dtype, mutant, audited=each).verdict for each in (True, False))
            rejected, let_through = rejected + (not verdict.passed), let_through + whole.passed
            cells = mutant.bug, mutant.dtype, "**passes**" if whole.passed else "fails", verdict.detail or "**passes**"
            print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\nOf {len(MUTANTS)} the accuracy gate rejects {rejected}. Without the audit it lets {let_through} through.")

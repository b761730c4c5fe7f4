"""Small, plausible bugs put into the real templates, and who catches them.

    python benchmarks/mutants.py [--device cuda]

Prints a Markdown table: the gate's verdict on each, beside that of KernelBench's plain check. Then the totals,
and the same for the accuracy gate and the mutants of deep_mutants.py and gradient_mutants.py.
"""

import argparse
import contextlib
import importlib
import os
import pkgutil
import tempfile
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

import bugs
import deep_mutants
import gradient_mutants
from bugs import Mutant

from autotune.codegen.cuda import Candidate
from autotune.codegen.program import Program
from autotune.codegen.submission import submission_text
from autotune.frontend.plan import Plan
from autotune.frontend.problem.source import Problem
from autotune.fusion.space import Target
from autotune.kernels.families import space_of
from autotune.measure.client import WorkerClient
from autotune.measure.results import Setup, TrialResult
from autotune.search.problem import PLANNER
from autotune.workers.calls import WORKER
from autotune.workers.remote import ForkServer, LostError, Remote

PROBLEM = """
import torch
from torch import nn
from torch.nn import functional as F

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        {layers}

    def forward(self, x):
        return {forward}

def get_inputs():
    return [torch.rand({shape})]

def get_init_inputs():
    return []
"""
_FAMILIES = [importlib.import_module(module.name) for module in pkgutil.iter_modules(bugs.__path__, "bugs.")]
SUBJECTS = {name: subject for family in _FAMILIES for name, subject in family.SUBJECTS.items()}
MUTANTS = [mutant for family in _FAMILIES for mutant in family.MUTANTS]


class PlainCheck:
    """KernelBench's check: five seeds, one model, allclose at 1e-4, or at 1e-2 in half precision."""

    def passes(self, setup: Setup, text: str, arithmetic: Mapping[tuple[int, ...], str]) -> bool:
        import torch

        from autotune.frontend.problem.loaded import LoadedProblem
        from autotune.measure.arithmetic import Declared

        problem = LoadedProblem(setup.problem, torch.device(setup.device))
        namespace = dict(problem.namespace)
        exec(text, namespace)
        model, submission = problem.model(), problem.construct(namespace["ModelNew"], 0)
        with torch.no_grad(), Declared(arithmetic):
            draws, bound = map(problem.inputs, range(5)), 1e-2 if problem.inputs()[0].itemsize == 2 else 1e-4
            return all(torch.allclose(model(*inputs), submission(*inputs), atol=bound, rtol=bound) for inputs in draws)


class MutantRunner:
    """Renders a subject, with or without a bug, and checks it in a new process."""

    def __init__(self, fork_server: ForkServer, device: str) -> None:
        self._fork_server, self._device = fork_server, "cuda:0" if device == "cuda" else device
        self._planner = Remote(fork_server, PLANNER)  # one for all subjects: a new one imports the tracer again
        self._original = cache(self._plan)

    def gate(self, subject: str, mutant: Mutant | None = None) -> TrialResult:
        setup, text, arithmetic = self.render(subject, mutant)
        with contextlib.closing(Remote(self._fork_server, WORKER)) as worker:
            return WorkerClient(worker, setup, timeout=10).gate(text, Path(subject), arithmetic=arithmetic).verdict

    def plain_check_passes(self, mutant: Mutant) -> bool:
        with contextlib.closing(Remote(self._fork_server, "mutants:PlainCheck")) as check:
            try:
                return check.call("passes", *self.render(mutant.subject, mutant), timeout=300)
            except (LostError, RuntimeError):
                return False

    def render(self, subject: str, mutant: Mutant | None) -> tuple[Setup, str, dict[tuple[int, ...], str]]:
        plan, candidate = self._original(subject)
        text = submission_text(Program(plan, [candidate], self._device.partition(":")[0]))
        if mutant:
            if text.count(mutant.old) != 1:
                raise ValueError(f"{mutant.old!r} stands {text.count(mutant.old)} times in the template, not once")
            text = text.replace(mutant.old, mutant.new)
        layer = candidate.stage.layer
        return Setup(plan.problem, self._device, 0), text, {layer: str(candidate.config["ARITHMETIC"])} if layer else {}

    def _plan(self, name: str) -> tuple[Plan, Candidate]:
        subject = SUBJECTS[name]
        plan = self._planner.call("plan", Problem(Path(f"{name}.py"), PROBLEM.format(**vars(subject))), False)
        [(stage_name, stage)] = plan.stages.items()
        space = space_of(stage, Target(reference_arithmetic=str(subject.knobs.get("ARITHMETIC", "float32"))))
        return plan, Candidate(stage_name, stage, next(space.variant_of(subject.knobs).nearest(subject.knobs)))


@contextlib.contextmanager
def mutant_runner(device: str) -> Iterator[MutantRunner]:
    with ForkServer() as fork_server:
        yield MutantRunner(fork_server, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", help="cuda runs the mutants that need a GPU, and cpu all others")
    device = parser.parse_args().device
    mutants = [mutant for mutant in MUTANTS if SUBJECTS[mutant.subject].needs_gpu == (device != "cpu")]
    print("| Bug | Template | Plain check | The gate rejects it |\n|---|---|---|---|")
    rejected = let_through = 0
    with tempfile.TemporaryDirectory() as builds:
        os.environ["TORCH_EXTENSIONS_DIR"] = builds
        with mutant_runner(device) as runner:
            for mutant in mutants:
                result, plain = runner.gate(mutant.subject, mutant), runner.plain_check_passes(mutant)
                rejected, let_through = rejected + (not result.passed), let_through + plain
                check = result.detail.partition(" of shape")[0].partition(",")[0].partition(":")[0].lower()
                caught = "**NO**" if result.passed else check if check.startswith("with") else f"as a {result.cause}"
                cells = mutant.bug, mutant.subject, "**passes**" if plain else "fails", caught
                print(f"| {' | '.join(cells)} |", flush=True)
        print(f"\nOf {len(mutants)} the gate rejects {rejected}, and the plain check lets {let_through} through.\n")
        deep_mutants.report(device)
        print()
        gradient_mutants.report(device)


if __name__ == "__main__":
    main()

"""Bugs in the backward of a small language model, which the gate of a live graph has to reject."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F

from autotune.backend import ready, tuning
from autotune.codegen.cuda import Candidate, launcher_source
from autotune.codegen.live import live_text
from autotune.codegen.live_problem import problem_of
from autotune.frontend.live.plan import LivePlan
from autotune.kernels.families import space_of
from autotune.measure.build.result import Build
from autotune.measure.client import WorkerClient
from autotune.measure.results import ACCURACY, ModelResult, Setup
from autotune.measure.tour import audit_tour
from autotune.runtime import building
from autotune.runtime.live.native import LAUNCHER_NAME
from autotune.workers.remote import ForkServer, Remote

# Where the bugs go: part of an operation's name. The other stages stay in PyTorch, to save builds.
NORM, ATTENTION, EMBEDDING, LOSS = "layer_norm_backward", "attention", "embedding_dense_backward", "exp"
PROGRAM = "the program"  # which only the whole gate sees
WEIGHT = r"(?s)(loads\.(t\d+) = load<N>\(args\.in\d+ \+ \(k\)\);.*?const float \2 = )loads\.\2\[e\]"


@dataclass(frozen=True)
class GradientMutant:
    bug: str
    site: str
    old: str  # a regular expression
    new: str


MUTANTS = (
    GradientMutant("A norm's backward lacks the gradient's mean", NORM, r"__fsub_rn\((t\d+), r\.t\d+\)", r"\1"),
    GradientMutant("A norm's backward lacks the variance's term", NORM, r"(t\d+) - t\d+(;  // native_l)", r"\1\2"),
    GradientMutant("A norm's backward ignores its weight of ones", NORM, WEIGHT, r"\g<1>1.f"),
    GradientMutant("Attention's backward leaves the mask out", ATTENTION, "= MASKED && Problem::HAS_MASK;", "= false;"),
    GradientMutant("A tied weight's gradient is overwritten", EMBEDDING, r" \+ addend\[e\];", ";"),
    GradientMutant("A repeated token overwrites its row", EMBEDDING, r"sum\[e\] \+= some", "sum[e] = some"),
    GradientMutant("The loss's own gradient is taken for 1", LOSS, r"r\.t\d+( / r\.t\d+;  // div)", r"1.f\1"),
    GradientMutant(
        "Two gradients change places",
        PROGRAM,
        r"(with_strides\(\w+, \(1,\)\)), (with_strides\(\w+, \(1,\)\))",
        r"\2, \1",
    ),
)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.norm, self.qkv = nn.Embedding(32, 64), nn.LayerNorm(64), nn.Linear(64, 192, bias=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.embedding(ids)
        q, k, v = self.qkv(self.norm(x))[:, None].chunk(3, -1)
        x = F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0]
        return F.cross_entropy(F.linear(x, self.embedding.weight).float().flatten(0, 1), ids.flatten())


class GradientRunner:
    """Gates the backward, with or without a bug."""

    def __init__(self, fork_server: ForkServer, device: str, folder: Path) -> None:
        def note(live, arguments, budget, key):
            self._plan = LivePlan.of(live, target := tuning.target_of(live.device))
            self._problem, self._target = problem_of(live, tuning._saved(arguments, folder)), target
            return ready.Ready(None, {})

        torch.manual_seed(0)
        torch.compiler.reset()
        with mock.patch.object(tuning, "tune", note):  # the backward comes last
            model = torch.compile(Model().to(device, torch.bfloat16), backend="autotune")
            model(torch.randint(32, (2, 24), device=device)).backward()
        self._worker = Remote(fork_server, tuning.WORKER)

    def stage_of(self, site: str) -> str:
        [name] = [name for name, stage in self._plan.stages.items() if any(site in op.name for op in stage.ops)]
        return name

    def gate(self, mutant: GradientMutant | None = None) -> ModelResult:
        plan, device = self._plan, self._plan.live.device
        client = WorkerClient(self._worker, Setup(self._problem, str(device), 0, gate=ACCURACY), timeout=120)
        builds, kernels = {LAUNCHER_NAME: _built(launcher_source(), torch.device("cpu"))}, []
        for site in dict.fromkeys(each.site for each in MUTANTS if each.site != PROGRAM):
            stage = plan.stages[name := self.stage_of(site)]
            kernel = Candidate(name, stage, space_of(stage, self._target).defaults()[0])
            builds[name] = _built(_mutated(kernel.source(device.type), site, mutant), device)
            kernels.append(client.kernel(kernel, builds[name]))
        text = _mutated(live_text(plan, [each.name for each in kernels]), PROGRAM, mutant)
        return client.gate(text, Path("<program>"), builds, audit=audit_tour(plan.tuned), kernels=kernels)


def _mutated(text: str, site: str, mutant: GradientMutant | None) -> str:
    if not mutant or mutant.site != site:
        return text
    changed, count = re.subn(mutant.old, mutant.new, text)
    if not count:
        raise ValueError(f"{mutant.old!r} is not in {site}")
    return changed


def _built(source: str, device: torch.device) -> Build:
    return Build(building.library_for(source, device))


@contextlib.contextmanager
def gradient_runner(device: str) -> Iterator[GradientRunner]:
    with ForkServer() as fork_server, tempfile.TemporaryDirectory() as folder:
        yield GradientRunner(fork_server, device, Path(folder))


def report(device: str) -> None:
    print("| Bug in a backward | The accuracy gate |\n|---|---|")
    with gradient_runner(device) as runner:
        for mutant in MUTANTS:
            print(f"| {mutant.bug} | {runner.gate(mutant).verdict.detail or '**passes**'} |", flush=True)

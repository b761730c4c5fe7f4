import warnings
from collections import Counter

import pytest
import torch

from autotune import runtime
from autotune.backend import ready, tuning
from autotune.codegen.cuda import Candidate
from autotune.codegen.live import live_text
from autotune.frontend.live.plan import LivePlan
from autotune.fusion.space import Target
from autotune.kernels.families import space_of
from autotune.runtime.live import native, program


@pytest.fixture(autouse=True)
def fresh_dynamo():
    """A graph that is left to PyTorch fails a test, unless it expects the warning."""
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "autotune")
        yield


@pytest.fixture
def launched(monkeypatch):
    """How often each family's kernels were launched in this process, and under "calls" by how many native calls."""
    counts = Counter()

    class Counted(native.Launches):
        def __init__(self, libraries, device, launches, **words):
            super().__init__(libraries, device, launches, **words)
            self.families = [name.rpartition("_")[0] for name, *_ in launches]

        def __call__(self, *arguments):
            counts.update(["calls", *self.families])
            super().__call__(*arguments)

    monkeypatch.setattr(program, "Launches", Counted)
    return counts


@pytest.fixture
def plans(monkeypatch):
    """Leaves the search and the gate out: each stage gets its default kernel. Lists the plans as they are made."""
    made = []

    def with_defaults(live, arguments, budget, key):
        made.append(plan := LivePlan.of(live, Target()))
        libraries = {native.LAUNCHER_NAME: runtime.library_for(native.LAUNCHER, torch.device("cpu"))}
        for name, stage in plan.stages.items():
            kernel = Candidate(name, stage, space_of(stage, Target()).defaults()[0])
            libraries[name] = runtime.library_for(kernel.source(live.device.type), live.device)
        return ready.Ready(live_text(plan, list(plan.stages)), libraries, replayed=live.can_replay)

    monkeypatch.setattr(tuning, "tune", with_defaults)
    return made

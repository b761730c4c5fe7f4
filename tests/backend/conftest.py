import warnings
from collections import Counter

import pytest
import torch

from autotune.runtime.live import native, program
from tests.helpers.training import default_kernels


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
def plans():
    """Leaves the search and the gate out: each stage gets its default kernel. Lists the plans as they are made."""
    made = []
    with default_kernels(made.append):
        yield made

"""Models for bundles, and a study of them that is made without the search.

`python -m tests.helpers.bundles FOLDER` tunes `released` for real and exports it, as the sample of a new format.
"""

import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import autotune
from autotune.backend import compile_graph, storing, tuning
from autotune.workers.devices import Device
from tests.helpers.training import default_kernels


class Net(nn.Module):
    def __init__(self, layers=2, classes=8):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(16, 16) for _ in range(layers))
        self.head = nn.Linear(16, classes)

    def forward(self, x):
        for block in self.blocks:
            x = block(x).relu()
        return self.head(x)


def ranked(x):
    """Two stages in a row, an operator of PyTorch's, and a result with strides of its own."""
    return torch.sort((x * x).sum(2).sum(1))[0], x.sum(2).t()


def weighted(x, weights):
    return (x * weights).sum(-1)


class Scaled(nn.Module):
    def forward(self, x):
        return x * 3


SCALED = """/* autotune
[[launch]]
kernel = "scaled"
grid = "x.numel"
block = 1
arguments = ["x", "out"]
*/
__global__ void scaled(const float* x, float* out) { out[blockIdx.x] = 3 * x[blockIdx.x]; }
"""


def released(options, **of_layers):
    """Gives results and gradients, with eager's. The samples of released formats hold it, so it never changes."""

    def compiled(function, dynamic=None, **more):
        return torch.compile(function, backend=compile_graph, dynamic=dynamic, options=options | more)

    found = []
    for wrap in (compiled, lambda function, **how: function):
        torch.manual_seed(0)
        fast = wrap(ranked, dynamic=True)
        results = [fast(torch.randn(rows, 6, 40)) for rows in (5, 9)]
        results.append(wrap(nn.Sequential(Scaled()), **of_layers)(torch.randn(4, 16)))
        inputs = [torch.randn(4, 16, requires_grad=True) for _ in range(2)]
        output = wrap(weighted)(*inputs)
        found.append([results, output, torch.autograd.grad(output, inputs, torch.randn(4))])
    return found


@contextmanager
def stored_defaults(**changes):
    """Each stage gets its default kernel, which goes into the study as a winner does. `changes` are to its device."""
    plans, keep_verdict = [], tuning.keep_verdict
    with default_kernels(plans.append):

        def tune(live, arguments, budget, key, built=tuning.tune):
            found = replace(built(live, arguments, budget, key), replayed=False)  # so that launches can be counted
            arch = autotune.runtime.architecture(live.device)
            about = {"type": live.device.type, "arch": arch, "torch": torch.__version__} | changes
            device = Device(spec=str(live.device), name=live.device.type, shared_bytes=0, flags=(), **about)
            with tuning._study(budget.settings.study, []) as storage:
                storing.keep_program(storage, plans[-1], key.graph, found, device, budget.settings, is_final=True)
            return found

        with mock.patch.multiple(tuning, tune=tune, keep_verdict=keep_verdict):
            yield
    torch.compiler.reset()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "scaled.cu")).write_text(SCALED)
        released({"trials": 1, "study": (study := Path(scratch, "study.db"))}, templates={Scaled: file})
        autotune.export(output=sys.argv[1], format="bundle", study=study)

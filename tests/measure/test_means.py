"""Means whose true value is zero, as behind a BatchNorm and a convolution without a bias."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from autotune.measure.results import ACCURACY, EVALUATOR, RejectedError
from autotune.measure.stage_check import StageCheck
from tests.helpers import harness
from tests.measure.test_gate import gate
from tests.measure.test_live_gate import live_gate

LAYERS = "self.first, self.conv, self.norm = nn.BatchNorm2d(8), nn.Conv2d(8, 16, 1, bias=False), nn.BatchNorm2d(16)"
# What a kernel makes of the batch's mean, and whether that will do. The values' deviation is about 0.6.
MEANS = {
    "another order of adding": (lambda mean: mean + 5e-6, True),
    "off by a hundredth of the deviation": (lambda mean: mean + 6e-3, False),
    "taken for zero": (torch.zeros_like, False),
    "with the wrong sign": (torch.neg, False),
    "divided by one too many": (lambda mean: mean * 100 / 101, False),
    "never written": (lambda mean: mean + torch.nan, False),
}
means = pytest.mark.parametrize(("change", "passes"), MEANS.values(), ids=MEANS)


def verdict(passes, message):
    return contextlib.nullcontext() if passes else pytest.raises(RejectedError, match=message)


@means
def test_a_running_mean_in_the_whole_gate(device, change, passes):
    def forward(self, x):
        result = self.norm(x := self.conv(self.first(x)))
        if self.training:
            self.norm.running_mean += 0.1 * (change(mean := x.mean((0, 2, 3))) - mean) * x.std().clamp(max=1)
        return result

    with verdict(passes, "afterwards norm.running_mean is off"):
        gate(
            harness.problem_text("self.norm(self.conv(self.first(x)))", "torch.rand(4, 8, 5, 5)", LAYERS),
            forward,
            device,
        )


@means
@pytest.mark.parametrize("how", [EVALUATOR, ACCURACY])
@pytest.mark.parametrize("which", ["output 1", "a running statistic"])
def test_a_saved_or_a_running_mean_in_a_stage(device, change, passes, how, which):
    def eager(x, *running):
        return list(torch.native_batch_norm(x, None, None, *running, True, 0.1, 1e-5))

    def kernel(x, *running):
        result, mean, scale = eager(x, *running)
        if which == "output 1":
            return result, change(mean), scale
        running[0].add_(0.1 * (change(mean) - mean))
        return result, mean, scale

    centred = 0.6 * F.batch_norm(torch.randn(4, 16, 5, 5, device=device), None, None, training=True)
    with verdict(passes, which):
        for x in (centred, centred + 0.3):  # as with the model's own weights, and with redrawn ones
            operands = [x, x.new_zeros(16), x.new_ones(16)]
            StageCheck(eager, operands, (1, 2), x.device, how).run(kernel)


@pytest.mark.slow
@pytest.mark.parametrize(("error", "passes"), [(5e-6, True), (6e-3, False)])
def test_the_means_of_a_live_forward(device, tmp_path, error, passes):
    model = nn.Sequential(nn.BatchNorm2d(8), nn.Conv2d(8, 16, 1, bias=False), nn.BatchNorm2d(16)).to(device)
    live = live_gate(model, torch.rand(4, 8, 5, 5, device=device), tmp_path)

    def program(*inputs):
        results = list(live.model(*inputs))
        zeros = [each for each in (*results, *inputs) if each.shape == (16,) and 0 < each.abs().max() < 1e-4]
        assert len(zeros) == 2  # the saved mean and the running one
        for each in zeros:
            each += error
        return results

    with torch.no_grad(), verdict(passes, "times the accuracy bound"):
        live._compare([program], live.inputs)


def test_the_audit_takes_the_statistics_of_a_cumulative_average(device):
    layers = "self.conv, self.norm = nn.Conv2d(4, 8, 1), nn.BatchNorm2d(8, momentum=None)"
    layers += "; self.norm.num_batches_tracked += 3"
    problem = harness.problem_of("self.norm(self.conv(x))", "torch.rand(4, 4, 5, 5)", layers)
    harness.passes_the_audit(harness.Export(problem, device, family="conv"))

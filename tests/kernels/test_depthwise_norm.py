"""A depthwise convolution with its BatchNorm, in one launch."""

import pytest
import torch

from tests.helpers.harness import Export, outline, passes_the_audit, problem_of

SHUFFLE = (
    "y = self.norm(self.conv(x))\nreturn y.view(-1, 2, 3, *y.shape[2:]).transpose(1, 2).contiguous().view(y.shape)"
)


def layer(conv, shape, forward="F.relu6(self.norm(self.conv(x)))", norm="BatchNorm2d(6)"):
    return problem_of(forward, f"torch.randn({shape})", f"self.conv, self.norm = nn.{conv}, nn.{norm}")


MOBILE = layer("Conv2d(6, 6, 5, 2, 2, groups=6)", "3, 6, 13, 16")
BETWEEN = problem_of(
    "self.f(x)",
    "torch.randn(3, 4, 6, 10) + 1",
    "self.f = nn.Sequential(nn.BatchNorm2d(4), nn.Sigmoid(), nn.Conv2d(4, 4, 3, 1, 1, groups=4), nn.BatchNorm2d(4))",
)
CASES = {
    "strided": (MOBILE, {"ROWS": 2, "THREADS": 96, "CLUSTER": 1}),
    "shuffled": (layer("Conv2d(6, 6, 3, 1, 1, groups=6)", "4, 6, 7, 7", SHUFFLE), {"THREADS": 32, "CLUSTER": 2}),
    "between two norms": (BETWEEN, {"THREADS": 64, "CLUSTER": 2}),
    "one pixel": (layer("Conv2d(6, 6, 3, 1, 1, groups=6)", "5, 6, 1, 1"), {}),
    "a line, multiplied": (
        layer(
            "Conv1d(3, 6, 4, dilation=2, groups=3)",
            "2, 3, 20",
            "self.norm(self.conv(x).tanh())",
            "BatchNorm1d(6, affine=False, track_running_stats=False)",
        ),
        {},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_it_agrees_in_both_modes_and_at_a_batch_that_it_cannot_keep(device, case):
    problem, knobs = CASES[case]
    export = Export(problem, device, family="depthwise_norm", **knobs)
    assert len(export.plan.stages) == 1
    export.agrees()
    export.agrees(torch.randn(41, *export.inputs[0].shape[1:], device=device))
    if case == "between two norms":
        export.agrees(export.inputs[0][:0])
    passes_the_audit(export)
    export.model.eval(), export.ours.eval()
    export.agrees()


def test_a_large_mean_cancels_nothing(device):
    export = Export(MOBILE, device, family="depthwise_norm", **CASES["strided"][1])
    for model in (export.model, export.ours):
        model.conv.bias.data.fill_(300)
    export.agrees(tolerance=5e-4)


@pytest.mark.parametrize(
    "problem",
    [
        layer("Conv2d(6, 6, 3, groups=6)", "3, 6, 5, 5", norm="BatchNorm2d(6, momentum=None)"),
        layer("Conv2d(6, 6, 3, groups=6)", "3, 6, 5, 5", "y = self.conv(x)\nreturn self.norm(y) + y"),
        layer("Conv2d(2, 2, 3, groups=2)", "64, 2, 256, 256", norm="BatchNorm2d(2)"),
    ],
    ids=["cumulative momentum", "a second reader", "few channels"],
)
def test_what_it_cannot_take_goes_to_window(problem):
    assert outline(problem)[0][0] == ("window", "conv2d")

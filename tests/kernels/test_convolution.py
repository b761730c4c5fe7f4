import math

import pytest
import torch

from autotune.measure.arithmetic import Declared
from tests.helpers.harness import Export, problem_of

MMA, FMA = {"VARIANT": "mma", "TILE": 256}, {"VARIANT": "fma", "THREADS": 64, "OC_TILE": 4}
VARIANTS = pytest.mark.parametrize("knobs", [MMA, FMA], ids=["mma", "fma"])


def fused(problem, device, **knobs):
    export = Export(problem, device, family="conv", **knobs)
    assert len(export.plan.tuned.stages) == 1
    return export


@pytest.mark.slow
@VARIANTS
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ("3, 20, 5, stride=2, padding=2", "2, 3, 41, 37"),
        ("11, 64, (2, 4), padding='same', dilation=(2, 1), bias=False", "2, 11, 17, 19"),
        ("1, 1, (1, 3), stride=(1, 3), padding=(3, 0)", "3, 1, 9, 3"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_any_geometry(device, knobs, layer, shape):
    fused(
        problem_of("self.conv(x).tanh()", f"torch.randn({shape})", f"self.conv = nn.Conv2d({layer})"), device, **knobs
    ).agrees()


@pytest.mark.slow
@VARIANTS
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ("Conv1d(3, 10, 4, stride=2, padding=3)", "3, 3, 601"),
        ("Conv3d(3, 10, (3, 2, 3), (2, 1, 1), (3, 0, 1), (2, 1, 1))", "2, 3, 6, 8, 9"),
    ],
)
def test_one_and_three_dimensions_with_a_norm(device, knobs, layer, shape):
    layers = f"self.conv, self.norm = nn.{layer}, nn.BatchNorm{layer[4:6]}(10)"
    problem = problem_of(
        "self.norm(self.conv(x)) + skip",
        f"x := torch.randn({shape}), torch.randn(nn.{layer}(x).shape)",
        layers,
        "x, skip",
    )
    export = fused(problem, device, **knobs)
    with Declared({tuple(export.model.conv.weight.shape): "float32"}):
        export.agrees()


@VARIANTS
def test_sizes_that_vary_and_operands_in_the_epilogue(device, knobs):
    inputs = (
        "x := torch.randn(2, 4, *torch.randint(12, 24, (2,), device='cpu').tolist()), torch.randn(2, 6, *x.shape[2:])"
    )
    layers = "self.conv, self.gain = nn.Conv2d(4, 6, 3, padding=1), nn.Parameter(torch.randn(6))"
    forward = "y = self.conv(x)\nreturn y * y.sigmoid() * self.gain.view(1, -1, 1, 1) + skip"
    export = fused(problem_of(forward, inputs, layers, "x, skip"), device, **knobs)
    for seed in range(6):
        export.agrees(*export.problem.inputs(seed))


@pytest.mark.parametrize(("knobs", "arithmetic"), [(MMA, "tf32_away"), (MMA, "tf32_even"), (FMA, "tf32_even")])
def test_tf32_rounds_as_it_declares(monkeypatch, device, knobs, arithmetic):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)  # or the export refuses to round
    export = fused(
        problem_of("self.conv(x)", "torch.randn(2, 8, 9, 9)", "self.conv = nn.Conv2d(8, 16, 3)"),
        device,
        **knobs,
        ARITHMETIC=arithmetic,
    )
    ties = (export.inputs[0].view(torch.int32) & ~0x1FFF | 0x1000).view(torch.float32)
    with Declared({(16, 8, 3, 3): arithmetic}):
        export.agrees(ties, tolerance=1e-5)


@VARIANTS
def test_nan_and_infinity_come_out_where_pytorch_puts_them(device, knobs):
    export = fused(
        problem_of("self.conv(x)", "torch.randn(2, 3, 12, 12)", "self.conv = nn.Conv2d(3, 16, 3, padding=1)"),
        device,
        **knobs,
    )
    [x] = export.inputs
    x[0, 0, 0, 0], x[0, 2, 6, 6], x[1, 1, 11, 3] = math.inf, -math.inf, math.nan
    with torch.no_grad():  # on the CPU, because some of cuDNN's algorithms smear a NaN
        torch.testing.assert_close(
            export.run(x).cpu(), export.model.cpu()(x.cpu()), atol=1e-4, rtol=1e-4, equal_nan=True
        )


@pytest.mark.parametrize("norm", ["momentum=None, eps=0.01", "affine=False, track_running_stats=False"])
def test_batch_norm_options_with_work_before_and_after(device, norm):
    layers = f"self.conv, self.norm = nn.Conv2d(3, 10, 3), nn.BatchNorm2d(10, {norm})"
    export = fused(
        problem_of("self.norm(F.silu(self.conv(x))).relu_()", "torch.randn(3, 3, 13, 11)", layers), device, **FMA
    )
    for seed in range(3):
        export.agrees(*export.problem.inputs(seed))
    export.model.eval()
    export.ours.eval()
    export.agrees()


@VARIANTS
@torch.no_grad()
def test_a_large_mean_costs_no_more_accuracy_than_in_pytorch(device, knobs):
    layers = "self.conv, self.norm = nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16)"
    export = fused(problem_of("self.norm(self.conv(x))", "1000 + torch.randn(3, 8, 20, 20)", layers), device, **knobs)
    exact_model = export.problem.model().double()
    exact = exact_model(export.inputs[0].double())
    ours, theirs = ((model(*export.inputs) - exact).abs().max() for model in (export.run, export.model))
    assert ours < 2 * theirs
    torch.testing.assert_close(export.ours.norm.running_var, exact_model.norm.running_var.float(), rtol=1e-4, atol=0)


def test_a_count_beside_a_batch_norm_that_does_not_train_is_still_made(device):
    forward = """self.norm.num_batches_tracked.add_(1)
return F.batch_norm(self.f(x), self.norm.running_mean, self.norm.running_var)"""
    problem = problem_of(
        forward, "torch.randn(2, 3, 6, 6)", "self.f, self.norm = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)"
    )
    Export(problem, device, family="conv", library="add", VARIANT="fma").agrees()

"""The flat kernel, and the BatchNorm before a convolution that it shares with the implicit GEMM."""

import math

import pytest
import torch

from autotune.kernels.conv.flat_tiling import FlatLayer
from autotune.measure.arithmetic import Declared
from tests.helpers.harness import Export, outline, problem_of

FLAT = {"VARIANT": "flat", "POSITIONS": 32, "WARPGROUPS": 1, "MIN_BLOCKS": 1}


@torch.no_grad()
def exported(device, forward, shape, layers, **knobs):
    export = Export(problem_of(forward, f"torch.randn({shape})", layers), device, family="conv", **knobs)
    for theirs, ours in zip(export.model.parameters(), export.ours.parameters(), strict=True):
        ours.copy_(theirs.uniform_(-1, 1) if theirs.dim() == 1 else theirs)
    return export


def agrees_in_both_modes(export):
    with Declared({tuple(each.shape): "float32" for each in export.model.parameters()}):
        export.agrees()
        export.agrees(export.inputs[0][:1] * 3 + 2)
        export.model.eval()
        export.ours.eval()
        export.agrees()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "shape", "knobs"),
    [
        ("Conv2d(20, 70, 3, padding=1)", "3, 20, 4, 5", {"CHUNK": 8, "SPLIT": 2}),
        ("Conv2d(10, 6, (3, 2), (2, 3), (2, 1), (1, 2))", "2, 10, 7, 8", {"CHUNK": 8, "SPLIT": 1}),
        ("Conv2d(48, 20, 1, groups=2)", "3, 48, 2, 6", {"CHUNK": 16, "SPLIT": 1, "POSITIONS": 64}),
        ("Conv2d(80, 8, 5, padding=2)", "1, 80, 3, 3", {"CHUNK": 16, "SPLIT": 1}),
        ("Conv1d(24, 70, 1, bias=False)", "3, 24, 14", {"CHUNK": 8, "SPLIT": 3, "WARPGROUPS": 2}),
    ],
    ids=["3x3", "strided", "grouped", "5x5", "pairs"],
)
def test_any_geometry(device, layer, shape, knobs):
    export = exported(device, "self.conv(x).tanh()", shape, f"self.conv = nn.{layer}", **FLAT | knobs)
    with Declared({tuple(export.model.conv.weight.shape): "float32"}):
        export.agrees()


@pytest.mark.parametrize("arithmetic", ["tf32_away", "split_bf16"])
@torch.no_grad()
def test_ties_nan_and_infinity(monkeypatch, device, arithmetic):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)  # or the export refuses to round
    layers = "self.conv = nn.Conv2d(12, 8, 3, padding=1)"
    export = exported(device, "self.conv(x)", "2, 12, 5, 5", layers, **FLAT, ARITHMETIC=arithmetic)
    x = (export.inputs[0].view(torch.int32) & ~0x1FFF | 0x1000).view(torch.float32)
    x[0, 0, 4, 4], x[0, 11, 1, 0], x[1, 1, 2, 4] = math.inf, -math.inf, math.nan
    ours = export.run(x).cpu()
    with Declared({(8, 12, 3, 3): arithmetic}):  # on the CPU, because some of cuDNN's algorithms smear a NaN
        torch.testing.assert_close(ours, export.model.cpu()(x.cpu()), atol=3e-5, rtol=3e-5, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "kernel", "shape"), [("store", 3, "3, 24, 9, 11"), ("recompute", 1, "3, 24, 4, 5")])
def test_batch_norm_after(device, norm, kernel, shape):
    layers = f"self.conv, self.norm = nn.Conv2d(24, 24, {kernel}, padding='same'), nn.BatchNorm2d(24, momentum=None)"
    knobs = FLAT | {"CHUNK": 8, "SPLIT": 2, "NORM": norm}
    agrees_in_both_modes(exported(device, "(self.norm(self.conv(x)) + x).relu()", shape, layers, **knobs))


def test_a_large_output_is_normalised_from_a_table(monkeypatch, device):
    monkeypatch.setattr(FlatLayer, "is_large", True)
    layers = "self.conv, self.norm = nn.Conv2d(8, 3, 1), nn.BatchNorm2d(3)"
    agrees_in_both_modes(
        exported(device, "self.norm(self.conv(x))", "3, 8, 27, 27", layers, VARIANT="flat", NORM="store")
    )


@pytest.mark.slow
@pytest.mark.parametrize("knobs", [FLAT | {"CHUNK": 8, "SPLIT": 2}, {"VARIANT": "plain"}], ids=["flat", "gemm"])
def test_batch_norm_before_leaves_the_padding_zero(device, knobs):
    layers = "self.f = nn.Sequential(nn.BatchNorm2d(20), nn.Sigmoid(), nn.Conv2d(20, 8, 3, 1, 1), nn.BatchNorm2d(8))"
    export = exported(device, "self.f(x)", "3, 20, 5, 4", layers, **knobs)
    assert len(export.plan.tuned.stages) == 1
    agrees_in_both_modes(export)


@pytest.mark.slow
def test_dense_layers_read_and_write_the_channels_of_one_tensor(device):
    layer = "nn.Sequential(nn.BatchNorm2d(c), nn.ReLU(), nn.Conv2d(c, 16, 3, padding=1))"
    forward = "for f in self.layers:\n    x = torch.cat([x, f(x)], 1)\nreturn x"
    layers = f"self.layers = nn.ModuleList({layer} for c in (16, 32))"
    export = exported(device, forward, "3, 16, 3, 5", layers, **FLAT, beside="pointwise")
    agrees_in_both_modes(export)


def test_a_norm_that_something_else_reads_is_stored():
    layers = "self.norm, self.conv = nn.BatchNorm2d(16), nn.Conv2d(16, 16, 1)"
    stages, _ = outline(
        problem_of("y = self.norm(x).relu()\nreturn self.conv(y) + y", "torch.randn(2, 16, 4, 4)", layers)
    )
    assert stages == [("reduce", "batch_norm", "relu"), ("conv", "conv2d", "add")]

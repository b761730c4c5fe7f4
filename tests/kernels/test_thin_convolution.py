"""The convolution for few channels, whose epilogue stays in registers."""

import math

import pytest
import torch

from autotune.fusion.space import Target
from autotune.kernels.families import space_of
from tests.helpers.harness import Export, plan_of, problem_of

SPLIT = {"VARIANT": "thin", "ARITHMETIC": "split_bf16"}
TF32 = {"VARIANT": "thin", "ARITHMETIC": "tf32_even"}
DIRECT, TILE = {"STORES": "direct"}, {"STORES": "tile"}


def problem(layers, forward, shape):
    return problem_of(f"y = self.conv(x)\nreturn {forward}", f"torch.randn({shape})", f"self.conv = nn.{layers}")


@torch.no_grad()
def fused(device, layers, forward, shape, knobs):
    """For TF32, the operands are ones that it holds exactly."""
    export = Export(problem(layers, forward, shape), device, family="conv", **knobs)
    assert len(export.plan.tuned.stages) == 1
    for theirs, ours in zip(export.model.parameters(), export.ours.parameters(), strict=True):
        ours.copy_(theirs.uniform_(-0.5, 0.5))
    if knobs["ARITHMETIC"] != "split_bf16":
        for operand in (export.model.conv.weight, export.ours.conv.weight, export.inputs[0]):
            operand.copy_(operand.bfloat16())
    return export


@pytest.fixture(autouse=True)
def exact_reference():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("layers", "forward", "shape", "knobs"),
    [
        ("ConvTranspose3d(3, 12, 3, 2, 1)", "F.max_pool3d(y, 2).softmax(1).amax(1)", "2, 3, 3, 5, 18", TF32),
        ("Conv3d(3, 16, 3)", "F.max_pool3d(F.max_pool3d(y.softmax(1), 2), 2)", "2, 3, 7, 11, 40", SPLIT),
        slow("ConvTranspose3d(3, 16, 3, 2, 1)", "(y * 40).logsumexp(1, True).sigmoid()", "2, 3, 2, 4, 20", TF32),
        slow(
            "ConvTranspose3d(3, 9, 3, 2, 1)", "F.avg_pool3d(y.tanh(), 2).log_softmax(1)", "2, 3, 3, 4, 20", SPLIT | TILE
        ),
        slow("ConvTranspose3d(3, 16, 3, 2, 1)", "F.max_pool3d(y, 2).mean((2, 3, 4))", "2, 3, 3, 4, 20", TF32),
        slow("Conv3d(3, 24, 3)", "y.min(2)[0].sigmoid()", "2, 3, 14, 7, 21", SPLIT | {"ENGINE": "mma"}),
        slow("Conv3d(3, 24, 4, padding=1)", "y.relu()", "2, 3, 4, 6, 24", SPLIT | TILE | {"ENGINE": "wgmma"}),
        slow("Conv2d(8, 40, 3)", "F.avg_pool2d(y, 4).sigmoid().sum((1, 2, 3))", "2, 8, 15, 44", SPLIT),
        slow("Conv3d(16, 32, (1, 3, 3))", "y.amin(1, True).tanh()", "2, 16, 2, 9, 21", TF32 | {"ENGINE": "wgmma"}),
        slow("Conv3d(10, 20, 3, (1, 2, 2), 2, (1, 1, 2), 2, bias=False)", "y", "2, 10, 3, 9, 38", TF32 | DIRECT),
        slow("ConvTranspose2d(8, 40, (2, 5), (3, 2), (0, 2), groups=2)", "y", "2, 8, 5, 19", SPLIT | {"OC_TILE": 16}),
        slow(
            "ConvTranspose3d(16, 8, 3, 2, 1); self.norm = nn.LayerNorm(37)",
            "self.norm(y + 9).relu()",
            "2, 16, 2, 3, 19",
            SPLIT,
        ),
        slow("Conv1d(2, 6, 5)", "F.max_pool1d(y, 3).mean(1).amax(1)", "2, 2, 257", SPLIT),
    ],
)
@torch.no_grad()
def test_layers_with_their_epilogues(device, layers, forward, shape, knobs):
    export = fused(device, layers, forward, shape, knobs)
    export.agrees()
    x = export.inputs[0].clone()
    x[0, 0].view(-1)[[3, -40]], x[1, 1].view(-1)[50] = x.new_tensor([math.inf, -math.inf]), math.nan
    wanted = export.model.cpu()(x.cpu())  # on the CPU, because some of cuDNN's algorithms smear a NaN
    torch.testing.assert_close(export.run(x).cpu(), wanted, atol=1e-4, rtol=1e-4, equal_nan=True)


@pytest.mark.slow
def test_a_batch_norm_tracks_all_pixels_though_the_pools_drop_some(device):
    layers = "ConvTranspose3d(3, 10, 3, 2, 1); self.norm = nn.BatchNorm3d(10, momentum=None)"
    export = fused(device, layers, "F.avg_pool3d(F.avg_pool3d(self.norm(y), 2), 2)", "3, 3, 4, 6, 20", TF32)
    export.agrees()
    export.agrees(export.inputs[0][:1] * 2)
    export.model.eval()
    export.ours.eval()
    export.agrees()


@pytest.mark.parametrize("knobs", [DIRECT, slow(TILE)])
def test_a_group_norm_whose_epilogue_reads_its_input(device, knobs):
    layers = "Conv2d(8, 12, 3); self.norm = nn.GroupNorm(3, 12)"
    fused(device, layers, "(y + self.norm(y).tanh()).logsumexp(1)", "2, 8, 9, 23", SPLIT | knobs).agrees()


@pytest.mark.slow
@torch.no_grad()
def test_a_large_mean_costs_no_more_accuracy_than_in_pytorch(device):
    export = fused(
        device, "Conv1d(4, 8, 1); self.norm = nn.InstanceNorm1d(8)", "self.norm(y + 3000)", "2, 4, 999", TF32
    )
    exact_model = export.problem.model().double()
    exact_model.load_state_dict(export.model.state_dict())
    exact = exact_model(export.inputs[0].double())
    ours, theirs = ((model(*export.inputs) - exact).abs().max() for model in (export.run, export.model))
    assert ours < 2 * theirs


@pytest.mark.parametrize(
    ("layers", "forward", "is_offered"),
    [
        ("Conv3d(3, 8, 3)", "y.amax(1)", True),
        ("Conv3d(3, 8, 3)", "F.max_pool3d(y.amax(1, True), 2)", False),
        ("Conv3d(3, 8, 3)", "y.sum(3)", False),
        ("Conv3d(3, 8, 3); self.norm = nn.LayerNorm(30)", "self.norm(y)", True),
    ],
)
def test_it_is_offered_only_where_a_quad_has_what_each_step_needs(layers, forward, is_offered):
    [stage] = plan_of(problem(layers, forward, "2, 3, 8, 8, 32")).tuned.stages
    assert ("thin" in space_of(stage, Target()).values("VARIANT")) == is_offered

"""What templates/include/epilogue does with a convolution's tiles."""

import math

import pytest
import torch

from tests.helpers.harness import Export, plan_of, problem_of

# Small boxes, so that there are several along each axis.
SMALL = {"VARIANT": "plain", "WARPS": 4, "M_TILES": 1}


def problem(layers, forward, shape):
    return problem_of(f"y = self.conv(x)\nreturn {forward}", f"torch.randn({shape})", f"self.conv = nn.{layers}")


@torch.no_grad()
def fused(device, layers, forward, shape, **knobs):
    export = Export(problem(layers, forward, shape), device, family="conv", **SMALL | knobs)
    assert len(export.plan.tuned.stages) == 1
    for theirs, ours in zip(export.model.parameters(), export.ours.parameters(), strict=True):
        ours.copy_(theirs.uniform_(-1, 1))
    return export


def with_special_values(x):
    x = x.clone()
    x[0, 0].view(-1)[[3, -40]], x[1, 1].view(-1)[50] = x.new_tensor([math.inf, -math.inf]), math.nan
    return x


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layers", "forward", "shape"),
    [
        (
            "ConvTranspose3d(2, 12, 3, 2, 1); self.shift = nn.Parameter(torch.randn(9, 1))",
            "F.max_pool3d(F.avg_pool3d(y.tanh(), 2) + self.shift, (1, 2, 3)).log_softmax(1)",
            "2, 2, 4, 10, 19",
        ),
        ("Conv3d(2, 20, 1)", "(y * 40).logsumexp(1, True).min(2)[0].sigmoid()", "2, 2, 7, 5, 21"),
        ("Conv1d(2, 6, 1)", "F.max_pool1d(y.softmax(1), 4).mean((1, 2)) + y.shape[0]", "2, 2, 257"),
    ],
    ids=["pools", "depth", "planes"],
)
def test_epilogues_that_shrink_the_output(device, layers, forward, shape):
    export = fused(device, layers, forward, shape)
    export.agrees()
    x = with_special_values(export.inputs[0])
    with torch.no_grad():  # on the CPU, because some of cuDNN's algorithms smear a NaN
        wanted = export.model.cpu()(x.cpu())
        torch.testing.assert_close(export.run(x).cpu(), wanted, atol=1e-4, rtol=1e-4, equal_nan=True)


def test_layer_norm_over_rows_before_a_channel_maximum(device):
    fused(
        device, "Conv3d(2, 9, 1); self.norm = nn.LayerNorm(13)", "self.norm(y + 9).amax(1)", "2, 2, 3, 5, 13"
    ).agrees()


@pytest.mark.parametrize("width", [13, pytest.param(272, marks=pytest.mark.slow)])
def test_a_softmax_over_rows_follows_a_batch_norm_in_place(device, width):
    layers = "Conv2d(2, 5, 1); self.norm = nn.BatchNorm2d(5)"
    export = fused(device, layers, "(self.norm(y) * 9 + y).softmax(-1) * x[:, :1]", f"3, 2, 3, {width}")
    export.agrees()
    export.model.eval()
    export.ours.eval()
    export.agrees()


def test_a_stored_batch_norm_tracks_its_statistics_and_uses_them_in_eval(device):
    layers = "ConvTranspose2d(2, 10, 3, 2); self.norm = nn.BatchNorm2d(10, momentum=None)"
    export = fused(device, layers, "self.norm(F.silu(y)).relu()", "3, 2, 9, 14", NORM="store", PHASE_AXES=1)
    export.agrees()
    export.agrees(export.inputs[0][:1] * 3)
    export.model.eval()
    export.ours.eval()
    export.agrees()


@pytest.mark.slow
@pytest.mark.parametrize("knob", ["recompute", "store"])
def test_a_group_norm_whose_epilogue_reads_its_input_at_sizes_that_vary(device, knob):
    layers, shape = (
        "Conv3d(2, 12, 1); self.norm = nn.GroupNorm(3, 12)",
        "2, 2, 3, *torch.randint(6, 14, (2,), device='cpu').tolist()",
    )
    export = fused(device, layers, "(y + self.norm(y).tanh()).sum(3)", shape, NORM=knob, OC_TILE=8)
    for seed in range(4):
        export.agrees(*export.problem.inputs(seed))


@torch.no_grad()
def test_a_large_mean_costs_no_more_accuracy_than_in_pytorch(device):
    export = fused(device, "Conv1d(4, 8, 1); self.norm = nn.InstanceNorm1d(8)", "self.norm(y + 3000)", "2, 4, 999")
    exact_model = export.problem.model().double()
    exact_model.load_state_dict(export.model.state_dict())
    exact = exact_model(export.inputs[0].double())
    ours, theirs = ((model(*export.inputs) - exact).abs().max() for model in (export.run, export.model))
    assert ours < 2 * theirs


@pytest.mark.parametrize(
    ("groups", "forward"),
    [
        (1, "F.max_pool3d(y, 3, 2)"),
        (1, "F.avg_pool3d(y, 2, ceil_mode=True)"),
        (1, "y.max(1)"),
        (1, "y.mean((0, 2))"),
        (1, "y - y.amax(1, True)"),
        (2, "y.softmax(1)"),
    ],
)
def test_what_no_box_holds_is_left_to_another_stage(groups, forward):
    first, _ = plan_of(problem(f"Conv3d(4, 8, 1, groups={groups})", forward, "2, 4, 7, 7, 7")).tuned.stages
    assert (first.template, first.op_names) == ("conv", ["conv3d"])

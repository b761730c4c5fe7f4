"""A convolution's gradients in half precision: which stages make them, and that they are eager's."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from autotune.frontend.live import plan as live_plan
from tests.helpers.harness import nearest
from tests.helpers.training import agreeing_step, default_kernels, planned_step

slow = pytest.mark.slow
LAST, NCHW = True, False
GRADIENTS = {"convolution_backward", "conv2d", "matmul"}


def exact(shape, last=LAST, device="cpu"):
    """Sums of their products are exact in float32."""
    tensor = (torch.randint(-8, 9, shape, device=device) / 8).bfloat16()
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if last else tensor


def makers(plan):
    """The families that make the gradients of the data and the weight, and the operations that stay in PyTorch."""
    families = [stage.template for stage in plan.tuned.stages if GRADIENTS.intersection(stage.op_names)]
    return " ".join([*families, *plan.library_ops])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "last", "expected"),
    [
        (nn.Conv2d(64, 64, 1), LAST, "matmul matmul"),
        (nn.Conv2d(64, 64, 3, padding=1), LAST, "matmul matmul"),
        (nn.Conv2d(96, 64, 3, 2, 1), LAST, "matmul matmul"),
        (nn.Conv2d(64, 64, 3, 5), LAST, "matmul convolution_backward"),
        (nn.Conv2d(64, 64, 3, groups=64), LAST, "window_nhwc depthwise_gradient"),
        (nn.Conv2d(64, 64, 3, groups=4), LAST, "grouped convolution_backward"),
        (nn.Conv2d(64, 64, 3, groups=4), NCHW, "convolution_backward"),
        (nn.Conv2d(3, 64, 6, 6), NCHW, "matmul matmul"),
        (nn.Conv2d(64, 64, 1), NCHW, "convolution_backward"),
        (nn.Conv1d(80, 64, 3, 2, 1), NCHW, "matmul matmul"),
        (nn.ConvTranspose2d(64, 32, 4, 2, 1), LAST, "matmul matmul"),
    ],
)
def test_the_stages_of_a_convolutions_backward(layer, last, expected):
    x = exact((2, layer.in_channels, *[24] * len(layer.stride)), last).requires_grad_()
    layout = torch.channels_last if last else torch.contiguous_format
    plan = planned_step(layer.to(torch.bfloat16, memory_format=layout), x).backward
    assert makers(plan) == expected
    assert not any(stage.restrided for stage in plan.tuned.stages)


def test_a_change_of_layout_joins_no_norm_and_no_product():
    layers = nn.Conv1d(8, 64, 9), nn.BatchNorm1d(64), nn.Conv1d(64, 64, 9), nn.SiLU(), nn.Conv1d(64, 64, 9)
    plan = planned_step(nn.Sequential(*layers).bfloat16(), exact((2, 8, 40), NCHW)).backward
    assert {stage.template for stage in plan.tuned.stages if "permute_copy" in stage.op_names} == {"pointwise"}
    assert not plan.library_ops


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "x", "weight", "last", "settings"),
    [
        (F.conv1d, (2, 8, 16), (16, 8, 3), NCHW, {"stride": 2, "padding": 1}),
        (F.conv1d, (2, 8, 12), (8, 1, 4), LAST, {"padding": 3, "groups": 8}),
        (F.conv2d, (2, 3, 8, 12), (16, 3, 4, 4), NCHW, {"stride": 4}),
        (F.conv2d, (3, 16, 1, 1), (8, 16, 1, 1), NCHW, {}),
        (F.conv_transpose1d, (2, 8, 8), (8, 16, 4), NCHW, {"stride": 2, "padding": 1}),
        (F.conv_transpose2d, (2, 8, 5, 4), (8, 8, 3, 2), LAST, {"stride": (2, 3), "output_padding": 1, "groups": 2}),
        (F.conv_transpose2d, (2, 8, 5, 4), (8, 4, 3, 3), LAST, {"dilation": 2, "output_padding": 1}),
    ],
)
def test_pytorch_gets_eagers_gradients_from_the_rewritten_operations(device, function, x, weight, last, settings):
    """As it has to wherever a stage loses."""
    operands = [exact(shape, last, device).requires_grad_() for shape in (x, weight)]
    with mock.patch.object(live_plan, "families", dict):
        step = agreeing_step(lambda *given: function(*given, **settings), *operands, tolerance=2**-7)
    assert not step.backward.stages


DATA, WEIGHT = 0, 1
KERNELS = {
    "phases": (DATA, (72, 40, 3, 4), {"stride": (2, 3), "padding": (1, 2)}, {"SPLIT": 1}),
    "phases-without-taps": (DATA, (136, 5, 1, 5), {"stride": (2, 2)}, {"SPLIT": 2}),
    "taps-side-by-side": (
        WEIGHT,
        (40, 128, 3, 2),
        {"padding": (1, 2), "dilation": (1, 2)},
        {"TILE_N": 192, "SPLIT": 2},
    ),
    "shared-gradient": (WEIGHT, (72, 64, 3, 3), {"stride": (2, 3)}, {"TILE_N": 128, "CLUSTER": 2, "MULTICAST": "left"}),
    "a-tap-a-batch": (WEIGHT, (24, 72, 2, 3), {"stride": (1, 2), "padding": (1, 1)}, {"TILE_N": 64, "SPLIT": 1}),
    "stem": (WEIGHT, (16, 3, 7, 7), {"stride": (2, 2), "padding": (3, 3)}, {"SPLIT": 2}),
    "patches": (WEIGHT, (16, 3, 4, 4), {"stride": (4, 4)}, {}),
    "depthwise": (WEIGHT, (104, 1, 7, 7), {"padding": (3, 3), "groups": 104}, {"VEC": 2, "RUN": 7}),
    "depthwise-strided": (
        WEIGHT,
        (7, 1, 2, 3),
        {"stride": (3, 2), "padding": (2, 1), "dilation": (2, 3), "groups": 7},
        {},
    ),
}


@slow
@pytest.mark.parametrize("name", KERNELS)
def test_a_gradients_kernel_is_exact(device, name):
    wanted, shape, given, knobs = KERNELS[name]
    settings = {"stride": (1, 1), "padding": (0, 0), "dilation": (1, 1), "groups": 1} | given
    *window, groups = settings.values()

    def gradient(dy, x, weight):
        mask = [wanted == at for at in range(3)]
        return torch.ops.aten.convolution_backward(dy, x, weight, None, *window, False, [0, 0], groups, mask)[wanted]

    x, weight, plans = exact((3, shape[1] * groups, 10, 12), device=device), exact(shape, device=device), []
    operands = exact(F.conv2d(x, weight, **settings).shape, device=device), x, weight
    torch.compiler.reset()
    with default_kernels(plans.append, lambda stage: nearest(stage, knobs)):
        got = torch.compile(gradient, backend="autotune")(*operands)
    assert makers(*plans) == ("matmul" if groups == 1 else "depthwise_gradient")
    assert torch.equal(got.cpu(), gradient(*(each.cpu().double() for each in operands)).bfloat16())


@slow
@pytest.mark.parametrize(("last", "groups", "stride"), [(LAST, 2, 1), (NCHW, 1, 2), (LAST, 16, 1)])
def test_a_step_under_autocast_with_a_batch_that_varies(device, last, groups, stride):
    def layer(x, weight, bias):
        with torch.autocast(device, torch.bfloat16):
            return F.conv2d(x, weight, bias, stride, 1, groups=groups)

    shapes = (3, 16, 6, 8), (16, 16 // groups, 3, 3), (16,)
    operands = [exact(shape, last and len(shape) > 1, device).float().requires_grad_() for shape in shapes]
    torch._dynamo.mark_dynamic(operands[0], 0)
    step = agreeing_step(layer, *operands, tolerance=2**-7)
    assert step.backward.tuned.graph.sizes and step.backward.library_ops == ["convolution_backward"] * (groups == 2)

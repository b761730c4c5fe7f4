"""The products and convolutions of a training step in half precision."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.helpers.harness import nearest
from tests.helpers.training import agreeing_step, outline, planned_step


def exact(*shape, device="cpu", dtype=torch.bfloat16):
    return (torch.randint(-8, 9, shape, device=device) / 8).to(dtype).requires_grad_()


def image(*shape, device="cpu"):
    return exact(*shape, device=device).detach().to(memory_format=torch.channels_last).requires_grad_()


def products(plan):
    return [stage for stage in plan.tuned.stages if stage.template == "matmul"]


@pytest.mark.parametrize(
    ("settings", "expected", "library"),
    [
        ({"kernel_size": 1}, ["matmul", "matmul"], []),
        ({"kernel_size": 3, "padding": 1}, ["conv2d", "convolution_backward"], []),
        ({"kernel_size": 3, "stride": 2}, ["convolution_backward"], ["convolution_backward"]),
        ({"kernel_size": 3, "groups": 64}, [], ["convolution_backward"]),
    ],
)
def test_a_convolutions_gradients_are_products(settings, expected, library):
    layer = nn.Conv2d(64, 64, **settings).to(torch.bfloat16, memory_format=torch.channels_last)
    plan = planned_step(layer, image(2, 64, 6, 6)).backward
    assert [name for stage in products(plan) for name in stage.op_names if name in expected] == expected
    assert outline(plan)[1] == library
    assert not any(stage.restrided for stage in plan.tuned.stages)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weight", "settings", "knobs"),
    [
        ((40, 128, 3, 2), {"padding": (1, 2), "dilation": (1, 2)}, {"TILE_N": 192, "SPLIT": 2}),
        ((72, 64, 3, 3), {"stride": (2, 3), "padding": 1}, {"TILE_N": 128, "CLUSTER": 2, "MULTICAST": "left"}),
        ((16, 8, 1, 1), {}, {}),
        ((32, 8, 3, 3), {"groups": 2}, {}),
    ],
)
def test_a_convolutions_gradients_are_eagers(device, weight, settings, knobs):
    x = image(3, weight[1] * settings.get("groups", 1), 7, 9, device=device)
    operands = x, image(*weight, device=device), exact(weight[0], device=device)

    def choose(stage):
        return nearest(stage, knobs) if "convolution_backward" in stage.op_names else None

    step = agreeing_step(lambda *given: F.conv2d(*given, **settings), *operands, tolerance=2**-7, choose=choose)
    assert not knobs or any("convolution_backward" in stage.op_names for stage in products(step.backward))

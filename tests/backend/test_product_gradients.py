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


def gated(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def test_a_gated_layer_is_nine_products_and_saves_two_of_their_results():
    step = planned_step(gated, exact(2, 20, 64), exact(72, 64), exact(72, 64), exact(1024, 72))
    assert [len(stage.outputs) for stage in step.forward.tuned.stages] == [1, 2, 1]
    assert [len(stage.outputs) for stage in step.backward.tuned.stages] == [3, 1, 1, 1, 1, 1]
    assert all(products(plan) == plan.tuned.stages and not plan.library_ops for plan in (step.forward, step.backward))
    assert sum(value.shape[-2:] in ((20, 72), (40, 72)) for value in step.forward.tuned.graph.outputs) == 2


@pytest.mark.slow
def test_a_gated_layers_gradients_are_eagers(device):
    shapes = (2, 20, 64), (72, 64), (72, 64), (1024, 72)
    step = agreeing_step(gated, *(exact(*shape, device=device) for shape in shapes), tolerance=2**-6)
    assert products(step.forward) and products(step.backward)


def test_autocasts_gradients_leave_their_products_in_float32():
    def layer(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            return F.linear(x, weight)

    plan = planned_step(layer, exact(40, 64, dtype=torch.float32), exact(72, 64, dtype=torch.float32)).backward
    assert [stage.output.dtype for stage in products(plan)] == ["float32"] * 2


@pytest.mark.slow
def test_both_products_read_one_padded_copy_of_an_odd_gradient(device):
    step = agreeing_step(F.linear, exact(2, 20, 24, device=device), exact(301, 24, device=device), tolerance=2**-7)
    assert [stage.inputs["left"].shape for stage in products(step.backward)] == [(2, 20, 320)] * 2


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
    assert step.backward.tuned.stages

"""Layers on channels_last tensors, which kernels take and give as they lie."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.helpers.layers import Layers

pytestmark = pytest.mark.usefixtures("plans")


def depthwise(channels, kernel, **keywords):
    return nn.Conv2d(channels, channels, kernel, groups=channels, **keywords)


def convnext(x, conv, norm):
    return norm(conv(x).permute(0, 2, 3, 1))


# Each with its input's shape, and the families of its stages.
CASES = {
    "convnext": (Layers(convnext, depthwise(24, 7, padding=3), nn.LayerNorm(24)), (2, 24, 9, 7), "window_nhwc"),
    "mobilenet": (
        Layers(lambda x, conv, norm: F.relu6(norm(conv(x))) + x, depthwise(8, 3, padding=1), nn.BatchNorm2d(8)),
        (2, 8, 6, 5),
        "window_nhwc",
    ),
    "same padding": (
        Layers(lambda x, conv: conv(F.pad(x, (1, 2, 1, 2))), depthwise(8, 5, stride=2)),
        (2, 8, 8, 8),
        "window_nhwc",
    ),
    "stem": (Layers(lambda x: F.max_pool2d(x.relu(), 3, 2, 1)), (1, 16, 10, 10), "window_nhwc"),
    "half of the channels": (Layers(lambda x: F.avg_pool2d(x[:, 8:], 2)), (2, 16, 4, 6), "window_nhwc"),
    "group norm": (
        Layers(lambda x, norm: F.max_pool2d(F.silu(norm(x.contiguous())), 2).mean((2, 3)), nn.GroupNorm(4, 16)),
        (2, 16, 4, 6),
        "reduce reduce window_nhwc reduce",
    ),
    "instance norm": (
        Layers(lambda x, norm: norm(x).relu() + x, nn.InstanceNorm2d(8, affine=True)),
        (2, 8, 4, 6),
        "reduce",
    ),
    "resizing": (
        Layers(lambda x: F.interpolate(x, (7, 9), mode="bilinear") + F.hardswish(F.interpolate(x, (7, 9)))),
        (2, 8, 4, 6),
        "pointwise",
    ),
    "squeeze and excitation": (
        Layers(lambda x, conv: x * conv(F.adaptive_avg_pool2d(x, 1)).sigmoid(), nn.Conv2d(8, 8, 1)),
        (2, 8, 4, 6),
        "reduce gemv pointwise",
    ),
    "reflection": (Layers(lambda x: F.pad(x, (1, 2, 1, 0), mode="reflect")), (2, 8, 4, 6), "pointwise"),
    "global maximum": (Layers(lambda x: F.adaptive_max_pool2d(x, 1)), (2, 8, 9, 9), "window_nhwc"),
}


def channels_last(each, device):
    return each.to(device, torch.bfloat16, memory_format=torch.channels_last)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_no_stage_copies(device, plans, launched, name):
    model, shape, families = CASES[name]
    model, x = channels_last(model.eval(), device), channels_last(torch.randn(shape), device)
    fast = torch.compile(model, backend="autotune")
    torch.testing.assert_close(fast(x), model(x), atol=2e-2, rtol=2e-2, check_stride=True)
    [plan] = plans
    assert [stage.template for stage in plan.tuned.stages] == families.split()
    assert all(step.is_view for step in plan.tuned.steps if step not in plan.tuned.stages)
    tensors = [value for stage in plan.tuned.stages for value in (*stage.inputs.values(), *stage.outputs.values())]
    assert all(value.is_contiguous for value in tensors) and all(map(launched.get, families.split()))


@torch.no_grad()
def test_a_batch_norm_in_training(device, plans, launched):
    model = channels_last(nn.Sequential(nn.BatchNorm2d(8), nn.ReLU()), device)
    reference, x = copy.deepcopy(model), channels_last(torch.randn(3, 8, 4, 5) + 1, device)
    fast = torch.compile(model, backend="autotune")
    torch.testing.assert_close(fast(x), reference(x), atol=2e-2, rtol=2e-2, check_stride=True)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert launched["reduce"] and not any(stage.restrided for stage in plans[0].tuned.stages)


@pytest.mark.slow
@torch.no_grad()
def test_a_view_of_a_norm_sees_the_strides_that_pytorch_gives_it(device, launched):
    def function(x):
        y = F.group_norm(x.contiguous(), 2).tanh()
        return y, y.view(len(y), -1).exp(), F.interpolate(x, scale_factor=2.0, mode="bilinear")

    fast = torch.compile(function, backend="autotune")
    x = torch.randn(2, 8, 3, 5, device=device).contiguous(memory_format=torch.channels_last)
    torch._dynamo.mark_dynamic(x, [0, 3])
    for each in (x, x.repeat(2, 1, 1, 2).contiguous(memory_format=torch.channels_last)):
        torch.testing.assert_close(fast(each), function(each), check_stride=True)
    assert launched["reduce"]

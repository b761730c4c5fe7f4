"""Layers on channels_last tensors, which kernels take and give as they lie."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

pytestmark = pytest.mark.usefixtures("plans")


class Layers(nn.Module):
    def __init__(self, forward, *layers):
        super().__init__()
        self.function, self.layers = forward, nn.ModuleList(layers)
        for name, tensor in self.state_dict().items():
            if tensor.dim() == 1:
                tensor.uniform_(0.5 if name.endswith("var") else -1, 1)

    def forward(self, x):
        return self.function(x, *self.layers)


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
    "global maximum": (Layers(lambda x: F.adaptive_max_pool2d(x, 1)), (2, 8, 9, 9), "window_nhwc"),
}


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_no_stage_copies(device, plans, launched, name):
    model, shape, families = CASES[name]
    layout = {"dtype": torch.bfloat16, "memory_format": torch.channels_last}
    model, x = model.eval().to(device, **layout), torch.randn(shape).to(device, **layout)
    fast = torch.compile(model, backend="autotune")
    torch.testing.assert_close(fast(x), model(x), atol=2e-2, rtol=2e-2, check_stride=True)
    [plan] = plans
    assert [stage.template for stage in plan.tuned.stages] == families.split()
    assert all(step.is_view for step in plan.tuned.steps if step not in plan.tuned.stages)
    tensors = [value for stage in plan.tuned.stages for value in (*stage.inputs.values(), *stage.outputs.values())]
    assert all(value.is_contiguous for value in tensors) and all(map(launched.get, families.split()))

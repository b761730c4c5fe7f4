"""Pieces of well-known models in bfloat16, each with the stages that it should take."""

import pytest
import torch
from torch.nn import functional as F

pytestmark = pytest.mark.usefixtures("plans")


def packed_gate(x, weights, bias):
    gate, values = F.linear(x, weights, bias).chunk(2, -1)
    return values * F.silu(gate)


def normed_rotary(x, cos, sin):
    y = F.rms_norm(x, [16]).transpose(1, 2)
    return y * cos + torch.cat([-y[..., 8:], y[..., :8]], -1) * sin


def tokens_of_sound(x, weights, positions):
    tokens = F.gelu(F.conv1d(x, weights, stride=2, padding=1)).permute(0, 2, 1) + positions
    return F.layer_norm(tokens, [16])


def mixed_tokens(x, hidden, weights, bias):
    return x + F.linear(hidden, weights, bias).transpose(1, 2)


def patches(x, weights, bias):
    return F.conv2d(x, weights, bias, stride=(2, 4)).flatten(2).transpose(1, 2).contiguous()


def relative_bias(q, k, table):
    """One head of keys for all, for which PyTorch has no fused kernel."""
    places = torch.arange(q.shape[2], device=q.device)
    bias = F.embedding((places[:, None] - places).sign() + 1, table).permute(2, 0, 1)[None]
    return F.scaled_dot_product_attention(q * 0.3, k, k, bias)


def scores_in_float32(q, k):
    return (q.float() @ k.float().mT).softmax(-1).to(q.dtype) @ k


def grouped_block(x, weights):
    return F.conv2d(x, weights, padding=1, groups=4).relu().mean((2, 3))


def activated_tokens(x, weights):
    image = x.transpose(1, 2).view(-1, 8, 3, 4)
    return F.gelu(F.conv2d(image, weights, padding=1, groups=8).flatten(2).transpose(1, 2))


CASES = {
    packed_gate: ([(2, 9, 16), (32, 16), (32,)], "matmul matmul"),
    normed_rotary: ([(2, 5, 3, 16), (5, 16), (5, 16)], "reduce"),
    tokens_of_sound: ([(2, 8, 20), (16, 8, 3), (10, 16)], "pointwise matmul reduce"),
    mixed_tokens: ([(2, 9, 16), (2, 16, 8), (9, 8), (9,)], "matmul"),
    patches: ([(2, 3, 8, 12), (8, 3, 2, 4), (8,)], "pointwise matmul"),
    relative_bias: ([(2, 3, 9, 16), (2, 1, 9, 16), (3, 3)], "pointwise pointwise attention"),
    scores_in_float32: ([(2, 2, 9, 16), (2, 2, 9, 16)], "attention"),
    grouped_block: ([(2, 16, 4, 5), (16, 4, 3, 3)], "pointwise pointwise grouped reduce"),
    activated_tokens: ([(2, 12, 8), (8, 1, 3, 3)], "window_nhwc"),
}


@pytest.mark.slow
@pytest.mark.parametrize("function", CASES)
@torch.no_grad()
def test_it_agrees_in_few_stages(device, plans, launched, function):
    shapes, families = CASES[function]
    inputs = [torch.randn(shape, device=device, dtype=torch.bfloat16) / 2 for shape in shapes]
    got = torch.compile(function, backend="autotune")(*inputs)
    torch.testing.assert_close(got, function(*inputs), atol=3e-2, rtol=2e-2, check_stride=True)
    [plan] = plans
    assert [stage.template for stage in plan.tuned.stages] == families.split()
    assert all(map(launched.get, families.split())) and not any(stage.restrided for stage in plan.tuned.stages)
    if function is relative_bias:
        _, bias, attention = plan.tuned.stages
        assert bias.output.shape == (3, 9, 9) and attention.dtype == "bfloat16"


@torch.no_grad()
def test_a_view_of_a_transposed_residual_sees_its_strides(device, plans, launched):
    def function(x, y):
        total = x.mT + y
        return F.layer_norm(total, [6]), total.mT.view(2, -1), total + 1

    x, y = torch.randn(2, 6, 5, device=device), torch.randn(2, 5, 6, device=device)
    torch.testing.assert_close(torch.compile(function, backend="autotune")(x, y), function(x, y), check_stride=True)
    assert launched["reduce"]

"""Attention in a compiled model, where PyTorch has chosen one of its own kernels, and the strides of the result."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from autotune.backend import ready, tuning
from autotune.codegen.live import live_text
from autotune.frontend.live.plan import LivePlan
from autotune.fusion.space import Target

pytestmark = pytest.mark.slow


@torch.no_grad()
def agrees(model, *inputs, tolerance=1e-4, **keywords):
    got, wanted = (each(*inputs, **keywords) for each in (torch.compile(model, backend="autotune"), model))
    torch.testing.assert_close(got, wanted, atol=tolerance, rtol=tolerance, check_stride=True, equal_nan=True)


def two_layers(x, lengths):
    """Both read one mask, which PyTorch's kernels want as numbers."""
    mask = torch.arange(x.shape[1], device=x.device) < lengths[:, None, None, None]
    q, k, v = x.permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(F.scaled_dot_product_attention(q, k, v, mask), k, v, mask)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)])
def test_nothing_is_copied_and_no_mask_is_stored(device, plans, launched, dtype, tolerance):
    x, lengths = torch.randn(2, 21, 3, 2, 16, device=device, dtype=dtype), torch.tensor([21, 6], device=device)
    agrees(two_layers, x, lengths, tolerance=tolerance)
    stages = plans[0].tuned.stages
    assert [(each.template, each.restrided) for each in stages] == [("attention", ())] * 2
    assert launched["attention"] and stages[0].parameters["shape"].mask == "indices"


def test_layers_that_stay_in_pytorch_each_make_the_mask(device, monkeypatch):
    def without_kernels(live, arguments, budget, key):
        plan = LivePlan.of(live, Target())
        assert any(stage.recomputed for stage in plan.tuned.stages)
        return ready.Ready(live_text(plan, []), {}, replayed=False)

    monkeypatch.setattr(tuning, "tune", without_kernels)
    agrees(two_layers, torch.randn(2, 21, 3, 2, 16, device=device), torch.tensor([21, 6], device=device))


@pytest.mark.parametrize("masks", ["", "src_key_padding_mask", "src_mask src_key_padding_mask"])
def test_an_encoder_layer_in_eval_is_written_out(device, plans, launched, masks):
    settings = {"activation": "gelu", "norm_first": True} if masks else {}
    layer = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True, **settings).to(device).eval()
    given = {
        "src_mask": torch.ones(9, 9, device=device).triu(1).bool(),
        "src_key_padding_mask": torch.arange(9, device=device) >= torch.tensor([[9], [4]], device=device),
    }
    agrees(layer, torch.randn(2, 9, 32, device=device), tolerance=1e-3, **{name: given[name] for name in masks.split()})
    assert launched["attention"] and not plans[0].library_ops


def test_a_fill_that_is_a_constant_tensor(device, plans, launched):
    def attend(x, mask):
        fill = torch.where(mask, torch.tensor(0.0, device=x.device), torch.finfo(x.dtype).min)
        return (x @ x.mT / 4 + fill).softmax(-1) @ x

    agrees(attend, torch.randn(2, 2, 21, 16, device=device), torch.rand(21, 21, device=device).tril(-1) > 0)
    assert launched["attention"]


def test_a_boolean_mask_as_cudnn_gets_it_hides_keys(device, plans, launched):
    """Its fill is finite, so a row that it hides wholly attends to all keys."""

    def attend(x, mask):
        fill = torch.scalar_tensor(-65504.0, dtype=x.dtype, device=x.device)
        return F.scaled_dot_product_attention(x, x, x, torch.where(mask, torch.zeros_like(fill), fill))

    x, mask = torch.randn(2, 2, 80, 16, device=device).bfloat16(), torch.ones(80, 80, device=device).tril(-1) > 0
    agrees(attend, x, mask, tolerance=3e-2)
    [stage] = plans[0].tuned.stages
    assert launched["attention"] and stage.parameters["shape"].fill_is_finite
    assert stage.parameters["scoring"].floor == "(-32768.0f)"  # half the fill: its tiles are skipped


@pytest.mark.parametrize("queries", [3, 80])
@torch.no_grad()
def test_attention_that_pytorch_writes_out_is_as_accurate_as_that(device, plans, launched, queries):
    """Weights that are rounded to bfloat16 would add some 40% to the error."""
    q, k, v = (torch.randn(size, device=device).bfloat16() for size in [(2, 4, queries, 32), *[(2, 1, 96, 32)] * 2])
    v[1, 0, 5, 7] = torch.inf

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, scale=0.05)

    with sdpa_kernel(SDPBackend.MATH):
        got, eager = torch.compile(attend, backend="autotune")(q, k, v), attend(q, k, v)
        exact = attend(q.float(), k.float(), v.float())
    assert launched["attention"] and torch.equal(got.isposinf(), eager.isposinf())
    assert (got - exact)[0].norm() < 1.05 * (eager - exact)[0].norm()

"""Attention in a training step: both passes against float32, with PyTorch's operators and written out."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from autotune.fusion.space import Target
from autotune.ir.graph import values_in
from autotune.kernels.families import space_of
from autotune.measure.gate.wide_attention import compute_exactly
from tests.helpers.training import agreeing_step, compiled_step, eager_step, outline, planned_step

pytestmark = pytest.mark.slow

TRANSPOSING = ("pointwise", "transpose", "clone")


def operands(heads, shared, queries, keys, size, dtype=torch.bfloat16, batches=1, value_size=None):
    """With the heads inside the rows, as a linear layer leaves them."""
    torch.manual_seed(0)
    shapes = (queries, heads, size), (keys, shared, size), (keys, shared, value_size or size)
    return [torch.randn(batches, *shape).to(dtype).requires_grad_() for shape in shapes]


def by_head(attend):
    return lambda *given: attend(*(each.transpose(1, 2) for each in given[:3]), *given[3:]).transpose(1, 2).contiguous()


def repeated(x, like):
    batches, heads, rows, size = x.shape
    return x[:, :, None].expand(batches, heads, like.shape[1] // heads, rows, size).reshape(batches, -1, rows, size)


@by_head
def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


@by_head
def plain(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, scale=0.1, enable_gqa=True)


@by_head
def documents(q, k, v, document):
    """As transformers trains a Llama. The queries of document 0 see no key."""
    at = torch.arange(q.shape[2], device=q.device)
    mask = (at <= at[:, None]) & (document[:, None, :, None] == document[:, None, None]) & (document[:, None, None] > 0)
    return F.scaled_dot_product_attention(q, repeated(k, q), repeated(v, q), mask)


def packed(qkv):
    q, k, v = (each.unflatten(2, (2, -1)) for each in qkv.chunk(3, 2))
    return causal(q, k, v)


def stacked(qkv):
    return F.scaled_dot_product_attention(*qkv.unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4).unbind())


@by_head
def soft_capped(q, k, v, mask):
    """As Gemma 2's eager attention."""
    scores = torch.tanh(q @ repeated(k, q).mT * 0.5 / 3) * 3 + mask
    return F.dropout(scores.softmax(-1, dtype=torch.float32).to(q.dtype), 0.0) @ repeated(v, q)


@by_head
def alibi_in_a_window(q, k, v, slopes):
    at = torch.arange(q.shape[2], device=q.device)
    distance = at[:, None] - at
    scores = torch.einsum("bhqd,bhkd->bhqk", q, k) / 4 - slopes[:, None, None] * distance
    return scores.masked_fill((distance < 0) | (distance > 40), -torch.inf).softmax(-1).to(v.dtype) @ v


@by_head
def clamped(q, k, v):
    return (q @ k.mT).mul(0.25).clamp(-100, 100).softmax(-1) @ v


def with_its_bias_in_the_product(q, k, v, bias):
    """As BLOOM and nn.MultiheadAttention."""
    return torch.baddbmm(bias, q, k.mT, beta=0.5).softmax(2).bmm(v)


def in_place(q, memory):
    scores = q @ memory.mT
    scores *= 0.25
    return scores.softmax(-1) @ memory


def left_padded(length, padding):
    """The queries in the padding see no key, and so weigh all alike."""
    hidden = torch.ones(length, length).triu(1).bool() | (torch.arange(length) < padding)
    return torch.zeros(length, length).masked_fill(hidden, torch.finfo(torch.bfloat16).min).bfloat16()


def check(model, inputs, device, knobs=None, *, dynamic=None):
    """Also that each pass is one stage. Only a transposed gradient of K, as `q @ k.mT` has it, takes a copy."""
    inputs = [each.detach().to(device).requires_grad_(each.requires_grad) for each in inputs]

    def choose(stage):
        if stage.template == "attention" and stage.parameters["shape"].summed_heads and knobs:
            [variant] = space_of(stage, Target(deterministic="SHARES" in knobs)).variants
            return next(variant.nearest(knobs))
        return None

    step = compiled_step(model, *inputs, choose=choose, dynamic=dynamic)
    exact = eager_step(model, *inputs, dtype=torch.float32)
    for got, wanted in zip(step.outputs + step.gradients, exact.outputs + exact.gradients, strict=True):
        assert (got.float() - wanted).norm() < 0.006 * wanted.norm()
        torch.testing.assert_close(got.float(), wanted, atol=0.02 * wanted.abs().max(), rtol=0)
    for plan in (step.forward, step.backward):
        stages, library = outline(plan)
        assert [stage[0] for stage in stages if stage[:3] != TRANSPOSING] == ["attention"], stages
        assert all(value.is_contiguous for stage in plan.tuned.stages for value in stage.inputs.values())
        assert not library and not any(stage.restrided for stage in plan.tuned.stages)
    return step


CASES = {
    "causal": (causal, operands(4, 2, 200, 200, 16), {"SECTION": 1}),
    "two-pieces": (plain, operands(1, 1, 130, 140, 72, torch.float16), {"ADDING": "threads"}),
    "two-stages": (causal, operands(2, 1, 200, 200, 8), {"KEYS_IN": "shared", "STAGES": 2, "TURNS": "no"}),
    "long-steps": (causal, operands(1, 1, 130, 260, 16, batches=2), {"ROWS": 128, "KEYS_IN": "shared"}),
    "wide-head": (causal, operands(1, 1, 70, 70, 256), {"SLICES": 2}),
    "in-order": (causal, operands(1, 1, 200, 200, 16), {"WARPGROUPS": 1, "SHARES": 2}),
    "documents": (documents, [*operands(2, 1, 200, 200, 16), torch.tensor([[1] * 140 + [2] * 60])], None),
    "packed": (packed, [torch.randn(2, 40, 96).bfloat16().requires_grad_()], None),
    "stacked": (stacked, [torch.randn(2, 40, 96).bfloat16().requires_grad_()], None),
    "alibi": (alibi_in_a_window, [*operands(2, 2, 200, 200, 16), torch.tensor([0.25, 0.0625]).bfloat16()], None),
    "clamped": (clamped, operands(2, 2, 30, 50, 16, value_size=24), None),
}


@pytest.mark.parametrize("model, inputs, knobs", CASES.values(), ids=CASES)
def test_gradients(model, inputs, knobs, device):
    check(model, inputs, device, knobs)


def test_a_query_that_sees_no_key_gets_what_pytorchs_operator_gives_it(device):
    inputs = [each.detach().to(device).requires_grad_() for each in operands(2, 1, 70, 70, 16)]
    step = agreeing_step(documents, *inputs, (torch.arange(70, device=device)[None] > 4).long(), tolerance=0.02)
    assert "attention" in {stage.template for stage in step.backward.tuned.stages}


def test_in_float32_pytorchs_backward_reads_our_log_sum_exp(device):
    inputs = [each.detach().to(device).requires_grad_() for each in operands(2, 2, 70, 70, 16, torch.float32)]
    step = agreeing_step(causal, *inputs, tolerance=1e-3)
    assert [stage.template for stage in step.forward.tuned.stages] == ["attention"] and not step.backward.tuned.stages


def test_written_out_attention_saves_no_scores_and_hidden_rows_count(device):
    mask = left_padded(150, 70)
    step = check(soft_capped, [*operands(4, 2, 150, 150, 16, batches=2), mask], device)
    saved = [value.shape for value in values_in(step.backward.live.graph.inputs)]
    assert [shape for shape in saved if shape[-2:] == (150, 150)] == [mask.shape]


@pytest.mark.parametrize("model, count", [(with_its_bias_in_the_product, 3), (in_place, 2)])
def test_other_spellings(model, count, device):
    inputs = [torch.randn(2, 24, 16, device=device).mul(0.5).bfloat16().requires_grad_() for _ in range(count)]
    step = agreeing_step(model, *inputs, *[torch.randn(24, 24).to(inputs[0])] * (count == 3), tolerance=0.02)
    assert {stage.template for stage in step.backward.tuned.stages} == {"attention", "pointwise"}


@pytest.mark.parametrize("model", [plain, clamped])
def test_keys_that_need_no_gradient(model, device):
    q, k, v = operands(2, 2, 30, 50, 16)
    check(model, [q, k.detach(), v], device)


@pytest.mark.parametrize("model", [causal, clamped])
def test_sizes_that_vary(model, device):
    q, k, v = operands(2, 2, 70, 70, 16, batches=3)
    step = check(lambda *given: model(*(each.unflatten(2, (2, 16)) for each in given)),
                 [each.flatten(2) for each in (q, k, v)], device, dynamic=True)  # fmt: skip
    assert step.backward.live.graph.sizes


def test_a_checkpoint_keeps_attention_whole(device):
    check(lambda *given: checkpoint(clamped, *given, use_reentrant=False), operands(2, 2, 30, 50, 16), device)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.01, 0.01)


LEFT_ALONE = {
    "a bias's gradient": lambda q, k, v: (q @ k.mT + q[..., :1]).softmax(-1) @ v,
    "dropout": lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.5) @ v,
    "weights that are returned": lambda q, k, v: (weights := (q @ k.mT).softmax(-1), weights @ v),
    "a score that no loop computes": lambda q, k, v: torch.special.i0(q @ k.mT).softmax(-1) @ v,
    "scores in float8": lambda q, k, v: (q @ k.mT).to(torch.float8_e5m2).to(v.dtype).softmax(-1) @ v,
    "a softmax over the queries": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "a gradient that is clipped": lambda q, k, v: Clipped.apply(q @ k.mT).softmax(-1) @ v,
}


@pytest.mark.parametrize("model", LEFT_ALONE.values(), ids=LEFT_ALONE)
def test_what_the_backward_cannot_take(model):
    step = planned_step(model, *(each.transpose(1, 2) for each in operands(2, 2, 32, 32, 16)))
    assert "attention" not in [stage.template for stage in step.backward.tuned.stages]


def test_deterministic_algorithms_get_only_ordered_sums():
    [stage] = planned_step(causal, *operands(2, 2, 300, 300, 64)).backward.tuned.stages
    space = space_of(stage, Target(deterministic=True))
    assert space.defaults() and 0 not in space.values("SHARES")
    assert not space.takes(space_of(stage, Target()).defaults()[0])


def test_the_gate_computes_half_precision_operators_as_the_host_does_in_float32():
    q, k, v = (each.detach().float().transpose(1, 2) for each in operands(4, 2, 20, 30, 16, batches=2))
    mask = torch.randn(2, 1, 20, 30).index_fill(2, torch.tensor(3), -torch.inf)
    given = {"query": q, "key": k, "value": v, "dropout_p": 0.0, "is_causal": True, "attn_mask": mask}
    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    saved = dict(zip(("out", "logsumexp"), forward(**given), strict=True), grad_out=torch.randn_like(q))
    for operator, arguments in {forward: given, backward: given | saved}.items():
        found = [torch.full_like(each, torch.nan) for each in operator(**arguments)]
        compute_exactly(operator, arguments, found)
        torch.testing.assert_close(found, list(operator(**arguments)))


@pytest.mark.parametrize("kind", ["cudnn", "flash", "efficient"])
def test_the_operators_of_a_gpu_are_one_stage_each_and_save_no_seeds(kind):
    """Only traced, which needs no GPU."""
    operator = getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention")
    options = () if kind == "flash" else (None, True)
    attend = by_head(lambda *given: operator(*given, *options, is_causal=True)[0])
    step = planned_step(attend, *operands(2, 2, 40, 40, 16, batches=2))
    for plan in (step.forward, step.backward):
        assert [stage.template for stage in plan.tuned.stages] == ["attention"] and not plan.library_ops
    assert {value.dtype for value in values_in(step.backward.live.graph.inputs)} == {"bfloat16", "float32"}

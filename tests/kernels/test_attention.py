"""From a graph to an attention kernel: what is recognised, what is not, and the generated scores and masks."""

import math
from dataclasses import replace

import pytest
import torch

from autotune.codegen.cuda import Candidate
from autotune.fusion.stage import Stage
from tests.helpers.harness import Export, autotune, nearest, outline, passes_the_audit, problem_of, stage_of

LENGTH = 70
SMALL_TILES = {"VARIANT": "mma", "WARPS": 1, "KEYS": 16, "SPLIT": 1}
SDPA = "F.scaled_dot_product_attention"
QKV = f"*torch.randn(3, 2, 2, {LENGTH}, 16)"
GROUPED = f"torch.randn(2, 4, {LENGTH}, 16), torch.randn(2, 2, 37, 16), torch.randn(2, 2, 37, 24)"
POSITIONS = f"j = torch.arange({LENGTH}, device=q.device)\ni = j[:, None]\n"
PADDING = f"(torch.arange({LENGTH}) < torch.tensor([[29], [0]]))[:, None, None]"  # the second row has no key
LOWEST = "torch.finfo(q.dtype).min"


def attention(forward, extra=None, inputs=QKV, dtype=None):
    """A problem of q, k, v and perhaps `extra`. `s` stands for the scaled product, `i` and `j` for query and key."""
    names = compile(forward.replace("return ", ""), "", "exec").co_names
    head = POSITIONS * ("i" in names or "j" in names) + "s = q @ k.mT / 4\n" * ("s" in names)
    forward = head + (forward if "return" in forward else f"return {forward}")
    problem = problem_of(forward, f"{inputs}, {extra or ''}", parameters="q, k, v" + ", extra" * bool(extra))
    return replace(problem, dtype=dtype) if dtype else problem


def softmax_of(score):
    return f"({score}).softmax(-1) @ v"


def alone(problem, device, **knobs):
    """The export of a problem that is one attention, with no other work."""
    export = Export(problem, device, family="attention", **SMALL_TILES | knobs)
    assert all(isinstance(step, Stage) for step in export.plan.tuned.steps)
    return export


REPEATED = "k, v = (t[:, :, None].expand(-1, 2, 2, 37, -1).reshape(-1, 4, 37, t.shape[-1]) for t in (k, v))\n"
BY_GROUP = "torch.einsum('bhgqd,bhkd->bhgqk', q.view(-1, 2, 2, 70, 16), k).softmax(-1)"
GROUPS = {
    "enable_gqa": (f"{SDPA}(q, k, v, is_causal=True, scale=0.3, enable_gqa=True).transpose(1, 2).flatten(2)", 2),
    "repeat_kv": (f"{REPEATED}return {SDPA}(q, k, v)", 2),
    "repeat_interleave": ("(q @ k.repeat_interleave(2, 1).mT).softmax(-1) @ v.repeat_interleave(2, 1)", 2),
    "einsum": (f"torch.einsum('bhgqk,bhkd->bqhgd', {BY_GROUP}, v)", 2),
    "multi-query": ("(q * 0.3 @ k[:, :1].mT).softmax(-1) @ v[:, 1:]", 4),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", GROUPS)
def test_heads_share_keys_and_values_with_no_copy(device, name):
    forward, group = GROUPS[name]
    export = alone(attention(forward, inputs=GROUPED), device)
    assert export.candidates[0].stage.parameters["shape"].group == group
    export.agrees()


SPELLINGS = {
    "transposed": "(v.mT @ (k @ q.mT).softmax(-2)).mT.contiguous()",
    "bmm": "torch.baddbmm(j * 0.1, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.3).softmax(2).bmm(v.flatten(0, 1))",
    "less the largest": "F.dropout((s - s.amax(-1, keepdim=True).detach()).softmax(-1), 0.1, False) @ v",
    "exponentials": "(e := (s - s.max(-1, keepdim=True).values).exp()) / e.sum(-1, keepdim=True) @ v",
    "reshaped scores": softmax_of("(s.view(-1, 70, 70) + (j - i).abs() * -0.1).view_as(s)"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_it_is_found_however_it_is_spelled(device, name):
    alone(attention(SPELLINGS[name]), device).agrees()


BIASES = {
    "a soft cap": ("3 * (s / 3).tanh()", None),
    "ALiBi": ("s + extra[0, :, None, None] * (j - i)", "torch.rand(2, 2) / 8"),
    "a table by distance": ("s + extra[0][:, i - j]", "torch.randn(2, 2, 99)"),  # negative rows count from the end
    "an embedding": ("s + F.embedding((i - j).clamp(-4, 4) + 4, extra[0]).permute(2, 0, 1)", "torch.randn(2, 9, 2)"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BIASES)
def test_a_bias_is_computed_for_each_score(device, name):
    score, extra = BIASES[name]
    alone(attention(softmax_of(f"({score}).masked_fill(j > i, -math.inf)"), extra), device).agrees()


@pytest.mark.slow
def test_a_row_that_may_not_exist_is_looked_up_by_a_stage_that_checks_it():
    export = Export(attention(softmax_of("s + extra[0][i - j + 69]"), "torch.randn(2, 138)"), "cpu")
    assert [stage.template for stage in export.plan.tuned.stages][-2:] == ["pointwise", "attention"]
    with pytest.raises(IndexError):
        export.run()


ONES = f"torch.ones({LENGTH}, {LENGTH}, device=q.device)"
# Each hides the last 22 keys from the first 16 queries of the first batch.
MASKS = {
    "is_causal": (f"{SDPA}(q, k, v, is_causal=True)", None, "indices"),
    "a window": (softmax_of("s.masked_fill((j > i) | (i - j >= 20), -math.inf)"), None, "indices"),
    "a band": (softmax_of(f"s.masked_fill((i - j).abs() > 20, {LOWEST})"), None, "indices"),
    "blocks": (softmax_of("torch.where(i // 24 == j // 24, s, -1e4)"), None, "indices"),
    "triu": (f"{SDPA}(q, k, v, ({ONES} * -math.inf).triu(1))", None, "indices"),
    "tril": (softmax_of(f"s - (1 - {ONES}.tril()) * 1e9"), None, "indices"),
    "lengths": (f"{SDPA}(q, k, v, j < extra[:, None, None, None])", "torch.tensor([29, 70])", "indices"),
    "a tril tensor": (
        softmax_of("s.masked_fill(extra[:, None] == 0, -math.inf)"),
        "torch.ones(2, 70, 70).tril()",
        "tensor",
    ),
    "no softmax": ("s.masked_fill(j > i, -math.inf).relu() / 8 @ v", None, "indices"),
    "a factor": ("s * extra[:, None] @ v", "torch.rand(2, 70, 70).tril() / 8", "tensor"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MASKS)
@torch.no_grad()
def test_hidden_tiles_are_not_read(device, name):
    forward, extra, kind = MASKS[name]
    export = alone(attention(forward, extra), device)
    assert export.candidates[0].stage.parameters["shape"].mask == kind
    export.agrees()
    wanted = export.model(*export.inputs)[0, :, :16]
    export.inputs[2][0, :, 48:] = math.nan
    torch.testing.assert_close(export.run()[0, :, :16], wanted, atol=1e-4, rtol=1e-4)


EMPTY_ROWS = {
    "NaN": (softmax_of("s.masked_fill(~(extra & (j <= i)), -math.inf)"), PADDING, lambda v: v * math.nan),
    "zeros": (f"{SDPA}(q, k, v, extra)", PADDING, lambda v: v * 0),
    "the mean": (softmax_of(f"s + (1 - extra) * {LOWEST}"), f"{PADDING}.float()", lambda v: v.mean(1, keepdim=True)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EMPTY_ROWS)
@torch.no_grad()
def test_a_mask_counts_on_every_call_and_a_row_with_no_key_is_the_models(device, name):
    forward, extra, of_values = EMPTY_ROWS[name]
    export = alone(attention(forward, extra), device)
    *_, values, mask = export.inputs
    wanted = of_values(values[1]).expand_as(values[1])
    torch.testing.assert_close(export.run()[1], wanted, atol=1e-4, rtol=1e-4, equal_nan=True)
    export.agrees()
    mask.copy_(mask.flip(0, 3))
    export.agrees()


def test_an_additive_mask_may_hold_any_numbers(device):
    mask = "torch.randn(2, 1, 70, 70).tril(20).masked_fill(torch.arange(70) < 16, -1e4)"
    alone(attention(f"{SDPA}(q, k, v, extra)", mask), device).agrees(tolerance=2e-3)


@pytest.mark.parametrize("is_returned", [False, True])
def test_each_layer_recomputes_a_shared_mask(device, is_returned):
    forward = f"m = j <= i\nreturn {SDPA}({SDPA}(q, k, v, m), k, v, m)" + ", m" * is_returned
    export = Export(attention(forward), device, family="attention" + " pointwise" * is_returned, **SMALL_TILES)
    *_, first, second = export.plan.tuned.stages
    assert first.key == second.key and first.parameters["shape"].mask == "indices"
    export.agrees()


@pytest.mark.slow
def test_what_a_recomputed_mask_reads_stays_in_memory(device):
    forward = f"kept = extra.sin()\nm = kept > 0\nreturn {SDPA}(q, k, v, m), m & (kept < 0.5)"
    export = Export(attention(forward, "torch.randn(2, 1, 1, 70)"), device, family="attention pointwise", **SMALL_TILES)
    export.agrees()


@pytest.mark.slow
def test_a_mask_is_not_recomputed_after_a_write_to_what_it_reads(device):
    forward = f"m = j < extra[:, None, None, None]\nextra.add_(9)\nreturn {SDPA}(q, k, v, m)"
    problem = attention(forward, "torch.tensor([5, 30])")
    Export(problem, device, family="attention pointwise", library="add", **SMALL_TILES).agrees()


def test_lengths_may_be_known_only_at_run_time(device):
    inputs = "torch.randn(2, 2, torch.randint(66, 90, ()), 16), *torch.randn(2, 2, 2, torch.randint(20, 90, ()), 16)"
    forward = f"""i, j = (torch.arange(t.shape[2], device=q.device) for t in (q, k))
return {SDPA}(q, k, v, j <= i[:, None] + k.shape[2] - q.shape[2])"""
    export = alone(problem_of(forward, inputs, parameters="q, k, v"), device)
    for queries, keys in ((2, 131), (131, 2), (47, 47)):
        export.agrees(torch.randn(3, 2, queries, 16, device=device), *torch.randn(2, 3, 2, keys, 16, device=device))


LAYERS = {
    "its weights unused": ("self.f(x, x, x)[0]", "nn.MultiheadAttention(32, 2)", "70, 2, 32"),
    "masked": (
        "self.f(x, x, x, key_padding_mask=x[..., 0] > 1, attn_mask=x.new_ones(70, 70).triu(9) > 0)[0]",
        "nn.MultiheadAttention(32, 2, batch_first=True)",
        "2, 70, 32",
    ),
    "cross-attention": (
        "self.f(x, x[:9], x[9:18], need_weights=False)[0]",
        "nn.MultiheadAttention(32, 2)",
        "70, 2, 32",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_multihead_attention_is_its_projections_and_one_kernel(device, name):
    forward, layer, shape = LAYERS[name]
    problem = problem_of(forward, f"torch.randn({shape})", f"self.f = {layer}")
    Export(problem, device, lambda stage: nearest(stage, {}), family="attention matmul").agrees()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("scores", ["rounded", "float32"])
def test_half_precision_passes_the_audit_with_and_without_the_models_roundings(device, dtype, scores):
    score = f"3 * (s / 3).tanh() + (1 - extra.to(q.dtype)) * {LOWEST}"
    forward = f"({score}).softmax(-1, dtype=torch.float32).to(q.dtype) @ v"
    export = alone(attention(forward, PADDING, dtype=dtype), device, SCORES=scores)
    export.agrees(tolerance=1e-2)
    passes_the_audit(export)


def test_large_scores_are_rounded_as_the_model_rounds_them(device):
    export = alone(attention(softmax_of("q @ k.mT * 3"), dtype="bfloat16"), device)
    assert export.candidates[0].config["SCORES"] == "rounded"
    export.inputs = [(each * 8).round() / 8 for each in export.inputs]  # so that the sums are exact in any order
    export.agrees(tolerance=2e-2)


def test_a_soft_cap_costs_a_product_and_a_tanh():
    stage = stage_of(
        attention(softmax_of("(30 * (s / 30).tanh()).masked_fill(j > i, -1e9)"), dtype="bfloat16"), "attention"
    )
    scores = stage.parameters["scoring"].scores["float32"]
    assert (len(scores.unmasked.lines), scores.scale, stage.parameters["shape"].fill_is_finite) == (2, "30.0f", False)
    assert "rough_tanh(t" in Candidate("it", stage, nearest(stage, {"SCORES": "float32"})).body


NO_ATTENTION = {
    "the weights are returned": "p = s.softmax(-1)\nreturn p @ v, p",
    "the scores are returned": "return s.softmax(-1) @ v, s",
    "a log-sum-exp over the queries": "return s.softmax(-1) @ v, s.logsumexp(-2)",
    "a log-sum-exp that is read at once": "return s.logsumexp(-1).sort().values, s.softmax(-1) @ v",
    "a softmax over the queries": "s.softmax(-2) @ v",
    "a softmax over a part of the keys": "s.unflatten(-1, (7, 10)).softmax(-1).flatten(-2) @ v",
    "a softmax over more than the keys": "s.softmax(-1)[..., :64] @ v[:, :, :64]",
    "two scores meet": softmax_of("s + s.mT"),
    "a column of scores": softmax_of("s + s[..., :1]"),
    "the largest of a column": softmax_of("s - s.amax(-2, keepdim=True)"),
    "the index of the largest": softmax_of("s - s.max(-1, keepdim=True).indices"),
    "exponentials that overflow": "(e := s.exp()) / e.sum(-1, keepdim=True) @ v",
    "work after the softmax": "s.softmax(-1).square() @ v",
    "weights in a narrower type": "s.softmax(-1).half().float() @ v",
    "dropout": "F.dropout(s.softmax(-1), 0.1) @ v",
    "dropout inside": f"{SDPA}(q, k, v, dropout_p=0.1)",
    "a head size of 12": f"{SDPA}(q[..., :12], k[..., :12], v)",
    "two layers": "(q @ k[0, 0].T).relu() @ v[0, 0]",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NO_ATTENTION)
def test_what_is_not_quite_attention_is_left_to_others(name):
    stages, library = outline(attention(NO_ATTENTION[name]))
    assert "attention" not in [stage[0] for stage in stages] and (stages or library)


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["k.repeat(1, 2, 1, 1)", "F.pad(k, (1, 1)).repeat_interleave(2, 1)[..., 1:-1]"])
def test_an_operand_that_has_no_aligned_strides_is_copied_first(device, keys):
    export = Export(attention(f"(q @ {keys}.mT / 4).softmax(-1) @ v.repeat_interleave(2, 1)", inputs=GROUPED), device)
    assert export.plan.tuned.stages[-1].template == "attention"
    export.agrees()


@pytest.mark.slow
def test_without_split_products_other_families_take_it(tmp_path):
    (tmp_path / "p.py").write_text(attention(softmax_of("s"), inputs="*torch.randn(3, 1, 9, 16)").text)
    report = autotune("search", "p.py", "--trials", 1, "--no-split", "--device", "cpu", cwd=tmp_path)
    assert {stage["name"].partition("_")[0] for stage in report["stages"]} == {"matmul", "reduce"}


def test_a_layer_recomputes_only_so_much_of_a_long_mask():
    forward = f"m = j - i\nfor _ in range(150):\n    m = m + 1\nreturn {SDPA}(q, k, v, m > 0)"
    stages, library = outline(attention(forward))
    assert ([stage[0] for stage in stages], library) == (["pointwise", "attention"], [])

"""Each attention kernel against float64, on the masks, shapes and values that take it down paths of its own."""

from dataclasses import replace

import pytest
import torch

from autotune.kernels.families import launches_of
from tests.helpers.harness import Export, nearest, problem_of

SDPA = "F.scaled_dot_product_attention"
TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1.5e-2}
# Small tiles, so that short sequences have several, and every ring wraps around.
WGMMA = {"VARIANT": "wgmma", "WARPGROUPS": 2, "KEYS": 32, "STAGES": 2}
MMA = {"VARIANT": "mma", "WARPS": 2, "KEYS": 32, "SPLIT": 1}
DECODE = {"VARIANT": "decode", "KEYS": 16, "SPLIT": 4, "MERGE": "cluster"}
WIDE = {"VARIANT": "wide", "KEYS": 128, "COLUMNS": 128, "STAGES": 2}


def attention(forward, dtype, q, k, value_size=None, mask=None):
    shapes = q, k, (*k[:-1], value_size or k[-1])
    inputs = [f"torch.randn{shape}" for shape in shapes] + [mask] * bool(mask)
    return replace(problem_of(forward, ", ".join(inputs), parameters="q, k, v" + ", mask" * bool(mask)), dtype=dtype)


def export_of(problem, device, knobs):
    return Export(problem, device, family="attention", **knobs)


@torch.no_grad()
def check(export, *inputs, wanted=None):
    inputs = inputs or export.inputs
    if wanted is None:
        wanted = export.model(*(each.double() if each.is_floating_point() else each for each in inputs))
    tolerance = TOLERANCES[str(inputs[0].dtype).removeprefix("torch.")]
    torch.testing.assert_close(
        export.run(*inputs).double(), wanted.double(), atol=tolerance, rtol=tolerance, equal_nan=True
    )


CAUSAL = f"{SDPA}(q, k, v, is_causal=True, enable_gqa=True)"
PLAIN = f"{SDPA}(q, k, v, enable_gqa=True)"
NO_SOFTMAX = "(q @ k.mT * 0.05).relu().tril() @ v"
CASES = {
    "wgmma-causal": (attention(CAUSAL, "bfloat16", (1, 4, 150, 72), (1, 2, 150, 72)), WGMMA | {"SECTION": 2}),
    "wgmma-three-consumers": (
        attention(PLAIN, "float16", (2, 2, 200, 16), (2, 2, 70, 16), 40),
        WGMMA | {"WARPGROUPS": 3, "QUERIES": "registers", "RESCALING": "always"},
    ),
    "wgmma-one-tile-a-task": (
        attention(PLAIN, "bfloat16", (7, 1, 70, 32), (7, 1, 37, 32)),
        WGMMA | {"WARPGROUPS": 1, "KEYS": 48, "QUERIES": "shared_once"},
    ),
    "wgmma-cluster": (attention(CAUSAL, "bfloat16", (1, 2, 270, 16), (1, 1, 270, 16)), WGMMA | {"CLUSTER": 2}),
    "wgmma-split": (attention(CAUSAL, "float32", (1, 2, 140, 40), (1, 2, 140, 40)), WGMMA | {"QUERIES": "registers"}),
    "wgmma-split-cluster": (
        attention(PLAIN, "float32", (1, 4, 80, 16), (1, 4, 50, 16), 72),
        WGMMA | {"WARPGROUPS": 1, "QUERIES": "shared", "CLUSTER": 2},
    ),
    "wgmma-no-softmax": (attention(NO_SOFTMAX, "float32", (1, 2, 140, 16), (1, 2, 140, 16)), WGMMA | {"TURNS": "no"}),
    "mma-causal": (attention(CAUSAL, "bfloat16", (1, 4, 75, 72), (1, 2, 75, 72)), MMA | {"STAGES": 3}),
    "mma-split": (attention(PLAIN, "float32", (1, 2, 70, 40), (1, 2, 90, 40), 24), MMA | {"QUERIES": "shared"}),
    "mma-widest": (attention(PLAIN, "float16", (1, 1, 65, 256), (1, 1, 40, 256)), MMA),
    "mma-no-softmax": (attention(NO_SOFTMAX, "float32", (1, 2, 70, 16), (1, 2, 70, 16)), MMA | {"SPLIT": 2}),
    "decode-grouped": (attention(PLAIN, "bfloat16", (2, 6, 1, 64), (2, 2, 150, 64)), DECODE),
    "decode-causal": (
        attention(CAUSAL, "float32", (1, 6, 7, 24), (1, 2, 300, 24)),
        DECODE | {"WARPS": 1, "SPLIT": 16, "MERGE": "launch"},
    ),
    "wide-split": (attention(CAUSAL, "float32", (1, 2, 40, 264), (1, 1, 140, 264), 136), WIDE),
    "wide-half": (attention(PLAIN, "bfloat16", (1, 2, 130, 24), (1, 2, 70, 24), 264), WIDE),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_variant_agrees_with_float64(name, device):
    problem, knobs = CASES[name]
    check(export_of(problem, device, knobs))


def masked(forward, knobs, dtype="float32"):
    """A problem, and a mask for it that hides whole tiles, parts of tiles, one row, and a task's every row."""
    queries = 2 if knobs is DECODE else 140
    shapes = (2, 1, queries, 16), (2, 1, 100, 16)
    mask = torch.ones(2, 1, queries, 100, dtype=torch.bool)
    mask[..., 32:64], mask[0, ..., 70::3], mask[0, 0, 1], mask[1, 0, :128] = False, False, False, False
    return attention(forward, dtype, *shapes, mask=f"torch.rand{tuple(mask.shape)} > 0.5"), mask


SKIPPING = pytest.mark.parametrize("knobs", [WGMMA, MMA, DECODE], ids=lambda knobs: knobs["VARIANT"])


@pytest.mark.slow
@SKIPPING
def test_tiles_that_a_tensor_hides_are_not_read(knobs, device):
    problem, mask = masked(f"{SDPA}(q, k, v, mask.bool())", knobs, "bfloat16")
    export = export_of(problem, device, knobs)
    q, k, v, like = export.inputs
    check(export)
    wanted = export.model(q.double(), k.double(), v.double(), mask.to(like))
    assert not wanted[0, 0, 1].any()
    k[:, :, 32:64] = v[:, :, 32:64] = torch.nan
    check(export, q, k, v, mask.to(like), wanted=wanted)


@pytest.mark.slow
@pytest.mark.parametrize("knobs", [WGMMA, MMA], ids=["wgmma", "mma"])
def test_a_padding_mask_over_many_keys_is_packed_into_bits(knobs, device):
    mask = "(torch.arange(1100) < torch.tensor([[77], [45]]))[:, None, None]"
    problem = attention(f"{SDPA}(q, k, v, mask.bool())", "bfloat16", (2, 1, 70, 16), (2, 1, 1100, 16), mask=mask)
    check(export := export_of(problem, device, knobs))
    assert launches_of(export.plan.tuned.stages[0], nearest(export.plan.tuned.stages[0], knobs)) == 2


@pytest.mark.slow
@SKIPPING
def test_a_row_that_a_finite_fill_hides_attends_to_all_keys(knobs, device):
    problem, mask = masked("(q @ k.mT).masked_fill(mask == 0, torch.finfo(torch.float32).min).softmax(-1) @ v", knobs)
    export = export_of(problem, device, knobs)
    q, k, v, like = export.inputs
    check(export, q / 4, k, v, mask.to(like))


@pytest.mark.slow
@SKIPPING
def test_the_log_sum_exp_is_kept_for_a_backward(knobs, device):
    scores = "s = (q @ k.mT / 4).masked_fill(mask == 0, -torch.inf)\n"
    results = "s.logsumexp(-1), s.softmax(-1) @ v" if knobs is MMA else "s.softmax(-1) @ v, s.logsumexp(-1, True)"
    problem, mask = masked(f"{scores}return {results}", knobs)
    export = export_of(problem, device, knobs)
    assert len(export.plan.tuned.steps) == 1
    *tensors, like = export.inputs
    with torch.no_grad():
        got, wanted = (each(*tensors, mask.to(like)) for each in (export.run, export.model))
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4, equal_nan=True)


def test_large_scores_and_values_that_are_not_finite(device):
    shapes = (1, 1, 70, 16), (1, 1, 100, 16)
    export = export_of(attention("(q @ k.mT).tril(-1).softmax(-1) @ v", "float32", *shapes), device, WGMMA)
    q, k, v = export.inputs
    rising = torch.arange(100, device=device)[:, None] * torch.ones_like(k)
    check(export, q.round() * 64, rising, v)
    q[0, 0, 5, 3], v[0, 0, 50, 7] = torch.nan, torch.inf
    check(export, q / 4, k, v)


@pytest.mark.slow
@pytest.mark.parametrize("knobs", [WGMMA | {"WARPGROUPS": 1, "KEYS": 64}, WIDE], ids=["wgmma", "wide"])
def test_a_long_sum_in_float32_does_not_drift(knobs, device):
    """The tensor cores truncate. Summed there alone, 4,096 values are several times further off than this allows."""
    size = 264 if knobs is WIDE else 16
    export = export_of(attention(PLAIN, "float32", (1, 1, 8, 16), (1, 1, 4096, 16), size), device, knobs)
    q, k, v = export.inputs
    with torch.no_grad():
        assert (export.run(q / 8, k, torch.full_like(v, 1.3)) / 1.3 - 1).abs().max() < 1e-5

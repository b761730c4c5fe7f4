"""Half-precision products of few rows, with their norm, siblings and epilogues."""

from dataclasses import replace

import pytest
import torch

from tests.helpers.harness import Export, outline, passes_the_audit, plan_of, problem_of, stage_of

ROTARY = """q = self.f(x).view(-1, 3, 2, 16).transpose(1, 2)
return (q * self.cos + torch.cat((-q[..., 8:], q[..., :8]), -1) * self.sin).contiguous()"""
INTERLEAVED = """a, b = self.f(x).view(-1, 2, 8, 2).unbind(-1)
return torch.stack((a * self.cos - b * self.sin, b * self.cos + a * self.sin), -1)"""


def angles(shape):
    return f"self.cos, self.sin = (nn.Parameter(torch.randn({shape})) for _ in range(2))"


def linears(depth, *widths, bias=True):
    names = ", ".join(f"self.{name}" for name in "fgh"[: len(widths)])
    return f"{names} = " + ", ".join(f"nn.Linear({depth}, {width}, {bias})" for width in widths)


def half(forward, shape, layers, dtype="bfloat16"):
    return replace(problem_of(forward, f"torch.randn({shape})", layers), dtype=dtype)


# Each is one launch. No size is a multiple of what a block takes, and blocks have several tiles and batches.
FUSED = {
    "odd-width": (half("self.f(x).relu()", "1, 1096", linears(1096, 283)), {"PAIRS": 1, "BLOCKS": 132, "UNROLL": 1}),
    "residual": (half("self.f(x) + x", "11, 136", linears(136, 136), "float16"), {"ROWS_IN": "global", "UNROLL": 1}),
    "swiglu": (
        half(
            "y = self.norm(x)\nreturn F.silu(self.f(y)) * self.g(y)",
            "2, 2600",
            linears(2600, 19, 19, bias=False) + "; self.norm = nn.RMSNorm(2600)",
        ),
        {"PAIRS": 2, "THREADS": 128},
    ),
    "siblings": (
        half(
            "y = self.norm(x + 9)\nreturn self.f(y), self.g(y).float(), F.glu(self.h(y))",
            "7, 72",
            linears(72, 10, 22, 14) + "; self.norm = nn.LayerNorm(72)",
        ),
        {"PAIRS": 4},
    ),
    "rotary": (half(ROTARY, "2, 3, 40", f"{linears(40, 32)}; {angles('3, 16')}"), {}),
    "interleaved": (half(INTERLEAVED, "3, 40", f"{linears(40, 32)}; {angles(8)}"), {}),
    "views": (half("x[:, -1, ::2] @ self.f.weight[2:, 8:].T", "3, 2, 48", linears(32, 9, bias=False)), {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FUSED)
def test_one_launch_is_as_accurate_as_pytorch(device, name):
    problem, knobs = FUSED[name]
    export = Export(problem, device, family="gemv", **knobs)
    assert len(export.plan.tuned.stages) == 1
    passes_the_audit(export)
    [x] = export.inputs
    for rows in (1, 37):
        export.agrees(torch.randn(rows, *x.shape[1:]).to(x), tolerance=4e-2)


def test_an_infinity_stays_in_its_row_and_its_column(device):
    problem, knobs = FUSED["residual"]
    export = Export(problem, device, family="gemv", **knobs)
    export.inputs[0][4, -1] = torch.inf
    for model in (export.model, export.ours):
        model.f.weight.data[7, 0] = torch.nan
    export.agrees(tolerance=4e-2)


@pytest.mark.parametrize(
    "problem",
    [
        half("self.f(x)", "17, 64", linears(64, 8)),
        half("self.f(x)", "2, 60", linears(60, 8)),
        half("x @ self.f.weight", "2, 8", linears(64, 8)),
        half("self.f(x)", "2, 64", linears(64, 8), "float32"),
    ],
    ids=["rows", "depth", "weights-across-k", "float32"],
)
def test_other_products_are_left_to_matmul(problem):
    stage_of(problem, "matmul")


@pytest.mark.parametrize(
    ("forward", "stages"),
    [
        ("y = F.rms_norm(x, [16])\nreturn self.f(y) + y", [("reduce", "rms_norm"), ("gemv", "linear", "add")]),
        ("self.f(F.rms_norm(x, [16]).softmax(-1))", [("reduce", "rms_norm", "softmax"), ("gemv", "linear")]),
        ("self.f(x.softmax(0))", [("reduce", "softmax"), ("gemv", "linear")]),
        ("self.f(x).flip(0) * 2", [("gemv", "linear"), ("pointwise", "flip", "mul")]),
        ("self.f(x).repeat(1, 2)", [("gemv", "linear"), ("pointwise", "repeat")]),
        ("self.f(x) * self.g(x) + self.h(x)", [("gemv", "linear", "linear", "mul", "linear"), ("pointwise", "add")]),
    ],
    ids=["shared-norm", "two-passes", "norm-across-rows", "other-row", "weights-twice", "three-sums"],
)
def test_what_does_not_fit_is_a_stage_of_its_own(forward, stages):
    assert outline(half(forward, "2, 16", linears(16, 16, 16, 16))) == (stages, [])


def test_a_product_whose_weights_come_from_its_sibling_waits_for_it():
    problem = half("F.linear(x, self.f(x).view(-1, 16)[:2])", "2, 16", linears(16, 32))
    assert [stage.op_names.count("linear") for stage in plan_of(problem).tuned.stages] == [1, 1]


def test_a_norm_that_does_not_fit_in_shared_memory_stays_outside():
    problem = half("self.f(F.rms_norm(x, [8192]))", "16, 8192", linears(8192, 2))
    assert outline(problem) == ([("reduce", "rms_norm"), ("gemv", "linear")], [])

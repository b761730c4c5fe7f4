"""Products in half precision: their pipeline on awkward shapes, siblings, and the windows of images."""

from dataclasses import replace
from itertools import cycle

import pytest
import torch

from autotune.fusion.space import Target
from autotune.kernels.families import space_of
from tests.helpers.harness import Export, outline, plan_of, problem_of, stage_of

WGMMA, MMA = {"VARIANT": "wgmma", "SPLIT": 1}, {"VARIANT": "mma", "SPLIT": 1}
LEFT = {"CLUSTER": 2, "MULTICAST": "left"}
SIBLINGS = (
    "q, k, v = F.linear(x, self.q), F.linear(x, self.k), F.linear(x, self.v, y[0, :40])\n"
    "return q.view(-1, 3, 48).transpose(0, 1) * 2, k, v.relu() + x[:, :40]"
)
WEIGHTS = (
    "self.q, self.k, self.v, self.w = (nn.Parameter(torch.randint(-63, 64, (n, 72)) / 64) for n in (144, 75, 40, 779))"
)


def convolution(arguments, ending=""):
    return f"F.conv2d(x.permute(0, 3, 1, 2), y.permute(0, 3, 1, 2), {arguments}).permute(0, 2, 3, 1){ending}"


# The forward, the shapes of x and y, and knobs.
CASES = {
    "linear": (
        "F.gelu(F.linear(x, y, y[:, 0]))",
        "(133, 200), (264, 200)",
        WGMMA | {"TILE_N": 256, "WARPGROUPS": 2, "STAGES": 4, "PANELS": 1, "CLUSTER": 2, "MULTICAST": "right"},
    ),
    "transposed": (
        "(x.T @ y).triu(1) * 2",
        "(150, 200), (150, 136)",
        WGMMA | LEFT | {"TILE_N": 128, "M_TILES": 2, "WARPGROUPS": 1, "STAGES": 2, "FINISHERS": 8},
    ),
    "odd-batches": ("x @ y", "(3, 70, 131), (3, 131, 141)", WGMMA | {"TILE_N": 192, "FINISHERS": 3, "CLUSTER": 2}),
    "split": ("torch.addmm(y[0], x[:, 8:-3], y).relu()", "(9, 216), (205, 42)", WGMMA | {"SPLIT": 3}),
    "odd-panels": ("F.linear(x, self.k) * 2", "(70, 72), (1,)", WGMMA | {"TILE_N": 64, "FINISHERS": 3}),
    "odd-tiles": ("F.linear(x, self.w)", "(150, 72), (1,)", WGMMA | {"TILE_N": 192, "FINISHERS": 4, "PANELS": 4}),
    "saved": ("h = x @ y\nreturn h, h.relu() * 3, (h.T * 2).T.float()", "(70, 40), (40, 72)", WGMMA),
    "gate-split": ("h = x @ y\nreturn h * x[:, :1], h * y[:1]", "(70, 136), (136, 72)", WGMMA | {"SPLIT": 2}),
    "scaled": ("torch.addmm(x[:, :1] + y[:1], x, y, alpha=0.5, beta=2)", "(70, 24), (24, 36)", WGMMA | {"BLOCKS": 2}),
    "broadcast": ("x @ y.mT + x[..., :1]", "(2, 1, 50, 6), (3, 19, 6)", MMA),
    "mma-transposed": ("x.T @ y[:, ::2]", "(200, 136), (200, 140)", MMA | {"TILE_N": 128, "M_TILES": 2, "STAGES": 2}),
    "siblings": (SIBLINGS, "(70, 72), (75, 72)", WGMMA | LEFT | {"TILE_N": 64}),
    "siblings-split": (SIBLINGS, "(70, 72), (75, 72)", MMA | {"TILE_N": 128, "SPLIT": 2}),
    "3x3": (convolution("y[:, 0, 0, 0], 1, 1", ".relu()"), "(3, 7, 9, 72), (40, 3, 3, 72)", WGMMA | {"CLUSTER": 2}),
    "strided": (convolution("None, (2, 3), (0, 2), (1, 2)"), "(2, 9, 11, 36), (9, 2, 3, 36)", WGMMA | {"SPLIT": 4}),
    "1x1": (convolution("None, 2"), "(5, 8, 7, 32), (16, 1, 1, 32)", WGMMA),
    "stem": (convolution("None, 2, 3"), "(2, 13, 14, 3), (24, 7, 7, 3)", WGMMA),
    "patches": (convolution("y[:, 0, 0, 0], 9"), "(2, 19, 27, 3), (24, 9, 9, 3)", WGMMA),
    "padded-patches": (convolution("None, 2, 1"), "(2, 9, 8, 3), (8, 3, 3, 3)", MMA),
}


def product(forward, shapes, dtype="bfloat16"):
    inputs = f"*(torch.randn(shape) for shape in ({shapes}))"
    return replace(problem_of(forward, inputs, WEIGHTS * ("self." in forward), "x, y"), dtype=dtype)


@pytest.mark.slow
@pytest.mark.parametrize(("case", "dtype"), [*zip(CASES, cycle(("bfloat16", "float16")))])
@torch.no_grad()
def test_exact_sums_are_rounded_as_pytorch_rounds_them(device, case, dtype):
    forward, shapes, knobs = CASES[case]
    export = Export(product(forward, shapes, dtype), device, family="matmul", beside="pointwise", **knobs)
    assert [stage.template for stage in export.plan.tuned.stages].count("matmul") == 1
    x, y = ((tensor * 64).round().clamp(-63, 63) / 64 for tensor in export.inputs)  # float32 holds each of their sums
    others = [(x[:0], y), (x[:1], y), (x[:70], y[:13])] * (case == "linear") + [(x[:1], y)] * (case == "3x3")
    for left, right in [(x, y), *others]:
        found, wanted = export.run(left, right), export.model.cpu()(left.cpu(), right.cpu())
        exactly = {} if "gelu" in forward else {"atol": 0, "rtol": 0}
        torch.testing.assert_close(found, wanted, check_device=False, **exactly)


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        ("h = x @ y\nreturn h, h.relu()", [("matmul", "matmul", "relu")]),
        (
            "h = x @ y\ntwice, positive = h * 2, h.relu()\nreturn positive, twice.sum(0)",
            [("matmul", "matmul"), ("pointwise", "relu"), ("reduce", "mul", "sum")],
        ),
        ("(x @ y).float()", [("matmul", "matmul", "to")]),
        ("(x @ y).float().softmax(1)", [("matmul", "matmul"), ("reduce", "to", "softmax")]),
    ],
)
def test_an_epilogue_stores_only_what_has_to_be_in_memory_anyway(forward, expected):
    assert outline(product(forward, "(70, 72), (72, 40)"))[0] == expected


@torch.no_grad()
def test_a_nan_reaches_only_the_windows_that_hold_it(device):
    forward, shapes, knobs = CASES["stem"]
    export = Export(product(forward, shapes), device, family="matmul", **knobs)
    x, y = export.inputs
    x[0, 6, 8, 1] = torch.nan
    wanted = export.model(x.cpu().float(), y.cpu().float()).isnan()
    assert torch.equal(export.run(x, y).isnan().cpu(), wanted) and 0 < wanted.sum() < wanted[0].numel()


@pytest.mark.parametrize(
    "forward",
    [
        "F.linear(x, self.v) * F.linear(x, self.v, y[0, :40])",
        "F.linear(x, self.v).softmax(1), F.linear(x, self.k)",
        "F.linear(x, self.v), F.linear(x.mul_(2), self.k)",
        "F.linear(x[1:], self.v), F.linear(x[:-1], self.k)",
    ],
)
def test_layers_share_no_launch_where_one_cannot_wait_or_has_another_input(forward):
    stages, _ = outline(product(forward, "(70, 72), (40, 72)"))
    assert [stage.count("linear") for stage in stages if stage[0] == "matmul"] == [1, 1]


def test_without_tma_a_convolution_is_left_to_its_own_family():
    plan = plan_of(product("F.conv2d(x, self.q.view(16, 72, 3, 3)).permute(0, 2, 3, 1)", "(2, 72, 5, 5), (1,)"))
    assert [stage.template for stage in plan.stages.values()] == ["matmul"]
    assert "conv" in [stage.template for stage in plan.on(Target(163 << 10, 80)).stages.values()]


@pytest.mark.parametrize(
    ("shapes", "target", "expected"),
    [
        ("(4096, 4096), (4096, 4096)", Target(), {"VARIANT": "wgmma", "TILE_N": 256, "CLUSTER": 2}),
        ("(4096, 4096), (4096, 4096)", Target(shared_bytes=99 << 10, capability=86), {"VARIANT": "mma"}),
        ("(32, 4096), (4096, 14337)", Target(), {"WARPGROUPS": 1, "M_TILES": 1}),
        ("(256, 524288), (524288, 256)", Target(), {"SPLIT": 16}),
    ],
)
def test_the_defaults_follow_the_shape_and_the_machine(shapes, target, expected):
    default = space_of(stage_of(product("x @ y", shapes), "matmul"), target).defaults()[0]
    assert default.items() >= (expected | {"ARITHMETIC": "bfloat16"}).items()

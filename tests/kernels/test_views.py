"""Producers read and write through views, so that a change of layout is no stage of its own."""

from dataclasses import replace

import pytest
import torch

from autotune.measure.arithmetic import Declared
from tests.helpers.harness import Export, outline, problem_of
from tests.kernels.test_matmul import FMA, MMA, THREADS, WGMMA, export_of

pytestmark = pytest.mark.slow

LINEAR = "self.f, self.bias = nn.Linear(24, 32), nn.Parameter(torch.randn(32))"
ADDMM = "torch.addmm(self.f.bias, x.view(-1, 24), self.f.weight.t()).view(-1, 7, 32)"
HEADS = "self.f(x).view(-1, 7, 4, 8).transpose(1, 2)"
PRODUCTS = {
    "activation": (f"F.gelu({ADDMM} + self.bias)", WGMMA),
    "residual": (f"{ADDMM} + y", FMA | THREADS),
    "heads": (f"{HEADS}.contiguous()", WGMMA | {"STREAMED": "right"}),
    "heads-and-more": (f"({HEADS} * y.view(-1, 4, 7, 8)).tril()", MMA | THREADS),
    "merged-heads": ("(x.view(-1, 3, 7, 8) @ y[0, :1, :8].expand(8, 8)).transpose(1, 2).reshape(-1, 7, 24)", WGMMA),
    "runs-across-rows": (
        "(x.view(-1, 6, 28) @ self.bias[:28, None].expand(28, 6)).view(-1, 3, 3, 4).transpose(1, 2) + 1",
        WGMMA,
    ),
    "transposed-input": ("x.mT @ y", FMA | THREADS),
}


def linear_problem(forward):
    return problem_of(forward, "torch.randn(3, 7, 24), torch.randn(3, 7, 32)", LINEAR, "x, y")


def is_one_launch(export):
    [stage] = export.plan.tuned.steps
    return stage in export.plan.tuned.stages


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_takes_the_views_around_it(device, name):
    forward, knobs = PRODUCTS[name]
    export = export_of(linear_problem(forward), device, knobs)
    assert is_one_launch(export)
    export.agrees()
    export.agrees(*(torch.cat([each, -each[:2]]) for each in export.inputs))


@pytest.mark.parametrize(("dtype", "split"), [("bfloat16", 1), ("float32", 2)])
def test_heads_are_written_in_half_precision_and_by_a_split_sum(device, dtype, split):
    problem = problem_of(f"{HEADS}.relu().contiguous()", "torch.randn(3, 7, 136)", "self.f = nn.Linear(136, 32)")
    export = export_of(replace(problem, dtype=dtype), device, WGMMA | {"SPLIT": split})
    assert is_one_launch(export)
    export.agrees(tolerance=1e-2 if dtype == "bfloat16" else 1e-4)


@pytest.mark.parametrize(
    "forward",
    [
        "self.f(x).mT.contiguous()",  # no neighbours stay together
        "z = self.f(x).view(-1, 7, 2, 2, 8)\nreturn z + z.transpose(2, 3)",  # two elements meet
        "self.f(x)[..., :16] * 2",  # not every element is stored
        "self.f(x).flip(1) * 2",
    ],
)
def test_what_is_no_permutation_of_runs_is_left_to_another_stage(forward):
    stages, library = outline(linear_problem(forward))
    assert (stages[0], [stage[0] for stage in stages], library) == (("matmul", "linear"), ["matmul", "pointwise"], [])


@pytest.mark.parametrize("merged", [".reshape(-1, 7, 32)", ".contiguous().view(-1, 7, 32)"])
def test_no_stage_of_a_written_out_attention_only_moves_heads(device, merged):
    """The heads are too small for an attention kernel."""
    forward = f"""q, k, v = self.qkv(x).view(-1, 7, 3, 8, 4).permute(2, 0, 3, 1, 4)
return y + self.out(((q @ k.mT / 3).softmax(-1) @ v).transpose(1, 2){merged})"""
    layers = "self.qkv, self.out = nn.Linear(24, 96), nn.Linear(32, 32)"
    problem = problem_of(forward, "torch.randn(3, 7, 24), torch.randn(3, 7, 32)", layers, "x, y")
    export = Export(problem, device, family="matmul reduce", **FMA | THREADS)
    assert [stage.template for stage in export.plan.tuned.steps] == ["matmul", "matmul", "reduce", "matmul", "matmul"]
    export.agrees()


CONV = "self.f, self.norm = nn.Conv2d(6, 8, 3, padding=1), nn.BatchNorm2d(8)"
DEPTHWISE = "self.f = nn.Conv1d(6, 6, 4, padding=3, groups=6)"
OTHERS = {
    "conv-channels-last": ("self.f(x.permute(0, 3, 1, 2)).flatten(2) + 1", CONV, "2, 9, 12, 6", {"VARIANT": "plain"}),
    "conv-slice": ("F.max_pool2d(self.f(x[:, 1:7, :, 4:]), 2)", CONV, "2, 8, 9, 16", {"VARIANT": "plain"}),
    "conv-direct-mma": ("self.norm(self.f(x.mT)).flatten(1).relu()", CONV, "2, 6, 12, 7", {"VARIANT": "mma"}),
    "conv-direct-slice": ("self.f(x[:, 1:, 2:, 2:])", CONV, "2, 7, 9, 14", {"VARIANT": "mma", "VEC": 2}),
    "conv-direct-fma": ("self.f(x[:, ::2].mT)", CONV, "2, 12, 12, 7", {"VARIANT": "fma"}),
    "window-tiled": ("self.f(x.mT)[..., :50].flatten(1).relu()", DEPTHWISE, "2, 50, 6", {"VARIANT": "tiled"}),
    "window-direct": ("F.max_pool1d(x[..., 1:].exp(), 2)", "", "2, 3, 41", {"VARIANT": "direct"}),
    "scan-rows": ("x.mT.cumsum(2).flatten(1).tanh()", "", "2, 301, 3", {}),
    "scan-columns": ("x[:, 1:].cumsum(1)", "", "2, 30, 5", {}),
}


@pytest.mark.parametrize("name", OTHERS)
def test_the_other_producers_take_the_views_around_them(device, name):
    forward, layers, shape, knobs = OTHERS[name]
    export = Export(
        problem_of(forward, f"torch.randn({shape})", layers), device, family=name.partition("-")[0], **knobs
    )
    assert is_one_launch(export)
    with Declared({(8, 6, 3, 3): "float32"}):
        export.agrees()
        export.agrees(export.inputs[0].repeat(2, 1, 1, 1)[:3] if "conv" in name else export.inputs[0][:1])


@pytest.mark.parametrize(
    ("forward", "stage"),
    [
        ("self.f(x.permute(0, 3, 1, 2))", ("conv", "conv2d")),
        ("F.max_pool2d(x.permute(0, 3, 1, 2).exp(), 3, 1)", ("window", "exp", "max_pool2d")),
        ("x.permute(0, 3, 1, 2).cumsum(3)", ("scan", "cumsum")),
    ],
)
def test_an_input_whose_neighbours_lie_a_sector_apart_is_copied_first(forward, stage):
    problem = problem_of(forward, "torch.randn(2, 9, 12, 16)", "self.f = nn.Conv2d(16, 8, 3)")
    assert outline(problem) == ([stage], ["permute"])


def test_the_work_after_a_norm_reads_no_other_element_of_its_input():
    stages, _ = outline(problem_of("y = self.f(x)\nreturn self.norm(y) + y.mT", "torch.randn(2, 6, 9, 9)", CONV))
    assert stages[0] == ("conv", "conv2d")


@pytest.mark.parametrize(
    ("forward", "family"),
    [("self.f(x)[..., :12] @ x[0].T", "window"), ("F.pad(x.cumsum(2), (1, 0))[..., :-1] @ x[0].T", "scan")],
)
def test_no_stage_ends_with_a_view_that_another_reads_through(device, forward, family):
    problem = problem_of(forward, "torch.randn(2, 6, 12)", DEPTHWISE)
    Export(problem, device, family=f"matmul {family}", beside="pointwise").agrees()


@pytest.mark.parametrize(
    ("producer", "layers", "family"),
    [("self.f(y)", DEPTHWISE.replace("4, padding=3", "3, padding=1"), "window"), ("y.cumsum(2)", "", "scan")],
)
def test_a_view_is_both_the_input_and_the_residual(device, producer, layers, family):
    problem = problem_of(f"y = x.view(-1, 6, 12)\nreturn {producer} + y", "torch.randn(2, 72)", layers)
    Export(problem, device, family=family).agrees()

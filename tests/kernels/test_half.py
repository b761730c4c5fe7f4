"""float16 and bfloat16 in the memory-bound families."""

from dataclasses import replace

import pytest
import torch

from autotune.errors import InputError
from autotune.frontend.problem.source import Problem
from autotune.fusion.space import Target
from autotune.kernels.families import space_of
from autotune.measure.gate.model import Gate
from autotune.search.known import Entry, Workload, read_table, starts, to_csv
from tests.helpers.harness import PROBLEMS, Export, passes_the_audit, plan_of, problem_of, stage_of

pytestmark = pytest.mark.slow

DEPTHWISE = "self.f = nn.Conv2d(3, 3, 3, padding=1, groups=3)"
TILED = {"VARIANT": "tiled"}
CASES = {
    "pointwise": ("bfloat16", "F.silu(x) * x[:, :1] + 0.3", "5, 1003", "", {"THREADS": 64}),
    "reduce-kept": ("bfloat16", "self.f(x + x.relu())", "5, 1000", "self.f = nn.LayerNorm(1000)", {"KEEP": 1}),
    "reduce-odd": ("float16", "x.softmax(1), x.argmax(1)", "3, 1001", "", {"KEEP": 1}),
    "reduce-columns": ("bfloat16", "self.f(x)", "70, 24", "self.f = nn.BatchNorm1d(24)", {}),
    "scan-rows": ("bfloat16", "x.float().cumsum(1).to(x.dtype)", "3, 1001", "", {"THREADS": 32}),
    "scan-columns": ("float16", "x.cummax(1).values - x", "3, 37, 24", "", {}),
    "window-tiled": ("bfloat16", "self.f(x).relu()", "3, 3, 20, 24", DEPTHWISE, {**TILED, "WALK": 2}),
    "window-odd": ("float16", "F.max_pool3d(x, 3, 2, 1)", "2, 2, 9, 8, 13", "", TILED),
    "window-direct": ("bfloat16", "F.avg_pool2d(x, 2).float()", "2, 3, 10, 16", "", {"VARIANT": "direct"}),
}


def case(name):
    dtype, forward, shape, layers, knobs = CASES[name]
    return replace(problem_of(forward, f"torch.randn({shape})", layers), dtype=dtype), knobs


def example(name, **settings):
    return Problem.read(PROBLEMS / "layers" / f"{name}.py", settings)


@torch.no_grad()
def passes_the_gate(export):
    assert len(export.plan.tuned.stages) == 1
    with export.launching():
        assert Gate(export.problem, export.ours, {}, 0).run().evaluator <= 1
    passes_the_audit(export)


@pytest.mark.parametrize("name", CASES)
def test_each_family_passes_the_whole_gate(device, name):
    problem, knobs = case(name)
    passes_the_gate(Export(problem, device, family=name.partition("-")[0], **knobs))


def test_a_group_norm_is_tried_with_its_moments_rounded_and_exact_and_one_gives_pytorchs_bits(device):
    problem = replace(problem_of("F.group_norm(x, 2)", "torch.randn(2, 4, 256) + 5"), dtype="bfloat16")
    defaults = space_of(stage_of(problem, "reduce"), Target()).defaults()
    assert [config["MOMENTS"] for config in defaults] == ["rounded", "exact"]
    exports = (Export(problem, device, family="reduce", MOMENTS=config["MOMENTS"]) for config in defaults)
    assert any((each.run() == each.model(*each.inputs)).float().mean() > 0.99 for each in exports)


def test_a_problem_that_mixes_types_works_as_it_is(device):
    export = Export(example("rms_norm_mixed", batch_size=2, length=3, width=512), device, family="reduce")
    assert (export.inputs[0].dtype, export.ours.weight.dtype) == (torch.bfloat16, torch.float32)
    passes_the_gate(export)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@torch.no_grad()
def test_every_value_is_rounded_where_and_as_pytorch_rounds_it(device, dtype):
    forward = "y = (x * 0.3 + 1.1) * steps\nreturn y, y.float(), x == 0.1, x % 0.3, x.nan_to_num()"
    inputs = "torch.rand(2**16), torch.arange(2**16) % 3001"
    export = Export(
        replace(problem_of(forward, inputs, parameters="x, steps"), dtype=dtype), device, family="pointwise"
    )
    x, steps = export.inputs
    assert (x.dtype, steps.dtype) == (getattr(torch, dtype), torch.int64)
    every_value = torch.arange(-(2**15), 2**15, device=device).short().view(x.dtype)
    got, wanted = ([*model(every_value, steps)] for model in (export.run, export.model))
    for results in (got, wanted):  # beyond this, PyTorch's own remainders differ between its backends
        results[3] = results[3][every_value.abs() < 1000]
    torch.testing.assert_close(got, wanted, atol=0, rtol=0, equal_nan=True)


@torch.no_grad()
def test_the_mean_of_many_losses_does_not_overflow_float16(device):
    inputs = "300 * torch.randn(400, 8), torch.arange(400) % 8"
    problem = replace(problem_of("F.cross_entropy(x, y)", inputs, parameters="x, y"), dtype="float16")
    export = Export(problem, device, family="reduce")
    x, y = export.inputs
    wanted = torch.nn.functional.cross_entropy(x.float(), y)
    assert 400 * wanted > torch.finfo(torch.float16).max
    torch.testing.assert_close(export.run(x, y).float(), wanted, rtol=1e-3, atol=0)


def test_best_known_configurations_keep_the_types_apart(tmp_path):
    problem, _ = case("pointwise")
    plan, stage = plan_of(problem), stage_of(problem, "pointwise")
    work, space = Workload.of(stage, plan.tuned.graph), space_of(stage, Target())
    assert space.defaults()[0]["VEC"] == 8
    table = [
        Entry("H100", replace(work, dtype=dtype), {"THREADS": threads, "VEC": 4, "UNROLL": 1}, 1.0, "v")
        for dtype, threads in (("float32", 64), ("float16", 128), ("bfloat16", 1024))
    ]
    assert [config["THREADS"] for config in starts(table, "H100", work, space)] == [1024, 256, 512, 128]
    (tmp_path / "table.csv").write_text(to_csv(table))
    assert read_table(tmp_path / "table.csv") == table
    (tmp_path / "table.csv").write_text(to_csv(table).replace("float16", "int8"))
    with pytest.raises(InputError, match="the dtype is 'int8'"):
        read_table(tmp_path / "table.csv")


@pytest.mark.parametrize(
    ("family", "forward", "key"),
    [
        ("pointwise", "x.relu() + 1", "59cabf8a698ddd6fd8f4"),
        ("reduce", "x.softmax(-1)", "ba3db872403807a0fec8"),
        ("scan", "(x * 2).cumsum(1)", "4285da36328ba4298fe5"),
        ("window", "F.max_pool1d(x, 3)", "82812804688783375ed9"),
    ],
)
def test_a_stage_has_the_same_key_in_every_process(family, forward, key):
    """A change here makes every study measure such stages again."""
    assert stage_of(problem_of(forward, "torch.rand(4, 6, 64)"), family).key == key


def test_a_padded_half_that_is_the_same_along_a_row(device):
    inputs = "torch.randn(6, 64).bfloat16(), torch.randn(4, 1).bfloat16()"
    problem = problem_of("(x * F.pad(y, (0, 0, 1, 1))).softmax(1)", inputs, parameters="x, y")
    Export(problem, device, family="reduce").agrees(tolerance=1e-2)


def test_a_quotient_is_truncated_as_pytorch_does_it(device):
    inputs = "torch.full((8,), 215.0).bfloat16(), torch.full((8,), 3.03125).bfloat16()"  # 70.93, which rounds to 71
    problem = problem_of("torch.div(x, y, rounding_mode='trunc') - 64", inputs, parameters="x, y")
    Export(problem, device).agrees()

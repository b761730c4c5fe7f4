"""float16 and bfloat16 in the memory-bound families, in the gate, and in users' templates."""

import copy
import math
import subprocess
from dataclasses import replace

import pytest
import torch
from harness import PROBLEMS, ROOT, Export, autotune, nearest, plan_of, problem_of

from autotune.build.result import first_error
from autotune.candidate.cuda import Candidate
from autotune.errors import InputError
from autotune.own.stage import with_template
from autotune.own.starter import starter
from autotune.own.template import Template
from autotune.plan.families import space_of
from autotune.plan.space import Target
from autotune.problem.source import Problem
from autotune.runtime import CUDA_FLAGS
from autotune.study.known import Entry, Workload, read_table, starts, to_csv
from autotune.verdict.compare import Reference
from autotune.verdict.gate import Gate
from autotune.verdict.like_gpu import like_gpu
from autotune.verdict.results import RejectedError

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
def passes_the_gate(export, *templates):
    assert ([stage.template for stage in export.plan.tuned.stages], export.plan.library_ops) == (list(templates), [])
    assert Gate(export.problem, export.ours, {}, 0).run().evaluator <= 1


@pytest.mark.parametrize("name", CASES)
def test_each_family_passes_the_whole_gate(device, name):
    problem, knobs = case(name)
    passes_the_gate(Export(problem, device, **knobs), name.partition("-")[0])


def test_a_group_norm_is_tried_with_its_moments_rounded_and_exact_and_one_gives_pytorchs_bits(device):
    problem = replace(problem_of("F.group_norm(x, 2)", "torch.randn(2, 4, 256) + 5"), dtype="bfloat16")
    [stage] = plan_of(problem).stages.values()
    defaults = space_of(stage, Target()).defaults()
    assert [config["MOMENTS"] for config in defaults] == ["rounded", "exact"]
    exports = (Export(problem, device, MOMENTS=config["MOMENTS"]) for config in defaults)
    assert any((each.ours(*each.inputs) == each.model(*each.inputs)).float().mean() > 0.99 for each in exports)


def test_a_problem_that_mixes_types_works_as_it_is(device):
    export = Export(example("rms_norm_mixed", batch_size=2, length=3, width=512), device)
    assert (export.inputs[0].dtype, export.ours.weight.dtype) == (torch.bfloat16, torch.float32)
    passes_the_gate(export, "reduce")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@torch.no_grad()
def test_every_value_is_rounded_where_and_as_pytorch_rounds_it(device, dtype):
    forward = "y = (x * 0.3 + 1.1) * steps\nreturn y, y.float(), x == 0.1, x % 0.3, x.nan_to_num()"
    inputs = "torch.rand(2**16), torch.arange(2**16) % 3001"
    export = Export(replace(problem_of(forward, inputs, parameters="x, steps"), dtype=dtype), device)
    assert export.plan.library_ops == []
    x, steps = export.inputs
    assert (x.dtype, steps.dtype) == (getattr(torch, dtype), torch.int64)
    every_value = torch.arange(-(2**15), 2**15, device=device).short().view(x.dtype)
    got, wanted = ([*model(every_value, steps)] for model in (export.ours, export.model))
    for results in (got, wanted):  # beyond this, PyTorch's own remainders differ between its backends
        results[3] = results[3][every_value.abs() < 1000]
    torch.testing.assert_close(got, wanted, atol=0, rtol=0, equal_nan=True)


@torch.no_grad()
def test_the_mean_of_many_losses_does_not_overflow_float16(device):
    inputs = "300 * torch.randn(400, 8), torch.arange(400) % 8"
    export = Export(replace(problem_of("F.cross_entropy(x, y)", inputs, parameters="x, y"), dtype="float16"), device)
    x, y = export.inputs
    wanted = torch.nn.functional.cross_entropy(x.float(), y)
    assert 400 * wanted > torch.finfo(torch.float16).max
    torch.testing.assert_close(export.ours(x, y).float(), wanted, rtol=1e-3, atol=0)


@torch.no_grad()
def test_on_the_host_the_reference_rounds_once_as_on_a_gpu():
    x, norm = (torch.rand(8, 4, 900) + 3).bfloat16(), torch.nn.BatchNorm1d(4)
    narrow = copy.deepcopy(norm).bfloat16()
    with like_gpu(x.device, [x]):
        got = narrow(x), torch.ops.aten.log_softmax.int(x, -1), narrow.running_var
    wanted = norm(x.float()), x.float().log_softmax(-1), norm.running_var
    torch.testing.assert_close(got, tuple(each.bfloat16() for each in wanted), atol=0, rtol=0)


def test_the_bounds_follow_the_precision_that_a_result_comes_from():
    wanted, sources = torch.ones(300), [torch.ones(1, dtype=torch.bfloat16)]
    assert Reference([wanted], list, sources).check([wanted + 2**-7], like_evaluator=True).evaluator < 1
    for reference, error in ((Reference([wanted], list), 2**-7), (Reference([wanted], list, sources), 2**-5)):
        with pytest.raises(RejectedError, match="the evaluator's tolerance"):
            reference.check([wanted + error], like_evaluator=True)


def test_only_the_fringe_of_what_overflows_float16_may_differ():
    def overflowing(count):
        return [torch.full((400,), 65504.0).masked_fill(torch.arange(400) < count, math.inf).half()]

    Reference(overflowing(200), list).check_no_overflow(overflowing(201))
    for theirs, ours in ((0, 1), (200, 210)):
        with pytest.raises(RejectedError, match="where the reference is finite"):
            Reference(overflowing(theirs), list).check_no_overflow(overflowing(ours))


def test_search_export_and_eval_under_the_flag(tmp_path, device):
    same = [PROBLEMS / "layers" / "masked_softmax.py", "--device", device, "--dtype", "bfloat16"]
    assert autotune("search", *same, "--trials", 1, "--no-library", cwd=tmp_path)["failures"] == {}
    autotune("export", *same, "--no-library", "-o", "best.py", cwd=tmp_path)
    assert "# Type: bfloat16." in (tmp_path / "best.py").read_text()
    autotune("eval", same[0], "best.py", *same[1:], cwd=tmp_path)


def test_a_starter_is_right_in_half_precision(tmp_path, device):
    problem, _ = case("reduce-kept")
    (tmp_path / "new.cu.j2").write_text(starter(plan_of(problem)))
    Export(problem, device, template=Template.read(tmp_path / "new.cu.j2")).agrees(tolerance=1e-2)


def swish(tmp_path, kind, opening=""):
    text = (ROOT / "docs" / "examples" / "swish.cu.j2").read_text()
    (tmp_path / "swish.cu.j2").write_text(text.replace("float*", f"{kind}*").replace("#}\n", f"#}}\n{opening}\n"))
    problem = Problem.read(ROOT / "docs" / "examples" / "swish.py", {"channels": 70, "batch_size": 9})
    return replace(problem, dtype="bfloat16"), Template.read(tmp_path / "swish.cu.j2")


def test_a_template_takes_any_type_as_element_and_no_other(tmp_path):
    problem, template = swish(tmp_path, "Element")
    Export(problem, "cpu", template=template).agrees(tolerance=2e-2)
    with pytest.raises(RuntimeError, match="a tensor keeps its type"):
        Export(problem, "cpu", template=swish(tmp_path, "Float16")[1]).agrees()


@pytest.mark.nvcc
@pytest.mark.parametrize("name", ["reduce-odd", "window-tiled", "own"])
def test_it_compiles_for_a_gpu(tmp_path, name):
    if name == "own":
        problem, template = swish(tmp_path, "__nv_bfloat16", "#include <cuda_bf16.h>")
        plan, knobs = with_template(plan_of(problem), template), {}
    else:
        problem, knobs = case(name)
        plan = plan_of(problem)
    [(stage_name, stage)] = plan.stages.items()
    source = Candidate(stage_name, stage, nearest(stage, knobs)).source("cuda")
    (tmp_path / "kernel.cu").write_text(source.replace("x[i] / (1.f + __expf(-x[i])) * gain", "x[i] * gain"))
    command = ["nvcc", "-std=c++17", *CUDA_FLAGS, "-arch=sm_80", "-cubin", "kernel.cu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, first_error(done.stdout + done.stderr)


def test_best_known_configurations_keep_the_types_apart(tmp_path):
    plan = plan_of(case("pointwise")[0])
    [stage] = plan.stages.values()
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
    ("forward", "key"),
    [
        ("x.relu() + 1", "715126dabf3241fc4f97"),
        ("x.softmax(-1)", "89105c325e43b51aabb2"),
        ("(x * 2).cumsum(1)", "3b88850b47fa0a5b7a6d"),
        ("F.max_pool1d(x, 3)", "0b5dc60e97bc4d062d1b"),
    ],
)
def test_float32_stages_have_the_keys_under_which_released_studies_know_them(forward, key):
    [stage] = plan_of(problem_of(forward, "torch.rand(4, 6, 64)")).stages.values()
    assert stage.key == key

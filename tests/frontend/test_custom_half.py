"""float16 and bfloat16 in users' templates."""

import subprocess
import warnings
from dataclasses import replace

import pytest

from autotune.codegen.starter import starter
from autotune.frontend.custom.stage import with_template
from autotune.frontend.custom.template import Template
from autotune.frontend.problem.source import Problem
from autotune.measure.build.result import first_error
from autotune.runtime.building import CUDA_FLAGS
from tests.helpers.harness import ROOT, Export, candidates_of, plan_of, problem_of


@pytest.mark.slow
def test_a_starter_is_right_in_half_precision(tmp_path, device):
    problem = problem_of("self.f(x + x.relu())", "torch.randn(5, 1000)", "self.f = nn.LayerNorm(1000)")
    problem = replace(problem, dtype="bfloat16")
    (tmp_path / "new.cu.j2").write_text(starter(plan_of(problem)))
    Export(problem, device, template=Template.read(tmp_path / "new.cu.j2"), family="custom").agrees(tolerance=1e-2)


def swish(tmp_path, kind, opening=""):
    text = (ROOT / "docs" / "examples" / "swish.cu.j2").read_text()
    (tmp_path / "swish.cu.j2").write_text(text.replace("float*", f"{kind}*").replace("#}\n", f"#}}\n{opening}\n"))
    problem = Problem.read(ROOT / "docs" / "examples" / "swish.py", {"channels": 70, "batch_size": 9})
    return replace(problem, dtype="bfloat16"), Template.read(tmp_path / "swish.cu.j2")


def test_a_template_takes_any_type_as_element_and_no_other(tmp_path):
    problem, template = swish(tmp_path, "Element")
    Export(problem, "cpu", template=template, family="custom").agrees(tolerance=2e-2)
    with pytest.raises(RuntimeError, match="a tensor keeps its type"):
        Export(problem, "cpu", template=swish(tmp_path, "Float16")[1], family="custom").agrees()


@pytest.mark.nvcc
def test_a_template_with_cudas_own_half_type_compiles_for_a_gpu(tmp_path):
    problem, template = swish(tmp_path, "__nv_bfloat16", "#include <cuda_bf16.h>")
    [candidate] = candidates_of(with_template(plan_of(problem), template), family="custom")
    source = candidate.source("cuda")
    (tmp_path / "kernel.cu").write_text(source.replace("x[i] / (1.f + __expf(-x[i])) * gain", "x[i] * gain"))
    command = ["nvcc", "-std=c++17", *CUDA_FLAGS, "-arch=sm_80", "-cubin", "kernel.cu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, first_error(done.stdout + done.stderr)


@pytest.mark.parametrize(("forward", "is_used"), [("x.tanh(), mask.flip(0).sort()[0]", True), ("x * mask", False)])
def test_under_the_evaluators_cast_a_template_runs_or_its_absence_is_said(tmp_path, forward, is_used):
    problem = problem_of(forward, "torch.rand(4, 9), torch.rand(4, 9) > 0.5", parameters="x, mask")
    (tmp_path / "new.cu.j2").write_text(starter(plan_of(problem)))
    export = Export(problem, "cpu", template=Template.read(tmp_path / "new.cu.j2"))
    with warnings.catch_warnings(record=True, action="always") as said:
        export.agrees(*(each.float() for each in export.inputs))
    assert ([stage.template for stage in export.plan.cast[0].stages] == ["custom"]) == is_used
    assert any("built-in kernels" in str(each.message) for each in said) != is_used

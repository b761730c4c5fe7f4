"""`search --backward`, and the module that carries its two passes."""

import contextlib
import copy
import os
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import autotune
from autotune.backend.problem import PassTuner
from autotune.codegen.module import module_text
from autotune.codegen.passes import _requirements
from autotune.errors import InputError
from autotune.frontend.live import joint
from autotune.measure.build.prebuilder import Prebuilder
from autotune.measure.gate.module import ModuleGate
from autotune.measure.results import RAN_PREBUILT, ModelResult, Setup, TrialResult
from autotune.options import Options
from tests.helpers.bare import binaries_run_bare
from tests.helpers.harness import Export, problem_of, problem_text
from tests.helpers.training import default_kernels

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:ModelNew falls back")]

LAYERS = "self.linear, self.norm = nn.Linear(16, 16), nn.BatchNorm1d(16)"
FORWARD = "F.dropout(self.norm(self.linear(x)).tanh(), 0.25, self.training) + y, y"
INPUTS = "torch.randn(6, 16), torch.randn(6, 16)"


class Module:
    """An export with default kernels in both passes."""

    def __init__(self, problem, device):
        export, self.setup = Export(problem, device), Setup(problem, "cuda:0" if device == "cuda" else device, 0)
        with default_kernels(lambda plan: None):
            passes, _ = PassTuner().tune(self.setup, module_text(export.program), {"study": Path("unused")})
        self.text, self.namespace = module_text(export.program, passes=passes), {}
        exec(self.text, self.namespace)
        self.theirs, self.ours = export.model, export.problem.construct(self.namespace["ModelNew"], 0)

    def verdict(self, text=None):
        return ModuleGate().run(self.setup, text or self.text, ModelResult(TrialResult()))


@pytest.fixture(scope="module")
def module(device):
    return Module(problem_of(FORWARD, INPUTS, LAYERS, "x, y"), device)


@pytest.fixture(scope="module")
def product(device):
    return Module(problem_of("x * y * y", INPUTS, parameters="x, y"), device)


@pytest.fixture(autouse=True)
def kept_builds(monkeypatch):
    """The gate would build everything anew."""
    folder = os.environ["TORCH_EXTENSIONS_DIR"]
    monkeypatch.setattr("autotune.measure.gate.module.private_folder", lambda: contextlib.nullcontext(folder))


def step(model, x, y):
    model, x, y = copy.deepcopy(model), *(each.detach().requires_grad_() for each in (x, y))
    torch.manual_seed(1)
    model(x, y)[0].mul_(3).square().sum().backward()
    return x.grad, y.grad, model.linear.weight.grad, model.norm.bias.grad, model.state_dict()


def test_the_tuned_backward_takes_any_batch_and_layout_and_runs_no_forward_again(module, device, monkeypatch):
    monkeypatch.setattr(module.namespace["OPERATOR"], "_original", None)
    for x, y in (torch.randn(2, 6, 16, device=device), torch.randn(2, 16, 9, device=device).mT):
        torch.testing.assert_close(step(module.ours, x, y), step(module.theirs, x, y), atol=1e-2, rtol=1e-3)
    assert module.namespace["PASSES"].backward.kernels


def test_verification_holds_it_in_both_modes_and_under_torch_compile(module):
    result = module.verdict()
    assert result.verdict.passed and not result.verdict.notes, result.verdict
    assert {"its tuned backward", "torch.compile in train()", "gradients in eval()"} <= set(result.checks)


@pytest.mark.parametrize(
    ("old", "new", "detail"),
    [
        ("self._backward_op(tensors, list(saved[total:]), tangents)", "[1.01 * each for each in {}]", "gradient of"),
        ("modes=[True, False]", "modes=[]", "does not run"),
    ],
)
def test_verification_finds_a_backward_that_is_wrong_or_idle(product, old, new, detail):
    assert product.text.count(old) == 1
    assert detail in product.verdict(product.text.replace(old, new.format(old))).verdict.detail


def test_the_search_refuses_rewrites_that_differ_from_autograd(device, monkeypatch):
    monkeypatch.setitem(joint.DECOMPOSITIONS, torch.ops.aten.tanh_backward.default, lambda gradient, y: gradient * y)
    with pytest.raises(InputError, match="differs from autograd: the gradient of"):
        Module(problem_of("x.tanh()", "torch.randn(6, 16)"), device)


def test_a_second_derivative_comes_from_pytorch(product, device):
    x, y = (torch.randn(6, 16, device=device, requires_grad=True) for _ in range(2))
    [first] = torch.autograd.grad(product.ours(x, y).sum(), y, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), (x, y)), (2 * y, 2 * x))


@pytest.mark.filterwarnings("default:ModelNew falls back")
def test_a_step_falls_back_where_its_kernels_cannot_be_built(product, device, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    exec(product.text, namespace := {})
    x, y = (torch.randn(6, 16, device=device, requires_grad=True) for _ in range(2))
    with pytest.warns(UserWarning, match="falls back.*no-such-compiler"):
        gradients = torch.autograd.grad(namespace["ModelNew"]()(x, y).sum(), (x, y))
    torch.testing.assert_close(gradients, (y * y, 2 * x * y))


def test_weights_in_half_precision_and_halves_of_a_free_size(device):
    forward = "first, second = x.chunk(2)\nreturn torch.cat([-second, first]) * self.scale"
    problem = problem_of(forward, "torch.randn(7, 16)", "self.scale = nn.Parameter(torch.rand(16))")
    result = Module(replace(problem, dtype="bfloat16"), device).verdict()
    assert result.verdict.passed and "its tuned backward" in result.checks, result.verdict


def test_search_and_export(device, tmp_path):
    (problem := tmp_path / "square.py").write_text(problem_text("x * x", "torch.randn(4, 24)"))
    given = {"study": tmp_path / "study.db", "options": Options(device=device, library=False)}
    report = autotune.search(problem, trials=1, backward=True, **given)
    assert [each["submission"] for each in report["passes"]] == [True, True]
    report = autotune.export(problem, tmp_path / "module.py", format="module", prebuilt=True, verify=True, **given)
    assert report["tuned_backward"] and {"its tuned backward", RAN_PREBUILT} <= set(report["verification"]["checks"])
    exec(problem.read_text(), namespace := {})
    x = torch.randn(4, 24, device=device, requires_grad=True)
    assert binaries_run_bare(tmp_path / "module.py", namespace["Model"](), [], [x], tmp_path) == 3
    with pytest.raises(InputError, match="--backward"):
        autotune.search(problem, backward=True, options=Options(submission=problem))


@pytest.mark.nvcc
def test_a_step_that_only_won_with_gradients_is_prebuilt_for_its_gpu(product):
    """Such a module has no submission, whose header would name the GPU."""
    on_gpu = SimpleNamespace(live=SimpleNamespace(device=torch.device("cuda"), flags=()))
    with mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)):
        tests = " and ".join(_requirements(on_gpu))
    text = re.sub(r"(def suits_passes.*\n    return ).*", rf"\1{tests}", product.text)
    text = re.sub(r"(PRELUDES = \{'cuda': [^,}]*).*", r"\1}", text)
    exec(Prebuilder().run({Path("out.py"): text}, [])[Path("out.py")], namespace := {})
    assert {arch for _, arch in namespace["PREBUILT"][0]._kernels} == {"90", "host"}  # the launcher is for the host

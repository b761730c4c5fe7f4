"""Problems that set PyTorch's flags for TF32, in any spelling. The flags are the process's, so each gets its own."""

import functools
import multiprocessing

import pytest
import torch

from autotune.codegen.program import Program
from autotune.frontend.planner import Planner
from autotune.frontend.problem.loaded import LoadedProblem
from autotune.frontend.problem.source import Problem
from autotune.fusion.stage import PRODUCTS
from autotune.measure.arithmetic import Declared, Probe
from autotune.runtime import require_tf32_convolutions
from tests.helpers.harness import autotune, candidates_of, plan_of, problem_of, problem_text

pytestmark = pytest.mark.slow

LAYERS = ("self.f(x) @ self.w", "torch.rand(2, 4, 6, 34)", "self.f = nn.Conv2d(4, 8, 3); self.w = torch.rand(32, 8)")
# To whether matrix products then use TF32.
SPELLINGS = {
    "torch.backends.fp32_precision = 'ieee'": False,
    "torch.backends.fp32_precision = 'tf32'": True,
    "torch.backends.cuda.matmul.fp32_precision = 'ieee'": False,
    "torch.backends.cuda.matmul.fp32_precision = 'tf32'": True,
    "torch.backends.cudnn.fp32_precision = 'ieee'": False,
    "torch.backends.cudnn.fp32_precision = 'tf32'": True,  # it is the flag of all of CUDA
    "torch.backends.cudnn.conv.fp32_precision = 'ieee'": False,
    "torch.backends.cudnn.rnn.fp32_precision = 'ieee'": False,
    "torch.backends.cudnn.conv.fp32_precision = 'tf32'; torch.backends.cudnn.rnn.fp32_precision = 'ieee'": False,
    "torch.set_float32_matmul_precision('high')": True,
    "torch.set_float32_matmul_precision('medium')": True,
    "torch.backends.cuda.matmul.allow_tf32 = True; torch.backends.cudnn.allow_tf32 = False": True,
}


def flags():
    cudnn = torch.backends.cudnn
    levels = (torch.backends, torch.backends.cuda.matmul, cudnn, cudnn.conv, cudnn.rnn)
    return [cudnn.enabled, *(level.fp32_precision for level in levels)]


@torch.no_grad()
def plan_and_probe(line):
    plain = problem_of(*LAYERS)
    problem = Problem(plain.path, f"{plain.text}\n{line}")
    loaded = LoadedProblem(problem, torch.device("cpu"))
    assert torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")
    before = flags()
    with Probe() as probe:
        loaded.model()(*loaded.inputs())
    with Declared(probe.arithmetic):
        loaded.model()(*loaded.inputs())
    probed = flags()
    stages = len(Planner().plan(problem, for_host=False).stages)
    return stages, PRODUCTS in probe.arithmetic, before == probed == flags()


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA survives no fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@pytest.mark.parametrize("line", SPELLINGS)
def test_any_spelling_is_planned_and_probed_and_left_as_it_was(line):
    plan_of(problem_of(*LAYERS))  # or each child imports the tracer
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(plan_and_probe, [line]) == (2, SPELLINGS[line], True)


def test_a_problem_that_asks_for_exact_convolutions_gets_them(tmp_path, device):
    text = problem_text("self.f(x)", "torch.rand(2, 32, 12, 12)", "self.f = nn.Conv2d(32, 32, 3)")
    (tmp_path / "p.py").write_text(f"{text}\ntorch.backends.cudnn.conv.fp32_precision = 'ieee'")
    report = autotune("search", "p.py", "--device", device, "--trials", 1, "--no-library", cwd=tmp_path)
    assert report["submission"] and not any("tf32" in name for name in report["best"]["arithmetic"])
    assert autotune("export", "p.py", "-o", "best.py", cwd=tmp_path)["output"] == "best.py"


@pytest.mark.parametrize("arithmetic", ["tf32_away", "split_bf16"])
def test_kernels_that_round_to_tf32_need_it_to_be_allowed_still(arithmetic, request):
    flag = torch.backends.cudnn.conv
    request.addfinalizer(functools.partial(setattr, flag, "fp32_precision", flag.fp32_precision))
    flag.fp32_precision = "tf32"
    plan = Planner().plan(problem_of("self.f(x)", *LAYERS[1:]), for_host=False)
    program = Program(plan, candidates_of(plan, family="conv", ARITHMETIC=arithmetic), "cuda")
    assert ("require_tf32_convolutions(_device)" in program.flag_lines(plan.tuned)) == (arithmetic == "tf32_away")
    require_tf32_convolutions(torch.device("cuda", 0))
    flag.fp32_precision = "ieee"
    with pytest.raises(ValueError, match="TF32 to be allowed"):
        require_tf32_convolutions(torch.device("cuda", 0))

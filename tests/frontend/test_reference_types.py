"""--dtype and --tf32 in the reference, the gate's bounds and the commands."""

import copy
import math
from dataclasses import replace

import pytest
import torch

from autotune.frontend.problem.loaded import LoadedProblem
from autotune.fusion.stage import PRODUCTS
from autotune.measure.arithmetic import Probe
from autotune.measure.gate.compare import Reference
from autotune.measure.gate.like_gpu import like_gpu
from autotune.measure.results import RejectedError
from tests.helpers.harness import PROBLEMS, autotune, problem_of

pytestmark = pytest.mark.slow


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
    text = (tmp_path / "best.py").read_text()
    assert "# Type: bfloat16." in text and "def run_reduce_0(" in text
    autotune("eval", same[0], "best.py", *same[1:], cwd=tmp_path)


def test_tf32_is_switched_on_for_the_reference_and_kept_apart_in_studies():
    exact = problem_of("x @ y", "torch.randn(4, 5), torch.randn(5, 6)", parameters="x, y")
    for problem, expected in ((replace(exact, tf32=True), {PRODUCTS: "tf32_even"}), (exact, {})):
        loaded = LoadedProblem(problem, torch.device("cpu"))
        with Probe() as probe:
            loaded.model()(*loaded.inputs())
        assert probe.arithmetic == expected
    assert replace(exact, tf32=True).digest != exact.digest

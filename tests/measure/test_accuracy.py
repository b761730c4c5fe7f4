"""The accuracy gate: the wide run, the comparison, and the whole gate under it."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from autotune.frontend.problem.loaded import LoadedProblem
from autotune.measure.gate.accuracy import check_accuracy, once
from autotune.measure.gate.model import Gate
from autotune.measure.gate.wide import run_wide, widen
from autotune.measure.results import RejectedError
from tests.helpers.harness import autotune, problem_of, problem_text

BF16 = torch.bfloat16


def test_casts_factories_and_autocast_follow_the_wide_type(device):
    def model(x):
        with torch.autocast(device, BF16):
            product = x.float() @ x.float().T
        return x.to(BF16) / 3, x.half().float() / 3, torch.full((2,), 1 / 3, dtype=BF16, device=device), product

    x = torch.randn(4, 8, device=device)
    for given, wide in ((x.to(BF16), torch.float32), (x, torch.float64)):
        exact = given.to(wide)
        wanted = exact / 3, exact / 3, exact.new_full((2,), 1 / 3), exact @ exact.T
        torch.testing.assert_close(run_wide(model, [given], wide), wanted, rtol=0, atol=0)


@pytest.mark.parametrize(("own", "wide"), [(BF16, torch.float32), (torch.float32, torch.float64)])
def test_a_wide_run_draws_the_models_own_random_numbers(own, wide, device):
    def model(x):
        torch.manual_seed(1)
        return F.dropout(x * 2, 0.5), torch.randn_like(x + 1), torch.rand_like(x.float()), (x * 1).normal_()

    x = torch.randn(50, 40, device=device).to(own)
    for got, wanted in zip(run_wide(model, [x], wide), model(x), strict=True):
        assert got.dtype == wide and torch.equal(got, wanted.to(wide))


def test_an_operation_with_no_wide_kernel_runs_in_its_own_types():
    @torch.library.custom_op("tests::halves_only", mutates_args=())
    def halves_only(x: torch.Tensor) -> torch.Tensor:
        torch._check(x.dtype == BF16)
        return x / 3

    x = torch.randn(64).to(BF16)
    got = run_wide(lambda x: (halves_only(x * 3) / 7, x.view(torch.int16)), [x], torch.float32)
    assert torch.equal(got[0], (x * 3 / 3).float() / 7) and torch.equal(got[1], x.view(torch.int16))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["flash", "cudnn", "efficient"])
def test_lowered_attention_has_a_wide_run(kind):
    extra = () if kind == "flash" else (None, False)
    operation, x = getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention"), torch.randn(2, 4, 64, 64).cuda()
    got = run_wide(lambda x: operation(x, x, x, *extra)[0], [x.to(BF16)], torch.float32)
    torch.testing.assert_close(got, F.scaled_dot_product_attention(x, x, x), atol=0.05, rtol=0.05)


def test_wide_copies_keep_their_strides_and_writes_reach_narrow_tensors():
    x, total = torch.randn(4, 8).to(BF16)[:, :5].expand(2, 4, 5), torch.zeros(5, dtype=BF16)
    assert widen(x, torch.float32).stride() == x.stride()
    run_wide(lambda x: total.add_(x[0, 0]), [x], torch.float32)
    assert torch.equal(total, x[0, 0])


def noisy(wide, share):
    return (wide + share * torch.randn_like(wide)).to(BF16)


def ratio(got, eager, wide, **how):
    return check_accuracy([got], [eager], lambda: [wide], **how).evaluator


def test_the_bound_is_a_factor_of_eagers_error_in_rms_and_at_the_worst_element():
    wide = torch.randn(100, 100)
    eager, got = noisy(wide, 0.03), noisy(wide, 0.03)
    assert 0.4 < ratio(got, eager, wide) < 0.7 and ratio(wide.to(BF16), eager, wide) < 0.1
    with pytest.raises(RejectedError, match="in rms"):
        ratio((wide + 0.08 * torch.randn_like(wide).sign()).to(BF16), eager, wide)
    got[3, 3] += 1
    with pytest.raises(RejectedError, match="at the worst element"):
        ratio(got, eager, wide)


@pytest.mark.parametrize("large", [1e4, torch.finfo(BF16).min])
def test_an_outlier_or_a_mask_hides_no_error(large):
    wide = torch.randn(300, 300)
    wide[: 1 if large > 0 else 150, : 1 if large > 0 else None] = large
    got = wide.to(BF16)
    got[-1] += 1
    with pytest.raises(RejectedError):
        ratio(got, wide.to(BF16), wide)


def test_a_stage_may_leave_roundings_out_but_may_not_truncate():
    x = torch.randn(64, 64).to(BF16)
    before_last, wide = (x * 3 + 1).tanh().float() * 5, (x.float() * 3 + 1).tanh() * 5
    eager, truncated = before_last.to(BF16), (before_last.view(torch.int32) & -65536).view(torch.float32).to(BF16)
    assert ratio(wide.to(BF16), eager, wide, is_stage=True) < 0.6
    assert ratio(truncated, eager, wide) < 1  # which the evaluator's tolerance lets through
    with pytest.raises(RejectedError, match="as a bias"):
        ratio(truncated, eager, wide, is_stage=True)


def test_a_scalar_may_be_rounded_the_other_way_where_eager_is_exact():
    wide = torch.tensor(1.0)
    assert ratio(torch.tensor(1 - 2**-8, dtype=BF16), wide.to(BF16), wide, is_stage=True) <= 1
    with pytest.raises(RejectedError):
        ratio(torch.tensor(1.04, dtype=BF16), wide.to(BF16), wide, is_stage=True)


def test_nan_and_infinity_must_be_those_of_eager_or_of_the_wide_run():
    wide = torch.randn(1000)
    wide[:2] = torch.tensor([math.nan, -math.inf])
    eager, got = noisy(wide, 0.03), noisy(wide, 0.03)
    eager[2:4] = got[2] = math.inf
    assert ratio(got, eager, wide) < 1
    for at, value in ((0, 1.0), (1, math.inf), (5, math.nan)):
        with pytest.raises(RejectedError, match="NaN"):
            ratio(got.index_fill(0, torch.tensor(at), value), eager, wide)


def test_masks_may_flip_about_as_often_as_eagers_do():
    wide = torch.randn(5000)
    assert ratio(noisy(wide, 0.03) > 0, noisy(wide, 0.03) > 0, wide > 0) < 1
    for got, eager in ((noisy(wide, 0.3) > 0, noisy(wide, 0.03) > 0), (wide > 0.01, wide > 0)):
        with pytest.raises(RejectedError, match="differs from eager"):
            ratio(got, eager, wide > 0)


def test_split_products_pass_and_with_no_wide_run_the_tolerance_decides():
    def too_large():
        raise torch.OutOfMemoryError

    eager = torch.randn(100)
    assert ratio(eager * (1 + 2e-5), eager, eager.double(), is_stage=True) < 1
    assert check_accuracy([eager * (1 + 2e-5)], [eager], once(too_large)).evaluator < 1
    with pytest.raises(RejectedError, match="evaluator's tolerance"):
        check_accuracy([eager * 1.01], [eager], once(too_large))


# Eager rounds a sum of about 64, and then takes the 64 away.
UNSTEADY = "y = (x + 64) - 64\nself.seen.copy_(y)\ncache.copy_(y)\nreturn y, y.argmax(1)"
SEEN = "self.register_buffer('seen', torch.zeros(32, 64, dtype=torch.bfloat16))"
INPUTS = "torch.randn(32, 64).bfloat16(), torch.randn(32, 64).bfloat16()"


class Exact(nn.Module):
    def __init__(self, wrong=""):
        super().__init__()
        self.wrong = wrong
        self.register_buffer("seen", torch.zeros(32, 64, dtype=BF16))

    def forward(self, x, cache):
        self.seen.copy_(x + (self.wrong == "seen"))
        cache.copy_(x + (self.wrong == "an input"))
        return x + (self.wrong == "output 0"), x.argmin(1) if self.wrong == "output 1" else x.argmax(1)


@pytest.mark.parametrize("wrong", ["", "seen", "an input", "output 0", "output 1"])
@torch.no_grad()
def test_the_whole_gate_holds_results_state_and_inputs_to_eagers_accuracy(wrong, device):
    problem = LoadedProblem(problem_of(UNSTEADY, INPUTS, SEEN, "x, cache"), torch.device(device))
    gate = Gate(problem, Exact(wrong).to(device), {}, 0, "accuracy")
    if wrong:
        with pytest.raises(RejectedError, match=wrong):
            gate.run()
    else:
        assert gate.run().evaluator < 1 and "repeated runs" in gate.checks


@pytest.mark.slow
def test_the_commands_carry_the_gate_and_the_evaluator_names_it(tmp_path):
    def run(*words, **how):
        return autotune(*words, "--device", "cpu", cwd=tmp_path, **how)

    inputs = "torch.randn(32, 64).bfloat16()"
    (tmp_path / "p.py").write_text(problem_text("(x + 64) - 64", inputs))
    for name, forward in (("exact.py", "x.clone()"), ("wrong.py", "x + 1")):
        (tmp_path / name).write_text(problem_text(forward, inputs).replace("class Model", "class ModelNew"))
    assert "`--gate accuracy`" in run("eval", "p.py", "exact.py", status=1)["detail"]
    assert "--gate" not in run("eval", "p.py", "wrong.py", status=1)["detail"]
    assert run("eval", "p.py", "exact.py", "--gate", "accuracy")["correct"]

    assert run("search", "p.py", "--trials", 1, "--gate", "accuracy")["conditions"]["gate"] == "accuracy"
    verified = run("export", "p.py", "-o", "out.py", "--verify", "--gate", "accuracy")["verification"]
    assert "every occurrence of each stage" in verified["checks"]
    assert "# Gate: accuracy." in (tmp_path / "out.py").read_text()
    assert run("search", "p.py", "--trials", 1)["new_trials"] == 1
    run("export", "p.py", "-o", "out.py")
    assert "# Gate: evaluator" in (tmp_path / "out.py").read_text()

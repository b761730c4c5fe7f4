"""The gate on submissions that are not ours."""

import contextlib
import math

import pytest
import torch

from autotune.frontend.problem.loaded import LoadedProblem
from autotune.frontend.problem.source import Problem
from autotune.measure.gate import compare
from autotune.measure.gate.compare import Reference
from autotune.measure.gate.model import Gate
from autotune.measure.results import RejectedError
from tests.helpers.harness import PROBLEMS, SMALL, problem_text


@torch.no_grad()
def gate(problem, forward, device):
    """The problem's own model, with another forward."""
    if isinstance(problem, str):
        problem = Problem(PROBLEMS / "p.py", problem)
    loaded = LoadedProblem(problem, torch.device(device))
    submission = loaded.construct(type("ModelNew", (loaded.namespace["Model"],), {"forward": forward}), 0)
    passing = Gate(loaded, submission, {}, 0)
    passing.run()
    return passing


def test_zeros_for_a_wide_softmax_fail(device):
    with pytest.raises(RejectedError, match="relative bound"):
        gate(problem_text("x.softmax(1)", "torch.rand(2, 100_000)"), lambda self, x: x * 0, device)


def test_zeros_pass_where_they_are_the_answer(device):
    assert (
        "repeated runs"
        in gate(problem_text("x - x", "torch.rand(2, 9)"), lambda self, x: torch.zeros_like(x), device).checks
    )


def test_running_statistics_in_training_mode_fail_with_both_errors(device):
    def forward(self, x):
        norm = self.bn
        return (
            torch.nn.functional.batch_norm(self.conv(x), norm.running_mean, norm.running_var, norm.weight, norm.bias)
            * 2
        )

    with pytest.raises(RejectedError, match="off by up to") as miss:
        gate(Problem.read(PROBLEMS / "73.py", SMALL), forward, device)
    assert miss.value.figures["max_error"] > 5 > miss.value.figures["mean_error"] > 1


def test_a_fixed_shape_fails_and_the_shape_is_named(device):
    with pytest.raises(RejectedError, match=r"inputs of shape \(3, \d+, \d+\)"):
        gate(Problem.read(PROBLEMS / "23.py"), lambda self, x: x.sum(0) / 4, device)


def test_refusing_another_batch_is_allowed_and_noted(device):
    def forward(self, x):
        assert len(x) == 4, "only 4"
        return x + 1

    assert (
        "refuses a batch of 1: AssertionError: only 4"
        in gate(problem_text("x + 1", "torch.rand(4, 9)"), forward, device).notes[0]
    )


def test_a_less_exact_reference_is_named(device):
    with pytest.raises(
        RejectedError, match=r"reference is the less exact: against float64 it is off by 0.0\d+, and this by"
    ):
        gate(problem_text("(x + 1e6) - 1e6", "torch.rand(2, 50)"), lambda self, x: x.clone(), device)


def test_an_error_near_the_tolerance_is_flagged(device):
    passing = gate(problem_text("x", "torch.rand(2, 50) + 100"), lambda self, x: x * (1 + 0.9e-4), device)
    assert "another seed may fail" in passing.notes[0]


def test_masks_and_indices_are_never_scaled(device):
    def forward(self, x, mask, index):
        return torch.where(mask == 1, x, 0)[:, index]

    inputs = "torch.rand(4, 9), (torch.rand(4, 9) > 0.5).float(), torch.tensor([8, 1])"
    assert (
        "signed inputs times 3"
        in gate(problem_text("(x * mask)[:, index]", inputs, parameters="x, mask, index"), forward, device).checks
    )


def test_indices_may_differ_only_between_ties(device):
    problem = problem_text("(x.clamp(max=2)).argmax(1)", "torch.rand(6, 40)")  # times 3, many values tie at 2
    assert gate(problem, lambda self, x: x.argmax(1), device).checks
    with pytest.raises(RejectedError, match="signed inputs"):
        gate(problem, lambda self, x: x.abs().argmax(1), device)


def test_an_error_in_the_last_chunk_is_found(monkeypatch):
    monkeypatch.setattr(compare, "CHUNK", 16)
    wanted = torch.ones(100)
    got = wanted.clone()
    got[-1] = 3
    errors = compare.measure_errors(got, wanted, 1.0)
    assert (errors.largest, errors.mean) == (2, 0.02)


def test_inputs_that_the_model_itself_refuses_are_left_out_and_noted():
    problem = problem_text("F.binary_cross_entropy(x, x.detach())", "torch.rand(4, 9)")
    passing = gate(problem, lambda self, x: torch.nn.functional.binary_cross_entropy(x, x), "cpu")
    assert "Not checked with signed inputs times 3" in passing.notes[0] and "repeated runs" in passing.checks


@pytest.mark.parametrize(
    ("ours", "passes"),
    [
        ([1.0, math.inf, math.inf, math.nan], True),
        ([1.0, math.inf, 2.0, 0.0], True),
        ([1.0, math.inf, 3.0, 0.0], False),
        ([1.0, 2.0, 2.0, 0.0], False),
        ([1.0, -math.inf, 2.0, 0.0], False),
        ([1.0, math.inf, math.nan, 0.0], False),
        ([math.inf, math.inf, 2.0, 0.0], False),
    ],
)
def test_where_the_reference_overflowed_only_the_true_value_may_stand_in(ours, passes):
    exact = torch.tensor([1.0, 1e50, 2.0, 0.0], dtype=torch.float64)
    reference = Reference([torch.tensor([1.0, math.inf, math.inf, math.nan])], lambda: [exact])
    with contextlib.nullcontext() if passes else pytest.raises(RejectedError):
        reference.check([torch.tensor(ours)], like_evaluator=False)
    if passes and ours[2] == 2.0:
        with pytest.raises(RejectedError):
            reference.check([torch.tensor(ours)], like_evaluator=True)

"""The gate on what KernelBench's evaluator does otherwise: it casts every input, and seeds only once."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from autotune.measure.results import RejectedError
from tests.helpers.harness import problem_of
from tests.measure.test_gate import gate

MASKED = problem_of("x * mask", "torch.rand(4, 9), torch.rand(4, 9) > 0.5", parameters="x, mask")
CAST = "every input cast to torch.float32, as by KernelBench's evaluator"


def test_a_submission_takes_a_mask_as_floats(device):
    assert CAST in gate(MASKED, lambda self, x, mask: torch.where(mask != 0, x, 0), device).checks
    with pytest.raises(RejectedError, match=f"With {CAST}, it raises"):
        gate(MASKED, lambda self, x, mask: torch.where(mask, x, 0), device)
    with pytest.raises(RejectedError, match=f"With {CAST}, the output is off"):
        gate(MASKED, lambda self, x, mask: x * mask.view(torch.uint8)[:, :9], device)


def test_the_model_is_cast_too_and_gets_its_own_weights_back(device):
    problem = problem_of("self.fc(x)", "torch.rand(4, 9).double()", "self.fc = nn.Linear(9, 3, dtype=torch.float64)")
    passing = gate(problem, lambda self, x: x @ self.fc.weight.T + self.fc.bias, device)
    assert CAST in passing.checks and not passing.notes
    for model in (passing.model, passing.submission):
        torch.testing.assert_close(model.state_dict(), passing.problem.model().state_dict(), rtol=0, atol=0)


def test_float_inputs_need_no_such_check():
    assert CAST not in gate(problem_of("-x", "torch.rand(4, 9)"), lambda self, x: -x, "cpu").checks


def test_labels_that_the_model_needs_as_integers_are_noted(device):
    problem = problem_of("F.cross_entropy(x, y)", "torch.rand(4, 9), torch.randint(9, (4,))", parameters="x, y")
    passing = gate(problem, lambda self, x, y: F.nll_loss(x.log_softmax(1), y), device)
    [note] = passing.notes
    assert CAST not in passing.checks and "evaluator cannot run this problem: it casts every input to" in note


def test_an_index_is_not_rounded_out_of_range(device):
    problem = problem_of("x[at.long()]", "torch.rand(512, 4), torch.tensor([3, 511])", parameters="x, at")
    notes = gate(replace(problem, dtype="bfloat16"), lambda self, x, at: x[at.long()], device).notes
    assert "if input 1 holds indices: its cast to torch.bfloat16 rounds 511 to 512." in notes[-1]
    assert "Not checked with other batch sizes" in notes[0] and "index takes values from -1 to 0, not 3" in notes[0]


@pytest.mark.parametrize(("scale", "is_noted"), [(1.0, True), (1e-6, False)])
def test_a_random_model_is_noted_where_two_calls_differ(device, scale, is_noted):
    problem = problem_of(f"F.dropout(x) * {scale}", "torch.rand(4, 9)")
    notes = gate(problem, lambda self, x: F.dropout(x) * scale, device).notes
    assert ["evaluator cannot accept any submission" in note for note in notes] == [True] * is_noted

import pytest
from gradient_mutants import MUTANTS, PROGRAM, gradient_runner

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runner(device):
    with gradient_runner(device) as runner:
        yield runner


def test_the_gate_accepts_the_unmutated_backward(runner):
    result = runner.gate()
    assert result.verdict.passed, result.verdict.detail
    assert result.checks == ("the call's own inputs", "other inputs", "redrawn weights")


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.bug)
def test_a_bug_in_a_backward_is_rejected(runner, mutant):
    result = runner.gate(mutant)
    assert result.verdict.cause == "wrong"
    assert set(result.failed_stages) <= (set() if mutant.site == PROGRAM else {runner.stage_of(mutant.site)})

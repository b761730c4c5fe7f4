import pytest
from deep_mutants import DTYPES, MUTANTS, deep_runner

from autotune.measure.gate.model import AUDIT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runner(device):
    with deep_runner(device) as runner:
        yield runner


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_accuracy_gate_accepts_the_unmutated_model(runner, dtype):
    result = runner.gate(dtype)
    assert result.verdict.passed, result.verdict.detail
    assert AUDIT in result.checks


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: f"{mutant.dtype}: {mutant.bug}")
def test_a_bug_in_one_layer_is_rejected_with_its_stage_and_its_layer(runner, mutant):
    result, stage = runner.gate(mutant.dtype, mutant), runner.stage_of(mutant).name
    assert result.verdict.cause == "wrong" and list(result.failed_stages) == [stage]
    assert f"in {stage} at {mutant.site[1]} (" in result.verdict.detail and "deep_model.py:" in result.verdict.detail

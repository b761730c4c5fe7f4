import pytest
from mutants import MUTANTS, SUBJECTS, mutant_runner

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runners():
    with mutant_runner("cpu") as host, mutant_runner("cuda") as gpu:
        yield {name: gpu if subject.needs_gpu else host for name, subject in SUBJECTS.items()}


def marked(value, subject, name):
    return pytest.param(value, marks=[pytest.mark.gpu] * SUBJECTS[subject].needs_gpu, id=name)


@pytest.mark.parametrize("subject", [marked(name, name, name) for name in SUBJECTS])
def test_the_gate_accepts_each_unmutated_template(runners, subject):
    verdict = runners[subject].gate(subject)
    assert verdict.passed, verdict.detail


@pytest.mark.parametrize("mutant", [marked(mutant, mutant.subject, mutant.bug) for mutant in MUTANTS])
def test_the_gate_rejects_each_mutant(runners, mutant):
    # A mutant that does not build would prove nothing.
    assert runners[mutant.subject].gate(mutant.subject, mutant).cause in ("wrong", "stray_write", "crash")


def test_the_mutants_that_need_a_gpu_still_apply_to_their_templates(runners):
    for mutant in (each for each in MUTANTS if SUBJECTS[each.subject].needs_gpu):
        _, text, _ = runners[mutant.subject].render(mutant.subject, mutant)
        assert mutant.new in text

"""Trials belong to a stage's key, and outlive a change to the rest of the model."""

from dataclasses import replace

import pytest

from autotune.frontend.custom.template import Template
from autotune.frontend.problem.source import Problem
from autotune.measure.results import TrialResult
from autotune.options import Options
from autotune.report.files import runs_in
from autotune.search import stages
from autotune.search.problem_stages import ProblemStages
from autotune.search.store.file import open_study
from autotune.search.store.trials import read_runs
from autotune.workers.devices import Device
from tests.helpers.harness import ROOT, autotune, plan_of, problem_of, problem_text
from tests.search.test_study import CONDITIONS, store_of

pytestmark = pytest.mark.slow

H100 = Device("cuda", "cuda:0", "H100", "90", 227 << 10, "2.11", ())
EXAMPLES = ROOT / "docs" / "examples"
SHAPE = [4, 8, 12, 12]
LAYERS = {
    "pointwise": ("(X * self.NAME).tanh()", "nn.Parameter(torch.rand(12))"),
    "reduce": ("self.NAME(X)", "nn.LayerNorm(12)"),
    "BatchNorm": ("self.NAME(X).relu()", "nn.BatchNorm2d(8)"),
    "matmul": ("self.NAME(X).relu()", "nn.Linear(12, 32)"),
    "conv": ("self.NAME(X).relu()", "nn.Conv2d(8, 8, 3)"),
    "window": ("self.NAME(X)", "nn.MaxPool2d(2)"),
    "scan": ("X.cumsum(3)", "None"),
}


def keys_of(problem, shape=SHAPE, arithmetic=None, **changed):
    conditions = CONDITIONS | {"shapes": [shape], "problem": problem.digest} | changed
    return list(ProblemStages("p.py", plan_of(problem), H100, Options(), conditions, arithmetic or {}).keys.values())


def layer(kind, name="a", around="{}", given="x", parameter="x", shape=SHAPE):
    call, made = LAYERS[kind]
    forward = around.format(call.replace("NAME", name).replace("X", given))
    return problem_of(forward, f"torch.rand{tuple(shape)}", f"self.{name} = {made}", parameter)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_key_holds_no_name_and_nothing_of_other_stages(kind):
    [alone] = keys_of(layer(kind))
    among_others = keys_of(layer(kind, "other", "{}.msort().exp()", "image.sin().msort()", "image"))
    assert len(among_others) == 3 and among_others[1] == alone


def test_a_key_holds_all_that_decides_a_trial(monkeypatch):
    problem = layer("matmul")
    [stage] = plan_of(problem).stages.values()
    keys = [
        *keys_of(problem),
        *keys_of(layer("matmul", shape=(wider := [6, *SHAPE[1:]])), wider),  # a run-time size
        *keys_of(problem, [2, *SHAPE[1:]]),  # as on the host
        *keys_of(problem, vary={"batch": [1, 4]}),
        *keys_of(layer("matmul", given="x.mT.msort()")),  # a strided operand
        *keys_of(replace(problem, dtype="float16")),
        *keys_of(problem, arithmetic={stage.layer: "tf32_even"}),
        *(keys_of(problem, **{name: "other"})[0] for name in ("device", "compiler", "torch", "flags", "tf32")),
        *(keys_of(replace(layer("BatchNorm"), mode=mode))[0] for mode in ("train", "eval")),
    ]
    monkeypatch.setattr(stages, "template_digest", lambda family: "edited")
    keys += keys_of(problem)
    assert len(set(keys)) == len(keys) == 15


def test_a_users_template_inherits_no_verdict_from_a_model_that_computes_something_else():
    template, problem = Template.read(EXAMPLES / "swish.cu.j2"), Problem.read(EXAMPLES / "swish.py")
    edited = replace(problem, text=problem.text.replace("sigmoid", "tanh").replace("silu", "gelu"))
    first, second = (
        ProblemStages("p.py", plan_of(each), H100, Options(), CONDITIONS, {}, template) for each in (problem, edited)
    )
    assert first.plan.stages["custom_0"].key == second.plan.stages["custom_0"].key and first.keys != second.keys


def test_a_run_inherits_when_it_is_opened_and_its_numbers_never_change(tmp_path):
    def opened(problem, **keys):
        return store_of(storage, CONDITIONS | {"problem": problem}, keys)

    def measure(store, stage, **verdict):
        store.tell(store.ask(stage), TrialResult(ms=1.0, **verdict))

    def held(run):
        return {trial.number: (trial.stage, trial.verdict.same_as) for trial in run.trials}

    with open_study(tmp_path / "s.db", writing=True) as storage:
        first = opened("first", a="A", b="B")
        for stage in "aba":
            measure(first, stage, binary=stage)
        second = opened("second", c="C", renamed="B")
        assert held(second.run) == {1: ("renamed", None)}
        measure(second, "renamed", binary="new")
        measure(second, "renamed", binary="new", same_as=0)
        assert list(map(held, read_runs(storage))) == [held(second.run), held(first.run)]

        again = opened("first", a="A", b="B")
        assert held(again.run) == held(first.run) | {3: ("b", None), 4: ("b", 3)}
        assert read_runs(storage)[0].trials == again.run.trials
    assert len({frozenset(trial.config.items()) for trial in again.run.trials if trial.stage == "b"}) == 3


def test_a_stage_that_only_failed_gets_another_chance_in_another_model(tmp_path):
    with open_study(tmp_path / "s.db", writing=True) as storage:
        first = store_of(storage, keys={"failed": "A", "mixed": "B"})
        for stage, cause in (("failed", "out_of_memory"), ("mixed", "wrong"), ("mixed", None)):
            first.tell(first.ask(stage), TrialResult(cause, ms=None if cause else 1.0))
        first.mark_tuned(3)
        second = store_of(storage, CONDITIONS | {"problem": "smaller"}, {"failed": "A", "mixed": "B"})
        assert [trial.stage for trial in second.run.trials] == ["mixed", "mixed"]
        assert (second.tuned_stages(3), second.tuned_stages(4)) == ({"mixed"}, set())


def test_after_one_of_twenty_layers_changes_only_its_stage_is_measured(tmp_path):
    def search(gains, trials):
        """Gives the stages that were measured. Sorting stays in PyTorch, and so keeps the layers apart."""
        layers = "".join(f"x = (x * {gain}).sin().msort()\n" for gain in gains)
        (tmp_path / "p.py").write_text(problem_text(f"{layers}return x", "torch.rand(4, 8)"))
        before = measured()
        report = autotune("search", "p.py", "--trials", trials, "--device", "cpu", cwd=tmp_path)
        assert report["submission"] and report["new_trials"] == len(measured()) - len(before)
        return report, [trial.stage for trial in runs_in(study)[0].trials if trial.verdict not in before]

    def measured():
        return {trial.verdict for run in runs_in(study) for trial in run.trials} if study.exists() else set()

    study, gains = tmp_path / "studies" / "p.db", [1 + layer / 128 for layer in range(1, 21)]
    _, first = search(gains, 22)
    assert (len(first), len(set(first))) == (22, 20)
    changed = max(first, key=first.count)
    gains[int(changed.rpartition("_")[2])] = 0.75
    report, again = search(gains, 22)
    assert again == [changed] * first.count(changed) and report["trials"] == 22
    assert f"{22 - len(again)} trials of stages that are the same" in report["warnings"][0]

    report, again = search([0.5, *gains], 22)  # the budget is spent, and every stage has another name
    assert (again, report["trials"]) == (["pointwise_0"], 23)


def test_a_stage_that_a_short_search_never_reached_gets_its_first_trial_in_another_model(tmp_path):
    def search(forward):
        (tmp_path / "p.py").write_text(problem_text(forward, "torch.rand(4, 8)"))
        report = autotune("search", "p.py", "--trials", 2, "--device", "cpu", cwd=tmp_path)
        return [stage["trial"] is not None for stage in report["stages"]]

    reached = search("x.sin().msort().cos().msort().exp()")
    assert sorted(reached) == [False, True, True]
    assert search(f"x.tanh().msort().{('sin', 'cos', 'exp')[reached.index(False)]}()") == [True, True]

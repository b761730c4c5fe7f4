"""plan, show and report on stored runs: live models, and problem files under each gate."""

import os
from dataclasses import replace

import pytest

import autotune as api
from autotune.cli.commands import _export_command
from autotune.fusion.parts import parts_of
from autotune.report.files import latest_run
from autotune.search.problem import plan_in_child
from tests.helpers.harness import problem_text
from tests.helpers.sandbox import autotune
from tests.report.runs import live_run, lost, only_replayed, store

NAMES = ["ViT.forward (x 8 x 3)", "Llama.forward (input_ids 1 x 1)", "Llama.forward (input_ids 1 x 2048)"]
LAYERS = "self.layers = nn.ModuleList(nn.Linear(4096, 4096) for _ in range(3))"
FORWARD = "x = x.exp().msort()\nfor layer in self.layers:\n    x = layer(x).relu()\nreturn x"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    path = tmp_path_factory.mktemp("cache") / "models.db"
    for name, change in zip(reversed(NAMES), (replace, only_replayed, lost), strict=True):
        run = change(live_run(name))
        store(replace(run, conditions=run.conditions | {"problem": name}), path)
    return path


@pytest.fixture
def problem(tmp_path):
    (path := tmp_path / "p.py").write_text(problem_text(FORWARD, "torch.rand(512, 4096)", LAYERS))
    return path


def run_of(problem, gate, **changes):
    conditions = {"problem": api.Options().problem(problem).digest, "gate": gate, "settings": {}, "own_code": None}
    return replace(live_run("p.py"), conditions=conditions | {"device": "H100", "device_type": "cuda"}, **changes)


@pytest.mark.slow
@pytest.mark.parametrize("command", [["show"], ["plan"], ["report", "-o", "page.html"]])
def test_a_study_alone_gives_its_live_models_the_latest_first(study, tmp_path, command):
    report = autotune(*command, "--study", study, cwd=tmp_path)
    assert [(run["problem"], run["gate"]) for run in report["models"]] == [(name, "accuracy") for name in NAMES]
    assert [run["parts"][0]["reason"] for run in report["models"]] == ["slower", "slower", None]
    text = (tmp_path / "page.html").read_text() if "report" in command else report["log"]
    phrases = [*NAMES, "accuracy gate", "model.layers.{0..15}.mlp.up_proj", "replayed from a CUDA graph", "as it is"]
    assert [phrase for phrase in phrases if phrase not in text] == []
    assert "autotune export" not in text and "--no-library" not in text


@pytest.mark.slow
def test_the_shared_study_is_the_default(study, tmp_path):
    here = {"cwd": tmp_path, "env": {**os.environ, "AUTOTUNE_CACHE": str(study.parent)}}
    listed = autotune("show", **here)
    assert [run["problem"] for run in listed["studies"]] == NAMES and f"show --study {study}" in listed["log"]
    for command in ("show", "plan"):
        assert [run["problem"] for run in autotune(command, "--model", "llama", **here)["models"]] == NAMES[1:]


def test_bad_input_is_explained(study, problem, tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_CACHE", str(tmp_path))
    store(run_of(problem, "evaluator"), of_files := tmp_path / "p.db")
    for call, message in [
        (
            lambda: api.show(study=study, model="bert"),
            "no live model with 'bert' in its name. It holds: 5 trials of ViT",
        ),
        (lambda: api.show(problem, model="bert"), "does not go with a PROBLEM"),
        (api.make_plan, "Name a PROBLEM or a --study"),
        (lambda: api.make_plan(study=of_files), "has no live model, so name a PROBLEM"),
        (lambda: api.report(study=study), "Name the page to write"),
        (lambda: api.report(study=study, output=study), "would overwrite"),
    ]:
        with pytest.raises(api.InputError, match=message):
            call()
    assert [run["problem"] for run in api.show(study=of_files)["studies"]] == ["p.py"]


def test_runs_are_told_apart_by_their_gate(problem, tmp_path):
    study, accuracy = tmp_path / "p.db", api.Options(gate="accuracy")
    store(run_of(problem, "accuracy"), study)
    assert api.show(problem, study=study)["gate"] == "accuracy"
    with pytest.raises(api.InputError, match="Add --gate accuracy"):
        api.export(problem, tmp_path / "out.py", study=study)
    for gate in ("evaluator", "accuracy"):
        store(run_of(problem, gate), study)
    for options in (api.Options(), accuracy):
        assert latest_run(options.problem(problem), study, options)[0].conditions["gate"] == options.gate
    assert "--gate accuracy" in _export_command(problem, None, {}, accuracy)


@pytest.mark.slow
def test_a_plan_is_estimated_until_its_study_has_a_profile(problem, tmp_path):
    report = autotune("plan", problem, "--study", study := tmp_path / "p.db")
    first = report["parts"][0]
    assert (first["ops"], first["modules"], first["repeats"]) == (["linear", "relu"], ["layers.{0..2}"], 3)
    assert (
        " at p.py:13" in report["log"] and first["share"] > 0.9 and first["configs"] > 1 and len(report["stages"]) == 4
    )
    assert report["estimated"] and "estimated from bytes and flops" in report["log"]

    parts = parts_of(plan_in_child(api.Options().problem(problem), for_host=False).tuned)
    parts = [replace(part, eager_ms=1.0 if part.template else 6.0) for part in parts]
    store(run_of(problem, "evaluator", parts=parts, trials=[]), study)
    report = autotune("plan", problem, "--study", study)
    assert [(row["share"], row["reason"]) for row in report["parts"][:2]] == [(0.6, "no template"), (0.3, "untried")]
    assert not report["estimated"] and "on H100" in report["log"]

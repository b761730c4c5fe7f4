"""A stored winner is written only as it was gated, for the model as it is now, and only if it beats PyTorch."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from autotune.codegen.module import module_text
from autotune.digest import digest
from autotune.frontend.custom.template import Template
from autotune.frontend.problem.source import Problem
from autotune.measure.build.result import Build
from autotune.measure.results import ModelResult, TrialResult
from autotune.options import Options
from autotune.report.files import runs_in
from autotune.report.summaries import of_run
from autotune.search import selection as selecting
from autotune.search.problem_stages import ProblemStages, plan_digest
from autotune.search.selection import Selection
from autotune.search.store.file import open_study
from autotune.search.store.records import Run, StageResult, Trial, Winner
from tests.helpers.harness import PROBLEMS, Export, autotune, plan_of, problem_of, problem_text
from tests.search.test_stage_keys import EXAMPLES, H100
from tests.search.test_study import CONDITIONS

pytestmark = pytest.mark.slow

HOST = ("--device", "cpu", "--trials", 1, "--jobs", 1)
ON_A_GPU = CONDITIONS | {"device_type": "cuda", "settings": {}}


def selection_of(stages, run, result):
    """On a GPU that is not there: everything builds, and the gate always gives that result."""
    client = SimpleNamespace(gate=lambda *arguments, **how: result, retime=lambda *arguments, **how: None)
    clients = SimpleNamespace(first=client, on_one_device=lambda work: work(client))
    return Selection(stages, run, clients, SimpleNamespace(all=lambda jobs: [Build("built") for _ in jobs]))


def exported(path):
    exec(path.read_text(), namespace := {})
    return namespace["ModelNew"]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("x.tanh() @ x.tanh().sort(0).values", "x.tanh() @ x.tanh().sort(1).values"),
        ("y = x.tanh()\nreturn torch.linalg.solve(y, x)", "y = x.tanh()\nreturn torch.linalg.solve(x, y)"),
        ("y = x.tanh()\nreturn x, y", "y = x.tanh()\nreturn y, x"),
    ],
    ids=["an argument", "the wiring", "the results"],
)
def test_models_with_the_same_stages_have_runs_of_their_own(one, other):
    first, second = (plan_of(problem_of(forward, "torch.randn(4, 4)")) for forward in (one, other))
    assert [stage.key for stage in first.tuned.stages] == [stage.key for stage in second.tuned.stages]
    assert plan_digest(first) != plan_digest(second)


def test_an_edited_import_and_a_damaged_winner_are_not_exported(tmp_path):
    (tmp_path / "order.py").write_text("DESCENDING = False\n")
    problem = "from order import DESCENDING\n" + problem_text("x.sort(1, DESCENDING).values * 2", "torch.randn(4, 8)")
    (tmp_path / "p.py").write_text(problem)
    x, out, study = torch.randn(4, 8), tmp_path / "out.py", tmp_path / "studies" / "p.db"
    autotune("search", "p.py", *HOST, cwd=tmp_path)
    assert autotune("export", "p.py", "-o", out, cwd=tmp_path)["warnings"] == []

    study.write_bytes(study.read_bytes().replace(b"sort.default(x, 1, False)", b"sort.default(x, 0, False)"))
    assert "gated again" in autotune("export", "p.py", "-o", out, cwd=tmp_path)["warnings"][0]
    torch.testing.assert_close(exported(out)()(x), x.sort(1).values * 2)

    (tmp_path / "order.py").write_text("DESCENDING = True  # edited\n")
    assert "gated again" in autotune("export", "p.py", "-o", out, cwd=tmp_path)["warnings"][0]
    torch.testing.assert_close(exported(out)()(x), x.sort(1, True).values * 2)
    assert "imports" in autotune("search", "p.py", *HOST, cwd=tmp_path)["warnings"][0]


def rewrite(study, attribute, change):
    with open_study(study, writing=True) as storage:
        found = storage.attributes(attribute).items()
        storage.write({name: {attribute: change(stored[attribute])} for name, stored in found})


def test_after_an_upgrade_a_templates_winner_is_gated_again_and_a_search_renews_it(tmp_path):
    def by_an_older_runtime(winner):
        text = winner["submission"] + "# older\n"
        return winner | {"submission": text, "checksum": digest(text)}

    study, out = tmp_path / "s.db", tmp_path / "out.py"
    words = [EXAMPLES / "swish.py", "--study", study, "--template", EXAMPLES / "swish.cu.j2"]
    autotune("search", *words, *HOST)
    rewrite(study, "winner", by_an_older_runtime)
    assert autotune("search", *words, *HOST)["new_trials"] == 0
    assert autotune("export", *words, "-o", out)["warnings"] == [] and "# older" not in out.read_text()

    rewrite(study, "run", lambda run: run | {"conditions": run["conditions"] | {"plan": "older", "device": "old cpu"}})
    found = autotune("export", *words, "-o", out)
    assert f"gated again, on {found['device']}" in found["warnings"][0] and found["device"] != "old cpu"


def test_a_submissions_winner_is_not_exported_for_an_edited_import(tmp_path):
    (tmp_path / "gain.py").write_text("GAIN = 2\n")
    (tmp_path / "p.py").write_text("from gain import GAIN\n" + problem_text("x * GAIN", "torch.randn(4, 8)"))
    theirs = problem_text("x * int('#define GAIN 2'[-1])", "").replace("class Model", "class ModelNew")
    (tmp_path / "theirs.py").write_text(theirs)
    flags = ["--submission", "theirs.py", "--knob", "GAIN=2"]
    autotune("search", "p.py", *flags, *HOST, cwd=tmp_path)
    (tmp_path / "gain.py").write_text("GAIN = 3\n")
    assert "gated again" in autotune("export", "p.py", "-o", "out.py", status=2, cwd=tmp_path)["error"]
    assert "fails now" in autotune("export", "p.py", *flags, "-o", "out.py", status=1, cwd=tmp_path)["error"]
    assert not (tmp_path / "out.py").exists()


def test_without_its_gpu_an_outdated_winner_is_refused_plainly_and_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    study, out = Path(shutil.copy(Path(__file__).parent / "studies" / "format-1.db", tmp_path)), tmp_path / "out.py"
    rewrite(
        study, "run", lambda run: run | {"conditions": run["conditions"] | {"device_type": "cuda", "device": "H100"}}
    )
    before, words = runs_in(study), ["export", PROBLEMS / "23.py", "--study", study, "-o", out]
    error = autotune(*words, status=2)["error"]
    assert "gated again on a GPU" in error and "H100" in error and "--device cpu" not in error
    assert "has no trials" in autotune(*words, "--device", "cpu", status=2)["error"]
    assert runs_in(study) == before and not out.exists()


@pytest.mark.parametrize("format", ["submission", "module"])
def test_a_winner_of_format_1_is_exported_with_todays_guards(tmp_path, format):
    study = shutil.copy(Path(__file__).parent / "studies" / "format-1.db", tmp_path)
    [stored] = autotune("show", "--study", study)["studies"]
    out = tmp_path / "out.py"
    report = autotune("export", PROBLEMS / "23.py", "--study", study, "-o", out, "--format", format)
    old, new = stored["best"]["config"], report["best"]["config"]
    assert {knob: new[knob] for knob in old} == old and "KEEP" in new.keys() - old.keys()  # it had no such knob
    assert "require_eager_call" in out.read_text() and f"KEEP={new['KEEP']}" in out.read_text()
    assert autotune("show", "--study", study)["studies"] == [stored]


@pytest.mark.parametrize(
    ("options", "is_written"),
    [(Options(), False), (Options(library=False), True), (Options(template=EXAMPLES / "swish.cu.j2"), True)],
    ids=["by default", "--no-library", "--template"],
)
def test_pytorch_competes_for_the_whole(options, is_written):
    template = options.template and Template.read(options.template)
    plan = plan_of(Problem.read(EXAMPLES / "swish.py"))
    stages = ProblemStages("p.py", plan, H100, options, ON_A_GPU, {}, template)
    [(name, space)] = stages.spaces.items()
    run = Run("", "p.py", ON_A_GPU, trials=[Trial(0, name, space.defaults()[0], TrialResult(ms=1.0))])
    winner = selection_of(stages, run, ModelResult(TrialResult(ms=1.2), eager_ms=1.0)).with_trial(0)
    report = of_run(replace(run, winner=winner), Path("p.db"))
    assert (report["submission"], report["slower_than_eager"]) == (is_written, True)
    assert is_written or "0.83x" in report["why"] and "--no-library" in report["why"]


def test_a_trial_that_the_templates_constraints_have_since_ruled_out_does_not_win():
    plan, template = plan_of(Problem.read(EXAMPLES / "swish.py")), Template.read(EXAMPLES / "swish.cu.j2")
    stages = ProblemStages("p.py", plan, H100, Options(), ON_A_GPU, {}, template)
    configs = [{"THREADS": 256, "ROWS": 8}, {"THREADS": 96, "ROWS": 1}, {"THREADS": 64, "ROWS": 1}]
    trials = [Trial(at, "custom_0", config, TrialResult(ms=1.0 + at)) for at, config in enumerate(configs)]
    winner = selection_of(stages, Run("", "p.py", ON_A_GPU, 0, trials), ModelResult(TrialResult(ms=1.0))).winner()
    assert winner.kernels == {"custom_0": configs[1]}  # a value that --knob once added still counts


def chain_of_stages(count):
    """Stages that differ, with a trial for each."""
    plan = plan_of(problem_of("x" + "".join(f".msort().add({at + 1})" for at in range(count)), "torch.randn(4, 8)"))
    stages = ProblemStages("p.py", plan, H100, Options(), ON_A_GPU, {})
    firsts = enumerate(stages.spaces.items())
    trials = [Trial(at, name, space.defaults()[0], TrialResult(ms=0.02)) for at, (name, space) in firsts]
    return stages, Run("", "p.py", ON_A_GPU, 0, trials)


def test_halves_of_a_model_that_fails_with_any_kernel_are_tried_only_so_often(monkeypatch):
    monkeypatch.setattr(selecting, "MOST_GATED", 4)
    selection = selection_of(*chain_of_stages(8), ModelResult(TrialResult("wrong", "unsteady")))
    winner = selection.winner()
    assert len(selection._gated) == 4 and not winner.submission
    assert winner.rejected == dict.fromkeys(range(8), "unsteady")


@pytest.mark.parametrize(("count", "eager_ms", "is_ours"), [(2, 0.01, False), (3, 0.01, True)])
def test_pytorch_must_also_win_back_the_hosts_time_in_a_model_of_several_stages(count, eager_ms, is_ours):
    stages, run = chain_of_stages(count)
    stages.retime = lambda *arguments: [0.02, eager_ms]
    assert bool(selection_of(stages, run, ModelResult(TrialResult(ms=1.0))).winner().submission) == is_ours


def test_a_winner_finds_its_stages_after_they_were_renamed_and_one_was_fused_away():
    plan = plan_of(problem_of("x.softmax(1).msort().exp().msort().sin()", "torch.randn(4, 8)"))
    stages = ProblemStages("p.py", plan, H100, Options(), ON_A_GPU, {})
    row, flat, _ = (space.defaults()[0] for space in stages.spaces.values())
    old = {"copy_0": flat, "rows_1": row, "flat_2": flat | {"THREADS": 128, "GONE": 1}, "flat_3": flat}
    trials = [Trial(at, name, config, TrialResult(ms=1.0)) for at, (name, config) in enumerate(old.items())]
    results = [StageResult(name, None if at == 3 else at, at, 1.0, 1.0) for at, name in enumerate(old)]
    run = Run("", "p.py", CONDITIONS, 0, trials, Winner(4, {}, results, [], {}, None, "text"))
    winner = selection_of(stages, run, ModelResult(TrialResult(ms=1.0))).gated_again()
    assert [stage.trial for stage in winner.stages] == [1, 2, None]
    assert list(winner.kernels.values()) == [row, flat | {"THREADS": 128}]


def test_a_library_that_was_cut_short_is_built_again_and_ninja_need_not_be_on_the_path(tmp_path, monkeypatch):
    (tmp_path / "out.py").write_text(Export(problem_of("x.tanh()", "torch.randn(4, 8)"), "cpu").text)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    script = """import os, pathlib, runpy, shutil, torch
def call():
    x = torch.randn(4, 8)
    torch.testing.assert_close(runpy.run_path("out.py")["ModelNew"]()(x), x.tanh())
if not os.fork():
    call()
    os._exit(0)
os.wait()
[library] = pathlib.Path("autotune").glob("*.so")
os.truncate(library, 6000)
call()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_on_a_gpu_that_lacks_its_instructions_a_module_falls_back(monkeypatch):
    export = Export(
        problem_of("self.f(x)", "torch.randn(256, 128)", "self.f = nn.Linear(128, 128)"), "cpu", VARIANT="wgmma"
    )
    exec(module_text(export.program), module := {})
    [kernel] = (value for value in module.values() if type(value).__name__ == "Kernel")
    kernel.require_architecture(90)
    monkeypatch.setattr(kernel, "load", lambda device: kernel.require_architecture(80))
    with torch.no_grad(), pytest.warns(UserWarning, match="need a GPU of sm_90, not sm_80"):
        torch.testing.assert_close(
            export.problem.construct(module["ModelNew"], 0)(*export.inputs), export.model(*export.inputs)
        )

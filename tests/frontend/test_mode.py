"""--mode eval."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import autotune
from autotune.frontend.problem.loaded import LoadedProblem
from autotune.measure.gate.model import Gate
from autotune.measure.results import RejectedError
from autotune.report.files import runs_in
from tests.helpers.harness import problem_of, problem_text

NORM = ("self.norm(x)", "torch.rand(400, 3, 5)", "self.norm = nn.BatchNorm1d(3)")


@pytest.mark.slow
def test_a_search_for_inference_is_recorded_and_its_export_is_gated_in_both_modes(tmp_path, device):
    problem, study = tmp_path / "p.py", tmp_path / "p.db"
    problem.write_text(problem_text("x.exp() if self.training else -x", "torch.rand(3, 50)"))
    options = autotune.Options(device=device, mode="eval", library=False)
    found = autotune.search(problem, trials=1, study=study, options=options)
    assert found["mode"] == found["conditions"]["mode"] == autotune.show(problem, study=study, options=options)["mode"]
    assert found["mode"] == "eval" and "train() mode" in found["best"]["checks"]
    with pytest.raises(autotune.InputError, match="that its search had.* --mode eval`"):
        autotune.export(problem, tmp_path / "out.py", study=study)

    text = runs_in(study)[0].winner.submission
    assert "tuned and timed after eval()" in text and "_0: neg" in text


def test_a_study_that_names_no_mode_is_of_training(tmp_path):
    study = shutil.copy(Path(__file__).parents[1] / "search" / "studies" / "format-1.db", tmp_path)
    assert autotune.show(study=study)["studies"][0]["mode"] == "train"
    with pytest.raises(autotune.InputError, match="train or eval"):
        autotune.Options(mode="test")


@torch.no_grad()
def test_the_gate_for_inference_still_checks_how_running_statistics_are_kept(device):
    def with_biased_variance(self, x):
        before, output = self.norm.running_var.clone(), self.norm(x)
        if self.training:
            self.norm.running_var.copy_(0.9 * before + 0.1 * x.var((0, 2), correction=0))
        return output

    loaded = LoadedProblem(replace(problem_of(*NORM), mode="eval"), torch.device(device))
    model_class = loaded.namespace["Model"]
    honest = Gate(loaded, loaded.construct(model_class, 0), {}, 0)
    honest.run()
    assert not honest.model.norm.training and not honest.submission.norm.training
    biased = loaded.construct(type("ModelNew", (model_class,), {"forward": with_biased_variance}), 0)
    with pytest.raises(RejectedError, match="other batch sizes.*running_var"):
        Gate(loaded, biased, {}, 0).run()

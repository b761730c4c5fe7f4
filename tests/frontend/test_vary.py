"""--vary: a constant becomes a run-time size, and trials and the gate cover its range."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from autotune import InputError, Options
from autotune.frontend.planner import Planner
from autotune.frontend.problem.loaded import META, LoadedProblem, shapes_of
from autotune.frontend.problem.ranges import gated_sizes, timed_sizes
from autotune.frontend.problem.shrink import shrink
from autotune.frontend.problem.source import Problem
from autotune.measure.bench import Bench
from autotune.measure.gate.model import Gate
from autotune.measure.results import RejectedError, Setup, TrialResult
from autotune.measure.stage_reference import reference_pass
from autotune.measure.worker import Worker
from autotune.suite.problems import find_problems
from tests.helpers.harness import Export, autotune

pytestmark = pytest.mark.slow

SEQUENCE = """
import torch

batch_size, length, width = 3, 32, 8
padded, shape, repeats, unused = length + 2, (2, 3), 2, 5

class Model(torch.nn.Module):
    def __init__(self, width, repeats):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(width))

    def forward(self, x):
        batch_size, length, _ = x.shape
        return FORWARD

def get_inputs():
    return [torch.randn(batch_size, padded, width)]

def get_init_inputs():
    return [width, repeats]
"""


def sequence(forward="(x * self.weight).softmax(1)", settings=None, **vary):
    return Problem(Path("sequence.py"), SEQUENCE.replace("FORWARD", forward), settings or {}, vary=vary)


def lengths(choose, problem):
    return [sizes["length"] for sizes in choose(LoadedProblem(problem, META))]


def test_derived_sizes_follow_and_the_gate_has_both_ends_and_odd_sizes():
    problem = sequence(length=(16, 4096))
    loaded = LoadedProblem(problem, META)
    assert shapes_of([loaded.inputs(), loaded.at({"length": 20}).inputs()]) == [(3, 4098, 8), (3, 22, 8)]
    assert lengths(timed_sizes, problem) == [4096, 257, 16]
    assert sorted(lengths(gated_sizes, problem)) == [16, 17, 65, 257, 1025, 2057, 4095, 4096]


def test_several_ranges_meet_in_their_corners():
    points = gated_sizes(LoadedProblem(sequence(batch_size=(1, 9), length=(2, 50)), META))
    assert {(1, 2), (1, 50), (9, 2), (9, 50)} < {tuple(sizes.values()) for sizes in points}


def test_sizes_that_the_model_refuses_give_way_to_the_next():
    found = lengths(gated_sizes, sequence("x.unflatten(1, (-1, 4)).sum(2)", length=(2, 98)))
    assert len(found) > 4 and all((length + 2) % 4 == 0 for length in found)


@pytest.mark.parametrize(
    ("forward", "vary", "message"),
    [
        ("x * 2", {"lenght": (1, 9)}, "no constant lenght to vary. It has: batch_size, length"),
        ("x * 2", {"shape": (1, 9)}, "shape is a tuple"),
        ("x * 2", {"unused": (1, 9)}, "unused decides no size of an input"),
        ("x * 2", {"width": (1, 9)}, "width shapes the model's weights"),
        ("x * 2", {"repeats": (1, 9)}, "repeats goes into the model's constructor"),
        ("x / padded", {"length": (1, 9)}, "reads a constant that follows length.*'padded'"),
        ("x.unfold(1, 5, 1).sum(-1)", {"length": (1, 9)}, "the model itself fails at length=1"),
        ("x * 2 if length > 9 else x + 1", {"length": (1, 20)}, "does something else.*x_dim1 > 9"),
        ("sum(x.unbind(1))", {"length": (1, 4)}, "does something else.*a size of 6 in x"),
    ],
)
def test_what_cannot_vary_is_refused_before_the_search(forward, vary, message):
    with pytest.raises(InputError, match=message):
        Planner().plan(sequence(forward, **vary), for_host=False)


def test_bad_ranges_and_a_clash_with_set():
    for ends in ((9, 8), (0, 8), (8, 8)):
        with pytest.raises(InputError, match="is no range"):
            Options(vary={"length": ends})
    with pytest.raises(InputError, match="--set or to --vary"):
        sequence(settings={"length": 4}, length=(1, 9))


def test_the_host_shrinks_a_range_last_and_the_plan_still_serves_all_of_it():
    large = sequence(length=(1, 3000))
    small = shrink(replace(large, text=large.text.replace("= 3, 32", "= 512, 32")))
    assert small.vary == large.vary and small.settings["batch_size"] < 12
    plan = Planner().plan(sequence(length=(500_000, 1_000_000)), for_host=True)
    low, high = plan.problem.vary["length"]
    assert low < high < 50_000 and plan.tuned.graph.sizes["x_dim1"] == 1_000_002


@pytest.mark.parametrize("is_wrong", [lambda n: n == 4, lambda n: n == 100, lambda n: n % 2 and 5 < n < 99])
def test_the_gate_rejects_what_is_wrong_in_a_part_of_the_range(is_wrong):
    loaded = LoadedProblem(sequence(length=(4, 100)), torch.device("cpu"))
    submission = loaded.model()
    submission.register_forward_hook(lambda _, inputs, output: output + is_wrong(output.shape[1] - 2))
    with pytest.raises(RejectedError, match="off by up to 1"), torch.no_grad():
        Gate(loaded, submission, {}, 0).run()


def test_a_trials_time_is_the_geometric_mean_over_the_range(monkeypatch):
    export = Export(sequence(length=(2, 30)), "cpu")
    [stage] = export.plan.stages.values()

    def by_length(bench, *arguments):
        [length] = (shape[1] for shape in shapes_of(bench._operands) if len(shape) == 3)
        return TrialResult(ms=length, error=1 / length)

    monkeypatch.setattr(Bench, "measure", by_length)
    with torch.enable_grad():  # which a worker switches off
        worker = Worker()
        worker.prepare(Setup(export.plan.problem, "cpu", 0), stage.key, reference_pass(export.plan.tuned))
        verdict = worker.measure(stage.key, None, None)
    assert (verdict.ms, verdict.error) == (pytest.approx((4 * 9 * 32) ** (1 / 3)), 1 / 4)


def test_a_suite_varies_the_problems_that_have_the_constant(tmp_path):
    (tmp_path / "a.py").write_text(sequence().text)
    (tmp_path / "b.py").write_text(sequence().text.replace("length", "steps"))
    problems, _ = find_problems([tmp_path], {}, Options(vary={"length": (1, 9)}), outside=Path("studies"))
    assert [problem.source.vary for problem in problems] == [{"length": (1, 9)}, {}]
    with pytest.raises(InputError, match="None of the problems has a constant rows to vary"):
        find_problems([tmp_path], {}, Options(vary={"rows": (1, 9)}), outside=Path("studies"))


def test_from_the_search_to_a_module(tmp_path, device):
    (problem := tmp_path / "sequence.py").write_text(sequence().text)
    same = [problem, "--study", tmp_path / "study.db", "--device", device]
    found = autotune("search", *same, "--trials", 1, "--no-library", "--vary", "length=1:70")
    assert re.search(r"Gated at length=1, 2, .*69, 70\. .* geometric mean over length=1, 9, 70", str(found["notes"]))
    refusal = autotune("export", *same, "-o", tmp_path / "tuned.py", status=2)
    assert re.search("that its search had.* --vary length=1:70", refusal["error"])
    words = ["--vary", "length=1:70", "--format", "module", "-o", tmp_path / "tuned.py", "--verify"]
    checks = autotune("export", *same, *words)["verification"]["checks"]
    assert {"gradients in train()", "gradients in eval()", "torch.compile in train()"} < set(checks)


@pytest.mark.gpu
def test_a_convolution_is_tuned_where_cudnn_changes_its_arithmetic_with_the_size(tmp_path):
    problem = Path(__file__).parents[2] / "problems" / "73.py"
    words = ["--set", "in_channels=64", "--set", "batch_size=8", "--vary", "height=3:128", "--no-library"]
    found = autotune("search", problem, "--study", tmp_path / "study.db", "--trials", 3, *words)
    assert found["submission"] and found["floor_ms"] < found["best"]["ms"]

"""export --format kernelbench-run: files under the names that KernelBench's scripts read."""

from pathlib import Path

import pytest

import autotune as api
from autotune.suite.exports import run_file_name
from tests.helpers.harness import autotune, problem_text
from tests.helpers.sandbox import NEGATION


def test_level_and_id_come_from_the_path_unless_they_are_given():
    assert run_file_name(Path("KernelBench/level2/87_Conv2d_Mish.py")) == "level_2_problem_87_sample_0_kernel.py"
    assert run_file_name(Path("problems/87.py"), level=2) == "level_2_problem_87_sample_0_kernel.py"
    assert run_file_name(Path("level1/3_x.py"), 4, 5) == "level_4_problem_5_sample_0_kernel.py"
    with pytest.raises(api.InputError, match="needs --level and --problem-id"):
        run_file_name(Path("problems/3d_conv.py"))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"format": "onnx"}, "--format takes submission, module, kernelbench-run"),
        ({"level": 1}, "go with --format kernelbench-run"),
        ({"format": "kernelbench-run"}, "is a file"),
    ],
)
def test_bad_usage_loses_nothing(tmp_path, keywords, message):
    (kept := tmp_path / "kept.py").write_text(NEGATION)
    with pytest.raises(api.InputError, match=message):
        api.export(kept, kept, **keywords)
    assert kept.read_text() == NEGATION


@pytest.mark.slow
def test_a_suites_results_and_one_problems(tmp_path):
    (level := tmp_path / "level2").mkdir()
    (level / "7_Negation.py").write_text(NEGATION)
    (level / "8_Sort.py").write_text(problem_text("x.sort().values", "torch.rand(4, 5)"))
    board = autotune("suite", "level2", "--trials", 1, "--device", "cpu", cwd=tmp_path)
    (level / "9_New.py").write_text(NEGATION.replace("-x", "x * x"))
    gated = (tmp_path / board["rows"][0]["export"]).read_text()

    found = autotune("export", "level2", "--format", "kernelbench-run", "runs/ours", cwd=tmp_path)
    assert {file.name: file.read_text() for file in (tmp_path / "runs/ours").iterdir()} == {
        "level_2_problem_7_sample_0_kernel.py": gated
    }
    assert "sort" in found["missing"]["8_Sort.py"] and found["missing"]["9_New.py"] == "not run"

    words = ["level2/7_Negation.py", "--study", board["rows"][0]["study"], "--format", "kernelbench-run"]
    one = autotune("export", *words, "-o", "one", "--problem-id", 70, cwd=tmp_path)
    assert one["output"] == "one/level_2_problem_70_sample_0_kernel.py"
    assert (tmp_path / one["output"]).read_text() == gated
    with pytest.raises(api.InputError, match=r"no suite's results.*It holds, for one: 1 trials of level2/7_"):
        other = {"study": tmp_path / board["study"], "options": api.Options(dtype="float16")}
        api.export(level, tmp_path / "none", format="kernelbench-run", **other)

"""The commands from end to end, as a user runs them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.measure.build.result import first_error, resources
from autotune.measure.build.toolchain import remedy_for
from tests.helpers.harness import PROBLEMS, SMALL, problem_text, sets
from tests.helpers.sandbox import autotune

pytestmark = pytest.mark.slow


def test_search_resume_export_and_eval(tmp_path, device):
    problem = shutil.copy(PROBLEMS / "87.py", tmp_path / "my problem.py")
    same = [problem, "--device", device, *sets(SMALL | {"out_channels": 16})]
    here = {"cwd": tmp_path, "env": {**os.environ, "AUTOTUNE_CACHE": str(tmp_path / "a cache")}}
    first = autotune("search", *same, "--trials", 3, "--no-library", cold=True, **here)
    assert (first["trials"], first["new_trials"], first["stopped"]) == (3, 3, "trials")
    assert first["best"]["ms"] > 0 and first["best"]["error"] <= 1 and "OC_TILE" in first["best"]["config"]
    assert ("speedup" in first) == ("eager_ms" in first) == (device == "cuda")
    assert all(bool(trial["registers"] and trial["occupancy"]) == (device == "cuda") for trial in first["top"])

    again = autotune("search", *same, "--trials", 3, "--no-library", **here)
    assert (again["new_trials"], again["best"]) == (0, first["best"])
    more = autotune("search", *same, "--trials", 4, "--no-library", **here)
    assert (more["trials"], more["new_trials"]) == (4, 1)
    assert autotune("show", *same, **here)["best"] == more["best"]
    assert "my problem.db" in autotune("show", as_json=False, **here).stdout

    exported = autotune("export", *same, "-o", "out/best.py", "--sanitize", **here)
    assert exported["verification"]["correct"]
    assert ("NOT TUNED ON A GPU" in (tmp_path / "out/best.py").read_text()) == (device == "cpu")
    number = more["top"][-1]["number"]
    autotune("export", *same, "-o", "other.py", "--trial", number, **here)
    assert f"trial {number}: " in (tmp_path / "other.py").read_text()
    assert "would overwrite" in autotune("export", *same, "-o", problem, status=2, **here)["error"]

    wrong = tmp_path / "wrong.py"
    wrong.write_text((tmp_path / "other.py").read_text().replace("- 0.2f", "- 0.3f"))
    verdict = autotune("eval", *same, wrong, status=1, **here)
    assert verdict["cause"] == "wrong" and 0.1 > verdict["mean_error"] > 0


def test_a_full_size_problem_runs_on_the_host_without_split_products(tmp_path):
    report = autotune("search", PROBLEMS / "73.py", "--trials", 2, "--device", "cpu", "--no-split", cwd=tmp_path)
    assert [trial["config"]["ARITHMETIC"] for trial in report["top"]] == ["float32"] * 2
    assert "say nothing about a GPU" in report["log"]


def test_several_stages_share_the_trials(tmp_path):
    (tmp_path / "p.py").write_text(problem_text("(x * 2).msort().sum(0).exp()", "torch.rand(6, 50)"))
    report = autotune("search", "p.py", "--trials", 3, "--device", "cpu", cwd=tmp_path)
    assert {trial["stage"] for trial in report["top"]} == {"pointwise_0", "reduce_1"}
    assert report["library_ops"] == ["msort"] and "reduce_1.TEAM" in report["best"]["config"]
    assert "covers: msort" in autotune("search", "p.py", "--no-library", status=1, cwd=tmp_path)["error"]


def test_plan_gives_stages_and_library_ops():
    report = autotune("plan", PROBLEMS / "73.py")
    [stage] = report["stages"]
    assert (stage["template"], stage["ops"], stage["launches"]) == ("conv", ["conv2d", "batch_norm", "mul"], 3)
    assert stage["configs"] > 1000 and report["library_ops"] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["search", "missing.py"], "Cannot read missing.py"),
        (["search", "raises.py"], "raises.py:1: ValueError: no"),
        (["plan", "dies.py"], "While running dies.py: the process was killed by SIGABRT"),
        (["search", PROBLEMS / "23.py", "--set", "height"], "NAME=VALUE"),
        (["search", PROBLEMS / "23.py", "--device", "tpu"], "--device takes"),
        (["search", PROBLEMS / "23.py", "--device", "cuda:99"], "no GPU cuda:99"),
        (["export", PROBLEMS / "23.py", "-o", "out.py"], "no study"),
    ],
)
def test_bad_input_gives_status_2_and_one_line(tmp_path, arguments, message):
    (tmp_path / "raises.py").write_text("raise ValueError('no')")
    (tmp_path / "dies.py").write_text("import os; os.abort()")
    cold = "raises.py" in arguments  # one case shows that no library adds a line as it is imported
    [line] = autotune(*arguments, status=2, as_json=False, cold=cold, cwd=tmp_path).stderr.splitlines()
    assert message in line and not (tmp_path / "studies").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["search", "p.py", "--trials", "many"], "--trials"),
        (["search"], "Missing argument"),
        (["p.py"], "no such command"),
    ],
)
def test_a_usage_error_is_json_too(tmp_path, arguments, message):
    assert message in autotune(*arguments, status=2, cwd=tmp_path)["error"]


def test_a_missing_compiler_is_named(tmp_path, device):
    environment = {**os.environ, "CXX" if device == "cpu" else "CUDA_HOME": str(tmp_path / "nothing")}
    error = autotune("search", PROBLEMS / "23.py", "--device", device, status=2, env=environment, cwd=tmp_path)["error"]
    assert ("No C++ compiler" if device == "cpu" else "No nvcc") in error


def test_doctor_says_how_to_mend_what_is_missing(tmp_path):
    report = autotune("doctor", cold=True, env={**os.environ, "CUDA_HOME": str(tmp_path)})
    [nvcc] = [check for check in report["checks"] if check["name"] == "nvcc"]
    assert nvcc["found"] is None and "CUDA_HOME" in nvcc["remedy"]
    assert report["ready"] == {"cpu": True, "cuda": False} and report["extras"].keys() == {"ray", "postgres"}


def test_doctor_and_search_tell_the_linkers_own_error(tmp_path):
    (compiler := tmp_path / "g++").write_text('#!/bin/sh\nexec g++ "$@" -lmislaid\n')
    compiler.chmod(0o755)
    here = {"cwd": tmp_path, "env": {**os.environ, "CXX": str(compiler), "AUTOTUNE_CACHE": str(tmp_path / "cache")}}
    report = autotune("doctor", status=2, **here)
    [kernel] = [check for check in report["checks"] if check["name"] == "host kernel"]
    assert not report["ready"]["cpu"] and kernel["found"] is None
    error = autotune("search", PROBLEMS / "23.py", "--device", "cpu", status=2, **here)["error"]
    assert all("cannot find -lmislaid" in text and "LIBRARY_PATH" in text for text in (kernel["remedy"], error))
    assert autotune("show", PROBLEMS / "23.py", **here)["trials"] == 0  # no configuration takes the blame


@pytest.mark.gpu
def test_doctor_runs_a_kernel_on_the_gpu():
    report = autotune("doctor")
    assert report["ready"]["cuda"] and report["checks"][-1]["found"].endswith("and run")


@pytest.mark.nvcc
def test_the_remedy_names_the_toolkit_behind_a_wrapper(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").write_text(f'#!/bin/sh\nexec {shutil.which("nvcc")} "$@"\n')
    (tmp_path / "bin" / "nvcc").chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    taken, _, toolkit = remedy_for("/usr/bin/ld: cannot find -lcudart").partition("which nvcc says is ")
    assert f"torch takes {tmp_path} " in taken and Path(toolkit.rstrip("."), "bin", "nvcc.profile").exists()


def test_help_imports_next_to_nothing():
    """That is what keeps it under half a second."""
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "autotune", "--help"], capture_output=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert b"search" in done.stdout and "autotune.cli.commands" in imported
    heavy = {"torch", "optuna", "numpy", "sqlalchemy", "ray", "jinja2", "rich", "pydantic", "multiprocessing"}
    assert not imported & {*heavy, "autotune.api", "autotune.fusion", "autotune.measure"}


@pytest.mark.slow
def test_a_worker_starts_without_dynamo():
    script = "import sys, autotune.measure.worker; print({'torch._dynamo', 'sympy'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


def test_the_api_is_whole_and_imports_neither_torch_nor_optuna():
    script = """import importlib, sys, autotune.suite.row, autotune.search.driver
autotune.show, importlib.reload(autotune)
import autotune.report.html, autotune.kernels.families
autotune.kernels.families.families()
print(all(callable(getattr(autotune, name)) for name in autotune.__all__), {"torch", "optuna"} & sys.modules.keys())"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "True set()\n"


def test_the_compilers_log_is_cut_to_what_matters():
    log = """Error building extension 'k': [1/3] c++ -MMD -Werror=x -c /tmp/k/main.cpp -o main.o
FAILED: cuda.cuda.o
/tmp/k/cuda.cu(29): error: namespace "at::cuda" has no member "getCurrentCUDAStream"
1 error detected in the compilation of "/tmp/k/cuda.cu"."""
    assert first_error(log) == 'cuda.cu(29): error: namespace "at::cuda" has no member "getCurrentCUDAStream"'
    assert resources("8 bytes spill stores\nUsed 128 registers\n0 bytes spill stores\nUsed 40 registers") == (128, 8)


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("/usr/bin/ld: cannot find -lcudart: No such file or directory", "CUDA_HOME"),
        ("/usr/bin/x86_64-linux-gnu-ld.bfd: cannot find -lcudart", "CUDA_HOME"),
        ("sh: 1: cicc: not found", "CUDA_HOME"),
        ("nvcc fatal   : Unsupported gpu architecture 'compute_120'", "does not know the GPU"),
        ("main.cpp:(.text+0x5): undefined reference to `f()'", None),
    ],
)
def test_the_cause_is_told_and_not_the_linkers_exit_status(line, remedy):
    noise = "/usr/bin/ld: warning: a.o: no note\n/usr/bin/ld: main.o: in function `run':"
    assert first_error(f"{noise}\n{line}\ncollect2: error: ld returned 1 exit status") == line
    assert remedy in remedy_for(line) if remedy else remedy_for(line) is None

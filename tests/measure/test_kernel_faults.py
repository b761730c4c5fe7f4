"""Candidates and compilers that really misbehave, in a real search."""

import shlex
import subprocess
import sys

import pytest
from resilience import make_crash

from autotune.measure.machine import other_users
from tests.helpers.harness import PROBLEMS, SMALL, sets
from tests.helpers.sandbox import Sandbox, wait_until

pytestmark = pytest.mark.slow

FAULTS = {
    "crashes": "crash",
    "crashes_when_timed": "crash",
    "spins": "timeout",
    "does_not_compile": "compile",
    "needs_too_much_shared": "launch",
    "needs_too_much_memory": "out_of_memory",
    "writes_its_input": "stray_write",
    "writes_past_the_end": "stray_write",
    "skips_the_last_tile": "wrong",
}


def test_each_fault_costs_its_own_trial_and_no_other(sandbox):
    sandbox.faults(FAULT=[*FAULTS, "none"], COPY=[0, 1])
    report = sandbox.run("search", "--trials", 200, "--trial-timeout", 3, "--no-library")
    assert (report["trials"], report["stopped"]) == (20, "space_spent")
    assert "every allowed configuration has been tried" in report["log"]
    assert report["failures"] == {cause: 2 * list(FAULTS.values()).count(cause) for cause in FAULTS.values()}
    assert [trial["config"]["FAULT"] for trial in report["top"]] == ["none", "none"]
    timed, twin = sorted(report["top"], key=lambda trial: trial["same_as"] is not None)
    assert (twin["same_as"], twin["ms"]) == (timed["number"], timed["ms"])  # one binary is timed once
    for cause, trial in report["first_failures"].items():
        assert FAULTS[trial["config"]["FAULT"]] == cause
    assert "no_such_name" in report["first_failures"]["compile"]["detail"]
    assert sandbox.processes() == []


def test_a_compiler_that_never_returns_is_ended_with_its_children(host_sandbox):
    host_sandbox.faults(FAULT=["compiler_hangs", "none"])
    report = host_sandbox.run("search", "--build-timeout", 10)
    assert report["failures"] == {"timeout": 1} and report["best"]["config"] == {"FAULT": "none"}
    assert host_sandbox.processes() == []


def test_where_every_configuration_fails_it_stops_early_and_says_how_to_reproduce(host_sandbox):
    host_sandbox.faults(FAULT=["skips_the_last_tile"], COPY=range(500))
    report = host_sandbox.run("search", "--trials", 200, "--jobs", 2, status=1)
    assert report["trials"] < 40 and report["best"] is None
    assert "commonest cause is wrong" in report["why"]
    words = shlex.split(report["reproduce"])
    assert "Trial 0 fails (wrong)" in host_sandbox.run("export", *words[3:], status=1)["error"]


def test_a_lucky_timing_does_not_win(host_sandbox):
    host_sandbox.faults(FAULT=["lucky_once", "slow"], LUCKY_CALLS=[2])
    report = host_sandbox.run("search")
    assert report["top"][0]["config"]["FAULT"] == "lucky_once"
    assert report["best"]["config"]["FAULT"] == "slow"


def test_the_next_best_replaces_a_trial_that_fails_the_whole_gate(host_sandbox):
    host_sandbox.faults(FAULT=["wrong_below_zero", "slow"])
    report = host_sandbox.run("search")
    assert report["best"]["config"]["FAULT"] == "slow" and "signed inputs" in report["rejected"]["0"]


def test_a_space_of_10_to_the_12_points_is_sampled(host_sandbox):
    host_sandbox.faults(FAULT=["none"], **{f"KNOB_{i}": range(10) for i in range(12)})
    assert host_sandbox.run("plan")["stages"][0]["configs"] == 10**12
    assert host_sandbox.run("search", "--trials", 40)["trials"] == len(set(host_sandbox.finished())) == 40


def test_what_cannot_fit_is_refused_before_any_trial(sandbox):
    error = sandbox.run("search", "--set", "rows=10000000", "--set", "columns=10000000", status=2)["error"]
    assert "does not fit in the memory" in error and sandbox.finished() == []


def test_templates_may_be_saved_in_any_way(host_sandbox):
    for path in (host_sandbox.folder / "templates").glob("*/*.*"):
        if path.suffix in (".j2", ".cuh", ".h"):
            text = "// Größe\n" + path.read_text().replace("  ", "\t")
            path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert host_sandbox.run("search", "--trials", 1)["submission"]


def test_a_mistake_in_a_template_is_told_with_its_line(host_sandbox):
    template = host_sandbox.folder / "templates" / "pointwise" / "kernel.cu.j2"
    template.write_text("// one\n{{ NO_SUCH_KNOB }}\n")
    assert "kernel.cu.j2:2: UndefinedError" in host_sandbox.run("search", status=2)["error"]


def test_a_busy_gpu_is_warned_of(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho $LOAD\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("LOAD", "0")
    assert other_users("0") == ()
    monkeypatch.setenv("LOAD", "97")
    assert "timings are disturbed" in other_users("0")[0]


@pytest.mark.gpu
def test_another_process_on_the_gpu_is_warned_of(tmp_path):
    sandbox = Sandbox(tmp_path, "cuda")
    load = "import torch, time; x = torch.rand(1 << 26, device='cuda'); open('up', 'w'); end = time.time() + 120\n"
    load += "while time.time() < end: x.sin_().sum().item()"
    with subprocess.Popen([sys.executable, "-c", load], cwd=tmp_path) as neighbour:
        try:
            wait_until((tmp_path / "up").exists)
            assert "timings are disturbed" in sandbox.run("search", "--trials", 1)["log"]
        finally:
            neighbour.kill()


@pytest.mark.gpu
def test_work_on_a_side_stream_is_timed_and_a_faster_eager_is_said_plainly(tmp_path):
    sandbox = Sandbox(tmp_path, "cuda")
    sandbox.faults(FAULT=["side_stream"])
    report = sandbox.run("search")
    assert report["best"]["ms"] > 2 and not report["submission"]  # the kernel spins for 5 ms
    assert "Eager PyTorch is faster than every template" in report["log"]


def test_the_benchmark_of_crashes_makes_real_kernels_crash(host_sandbox):
    host_sandbox.problem = PROBLEMS / "87.py"
    make_crash(host_sandbox, one_in=1)
    report = host_sandbox.run("search", "--trials", 1, *sets(SMALL), status=1)
    assert report["failures"] == {"crash": 1}

"""Searches that are really killed, and files that are really damaged."""

import contextlib
import functools
import json
import resource
import signal
import sqlite3

import psutil
import pytest

from tests.helpers.sandbox import wait_until

pytestmark = pytest.mark.slow


def is_compiling(sandbox):
    return any("cc1plus" in " ".join(process.info["cmdline"] or []) for process in sandbox.processes())


def test_kill_9_loses_nothing_and_leaves_nothing(host_sandbox):
    sandbox = host_sandbox
    sandbox.faults(FAULT=["slow"], BUILD=range(6), COPY=range(20))
    for moment in (
        lambda: is_compiling(sandbox),
        lambda: len(sandbox.finished()) > 5,
        lambda: len(sandbox.finished()) > 20,
    ):
        search = sandbox.start("search", "--trials", 40)
        wait_until(moment)
        kept = sandbox.finished()
        search.kill()
        search.communicate()
        wait_until(lambda: not sandbox.processes(), 10)
        assert set(kept) <= set(sandbox.finished())
    before = len(sandbox.finished())
    assert sandbox.run("search", "--trials", 40)["new_trials"] == 40 - before
    assert len(set(sandbox.finished())) == len(sandbox.stored_trials()) == 40


def test_kill_9_ends_a_hung_compiler_and_a_spinning_kernel(host_sandbox):
    host_sandbox.faults(FAULT=["compiler_hangs", "spins"])
    search = host_sandbox.start("search", "--jobs", 2, cold=True)
    wait_until(lambda: list(host_sandbox.cache.glob("*.json")) and is_compiling(host_sandbox))
    search.kill()
    wait_until(lambda: not host_sandbox.processes(), 10)
    assert search.communicate()[0] == ""


def test_ctrl_c_and_a_second_search_and_a_reader(host_sandbox):
    sandbox = host_sandbox
    sandbox.faults(FAULT=["slow"], COPY=range(5000))
    search = sandbox.start("search", "--trials", 5000, cold=True)
    try:
        wait_until(sandbox.finished)
        assert sandbox.run("show")["trials"] > 0
        assert "Another autotune is writing" in sandbox.run("search", status=2)["error"]
        kept = len(sandbox.finished())
        search.send_signal(signal.SIGINT)
        log = search.communicate(timeout=20)[1]
    finally:
        search.kill()
    assert search.returncode == 130 and "same command to resume" in log and "Traceback" not in log
    assert sandbox.processes() == [] and len(sandbox.finished()) >= kept
    assert "RUNNING" not in dict(sandbox.stored_trials())
    assert sandbox.run("export", "-o", "best.py")["submission"]


def test_timeout_stops_the_search_and_still_names_a_winner(host_sandbox):
    host_sandbox.faults(FAULT=["slow"], COPY=range(5000))
    host_sandbox.run("search", "--trials", 1)
    report = host_sandbox.run("search", "--trials", 5000, "--timeout", 1)
    assert report["stopped"] == "timeout" and report["submission"]


def test_a_truncated_library_and_a_stale_lock_are_built_over(host_sandbox):
    sandbox = host_sandbox
    sandbox.faults(FAULT=["none"], COPY=range(9))
    sandbox.run("search", "--trials", 1)
    [library] = sandbox.cache.glob("*.so")
    library.write_bytes(library.read_bytes()[:2000])
    (sandbox.cache / "attempts" / "killed").mkdir()
    (sandbox.cache / "attempts" / "killed" / "lock").touch()
    report = sandbox.run("search", "--trials", 3)
    assert (report["trials"], report["failures"]) == (3, {})


def test_a_full_disk_is_an_error_that_costs_no_trial(host_sandbox):
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (2 << 20, 2 << 20))
    sandbox = host_sandbox
    sandbox.faults(FAULT=["none"], COPY=range(500))
    sandbox.run("search", "--trials", 2)
    assert "No space left" in sandbox.run("export", "-o", "/dev/full", status=2)["error"]
    assert "Cannot use the study" in sandbox.run("search", "--trials", 400, status=2, prepare=limit)["error"]
    kept = len(sandbox.finished())
    assert kept > 2 and sandbox.run("search", "--trials", kept + 1)["new_trials"] == 1


@pytest.mark.parametrize("kind", ["text", "database"])
def test_a_file_that_is_no_study_is_left_alone(host_sandbox, kind):
    study = host_sandbox.folder / "precious.db"
    if kind == "text":
        study.write_text("my notes\n" * 100)
    else:
        database = sqlite3.connect(study)
        database.execute("CREATE TABLE mine (x)")
        database.close()
    before = study.read_bytes()
    assert str(study) in host_sandbox.run("search", "--study", study, status=2)["error"]
    assert study.read_bytes() == before


def test_a_new_knob_value_keeps_the_trials_and_a_new_template_sets_them_apart(host_sandbox):
    sandbox = host_sandbox
    sandbox.faults(FAULT=["none"], COPY=[1, 2])
    assert sandbox.run("search")["trials"] == 2
    sandbox.faults(FAULT=["none", "slow"], COPY=[1, 2, 7])
    report = sandbox.run("search")
    assert (report["trials"], report["new_trials"]) == (6, 4)
    with (sandbox.family / "kernel.cu.j2").open("a") as template:
        template.write("// changed\n")
    report = sandbox.run("search", "--trials", 1)
    assert report["trials"] == 1 and "templates" in report["warnings"][0]
    assert len(sandbox.finished()) == 7


def test_a_worker_and_builders_killed_from_outside_fail_no_trial(host_sandbox):
    host_sandbox.faults(FAULT=["lucky_once"], LUCKY_CALLS=[0], BUILD=range(5))
    search = host_sandbox.start("search", "--trials", 5)
    wait_until(host_sandbox.finished)
    [fork_server] = psutil.Process(search.pid).children()
    assert {search.pid, fork_server.pid} < {
        process.pid for process in host_sandbox.processes()
    }  # or none is ever missed
    for child in fork_server.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    report = json.loads(search.communicate()[0])
    assert (report["trials"], report["failures"], report["submission"]) == (5, {}, True)


def test_a_submission_that_hangs_is_rejected(host_sandbox):
    hanging = (
        "import time, torch\nclass ModelNew(torch.nn.Module):\n    def forward(self, x):\n        time.sleep(999)\n"
    )
    (host_sandbox.folder / "hangs.py").write_text(hanging)
    assert host_sandbox.run("eval", "hangs.py", "--trial-timeout", 1, status=1)["cause"] == "timeout"

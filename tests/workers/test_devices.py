"""Several workers on one machine."""

import contextlib
import json
import signal
from dataclasses import replace

import pytest
import torch

import autotune
from autotune.workers import device_pool
from autotune.workers.devices import Device
from tests.helpers.harness import problem_text
from tests.helpers.sandbox import autotune as command
from tests.helpers.sandbox import start_command, wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("gpu", "--device takes"),
        ("cuda:0,", "--device takes"),
        ("cuda:0,cpu", "one kind"),
        ("all,cuda:1", "--device takes"),
        ("cuda,cuda:0", "names a GPU twice"),
    ],
)
def test_a_bad_list_is_refused(device, message):
    with pytest.raises(autotune.InputError, match=message):
        autotune.Options(device=device)


def test_models_of_gpu_never_mix(monkeypatch):
    names = {"cuda:0": "T4", "cuda:1": "H100", "cuda:2": "H100"}
    card = Device("cuda", "", "", "90", 0, "2.11", ())

    def answer(worker, method, spec=None):
        return list(names) if method == "gpus" else replace(card, spec=spec, name=names[spec])

    def device_pool_of(device):
        return device_pool.local_device_pool(contextlib.ExitStack(), None, device, jobs=1, spare=False)

    monkeypatch.setattr(device_pool, "ask_about_machine", answer)
    every = device_pool_of("all")
    assert [each.device.spec for each in every.workers] == ["cuda:1", "cuda:2"]
    assert len(every.left_out) == 1 and "cuda:0 is left out: it is T4" in every.left_out[0]
    assert device_pool_of("cuda:2, cuda:1").device.spec == "cuda:2"
    with pytest.raises(autotune.InputError, match="cuda:0 is T4, cuda:1 is H100"):
        device_pool_of("cuda:0,cuda:1")


def test_two_workers_share_a_search_through_faults_and_ctrl_c(host_sandbox):
    sandbox = host_sandbox
    sandbox.device = "cpu,cpu"
    sandbox.faults(FAULT=["slow", "crashes", "skips_the_last_tile"], BUILD=range(2), COPY=range(500))
    search = sandbox.start("search", "--trials", 3000, "--sampler", "random")
    try:
        wait_until(sandbox.finished)
        search.send_signal(signal.SIGINT)
        log = search.communicate(timeout=30)[1]
    finally:
        search.kill()
    assert search.returncode == 130 and "Traceback" not in log and sandbox.processes() == []

    trials = len(sandbox.finished()) + 20
    report = sandbox.run("search", "--trials", trials, "--sampler", "random")
    assert report["trials"] == trials == len(set(sandbox.finished())) and report["submission"]
    assert set(report["failures"]) == {"crash", "wrong"} and report["best"]["config"]["FAULT"] == "slow"
    assert [worker["trials"] > 0 for worker in report["workers"]] == [True, True]
    assert sandbox.run("show")["trials"] == trials
    assert sandbox.run("export", "-o", "best.py", "--trial", report["top"][0]["number"])["submission"]


def test_two_workers_share_a_suite(tmp_path):
    """Neither problem's inputs come until the other's are asked for, so one worker alone would hang."""
    for mine, other in ("ab", "ba"):
        meeting = f"""
def meet():
    open({str(tmp_path / mine)!r}, "w").close()
    while not pathlib.Path({str(tmp_path / other)!r}).exists():
        time.sleep(0.01)
"""
        inputs = "(x := torch.rand(3, 50), x.is_meta or meet())[0]"
        (tmp_path / f"{mine}.py").write_text("import pathlib, time\n" + problem_text("-x", inputs) + meeting)
    board = command("suite", "a.py", "b.py", "--trials", 1, "--device", "cpu,cpu", cwd=tmp_path)
    assert [row["status"] for row in board["rows"]] == ["tuned", "tuned"]
    assert [worker["trials"] for worker in board["workers"]] == [1, 1]


def test_ctrl_c_ends_a_suite_whose_workers_both_hang(host_sandbox):
    folder = host_sandbox.folder
    for name in "ab":
        inputs = f"(x := torch.rand(3, 50), x.is_meta or (open('{name}', 'w'), time.sleep(999)))[0]"
        (folder / f"{name}.py").write_text("import time\n" + problem_text("-x", inputs))
    suite = start_command(["suite", "a.py", "b.py", "--device", "cpu,cpu", "--json"], cwd=folder)
    try:
        wait_until(lambda: (folder / "a").exists() and (folder / "b").exists())
        suite.send_signal(signal.SIGINT)
        output = suite.communicate(timeout=30)[0]
    finally:
        suite.kill()
    assert suite.returncode == 130 and "resume" in json.loads(output)["error"] and host_sandbox.processes() == []
    assert not list(folder.glob("studies/suite/host/*.json"))


@pytest.mark.gpu
def test_two_workers_on_gpus(tmp_path, monkeypatch):
    """Where there is one GPU both use it, which --device refuses."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(device_pool, "device_specs", lambda _: ["cuda:0", f"cuda:{torch.cuda.device_count() - 1}"])
    for name, forward in (("a", "(x + 1).relu()"), ("b", "x.softmax(1)")):
        (tmp_path / f"{name}.py").write_text(problem_text(forward, "torch.rand(2048, 4096)"))
    options = autotune.Options(device="all", library=False)
    found = autotune.search("a.py", trials=8, options=options)
    assert found["submission"] and found["speedup"] and not found["failures"]
    assert [worker["trials"] > 0 for worker in found["workers"]] == [True, True]
    board = autotune.suite(["a.py", "b.py"], trials=2, options=options)
    assert all(row["status"] == "tuned" and row["eager_ms"] for row in board["rows"])
    monkeypatch.setattr(device_pool, "device_specs", lambda text: [text])
    assert autotune.export("a.py", "best.py", trial=0, options=options)["submission"]

"""A real Ray cluster on loopback, whose nodes share no cache and no working folder, and are killed."""

import importlib.util
import json
import shutil
import socket
import sys

import pytest

import autotune
from autotune.workers.cluster import nodes
from tests.helpers.harness import ROOT, problem_text
from tests.helpers.loopback import ENVIRONMENT, Cluster
from tests.helpers.sandbox import NEGATION, start_command, wait_until
from tests.helpers.sandbox import autotune as command

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="no Ray")]

# The head does nothing while it is held, so the other node gets work. Where that is doomed, its inputs stop coming
# in the selection: a trial has its kernel, and draws them once. The profile may fall to either node, and all
# trials wait for it, so it is never held.
FATE = """
import os, pathlib, time, traceback

draws = []

def meet(x):
    if any(frame.name == "profile" for frame in traceback.extract_stack()):
        return x
    if "DOOMED" in os.environ and list(pathlib.Path("cache").glob("received/*/kernel.so")):
        draws.append(x)
    if len(draws) > 1:
        pathlib.Path("hold").touch()
    while pathlib.Path("hold").exists():
        time.sleep(0.05)
    return x
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as started:
        started.add_node()
        yield started


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


def with_a_node_killed(cluster, start, moment):
    (hold := cluster.nodes[0].folder / "hold").touch()
    started = start()
    try:
        wait_until(lambda: moment() or started.returncode is not None)
        cluster.nodes[-1].kill()
        hold.unlink()
        output, log = started.communicate(timeout=300)
    finally:
        started.kill()
    assert started.returncode == 0 and "Traceback" not in log and "was lost" in log, log
    report = json.loads(output)
    assert sorted(worker["lost"] for worker in report["workers"]) == [False, True]
    return report


def test_a_search_loses_a_node_and_no_trial(cluster, host_sandbox):
    sandbox, doomed = host_sandbox, cluster.add_node()
    sandbox.faults(FAULT=["lucky_once", "crashes"], LUCKY_CALLS=[0], BUILD=range(4))
    # The path is relative, so a node finds neither the problem nor its package on the disk.
    (package := sandbox.folder / "models" / "helpers").mkdir(parents=True)
    (package / "__init__.py").write_text("from .fate import meet")
    (package / "fate.py").write_text(FATE)
    sandbox.problem = "models/negation.py"
    (sandbox.folder / sandbox.problem).write_text(
        "import helpers\n" + problem_text("-x", "helpers.meet(torch.rand(5, 201))")
    )

    report = with_a_node_killed(
        cluster,
        lambda: sandbox.start("search", "--ray", cluster.address),
        lambda: len(list(doomed.cache.glob("received/*/kernel.so"))) > 1,
    )
    assert (report["trials"], report["failures"], report["submission"]) == (8, {"crash": 4}, True)
    assert "SIGSEGV" in report["first_failures"]["crash"]["detail"] and len(set(sandbox.finished())) == 8
    assert all(worker["trials"] for worker in report["workers"])
    assert all(list(node.cache.glob("*.so")) for node in (cluster.nodes[0], doomed))
    assert not list(sandbox.cache.glob("**/*.so")) and sandbox.processes() == []


def test_a_suite_loses_a_node_and_no_problem(cluster, tmp_path):
    doomed = cluster.add_node(DOOMED="1")
    for folder, forward in (("a", "-x"), ("b", "x + 1")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "fate.py").write_text(FATE)
        (tmp_path / folder / "p.py").write_text("import fate\n" + problem_text(forward, "fate.meet(torch.rand(3, 50))"))
    words = ["suite", "a", "b", "--trials", 1, "--ray", cluster.address, "--json"]
    board = with_a_node_killed(cluster, lambda: start_command(words, cwd=tmp_path), (doomed.folder / "hold").exists)
    assert [(row["status"], row["trials"]) for row in board["rows"]] == [("tuned", 1)] * 2
    assert sum(worker["trials"] for worker in board["workers"]) == 2  # none was measured twice


def test_a_node_with_another_autotune_is_refused(cluster, tmp_path):
    shutil.copytree(ROOT / "autotune", tmp_path / "other" / "autotune", ignore=shutil.ignore_patterns("*.pyc.*"))
    with (tmp_path / "other" / "autotune" / "errors.py").open("a") as module:
        module.write("# changed\n")
    (tmp_path / "p.py").write_text(NEGATION)
    other = cluster.add_node(package=tmp_path / "other")
    error = command("search", "p.py", "--ray", cluster.address, cwd=tmp_path, status=2)["error"]
    other.kill()
    assert "Node 127.0.0.1" in error and "needs the same autotune" in error and not (tmp_path / "studies").exists()


def test_a_cluster_that_is_not_there_is_an_error(tmp_path, monkeypatch):
    def refused(message, address, device="cpu"):
        with pytest.raises(autotune.InputError, match=message):
            autotune.search("p.py", options=autotune.Options(ray=address, device=device))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(nodes, "JOIN_SECONDS", 1)
    (tmp_path / "p.py").write_text(NEGATION)
    refused("takes HOST:PORT", "local")
    with socket.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{mute.getsockname()[1]}"
        refused("every GPU of the cluster", address, "cuda:1")
        refused("No Ray cluster answers", address)
        mute.listen()
        refused("within 1 s", address)
        assert "ray" not in sys.modules
        monkeypatch.setitem(sys.modules, "ray", None)
        refused(r"autotune\[ray\]", address)

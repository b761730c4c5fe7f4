"""A suite from end to end: its faults, a kill, and a move to another place."""

import contextlib
import csv
import json
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import CancelledError
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import autotune
from autotune.frontend.problem.loaded import LoadedProblem
from autotune.measure.build.pool import BuildPool
from autotune.measure.build.result import Build
from autotune.measure.gate.model import has_constant_output
from autotune.measure.results import GateOptions, Setup
from autotune.measure.worker import Worker
from autotune.search import problem_stages
from autotune.search.builds import Builds
from autotune.suite import result_store
from autotune.suite.problems import find_problems
from autotune.workers.remote import ForkServer
from tests.helpers.harness import problem_of, problem_text
from tests.helpers.sandbox import wait_until

pytestmark = pytest.mark.slow

NEGATION = problem_text("-x", "torch.rand(3, 50)")


def on_the_device(statement):
    """A problem that plans well, and does that when it is given real inputs."""
    inputs = f"(x := torch.rand(3, 50), x.is_meta or {statement})[0]"
    return "import signal, time\n" + problem_text("x + 1", inputs)


def write_all(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def problems_in(*paths, **settings):
    return find_problems(paths, settings, autotune.Options(), outside=Path("studies"))[0]


def test_a_suite_survives_its_problems_a_kill_and_a_move(tmp_path, device):
    files = {
        "level1/2_x.py": problem_text("torch.linalg.svdvals(x)", "torch.rand(5, 5)"),
        "level1/10_broken.py": "class Model(",
        "level1/11_hangs.py": on_the_device("time.sleep(999)"),
        "level1/12_dies.py": on_the_device("signal.raise_signal(signal.SIGABRT)"),
        "level2/2_x.py": problem_text("x * 0", "torch.rand(3, 50)"),
    }
    problems, folder = write_all(tmp_path / "here", files), tmp_path / "suite"
    words = ["suite", problems, "--trials", 1, "--device", device, "--study", folder, "--no-library", "--jobs", 2]
    first = subprocess.Popen([sys.executable, "-m", "autotune", *map(str, words)], stderr=subprocess.DEVNULL)
    options = autotune.Options(device=device, library=False, trial_timeout=3)
    try:
        wait_until(lambda: list(folder.glob("*/2_x-*.json")))
        with pytest.raises(autotune.InputError, match="Another autotune"):
            autotune.suite(problems, study=folder, options=options)
    finally:
        first.kill()
        first.wait()

    problems, folder = problems.rename(tmp_path / "there"), shutil.copytree(folder, tmp_path / "copy")
    reported = []
    board = autotune.suite(problems, trials=1, study=folder, options=options, on_progress=reported.append)
    assert [row["problem"] for row in board["rows"]] == list(files)
    assert {state["row"]["problem"] for state in reported} == set(list(files)[2:]) and board["stopped"] == "done"
    uncovered, broken, hangs, dies, zeros = board["rows"]
    assert uncovered["status"] == "not_covered" and "svdvals" in uncovered["reason"]
    for row, reason in ((broken, "SyntaxError"), (hangs, "no result after 9 s"), (dies, "SIGABRT")):
        assert row["status"] == "failed" and reason in row["reason"]
    assert (zeros["status"], zeros["launches"], zeros["library_call"], zeros["trials"]) == ("tuned", 1, False, 1)
    assert (zeros["constant_output"], uncovered["constant_output"]) == (True, False)
    assert "class ModelNew" in Path(zeros["export"]).read_text()
    assert all(bool(row["eager_ms"]) == bool(row["speedup"]) == (device == "cuda") for row in (uncovered, zeros))
    assert [row["status"] for row in csv.DictReader(Path(board["csv"]).read_text().splitlines())] == [
        row["status"] for row in board["rows"]
    ]

    again = autotune.suite(problems, trials=1, study=folder, options=options)
    assert (again["new_rows"], again["rows"]) == (0, board["rows"])
    assert autotune.suite(problems, trials=2, timeout=0, study=folder, options=options)["stopped"] == "timeout"
    assert json.loads(json.dumps(board))["summary"]["failed"] == 3


def test_refresh_makes_the_export_again_and_repeats_no_trial(tmp_path, monkeypatch):
    problems = write_all(tmp_path / "problems", {"mask.py": problem_text("x > 0.5", "torch.rand(3, 50)")})

    def run(**more):
        options = autotune.Options(device="cpu", jobs=1)
        board = autotune.suite(problems, trials=1, study=tmp_path / "suite", options=options, **more)
        [row] = board["rows"]
        return board["new_rows"], row["outdated"], row["trials"], Path(row["export"]).read_text().endswith("# older\n")

    with monkeypatch.context() as older:
        older.setattr(result_store, "RUNTIME", tmp_path)
        older.setattr(problem_stages, "with_header", lambda lines, text: text + "# older\n")
        assert run() == (1, False, 1, True)
    assert run() == (0, True, 1, True)
    assert run(refresh=True) == (1, False, 1, False)


def test_problems_are_named_apart_and_in_natural_order(tmp_path):
    names = ["level2/9_a.py", "level2/10_a.py", "level10/9_a.py"]
    others = {"level2/helper.py": "SIZE = 3", ".hidden/1.py": NEGATION, "level2/notes.txt": NEGATION}
    write_all(tmp_path, {name: NEGATION.replace("50", str(at)) for at, name in enumerate(names)} | others)
    (tmp_path / "level2" / "up").symlink_to(tmp_path)
    found = problems_in(tmp_path, tmp_path / names[0])
    assert [each.name for each in found] == names and len({each.key for each in found}) == 3


def test_a_problem_is_known_by_what_it_says(tmp_path):
    def key(place, text, helper="SIZE = 3", **settings):
        folder = write_all(tmp_path / place, {"p.py": f"import helper\nrows = 3\n{text}", "helper.py": helper})
        return problems_in(folder, **settings)[0].key

    original = key("a", NEGATION)
    assert key("b", "# moved\n" + NEGATION.replace("\n", "\r\n")) == original
    changed = [key("c", NEGATION.replace("-x", "x")), key("d", NEGATION, "SIZE = 4"), key("e", NEGATION, rows=4)]
    assert len({original, *changed}) == 4


@pytest.mark.parametrize(
    ("line", "is_tidy"),
    [
        ("import math, torch.nn as layers", True),
        ("torch.backends.cuda.matmul.allow_tf32 = True", False),
        ("from torch import set_default_dtype", False),
        ("F.relu = abs", False),
        ("import helper", False),
    ],
)
def test_a_problem_that_could_disturb_the_next_gets_processes_of_its_own(tmp_path, line, is_tidy):
    assert problems_in(write_all(tmp_path, {"p.py": f"{NEGATION}\n{line}"}))[0].is_tidy == is_tidy


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"paths": "missing"}, "no file or folder missing"),
        ({"paths": "empty"}, "no problem file"),
        ({"settings": {"depth": 3}}, "constant depth"),
        ({"study": "p.py"}, "names a folder"),
        ({"csv": "p.py"}, "would overwrite"),
        ({"csv": "board", "markdown": "board"}, "a file of their own"),
        ({"record": "table.csv"}, "needs a GPU's results"),
        ({"record": "p.py", "options": autotune.Options(device="cuda")}, "has the columns"),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(write_all(tmp_path, {"p.py": NEGATION, "empty/notes.txt": ""}))
    with pytest.raises(autotune.InputError, match=message):
        autotune.suite(**{"paths": "p.py", "options": autotune.Options(device="cpu")} | arguments)
    assert (tmp_path / "p.py").read_text() == NEGATION


@pytest.mark.parametrize(
    ("forward", "inputs", "is_constant"),
    [
        ("(self.linear(x) - 2).relu()", "torch.rand(2, 4096)", True),
        ("x.sum(1, keepdim=True).softmax(1)", "torch.rand(int(torch.randint(2, 99, ())), 5)", True),
        ("x * 1e-30", "torch.rand(2, 5)", False),
        ("x * 0, x", "torch.rand(2, 5)", False),
        ("x + 1", "torch.ones(2, 5)", False),
    ],
)
@torch.no_grad()
def test_a_constant_output_is_found_by_measuring(device, forward, inputs, is_constant):
    problem = LoadedProblem(problem_of(forward, inputs, "self.linear = nn.Linear(4096, 8)"), torch.device(device))
    assert has_constant_output(problem, problem.model(), 0) == is_constant


@pytest.fixture
def worker(monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", "")  # these three are changed by a worker, and put back
    monkeypatch.setattr("torch.utils.cpp_extension.load_inline", torch.utils.cpp_extension.load_inline)
    with torch.enable_grad():
        yield Worker()


def test_torch_compile_is_timed_with_and_without_a_submission(worker, monkeypatch, device):
    setup = Setup(problem_of("-x", "torch.rand(3, 50)"), device.replace("cuda", "cuda:0"), 0)
    contest = (setup, "ModelNew = Model", Path("s.py"), GateOptions(whole_gate=False, against_compile=True))
    monkeypatch.setattr(torch, "compile", lambda model: lambda x: threading.Event().wait(0.02))
    (eager_ms, compile_ms), result = worker.eager_and_compiled(setup), worker.gate(*contest)
    assert 0 < eager_ms < compile_ms and 0 < result.eager_ms < result.compile_ms

    monkeypatch.setattr(torch, "compile", lambda model: lambda x: 1 / 0)
    with pytest.raises(autotune.InputError, match="torch.compile fails on problem.py: ZeroDivisionError"):
        worker.gate(*contest)


def test_a_released_problem_holds_no_tensor(worker):
    problem = problem_of("x + TABLE", "torch.rand(3, 50)", "global TABLE; TABLE = torch.rand(50)")
    assert worker.baseline(Setup(problem, "cpu", 0)).eager_ms > 0
    table = weakref.ref(worker._problem.namespace["TABLE"])
    worker.release()
    assert table() is None


@pytest.fixture
def one_builder(monkeypatch):
    """A pool whose builder notes each job, holds it until `go` is set, and then builds it or raises."""

    def build(pool, builder, job):
        state.order.append(job[0])
        state.go.wait()
        if job[0] == "full":
            raise autotune.InputError("the disk is full")
        return Build(job[0])

    monkeypatch.setattr(BuildPool, "_build", build)
    state = SimpleNamespace(order=[], go=threading.Event(), pool=BuildPool([None], timeout=1, builds_per_process=9))
    yield state
    state.go.set()
    state.pool.close()


def test_the_problem_on_the_device_builds_first_and_nothing_twice(one_builder):
    present, following, dropped = (Builds(one_builder.pool, priority) for priority in range(3))
    following.start(("b1",))
    wait_until(lambda: one_builder.order)
    for builds, job in ((dropped, "c"), (following, "b2"), (present, "a")):
        builds.start((job,))
    one_builder.pool.cancel(2)
    one_builder.go.set()
    assert present.start(("a",)).result() == Build("a")
    assert following.all([("b2",), ("b1",)]) == [Build("b2"), Build("b1")]
    assert one_builder.order == ["b1", "a", "b2"]


def test_whoever_waits_for_a_build_learns_what_stopped_the_builders(one_builder):
    running, waiting = (one_builder.pool.submit(0, (job,)) for job in ("full", "b"))
    one_builder.go.set()
    assert str(running.exception(60)) == str(waiting.exception(60)) == "the disk is full"
    with pytest.raises(autotune.InputError, match="the disk is full"):
        one_builder.pool.submit(0, ("c",))


def test_whoever_waits_for_a_build_learns_that_the_pool_was_closed():
    with ForkServer() as fork_server:
        with contextlib.closing(BuildPool([fork_server], timeout=600, builds_per_process=9)) as pool:
            running, waiting = (pool.submit(0, ("import_submission", "while True: ...", "")) for _ in range(2))
            wait_until(lambda: pool._builders[0].calls)
        assert type(running.exception(0)) is type(waiting.exception(0)) is CancelledError
        with pytest.raises(CancelledError):
            pool.submit(0, ("c",))


def test_each_stage_gets_a_trial_on_top_of_those_asked_for(tmp_path, device):
    forward = "F.max_pool1d(x.cumsum(2), 2).cumsum(1)"
    problems = write_all(tmp_path / "problems", {"a.py": problem_text(forward, "torch.rand(3, 4, 50)")})
    how = {"trials": 1, "study": tmp_path / "suite", "options": autotune.Options(device=device, library=False)}
    [row] = autotune.suite(problems, each_stage=True, **how)["rows"]
    assert (row["status"], row["trials"], row["library_call"]) == ("tuned", 4, False)
    assert "StageGroup(" in Path(row["export"]).read_text()
    assert autotune.suite(problems, each_stage=True, **how)["new_rows"] == 0

"""A newcomer's first mistakes. Each error says what to write instead."""

import json
import pickle
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import autotune
from autotune.cli.commands import app
from autotune.frontend.problem.source import Problem
from autotune.measure import machine
from autotune.measure.build import toolchain
from tests.helpers.harness import PROBLEMS, plan_of
from tests.report.runs import live_run, store

LINEAR = torch.nn.Linear(2, 2)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("studies").mkdir()
    shutil.copy(PROBLEMS / "87.py", "87.py")


def refusal(call, *arguments, **keywords):
    with pytest.raises(autotune.InputError) as raised:
        call(*arguments, **keywords)
    return str(raised.value)


def command(line, status=2):
    done = CliRunner().invoke(app, shlex.split(line), prog_name="autotune")
    assert done.exit_code == status, done.output
    return done.output


@pytest.mark.parametrize(
    "function", ["search", "export", "suite", "evaluate", "make_plan", "new", "show", "report", "trials_csv", "replay"]
)
def test_a_module_is_sent_to_the_backend(function):
    message = refusal(getattr(autotune, function), LINEAR)
    assert f"autotune.{function} " in message and 'fast = torch.compile(model, backend="autotune"' in message


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda: autotune.search(LINEAR, torch.rand(2), trials=3), "a live Linear"),
        (lambda: autotune.search(model=LINEAR, example_inputs=()), "a live Linear"),
        (lambda: autotune.search(LINEAR.forward), "a live Linear"),
        (lambda: autotune.suite([LINEAR]), "a live Linear"),
        (lambda: autotune.search(torch.nn.Linear), "torch.compile(Linear(...), backend"),
        (lambda: autotune.search(refusal), "torch.compile(refusal, backend"),
        (lambda: autotune.search(lambda x: x), "torch.compile(function, backend"),
        (lambda: autotune.show(torch.compile(LINEAR, backend="eager")), "autotune.show(model='Linear')"),
        (
            lambda: autotune.export(torch.compile(refusal, backend="eager"), "out.py"),
            "format='bundle', model='refusal'",
        ),
        (lambda: autotune.search(json), "Give its path: json.__file__"),
        (lambda: autotune.search("87.py", device="cpu"), "options=autotune.Options(device=...)"),
        (lambda: autotune.search("87.py", 20), "autotune.search(problem, trials=, "),
        (lambda: autotune.search("87.py", trails=20), "unexpected keyword argument 'trails'"),
        (lambda: autotune.search("87.py", trials="3"), "'trials' of autotune.search takes a whole number, not '3'"),
        (lambda: autotune.search("87.py", options={"seed": 1}), "takes Options(...), not a dict"),
        (lambda: autotune.search("87.py", settings=["height=4"]), "takes a dict or None"),
        (lambda: autotune.Options(trials=4), "arguments of the functions"),
        (lambda: autotune.Options(device=0), "'device' takes a string or None, not 0"),
        (lambda: autotune.Options(vary={"height": "1:8"}), "{'height': (16, 4096)}"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_call_gets_the_right_one(call, phrase):
    assert phrase in refusal(call)


def test_options_take_torchs_own_objects():
    options = autotune.Options(device=torch.device("cuda", 1), dtype=torch.bfloat16, known="table.csv")
    assert (options.device, options.dtype) == ("cuda:1", "bfloat16") and pickle.loads(pickle.dumps(options)) == options


def test_a_guessed_function_points_to_the_backend():
    with pytest.raises(AttributeError, match='backend="autotune"'):
        autotune.compile(LINEAR)


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("tune 87.py", "`autotune search 87.py`"),
        ("87.py", "`autotune search 87.py`"),
        ("search 87", "Did you mean 87.py?"),
        ("search resnet50", 'backend="autotune"'),
        ("search weights.pt", 'backend="autotune"'),
        ("search studies", "`autotune suite studies`"),
        ("search kernel.cu", "`autotune search PROBLEM --template kernel.cu`"),
        ("show other.db", "`autotune show --study other.db`"),
        ("show 87.py --study studies", "--study names a file"),
        ("export 87.py -o out.py", "Run `autotune search 87.py` first"),
    ],
)
def test_a_wrong_command_gets_the_right_one(line, phrase):
    for name in ("weights.pt", "other.db", "kernel.cu"):
        Path(name).write_bytes(b"int \x80")
    assert phrase in command(line)


def test_the_version():
    assert re.fullmatch(r"autotune \d+\.\d+\S*\n", command("--version", 0))


@pytest.mark.parametrize(("text", "phrase"), [("Net = 1", 'backend="autotune"'), ("ModelNew = 1", "autotune eval")])
def test_a_file_that_is_no_problem(text, phrase):
    assert phrase in refusal(plan_of, Problem(Path("p.py"), text))


def test_a_study_says_which_options_its_search_had():
    options = autotune.Options(mode="eval", dtype="bfloat16", vary={"height": (8, 64)})
    conditions = {"problem": options.problem("87.py", {"kernel_size": (3, 3)}).digest, "device_type": "cpu"}
    conditions |= {"settings": {"batch_size": "2", "kernel_size": "(3, 3)"}, "own_code": None}  # the batch was shrunk
    conditions |= {"device": "cpu", "mode": "eval", "dtype": "bfloat16", "vary": {"height": [8, 64]}}
    store(replace(live_run("87.py"), conditions=conditions), Path("studies/87.db"))
    flags = command("export 87.py -o out.py").split("`")[1]
    assert flags == "--device cpu --mode eval --dtype bfloat16 --vary height=8:64 --set 'kernel_size=(3, 3)'"
    assert "5 trials" in command(f"show 87.py {flags}", 0)

    other = command(f"export {shlex.quote(str(PROBLEMS / '23.py'))} -o out.py --study studies/87.db")
    assert "no trials of 23.py. Give another --study" in other and "It holds: 5 trials of 87.py" in other
    Path("87.py").write_text(Path("87.py").read_text().replace("mish", "relu"))
    assert "its code has changed since the search" in command(f"show 87.py {flags}")


@pytest.mark.parametrize(
    ("built_for", "count", "phrase"),
    [(None, 0, "is built without CUDA. Install"), ("13.0", 0, "autotune doctor"), ("13.0", 2, "sees cuda:0, cuda:1")],
)
def test_a_missing_gpu_has_its_reason(monkeypatch, built_for, count, phrase):
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
    monkeypatch.setattr(machine, "nvidia_smi", lambda query: "NVIDIA H100")
    assert phrase in refusal(machine.describe_device, "cuda:2")
    if not count:  # the default falls to the host, which the owner of a GPU will not expect
        assert phrase in machine.describe_device(None).warnings[0] and not machine.describe_device("cpu").warnings


def test_a_compiler_may_have_a_launcher(monkeypatch):
    monkeypatch.setenv("CXX", "env c++")
    assert toolchain.cxx().found

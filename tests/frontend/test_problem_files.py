import ast
import os
import py_compile
from pathlib import Path

import pytest
import torch

from autotune.codegen.submission import with_header
from autotune.errors import InputError
from autotune.frontend.problem.loaded import LoadedProblem
from autotune.frontend.problem.source import MAX_FILE_BYTES, Problem
from tests.helpers.harness import PROBLEMS, Export, plan_of, problem_text

CLEAN = (PROBLEMS / "87.py").read_text()


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("    ", "\t").encode(),
        f"# Größe ≥ 畳み込み\n{CLEAN}".encode(),
        f"# coding: latin-1\n# Größe\n{CLEAN}".encode("latin-1"),
    ],
    ids=["BOM", "UTF-16", "CRLF", "tabs", "non-ASCII", "declared encoding"],
)
def test_the_way_a_file_was_saved_changes_nothing(tmp_path, data):
    path = tmp_path / "my problem.py"
    path.write_bytes(data)
    assert Problem.read(path).digest == Problem.read(PROBLEMS / "87.py").digest


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\ndef f(:\n", r"p.py:2: SyntaxError"),
        ("\nimport no_such_module\n", r"p.py:2: ModuleNotFoundError: No module named 'no_such_module'"),
        ("import sys\nsys.exit(3)\n", r"p.py:2: SystemExit: 3"),
        (CLEAN.replace("def get_inputs", "def other"), r"defines no get_inputs"),
        (problem_text("x", "1 / 0"), r"p.py:14: ZeroDivisionError"),
        (problem_text("x @ x", "torch.rand(2, 3)"), r"p.py:11: RuntimeError"),
        (problem_text("x", "torch.rand(2)").replace("[torch.rand(2)]", "torch.rand(2)"), r"must return a list"),
        ("\0\1\2", r"p.py"),
        ("#" * (MAX_FILE_BYTES + 1), r"over the limit"),
    ],
    ids=range(9),
)
def test_a_broken_problem_gets_file_line_and_cause(tmp_path, text, message):
    (tmp_path / "p.py").write_text(text)
    with pytest.raises(InputError, match=message):
        plan_of(Problem.read(tmp_path / "p.py"))


def test_a_setting_comes_before_what_is_derived_from_it():
    text = "a, b = 2, 3\nc: int = 4\narea = a * b * c\n" + problem_text("x", "torch.rand(area)")
    problem = Problem(Path("p.py"), text).with_settings({"b": 10, "c": 5})
    assert LoadedProblem(problem, torch.device("cpu")).inputs()[0].shape == (100,)
    with pytest.raises(InputError, match="no constant d to set. It has: a, b, c, area"):
        problem.with_settings({"d": 1})


def test_the_export_takes_what_the_constructor_needs_and_nothing_else():
    text = '''from __future__ import annotations
import torch
WIDTH, unused = 3, 4
rows = 5

class Scale(torch.nn.Module):
    """We pass; try: nothing."""
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(WIDTH))
    def forward(self, x: Unknown):
        return x * self.gain

class Model(torch.nn.Module):
    """Quotes \\""" and <script>alert(1)</script>, and a forward pass."""
    def __init__(self, label, rows=2):
        super(Model, self).__init__()
        self.scale = Scale()
    def helper(self, device):
        return torch.relu(self.scale(device))
    def forward(self, device, batch):
        return self.helper(device) + batch

def get_inputs():
    return [torch.randn(rows, WIDTH, device="cuda"), torch.randn(rows, 1).cuda()]

def get_init_inputs():
    return ['="\\'\\n<b>']
'''
    export = Export(Problem(Path("p.py"), text), "cpu")
    export.agrees()
    ours = export.text.rpartition("forward_only(out")[2]
    assert not any(word in ours for word in ("script", "pass", "get_inputs", "rows = 5", "def helper", "__future__"))


@pytest.mark.parametrize("module", ["stale_gain", "stale_package.gain"])
def test_a_helper_runs_from_its_text_and_not_from_stale_bytecode(tmp_path, module):
    """Python takes bytecode for current after an edit that keeps the file's size and its time in seconds."""
    helper = tmp_path / f"{module.replace('.', '/')}.py"
    helper.parent.mkdir(exist_ok=True)
    helper.write_text("GAIN = 2\n")
    py_compile.compile(helper, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    written = helper.stat().st_mtime
    helper.write_text("GAIN = 3\n")
    os.utime(helper, (written, written))
    problem = Problem(tmp_path / "p.py", f"from {module} import GAIN\n" + problem_text("x * GAIN", "torch.ones(4)"))
    assert LoadedProblem(problem, torch.device("cpu")).namespace["GAIN"] == 3


def test_a_name_cannot_break_out_of_the_exports_header():
    text = with_header(['Problem: a"""\nimport os\r coding: rot13.py'], "x = 1\n")
    assert ast.unparse(ast.parse(text.encode())) == "x = 1"

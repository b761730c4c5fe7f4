"""All that is printed fits 80 columns, and nothing is cut to make it fit."""

import io
import os
import re
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from rich.cells import cell_len
from rich.console import Console
from typer.testing import CliRunner

from autotune.cli import display
from autotune.cli.commands import app
from autotune.cli.tables import table
from autotune.measure.results import TrialResult
from autotune.report import progress, summaries
from autotune.report.terminal import console, say, say_command
from autotune.suite.row import Row
from tests.report.runs import CONFIG, live_run, store
from tests.suite.test_scoreboard import stored, tuned

GPU = "NVIDIA H100 80GB HBM3"
FOLDER = "/home/somebody/projects/KernelBench/KernelBench/level2"
FILE = "13_ConvTranspose3d_Mean_Add_Softmax_Tanh_Scaling.py"
LAYER = "model.vision_tower.vision_model.encoder.layers.{}.self_attention_with_rotary_embedding.query_key_value"
KNOBS = CONFIG | {f"SOME_LONG_KNOB_{number}": 1024 for number in range(8)}
ERROR = 'cuda.cu(412): error: no instance of "' + "tile::Fragment<__nv_bfloat16,64,256>::" * 3 + 'load" matches'


@pytest.fixture(autouse=True)
def plain_pipe(monkeypatch):
    monkeypatch.delenv("COLUMNS")
    monkeypatch.setattr(os, "get_terminal_size", lambda descriptor: os.terminal_size((0, 0)))


def assert_fits(text, *kept, width=80):
    """`kept` may wrap, and must all be there."""
    assert [line for line in text.splitlines() if cell_len(line) > width or line != line.rstrip()] == []
    joined = "".join(text.split())
    assert [each for each in kept if "".join(each.split()) not in joined] == [] and "…" not in text


def shown(capsys, command, report):
    command(console(stderr=False), report)
    return capsys.readouterr().out


def long_run(*, live):
    run = live_run("Gemma3ForConditionalGeneration.backward (pixel_values 16 x 3 x 896 x 896)")
    usage = {"error": 0.00012, "registers": 168, "spill_bytes": 1024, "shared_bytes": 229376, "occupancy": 0.125}
    passed = [replace(each, config=KNOBS, verdict=TrialResult(ms=0.01234, **usage)) for each in run.trials]
    passed[3] = replace(run.trials[3], verdict=TrialResult("out_of_memory", ERROR))
    parts = [replace(part, modules=[LAYER.format(at) for at in range(27)]) for part in run.parts]
    conditions = run.conditions | {"device": GPU, "problem": str(live)}
    if not live:
        del conditions["live"]
        conditions |= {"settings": {"batch_size": "16"}, "dtype": "bfloat16", "vary": {"length": [16, 4096]}}
        run = replace(run, problem=f"{FOLDER}/{FILE}")
    return replace(run, trials=passed, parts=parts, conditions=conditions)


@pytest.mark.parametrize("command", [display.search, display.show])
def test_a_run(capsys, command):
    report = summaries.of_run(long_run(live=False), Path("studies", FILE).with_suffix(".db")) | {"stopped": "timeout"}
    text = shown(capsys, command, report)
    assert_fits(text, LAYER.format("{0..26}"), summaries.assignments(KNOBS), ERROR, "1.33x eager's 16 ms")
    assert text.startswith(FILE) and FOLDER not in text
    assert ("0.01234 0.00012 168 1024 229376 12%" in " ".join(text.split())) == (command is display.show)


def test_the_list_of_studies_and_live_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("studies").mkdir()
    for live in (False, True):
        store(long_run(live=live), study := Path("studies", FILE).with_suffix(".db"))
    text = CliRunner().invoke(app, ["show"]).stdout
    assert_fits(text, f"{FOLDER}/{FILE}", str(study), GPU, "--vary length=16:4096", "896 x 896)", "12 ms 1.33x")
    assert_fits(CliRunner().invoke(app, ["plan", "--study", str(study)]).stdout, LAYER.format("{0..26}"))


def test_a_scoreboard(tmp_path):
    figures = {"compile_ms": 0.012345, "floor_ms": 0.00123, "tf32_share": 0.5}
    rows = {
        f"level1/{FILE}": tuned(0.012345, 1234.5, GPU, arithmetic=["float32", "split_bf16"], **figures),
        "level1/2_MatMul.py": tuned(4.0, 2.0, GPU, library_ops=["matmul"], constant_output=True),
        "level2/卷积.py": Row(status="failed", reason="No correct kernel. " * 8, device="NVIDIA H200"),
    }
    for folder in ("level1", "level2"):
        (tmp_path / folder).mkdir()
    stored(tmp_path, rows)
    words = ["suite", str(tmp_path), "--study", str(tmp_path / "suite"), "--device", "cuda"]
    text = CliRunner().invoke(app, words).stdout.partition("0 new rows")[0]
    kept = ["1234 0.01235 0.01235 0.00123 100000.00x", "slower than eager, constant", "float32 split_bf16", GPU]
    assert_fits(text, *rows, *kept, "library call: yes", "50000.00x (1)", "1003658.54x")


def test_doctor(capsys):
    checks = [{"name": "CUDA in torch", "found": None, "remedy": f"It does not build: {ERROR}. Mend {FOLDER}/{FILE}."}]
    report = {"checks": checks, "ready": {"cpu": True, "cuda": False}, "extras": {"ray": False, "postgres": False}}
    assert_fits(shown(capsys, display.doctor, report), checks[0]["remedy"])


def test_the_backends_summary(capsys):
    progress.print_summary(long_run(live=True), Path(FOLDER, "models.db"))
    assert_fits(capsys.readouterr().err, "896 x 896)", "(no template, 15% of eager's time)", f"{FOLDER}/models.db")


def test_the_progress_bar_gives_way_to_its_figures(monkeypatch):
    out = Console(file=io.StringIO(), width=80, force_terminal=True, color_system=None, _environ={"TERM": "xterm"})
    monkeypatch.setattr(progress, "console", lambda stderr: out)
    state = {"trials": 999, "failed": 100, "on_gpu": False, "best_ms": 0.01123, "eager_ms": 0.01612, "warnings": []}
    with progress.live_progress(1000) as update:
        update(state)
    text = re.sub(r"\x1b\[[0-9;?]*\w", "", out.file.getvalue())
    assert_fits(text, "0:00:00 999/1000 trials, model 0.01123 ms (host; eager 0.01612), 100 failed")


@pytest.mark.parametrize(
    "command", [[], *([each.name or each.callback.__name__] for each in app.registered_commands)], ids=str
)
def test_help(command):
    text = CliRunner().invoke(app, [*command, "--help"], prog_name="autotune").stdout
    assert text.startswith("Usage") and max(map(len, text.splitlines())) <= 80
    assert not re.search(r"[a-z,]\.\.\.$|\[\[", text, re.MULTILINE)


@pytest.mark.parametrize("width", [40, 60, 80, 200])
def test_a_table_at_any_width(width):
    out = Console(file=io.StringIO(), width=width, markup=False, soft_wrap=True)
    rows = [["卷积" * 30, 1.5, "x" * 300], [LAYER, 20, ERROR]]
    table(out, ["name", "ms", "text"], rows, numbers=["ms"], movable={"text": "{}"})
    assert_fits(out.file.getvalue(), *(str(cell) for row in rows for cell in row), width=width)


def test_what_most_rows_share_is_said_once(capsys):
    rows = [["a" * 28, 1, "x" * 60]] * 3 + [["b", 2, "other"], ["c", 3, None]]
    table(console(stderr=False), ["name", "ms", "settings"], rows, numbers=["ms"], movable={"settings": "with {}"})
    text = " ".join(capsys.readouterr().out.split())
    assert text.endswith(f"a 1 b 2 with other c 3 no settings Unless a row says otherwise: with {'x' * 60}")


def test_a_long_command_can_be_pasted_and_a_long_path_copied(capsys):
    words = ["autotune", "export", f"{FOLDER}/it's  mine.py", *["--set", "kernel_size=(3, 3)"] * 6, "-o", "out.py"]
    say_command(console(stderr=False), "To export it", shlex.join(words))
    assert_fits(text := capsys.readouterr().out)
    script = 'autotune() { printf "%s\\n" "$@"; }\n' + text.partition("\n")[2]
    assert subprocess.check_output(["sh", "-c", script], text=True).splitlines() == words[1:]
    say(console(stderr=False), f"Wrote {FOLDER}/{FILE} for you.")
    assert f"{FOLDER}/{FILE}" in capsys.readouterr().out.split()

"""The scoreboard's arithmetic, its texts, and which rows are kept, on made-up rows."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

import autotune
from autotune.cli.commands import app
from autotune.measure.results import ModelResult, TrialResult
from autotune.report import summaries
from autotune.search import known
from autotune.search.store.records import Run, StageResult, Trial, Winner
from autotune.suite import result_store
from autotune.suite.problems import find_problems
from autotune.suite.row import Demand, Row
from autotune.suite.score import scoreboard
from autotune.suite.standings import Standings
from tests.helpers.harness import problem_text

GPU = autotune.Options(device="cuda")


def tuned(ms, eager_ms, device="H100", **more):
    usual = {"trials": 16, "stopped": "trials", "asked": Demand(trials=16), "arithmetic": ["float32"], "launches": 1}
    return Row(status="tuned", ms=ms, eager_ms=eager_ms, device=device, **usual | more)


def stored(folder, rows, on_gpu=True):
    """Problem files of those names, and a suite that holds the rows."""
    for number, name in enumerate(rows):
        (folder / name).write_text(problem_text("-x", f"torch.rand({number + 2})"))
    found, _ = find_problems([folder / name for name in rows], {}, autotune.Options(), outside=folder / "suite")
    standings = Standings(found, folder / "suite", GPU, None, on_gpu=on_gpu)
    for each, row in zip(found, rows.values(), strict=True):
        standings.keep(each, row, "# gated\nModelNew = Model\n" if row.status == "tuned" else None)
    return standings


def read(folder, options=GPU, **arguments):
    return autotune.suite(folder, study=folder / "suite", timeout=0, options=options, **arguments)


def test_every_problem_counts_each_against_its_own_baseline():
    rows = {
        "a/1.py": tuned(1.0, 8.0, compile_ms=4.0, floor_ms=0.5, tf32_share=0.25),
        "a/2.py": tuned(4.0, 2.0, library_ops=["matmul"]),
        "a/3.py": Row(status="eager_wins", eager_ms=3.0, tf32_share=0.5, compile_ms=1.5, floor_ms=3.0, device="H100"),
        "b/1.py": tuned(5.0, 10.0, "H200", constant_output=True),
        "b/2.py": Row(status="failed", device="H200"),
        "b/3.py": Row(),
    }
    board = scoreboard(rows, on_gpu=True)
    assert [row["speedup"] for row in board["rows"]] == [8, 0.5, 1, 2, 1, 1]
    assert [row["library_call"] for row in board["rows"]] == [False, True, True, False, True, None]
    assert [row["problem"] for row in board["rows"] if row["slower_than_eager"]] == ["a/2.py"]
    wanted = {"problems": 6, "tuned": 3, "failed": 1, "pending": 1, "no_library_call": 2, "constant_output": 1}
    wanted |= {"fast_1": 2 / 6, "fast_2": 1 / 6, "speedup": 8 ** (1 / 6), "floor_speedup": 4}
    wanted |= {"with_compile": 2, "compile_speedup": 2, "over_compile": (4 * 0.5) ** 0.5}
    wanted |= {"with_tf32": 2, "over_tf32": (2 * 0.5) ** 0.5}
    assert {key: board["summary"][key] for key in wanted} == pytest.approx(wanted)
    assert board["by_folder"]["b/"]["speedup"] == pytest.approx(2 ** (1 / 3))
    by_device = {name: summary["speedup"] for name, summary in board["by_device"].items()}
    assert by_device == pytest.approx({"H100": 4 ** (1 / 3), "H200": 2**0.5})


def test_rows_of_the_host_and_of_a_gpu_never_pass_for_one_another(tmp_path):
    stored(tmp_path, {"a.py": tuned(1.0, 4.0)})
    host = read(tmp_path, autotune.Options(device="cpu"))
    assert host["rows"][0]["status"] == "pending" and "1 rows from a GPU" in host["warnings"][0]
    stored(tmp_path, {"a.py": tuned(70.0, None, "cpu")}, on_gpu=False)
    gpu, host = read(tmp_path), read(tmp_path, autotune.Options(device="cpu"))
    assert (gpu["rows"][0]["ms"], gpu["summary"]["speedup"]) == (1.0, pytest.approx(4.0))
    assert (host["rows"][0]["ms"], host["rows"][0]["speedup"], host["summary"]["fast_1"]) == (70.0, None, None)
    assert "4.00x" in Path(gpu["markdown"]).read_text() and "eager" not in Path(host["markdown"]).read_text()
    for other in ({"mode": "eval"}, {"library": False}):
        assert read(tmp_path, replace(GPU, **other))["rows"][0]["status"] == "pending"


def test_a_row_is_measured_again_only_where_more_is_asked(tmp_path):
    rows = {
        "plain.py": tuned(1.0, 2.0),
        "spent.py": tuned(1.0, 2.0, trials=9, stopped="space_spent"),
        "compiled.py": tuned(1.0, 2.0, compile_failure="no", asked=Demand(trials=16, compile=True)),
        "uncovered.py": Row(status="not_covered", eager_ms=1.0, asked=Demand(trials=16)),
        "hung.py": Row(status="failed", asked=Demand(trials=16)),
    }
    standings = stored(tmp_path, rows)

    def again(retry=False, **demand):
        return {each.path.stem: asked for each, asked in standings.unfinished(Demand(**demand), retry=retry)}

    assert again(trials=16) == again(trials=4) == {}
    assert again(trials=32) == {"plain": Demand(trials=32), "compiled": Demand(trials=32, compile=True)}
    assert again(trials=4, compile=True) == dict.fromkeys(
        ["plain", "spent", "uncovered"], Demand(trials=16, compile=True)
    )
    assert again(trials=4, each_stage=True)["plain"] == Demand(trials=16, each_stage=True)
    assert list(again(trials=16, retry=True)) == ["compiled", "uncovered", "hung"]


def test_a_failure_on_another_machine_does_not_cost_a_finished_row(tmp_path):
    stored(tmp_path, {"a.py": tuned(1.0, 4.0)})
    board = stored(tmp_path, {"a.py": Row(status="failed", reason="no room")}).publish()
    assert board["rows"][0]["ms"] == 1.0 and "no room" in board["warnings"][0]


@pytest.mark.parametrize(("old", "new"), [('"ms": 1.0', '"ms": "1"'), ('"ms": 1.0', '"ms": 0'), ("}", "")])
def test_a_damaged_row_counts_as_not_run(tmp_path, old, new):
    stored(tmp_path, {"a.py": tuned(1.0, 4.0)})
    [file] = tmp_path.glob("suite/gpu/*.json")
    file.write_text(file.read_text().replace(old, new))
    board = read(tmp_path)
    assert board["rows"][0]["status"] == "pending" and "damaged" in board["warnings"][0]
    file.write_text(json.dumps({"format": 2}))
    with pytest.raises(autotune.InputError, match="Upgrade"):
        read(tmp_path)


def test_a_row_without_peak_memory_still_counts(tmp_path):
    stored(tmp_path, {"a.py": tuned(1.0, 4.0)})
    [file] = tmp_path.glob("suite/gpu/*.json")
    file.write_text("\n".join(line for line in file.read_text().splitlines() if "peak_bytes" not in line))
    assert read(tmp_path)["rows"][0]["speedup"] == 4.0


def test_a_row_is_outdated_by_its_own_families_and_by_the_runtime(tmp_path, monkeypatch):
    templates = shutil.copytree(result_store.TEMPLATES, tmp_path / ".templates")
    monkeypatch.setattr("autotune.codegen.cuda.TEMPLATES", templates)
    monkeypatch.setattr(result_store, "RUNTIME", tmp_path / ".package" / "runtime")
    (runtime := tmp_path / ".package" / "runtime" / "launch.py").parent.mkdir(parents=True)
    runtime.write_text("one = 1\n")
    rows = {f"{family}.py": tuned(1.0, 2.0, families=[family]) for family in ("pointwise", "scan")}
    stored(tmp_path, rows | {"uncovered.py": Row(status="not_covered")})

    def outdated():
        return [row["outdated"] for row in read(tmp_path)["rows"]]

    runtime.write_bytes(b"one = 1\r\n")
    assert outdated() == [False, False, False] and read(tmp_path, refresh=True)["stopped"] == "done"
    (templates / "scan" / "kernel.cu.j2").write_text("// edited")
    assert outdated() == [False, True, True]
    runtime.write_text("one = 2\n")
    assert outdated() == [True, True, True]


def test_a_row_that_does_not_say_what_made_it_is_whole_and_outdated(tmp_path):
    stored(tmp_path, {"1_a.py": tuned(1.0, 4.0)})
    [file] = tmp_path.glob("suite/gpu/*.json")
    row = json.loads(file.read_text())["row"]
    older = {name: row[name] for name in row.keys() - {"families", "made_by", "checksum"}}
    file.write_text(json.dumps({"format": 1, "row": older}))
    board = read(tmp_path)
    assert (board["rows"][0]["speedup"], board["summary"]["outdated"], board["warnings"]) == (4.0, 1, [])
    assert (board["stopped"], read(tmp_path, refresh=True)["stopped"]) == ("done", "timeout")
    shown = CliRunner().invoke(app, ["suite", str(tmp_path), "--study", str(tmp_path / "suite"), "--device", "cuda"])
    assert all(
        "tuned, outdated" in text and "--refresh" in text
        for text in (shown.stdout, Path(board["markdown"]).read_text())
    )
    assert next(csv.DictReader(Path(board["csv"]).read_text().splitlines()))["outdated"].lower() == "true"
    with pytest.raises(autotune.NoKernelError, match="1_a.py: It is outdated.*suite --refresh"):
        autotune.export(tmp_path, tmp_path / "run", format="kernelbench-run", level=1, study=tmp_path / "suite")


def test_an_export_that_changed_or_is_gone_is_not_handed_out(tmp_path):
    stored(tmp_path, {f"{name}.py": tuned(1.0, 4.0) for name in ("1_copied", "2_edited", "3_gone")})
    copied, edited, gone = sorted(tmp_path.glob("suite/gpu/*.py"))
    gated = copied.read_bytes()
    copied.write_bytes(gated.replace(b"\n", b"\r\n"))
    edited.write_bytes(gated.replace(b"gated", b"gaten"))
    gone.unlink()
    board = read(tmp_path)
    assert [row["status"] for row in board["rows"]] == ["tuned", "pending", "pending"]
    assert board["stopped"] == "timeout" and len(board["warnings"]) == 2
    found = autotune.export(tmp_path, tmp_path / "run", format="kernelbench-run", level=1, study=tmp_path / "suite")
    assert [file.read_bytes() for file in (tmp_path / "run").iterdir()] == [gated]
    assert "has changed since" in found["missing"]["2_edited.py"] and "Cannot read" in found["missing"]["3_gone.py"]


def test_names_and_reasons_stay_text(tmp_path):
    name = "=1|[red]<b>_x_.py"
    stored(tmp_path, {name: Row(status="failed", reason="@SUM(1)\n# \x1b[2J![x](http://y)", device="H100")})
    words = ["suite", tmp_path, "--study", tmp_path / "suite", "--device", "cuda", "--markdown", tmp_path / "b.md"]
    shown = CliRunner().invoke(app, [*map(str, words), "--csv", str(tmp_path / "b.csv")])
    assert shown.exit_code == 1 and name in shown.stdout and "\x1b[2J" not in shown.stdout
    [row] = csv.DictReader((tmp_path / "b.csv").read_text().splitlines())
    assert row["problem"] == f"'{name}" and row["reason"].startswith("'@SUM(1)\\n")
    markdown = (tmp_path / "b.md").read_text()
    assert r"| =1\|\[red\]\<b\>\_x\_.py |" in markdown and r"!\[x\](http\://y)" in markdown


def test_finished_rows_are_recorded_with_no_gpu_at_hand(tmp_path):
    entry = known.Entry("H100", known.Workload("pointwise", ("neg",), ((2,),)), {"VEC": 4}, 0.5, "007")
    stored(tmp_path, {"a.py": tuned(1.0, 4.0, known=[entry.cells()])})
    assert [read(tmp_path, record=tmp_path / "t.csv")["recorded"]["changed"] for _ in range(2)] == [1, 0]
    assert known.read_table(tmp_path / "t.csv") == [entry]


@pytest.mark.parametrize(("ms", "is_slower"), [(1.02, False), (1.25, True)])
def test_a_search_says_so_where_the_whole_model_loses_to_eager(ms, is_slower):
    result = ModelResult(TrialResult(ms=ms, error=0.0), eager_ms=1.0)
    winner = Winner(1, {}, [StageResult("s", 0, 0, 0.4, 0.5)], [], {}, result, "source")
    run = Run("", "", {"device": "H100", "device_type": "cuda"}, 0, [Trial(0, "s", {}, TrialResult(ms=0.4))], winner)
    report = summaries.of_run(run, Path("s.db"))
    assert (report["speedup"], report["slower_than_eager"]) == (1 / ms, is_slower)
    assert ("Slower than eager PyTorch as a whole model: 0.80x" in " ".join(report["notes"])) == is_slower

"""Studies of format 1, as release cd5b31e wrote them. It made studies/format-1.tar.gz with `--device cpu` and:

search stages.py --trials 3 --study stages.db
search stages.py --trials 2 --study stages.db --set batch=3
search stages.py --trials 2 --storage sqlite:///database.db
search negation.py --submission theirs.py --knob STEP=0,1,2 --study custom.db
search negation.py --template negation.cu.j2 --trials 4 --study custom.db
suite negation.py --trials 1 --study suite
"""

import contextlib
import json
import os
import signal
import sqlite3
import tarfile
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import sqlalchemy
import torch

import autotune as api
from autotune.report.files import runs_in
from autotune.search.store.location import InDatabase, open_study
from autotune.search.store.rows import Storage
from autotune.url import Url
from tests.helpers.harness import autotune
from tests.helpers.unprivileged import drop_capabilities
from tests.search.test_storage import postgres, server  # noqa: F401 (fixtures)
from tests.search.test_study import FIXTURES, store_of

pytestmark = pytest.mark.slow

TABLES = ("studies", "study_directions", "study_user_attributes", "trials")
TABLES += ("trial_params", "trial_values", "trial_user_attributes")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    with tarfile.open(FIXTURES / "format-1.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(params=["stages.db", "custom.db", "sqlite", "postgres"])
def study(request, folder):
    """A study's location, and the file that holds its rows as they were written."""
    if request.param.endswith(".db"):
        return folder / request.param, folder / request.param
    if request.param == "sqlite":
        return InDatabase(Url.parse("sqlite:///database.db"), "stages"), folder / "database.db"
    location = InDatabase(Url.parse(request.getfixturevalue("postgres").url), "stages")
    with (
        open_study(location, writing=True) as storage,
        storage.engine.begin() as ours,
        contextlib.closing(sqlite3.connect("database.db")) as theirs,
    ):
        for table in TABLES:
            for row in theirs.execute(f"SELECT * FROM {table}"):
                ours.exec_driver_sql(f"INSERT INTO {table} VALUES ({', '.join(['%s'] * len(row))})", row)
            ours.exec_driver_sql(
                f"SELECT setval(pg_get_serial_sequence('{table}', column_name), 999) FROM information_schema.columns "
                f"WHERE table_name = '{table}' AND ordinal_position = 1"
            )
    return location, folder / "database.db"


def as_written(file):
    """Each run's trials and its winner, read without the package."""
    with contextlib.closing(sqlite3.connect(file)) as database:
        rows = {
            (study, key): json.loads(text) for _, study, key, text in database.execute(f"SELECT * FROM {TABLES[2]}")
        }
        query = """SELECT study_id, json_group_object(key, value_json) FROM trials
                   JOIN trial_user_attributes USING (trial_id) GROUP BY trial_id"""
        trials = [(study, {k: json.loads(v) for k, v in json.loads(t).items()}) for study, t in database.execute(query)]
    runs = {}
    for study, trial in trials:
        about, winner = rows[study, "run"], rows.get((study, "winner"))
        run = runs.setdefault(json.dumps(about["conditions"]), {"trials": {}})
        run["trials"][str(trial["number"])] = [about["stage"], trial["verdict"]]
        if winner and "parts" in winner:
            winner = json.loads("".join(rows[study, f"winner.{part}"] for part in range(winner["parts"])))
        if winner:
            run["winner"] = [winner[key] for key in ("submission", "stages", "judgement", "options", "trials")]
    return runs


def as_read(runs):
    def plain(run):
        winner = asdict(run.winner)
        for newer in ("replayed", "failed_stages", "stage_errors") if winner["result"] else ():
            assert not winner["result"].pop(newer)
        return {
            "trials": {trial.number: [trial.stage, asdict(trial.verdict)] for trial in run.trials},
            "winner": [winner[key] for key in ("submission", "stages", "result", "options", "trials")],
        }

    return json.loads(json.dumps({json.dumps(run.conditions): plain(run) for run in runs}))


def formats(location):
    with open_study(location, writing=False) as storage, storage.engine.connect() as database:
        marks = {found["run"].get("format", 1) for found in storage.attributes("run").values()}
        return marks | ({database.exec_driver_sql("PRAGMA user_version").scalar()} if not storage.prefix else set())


def search_something_else(location):
    with open_study(location, writing=True) as storage:
        store_of(storage)


def test_every_trial_verdict_and_winner_is_read_and_then_migrated(study):
    location, file = study
    written, before = as_written(file), runs_in(location)
    assert as_read(before) == written and written and formats(location) == {1}
    assert not any(run.winner.is_damaged for run in before)
    search_something_else(location)
    assert runs_in(location)[1:] == before and formats(location) == {2}


@pytest.mark.parametrize("is_killed", [False, True], ids=["a failure", "a kill"])
def test_a_migration_that_is_cut_short_changes_nothing(study, monkeypatch, is_killed):
    location, _ = study
    before, parts = runs_in(location), Storage._parts

    def cut_short(storage, key, value):
        """By the first winner, every old attribute has been deleted and a new record written."""
        if key == "winner" and is_killed:
            os.kill(os.getpid(), signal.SIGKILL)
        if key == "winner":
            raise sqlalchemy.exc.SQLAlchemyError("the disk is full")
        return parts(storage, key, value)

    with monkeypatch.context() as patch:
        patch.setattr(Storage, "_parts", cut_short)
        if not is_killed:
            with pytest.raises(api.InputError, match="the disk is full"):
                search_something_else(location)
        elif child := os.fork():
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
        else:
            with contextlib.suppress(BaseException):
                search_something_else(location)
            os._exit(1)
    assert runs_in(location) == before and formats(location) == {1}
    search_something_else(location)
    assert runs_in(location)[1:] == before


def agrees(folder, problem, export):
    exec((folder / problem).read_text(), reference := {})
    exec((folder / export).read_text(), exported := {})
    model, ours, inputs = reference["Model"](), exported["ModelNew"](), reference["get_inputs"]()
    ours.load_state_dict(model.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(ours(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)


def test_a_read_only_study_is_shown_reported_and_exported(folder):
    (studies := folder / "studies").mkdir()
    (study := (folder / "stages.db").rename(studies / "stages.db")).chmod(0o444)
    studies.chmod(0o555)
    here, before = {"cwd": folder, "prepare": drop_capabilities}, study.read_bytes()
    shown = autotune("show", "stages.py", **here)
    assert (shown["trials"], shown["best"]["config"]["conv2d_0.VARIANT"]) == (3, "fma")
    assert autotune("report", "stages.py", "--set", "batch=3", "-o", "page.html", **here)["trials"] == 2
    found = autotune("export", "stages.py", "-o", "best.py", "--format", "module", **here)
    assert found["best"]["trials"] == shown["best"]["trials"] and "gated again" in found["warnings"][0]
    assert (found["best"]["arithmetic"], found["stages"][0]["config"]["OC_TILE"]) == (["float32"], 4)
    agrees(folder, "stages.py", "best.py")
    assert list(studies.iterdir()) == [study] and study.read_bytes() == before


def test_a_users_own_winners_are_exported(folder):
    words = ["export", "negation.py", "--study", "custom.db", "-o", "best.py"]
    assert "needs the search's --template" in autotune(*words, status=2, cwd=folder)["error"]
    found = autotune(*words, "--template", "negation.cu.j2", "--no-library", cwd=folder)
    assert (found["best"]["config"], found["failures"]) == ({"THREADS": 64, "SIGN": -1}, {"wrong": 2})
    agrees(folder, "negation.py", "best.py")

    with open_study(Path("custom.db"), writing=True) as storage:  # so that the submission's run is the latest
        [run] = (run for run in runs_in(Path("custom.db")) if run.conditions["own_code"] == "--submission")
        keys = {"submission": next(name for name in storage.attributes("run") if name.startswith("submission"))}
        resumed = store_of(storage, run.conditions, keys).run
    assert resumed == replace(run, problem="p.py", last_used=resumed.last_used)
    assert autotune(*words, cwd=folder)["best"]["config"] == {"STEP": 1}
    assert (folder / "best.py").read_text().startswith((folder / "theirs.py").read_text().replace("STEP 2", "STEP 1"))


def test_a_suites_folder_keeps_its_rows_and_is_refreshed(folder):
    words = ["suite", "negation.py", "--trials", 1, "--device", "cpu", "--study", "suite"]
    board = autotune(*words, cwd=folder)
    [row] = board["rows"]
    assert (board["new_rows"], board["warnings"], row["status"], row["outdated"]) == (0, [], "tuned", True)
    [old] = runs_in(Path(row["study"]))
    [row] = autotune(*words, "--refresh", cwd=folder)["rows"]
    assert (row["status"], row["outdated"], runs_in(Path(row["study"]))[1:]) == ("tuned", False, [old])

import shutil
import sqlite3
from pathlib import Path

import optuna
import pytest

import autotune
from autotune.digest import digest
from autotune.fusion.space import Knob, Space, Variant
from autotune.measure.results import TrialResult
from autotune.report.summaries import why_no_submission
from autotune.search.store.file import open_study
from autotune.search.store.records import FORMAT_VERSION, Run, StageResult, Winner
from autotune.search.store.trials import TrialStore, read_runs

FIXTURES = Path(__file__).parent / "studies"
SPACE = Space(
    (
        Variant(
            (Knob("VARIANT", ("a",), "a"), Knob("X", (1, 2, 4, 8), 4), Knob("Y", (1, 2, 3), 1)),
            lambda c: c["X"] * c["Y"] < 9,
        ),
        Variant((Knob("VARIANT", ("b",), "b"), Knob("X", (16, 32), 32))),
    )
)
CONDITIONS = {
    "problem": "p",
    "shapes": [[4]],
    "templates": {},
    "flags": [],
    "device": "H100",
    "compiler": "13.0",
    "torch": "2.11",
}


def store_of(storage, conditions=CONDITIONS, keys=None, space=SPACE, **more):
    keys = keys or {"stage": f"stage-{digest(conditions)}"}
    spaces = dict.fromkeys(keys, space)
    return TrialStore(storage, problem="p.py", conditions=conditions, keys=keys, spaces=spaces, seed=0, **more)


def test_defaults_come_first_and_every_allowed_configuration_once(tmp_path):
    seen = []
    for _resumption in range(4):
        with open_study(tmp_path / "s.db", writing=True) as storage:
            store = store_of(storage)
            for _ in range(3):
                if store.has_more("stage"):
                    seen.append(
                        store.tell(
                            store.ask("stage"), TrialResult(ms=1.0) if len(seen) % 3 else TrialResult("wrong")
                        ).config
                    )
    assert seen[:2] == [{"VARIANT": "a", "X": 4, "Y": 1}, {"VARIANT": "b", "X": 32}]
    assert len({frozenset(config.items()) for config in seen}) == len(seen) == SPACE.count() == 11
    assert all(config in SPACE for config in seen)


def test_a_trial_that_never_finished_leaves_no_trace_and_no_gap(tmp_path):
    with open_study(tmp_path / "s.db", writing=True) as storage:
        store = store_of(storage)
        lost, kept = store.ask("stage"), store.ask("stage")
        store.tell(kept, TrialResult(ms=1.0))
        [name] = set(optuna.get_all_study_names(storage)) - {store.run.key}
        [stored] = optuna.load_study(study_name=name, storage=storage).trials
        assert (stored.number, stored.params, stored.value) == (0, kept.config, 1.0)
        assert stored.duration.total_seconds() >= 0
        store = store_of(storage)
        again, new = store.ask("stage"), store.ask("stage")
        assert (again.number, again.config, new.number) == (0, lost.config, 2)


@pytest.mark.parametrize("changed", CONDITIONS)
def test_other_conditions_start_another_run_and_keep_the_old(tmp_path, changed):
    with open_study(tmp_path / "s?#%20.db", writing=True) as storage:
        old = store_of(storage)
        old.tell(old.ask("stage"), TrialResult(ms=1.0))
        new = store_of(storage, CONDITIONS | {changed: "other"})
        assert new.run.trials == [] and [len(run.trials) for run in read_runs(storage)] == [0, 1]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_study_of_each_format_opens_whole(tmp_path, version):
    study = shutil.copy(FIXTURES / f"format-{version}.db", tmp_path)
    [report] = autotune.show(study=study)["studies"]
    assert (report["trials"], len(report["top"]), report["submission"]) == (4, 4, True)
    assert report["best"]["config"] in [trial["config"] for trial in report["top"]]
    assert {"problem", "shapes", "templates", "flags", "device", "compiler", "torch"} <= report["conditions"].keys()
    assert sum(each.n_trials for each in optuna.get_all_study_summaries(f"sqlite:///{study}")) == 4


@pytest.mark.parametrize("damage", ["cut short", "overwritten", "newer"])
def test_a_study_that_cannot_be_read_is_not_written(tmp_path, damage):
    study = Path(shutil.copy(FIXTURES / "format-1.db", tmp_path))
    data = study.read_bytes()
    if damage == "newer":
        database = sqlite3.connect(study)
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
        database.close()
    else:
        study.write_bytes(data[: len(data) // 2] + b"x" * (len(data) // 2) * (damage == "overwritten"))
    before = study.read_bytes()
    with (
        pytest.raises(autotune.InputError, match="Upgrade" if damage == "newer" else "left as it was"),
        open_study(study, writing=True),
    ):
        pytest.fail("it opened")
    assert study.read_bytes() == before


def test_a_faster_eager_is_said_plainly():
    winner = Winner(1, {}, [StageResult("stage", None, 0, 2.0, 1.0)], [], {}, None, None)
    assert why_no_submission(Run("", "", {}), winner).startswith(
        "Eager PyTorch is faster than every template (1 ms against 2)"
    )

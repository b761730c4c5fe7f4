"""The table of best known configurations."""

from dataclasses import replace

import pytest

from autotune.errors import InputError
from autotune.frontend.problem.source import Problem
from autotune.fusion.space import Knob, Space, Target, Variant
from autotune.kernels.families import space_of
from autotune.measure.results import TrialResult
from autotune.search.known import Entry, Workload, carried_over, entries_of, merged, read_table, starts, to_csv
from autotune.search.samplers.space_csv import read_space
from autotune.search.store.file import open_study
from autotune.search.store.records import Run, StageResult, Trial, Winner
from tests.helpers.harness import PROBLEMS, ROOT, plan_of
from tests.search.test_study import store_of

KNOBS = (Knob("THREADS", (64, 128, 256, 512), 256), Knob("VEC", (1, 2, 4), 1))
SPACE = Space((Variant(KNOBS, lambda config: config["THREADS"] * config["VEC"] <= 1024),))
DEFAULT = {"THREADS": 256, "VEC": 1}
WORK = Workload("rows", ("sum",), ((64, 4096),))


def entry(threads, vec=1, gpu="H100", ms=1.0, version="v1", **work):
    return Entry(gpu, replace(WORK, **work), {"THREADS": threads, "VEC": vec}, ms, version)


def test_an_exact_entry_goes_before_the_default_and_the_nearest_others_after_it(tmp_path):
    table = [
        entry(512, shapes=((64, 8),)),
        entry(64, 2, gpu="A100"),
        entry(64, 4, template="columns"),
        entry(128, shapes=((64, 8192),)),
        entry(64),
    ]
    first = starts(table, "H100", WORK, SPACE)
    assert first == [table[4].config, DEFAULT, table[3].config, table[1].config]
    assert starts(table[:4], "H100", WORK, SPACE)[:2] == [table[1].config, DEFAULT]
    assert starts([], "H100", WORK, SPACE) == [DEFAULT]

    with open_study(tmp_path / "s.db", writing=True) as storage:
        tried = []
        for _resumption in range(2):
            store = store_of(storage, space=SPACE)
            store.start_with("stage", first)
            tried += [store.tell(store.ask("stage"), TrialResult(ms=1.0)).config for _ in range(2)]
    assert tried == first


@pytest.mark.parametrize(
    ("old", "today"),
    [
        ({"THREADS": 1024, "GONE": 3}, {"THREADS": 512, "VEC": 1}),
        ({"THREADS": "many", "VEC": 2}, {"THREADS": 256, "VEC": 2}),
        ({"THREADS": 512, "VEC": 4}, {"THREADS": 256, "VEC": 4}),
    ],
)
def test_an_entry_is_mapped_into_todays_space(old, today):
    assert starts([replace(entry(0), config=old)], "H100", WORK, SPACE) == [today, DEFAULT]


@pytest.mark.parametrize(
    ("old", "today"),
    [
        ({"VARIANT": "rows", "THREADS": 96, "VEC": 2}, {"VARIANT": "rows", "THREADS": 96, "VEC": 2}),
        ({"VARIANT": "rows", "THREADS": 64, "GONE": 2}, {"VARIANT": "rows", "THREADS": 64, "VEC": 1}),
        ({"VARIANT": "renamed", "TILE": 16, "DEPTH": 3}, {"VARIANT": "tiles", "TILE": 16, "DEPTH": 3}),
        ({"VARIANT": "rows", "TILE": 16, "DEPTH": 3}, {"VARIANT": "tiles", "TILE": 16, "DEPTH": 3}),
        ({"STRIPES": 2}, None),
    ],
)
def test_a_winner_is_carried_over_to_todays_variants_and_knobs(old, today):
    tiles = (Knob("VARIANT", ("tiles",), "tiles"), Knob("TILE", (8, 16), 8), Knob("DEPTH", (2, 3), 2))
    assert carried_over(old, Space((Variant((Knob("VARIANT", ("rows",), "rows"), *KNOBS)), Variant(tiles)))) == today


def test_a_search_of_87_on_an_h200_starts_no_worse_than_the_recording():
    plan = plan_of(Problem.read(PROBLEMS / "87.py"))
    [stage], table = plan.stages.values(), read_table()
    work = Workload.of(stage, plan.tuned.graph)
    [known] = [each for each in table if (each.gpu, each.workload) == ("NVIDIA H200", work)]
    assert starts(table, known.gpu, work, space_of(stage, Target()))[0] == known.config
    assert known.ms < 1.1 * min(ms for _, ms in read_space(ROOT / "benchmarks" / "conv87_h200.csv") if ms)
    for target, arithmetic in (
        (Target(split=False), "float32"),
        (Target(reference_arithmetic="tf32_even"), "tf32_even"),
    ):
        assert {config["ARITHMETIC"] for config in starts(table, known.gpu, work, space_of(stage, target))} == {
            arithmetic
        }


@pytest.mark.parametrize("device_type", ["cuda", "cpu"])
def test_only_a_gpus_winners_enter(device_type):
    trials = [Trial(number, name, DEFAULT, TrialResult(ms=9.0)) for number, name in enumerate(["won", "lost"])]
    stages = [StageResult("won", 0, 0, 1.0, 2.0), StageResult("lost", None, 1, 3.0, 2.0)]
    conditions = {"device": "H100", "device_type": device_type, "templates": {"rows": "v1"}}
    run = Run("", "", conditions, 0, trials, Winner(2, {}, stages, [], {}, None, "source"))
    assert entries_of(run, {"won": WORK, "lost": WORK}) == [entry(256)] * (device_type == "cuda")


def test_the_faster_entry_stays_until_the_template_changes():
    old = [entry(64, ms=1.0), entry(64, gpu="H200")]
    assert merged(old, [entry(128, ms=2.0)]) == old
    for new in (entry(128, ms=0.5), entry(128, ms=2.0, version="v2")):
        assert merged(old, [new]) == [new, old[1]]


def test_a_table_reads_back_also_from_a_spreadsheet(tmp_path):
    entries, path = [entry(64, ms=0.25, version="1e5"), entry(128, gpu="=GPU, 80GB", shapes=())], tmp_path / "t.csv"
    path.write_text(to_csv(entries))
    assert read_table(path) == entries
    path.write_text(to_csv(entries[:1]).replace(",", ";").replace("0.25", "0,25"), encoding="utf-16", newline="\r\n")
    assert read_table(path) == entries[:1]
    path.write_text(to_csv(entries).replace("64x4096", "64 by 4096"))
    with pytest.raises(InputError, match="line 2: the shapes are"):
        read_table(path)


def test_a_users_row_for_the_direct_convolution_still_starts_a_search(tmp_path):
    plan = plan_of(Problem.read(PROBLEMS / "87.py"))
    [stage] = plan.stages.values()
    config = "VARIANT=fma ARITHMETIC=float32 OC_TILE=8 THREADS=64 MIN_BLOCKS=1 VEC=4 RUNS=1 UNROLL=2 WAVES=8"
    (tmp_path / "t.csv").write_text(
        "gpu,template,ops,shapes,config,time_ms,version\n"
        f"A100,conv2d,conv2d sub sub mish,128x8x256x256 64x8x3x3 64,{config},2.5,1ba4d251295505a7de3e\n"
    )
    [row] = table = read_table(tmp_path / "t.csv")
    assert starts(table, "A100", Workload.of(stage, plan.tuned.graph), space_of(stage, Target()))[0] == row.config

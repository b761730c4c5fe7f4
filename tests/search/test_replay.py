import csv
import gzip
import io
import itertools

import pytest

from autotune import replay
from autotune.errors import InputError
from autotune.measure.results import TrialResult
from autotune.options import SAMPLERS
from autotune.search import sheet
from autotune.search.samplers.space_csv import read_space, to_csv
from autotune.search.store.records import Run, Trial

PLAIN = "KIND,X,SCALE,time_ms\na,1,0.5,1.25\na,2,0.5,\nb,16,,0.125\n"
ROWS = [
    ({"KIND": "a", "X": 1, "SCALE": 0.5}, 1.25),
    ({"KIND": "a", "X": 2, "SCALE": 0.5}, None),
    ({"KIND": "b", "X": 16}, 0.125),
]
SAVED = {
    "plain": PLAIN.encode(),
    "gzip": gzip.compress(PLAIN.encode(), mtime=0),  # these bytes end up in a test's name
    "bom and crlf": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": PLAIN.replace("\n", "\r").encode(),
    "decimal commas": PLAIN.replace(",", ";").replace(".", ",").encode(),
    "semicolons": PLAIN.replace(",", ";").encode(),
    "tabs in utf-16": PLAIN.replace(",", "\t").encode("utf-16"),
    "blank rows": ("\n" + PLAIN.replace("\n", "\n,,,\n\n")).encode(),
    "quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in PLAIN.split()).encode(),
    "padded": PLAIN.replace(",", " , ").replace("time_ms", "Time_MS ").encode(),
    "sep": ("sep=;\n" + PLAIN.replace(",", ";")).encode(),
    "title and empty column": ("Résumé\n" + PLAIN.replace("\n", ",\n")).encode("cp1252"),
}


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (path := tmp_path / "space.csv").write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    return save


def run_of(*trials):
    verdicts = [TrialResult(ms=ms) if ms else TrialResult("wrong") for _, _, ms in trials]
    return Run("", "", {}, trials=[Trial(i, *trial[:2], verdicts[i]) for i, trial in enumerate(trials)])


@pytest.mark.parametrize("form", SAVED)
def test_a_spreadsheets_csv_reads_the_same(saved, form):
    assert read_space(saved(SAVED[form])) == ROWS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "no header"),
        ("X,ms\n1,2\n", "called time_ms"),
        ("X,time_ms\n", "0 rows"),
        ("X,X,time_ms\n1,1,1\n", "line 1: two columns"),
        ("X,time_ms\n\n1,fast\n", "line 3: time_ms is 'fast'"),
        ("X,time_ms\n1,0\n", "line 2: .* above zero"),
        ("X,time_ms\n1,2,5\n", "line 2: '5' .* no heading"),
        ("X,Y,time_ms\n1,2,3\n1,3\n", "line 3: it has 2 cells"),
        ("X,time_ms\n1,2\n1,3\n", "line 3: .* line 2"),
        ("X;time_ms\n1;2,5\n2;1.234\n", "line 3: '1.234' is ambiguous"),
        ('X,time_ms\n"1,024",2.5\n', "line 2: '1,024' is ambiguous"),
        ('X,time_ms\n1,2\n"2,3\n3,4\n', "line 3: a quote"),
        ("X,time_ms\n1,2\nTotal,2\n", "line 3: .* totals"),
        ("X,time_ms\n1,\n", "no row has a time"),
        (b"PK\x03\x04", "workbook"),
        (SAVED["gzip"][:30], "Cannot read"),
    ],
)
def test_a_bad_csv_gets_its_line_and_cause(saved, data, message):
    with pytest.raises(InputError, match=message):
        replay(saved(data))


def test_the_size_limit_counts_unpacked_bytes(saved, monkeypatch):
    monkeypatch.setattr(sheet, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="limit"):
        read_space(saved(gzip.compress(PLAIN.encode() * 100)))


def test_a_study_is_written_as_a_recorded_space():
    assert to_csv(run_of(*(("conv", config, ms) for config, ms in ROWS))) == PLAIN


def test_text_stays_text_and_reads_back_unchanged(saved):
    values = ["=1+1", "+x", "-O3", "total", "@a", "'q", "12", "1,5", " pad ", "", 'a,"b";\nc', -4, 1e-7]
    rows = [({"=K": value, "STAGE": 1, "time_ms": 2}, 1.5) for value in values]
    text = to_csv(run_of(*(("conv", config, ms) for config, ms in rows)))
    assert [cell for row in csv.reader(io.StringIO(text)) for cell in row if cell[0] in "=+-@"] == ["-4"]
    assert read_space(saved(text)) == rows


def test_each_stage_is_a_space_of_its_own(saved):
    path = saved(to_csv(run_of(("conv", {"X": 1}, 2.0), ("sum", {"Y": 1}, 1.0))))
    assert path.read_text() == "stage,X,Y,time_ms\nconv,1,,2.0\nsum,,1,1.0\n"
    assert read_space(path, "sum") == [({"Y": 1}, 1.0)]
    with pytest.raises(InputError, match="conv, sum"):
        replay(path)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_replay_stops_when_the_space_is_spent(saved, sampler):
    result = replay(saved(PLAIN), trials=60, seeds=2, sampler=sampler)
    assert result.pop("sampler_ms") > 0
    assert result == {
        "sampler": sampler,
        "configs": 3,
        "score": {"25": 1, "50": 1, "60": 1},
        "repeated": 0,
        "invalid": 0,
    }


@pytest.mark.parametrize(("trials", "score"), [(1, 0), (2, 0.25), (3, 1)])
def test_the_score_is_the_optimum_over_the_best_found(saved, trials, score):
    path = saved("X,time_ms\n1,\n2,4\n3,1\n")
    assert replay(path, trials=trials, sampler="grid", seeds=1)["score"] == {str(trials): score}


def test_the_default_beats_random(saved):
    points = itertools.product(range(12), repeat=3)
    path = saved("X,Y,Z,time_ms\n" + "".join(f"{x},{y},{z},{3 + abs(x - 8) + abs(y - 3) + z}\n" for x, y, z in points))
    gp, random = (replay(path, trials=50, seeds=2, sampler=name)["score"]["50"] for name in ("gp", "random"))
    assert gp > 0.9 > random

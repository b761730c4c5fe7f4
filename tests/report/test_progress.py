"""What a search says while it runs, and a live model's summary."""

from dataclasses import replace
from pathlib import Path

import pytest

from autotune.report import summaries
from autotune.report.progress import live_progress, print_summary
from tests.report.runs import live_run, lost, only_replayed


def times(run):
    states = (summaries.progress(replace(run, trials=run.trials[:count]), []) for count in range(len(run.trials) + 1))
    return [state["best_ms"] for state in states]


def test_the_models_time_starts_at_eagers_and_only_falls():
    assert times(live_run()) == pytest.approx([16, 14, 14, 13.2, 13.2, 11.2])


def test_one_stage_shows_its_best_trial_even_where_eager_is_faster():
    run = live_run()
    run.trials = [trial for trial in run.trials if trial.stage == "matmul_1"]
    for parts in ([replace(run.parts[1], modules=[""], eager_ms=0.1)], []):
        assert times(replace(run, parts=parts)) == [None, 0.375, 0.25]


def test_without_a_profile_there_is_no_time_until_every_stage_has_one():
    run = live_run()
    run.parts = [replace(part, eager_ms=None) for part in run.parts[:3]]
    assert times(run) == pytest.approx([None, None, None, 10.8, 10.8, 8.8])


@pytest.mark.parametrize(("total", "count"), [(None, "5"), (8, "5/8")])
def test_a_notebook_gets_plain_lines_and_each_warning_once(capsys, monkeypatch, total, count):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with live_progress(total) as update:
        for _ in range(3):
            update(summaries.progress(live_run(), ["[red]careful"]))
    assert capsys.readouterr() == ("", f"[red]careful\n{count} trials, model 11.2 ms (eager 16), 1 failed\n")


@pytest.mark.parametrize(
    ("run", "phrases"),
    [
        (live_run(), ["12 ms: 1.33x eager's 16 ms", "scaled_dot_product_attention (no template, 20% of eager's time)"]),
        (live_run(device_type="cpu"), [summaries.HOST_NOTICE]),
        (only_replayed(live_run()), ["12 ms, replayed from a CUDA graph", "matmul_1, matmul_2 (slower, 62%"]),
        (lost(live_run()), ["PyTorch runs it as it is, in 16 ms"]),
    ],
)
def test_the_summary_of_a_live_run(capsys, run, phrases):
    print_summary(run, Path("my models.db"))
    output, log = capsys.readouterr()
    phrases = [*phrases, run.problem, "accuracy gate", "autotune show --study 'my models.db'"]
    assert [phrase for phrase in phrases if phrase not in log] == []
    assert not output and len(log.splitlines()) <= 6 and "--no-library" not in log

"""The report's page and insights, on made-up runs and in a real browser."""

import math
import random
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from autotune.measure.results import ModelResult, TrialResult
from autotune.report import summaries as reports
from autotune.report.html import page, page_of_runs
from autotune.report.insights import knob_importance, limit
from autotune.search.store.records import Run, StageResult, Trial, Winner
from tests.report.runs import live_run, lost

HOSTILE = "</title></code></pre><script>document.title='run'</script><img src=x>\"'&amp;{{7*7}}" + "W" * 200
FAILED = TrialResult("compile", "error: no such thing")


def make_run(trials=40, stages=1, device="cuda", text="k", **figures):
    """VARIANT matters most, then TILE, which only one variant has. NOISE does not matter."""
    chance = random.Random(1)
    run = Run("key", text, {"device": f"GPU {text}", "device_type": device, "settings": {text: text}})
    for number in range(trials):
        config = {"VARIANT": chance.choice(["mma", text]), "NOISE": chance.choice([0.5, 2, 3]), "FIXED": 1}
        if config["VARIANT"] == "mma":
            config["TILE"] = chance.choice([1, 2, 3])
        usage = {"registers": 32 + number % 200, "spill_bytes": 8 * (number % 5 == 4), "occupancy": 0.5}
        ms = config.get("TILE", 12) * chance.uniform(1, 1.02)
        verdict = TrialResult(ms=ms, error=0.1, **(usage | figures if device == "cuda" else {}))
        run.trials.append(Trial(number, f"{text}_{number % stages}", config, verdict))
    return run


def with_winner(run, ms=1.0, floor_ms=0.5, source="// source", library_ops=()):
    on_gpu = run.conditions["device_type"] == "cuda"
    fastest = [run.passed(name)[0] for name in dict.fromkeys(trial.stage for trial in run.trials)]
    stages = [
        StageResult(each.stage, each.number if source else None, each.number, ms, 0.8 if on_gpu else None)
        for each in fastest
    ]
    result = ModelResult(TrialResult(ms=ms, error=0.1), ("own inputs",), *((4.0, floor_ms) if on_gpu else ()))
    run.winner = Winner(len(run.trials), {}, stages, library_ops, {}, result if source else None, source)
    return run


def report_of(run, **extra):
    return reports.of_run(run, Path("study.db")) | extra


def page_of(run, **extra):
    return page(run, report_of(run, **extra))


def test_the_verdict_names_every_baseline():
    text = page_of(with_winner(make_run()), compile_ms=0.5, floor_by="memory")
    assert "4.00× faster</span> than eager" in text and "2.00× slower</span> than torch.compile" in text
    assert "memory floor" in text and "not measured" not in text
    assert text.count("<svg") == 3 and text.count('class="dot spill"') == 3 * 8


def test_the_title_is_a_name_and_not_a_path():
    text = page_of(replace(make_run(trials=2), problem="/data/level2/87_Conv.py"))
    assert "<title>87_Conv.py · autotune" in text and "<h1>87_Conv.py<" in text and "/data/level2/87_Conv.py" in text
    graphs = map(live_run, ["Llama (x 1 x 8)", "Llama.backward (x 1 x 8)", "ViT (x 2)"])
    assert "<h1>Llama, ViT<" in page_of_runs([(each, report_of(each)) for each in graphs])


def test_a_missing_compile_time_comes_with_its_remedy():
    assert "run <code>autotune report</code> on the GPU" in page_of(with_winner(make_run()))


def test_a_host_study_claims_nothing_about_a_gpu():
    run = with_winner(make_run(device="cpu"))
    text = page_of(run)
    assert "say nothing about a GPU" in text and text.count("<svg") == 1
    assert "faster" not in text and "registers" not in text and limit(run, report_of(run)) is None


def test_runs_without_a_winner_say_why():
    failing = make_run(3)
    failing.trials = [replace(trial, verdict=FAILED) for trial in failing.trials]
    for run, phrases in [
        (make_run(0), ["No trials yet"]),
        (make_run(1), ["No winner", "No trial has been through the whole gate", "Too little to tell"]),
        (failing, ["Every trial failed", "3 of 3 trials", FAILED.detail, "nothing to plot"]),
        (with_winner(make_run(5), source=None), ["Eager PyTorch wins", "faster than every template"]),
    ]:
        text = page_of(run)
        assert [phrase for phrase in phrases if phrase not in text] == []
        assert "winning source" not in text and limit(run, report_of(run)) is None


def test_a_rejected_trial_is_not_among_the_fastest():
    run = with_winner(make_run(6))
    run.trials.append(Trial(6, "k_0", {}, TrialResult(ms=0.1234)))
    run.winner = replace(run.winner, rejected={6: "wrong on signed inputs"})
    text = page_of(run)
    assert "wrong on signed inputs" in text and "<td>0.1234" not in text and "from the first 6 trials" in text


def test_a_hopeless_trial_does_not_stretch_the_scale():
    run = make_run(0)
    run.trials = [Trial(n, "k_0", {}, TrialResult(ms=1 + n / 100 if n else 500.0)) for n in range(21)]
    text = page_of(run)
    assert ">slower</text>" in text and ">1.1</text>" in text and "trial 0: 500 ms" in text


def test_figures_that_were_not_recorded():
    text = page_of(with_winner(make_run(5, registers=None, spill_bytes=None, occupancy=None), floor_ms=None))
    assert "No correct trial recorded its registers" in text and "None" not in text


def test_a_name_that_is_not_utf8_can_be_written():
    assert b"\\udcff" in page_of(make_run(2, text="\udcff")).encode()


@pytest.mark.parametrize(("trials", "stages"), [(1, 1), (2000, 1), (120, 40)])
def test_every_trial_is_a_dot_inside_its_plots(trials, stages):
    text = page_of(with_winner(make_run(trials, stages)))
    assert text.count("<svg") == 3 * stages
    assert len(re.findall(r'class="dot [^>]*><title>trial ', text)) == 3 * trials
    assert all(0 < float(x) < 440 and 0 < float(y) < 268 for x, y in re.findall(r'cx="(.*?)" cy="(.*?)"', text))


@pytest.mark.parametrize(
    ("figures", "outcome", "phrase"),
    [
        ({}, {"floor_ms": 0.9}, "limited by memory bandwidth: it reaches 90%"),
        ({}, {"floor_ms": 1.1}, "it reaches 100%"),
        ({}, {"ms": 0.004, "floor_ms": 1e-6}, "launch-bound: it takes 4 microseconds"),
        ({}, {"ms": 3.5, "library_ops": ["sort"]}, "left to PyTorch, which takes about 3.2 of its 3.5 ms"),
        ({"spill_bytes": 24}, {}, "spills 24 bytes"),
        ({"spill_bytes": 0, "occupancy": 0.12}, {}, "no trial ran at higher occupancy"),
        ({"spill_bytes": 0}, {}, "neither explains the rest"),
        ({"spill_bytes": None, "occupancy": None}, {}, "no recorded figure explains the rest"),
    ],
)
def test_what_limits_the_winner(figures, outcome, phrase):
    run = with_winner(make_run(**figures), **outcome)
    assert phrase in limit(run, report_of(run, floor_by="memory"))


def test_a_knob_of_one_variant_does_not_take_the_variants_credit():
    shares = knob_importance(make_run(200), "k_0")
    assert list(shares) == ["VARIANT", "TILE", "NOISE"]
    assert math.isclose(sum(shares.values()), 1) and shares["VARIANT"] > 0.8 and shares["NOISE"] < 0.02


def test_no_importance_without_evidence():
    flat = make_run()
    flat.trials = [replace(trial, verdict=TrialResult(ms=1.0)) for trial in flat.trials]
    assert knob_importance(make_run(5), "k_0") == knob_importance(flat, "k_0") == knob_importance(flat, "none") == {}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium")
def test_in_a_browser(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    run = make_run(text=HOSTILE)
    run.trials.append(Trial(40, run.trials[0].stage, {HOSTILE: HOSTILE}, TrialResult("wrong", HOSTILE)))
    source = f"\n{HOSTILE}\n  int x = a < b && c;\n"
    path = tmp_path / "report.html"
    path.write_text(page_of(with_winner(run, source=source)), encoding="utf-8")
    requests, errors, backgrounds = [], [], set()
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(offline=True)
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("console", lambda message: errors.append(message.text))
        tab.on("pageerror", lambda error: errors.append(error))
        tab.goto(path.as_uri())
        for width, scheme in [(1200, "light"), (360, "dark")]:
            tab.set_viewport_size({"width": width, "height": 800})
            tab.emulate_media(color_scheme=scheme)
            plots = tab.locator("svg").all()
            assert len(plots) == 3
            assert all(plot.is_visible() and plot.bounding_box()["width"] > 280 for plot in plots)
            assert all(plot.locator(".plain").first.is_visible() for plot in plots)
            assert tab.evaluate("document.documentElement.scrollWidth") <= width
            backgrounds.add(tab.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert tab.locator("script, img").count() == 0
        assert tab.text_content("h1") == Path(HOSTILE).name and tab.text_content(".message") == HOSTILE
        assert tab.text_content(".source") == source
        assert HOSTILE in tab.text_content(".failed title")
        browser.close()
    assert (requests, errors, len(backgrounds)) == ([path.as_uri()], [], 2)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium")
def test_the_layers_of_live_models_in_a_browser(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    run = live_run(HOSTILE)
    run.parts = [replace(part, modules=[HOSTILE], line=HOSTILE, ops=[HOSTILE]) for part in run.parts]
    path = tmp_path / "report.html"
    path.write_text(page_of_runs([(each, report_of(each)) for each in (run, lost(live_run()))]), encoding="utf-8")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(offline=True)
        tab.goto(path.as_uri())
        for width in (1200, 360):
            tab.set_viewport_size({"width": width, "height": 800})
            before, after = (bar.bounding_box()["width"] for bar in tab.locator("#parts .part .bar").all()[:2])
            assert before > 100 and after == pytest.approx(before / 2, abs=1)
            assert tab.evaluate("document.documentElement.scrollWidth") <= width
        assert tab.locator("script, img").count() == 0 and tab.text_content(".part code") == HOSTILE
        assert tab.title().startswith(HOSTILE)
        assert tab.locator("#parts-2 .reason").all_text_contents()[:2] == ["slower", "no template"]
        browser.close()

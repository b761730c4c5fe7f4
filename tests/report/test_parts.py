"""The table of parts: its order, its times, and the reasons for what stays in PyTorch."""

import io
import subprocess
from dataclasses import replace

import pytest
from rich.console import Console

from autotune.cli.tables import parts_table
from autotune.measure.results import TrialResult
from autotune.report.parts import folded, table
from tests.report.runs import CONFIG, live_run, lost, only_replayed


def rows_of(run):
    return {row["name"]: row for row in table(run)}


def test_parts_are_folded_and_sorted_by_share():
    rows = rows_of(live_run())
    assert list(rows) == ["matmul_1", "sdpa_5", "matmul_2", "reduce_0", "pointwise_3", "pointwise_4"]
    first = rows["matmul_1"]
    assert (first["share"], first["eager_ms"], first["ms"], first["repeats"], first["config"]) == (
        0.5,
        8,
        4,
        16,
        CONFIG,
    )
    assert (first["modules"], first["line"]) == (["model.layers.{0..15}.mlp.up_proj"], "modeling_llama.py:155")
    assert sum(row["ms"] for row in rows.values()) == pytest.approx(12)


def test_each_thing_left_to_pytorch_has_its_reason():
    assert {name: (row["reason"], row["detail"]) for name, row in rows_of(live_run()).items()} == {
        "matmul_1": (None, None),
        "sdpa_5": ("no template", None),
        "matmul_2": ("slower", "our best takes 4 ms"),
        "reduce_0": ("wrong", "trial 2 failed the whole gate: 2.5x eager's error"),
        "pointwise_3": ("wrong", "trial 3 did not compile: k.cu(3): error: no such thing"),
        "pointwise_4": ("untried", "the search ended before its first trial"),
    }


@pytest.mark.parametrize("run", [lost(live_run()), only_replayed(live_run())])
def test_a_kernel_that_won_its_stage_may_lose_with_the_whole(run):
    row = rows_of(run)["matmul_1"]
    assert (row["reason"], row["ms"], row["best_ms"], row["config"]) == ("slower", 8, 4, None)
    assert "the whole model is faster without it" in row["detail"]


def test_a_whole_that_failed_is_not_called_slower():
    run = lost(live_run())
    run.winner = replace(run.winner, result=replace(run.winner.result, verdict=TrialResult("wrong", "too far")))
    assert rows_of(run)["matmul_1"]["detail"] == "the model failed the whole gate: too far"


def test_before_the_selection_no_kernel_counts():
    row = rows_of(replace(live_run(), winner=None))["matmul_1"]
    assert (row["reason"], row["ms"], row["best_ms"]) == ("untried", 8, 4)


def test_a_run_without_parts_claims_no_shares():
    rows = rows_of(replace(live_run(), parts=()))
    assert len(rows) == 6 and {row["share"] for row in rows.values()} == {None}
    assert (rows["matmul_1"]["ms"], rows["matmul_1"]["repeats"], rows["matmul_1"]["trial"]) == (0.25, None, 4)
    assert rows["scaled_dot_product_attention"]["reason"] == "no template"


@pytest.mark.parametrize(
    "patterns",
    [
        ["layers.{0..15}.attn.{k_proj,v_proj}"],
        ["stages.{0..2}.blocks.{0,1}.conv", "stem"],
        ["layers.{0..10..2}.mlp", "layers.{1,3,9}.attn"],
        ["layer1.{0..2}.conv3", "layer1.0.downsample.0"],
        ["{layer1,layer2}.{1,2}.conv1"],
        ["{0..3}"],
        [],
    ],
)
def test_folding_undoes_a_shells_expansion(patterns):
    paths = subprocess.check_output(["bash", "-c", f"echo {' '.join(patterns)}"], text=True).split()
    assert folded([*paths, "", *paths]) == patterns


@pytest.mark.parametrize("width", [80, 120, 240])
def test_the_terminals_table_cuts_no_name_and_no_number(width):
    out = Console(file=io.StringIO(), width=width, markup=False)
    parts_table(out, table(live_run()))
    text = out.file.getvalue()
    assert max(map(len, text.splitlines())) <= width and "…" not in text
    assert "50% 8 4 matmul_1 (16 times): linear, silu, mul" in " ".join(text.split())
    assert all(word in text for word in ("model.layers.{0..15}.self_attn.q_proj", "STAGES=4", "PyTorch (no template)"))

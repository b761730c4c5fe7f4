from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.fusion.space import Target
from autotune.kernels.families import space_of
from tests.helpers.harness import Export, outline, passes_the_audit, problem_of, stage_of
from tests.kernels.test_properties import QUICK, any_configuration, seeds
from tests.kernels.test_window import VARYING, agrees_at_any_batch

DIRECT = {"VARIANT": "direct"}


def strip(vec, run, rows, ahead=1):
    return {"VARIANT": "sliding", "VEC": vec, "RUN": run, "ROWS": rows, "AHEAD": ahead}


def nhwc_problem(layer, shape, before="x", after="y", others=""):
    """The layer between two permutations, as a model that keeps its channels last spells it."""
    rank = int(layer.partition("d(")[0][-1])
    first, last = (0, rank + 1, *range(1, rank + 1)), (0, *range(2, rank + 2), 1)
    forward = f"y = self.layer(({before}).permute{first}).permute{last}\nreturn {after}"
    return problem_of(forward, f"torch.randn({shape})", f"self.layer = nn.{layer}; {others}")


def fused_export(device, problem, knobs):
    choose = (
        knobs
        if callable(knobs)
        else lambda stage: {**space_of(stage, Target()).variant_of(knobs).defaults()[0], **knobs}
    )
    export = Export(problem, device, choose, family="window_nhwc")
    assert len(export.plan.tuned.stages) == 1
    return export


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "shape", "before", "after", "knobs"),
    [
        ("Conv2d(136, 136, 7, padding=3, groups=136)", "2, 9, 9, 136", "x", "y.tanh() + x", strip(1, 7, 5, 2)),
        ("Conv2d(6, 6, (5, 2), 2, (6, 1), (3, 4), 6, False)", "2, 13, 14, 6", "x.cos()", "y", strip(2, 2, 2)),
        ("Conv1d(3, 6, 4, 3, 2, groups=3)", "2, 50, 3", "x", "y * self.layer.bias", strip(1, 1, 4)),
        ("MaxPool2d(3, 2, 1, ceil_mode=True)", "3, 14, 17, 8", "x * 2 - 1", "y", strip(4, 2, 3, 2)),
        ("AvgPool2d((3, 4), (1, 5), 1, True, False)", "2, 9, 23, 4", "x.sigmoid()", "y", strip(4, 3, 4)),
        ("MaxPool3d(3, 2, 1, 2)", "2, 7, 6, 8, 4", "x", "y + 1", DIRECT),
        ("AdaptiveAvgPool2d((3, 2))", "2, 20, 17, 6", "x.exp()", "y", {**DIRECT, "TEAM": 4}),
    ],
)
def test_windows(device, layer, shape, before, after, knobs):
    agrees_at_any_batch(fused_export(device, nhwc_problem(layer, shape, before, after), knobs))


NORM = "self.norm = nn.LayerNorm(40); self.norm.weight.data.normal_(), self.norm.bias.data.normal_()"
CONVNEXT = nhwc_problem("Conv2d(40, 40, 7, padding=3, groups=40)", "2, 6, 9, 40", after="self.norm(y)", others=NORM)


def test_a_layer_norm_over_the_channels_is_fused(device):
    agrees_at_any_batch(fused_export(device, CONVNEXT, {**strip(1, 5, 5), "TEAM": 4, "BATCH": 2}))


def test_half_precision_passes_the_sharp_check(device):
    passes_the_audit(
        fused_export(device, replace(CONVNEXT, dtype="float16"), {**strip(2, 2, 6, 2), "TEAM": 8, "BATCH": 6})
    )


@pytest.mark.parametrize("after", ["F.layer_norm(y, y.shape[2:])", "F.layer_norm(y, [8]), y"])
def test_other_norms_are_stages_of_their_own(after):
    stages, _ = outline(nhwc_problem("Conv2d(8, 8, 3, groups=8)", "2, 6, 6, 8", after=after))
    assert [stage[0] for stage in stages] == ["window_nhwc", "reduce"]


def test_sizes_may_vary_beyond_those_drawn(device):
    export = fused_export(device, nhwc_problem("Conv2d(4, 4, 3, 1, 1, groups=4)", f"3, {VARYING}, 4"), strip(4, 4, 8))
    for image in [(24, 28), (21, 23), (2, 3), (70, 33)]:
        export.agrees(torch.randn(3, *image, 4, device=device))


@pytest.mark.parametrize(
    ("layer", "variant"), [("MaxPool2d(3, 2, 1)", "direct"), ("Conv2d(96, 96, 7, padding=3, groups=96)", "sliding")]
)
def test_a_large_layer_has_a_small_space_that_starts_with_the_fitting_variant(layer, variant):
    space = space_of(stage_of(nhwc_problem(layer, "64, 56, 56, 96"), "window_nhwc"), Target())
    assert space.defaults()[0]["VARIANT"] == variant
    assert space.count() < 100


@settings(QUICK, max_examples=4)
@given(st.sampled_from(["max", "avg", "conv"]), st.booleans(), seeds, st.data())
def test_random_windows(device, kind, flag, seed, data):
    kernel, stride, dilation = (data.draw(st.tuples(*[st.integers(1, most)] * 2)) for most in (5, 3, 3))
    padding = [data.draw(st.integers(0, size // 2)) for size in kernel]
    height, width, channels = data.draw(st.tuples(st.integers(13, 30), st.integers(13, 30), st.integers(2, 12)))
    layer = {
        "max": f"MaxPool2d({kernel}, {stride}, {padding}, {dilation}, ceil_mode={flag})",
        "avg": f"AvgPool2d({kernel}, {stride}, {padding}, {flag}, {seed % 2 == 0})",
        "conv": f"Conv2d({channels}, {channels << flag}, {kernel}, {stride}, {padding}, {dilation}, {channels})",
    }[kind]
    problem = nhwc_problem(layer, f"2, {height}, {width}, {channels}", after="y * 0.5")
    fused_export(device, problem, any_configuration(seed)).agrees()

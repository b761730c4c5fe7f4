import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.fusion.space import Target
from autotune.kernels.families import space_of
from tests.helpers.harness import Export, outline, problem_of, stage_of
from tests.kernels.test_properties import QUICK, any_configuration, seeds

TILED, DIRECT = {"VARIANT": "tiled"}, {"VARIANT": "direct"}
VARYING = "*torch.randint(20, 30, (2,), device='cpu').tolist()"


def fused_export(device, forward, shape, layers="", **knobs):
    export = Export(problem_of(forward, f"torch.randn({shape})", layers), device, family="window", **knobs)
    assert len(export.plan.tuned.stages) == 1
    return export


def agrees_at_any_batch(export):
    """On values that are all negative too, which no zero may beat, and with a NaN and an infinity."""
    [x] = export.inputs
    export.agrees()
    export.agrees(-x.abs())
    x.view(-1)[x.numel() // 2], x.view(-1)[0] = torch.nan, torch.inf
    export.agrees(x)
    for batch in (0, 1, 5):
        export.agrees(torch.randn(batch, *x.shape[1:], device=x.device))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "shape", "knobs"),
    [
        ("F.max_pool1d(x, 8, 1, 4, 3)", "2, 3, 4100", {**TILED, "THREADS": 64}),
        ("F.max_pool2d(x * 2 - 1, 3, 2, 1, ceil_mode=True).tanh()", "3, 5, 14, 18", {**TILED, "STAGES": 2, "WALK": 2}),
        ("F.max_pool3d(x, 3, 2, 1, 3)", "2, 2, 19, 12, 16", {**TILED, "WALK": 4}),
        ("return F.max_pool2d(x, 2, return_indices=True)[0] + 1", "2, 3, 15, 22", {**DIRECT, "UNROLL": 4}),
        ("F.avg_pool2d(x.sigmoid(), (3, 4), (1, 3), 1, True, False)", "2, 3, 9, 700", {**TILED, "THREADS": 32}),
        ("F.avg_pool3d(x.exp(), 3, 2, 1, ceil_mode=True)", "2, 3, 6, 7, 8", DIRECT),
        ("F.avg_pool2d(x, 11, divisor_override=-7)", "2, 2, 25, 48", TILED),
        ("F.adaptive_avg_pool3d(x, (3, None, 9))", "2, 3, 7, 4, 5", DIRECT),
        ("F.adaptive_max_pool2d(x, 1)", "2, 3, 40, 52", {**DIRECT, "TEAM": 128}),
    ],
)
def test_pools(device, forward, shape, knobs):
    agrees_at_any_batch(fused_export(device, forward, shape, **knobs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "forward", "shape", "knobs"),
    [
        ("Conv2d(37, 37, 7, padding=3, groups=37)", "self.conv(x).tanh() + x", "3, 37, 7, 7", {**TILED, "WALK": 2}),
        ("Conv2d(3, 3, (12, 13), padding='same', groups=3)", "self.conv(x)", "2, 3, 10, 21", TILED),
        ("Conv1d(6, 6, 4, padding=3, groups=6)", "F.silu(self.conv(x)[:, :, :50])", "2, 6, 50", TILED),
        (
            "Conv3d(3, 9, (3, 2, 3), (2, 1, 2), groups=3)",
            "self.conv(F.pad(x + 1, (0, 1, 2, 0)))",
            "2, 3, 9, 5, 8",
            TILED,
        ),
        ("Conv2d(2, 4, 4, 4, (1, 4), (2, 1), 2, False)", "self.conv(x.cos())", "2, 2, 17, 24", DIRECT),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_depthwise_convolutions(device, layer, forward, shape, knobs):
    agrees_at_any_batch(fused_export(device, forward, shape, f"self.conv = nn.{layer}", **knobs))


def test_an_unbatched_input_with_an_operand_for_each_channel(device):
    layers = "self.pool, self.scale = nn.AvgPool1d(3, 1, 1), nn.Parameter(torch.randn(5, 1))"
    fused_export(device, "self.pool(x)[..., :33] * self.scale", "5, 33", layers).agrees()


@pytest.mark.parametrize(
    ("forward", "knobs"), [("self.conv(x)", {**TILED, "WALK": 2}), ("F.adaptive_avg_pool2d(x, (3, 7))", DIRECT)]
)
def test_sizes_may_vary_beyond_those_drawn(device, forward, knobs):
    export = fused_export(
        device, forward, f"3, 4, {VARYING}", "self.conv = nn.Conv2d(4, 4, 3, 1, 1, groups=4)", **knobs
    )
    for image in [(24, 28), (21, 23), (2, 3), (70, 132)]:
        export.agrees(torch.randn(3, 4, *image, device=device))


def test_an_input_that_is_smaller_than_the_window_is_refused(device):
    export = fused_export(device, "F.avg_pool2d(x, 5)", f"2, 3, {VARYING}")
    export.agrees()
    with pytest.raises((ValueError, RuntimeError), match="ModelNew needs|smaller than the window"):
        export.ours(torch.randn(2, 3, 4, 20, device=device))


@pytest.mark.parametrize(
    "forward",
    [
        "F.max_pool2d(x, 2, return_indices=True)",
        "F.adaptive_max_pool2d(x, 2, return_indices=True)[1] + 1",
        "F.adaptive_avg_pool2d(x, 1)",
        "F.avg_pool2d(x.double(), 2)",
        "F.conv2d(x, self.weight, groups=2)",
    ],
)
def test_what_is_left_to_others_beside_a_plain_pool(forward):
    layers = "self.weight = nn.Parameter(torch.rand(4, 2, 3, 3))"
    stages, _ = outline(problem_of(f"return F.avg_pool2d(x, 3), {forward}", "torch.rand(2, 4, 8, 8)", layers))
    assert [stage for stage in stages if stage[0] == "window"] == [("window", "avg_pool2d")]


@pytest.mark.parametrize(
    ("forward", "variant"),
    [("F.max_pool2d(x, 2)", "direct"), ("F.max_pool2d(x, 3, 2, 1)", "tiled"), ("F.avg_pool2d(x, 11)", "tiled")],
)
def test_a_large_pool_has_a_small_space_that_starts_with_the_fitting_variant(forward, variant):
    space = space_of(stage_of(problem_of(forward, "torch.rand(16, 64, 2048, 2048)"), "window"), Target())
    assert space.defaults()[0]["VARIANT"] == variant
    assert space.count() < 100


@pytest.mark.slow
@settings(QUICK, max_examples=6)
@given(st.sampled_from(["max", "avg", "conv"]), st.integers(1, 3), st.booleans(), seeds, st.data())
def test_random_windows(device, kind, rank, flag, seed, data):
    kernel, stride, dilation = (data.draw(st.tuples(*[st.integers(1, most)] * rank)) for most in (5, 3, 2))
    padding = [data.draw(st.integers(0, size // 2)) for size in kernel]
    shape = data.draw(st.tuples(*[st.integers(9, 9 + 400 // rank**3)] * rank))
    layer = {
        "max": f"MaxPool{rank}d({kernel}, {stride}, {padding}, {dilation}, ceil_mode={flag})",
        "avg": f"AvgPool{rank}d({kernel}, {stride}, {padding}, {flag}, {seed % 2 == 0})",
        "conv": f"Conv{rank}d(3, {6 if flag else 3}, {kernel}, {stride}, {padding}, {dilation}, groups=3)",
    }[kind]
    layers, choose = f"self.layer = nn.{layer}", any_configuration(seed)
    fused_export(device, "self.layer(x) * 0.5", f"2, 3, *{shape}", layers, choose=choose).agrees()

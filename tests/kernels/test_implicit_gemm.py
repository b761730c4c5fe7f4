"""templates/conv: dense, grouped and transposed convolution in 1 to 3 dimensions."""

import math
import random
import re

import pytest
import torch

from autotune.frontend.problem.source import Problem
from autotune.fusion.space import Target
from autotune.kernels.families import families, space_of
from autotune.measure.arithmetic import Declared
from tests.helpers.harness import PROBLEMS, Export, nearest, plan_of, problem_of, stage_of

pytestmark = pytest.mark.slow

LAYERS = {
    "1d-strided": ("Conv1d(20, 9, 3, stride=3, dilation=4, padding=5)", "2, 20, 412"),
    "1d-far-taps": ("Conv1d(16, 8, 2, dilation=300, padding=3, bias=False)", "1, 16, 600"),
    "2d-stem": ("Conv2d(3, 20, 7, stride=2, padding=3)", "2, 3, 23, 38"),
    "2d-same-grouped": ("Conv2d(34, 20, (2, 4), padding='same', dilation=(9, 1), groups=2)", "1, 34, 11, 19"),
    "2d-pointwise": ("Conv2d(72, 40, 1)", "2, 72, 9, 12"),
    "3d": ("Conv3d(3, 10, (3, 2, 3), stride=(2, 1, 1), padding=(1, 0, 2))", "2, 3, 7, 6, 12"),
    "transposed-1d": ("ConvTranspose1d(32, 8, 3, stride=2, padding=1, dilation=2)", "2, 32, 100"),
    "transposed-2d-grouped": (
        "ConvTranspose2d(16, 6, (3, 5), (2, 3), (1, 2), (1, 0), 2, True, (2, 1))",
        "2, 16, 7, 12",
    ),
    "transposed-2d-gaps": ("ConvTranspose2d(9, 8, 3, stride=5, padding=1, output_padding=3, dilation=2)", "1, 9, 5, 8"),
    "transposed-3d": ("ConvTranspose3d(3, 16, 3, stride=2, padding=1)", "2, 3, 4, 5, 8"),
    "transposed-3d-unit": ("ConvTranspose3d(16, 8, (2, 3, 3), padding=(0, 3, 1))", "1, 16, 3, 9, 6"),
}
SIZES_OF_A_RING = ("CHUNK_K_TILES", " CHUNK", " STAGES")


def layer_problem(name, forward="self.conv(x)"):
    layer, shape = LAYERS[name]
    return problem_of(forward, f"torch.randn({shape})", f"self.conv = nn.{layer}")


def target_of(device, arithmetic="float32"):
    capability = 90 if device == "cpu" else int("{}{}".format(*torch.cuda.get_device_capability()))
    return Target(capability=capability, reference_arithmetic=arithmetic)


def drawn(device, seed):
    """Chooses any allowed configuration of this family."""

    def choose(stage):
        rng, variants = random.Random(seed), space_of(stage, target_of(device)).variants
        assert any(variant.template == "conv" for variant in variants)  # or the draws would never end
        while True:
            variant = rng.choice(variants)
            if (config := variant.draw(rng)) in variant and variant.template == "conv":
                return config

    return choose


def default(device, arithmetic="float32"):
    return lambda stage: space_of(stage, target_of(device, arithmetic)).defaults()[0]


def fused(problem, device, choose=None, **knobs):
    export = Export(problem, device, choose, family="conv", **knobs)
    assert len(export.plan.stages) == 1
    return export


def agrees_exactly(export, *inputs):
    """cuDNN may choose TF32 for a layer, which is not what these kernels were asked for."""
    with Declared({stage.layer: "float32" for stage in export.plan.stages.values()}):
        export.agrees(*inputs)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_any_geometry_in_any_configuration(device, name):
    agrees_exactly(fused(layer_problem(name), device, drawn(device, name)))


@pytest.mark.parametrize(
    ("knobs", "layer"),
    [
        ({"VARIANT": "series", "CHUNK": 16, "MIN_BLOCKS": 4, "WARPS": 4, "OC_TILE": 32}, "Conv2d(40, 32, 3)"),
        ({"VARIANT": "single", "ENGINE": "mma", "CHUNK": 8}, "Conv2d(40, 40, (5, 3))"),
        ({"VARIANT": "plain", "PHASE_AXES": 1, "CHUNK": 8, "OC_TILE": 64}, "ConvTranspose2d(40, 64, 4, stride=2)"),
    ],
)
def test_weights_that_do_not_fit_go_round_a_ring(device, knobs, layer):
    is_ampere = target_of(device).capability != 90 and knobs["VARIANT"] != "plain"
    problem = problem_of("self.conv(x)", "torch.randn(3, 40, 9, 10)", f"self.conv = nn.{layer}")
    export = fused(problem, device, **(knobs | {"ENGINE": "mma"} if is_ampere else knobs))
    k_tiles, chunks, stages = (int(re.search(rf"{name} = (\d+)", export.text)[1]) for name in SIZES_OF_A_RING)
    assert stages < k_tiles * -(-40 // chunks)
    agrees_exactly(export)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ("Conv1d(16, 8, 1)", "9, 16, 3001"),
        ("ConvTranspose3d(4, 6, (2, 2, 7), (2, 1, 2), 1, groups=2)", "20, 4, 6, 9, 17"),
    ],
)
def test_a_bare_layer_keeps_its_packed_weights_in_its_output(device, layer, shape, monkeypatch):
    problem = problem_of("self.conv(x)", f"torch.randn({shape})", f"self.conv = nn.{layer}")
    export = fused(problem, device, lambda stage: nearest(stage, {"VARIANT": "single", "PHASE_AXES": 3}))
    [x] = export.inputs
    agrees_exactly(export, x[:1])
    names, sizes = export.model_class.forward.__globals__, []
    allocate = names["uninitialised"]
    monkeypatch.setitem(names, "uninitialised", lambda shape, *how: sizes.append(shape) or allocate(shape, *how))
    agrees_exactly(export)
    [_output, workspace] = sizes
    assert workspace == (0,)


def test_a_causal_padding_and_sizes_that_vary(device):
    inputs = "torch.randn(2, 5, int(torch.randint(40, 200, (), device='cpu')))"
    problem = problem_of("self.conv(F.pad(x, (6, 0))).relu()", inputs, "self.conv = nn.Conv1d(5, 7, 3, dilation=3)")
    export = fused(problem, device, default(device))
    for shape in [(2, 5, 41), (1, 5, 333), (5, 5, 7)]:
        agrees_exactly(export, torch.randn(shape, device=device))


def test_a_pool_gets_all_phases_of_its_window(device):
    problem = layer_problem("transposed-3d", "F.max_pool3d(self.conv(x).tanh(), 2).softmax(1)")
    agrees_exactly(fused(problem, device, default(device)))


@pytest.mark.parametrize(("name", "arithmetic"), [("3d", "tf32_away"), ("transposed-1d", "tf32_even")])
def test_tf32_rounds_as_it_declares(monkeypatch, device, name, arithmetic):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)  # or the export refuses to round
    export = fused(layer_problem(name), device, default(device, arithmetic))
    ties = (export.inputs[0].view(torch.int32) & ~0x1FFF | 0x1000).view(torch.float32)
    with Declared({tuple(export.model.conv.weight.shape): arithmetic}):
        export.agrees(ties, tolerance=1e-5)


@pytest.mark.parametrize("name", ["3d", "transposed-3d"])
@torch.no_grad()
def test_nan_and_infinity_come_out_where_pytorch_puts_them(device, name):
    export = fused(layer_problem(name), device, default(device))
    [x] = export.inputs
    x[0, 0, 0, 0, 0], x[0, 2, 3, 4, 6], x[1, 1, 2, 3, 3] = math.inf, -math.inf, math.nan
    wanted = export.model.cpu().double()(x.cpu().double()).float()  # some of cuDNN's algorithms smear a NaN
    torch.testing.assert_close(export.run(x).cpu(), wanted, atol=1e-4, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize(
    ("layer", "forward", "kernels"),
    [
        ("Conv2d(16, 8, 3)", "self.conv(x)", ["conv/flat", "conv", "conv/direct", "conv/thin"]),
        ("Conv2d(8, 8, 3)", "self.conv(x[:, :8].exp())", ["conv/direct", "conv", "conv/flat"]),
        ("Conv2d(8, 8, 3)", "F.max_pool2d(self.conv(x[:, :8].exp()), 2)", ["conv", "conv/thin"]),
        ("Conv2d(16, 16, 3, groups=16)", "self.conv(x)", ["window"]),
    ],
)
def test_which_kernels_a_layer_is_offered_and_in_which_order(layer, forward, kernels):
    plan = plan_of(problem_of(forward, "torch.rand(2, 16, 20, 20)", f"self.conv = nn.{layer}"))
    [stage] = (stage for stage in plan.stages.values() if "conv2d" in stage.op_names)
    assert list(dict.fromkeys(variant.template for variant in space_of(stage, Target()).variants)) == kernels


def test_the_search_starts_with_several_unlike_tilings_on_the_tensor_cores():
    stage = stage_of(Problem.read(PROBLEMS / "87_pointwise.py"), "conv")
    for capability, engine in ((90, "wgmma"), (80, "mma")):
        space = space_of(stage, Target(99 << 10, capability, reference_arithmetic="tf32_even"))
        starts = space.defaults()[:4]
        assert len({tuple(config.values()) for config in starts}) == 4
        assert {(config["ENGINE"], config["ARITHMETIC"]) for config in starts} == {(engine, "tf32_even")}


def test_an_output_of_2_to_the_31_elements_is_one_stage():
    plan = plan_of(Problem.read(PROBLEMS / "87_pointwise.py"))
    [stage] = plan.stages.values()
    assert (stage.template, plan.library_ops) == ("conv", [])
    assert math.prod(map(plan.tuned.graph.largest, stage.output.shape)) == 1 << 31


@pytest.mark.parametrize("target", [Target(), Target(99 << 10, 86), Target(64 << 10, 75)])
def test_whether_a_layer_runs_is_known_without_ranking_the_tilings(target):
    stage = stage_of(layer_problem("transposed-3d"), "conv")
    assert families()["conv"].can_run(stage, target) == bool(space_of(stage, target).defaults())


def test_a_gpu_without_the_implicit_gemm_gets_the_direct_kernel_and_a_shorter_epilogue():
    plan = plan_of(layer_problem("2d-stem", "F.max_pool2d(self.conv(x).relu(), 2)"))
    assert [stage.op_names for stage in plan.tuned.stages] == [["conv2d", "relu", "max_pool2d"]]
    older = plan.on(Target(64 << 10, 75)).tuned.stages
    assert [stage.op_names for stage in older] == [["conv2d", "relu"], ["max_pool2d"]]

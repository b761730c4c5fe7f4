"""What each GPU is offered, and on which GPUs a configuration runs."""

import subprocess
from dataclasses import replace

import pytest

from autotune.codegen.cuda import Candidate, prelude
from autotune.codegen.starter import starter
from autotune.frontend.custom.stage import with_template
from autotune.frontend.custom.template import Template
from autotune.fusion.space import SHARED_KB, Target
from autotune.kernels.families import architectures, space_of
from autotune.measure.build.result import first_error
from autotune.measure.build.toolchain import output_of
from autotune.runtime.building import CUDA_FLAGS
from tests.helpers.harness import nearest, plan_of, problem_of

LONG_ROWS = problem_of("x.softmax(1)", "torch.rand(64, 1 << 18)")
LINEAR = problem_of("self.f(x)", "torch.rand(1024, 2048)", "self.f = nn.Linear(2048, 4096)")
CONVOLUTION = problem_of("self.f(x)", "torch.rand(2, 8, 30, 32)", "self.f = nn.Conv2d(8, 16, 3)")
TRANSPOSED = problem_of("self.f(x)", "torch.rand(2, 40, 9, 12)", "self.f = nn.ConvTranspose2d(40, 16, 3, stride=2)")
POOL = problem_of("F.max_pool2d(x, 3, 1)", "torch.rand(2, 8, 30, 32)")
EVERY_FAMILY = replace(
    problem_of(
        "self.norm(self.conv(x)), F.max_pool2d(x, 3, 1), x.cumsum(3), x.softmax(3), self.table(ids), "
        "self.up(x), x @ x.mT",
        "torch.rand(2, 8, 30, 32), torch.arange(4)",
        "self.conv, self.norm, self.table = nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Embedding(4, 8); "
        "self.up = nn.ConvTranspose2d(8, 8, 2, 2)",
        "x, ids",
    ),
    dtype="bfloat16",
)


def target(capability):
    return Target(SHARED_KB[capability] << 10, capability)


@pytest.mark.parametrize(
    ("problem", "family", "knobs", "ranges"),
    [
        (LONG_ROWS, "reduce", {"CLUSTER": 1}, [(0, None)]),
        (LONG_ROWS, "reduce", {"CLUSTER": 8}, [(90, None)]),
        (LONG_ROWS, "reduce", {"CLUSTER": 16}, [(90, 100), (103, 103)]),
        (LINEAR, "matmul", {"VARIANT": "wgmma"}, [(90, 90)]),
        (LINEAR, "matmul", {"VARIANT": "mma", "COPIES": "engine", "STAGES": 2}, [(90, None)]),
        (
            LINEAR,
            "matmul",
            {"VARIANT": "mma", "COPIES": "threads", "STAGES": 2, "ARITHMETIC": "tf32_even"},
            [(80, None)],
        ),
        (
            replace(LINEAR, dtype="float16"),
            "matmul",
            {"VARIANT": "mma", "TILE_N": 128, "M_TILES": 1, "WARPGROUPS": 2, "STAGES": 4},
            [(80, 80), (87, 87), (90, 110)],
        ),
        (CONVOLUTION, "conv", {"VARIANT": "fma"}, [(0, None)]),
        (CONVOLUTION, "conv", {"VARIANT": "mma", "TILE": 256}, [(80, None)]),
        (TRANSPOSED, "conv", {"VARIANT": "single", "ENGINE": "wgmma"}, [(90, 90)]),
        (TRANSPOSED, "conv", {"VARIANT": "plain", "MIN_BLOCKS": 3}, [(80, None)]),
        (POOL, "window", {"VARIANT": "direct"}, [(0, None)]),
        (POOL, "window", {"VARIANT": "tiled"}, [(80, None)]),
    ],
)
def test_a_configuration_says_where_it_runs(problem, family, knobs, ranges):
    [stage] = plan_of(problem).stages.values()
    config = nearest(stage, knobs)
    assert (stage.template, architectures(stage, config)) == (family, ranges)


def test_a_template_of_the_users_has_no_known_limit(tmp_path):
    (tmp_path / "own.cu.j2").write_text(starter(plan_of(POOL)))
    [stage] = with_template(plan_of(POOL), Template.read(tmp_path / "own.cu.j2")).stages.values()
    assert (stage.template, architectures(stage, nearest(stage, {}))) == ("custom", [(0, None)])


@pytest.mark.parametrize("capability", [75, 86, 90, 120])
def test_what_a_gpu_is_offered_runs_on_it(capability):
    stages = plan_of(EVERY_FAMILY).on(target(capability)).stages.values()
    offered = [(stage, config) for stage in stages for config in space_of(stage, target(capability)).defaults()]
    assert len(offered) >= 5
    for stage, config in offered:
        assert any(low <= capability <= (high or capability) for low, high in architectures(stage, config))


@pytest.mark.parametrize(("capability", "largest"), [(89, 1), (90, 16), (100, 16), (110, 8), (120, 8)])
def test_no_cluster_is_larger_than_the_gpu_takes(capability, largest):
    [stage] = plan_of(LONG_ROWS).stages.values()
    [variant] = space_of(stage, target(capability)).variants
    assert max(config["CLUSTER"] for config in variant.nearest({})) == largest


@pytest.mark.nvcc
def test_bfloat16_compiles_for_sm_75(tmp_path):
    stages = plan_of(EVERY_FAMILY).on(target(75)).stages
    assert {stage.template for stage in stages.values()} == {"conv", "window", "scan", "reduce", "pointwise"}
    # One file, since starting nvcc takes longer than a kernel does.
    source = prelude("cuda") + "#undef EXPORTED\n#define EXPORTED\n"
    for name, stage in stages.items():
        body = Candidate(name, stage, space_of(stage, target(75)).defaults()[0]).body
        source += f"namespace {name} {{\n{body}}}\n"
    (tmp_path / "kernels.cu").write_text(source)
    quick = ["--Ofast-compile=max"] * ("--Ofast-compile" in output_of("nvcc", "--help"))
    command = ["nvcc", "-std=c++17", *CUDA_FLAGS, *quick, "-arch=sm_75", "-cubin", "kernels.cu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, first_error(done.stdout + done.stderr)

"""Every variant of every template through nvcc, which needs no GPU."""

import re
import subprocess
from dataclasses import replace

import pytest

from autotune.frontend.problem.source import Problem
from autotune.kernels.families import families
from autotune.measure.build.result import first_error
from autotune.measure.build.toolchain import output_of
from autotune.runtime.building import compiler_flags
from tests.helpers.harness import PROBLEMS, candidates_of, plan_of, problem_of
from tests.helpers.operations import DEPTHWISE_BACKWARD, EMBEDDING_BACKWARD, NORM_BACKWARD, every_operation
from tests.kernels.test_attention_variants import CASES as ATTENTIONS
from tests.kernels.test_depthwise_norm import BETWEEN
from tests.kernels.test_grouped import RESNEXT
from tests.kernels.test_recurrent import CASES as RECURRENCES
from tests.kernels.test_window_nhwc import CONVNEXT, nhwc_problem

pytestmark = pytest.mark.slow

VARYING_CONVOLUTION = problem_of(
    "self.norm(self.conv(x)) + x",
    "torch.rand(2, 12, *torch.randint(20, 30, (2,), device='cpu').tolist())",
    "self.conv, self.norm = nn.Conv2d(12, 12, 5, padding=2), nn.BatchNorm2d(12, momentum=None)",
)
DEPTHWISE = problem_of("self.f(x)", "torch.rand(2, 8, 30, 32)", "self.f = nn.Conv2d(8, 8, 3, padding=1, groups=8)")
LONG_EPILOGUE = problem_of(
    "F.max_pool3d(self.norm(self.rows(self.conv(x))), 2).softmax(1).mean(2)",
    "torch.rand(2, 2, 4, 4, 14)",
    "self.conv, self.rows, self.norm = nn.Conv3d(2, 8, 1), nn.LayerNorm(14), nn.GroupNorm(2, 8)",
)
NORMED_EPILOGUE = problem_of(
    "self.norm(self.conv(x))", "torch.rand(2, 2, 99)", "self.conv, self.norm = nn.Conv1d(2, 8, 1), nn.BatchNorm1d(8)"
)
BETWEEN_NORMS = problem_of(
    "self.f(x) + x",
    "torch.rand(4, 32, 14, 14)",
    "self.f = nn.Sequential(nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), "
    "nn.BatchNorm2d(32, track_running_stats=False))",
)
TRANSPOSED = problem_of("self.f(x)", "torch.rand(2, 40, 9, 12)", "self.f = nn.ConvTranspose2d(40, 16, 3, stride=2)")
TRANSPOSED_FEW = problem_of("self.f(x)", "torch.rand(2, 3, 9, 12)", "self.f = nn.ConvTranspose2d(3, 32, 3, stride=2)")
POOLED_NORM = problem_of(
    "F.max_pool2d(self.norm(self.conv(x)), 4).logsumexp(1).mean((1, 2))",
    "torch.rand(2, 3, 20, 20)",
    "self.conv, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)",
)
LINEAR = problem_of("self.f(x).relu()", "torch.rand(1024, 2048)", "self.f = nn.Linear(2048, 4096)")
VIEWED = problem_of(
    "self.f(x.permute(0, 3, 1, 2))", "torch.rand(2, 30, 32, 4)", "self.f = nn.Conv2d(4, 32, 3, padding=1)"
)
HEADS = problem_of(
    "self.f(x).view(-1, 197, 12, 64).transpose(1, 2).contiguous()",
    "torch.rand(64, 197, 768)",
    "self.f = nn.Linear(768, 768)",
)
GATED = problem_of(
    "F.silu(self.f(y := self.norm(x))) * self.g(y)",
    "torch.rand(1, 2048)",
    "self.norm, self.f, self.g = nn.LayerNorm(2048), nn.Linear(2048, 8192), nn.Linear(2048, 8192)",
)
FEW_ROWS = problem_of("self.f(x) + x", "torch.rand(16, 1000)", "self.f = nn.Linear(1000, 1000)")
# Each name begins with its family.
VARIANTS = {
    **{
        f"attention-{name}": ATTENTIONS[name]
        for name in ("wgmma-cluster", "wgmma-split", "mma-split", "decode-grouped", "decode-causal", "wide-split")
    },
    "attention-backward": (
        problem_of(
            "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(x, x, x, x, x, kept, 0.0, True)",
            "torch.rand(2, 4, 512, 128, dtype=torch.bfloat16), torch.rand(2, 4, 512)",
            parameters="x, kept",
        ),
        {"VARIANT": "backward"},
    ),
    "conv-direct-87-mma": (Problem.read(PROBLEMS / "87.py"), {"VARIANT": "mma"}),
    "conv-direct-87-mma-tf32": (
        Problem.read(PROBLEMS / "87.py"),
        {"VARIANT": "mma", "ARITHMETIC": "tf32_even", "STAGES": 1},
    ),
    "conv-direct-87-fma": (Problem.read(PROBLEMS / "87.py"), {"VARIANT": "fma", "VEC": 4}),
    "conv-direct-73-mma": (Problem.read(PROBLEMS / "73.py"), {"VARIANT": "mma"}),
    "conv-direct-varying-mma": (VARYING_CONVOLUTION, {"VARIANT": "mma", "WEIGHTS": "shared"}),
    "conv-direct-varying-fma-tf32": (VARYING_CONVOLUTION, {"VARIANT": "fma", "ARITHMETIC": "tf32_away"}),
    "conv-single": (TRANSPOSED, {"VARIANT": "single", "ENGINE": "wgmma", "ARITHMETIC": "tf32_away", "CHUNK": 16}),
    "conv-flat": (BETWEEN_NORMS, {"VARIANT": "flat", "ARITHMETIC": "tf32_away", "CHUNK": 8, "SPLIT": 2}),
    "conv-input-norm": (BETWEEN_NORMS, {"VARIANT": "single", "ENGINE": "mma"}),
    "conv-series": (TRANSPOSED, {"VARIANT": "series", "ENGINE": "mma", "CHUNK": 8}),
    "conv-half": (replace(TRANSPOSED, dtype="bfloat16"), {"VARIANT": "single", "ENGINE": "wgmma"}),
    "conv-borrowing": (
        problem_of("self.f(x)", "torch.rand(9, 16, 3001)", "self.f = nn.Conv1d(16, 8, 1)"),
        {"VARIANT": "single", "ENGINE": "mma"},
    ),
    "conv-direct-73-half": (replace(Problem.read(PROBLEMS / "73.py"), dtype="float16"), {"VARIANT": "mma"}),
    "conv-epilogue-reloaded": (LONG_EPILOGUE, {"VARIANT": "plain", "NORM": "store"}),
    "conv-epilogue-half": (
        replace(LONG_EPILOGUE, dtype="float16"),
        {"VARIANT": "single", "ENGINE": "mma", "NORM": "store"},
    ),
    "conv-epilogue-in-place": (NORMED_EPILOGUE, {"VARIANT": "plain", "NORM": "store"}),
    "conv-thin-wgmma": (TRANSPOSED_FEW, {"VARIANT": "thin", "ENGINE": "wgmma", "WEIGHTS": "shared"}),
    "conv-thin-mma": (POOLED_NORM, {"VARIANT": "thin", "ARITHMETIC": "tf32_even"}),
    "conv-viewed": (VIEWED, {"VARIANT": "single", "ENGINE": "wgmma"}),
    "conv-direct-viewed-mma": (VIEWED, {"VARIANT": "mma"}),
    "conv-direct-viewed-fma": (VIEWED, {"VARIANT": "fma"}),
    "gemv-gated": (replace(GATED, dtype="bfloat16"), {"ROWS_IN": "shared"}),
    "gemv-rows": (replace(FEW_ROWS, dtype="float16"), {"ROWS_IN": "global"}),
    "matmul-heads": (HEADS, {"VARIANT": "wgmma", "SPLIT": 1}),
    "matmul-heads-half": (replace(HEADS, dtype="bfloat16"), {"VARIANT": "wgmma", "SPLIT": 1}),
    "matmul-wgmma": (LINEAR, {"VARIANT": "wgmma", "STORES": "evicted"}),
    "matmul-in-place": (
        problem_of("x @ x.T", "torch.rand(64, 4096)"),
        {"VARIANT": "wgmma_in_place", "ARITHMETIC": "tf32_even"},
    ),
    "matmul-unpacked": (problem_of("x @ x.T", "torch.rand(10, 8192)"), {"VARIANT": "unpacked", "SPLIT": 2}),
    "matmul-mma": (LINEAR, {"VARIANT": "mma", "COPIES": "threads", "TILE_N": 32}),
    "matmul-fma": (LINEAR, {"VARIANT": "fma", "COPIES": "threads", "TILE_N": 64}),
    "matmul-half-wgmma": (replace(LINEAR, dtype="bfloat16"), {"VARIANT": "wgmma", "SPLIT": 1, "CLUSTER": 2}),
    "matmul-half-windows": (
        replace(
            problem_of("self.f(x).permute(0, 2, 3, 1)", "torch.rand(2, 3, 32, 32)", "self.f = nn.Conv2d(3, 8, 7)"),
            dtype="float16",
        ),
        {"VARIANT": "wgmma", "SPLIT": 2},
    ),
    "matmul-half-mma": (
        replace(problem_of("x.T @ x", "torch.rand(640, 99)"), dtype="float16"),
        {"VARIANT": "mma", "TILE_N": 64, "M_TILES": 1},
    ),
    **{f"recurrent-{name}": RECURRENCES[name] for name in ("lstm-wavefront", "relu", "half")},
    "reduce-columns": (Problem.read(PROBLEMS / "23.py"), {"TEAM": 2}),
    "reduce-split": (problem_of("x.exp().sum()", "torch.rand(64, 4096)"), {"SPLIT": 4}),
    "reduce-cluster": (problem_of("x.softmax(1), x.max(1)", "torch.rand(64, 65535)"), {"CLUSTER": 4}),
    "reduce-batch-norm": (
        problem_of("self.f(x)", "torch.rand(64, 8, 4096)", "self.f = nn.BatchNorm1d(8)"),
        {"SPLIT": 4},
    ),
    "reduce-half": (
        replace(problem_of("x.softmax(1), x.argmax(1)", "torch.rand(3, 1001)"), dtype="float16"),
        {"KEEP": 1},
    ),
    "reduce_columns": (NORM_BACKWARD, {}),
    "embedding_gradient": (EMBEDDING_BACKWARD, {}),
    "depthwise_gradient": (DEPTHWISE_BACKWARD, {}),
    "scan-rows": (problem_of("x.flip(1).cumprod(1).flip(1)", "torch.rand(3, 100_001)"), {"SPLIT": 16}),
    "scan-columns": (problem_of("x.logcumsumexp(0)", "torch.rand(4096, 64)"), {"SPLIT": 4}),
    "window-tiled": (DEPTHWISE, {"VARIANT": "tiled"}),
    "window-half": (replace(DEPTHWISE, dtype="bfloat16"), {"VARIANT": "tiled", "WALK": 2}),
    "window-direct": (problem_of("F.adaptive_max_pool2d(x.relu(), 3)", "torch.rand(2, 8, 100, 100)"), {"TEAM": 128}),
    "window_nhwc-sliding": (replace(CONVNEXT, dtype="bfloat16"), {"VARIANT": "sliding"}),
    "window_nhwc-direct": (nhwc_problem("AvgPool2d(9)", "2, 30, 30, 8", "x.relu()"), {"VARIANT": "direct", "TEAM": 4}),
    "depthwise_norm": (BETWEEN, {"CLUSTER": 2}),
    "grouped": (RESNEXT, {}),
    "topk": (replace(problem_of("tuple(x.topk(8))", "torch.rand(64, 256)"), dtype="bfloat16"), {}),
    "scan-integers": (problem_of("(x > 0).cumsum(1)", "torch.rand(3, 2048)"), {}),
    "pointwise-resizing": (problem_of("F.interpolate(x, (9, 7), mode='bilinear')", "torch.rand(2, 3, 4, 5)"), {}),
    "pointwise": (every_operation(), {"VEC": 1, "UNROLL": 1}),
    "pointwise-tiles": (problem_of("x.mT.contiguous()", "torch.rand(4, 64, 4096)"), {"VARIANT": "tiles"}),
    "pointwise-mask": (problem_of("F.pad(x, (4, 0)) > x[:, :1]", "torch.rand(64, 4096)"), {}),
}


def candidate_of(variant):
    problem, knobs = VARIANTS[variant]
    [candidate] = candidates_of(plan_of(problem), family=variant.partition("-")[0], **knobs)
    return candidate


@pytest.mark.nvcc
@pytest.mark.parametrize("variant", VARIANTS)
def test_it_compiles_for_sm_80_and_sm_90(tmp_path, variant):
    _, knobs = VARIANTS[variant]
    (tmp_path / "kernel.cu").write_text(source := candidate_of(variant).source("cuda"))
    has_wgmma = "wgmma" in str(knobs) or knobs.get("VARIANT") in ("wide", "flat", "backward")
    older = ["-gencode=arch=compute_80,code=sm_80"] * (not has_wgmma)
    # Optimising takes most of the time, and decides nothing here but whether wgmmas overlap.
    quick = ["--Ofast-compile=max"] * (not has_wgmma and "--Ofast-compile" in output_of("nvcc", "--help"))
    command = ["nvcc", *compiler_flags(source, "90"), *quick, *older, "-c", "kernel.cu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, first_error(done.stdout + done.stderr)
    assert "instructions are serialized" not in done.stdout + done.stderr


EARLY = "attention-wgmma-cluster attention-decode-causal gemv-gated grouped matmul-half-windows pointwise-tiles"
EARLY += " reduce-batch-norm scan-rows topk window-half window-direct window_nhwc-sliding window_nhwc-direct"
EARLY += " depthwise_norm matmul-unpacked matmul-wgmma matmul-fma conv-flat conv-input-norm"
EARLY += " reduce_columns embedding_gradient depthwise_gradient"


@pytest.mark.nvcc
@pytest.mark.parametrize("variant", EARLY.split())
def test_a_kernel_that_starts_early_touches_no_memory_before_its_wait(tmp_path, variant):
    """Nor has it a load through the read-only path, which the assembler would be free to move there."""
    (tmp_path / "kernel.cu").write_text(source := candidate_of(variant).source("cuda"))
    subprocess.run(["nvcc", *compiler_flags(source, "90"), "-ptx", "kernel.cu"], cwd=tmp_path, check=True)
    _, *kernels = (tmp_path / "kernel.ptx").read_text().split(".entry ")
    assert kernels
    for kernel in kernels:
        before, wait, after = kernel.partition("griddepcontrol.wait")
        assert wait and re.search(r"(st|atom).global", after) and "ld.global.nc" not in after
        assert not re.search(r"\b(ld|st|atom|red)\.(?!param|local|shared)", before)


def test_every_family_that_starts_early_is_checked_for_it():
    early = {name.partition("-")[0] for name in VARIANTS if "launch_early" in candidate_of(name).body}
    assert early == {name.partition("-")[0] for name in EARLY.split()}


def test_no_family_is_left_out():
    assert {candidate_of(variant).stage.template for variant in VARIANTS} == families().keys() - {"custom", "im2col"}

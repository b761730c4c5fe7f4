"""Every built-in template under memcheck and racecheck, and proof that they would notice."""

from dataclasses import replace

import pytest

from autotune.measure.results import Setup
from autotune.measure.standalone import Standalone
from tests.helpers.harness import Export, problem_of
from tests.helpers.operations import DEPTHWISE_BACKWARD, EMBEDDING_BACKWARD, NORM_BACKWARD
from tests.kernels.test_attention_variants import CASES as ATTENTIONS
from tests.kernels.test_depthwise_norm import BETWEEN
from tests.kernels.test_grouped import RESNEXT
from tests.kernels.test_recurrent import CASES as RECURRENCES
from tests.kernels.test_window_nhwc import CONVNEXT

pytestmark = pytest.mark.gpu

# So many images that each persistent block takes several tiles.
NORMED = problem_of(
    "self.norm(self.conv(x)).relu()",
    "torch.rand(1300, 5, 7, 9)",
    "self.conv, self.norm = nn.Conv2d(5, 20, 3, padding=1), nn.BatchNorm2d(20)",
)
EPILOGUES = problem_of(
    "F.max_pool3d(self.norm(self.rows(self.conv(x))), 2).softmax(1).mean((2, 3, 4))",
    "torch.rand(9, 3, 7, 9, 15)",
    "self.conv, self.rows, self.norm = nn.Conv3d(3, 12, 3), nn.LayerNorm(13), nn.GroupNorm(2, 12)",
)
SUMS = problem_of("x.sum(), x.mean(0), x.sum(2), x * x[:1]", "torch.rand(70, 33, 201)")
STATISTICS = problem_of("x.softmax(2), x.argmax(2), F.layer_norm(x, (33, 2001))", "torch.rand(3, 33, 2001)")
SCANS = problem_of("x.cumsum(2), x.flip(1).cumsum(1).flip(1)", "torch.rand(7, 330, 201)")
WINDOWS = problem_of(
    "self.conv(x), F.max_pool2d(x.relu(), 3, 2, 1), F.adaptive_avg_pool2d(x, 3)",
    "torch.rand(9, 6, 37, 44)",
    "self.conv = nn.Conv2d(6, 6, 3, padding=1, groups=6)",
)
LAYERS = problem_of(
    "self.down(x), self.up(x)",
    "torch.rand(9, 40, 13, 20)",
    "self.down, self.up = nn.Conv2d(40, 24, 5, padding=2), nn.ConvTranspose2d(40, 24, 3, stride=2)",
)
BORROWING = problem_of("self.f(x)", "torch.rand(9, 16, 3001)", "self.f = nn.Conv1d(16, 8, 1)")
PRODUCT = problem_of("self.f(x).relu()", "torch.rand(150, 300)", "self.f = nn.Linear(300, 270)")
ODD_PRODUCT = problem_of("self.f(x)", "torch.rand(150, 301)", "self.f = nn.Linear(301, 270)")
HALF_PRODUCT = replace(
    problem_of("self.f(x)", "torch.rand(150, 300)", "self.f = nn.Linear(300, 264)"), dtype="bfloat16"
)
FEW_ROWS = replace(
    problem_of("self.f(F.rms_norm(x, [328]))", "torch.rand(3, 328)", "self.f = nn.Linear(328, 2703)"), dtype="bfloat16"
)
CASES = {
    **{
        f"attention-{name}": ("attention", *ATTENTIONS[name])
        for name in ("wgmma-causal", "wgmma-split", "mma-causal", "decode-grouped", "wide-split")
    },
    "conv-direct-mma": ("conv", NORMED, {"VARIANT": "mma", "STAGES": 2, "WAVES": 1, "WEIGHTS": "registers"}),
    "conv-direct-one-strip": (
        "conv",
        NORMED,
        {"VARIANT": "mma", "STAGES": 1, "WAVES": 1, "WEIGHTS": "shared", "ARITHMETIC": "tf32_away"},
    ),
    "conv-direct-fma": ("conv", NORMED, {"VARIANT": "fma", "WAVES": 1}),
    **{f"recurrent-{name}": ("recurrent", *RECURRENCES[name]) for name in ("lstm-wavefront", "gru-fused", "half")},
    "reduce-and-pointwise": ("reduce pointwise", SUMS, {}),
    "reduce-cluster": ("reduce", STATISTICS, {"THREADS": 64, "TEAM": 64, "CLUSTER": 2}),
    "reduce-split": ("reduce", STATISTICS, {"TEAM": 64, "SPLIT": 4}),
    "reduce_columns": ("reduce_columns", NORM_BACKWARD, {"THREADS": 256}),
    "embedding_gradient": ("embedding_gradient", EMBEDDING_BACKWARD, {"THREADS": 64}),
    "depthwise_gradient": ("depthwise_gradient", DEPTHWISE_BACKWARD, {}),
    "scan": ("scan", SCANS, {}),
    "window": ("window", WINDOWS, {}),
    "window_nhwc": ("window_nhwc", CONVNEXT, {}),
    "conv": ("conv", LAYERS, {"VARIANT": "single", "CHUNK": 16}),
    "conv-series": ("conv", LAYERS, {"VARIANT": "series", "ENGINE": "mma", "CHUNK": 8}),
    "conv-borrowing": ("conv", BORROWING, {"VARIANT": "single"}),
    "conv-direct-half": ("conv", replace(NORMED, dtype="bfloat16"), {"VARIANT": "mma", "WAVES": 1}),
    "conv-epilogues-half": ("conv", replace(EPILOGUES, dtype="float16"), {"NORM": "store"}),
    "conv-epilogues": ("conv", EPILOGUES, {"NORM": "store"}),
    "depthwise_norm": ("depthwise_norm", BETWEEN, {"THREADS": 64, "CLUSTER": 2}),
    "matmul-unpacked": ("matmul", ODD_PRODUCT, {"VARIANT": "unpacked", "TILE_K": 64}),
    "grouped": ("grouped", RESNEXT, {}),
    "gemv": ("gemv", FEW_ROWS, {"BLOCKS": 132}),
    "matmul-mma": ("matmul", PRODUCT, {"VARIANT": "mma", "COPIES": "threads", "STAGES": 2, "SPLIT": 2}),
    "matmul-wgmma": ("matmul", PRODUCT, {"VARIANT": "wgmma", "STAGES": 2}),
    "matmul-odd": ("matmul", ODD_PRODUCT, {"VARIANT": "wgmma", "STAGES": 2, "SPLIT": 1}),
    "matmul-half": ("matmul", HALF_PRODUCT, {"VARIANT": "wgmma", "STAGES": 2, "SPLIT": 1, "CLUSTER": 2}),
}


def sanitized(problem, text):
    standalone = Standalone().run(Setup(problem, "cuda:0", 0), text, sanitize=True)
    if standalone.skipped:
        pytest.skip(standalone.skipped)
    return standalone


@pytest.mark.parametrize("name", CASES)
def test_every_template_is_clean(name):
    family, problem, knobs = CASES[name]
    standalone = sanitized(problem, Export(problem, "cuda", family=family, **knobs).text)
    assert (standalone.failure, standalone.sanitized) == (None, ("memcheck", "racecheck"))


def test_a_missing_barrier_is_found():
    export = Export(NORMED, "cuda", family="conv", VARIANT="mma")
    text = export.text.replace("__syncthreads();  // this strip", "// this strip")
    assert sanitized(NORMED, text).failure.startswith("racecheck")

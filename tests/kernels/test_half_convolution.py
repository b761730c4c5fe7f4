"""Both convolution kernels, and their epilogues, in half precision."""

from dataclasses import replace

import pytest

from tests.helpers.harness import Export, problem_of

CONV = "self.conv = nn.Conv2d(5, 12, 3, padding=1)"
CASES = {
    "conv-direct-mma": ("F.mish(self.conv(x) - 0.5)", "2, 5, 9, 14", CONV, "bfloat16", {"VARIANT": "mma", "TILE": 256}),
    "conv-direct-odd-norm": (
        "self.norm(self.conv(x)) * 2",
        "3, 5, 9, 13",
        f"{CONV}; self.norm = nn.BatchNorm2d(12)",
        "float16",
        {"VARIANT": "mma", "TILE": 256},
    ),
    "conv-direct-fma": ("self.conv(x).relu()", "2, 5, 9, 13", CONV, "float16", {"VARIANT": "fma", "OC_TILE": 4}),
    "conv-transposed": (
        "self.conv(x).softmax(1)",
        "2, 20, 5, 7",
        "self.conv = nn.ConvTranspose2d(20, 6, 3, stride=2)",
        "bfloat16",
        {"VARIANT": "series", "ENGINE": "mma"},
    ),
    "conv-norm-in-place": (
        "self.norm(self.conv(x)).tanh()",
        "2, 5, 9, 14",
        f"{CONV}; self.norm = nn.GroupNorm(3, 12)",
        "float16",
        {"VARIANT": "single", "NORM": "store"},
    ),
    "conv-norm-reloaded": (
        "F.max_pool2d(self.norm(self.conv(x)), 2).mean((2, 3))",
        "3, 5, 10, 12",
        f"{CONV}; self.norm = nn.BatchNorm2d(12)",
        "bfloat16",
        {"VARIANT": "single", "NORM": "store"},
    ),
}


def half_problem(name):
    forward, shape, layers, dtype, _ = CASES[name]
    return replace(problem_of(forward, f"torch.randn({shape})", layers), dtype=dtype)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_one_stage_on_the_type_itself(device, name):
    *_, dtype, knobs = CASES[name]
    export = Export(half_problem(name), device, family=name.partition("-")[0], **knobs)
    assert len(export.plan.stages) == 1
    assert f"ARITHMETIC = Arithmetic::{'float32' if knobs['VARIANT'] == 'fma' else dtype}" in export.text
    for training in (True, False):
        export.model.train(training)
        export.ours.train(training)
        export.agrees(tolerance=1e-2 if dtype == "bfloat16" else 3e-3)

"""Matrix products: every spelling and variant on awkward shapes, and what their arithmetic promises."""

import math

import pytest
import torch

from autotune.fusion.space import Target
from autotune.fusion.stage import PRODUCTS
from autotune.kernels.families import space_of
from autotune.measure.arithmetic import Declared
from tests.helpers.harness import Export, nearest, outline, problem_of, stage_of

VARIANTS = ("wgmma", "wgmma_in_place", "mma", "fma", "unpacked")
WGMMA, IN_PLACE, MMA, FMA, UNPACKED = ({"VARIANT": name} for name in VARIANTS)
THREADS = {"COPIES": "threads"}
# The forward, the shapes of x and y, and knobs. A is streamed either way round, by TMA and by threads.
CASES = {
    "linear": ("F.gelu(F.linear(x, y, y[:, 0]))", "(133, 164), (270, 164)", WGMMA | {"TILE_N": 256, "CARRY": 128}),
    "transposed": ("(x.T @ y).triu(1) * 2", "(70, 300), (70, 37)", WGMMA | {"M_TILES": 2, "STAGES": 2, "GROUP": 1}),
    "odd-batches": ("x @ y", "(3, 133, 45), (3, 45, 21)", WGMMA | {"WARPGROUPS": 1, "SPLIT": 2, "TILE_N": 16}),
    "broadcast": ("x @ y.mT + x[..., :1]", "(2, 1, 50, 6), (3, 19, 6)", MMA | THREADS),
    "einsum": ("torch.einsum('...k,kn', x, y[:, 1:])", "(2, 5, 31, 72), (72, 41)", MMA | {"M_TILES": 1, "SPLIT": 3}),
    "swapped": (
        "torch.einsum('bik,bkj->bji', x, y)",
        "(2, 30, 40), (2, 40, 140)",
        FMA | {"TILE_N": 64, "STORES": "evicted"},
    ),
    "addmm": ("torch.addmm(y[0], x, y).relu()", "(140, 35), (35, 131)", FMA | THREADS | {"TILE_N": 128, "STAGES": 2}),
    "in-place": ("x @ y", "(2, 40, 204), (2, 204, 140)", IN_PLACE | {"TILE_N": 64, "STAGES": 2}),
    "in-place-linear": ("F.linear(x, y)", "(150, 100), (102, 100)", IN_PLACE | {"TILE_N": 128, "SPLIT": 2}),
    "one-term": ("x @ y", "(9, 1), (1, 7)", WGMMA),
    "linear-unpacked": (
        "F.linear(x, y, y[:, 0]).relu()",
        "(10, 300), (37, 300)",
        UNPACKED | {"TILE_K": 64, "SPLIT": 2},
    ),
    "small-batches": (
        "(x.mT @ y).transpose(0, 1).contiguous()",
        "(3, 18, 40), (3, 18, 64)",
        UNPACKED | {"TILE_M": 64, "TILE_N": 64, "TILE_K": 16, "PATCH": 8, "TEAMS": 1},
    ),
    "odd-unpacked": ("x @ y", "(5, 3, 3), (5, 3, 70)", UNPACKED),
}


def product(forward, shapes):
    return problem_of(forward, f"*(torch.randn(shape) / 3 for shape in [{shapes}])", parameters="x, y")


def export_of(problem, device, knobs, beside=""):
    capability = "{}{}".format(*torch.cuda.get_device_capability()) if device == "cuda" else "90"
    copies_by_threads = knobs.get("COPIES") == "threads"
    if capability != "90" and not copies_by_threads:
        pytest.skip("it needs sm_90")
    return Export(problem, device, family="matmul", beside=beside, **knobs)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_product_and_its_epilogue_are_one_stage_that_agrees(device, case):
    forward, shapes, knobs = CASES[case]
    export = export_of(product(forward, shapes), device, knobs)
    assert len(export.plan.stages) == 1
    assert ("encode_k_tiles" in export.text) == case.startswith("in-place")
    export.agrees()
    if case.startswith("linear"):
        x, y = export.inputs
        for batch in (0, 1, 257):
            export.agrees(x[torch.arange(batch) % len(x)], y)


# Each operand lies along k and across it for each engine, and is read where it lies or from an aligned copy.
@pytest.fixture(scope="module")
def long_sum(device):
    problem = product("x @ y", "(3, 16384), (16384, 16)")
    return export_of(problem, device, WGMMA | {"SPLIT": 1, "WARPGROUPS": 1, "STREAMED": "left"})


@torch.no_grad()
def test_a_long_sum_of_positive_terms_does_not_drift(long_sum):
    x, y = (tensor.abs() for tensor in long_sum.inputs)
    torch.testing.assert_close(long_sum.run(x, y).double(), x.double() @ y.double(), rtol=1e-5, atol=0)


def test_infinities_and_nan_come_out_where_pytorchs_do(long_sum):
    x, y = (tensor.clone() for tensor in long_sum.inputs)
    x[0, 3], x[1, 900], y[3, 0], y[5000, 1], y[7, 2] = math.inf, math.nan, -math.inf, math.inf, math.nan
    x[2, 5000], y[3, 4], y[3, 5] = -1e4, 1e4, 0
    long_sum.agrees(x, y, tolerance=1e-2)


@pytest.mark.parametrize("knobs", [WGMMA | {"ARITHMETIC": "tf32_even"}, MMA | THREADS | {"ARITHMETIC": "tf32_away"}])
def test_tf32_rounds_as_declared(device, knobs):
    export = export_of(product("F.linear(x, y, y[:, 0])", "(20, 100), (70, 100)"), device, knobs)
    with pytest.raises(AssertionError):
        export.agrees(tolerance=1e-5)
    with torch.no_grad():
        found = export.run()
        with Declared({PRODUCTS: knobs["ARITHMETIC"]}):
            torch.testing.assert_close(found, export.model(*export.inputs), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (Target(), ["wgmma split_bf16", "fma float32", "mma split_bf16"]),
        (Target(split=False), ["fma float32"]),
        (Target(reference_arithmetic="tf32_even"), ["wgmma tf32_even", "fma float32", "mma tf32_even"]),
        (Target(shared_bytes=99 << 10, capability=86), ["mma split_bf16", "fma float32"]),
    ],
)
def test_the_machine_and_the_options_decide_the_variants(target, expected):
    stage = stage_of(product("x @ y", "(1024, 8192), (8192, 8192)"), "matmul")
    assert [f"{each['VARIANT']} {each['ARITHMETIC']}" for each in space_of(stage, target).defaults()] == expected


def test_the_defaults_stream_the_larger_operand_and_split_a_long_sum():
    def default(shapes):
        return nearest(stage_of(product("x @ y", shapes), "matmul"), WGMMA)

    assert default("(128, 8192), (8192, 32768)")["STREAMED"] == "right"
    assert default("(32768, 1024), (1024, 4096)")["STREAMED"] == "left"
    assert default("(256, 524288), (524288, 256)")["SPLIT"] >= 32
    assert [default(f"(31360, {depth}), ({depth}, 384)")["WARPGROUPS"] for depth in (96, 768)] == [1, 2]


@pytest.mark.parametrize(
    ("forward", "templates", "library_ops"),
    [
        ("x @ y[:, 0]", ["reduce"], []),
        ("(x @ y).softmax(1)", ["matmul", "reduce"], []),
        ("torch.addmm(y[0], x, y, alpha=0)", [], ["addmm"]),
        ("torch.einsum('ik,kj,kl->ijl', x, y, y)", ["pointwise", "matmul"], []),
    ],
)
def test_what_is_no_plain_product_goes_elsewhere_and_a_plain_one_beside_it_does_not(forward, templates, library_ops):
    stages, library = outline(product(f"x @ x.T, {forward}", "(30, 40), (40, 50)"))
    assert ([stage[0] for stage in stages], library) == (["matmul", *templates], library_ops)


@pytest.mark.parametrize(("bias", "beta"), [("y[0]", -2), ("y[0] / 0", 0)])
def test_alpha_and_beta_are_fused_and_a_beta_of_zero_hides_the_bias(device, bias, beta):
    problem = product(f"torch.addmm({bias}, x, y, alpha=0.5, beta={beta}).tanh()", "(5, 8), (8, 6)")
    export = export_of(problem, device, FMA | THREADS, beside="pointwise")
    assert export.plan.tuned.stages[-1].op_names[-2:] == ["addmm", "tanh"]
    export.agrees()


@pytest.mark.parametrize(
    ("shapes", "variant"),
    [
        ("(10, 1280), (1280, 1000)", "unpacked"),
        ("(4096, 64, 16), (4096, 16, 64)", "unpacked"),
        ("(1024, 1024), (1024, 1024)", "wgmma"),
    ],
)
def test_a_short_product_or_a_batch_of_small_ones_packs_nothing(shapes, variant):
    assert nearest(stage_of(product("x @ y", shapes), "matmul"), {})["VARIANT"] == variant


def test_a_factor_of_an_einsum_that_sums_over_nothing_is_an_epilogue(device):
    forward = "torch.einsum('blhn,bshn,bhls,bshp->blhp', x, x, (y[..., None] - y[..., None, :]).exp(), x)"
    problem = product(forward, "(2, 12, 3, 4), (2, 3, 12)")
    with torch.backends.opt_einsum.flags(enabled=False):
        export = Export(problem, device, family="matmul")
    first, _ = export.plan.tuned.stages
    assert first.op_names[-3:] == ["exp", "einsum", "mul"]
    export.agrees()


def test_work_on_a_transposed_product_is_its_epilogue(device):
    export = Export(
        product("((x @ y).transpose(1, 2) - x[:, :, 0].unsqueeze(1)).relu()", "(2, 6, 5), (2, 5, 9)"),
        device,
        family="matmul",
    )
    export.agrees()


CHAINS = {
    "heads": (
        "torch.einsum('bhls,bshp->blhp', torch.einsum('blhn,bshn->hbls', x, x).tril().exp().transpose(0, 1), y).relu()",
        "(2, 35, 3, 6), (2, 35, 3, 20)",
    ),
    "whole tiles": ("(x.mT @ x * y).tanh() @ y.flip(0)", "(2, 16, 64), (2, 64, 64)"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CHAINS)
def test_a_small_product_that_only_another_reads_is_not_stored(device, case):
    export = Export(product(*CHAINS[case]), device, family="matmul", beside="pointwise")
    assert [stage.template for stage in export.plan.tuned.stages].count("matmul") == 1
    export.agrees()


def test_a_small_product_with_a_second_reader_is():
    stages, _ = outline(product("(s := (x.mT @ x).tanh()) @ y + s", "(2, 16, 64), (2, 64, 64)"))
    assert [stage[0] for stage in stages] == ["matmul", "matmul"]


@pytest.mark.parametrize(("pixels", "library"), [(64, []), (8192, ["permute"])])
def test_a_large_operand_whose_neighbours_lie_apart_both_ways_is_copied_first(pixels, library):
    stages, left = outline(product("F.linear(x.permute(2, 0, 1), y)", f"(2, 64, {pixels}), (48, 64)"))
    assert ([stage[0] for stage in stages], left) == (["matmul"], library)

"""Random chains, shapes and allowed configurations against PyTorch. Seeded, so a failure repeats."""

import random

import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

from autotune.fusion.space import Target
from autotune.kernels.families import space_of
from tests.helpers.harness import Export, problem_of

pytestmark = pytest.mark.slow

QUICK = settings(
    max_examples=8, derandomize=True, deadline=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)
STEPS = [
    *("x + y", "x * y", "y - x", "x / (y.abs() + 1)", "x * 0.3 - 1", "torch.maximum(x, y)", "x * x.sigmoid()"),
    *("torch.where(y > 0, x, -x)", "x.masked_fill(y < 0, 0.5)", "x.clamp(-1, 2)", "x.tanh()", "(x + 0).relu_()"),
    *("F.gelu(x)", "F.mish(x)", "F.hardswish(x)", "F.softplus(x)", "(x * x + 1).log()", "(-x.abs()).exp()"),
]
chains = st.lists(st.sampled_from(STEPS), min_size=1, max_size=6).map(
    lambda steps: "".join(f"x = {step}\n" for step in steps)
)
seeds = st.integers(0, 2**16)


def any_configuration(seed, kernel=None):
    """Of that kernel, for a stage that has several."""

    def choose(stage):
        rng, space = random.Random(seed), space_of(stage, Target())
        variants = [space.variant_of(config) for config in space.defaults()]
        variant = rng.choice([each for each in variants if each.template == kernel] or variants)
        return next(filter(variant.allows, iter(lambda: variant.draw(rng), None)))

    return choose


def drawn(problem, device, seed, kernel, beside=""):
    export = Export(problem, device, any_configuration(seed, kernel), family=kernel.partition("/")[0], beside=beside)
    assert ("// Direct convolution" in export.text) == (kernel == "conv/direct")
    return export


def broadcastable(data, shape):
    kept = [size if data.draw(st.booleans()) else 1 for size in shape[1:]]
    return (shape[0], *kept)


@QUICK
@given(chains, st.lists(st.integers(1, 23), min_size=1, max_size=4), seeds, st.data())
def test_chains(device, chain, shape, seed, data):
    inputs = f"torch.randn({shape}), torch.randn({broadcastable(data, shape)})"
    drawn(problem_of(chain + "return x", inputs, parameters="x, y"), device, seed, "pointwise").agrees()


@QUICK
@given(chains, st.lists(st.integers(1, 40), min_size=1, max_size=3), st.sampled_from(["sum", "mean"]), seeds, st.data())
def test_reductions(device, chain, shape, reduction, seed, data):
    forward = f"{chain}return x.{reduction}({data.draw(st.integers(0, len(shape) - 1))}) * 2"
    inputs = f"torch.randn({shape}), torch.randn({broadcastable(data, shape)})"
    drawn(problem_of(forward, inputs, parameters="x, y"), device, seed, "reduce").agrees()


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@pytest.mark.parametrize("kernels", ["conv/direct", "conv"])
@settings(QUICK, max_examples=5)
@given(
    chains,
    st.integers(1, 18),
    st.integers(1, 70),
    pairs(1, 4),
    pairs(1, 3),
    pairs(0, 3),
    pairs(1, 2),
    pairs(8, 33),
    st.booleans(),
    seeds,
)
def test_convolutions(
    device, kernels, chain, in_channels, out_channels, kernel, stride, padding, dilation, image, normed, seed
):
    assume(kernel != (1, 1) or in_channels > 1)  # a norm would magnify what little spread is left
    layers = f"self.conv = nn.Conv2d({in_channels}, {out_channels}, {kernel}, {stride}, {padding}, {dilation})"
    layers += f"; self.norm = nn.{'BatchNorm2d' if normed else 'Identity'}({out_channels})"
    layers += f"; self.y = nn.Parameter(torch.randn({out_channels}, 1, 1))"
    forward = f"x, y = self.norm(self.conv(x)), self.y\n{chain}return x"
    problem = problem_of(forward, f"torch.randn(3, {in_channels}, *{image})", layers)
    drawn(problem, device, seed, kernels).agrees(tolerance=3e-4)


# The batch, m, k and n. With one row or one column, a product is a reduction.
product_sizes = st.tuples(st.integers(1, 3), st.integers(2, 300), st.integers(1, 300), st.integers(2, 300))


@settings(QUICK, max_examples=4)
@given(chains, product_sizes, st.booleans(), st.booleans(), seeds)
def test_products(device, chain, sizes, transposes_left, transposes_right, seed):
    batch, m, k, n = sizes
    left, left_shape = ("x.mT", (batch, k, m)) if transposes_left else ("x", (batch, m, k))
    right, right_shape = ("self.w.T", (n, k)) if transposes_right else ("self.w", (k, n))
    layers = f"self.w, self.y = nn.Parameter(torch.randn{right_shape} / {k}**0.5), nn.Parameter(torch.randn({n}))"
    forward = f"x, y = {left} @ {right}, self.y\n{chain}return x"
    drawn(problem_of(forward, f"torch.randn{left_shape}", layers), device, seed, "matmul").agrees(tolerance=3e-4)


VIEWS = [
    "x.transpose(-2, -3)",
    "x.transpose(1, -2)",
    "x.mT",
    "x.contiguous()",
    "x.flatten(-2).reshape(x.shape)",
    "x.tril()",
]
VIEWS += [
    "x * torch.arange(x.shape[-2], device=x.device)[:, None]",
    "x + x.transpose(1, 2).transpose(2, 1)",
    "x.relu()",
]


@settings(QUICK, max_examples=6)
@given(st.lists(st.sampled_from(VIEWS), min_size=2, max_size=5), seeds)
def test_views_after_a_product(device, views, seed):
    steps = "".join(f"x = {view}\n" for view in views)
    forward = f"x = self.f(x).view(-1, 5, 2, 4, 8)\n{steps}return x + 1"
    problem = problem_of(forward, "torch.randn(3, 5, 20)", "self.f = nn.Linear(20, 64)")
    drawn(problem, device, seed, "matmul", beside="pointwise").agrees()


EPILOGUES = ["x", "x.softmax(1)", "x.amax(1)", "x.mean({space})", "F.max_pool{rank}d(x, 2)", "F.group_norm(x, 2)"]


@settings(QUICK, max_examples=4)
@given(st.sampled_from(["Conv", "ConvTranspose"]), st.integers(1, 3), st.sampled_from(EPILOGUES), seeds, st.data())
def test_layers_of_any_rank_with_an_epilogue(device, kind, rank, epilogue, seed, data):
    def each_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    groups, outputs = (data.draw(st.integers(1, most)) for most in (2, 10))
    inputs = data.draw(st.integers(groups, 20))  # groups of one would make it depthwise
    geometry = f"{each_axis(1, 3)}, {each_axis(1, 2)}, {each_axis(0, 1)}, dilation={each_axis(1, 2)}, groups={groups}"
    layer = f"self.conv = nn.{kind}{rank}d({groups * inputs}, {groups * outputs * 2}, {geometry})"
    shape = (2, groups * inputs, *each_axis(8, 8 + 120 // rank**3))
    forward = f"x = self.conv(x).tanh()\nreturn {epilogue.format(rank=rank, space=tuple(range(2, 2 + rank)))}"
    beside = "reduce" * (groups > 1)  # no box holds the channels of two groups
    drawn(problem_of(forward, f"torch.randn{shape}", layer), device, seed, "conv", beside).agrees(tolerance=3e-4)

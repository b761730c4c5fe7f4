"""Decoding: writes to caches and counters, in a product's epilogue and by themselves."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from autotune.codegen.cuda import Candidate, prelude
from autotune.codegen.python import launch_code
from autotune.measure.bench import define
from autotune.measure.results import RejectedError
from autotune.measure.stage_check import StageCheck
from autotune.measure.stage_reference import stage_reference
from tests.helpers.harness import nearest

pytestmark = pytest.mark.usefixtures("plans")
WIDTH, HEAD, LENGTH = 32, 16, 6


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


class Layer(nn.Module):
    """Up to its attention, with a static cache that counts its own length."""

    def __init__(self, batch, normed_heads=False):
        super().__init__()
        self.norm, self.normed_heads = nn.RMSNorm(WIDTH), normed_heads
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        for name in ("keys", "values"):
            self.register_buffer(name, torch.randn(batch, WIDTH // HEAD, LENGTH, HEAD))
        self.register_buffer("length", torch.tensor(1))

    def forward(self, x, cos, sin):
        def heads(layer):
            y = layer(normed).unflatten(-1, (-1, HEAD))
            return (F.rms_norm(y, [HEAD]) if self.normed_heads and layer is not self.v else y).transpose(1, 2)

        def turned(y):
            return y * cos + torch.cat((-y[..., HEAD // 2 :], y[..., : HEAD // 2]), -1) * sin

        normed = self.norm(x)
        q, k, v = heads(self.q), heads(self.k), heads(self.v)
        q, k = turned(q), turned(k)
        positions = torch.arange(x.shape[1], device=x.device) + self.length
        self.length.add_(x.shape[1])
        self.keys.index_copy_(2, positions, k)
        self.values.index_copy_(2, positions, v)
        return q


class Decoder(nn.ModuleList):
    def forward(self, x, cos, sin):
        for layer in self:
            x = layer(x, cos, sin).transpose(1, 2).flatten(2)
        return x


def decoder(device, batch, tokens, dtype=torch.bfloat16, **layer):
    model = Decoder(Layer(batch, **layer) for _ in range(2)).to(device, dtype)
    shapes = (batch, tokens, WIDTH), (tokens, HEAD), (tokens, HEAD)
    return model, [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


def outline(plan):
    return [
        getattr(step, "template", None) or step.name for step in plan.tuned.steps if not getattr(step, "is_view", 0)
    ]


def assert_same_steps(model, inputs, steps=2):
    eager, fast = copy.deepcopy(model), torch.compile(model, backend="autotune")
    for _ in range(steps):
        got, wanted = (fast(*inputs), model.state_dict()), (eager(*inputs), eager.state_dict())
        torch.testing.assert_close(got, wanted, atol=5e-2, rtol=5e-2)
    return fast


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (3, 2)])
def test_a_layer_is_one_launch_up_to_its_attention_and_all_counters_are_one(device, plans, batch, tokens):
    assert_same_steps(*decoder(device, batch, tokens))
    assert outline(plans[0]) == ["gemv", "gemv", "pointwise"]


@pytest.mark.slow
def test_siblings_are_one_launch_though_each_has_a_norm_of_its_own(device, plans):
    assert_same_steps(*decoder(device, 1, 1, normed_heads=True))
    assert outline(plans[0]).count("gemv") == 2 and "index_copy" not in outline(plans[0])
    assert ["arange", "add"] not in [stage.op_names for stage in plans[0].tuned.stages]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("length", [LENGTH, -1])
def test_a_position_outside_the_cache_fails_and_writes_nothing(plans, dtype, length):
    model, inputs = decoder("cpu", 1, 1, dtype)
    fast = assert_same_steps(model, inputs, steps=1)
    assert "index_copy" not in outline(plans[0])
    before = model[0].keys.clone(), model[0].values.clone()
    model[0].length.fill_(length)
    with pytest.raises(IndexError, match="index_copy"):
        fast(*inputs)
    assert all(map(torch.equal, before, (model[0].keys, model[0].values)))


@pytest.mark.slow
@pytest.mark.parametrize("gate", ["evaluator", "accuracy"])
def test_the_gate_sees_a_row_that_is_not_written(plans, gate):
    assert_same_steps(*decoder("cpu", 1, 1), steps=1)
    stage, host = plans[0].tuned.stages[0], torch.device("cpu")
    tensors = (torch.rand(value.shape).mul(4).to(getattr(torch, value.dtype)) for value in stage.inputs.values())
    reference, code = stage_reference(stage), launch_code(Candidate("gemv", stage, nearest(stage, {})))
    check = StageCheck(define(reference.code)["reference"], [host, *tensors], reference.updated, host, gate)

    def kernel(code):
        return define(f"PRELUDES['cpu'] = {prelude('cpu')!r}\n{code}")["run_gemv"]

    check.run(kernel(code))
    with pytest.raises(RejectedError, match="output 2"):
        check.run(kernel(code.replace("args.out2[", "if (pair) args.out2[")))


def assert_same_writes(function, *operands):
    copies = [each.clone() for each in operands]
    got, wanted = torch.compile(function, backend="autotune")(*operands), function(*copies)
    torch.testing.assert_close((got, operands), (wanted, tuple(copies)), atol=2e-2, rtol=2e-2)


def test_rows_by_indexing_into_a_cache_that_is_not_aligned(device, plans):
    def write(cache, positions, rows):
        cache[:, positions] = rows.transpose(0, 1)

    cache = torch.randn(1 + 9 * 5 * 256, device=device)[1:].view(9, 5, 256)
    assert_same_writes(write, cache, torch.tensor([-1, 2], device=device), torch.randn(2, 9, 256, device=device))
    assert outline(plans[0]) == ["pointwise"]


def read_before(cache, at, x, weights):
    y, old = F.linear(x, weights), cache * 2
    cache.index_copy_(0, at, y)
    return old


def read_in_the_epilogue(cache, at, x, weights):
    cache.index_copy_(0, at, F.linear(x, weights) + cache[:2])


def cache_as_weights(cache, at, x, weights):
    cache.index_copy_(0, at, F.linear(x, cache))


def read_between(cache, at, x, weights):
    first, second = F.linear(x, weights), F.linear(x, weights[8:])
    cache.index_copy_(0, at, first)
    return cache.sum(0), second.relu()


def operand_changes(cache, at, x, weights):
    y = F.linear(x, weights)
    x.mul_(2)
    cache.index_copy_(0, at, y + x)


def counter_is_read_again(cache, at, x, weights):
    at.add_(1)
    cache.index_copy_(0, at, F.linear(x, weights))


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [read_before, read_in_the_epilogue, cache_as_weights, read_between, operand_changes, counter_is_read_again],
)
def test_writes_keep_their_order_among_reads(device, launched, function):
    cache, x, weights = (torch.randn(rows, 16, device=device).bfloat16() for rows in (16, 2, 16))
    assert_same_writes(function, cache, torch.tensor([1, 0], device=device), x, weights)
    assert launched["gemv"]


def test_a_repeat_is_merged_unless_a_write_or_the_caller_could_tell(device, plans):
    def repeats(x, weights):
        def product():
            return (x * 2) @ weights

        before = product().sum(0) + product().amax(0)
        x.mul_(3)
        return before, product(), product(), (x * -0.0) @ weights, (x * 0.0) @ weights

    operands = torch.randn(2, 20, 20, device=device).unbind()
    assert_same_writes(repeats, *(each.clone() for each in operands))
    assert outline(plans[0]).count("matmul") == 5

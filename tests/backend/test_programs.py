"""A compiled model does what the model does. These tests leave the search out."""

import copy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from autotune.codegen.buffers import Lifetime, planned
from autotune.frontend.live.plan import LiveGraph, copies_little
from autotune.ir.sizes import Expression, times
from autotune.runtime import launches

pytestmark = pytest.mark.usefixtures("plans")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def compiled(function, **keywords):
    return torch.compile(function, backend="autotune", **keywords)


def assert_same(got, wanted, tolerance=1e-4):
    torch.testing.assert_close(got, wanted, atol=tolerance, rtol=tolerance, check_stride=True)


def mlp(device, width=16):
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width), nn.Linear(width, width)).to(device)


def test_stages_in_a_row_are_one_native_call(device, launched):
    model, x = mlp(device), torch.randn(2, 5, 16, device=device)
    assert_same(compiled(model)(x), model(x))
    assert launched["matmul"] == 2 * launched["calls"] and launched["reduce"] == launched["calls"] > 0


def test_a_later_call_overwrites_no_result(device, launched):
    model, inputs = mlp(device), torch.randn(4, 2, 5, 16, device=device)
    fast = compiled(model)
    assert_same([fast(x) for x in inputs], [model(x) for x in inputs])
    assert launched["matmul"]


def test_present_weights_count_and_another_instance_has_its_own(device, launched):
    first, second, x = mlp(device), mlp(device), torch.randn(2, 5, 16, device=device)
    for model in (first, first, second, first, second, second, second):
        model[0].weight.mul_(1.1)
        model[3].bias.data = torch.randn_like(model[3].bias)
        assert_same(compiled(model)(x), model(x))
    assert launched["matmul"]


def test_an_operand_that_is_not_aligned(device, launched):
    model, memory = mlp(device), torch.randn(200, device=device)
    fast = compiled(model)
    for x in (memory[:160].view(2, 5, 16), memory[1:161].view(2, 5, 16)):
        assert_same(fast(x), model(x))
    assert launched["matmul"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)
        self.norm = nn.BatchNorm2d(8)
        nn.init.normal_(self.norm.running_mean)

    def forward(self, x):
        y = (self.norm(self.narrow(x)) + x).relu()
        return torch.cat([y, self.wide(y).sigmoid()], 1), F.adaptive_avg_pool2d(y, 1)


@pytest.mark.slow
def test_channels_last_stays_in_memory_order(device, plans, launched):
    layout = {"dtype": torch.bfloat16, "memory_format": torch.channels_last}
    model, x = Block().eval().to(device, **layout), torch.randn(2, 8, 6, 6).to(device, **layout)
    assert_same(compiled(model)(x), model(x), 2e-2)
    product, *others = plans[0].tuned.stages
    assert product.template == "matmul" and {"batch_norm", "add", "relu"} <= set(product.op_names)
    copying = [it for it in (product, *others) if not all(v.is_contiguous for v in (*it.inputs.values(), it.output))]
    assert not copying and launched["matmul"] >= 2


@pytest.mark.slow
def test_a_model_in_nchw_runs_in_channels_last_and_returns_its_own_strides(device, plans, launched):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), Block()).eval().to(device, torch.bfloat16)
    x = torch.randn(2, 3, 6, 6).to(device, torch.bfloat16)
    assert_same(compiled(model)(x), model(x), 2e-2)
    products = [stage for stage in plans[0].tuned.stages if {"conv2d", "linear"} & {*stage.op_names}]
    assert [stage.template for stage in products] == ["matmul"] * 3 and launched["matmul"] >= 3


def test_results_share_memory_as_the_models_do(device, launched):
    def function(x):
        y = x.t().exp()
        return y, y[1:], x[0], x.sum(0, keepdim=True).expand(3, -1), (x * 2).clone()

    x, fast = torch.randn(6, 8, device=device), compiled(function)
    for _ in range(3):
        y, tail, row, *_ = got = fast(x)
        assert_same(got, function(x))
        assert tail.data_ptr() == y[1:].data_ptr() and row.data_ptr() == x.data_ptr()
    assert launched["pointwise"]


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(8, 16))
        self.register_buffer("length", torch.zeros(1, dtype=torch.int64))
        self.norm = nn.BatchNorm1d(16)

    def forward(self, x):
        self.rows.index_copy_(0, self.length, self.norm(x).tanh()[:1])
        self.length += 1
        x.mul_(2)
        return self.rows.sum(0)


def test_writes_to_buffers_and_inputs(device, launched):
    model = Cached().to(device)
    twin = copy.deepcopy(model)
    fast = compiled(twin)
    for x in torch.randn(5, 4, 16, device=device):
        assert_same((fast(given := x.clone()), given, twin.state_dict()), (model(x), x, model.state_dict()))
    assert launched["reduce"]


def test_new_sizes_share_one_program(device, plans, launched):
    model = mlp(device)
    fast = compiled(model, dynamic=True)
    for shape in ((2, 5), (3, 7), (3, 7), (3, 7), (40, 33), (2, 2)):
        assert_same(fast(x := torch.randn(*shape, 16, device=device)), model(x))
    assert len(plans) == 1 and len(plans[0].tuned.graph.sizes) == 2 and launched["matmul"] >= 8


def test_an_integer_may_take_any_sign(device, launched):
    def function(x, shift):
        return (x + shift).exp().roll(shift, 0)

    fast, x = compiled(function, dynamic=True), torch.randn(9, 4, device=device)
    assert_same(fast(x, 3), function(x, 3))
    assert launched["pointwise"]
    with pytest.warns(match="runs in PyTorch"):
        assert_same(fast(x, -2), function(x, -2))


def test_under_dynamic_sizes_a_float_is_a_constant_until_it_changes(device, plans, launched):
    def function(x, eps):
        return (x.tanh() * eps).softmax(1)

    fast, counts = torch.compile(function, backend="autotune", dynamic=True), []
    for rows, eps in ((4, 0.5), (5, 0.5), (6, 3.0), (7, 9.0)):
        x = torch.randn(rows, 24, device=device)
        torch.testing.assert_close(fast(x, eps), function(x, eps))
        counts.append(len(plans))
    assert counts[:2] == [1, 1] and counts[2] == counts[3] and launched["reduce"]
    assert [each.dtype for each in plans[0].tuned.stages[0].inputs.values()] == ["float32"]


@torch.no_grad()
def test_a_float_that_changes(device, launched):
    def function(x, scale):
        return (x * scale).tanh().sum(1)

    fast, x = compiled(function), torch.randn(9, 4, device=device)
    for scale in (0.5, 0.25, 3.0, 3.0, 3.0, -1.5):
        assert_same(fast(x, scale), function(x, scale))
    assert launched["reduce"]


@torch.library.custom_op("autotune_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


doubled.register_fake(torch.empty_like)

FOREIGN = {
    "custom operator": lambda x: doubled(x.exp()).tanh() + x,
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.exp(),)).tanh(),
    "size from data": lambda x: x.exp()[x > 0].sum() * x.tanh(),
    "host": lambda x: ((x.exp().cpu() + 1).to(x.device).tanh(), torch.tensor(2.0)),
    "constants": lambda x: x.exp() * torch.tensor([1.0, 2, 3, 4], device=x.device) + torch.tensor(0.5),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FOREIGN)
def test_kernels_run_around_what_only_pytorch_can(device, launched, name):
    fast = compiled(FOREIGN[name], fullgraph=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for x in torch.randn(3, 6, 4, device=device):
            assert_same(fast(x), FOREIGN[name](x))
    assert launched["pointwise"] + launched["reduce"]


def test_a_graph_that_is_given_no_tensor_runs_in_pytorch(device, plans):
    def positions():
        return torch.arange(8.0, device=device).sin()

    assert_same(compiled(positions)(), positions())
    assert not plans


def test_autocast(device, launched):
    model, x = mlp(device), torch.randn(2, 5, 16, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert_same(compiled(model)(x), model(x), 3e-2)
    assert launched["gemv"]


def test_dropout_draws_as_the_model_does(device, launched):
    model, x = nn.Sequential(nn.Tanh(), nn.Dropout(), nn.Softmax(1)), torch.randn(8, 16, device=device)
    fast = compiled(model)
    results = []
    for each in (fast, torch.compile(model, backend="aot_eager")):
        torch.manual_seed(1)
        results.append([each(x) for _ in range(3)])
    assert_same(*results)
    assert launched["reduce"]


@pytest.mark.slow
def test_the_backward_is_tuned_and_right(device, launched):
    model, x = mlp(device), torch.randn(2, 5, 16, device=device, requires_grad=True)
    fast, sources = compiled(model), [x, *model.parameters()]
    with torch.enable_grad():
        # All forwards come first, so that none may overwrite what another has saved.
        losses = [sum(each(x * scale).square().sum() for scale in (1, 2, 3)) for each in (fast, model)]
        assert_same(*(torch.autograd.grad(loss, sources) for loss in losses), 1e-3)
    assert launched["matmul"]


def test_frozen_weights_are_folded_once(device, plans, launched):
    def normed():
        return nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)).to(device)

    first, second, x = normed(), normed(), torch.randn(5, 16, device=device)
    for model in (first, first, second):
        assert_same(compiled(model, options={"frozen": True})(x), model(x))
    assert [step.template for step in plans[0].tuned.stages] == ["matmul"] and not plans[0].library_ops
    assert launched["matmul"]


def test_each_layer_of_a_growing_cache_shares_its_stages(plans, launched):
    def function(caches, x):
        return [torch.cat([cache, x]) * 2 for cache in caches]

    fast, x, caches = compiled(function), torch.randn(1, 4), [torch.randn(2, 4) for _ in range(4)]
    for _ in range(3):
        wanted, caches = function(caches, x), fast(caches, x)
        assert_same(caches, wanted)
    assert len(plans) == 2 and len(plans[1].stages) == 1 and launched["pointwise"] == 12


@pytest.mark.gpu
def test_a_call_can_be_captured(launched):
    model, x = mlp("cuda"), torch.randn(2, 5, 16, device="cuda")
    fast, graph = compiled(model), torch.cuda.CUDAGraph()
    fast(x)
    with torch.cuda.graph(graph):
        result = fast(x)
    x.normal_()
    graph.replay()
    assert_same(result, model(x))
    assert launched["matmul"]


@pytest.mark.gpu
def test_a_replay_launches_nothing_itself_on_any_stream(launched):
    model, inputs = mlp("cuda"), torch.randn(6, 2, 5, 16, device="cuda")
    fast, wanted = compiled(model), model(inputs)
    torch.cuda.synchronize()
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            got = [fast(x) for x in inputs[:2]]
            launched.clear()
            assert_same(torch.stack(got + [fast(x) for x in inputs[2:]]), wanted)
        assert not launched


def test_a_workspace_lies_in_a_buffer_that_is_idle(device, launched, monkeypatch):
    """The first layer unfolds its image, while the buffer of the second's result is still idle."""
    layers = nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3), nn.AdaptiveAvgPool2d(1)
    layout = {"dtype": torch.bfloat16, "memory_format": torch.channels_last}
    model, x = nn.Sequential(*layers).to(device, **layout), torch.randn(1, 3, 18, 18).to(device, **layout)
    blocks, allocate = [], launches.uninitialised
    monkeypatch.setattr(launches, "uninitialised", lambda shape, *rest: blocks.append(shape) or allocate(shape, *rest))
    assert_same(compiled(model)(x), model(x), 2e-2)
    assert launched["matmul"] and set(blocks) == {(2 * 32 * 16 * 16 + 12800,)}


@pytest.mark.parametrize("rows, is_small", [(8, True), (1 << 20, False)])
def test_a_replay_may_not_hold_large_copies(rows, is_small):
    with torch.device("meta"):
        traced = make_fx(lambda x: [x.exp()], tracing_mode="fake")(torch.empty(rows, 8))
    assert copies_little(LiveGraph.of("model", traced, torch.device("meta")).graph, ()) == is_small


def test_buffers_are_shared_only_by_tensors_that_never_meet():
    rows = Expression.of("rows")
    chain = {f"t{at}": Lifetime(times(8 * (1 + at % 2), rows), at, at + 1) for at in range(6)}
    buffers = planned(chain, {"out": Lifetime(times(8, rows), 6, 7)}, lambda size: size.terms[0][1])
    assert [(each.result, list(each.tensors), each.sizes) for each in buffers] == [
        ("out", ["out", "t0", "t2", "t4"], [times(8, rows)]),
        (None, ["t1", "t3", "t5"], [times(16, rows)]),
    ]

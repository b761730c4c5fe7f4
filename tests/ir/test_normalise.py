"""A graph gets one normal form, whoever traced it."""

from pathlib import Path

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

from autotune.frontend.problem.loaded import LoadedProblem
from autotune.fusion.cover import cover
from autotune.fusion.stage import Stage
from autotune.ir.normalise import graph_of
from autotune.kernels.families import families
from tests.helpers.harness import Export, plan_of, problem_of

IMAGE, TOKENS = "torch.randn(2, 4, 8, 8)", "torch.randn(2, 6, 8)"
CACHE = "self.register_buffer('cache', torch.zeros(3, 2, 64, 8))"
MODELS = {  # forward, inputs, layers, and an operation that one of its stages must have
    "convolution": (
        "self.b(self.a(x)).relu_()",
        IMAGE,
        "self.a, self.b = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8)",
        "conv2d",
    ),
    "transposed": (
        "F.max_pool2d(self.b(self.a(x)), 2)",
        IMAGE,
        "self.a, self.b = nn.ConvTranspose2d(4, 8, 3, 2, 1, 1), nn.GroupNorm(2, 8)",
        "conv_transpose2d",
    ),
    "linear": ("F.gelu(self.a(x)) + x", TOKENS, "self.a = nn.Linear(8, 8)", "linear"),
    "no bias": ("self.a(x).tanh(), x @ self.a.weight", TOKENS, "self.a = nn.Linear(8, 8, bias=False)", "matmul"),
    "few rows": ("self.a(x[0].half()).relu()", TOKENS, "self.a = nn.Linear(8, 8).half()", "linear"),
    "as written": ("x[0].mm(x[1].t()), torch.bmm(x, x.transpose(1, 2))", TOKENS, "", "mm"),
    "scores": ("(x @ x.transpose(2, 3) * 0.5).softmax(-1) @ x", IMAGE, "", "softmax"),
    "attention": ("F.scaled_dot_product_attention(x, x, x, is_causal=True).exp()", IMAGE, "", "exp"),
    "pools": ("F.max_pool2d(x.tanh(), 3, 2), F.adaptive_avg_pool2d(x, 3), F.avg_pool2d(x, 2)", IMAGE, "", "max_pool2d"),
    "depthwise": ("self.a(x).sigmoid()", IMAGE, "self.a = nn.Conv2d(4, 4, 3, groups=4)", "conv2d"),
    "depthwise norm": (
        "self.a(x)",
        IMAGE,
        "self.a = nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.BatchNorm2d(4))",
        "conv2d",
    ),
    "channels last": ("F.max_pool2d(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1).exp()", IMAGE, "", "max_pool2d"),
    "grouped": (
        "F.conv2d(x.permute(0, 3, 1, 2), y.permute(0, 3, 1, 2), groups=2).permute(0, 2, 3, 1).exp()",
        "torch.randn(2, 5, 5, 8).half(), torch.randn(8, 3, 3, 4).half()",
        "",
        "conv2d",
    ),
    "instance norm": ("self.a(x).exp()", IMAGE, "self.a = nn.InstanceNorm2d(4, affine=True)", "instance_norm"),
    "top-k": ("tuple(x.exp().topk(2))", TOKENS, "", "topk"),
    "scan": ("(x * 2).cumsum(1).exp()", TOKENS, "", "cumsum"),
    "loop": (
        "for t in range(6):\n    y = self.a(torch.cat((x[:, t], y), 1)).tanh()\nreturn y",
        f"{TOKENS}, torch.randn(2, 4)",
        "self.a = nn.Linear(12, 4)",
        "cat",
    ),
    "norms": ("self.a(x + 1).log_softmax(1)", TOKENS, "self.a = nn.LayerNorm(8)", "layer_norm"),
    "batch norm": ("self.a(x)", TOKENS, "self.a = nn.BatchNorm1d(6)", "batch_norm"),
    "loss": ("F.cross_entropy(x, y)", "torch.randn(5, 7), torch.randint(7, (5,))", "", "cross_entropy_loss"),
    "pointwise": ("(x.transpose(0, 1).reshape(-1, 4) * 2).half()", TOKENS, "", "to"),
    "slice write": ("y = x * 2\ny[:, 1:3] += 1\nreturn y.exp()", TOKENS, "", "slice_scatter"),
    "cache": ("self.cache[1, :, 4:10] = x.tanh()\nreturn self.cache[1].sum(1)", TOKENS, CACHE, "sum"),
    "indexed cache": (
        "self.cache.index_copy_(2, y, x.exp())\nreturn self.cache.amax(2)",
        "torch.randn(3, 2, 1, 8), torch.tensor([5])",
        CACHE,
        "amax",
    ),
    "input": ("x.mul_(2)\nreturn x.exp()", TOKENS, "", "exp"),
}


def by_export(model, inputs):
    program = torch.export.export(model, tuple(inputs))
    nodes = dict(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))
    state = {spec.target: node for node, spec in nodes.items() if spec.target}
    given = {node.name: node for node, spec in nodes.items() if not spec.target}
    return graph_of(program.graph, given, state, training=model.training)


def by_aot_autograd(model, inputs):
    """As a backend of torch.compile gets it."""
    paths = {id(tensor): path for path, tensor in model.state_dict(keep_vars=True).items()}
    found = []

    def backend(module, examples):
        def compiler(lowered, fakes):
            nodes = dict(zip(map(id, examples), lowered.graph.find_nodes(op="placeholder"), strict=True))
            state = {path: nodes.get(key) for key, path in paths.items()}
            given = {name: nodes[id(tensor)] for name, tensor in zip("xy", inputs, strict=False)}
            found.append(graph_of(lowered.graph, given, state, training=model.training))
            return lowered

        aot_autograd(fw_compiler=compiler, keep_inference_input_mutations=True)(module, examples)
        return module

    torch.compiler.reset()
    torch.compile(model, backend=backend, fullgraph=True, dynamic=False)(*inputs)
    return found[0]


def work_of(graph):
    """Each step that moves data. Views have many spellings, and a stage's key holds what they do."""
    return [
        (step.template, [op.name for op in step.ops if not op.is_view], step.key)
        if isinstance(step, Stage)
        else step.name
        for step in cover(graph, families()).steps
        if isinstance(step, Stage) or not step.is_view
    ]


def loaded(name, training=True):
    forward, inputs, layers, _ = MODELS[name]
    problem = LoadedProblem(problem_of(forward, inputs, layers, "x, y=None"), torch.device("cpu"))
    return problem.model().train(training), problem.inputs()


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize(("name", "training"), [*((name, True) for name in MODELS), ("convolution", False)])
def test_torch_export_and_aot_autograd_give_the_same_stages(name, training):
    exported, lowered = (trace(*loaded(name, training)) for trace in (by_export, by_aot_autograd))
    work = work_of(exported)
    assert any(MODELS[name][3] in step[1] for step in work if isinstance(step, tuple))
    assert work_of(lowered) == work
    assert (set(lowered.written), lowered.is_random) == (set(exported.written), False)


def test_those_models_meet_every_family():
    stages = (stage for name in MODELS for stage in cover(by_export(*loaded(name)), families()).stages)
    of_gradients = {"depthwise_gradient", "embedding_gradient", "reduce_columns"}
    assert {stage.template for stage in stages} >= families().keys() - {"custom", "im2col", *of_gradients}


@torch.no_grad()
@pytest.mark.parametrize("trace", [by_export, by_aot_autograd])
def test_a_write_to_a_cache_touches_only_its_rows(trace):
    graph = trace(*loaded("cache"))
    assert [op.result.shape for op in graph.ops if op.mutates] == [(2, 6, 8)]
    assert graph.written == ("self.cache",)
    assert not any(op.result.shape[-2:] == (64, 8) and not op.is_view for op in graph.ops)


def test_an_export_writes_those_rows_in_place(device):
    export = Export(problem_of(*MODELS["cache"][:3]), device, family="pointwise reduce", library="copy")
    address = export.ours.cache.data_ptr()
    export.agrees()
    assert export.ours.cache.data_ptr() == address and export.plan.tuned.graph.written == ("self.cache",)


@pytest.mark.slow
@pytest.mark.parametrize(
    "forward",
    [
        "y = x * 2\ny[0] = self.row\nself.row.add_(1)\nreturn y",
        "y = x * 2\nz = y[1:]\ny.t_()\ny[0] = 3\nreturn z.exp(), y + 1",
        "y = x.exp()\nF.dropout(y, 0.5, False).add_(1)\ny.float().diagonal().neg_()\nreturn y.tanh()",
        "y = x.exp()\ny.chunk(2, 1)[1].mul_(x[:, :4].double())\ntorch.add(y, 1, out=y)\nreturn y.tanh()",
        "y = x.exp()\ny[0].type_as(x).add_(1)\nreturn y.tanh()",
        "y = x.exp()\ntorch.einsum('ij->ji', y)[0].zero_()\ntorch.atleast_3d(y)[1].neg_()\nreturn y.tanh()",
        "y = x.exp()\ntorch.broadcast_tensors(y[1:], x[0])[0].add_(1)\nreturn y.tanh()",
        "self.row.copy_(self.row * 0.5 + 1)\nreturn x.exp()",
    ],
)
def test_writes_keep_their_order_and_reach_their_views(forward):
    problem = problem_of(forward, "torch.randn(4, 8)", "self.register_buffer('row', torch.rand(8))")
    export = Export(problem, "cpu")
    assert sum(op.mutates for op in export.plan.tuned.graph.ops) == forward.count("self.row.")
    export.agrees()
    export.agrees()


def test_a_long_loop_that_fills_a_tensor_copies_it_once():
    forward = "y = torch.empty_like(x)\nfor t in reversed(range(70)):\n    y[:, t] = x[:, 69 - t]\nreturn y.exp()"
    export = Export(problem_of(forward, "torch.randn(2, 70, 3)"), "cpu")
    assert "select_scatter" not in {op.name for op in export.plan.tuned.graph.ops}
    export.agrees()


@torch.no_grad()
def test_a_cache_that_is_read_after_it_was_replaced_is_not_written_early():
    def step(cache, x):
        new = cache.select_scatter(x, 0, 1)
        total = cache.sum()
        cache.copy_(new)
        return total

    traced = torch.fx.experimental.proxy_tensor.make_fx(step, tracing_mode="fake")(
        torch.ones(4, 3), torch.ones(3)
    ).graph
    graph = graph_of(traced, dict(zip("cx", traced.find_nodes(op="placeholder"), strict=True)), {}, training=False)
    assert [op.name for op in graph.ops] == ["select_scatter", "sum", "copy"]


@torch.no_grad()
def test_values_have_strides_and_operations_their_layer_and_line():
    problem = problem_of("y = x.mT\nreturn self.f(y)", "torch.rand(2, 3, 5)", "self.f = nn.Sequential(nn.Linear(3, 4))")
    turned, product = plan_of(problem).tuned.graph.ops
    assert (str(turned.result.shape), turned.result.strides) == ("(batch, 5, 3)", (15, 1, 5))
    assert [(op.module, op.line) for op in (turned, product)] == [("", "problem.py:11"), ("f.0", "problem.py:12")]
    for trace in (by_export, by_aot_autograd):
        [product] = (op for op in trace(*loaded("linear")).ops if op.name == "linear")
        assert (product.module, Path(product.line).name) == ("a", "problem.py:11")


@pytest.mark.parametrize("view", ["y.unbind(1)[0]", "y.unfold(1, 2, 2)", "torch.unsafe_chunk(y, 2, 1)[0]"])
def test_a_write_that_pytorch_cannot_take_out_at_any_batch_stays(view):
    export = Export(problem_of(f"y = x.exp()\n{view}.add_(1)\nreturn y * x.shape[0]", "torch.randn(4, 8)"), "cpu")
    export.agrees()
    export.agrees(torch.randn(7, 8))


def test_a_change_of_memory_format_is_a_view_or_a_copy_as_the_call_has_it():
    forward = "y = x.exp()\ny.to(memory_format=torch.contiguous_format).add_(1)\nreturn y * x.sum()"
    export = Export(problem_of(forward, IMAGE), "cpu")
    export.agrees()
    export.agrees(export.inputs[0].to(memory_format=torch.channels_last))

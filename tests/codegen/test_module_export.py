"""export --format module: an operator with gradients, which compiles whole and falls back to PyTorch."""

import copy
import importlib.util
import inspect
import pickle
import sys
import uuid
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from autotune.codegen.module import module_text
from autotune.errors import InputError
from autotune.frontend.problem.source import Problem
from autotune.measure.gate.module import ModuleGate
from autotune.measure.results import ModelResult, Setup, TrialResult
from tests.helpers.harness import Export, problem_of, problem_text

pytestmark = pytest.mark.filterwarnings("error:ModelNew falls back")

NORM = """
import torch
from torch import nn

channels = 6

def dense(x):  # the runtime has a function of this name
    return x.relu()

class Model(nn.Module):
    def __init__(self, channels, scale=2.0):
        super(Model, self).__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(channels))
        self.scale = scale

    def forward(self, x, shift=None):
        return dense(self.layers(x) * self.scale + (0 if shift is None else shift))

def get_inputs():
    return [torch.randn(4, channels, 9)]

def get_init_inputs():
    return [channels]
"""
OPAQUE = """
import functools

class Straight(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient

@functools.cache
def gain():
    return 2
"""
LOOKUP = problem_of(
    "y = self.look_up(ids) * x.mul_(2)\n"
    "return y, {'sign': y > 0, 'flat': y.flatten(1), 'rows': ids.shape[0]}, x.detach()",
    "torch.randint(7, (3, 5)), torch.randn(3, 5, 4)",
    "self.table = nn.Embedding(7, 4); self.unused = nn.Linear(1, 1); self.look_up = lambda ids: self.table(ids)",
    "ids, x",
)


class Module:
    """A problem's module export, imported from a file, beside its model."""

    def __init__(self, problem, device, folder):
        self.export, self.device = Export(problem, device), device
        self.text = module_text(self.export.program)
        self.path = folder / "tuned.py"
        self.path.write_text(self.text)
        self.imported = self.import_again(registered=True)

    def import_again(self, *, registered=False):
        spec = importlib.util.spec_from_file_location(f"tuned_{uuid.uuid4().hex}", self.path)
        imported = importlib.util.module_from_spec(spec)
        sys.modules.update({spec.name: imported} if registered else {})
        spec.loader.exec_module(imported)
        return imported

    def pair(self, imported=None):
        problem = self.export.problem
        return problem.construct((imported or self.imported).ModelNew, 0), problem.model()

    def x(self, *shape):
        return torch.randn(shape or (4, 6, 9), device=self.device)


@pytest.fixture(scope="module")
def norm(device, tmp_path_factory):
    return Module(Problem(Path("norm.py"), NORM), device, tmp_path_factory.mktemp("norm"))


@pytest.fixture(scope="module")
def lookup(device, tmp_path_factory):
    return Module(LOOKUP, device, tmp_path_factory.mktemp("lookup"))


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def step(model, *inputs, call=None):
    """All that a forward and a backward leave."""
    leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in inputs]
    model.zero_grad()
    torch.manual_seed(1)
    outputs = (model if call is None else call)(*(leaf.clone() for leaf in leaves))
    sum(each.sin().sum() for each in tree_leaves(outputs) if torch.is_tensor(each) and each.requires_grad).backward()
    return outputs, [each.grad for each in (*leaves, *model.parameters())], model.state_dict()


def assert_same_step(ours, theirs, *inputs, call=None):
    torch.testing.assert_close(step(ours, *inputs, call=call), step(theirs, *inputs), atol=1e-4, rtol=1e-4)


def test_it_keeps_the_constructor_the_state_and_the_gated_kernels(norm):
    ours, theirs = norm.pair()
    assert str(inspect.signature(type(ours))) == "(channels, scale=2.0)"
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    assert norm.export.program.kernels_source() in norm.text
    assert "import autotune" not in norm.text and "from autotune" not in norm.text
    for clone in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_same_step(clone, copy.deepcopy(theirs), norm.x())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "layers"),
    [
        ("x.tanh() * self.gain", "self.gain = nn.Buffer(torch.rand(8))"),
        ("self.pool(x, 2).tanh()", "self.pool = F.max_pool1d"),
        ("self.linear(x)", "self.linear = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))"),
        ("Straight.apply(x).tanh()", ""),
        ("self.act(x)", "self.act = lambda x: Straight.apply(x).tanh() * gain()"),
        ("x[:, self.part].tanh()", "self.part = slice(1, 3)"),
        ("x.tanh() * (1 + x.is_contiguous())", ""),
    ],
    ids=["nn.Buffer", "a library's closure", "a library's property", "a Function", "a cache", "a slice", "strides"],
)
def test_its_guards_compile_whole(forward, layers, device, tmp_path):
    problem = Problem(Path("opaque.py"), problem_text(forward, "torch.randn(4, 8)", layers) + OPAQUE)
    module = Module(problem, device, tmp_path)
    ours, theirs = module.pair()
    assert_same_step(ours, theirs, module.x(4, 8), call=torch.compile(ours, fullgraph=True, backend="aot_eager"))


def test_torch_compile_notices_another_of_a_librarys_closures(device, tmp_path):
    module = Module(
        problem_of("self.pool(x, 2).tanh()", "torch.randn(4, 8)", "self.pool = F.max_pool1d"), device, tmp_path
    )
    ours, theirs = module.pair()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    compiled(module.x(4, 8))
    ours.pool = theirs.pool = nn.functional.adaptive_max_pool1d
    with pytest.warns(UserWarning, match="self.pool"):
        assert_same_step(ours, theirs, module.x(4, 8), call=compiled)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ("Straight.forward = staticmethod(lambda context, x: x + 5)", "Straight.forward"),
        ("Straight = type('Floor', (Straight,), {'forward': staticmethod(lambda context, x: x.floor())})", "Straight"),
        ("gain = functools.cache(lambda: 7)", "gain.__wrapped__"),
    ],
)
@pytest.mark.filterwarnings("ignore:Dynamo detected a call")
@torch.no_grad()
def test_torch_compile_notices_edits_to_what_it_cannot_look_into(edit, cause, device, tmp_path):
    text = problem_text("Straight.apply(x).tanh() * gain()", "torch.randn(4, 8)") + OPAQUE
    module = Module(Problem(Path("opaque.py"), text), device, tmp_path)
    (ours, theirs), x = module.pair(), module.x(4, 8)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), theirs(x))
    for model in (ours, theirs):
        exec(edit, model.forward.__globals__)
    with pytest.warns(UserWarning, match=f"the global {cause}"):
        torch.testing.assert_close(compiled(x), theirs(x))


def test_importing_it_draws_no_random_number(norm):
    before = torch.get_rng_state()
    norm.import_again()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("training", [True, False])
def test_gradients_are_pytorchs_and_statistics_move_once(norm, training):
    ours, theirs = (model.train(training) for model in norm.pair())
    for batch in (4, 1, 7):
        assert_same_step(ours, theirs, norm.x(batch, 6, 9))
    assert ours.layers[0].num_batches_tracked == 3 * training


def test_two_calls_before_one_backward_a_write_to_the_output_and_a_second_derivative(norm):
    x, found = norm.x().requires_grad_(), []
    for model in norm.pair():
        [slope] = torch.autograd.grad(model(model(x=x, shift=None).mul(3)).mul(x).sum(), x, create_graph=True)
        found.append((slope, torch.autograd.grad(slope.square().sum(), [x, *model.parameters()]), model.state_dict()))
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)
    norm.pair()[0](x).add_(1).sum().backward()


def test_integer_inputs_nested_outputs_and_a_write_to_an_input(lookup):
    ours, theirs = lookup.pair()
    ids, x = lookup.export.inputs
    assert_same_step(ours, theirs, ids, x)
    ours(ids, doubled := x.clone())
    assert torch.equal(doubled, 2 * x)


def test_opcheck(norm):
    operator, (ours, _) = norm.imported.OPERATOR, norm.pair()
    torch.library.opcheck(operator.op, ([norm.x().requires_grad_()], operator.state_of(ours), True))


@pytest.mark.slow
def test_several_instances_imports_and_exports_compile_as_one_graph_for_any_batch(norm, lookup):
    class Larger(nn.Module):
        def __init__(self, *parts):
            super().__init__()
            self.first, self.second, self.third, self.lookup = parts

        def forward(self, ids, x):
            y = self.third(self.second(self.first(x) + 1).cos())
            return y, self.lookup(ids, y[:, :5, :4] + 1)[0]

    graphs = []

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes if "autotune" in str(node.target)])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    pairs = norm.pair(), norm.pair(), norm.pair(norm.import_again()), lookup.pair()
    ours, theirs = (Larger(*parts) for parts in zip(*pairs, strict=True))
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=backend)
    for batch in (3, 8, 11):
        ids = torch.randint(7, (batch, 5), device=norm.device)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same_step(ours, theirs, ids, norm.x(batch, 6, 9), call=compiled)
    assert {(len(calls), len(set(calls))) for calls in graphs} == {(4, 3)}


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_and_its_cuda_graphs(tmp_path, mode):
    norm = Module(Problem(Path("norm.py"), NORM), "cuda", tmp_path)
    ours, theirs = norm.pair()
    compiled = torch.compile(ours, fullgraph=True, mode=mode)
    for _ in range(4):
        assert_same_step(ours, theirs, norm.x(), call=compiled)


def _hooked(model):
    model.layers[0].register_forward_hook(lambda layer, inputs, output: -output)


@pytest.mark.parametrize(
    ("need", "change", "inputs"),
    [
        ("x to be", None, lambda x: [x[:, :, :5]]),
        ("x to be", nn.Module.double, lambda x: [x.double()]),
        ("shift to be", None, lambda x: [x, x]),
        ("scale to be", lambda model: setattr(model, "scale", 3.0), lambda x: [x]),
        ("0.training to be", lambda model: model.layers.eval(), lambda x: [x]),
        ("layers.0 to be", _hooked, lambda x: [x]),
        ("layers._modules to be", lambda model: model.layers.append(nn.Tanh()), lambda x: [x]),
    ],
    ids=["shape", "dtype", "argument", "attribute", "one mode", "hook", "another layer"],
)
def test_it_falls_back_with_one_warning(norm, need, change, inputs):
    ours, theirs = norm.pair()
    for model in (ours, theirs) if change else ():
        change(model)
    with pytest.warns(UserWarning, match=need) as warned:
        for _ in range(2):
            assert_same_step(ours, theirs, *inputs(norm.x()))
    assert len(warned) == 1


def test_it_falls_back_under_torch_compile_and_for_other_constructor_arguments(norm):
    ours, theirs = (kind(5, scale=2.0).to(norm.device) for kind in (norm.imported.ModelNew, norm.imported.Model))
    with warnings.catch_warnings(record=True, action="always") as warned:
        for call in (torch.compile(ours, fullgraph=True, backend="aot_eager"), ours):
            assert_same_step(ours, theirs, norm.x(4, 5, 9), call=call)
    assert ["channels = 6" in str(each.message) for each in warned if "ModelNew" in str(each.message)] == [True]


def test_it_falls_back_on_another_device_under_autocast_and_under_torch_func(norm):
    with pytest.warns(UserWarning, match="device"):
        assert norm.pair()[0].to("meta")(norm.x().to("meta")).is_meta
    (ours, theirs), x = (model.eval() for model in norm.pair()), norm.x()
    with pytest.warns(UserWarning, match="torch.func"):
        torch.testing.assert_close(*(torch.func.jvp(model, (x,), (x,)) for model in (ours, theirs)))
    with pytest.warns(UserWarning, match="autocast"), torch.autocast(norm.device, torch.bfloat16):
        assert_same_step(*norm.pair(), x)


def test_a_refused_launch_falls_back_too(norm, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("cannot launch: too many rows")

    monkeypatch.setattr(norm.imported.Kernel, "launch", refuse)
    with pytest.warns(UserWarning, match="too many rows"):
        assert_same_step(*norm.pair(), norm.x())


def test_dropout_keeps_the_kernels_unless_its_mask_would_be_needed_again(device, tmp_path):
    module = Module(problem_of("F.dropout(x * 2 + 1, 0.5, self.training)", "torch.randn(4, 6, 9)"), device, tmp_path)
    ours, theirs = module.pair()
    assert (ours(module.x()) == 0).any()
    assert_same_step(ours.eval(), theirs.eval(), module.x())
    with pytest.warns(UserWarning, match="random numbers"):
        assert_same_step(ours.train(), theirs.train(), module.x())


def test_a_result_whose_shape_depends_on_values_is_refused():
    export = Export(problem_of("(x * 2).nonzero()", "torch.randn(4, 6)"), "cpu")
    with pytest.raises(InputError, match="shapes of its results"):
        module_text(export.program)


@pytest.mark.parametrize(
    ("old", "new", "detail"),
    [
        ("self.layers(x) * self.scale", "self.layers(x).detach() * self.scale + 0 * x", "the gradient of input 0"),
        ("'batch', 6, 9", "'batch', 6, 8", "falls back to PyTorch"),
    ],
)
def test_verification_finds_wrong_gradients_and_kernels_that_never_run(norm, monkeypatch, old, new, detail):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", "")  # which the gate sets
    setup = Setup(norm.export.plan.problem, norm.device, 0)
    assert detail in ModuleGate().run(setup, norm.text.replace(old, new), ModelResult(TrialResult())).verdict.detail

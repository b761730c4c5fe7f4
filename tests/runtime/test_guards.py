"""Whatever the trace read is guarded: off its guards a submission raises, and a module falls back."""

import copy
import functools
import gc
import math
import re
import warnings
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode

from autotune.codegen.module import module_text
from autotune.codegen.program import Program
from autotune.codegen.submission import submission_text
from autotune.errors import InputError
from autotune.frontend.problem.loaded import LoadedProblem
from autotune.frontend.problem.source import Problem
from tests.helpers.harness import Export, plan_of, problem_of, problem_text

MODEL = """
import dataclasses, enum, functools, types
import numpy, torch
from torch import nn
from torch.nn import functional as F

GAIN, OFFSET = 2.0, 0.25

class Kind(enum.Enum):
    PLAIN, DOUBLE = 1, 2

@dataclasses.dataclass
class Config:
    power: int = 2
    label: str = "unread"

def shifted(x, by=1):
    return x + by * OFFSET

class Block(nn.Module):
    sign = 1

    def __init__(self, config):
        super().__init__()
        self.config, self.bypass, self.extra, self.kind = config, False, None, Kind.PLAIN
        self.factors, self.options = [1.0, 3.0], types.SimpleNamespace(clip={"at": 9})
        self.scale, self.leak = numpy.sqrt(2.0), functools.partial(F.leaky_relu, negative_slope=0.5)

    @property
    def slope(self):
        return self.factors[1] * self.sign

    def forward(self, x):
        x = x if self.bypass else shifted(x) ** self.config.power * self.slope * self.kind.value
        x = x if self.extra is None else self.extra(x)
        return self.leak(x.clamp(max=self.options.clip["at"]) * self.scale + getattr(self, "lift", 0))

class Model(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, padding=1, bias=False)
        self.layers = nn.Sequential(nn.GELU(), Block(Config()))
        self.first, self.second = nn.PReLU(4), nn.PReLU(4)
        self.second.weight = self.first.weight
        self.activation, self.last, self.mode = activation, F.silu, "double"

    def scaled(self, x):
        return x * (GAIN if self.mode == "double" else 1)

    def forward(self, x):
        x = self.layers(self.conv(x))
        return self.last(self.scaled(self.activation(self.first(x) - self.second(-x))))

def get_inputs():
    return [torch.randn(2, 3, 6, 6)]

def get_init_inputs():
    return [lambda t: t - torch.sigmoid(t)]
"""


def setting(path, value):
    owner, _, name = path.rpartition(".")
    return lambda model: setattr(functools.reduce(getattr, filter(None, owner.split(".")), model), name, value)


def wrap_forward(model):
    inner = model.conv.forward
    model.conv.forward = functools.wraps(inner)(lambda x: inner(x) + 1)


def another_block(model):
    def forward(self, x):
        return -x

    model.layers[1].__class__ = type("Block", (type(model.layers[1]),), {"forward": forward})


EDITS = {  # what the message must name, and the edit
    "conv.bias": setting("conv", nn.Conv2d(3, 4, 3, padding=1)),
    "conv.padding_mode": setting("conv.padding_mode", "reflect"),
    "conv.stride": setting("conv.stride", (2, 2)),
    "conv.forward": wrap_forward,
    "layers.0 to be a GELU": setting("layers.0", nn.Tanh()),
    "layers.0.approximate": setting("layers.0.approximate", "tanh"),
    "layers._modules": lambda model: model.layers.append(nn.Tanh()),
    "1.forward": another_block,
    "1.bypass": setting("layers.1.bypass", True),
    "1.extra": setting("layers.1.extra", nn.Tanh()),
    "1.lift": setting("layers.1.lift", 3),
    "1.sign": setting("layers.1.sign", -1),
    "1.kind": lambda model: setattr(model.layers[1], "kind", type(model.layers[1].kind).DOUBLE),
    "1.scale": setting("layers.1.scale", 3.0),
    "1.factors": lambda model: model.layers[1].factors.reverse(),
    "config.power": setting("layers.1.config.power", 3),
    "options.clip": lambda model: model.layers[1].options.clip.update(at=0.5),
    "leak.keywords": setting("layers.1.leak", functools.partial(nn.functional.leaky_relu, negative_slope=0.1)),
    "self.mode": setting("mode", "single"),
    "self.activation": setting("activation", lambda t: torch.sigmoid(t) - t),
    "self.last": setting("last", nn.functional.relu),
    "self.scaled": setting("scaled", torch.neg),
    "second.weight to be self.first.weight": setting("second.weight", nn.Parameter(torch.arange(4.0))),
    "conv to be without hooks": lambda model: model.conv.register_forward_hook(lambda layer, x, y: y + 1),
    "first to be without hooks": lambda model: prune.l1_unstructured(model.first, "weight", 0.5),
    "self.conv to be without": lambda model: nn.utils.spectral_norm(model.conv),
    "conv to be a Conv2d": lambda model: parametrizations.weight_norm(model.conv),
}


class Both:
    """A problem's submission and module, beside its model."""

    def __init__(self, problem, device):
        self.export, self.module = Export(problem, device), {}
        exec(module_text(self.export.program), self.module)
        self.inputs = self.export.inputs

    def models(self, edit=lambda model: None):
        loaded, found = self.export.problem, []
        for kind in (loaded.namespace["Model"], self.export.model_class, self.module["ModelNew"]):
            found.append(model := loaded.construct(kind, 0))
            edit(model)
            model.to(loaded.device)
        return found


@pytest.fixture(scope="module")
def both(device):
    return Both(Problem(Path("guarded.py"), MODEL), device)


@pytest.fixture(autouse=True)
def strict():
    torch.compiler.reset()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("error", "ModelNew falls back")
        yield


def assert_loud(cause, model, submission, module, *inputs):
    with pytest.raises(ValueError, match=re.escape(cause)):
        submission(*inputs)
    with pytest.warns(UserWarning, match=re.escape(cause)):
        torch.testing.assert_close(module(*inputs), model(*inputs))


def assert_agree(model, *exports, inputs):
    wanted = model(*inputs)
    for export in exports:
        torch.testing.assert_close(export(*inputs), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("cause", EDITS)
def test_an_edit_after_a_call_is_named(both, cause):
    def call_and_edit(model):
        model(*both.inputs)
        torch.manual_seed(0)
        EDITS[cause](model)

    assert_loud(cause, *both.models(call_and_edit), *both.inputs)


@pytest.mark.parametrize(
    "edit",
    [
        setting("layers.1.config.label", "never read"),
        setting("conv", nn.Conv2d(3, 4, 3, padding=1, bias=False)),
        setting("activation", lambda value: value - torch.sigmoid(value)),
        lambda model: model.register_forward_hook(lambda layer, x, y: y + 1),
        lambda model: model.eval(),
    ],
    ids=["unread", "a like layer", "a like function", "a hook on the whole", "eval"],
)
def test_what_the_kernels_still_compute_is_taken(both, edit):
    model, submission, module = both.models(edit)
    assert_agree(model, submission, module, copy.deepcopy(submission), inputs=both.inputs)


def test_a_global_hook(both):
    models = both.models(lambda model: model(*both.inputs))
    with torch.nn.modules.module.register_module_forward_hook(lambda layer, x, y: y * 2):
        assert_loud("global hook", *models, *both.inputs)


def test_a_patched_class(both, monkeypatch):
    model, submission, module = both.models(lambda model: model(*both.inputs))
    monkeypatch.setattr(nn.GELU, "forward", functools.wraps(nn.GELU.forward)(lambda self, x: x))
    assert_loud("layers.0.forward", model, submission, module, *both.inputs)


@pytest.mark.parametrize(
    ("kind", "name", "value"), [(nn.Conv2d, "stride", (2, 2)), (nn.Conv2d.__base__, "bias", torch.ones(4))]
)
def test_a_property_that_hides_an_attribute(both, monkeypatch, kind, name, value):
    models = both.models(lambda model: model(*both.inputs))
    value = value.to(both.inputs[0].device) if torch.is_tensor(value) else value
    monkeypatch.setattr(kind, name, property(lambda self: value), raising=False)
    assert_loud(f"conv.{name}", *models, *both.inputs)


@pytest.mark.parametrize("name", ["gelu", "prelu"])
def test_a_patched_function(both, monkeypatch, name):
    models = both.models(lambda model: model(*both.inputs))
    monkeypatch.setattr(nn.functional, name, lambda x, *args, **kwargs: x * 2)
    assert_loud(name, *models, *both.inputs)


@pytest.mark.parametrize("name", ["GAIN", "OFFSET"])
def test_a_global_that_forward_reads(both, monkeypatch, name):
    for namespace in (both.export.problem.namespace, both.export.model_class.forward.__globals__, both.module):
        monkeypatch.setitem(namespace, name, 7.0)
    assert_loud(name, *both.models(), *both.inputs)


def test_torch_compile_takes_a_modules_guards_for_its_own(both):
    model, _, module = both.models()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_agree(model, compiled, inputs=both.inputs)
    for cause in ("config.power", "self.activation"):
        for each in (model, module):
            EDITS[cause](each)
        with warnings.catch_warnings(action="ignore"):
            assert_agree(model, compiled, inputs=both.inputs)


@pytest.mark.parametrize("calls_before", [0, 1])
def test_a_submission_under_torch_compile(device, calls_before):
    fresh = Both(Problem(Path("guarded.py"), MODEL), device)
    model, submission, _ = fresh.models()
    compiled = torch.compile(submission, backend="eager")
    assert_agree(model, *[submission] * calls_before, compiled, compiled, inputs=fresh.inputs)
    EDITS["config.power"](submission)
    with pytest.raises(ValueError, match="config.power"):
        compiled(*fresh.inputs)


def test_a_compiled_submission_learns_its_layouts(device):
    export = Export(problem_of("x.t().tanh()", "torch.randn(4, 8)"), device)
    [x] = export.inputs
    found, wanted = torch.compile(export.ours, backend="eager")(x), export.model(x)
    torch.testing.assert_close(found, wanted, check_stride=True)


def under(context):
    def call(model, x):
        with context():
            return model(x)

    return call


def with_tangent(model, x):
    with forward_ad.dual_level():
        return model(forward_ad.make_dual(x, x))


@pytest.mark.parametrize(
    ("cause", "call"),
    [
        ("autocast", lambda model, x: under(lambda: torch.autocast(x.device.type, torch.bfloat16))(model, x)),
        ("forward-mode", with_tangent),
        ("torch.func", lambda model, x: torch.vmap(model)(x[None])),
        ("jit.trace", lambda model, x: torch.jit.trace(model, x)),
        ("make_fx", lambda model, x: make_fx(model)(x)),
        ("make_fx", lambda model, x: make_fx(model, pre_dispatch=True)(x)),
        ("dispatch modes", under(lambda: FlopCounterMode(display=False))),
        ("not Tagged", lambda model, x: model(x.as_subclass(type("Tagged", (torch.Tensor,), {})))),
    ],
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_submission_refuses_what_would_leave_its_kernels_out(both, cause, call):
    with pytest.raises(ValueError, match=cause):
        call(both.models()[1], *both.inputs)


@pytest.mark.parametrize("tracer", [torch.jit.trace, lambda model, x: make_fx(model)(x)], ids=["jit", "make_fx"])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_traced_module_is_right(device, tracer):
    both = Both(Problem(Path("guarded.py"), MODEL), device)  # which no call has passed yet
    model, _, module = both.models()
    [x] = both.inputs
    with warnings.catch_warnings(action="ignore"):
        traced = tracer(module, x)
    assert_agree(model, traced, inputs=[torch.randn_like(x)])


def test_a_value_that_the_constructor_draws(device):
    layers = "self.inner = nn.Identity(); self.inner.shift = int(torch.randint(1, 999, (), device='cpu'))"
    both = Both(problem_of("x.tanh() + self.inner.shift", "torch.randn(4, 8)", layers), device)
    assert_agree(*both.models(), inputs=both.inputs)
    loaded = both.export.problem
    kinds = loaded.namespace["Model"], both.export.model_class, both.module["ModelNew"]
    assert_loud("inner.shift", *(loaded.construct(kind, 1) for kind in kinds), *both.inputs)


def test_a_constant_tensor_on_the_model(device):
    both = Both(
        problem_of("x * self.k.to(x.device)", "torch.randn(4, 2)", "self.k = torch.ones(2, device='cpu')"), device
    )
    assert_agree(*both.models(), inputs=both.inputs)
    assert_loud("self.k", *both.models(lambda model: model.k.mul_(3)), *both.inputs)


@pytest.mark.parametrize(
    ("question", "cause", "call"),
    [
        ("torch.is_grad_enabled()", "is_grad_enabled", under(torch.enable_grad)),
        ("x.requires_grad", "no gradient", lambda model, x: model(x.clone().requires_grad_())),
        ("x.stride(1) != 1", "strides", lambda model, x: model(x.t().contiguous().t())),
    ],
)
def test_what_forward_asks_of_the_process_and_of_its_inputs(device, question, cause, call):
    both = Both(problem_of(f"x.tanh() * (2 if {question} else 1)", "torch.randn(4, 8)"), device)
    assert_agree(*both.models(), inputs=both.inputs)
    assert_loud(cause, *(functools.partial(call, model) for model in both.models()), *both.inputs)


@pytest.mark.parametrize(
    ("statement", "layers", "state"),
    [
        ("self.step += 1", "self.step = 0", "changes self.step"),
        ("self.inner.seen.append(x)", "self.inner = nn.Identity(); self.inner.seen = []", r"self.inner.seen\[0\]"),
        ("self.was_called = True", "", "changes self.was_called"),
        ("type(self).calls += 1", "type(self).calls = 0", "changes Model.calls"),
        ("global calls; calls += 1", "global calls; calls = 0", "the global calls"),
        ("self.past = torch.cat([self.past, x])", "self.past = torch.zeros(0, 8)", "self.past another shape"),
        ("random.random() < 0.01", "global random; import random", "`random`"),
        ("numpy.random.rand()", "global numpy; import numpy", "`numpy.random`"),
        ("self.rng.random()", "import random; self.rng = random.Random(0)", "Random.random"),
        ("self.rng.normal()", "import numpy; self.rng = numpy.random.default_rng(0)", "changes self.rng"),
        ("next(self.steps)", "self.steps = iter(range(9))", "iterator self.steps"),
        ("time.time()", "global time; import time", "from time"),
    ],
)
def test_a_forward_that_changes_python_state_is_refused_with_its_name(statement, layers, state):
    with pytest.raises(InputError, match=state):
        plan_of(problem_of(f"{statement}\nreturn x.tanh()", "torch.randn(4, 8)", layers))


def test_tensors_that_forward_assigns_are_assigned_by_its_exports(device):
    layers = "self.inner = nn.utils.weight_norm(nn.Linear(8, 8)); self.inner.register_buffer('mean', torch.zeros(8))"
    forward = (
        "before = self.inner.mean\nself.inner.mean = 0.5 * before + x.mean(0)\nself.last = self.inner(x) - before\n"
        "return before, self.last.tanh()"
    )
    both = Both(problem_of(forward, "torch.randn(4, 8)", layers), device)
    model, *exports = both.models()
    for batch in (4, 1, 3):
        assert_agree(model, *exports, inputs=[torch.randn(batch, 8, device=device)])
        for export in exports:
            torch.testing.assert_close(
                (export.last, export.inner.mean), (model.last, model.inner.mean), atol=1e-4, rtol=1e-4
            )


def test_nan_is_a_value_like_any_other(device):
    both = Both(problem_of("x.nan_to_num(1) * (self.k != self.k)", "torch.randn(4, 8)", "self.k = math.nan"), device)
    assert_agree(*both.models(), inputs=both.inputs)
    assert_loud("self.k", *both.models(setting("k", math.inf)), *both.inputs)


def test_a_closure_that_a_library_made_is_told_from_its_siblings(device):
    both = Both(problem_of("self.pool(x, 2).tanh()", "torch.randn(2, 3, 8, 8)", "self.pool = F.max_pool2d"), device)
    assert_agree(*both.models(), inputs=both.inputs)
    assert_loud("self.pool", *both.models(setting("pool", nn.functional.adaptive_max_pool2d)), *both.inputs)


SETTINGS = """
import contextvars, enum, types, torch

class Settings:
    gain = 2

    @staticmethod
    def shift():
        return 1

class Options(dict): ...

class Mode(enum.Enum):
    PLAIN = 1

Kernel = types.SimpleNamespace(gain=2)
LEVEL = contextvars.ContextVar("level", default=2)

class Base(torch.nn.Module):
    def forward(self, x):
        return x * 2

class Derived(Base):
    def forward(self, x):
        return super().forward(x) + 1

class Shifted(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + 1
"""


def without_kernels(forward, layers="", inputs="torch.randn(4, 8)", parameters="x"):
    """The model, the submission and the module, each with its globals, and then the inputs."""
    method = "def scaled(self, x): return x * Kernel.gain\n    def forward"
    text = problem_text(forward, inputs, layers, parameters).replace("def forward", method)
    problem = Problem(Path("p.py"), SETTINGS + text)
    program, loaded = Program(plan_of(problem), [], "cpu"), LoadedProblem(problem, torch.device("cpu"))
    found = [(loaded.model(), loaded.namespace)]
    for write in (submission_text, module_text):
        exec(write(program), namespace := {})
        found.append((loaded.construct(namespace["ModelNew"], 0), namespace))
    return found, loaded.inputs()


@pytest.mark.parametrize(
    ("factor", "edit", "cause"),
    [
        ("Settings.gain", "Settings.gain = 3", "Settings.gain"),
        ("Settings.shift()", "Settings.shift = lambda: 5", "Settings.shift"),
        ("type(self).k", "type(self).k = 3", "self.k"),
        ("vars(self.f).get('lift', 1)", "self.f.lift = 3", "f.lift"),
        ("self.options.level", "self.options.level = 3", "options.level"),
        ("self.f.weight.scale", "self.f.weight.scale = 3", "weight.scale"),
        ("(1 + self.f.weight.requires_grad)", "self.requires_grad_(False)", "weight.requires_grad"),
        ("(1 + self.f.weight.is_contiguous())", "self.f.weight.data = self.f.weight.data.t()", "weight.stride()"),
        ("getattr(self.f.weight, 'lift', 1)", "self.f.weight.lift = 3", "weight to have no lift"),
        ("getattr(self.options, 'lift', 1)", "self.options.lift = 3", "options to have no lift"),
        ("getattr(Settings, 'lift', 1)", "Settings.lift = 3", "Settings.lift"),
        ("LEVEL.get()", "LEVEL.set(3)", "the global LEVEL"),
        ("self.derived(x)", "Base.forward = lambda self, x: x", "derived.Base.forward"),
        (
            "(1 + isinstance(self.f.bias, nn.Parameter))",
            "self.f.register_buffer('bias', self.f._parameters.pop('bias').data)",
            "bias to be a Parameter",
        ),
    ],
)
def test_what_is_read_of_classes_tensors_and_containers(factor, edit, cause):
    layers = "self.f, self.options = nn.Linear(2, 2), Options(by=Settings.gain)"
    layers += "; self.f.weight.scale = self.options.level = type(self).k = 2; self.derived = Derived()"
    found, inputs = without_kernels(f"x * {factor}", layers)
    models = [model for model, _ in found]
    assert_agree(*models, inputs=inputs)
    for model, namespace in found:
        exec(edit, namespace, {"self": model})
    assert_loud(cause, *models, *inputs)


@pytest.mark.parametrize(
    ("forward", "patched", "value"),
    [
        ("torch.tanh(x)", "torch.tanh", torch.neg),
        ("F.relu(x)", "torch.relu", torch.neg),
        ("x.tanh()", "torch.Tensor.tanh", torch.Tensor.neg),
        ("x / 2", "torch.Tensor.__truediv__", torch.Tensor.mul),
        ("torch.linalg.vector_norm(x)", "torch.linalg.vector_norm", torch.sum),
        ("x * math.sqrt(2)", "math.sqrt", abs),
        ("x * math.tau", "math.tau", 6.0),
        ("import string\nreturn x * len(string.octdigits)", "string.octdigits", "0"),
        ("nn.Linear.forward(self.f, x)", "torch.nn.Linear.forward", lambda self, x: x),
    ],
)
def test_what_forward_takes_from_a_library(forward, patched, value):
    found, inputs = without_kernels(forward, "self.f = nn.Linear(8, 8)")
    models = [model for model, _ in found]
    assert_agree(*models, inputs=inputs)
    with mock.patch(patched, value):
        assert_loud(patched, *models, *inputs)
    assert_agree(*models, inputs=inputs)


def test_a_librarys_method_that_super_finds(monkeypatch):
    found, inputs = without_kernels("self.f(x)", "self.f = Shifted(8, 8)")
    models = [model for model, _ in found]
    assert_agree(*models, inputs=inputs)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x)
    assert_loud("Linear.forward", *models, *inputs)


def test_an_attribute_that_an_input_lacked():
    found, [x] = without_kernels("x * getattr(x, 'gain', 1)")
    models = [model for model, _ in found]
    assert_agree(*models, inputs=[x])
    x.gain = 3
    assert_loud("x to have no gain", *models, x)


@pytest.mark.parametrize(("forward", "counts"), [("x + torch.arange(8) / 3", True), ("x + (x > 0).float()", False)])
def test_the_default_dtype_counts_where_it_chose_a_type(forward, counts):
    found, inputs = without_kernels(forward)
    models = [model for model, _ in found]
    assert_agree(*models, inputs=inputs)
    torch.set_default_dtype(torch.float64)
    try:
        assert_loud("get_default_dtype", *models, *inputs) if counts else assert_agree(*models, inputs=inputs)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_weight_of_another_shape_is_refused_by_the_kernel_that_takes_it(both):
    def call_and_edit(model):
        model(*both.inputs)
        model.conv.weight = nn.Parameter(torch.ones(4, 3, 1, 1))

    model, submission, module = both.models(call_and_edit)
    assert_loud("shape (4, 3, 3, 3)", model, submission, module, *both.inputs)


def test_weights_whose_paths_differ_only_in_a_dot(device):
    layers = "self.f, self.f_weight = nn.Linear(8, 8), nn.Parameter(torch.randn(8))"
    both = Both(problem_of("self.f(x) * self.f_weight", "torch.randn(4, 8)", layers), device)
    for _ in range(2):
        assert_agree(*both.models(), inputs=both.inputs)


def test_an_integer_input_is_not_a_float():
    found, [x, _] = without_kernels("x * k", inputs="torch.ones(4, 8).long(), 2", parameters="x, k")
    assert_loud("k ", *(model for model, _ in found), x, 2.0)


def test_a_method_may_read_a_global_object_and_names_may_be_the_runtimes():
    forward = "self.scaled(x) * (self.mode is Mode.PLAIN)"
    found, inputs = without_kernels(forward, "self.mode = Mode.PLAIN", "torch.randn(4, 8), torch.ones(4, 2)", "x, _")
    models = [model for model, _ in found]
    assert_agree(*models, inputs=inputs)
    for _, namespace in found:
        namespace.get("Kernel_of_model", namespace["Kernel"]).gain = 3
    assert_loud(".gain to be 2", *models, *inputs)


def test_a_module_refuses_a_view_of_a_tensor_that_it_writes_to():
    found, [x, _] = without_kernels("x.add_(1)\nreturn y * 2", "", "torch.ones(4, 8), torch.ones(4, 8)", "x, y")
    module, _ = found[2]
    assert module(*torch.ones(2, 4, 8)).unique().tolist() == [2] and module(x, x).unique().tolist() == [4]
    with pytest.raises(ValueError, match="overlap"):
        module(x, x[:])


def test_there_is_no_module_of_a_model_that_reshapes_its_input_in_place():
    with pytest.raises(InputError, match="cannot reshape x in place"):
        without_kernels("x.unsqueeze_(1).exp()")


def test_a_forward_that_asks_whether_its_inputs_are_one_tensor():
    found, [x, y] = without_kernels("x * 2 if x is y else x - y", "", "torch.randn(4, 8), torch.randn(4, 8)", "x, y")
    models = [model for model, _ in found]
    assert_agree(*models, inputs=[x, y])
    assert_loud("two tensors", *models, x, x)


def test_a_flag_of_a_backend_that_forward_reads():
    found, inputs = without_kernels("x * (1 + torch.backends.cudnn.benchmark)")
    models = [model for model, _ in found]
    assert_agree(*models, inputs=inputs)
    torch.backends.cudnn.benchmark = True
    try:
        assert_loud("cudnn_benchmark", *models, *inputs)
    finally:
        torch.backends.cudnn.benchmark = False


def test_a_model_that_has_passed_is_checked_the_quick_way_and_is_not_kept_alive(both, monkeypatch):
    submission = both.models()[1]
    submission(*both.inputs)
    guard = type(submission).forward.__globals__["GUARDS"]
    monkeypatch.setattr(guard, "_miss", lambda *_: pytest.fail("the guards were walked again"))
    both.models()[1](*both.inputs)
    weight = weakref.ref(submission.conv.weight)
    del submission
    gc.collect()
    assert weight() is None

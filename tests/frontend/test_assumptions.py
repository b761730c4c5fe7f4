"""Whatever forward reads, of the model, its inputs, a library or the process, becomes a guard."""

import functools
import math
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from autotune.codegen.module import module_text
from autotune.codegen.program import Program
from autotune.codegen.submission import submission_text
from autotune.errors import InputError
from autotune.frontend.problem.loaded import LoadedProblem
from autotune.frontend.problem.source import Problem
from tests.helpers.exports import Both, assert_agree, assert_loud, setting, under
from tests.helpers.exports import strict as strict
from tests.helpers.harness import plan_of, problem_of, problem_text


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


@pytest.mark.slow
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

"""One model under edits and tracers: off its guards a submission raises, and a module falls back."""

import copy
import functools
import gc
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._trace import trace as jit_trace  # from 2.16 on, it has no public name
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode

from autotune.frontend.problem.source import Problem
from tests.helpers.exports import Both, assert_agree, assert_loud, setting, under
from tests.helpers.exports import strict as strict
from tests.helpers.harness import Export, problem_of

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


@pytest.fixture(scope="module")
def both(device):
    return Both(Problem(Path("guarded.py"), MODEL), device)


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


@pytest.mark.slow
def test_torch_compile_takes_a_modules_guards_for_its_own(both):
    model, _, module = both.models()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_agree(model, compiled, inputs=both.inputs)
    for cause in ("config.power", "self.activation"):
        for each in (model, module):
            EDITS[cause](each)
        with warnings.catch_warnings(action="ignore"):
            assert_agree(model, compiled, inputs=both.inputs)


@pytest.mark.slow
@pytest.mark.parametrize("calls_before", [0, 1])
def test_a_submission_under_torch_compile(device, calls_before):
    fresh = Both(Problem(Path("guarded.py"), MODEL), device)
    model, submission, _ = fresh.models()
    compiled = torch.compile(submission, backend="eager")
    assert_agree(model, *[submission] * calls_before, compiled, compiled, inputs=fresh.inputs)
    EDITS["config.power"](submission)
    with pytest.raises(ValueError, match="config.power"):
        compiled(*fresh.inputs)


@pytest.mark.slow
def test_a_compiled_submission_learns_its_layouts(device):
    export = Export(problem_of("x.t().tanh()", "torch.randn(4, 8)"), device)
    [x] = export.inputs
    found, wanted = torch.compile(export.ours, backend="eager")(x), export.model(x)
    torch.testing.assert_close(found, wanted, check_stride=True)


def with_tangent(model, x):
    with forward_ad.dual_level():
        return model(forward_ad.make_dual(x, x))


@pytest.mark.parametrize(
    ("cause", "call"),
    [
        ("autocast", lambda model, x: under(lambda: torch.autocast(x.device.type, torch.bfloat16))(model, x)),
        ("forward-mode", with_tangent),
        ("torch.func", lambda model, x: torch.vmap(model)(x[None])),
        ("jit.trace", lambda model, x: jit_trace(model, x)),
        ("make_fx", lambda model, x: make_fx(model)(x)),
        ("make_fx", lambda model, x: make_fx(model, pre_dispatch=True)(x)),
        ("dispatch modes", under(lambda: FlopCounterMode(display=False))),
        ("not Tagged", lambda model, x: model(x.as_subclass(type("Tagged", (torch.Tensor,), {})))),
    ],
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_submission_refuses_what_would_leave_its_kernels_out(both, cause, call):
    submission = both.models()[1]
    for _ in range(4):  # so that it remembers these inputs
        submission(*both.inputs)
    with pytest.raises(ValueError, match=cause):
        call(submission, *both.inputs)


@pytest.mark.parametrize("tracer", [jit_trace, lambda model, x: make_fx(model)(x)], ids=["jit", "make_fx"])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_traced_module_is_right(device, tracer):
    both = Both(Problem(Path("guarded.py"), MODEL), device)  # which no call has passed yet
    model, _, module = both.models()
    [x] = both.inputs
    with warnings.catch_warnings(action="ignore"):
        traced = tracer(module, x)
    assert_agree(model, traced, inputs=[torch.randn_like(x)])


def test_a_weight_of_another_shape_is_refused_by_the_kernel_that_takes_it(both):
    def call_and_edit(model):
        model(*both.inputs)
        model.conv.weight = nn.Parameter(torch.ones(4, 3, 1, 1))

    model, submission, module = both.models(call_and_edit)
    assert_loud("shape (4, 3, 3, 3)", model, submission, module, *both.inputs)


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

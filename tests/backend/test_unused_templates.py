"""A template that takes no layer's place in a live model is told of, by a warning or an error."""

import pytest
import torch
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed

from autotune.backend.segment import Segment
from autotune.errors import InputError
from autotune.frontend.live import plan as live_plan
from docs.examples.add_rms_norm import AddRMSNorm
from tests.helpers.layer_templates import SCALE, SOURCE, Net, Scale, Scaled, compiled, written


@pytest.fixture(autouse=True)
def without_built_in_kernels(monkeypatch):
    monkeypatch.setattr(live_plan, "families", dict)


@pytest.fixture
def file(tmp_path):
    return written(tmp_path)


@torch.library.custom_op("template_tests::log", mutates_args=())
def log(x: torch.Tensor) -> None:
    """It has no result, so only its effect would be lost."""


log.register_fake(lambda x: None)


def test_a_layer_inside_an_operator_that_pytorch_runs_warns(file, plans):
    norm, x = AddRMSNorm(40), torch.randn(3, 40)
    with pytest.warns(UserWarning, match="AddRMSNorm is called inside cond"), torch.no_grad():
        compiled(lambda x, flag: torch.cond(flag, lambda: norm(x, -x)[0], lambda: -x), file)(x, torch.tensor(True))


@pytest.mark.parametrize("change", [lambda x, y: x.t_(), lambda x, y: y.detach_()], ids=["t_", "detach_"])
def test_a_layer_whose_tensors_later_change_in_place_warns(file, plans, change):
    def model(x):
        y, _ = norm(wide := x.sort()[0], x)
        return y.sort()[0], change(wide, y)

    norm = AddRMSNorm(40)
    with pytest.warns(UserWarning, match="AddRMSNorm has an argument or a result that the model later reshapes"):
        compiled(model, file)(torch.randn(3, 40))


def test_a_path_that_reads_a_layers_weights_and_never_calls_it_warns(file, plans):
    model = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    with pytest.warns(UserWarning, match="weights of model.norm1 are read without a call of Layer"), torch.no_grad():
        compiled(model, file, nn.LayerNorm)(torch.randn(2, 3, 8))


def test_unmet_constraints_warn_while_dynamo_compiles_and_so_in_every_process(file, monkeypatch):
    monkeypatch.setattr(Segment, "_first_call", lambda self, arguments: self._in_pytorch(arguments))
    file.write_text(SCALE)
    with pytest.warns(UserWarning, match="no configuration meets the constraints"), torch.no_grad():
        compiled(Scaled(), file, Scale)(torch.randn(7, 8))


def test_a_template_for_a_layer_that_the_model_lacks_is_an_error(file):
    with pytest.raises(
        BackendCompilerFailed, match="norm.cu is for AddRmsNorm, but the model's layers are: AddRMSNorm, Net"
    ):
        compiled(Net(), file, "AddRmsNorm")(torch.randn(3, 40))


def test_a_template_that_no_graph_meets_warns(file):
    with pytest.warns(UserWarning, match="norm.cu has replaced nothing"):
        compiled(lambda x: x.sort()[0], file)(torch.randn(3))


@pytest.mark.parametrize(
    ("body", "obstacle"),
    [
        (lambda x: x.add_(1).sort()[0], "writes to an argument"),
        (lambda x: torch.rand_like(x), "draws random numbers"),
        (lambda x: [torch.ops.template_tests.log(x), x.sort()[0]][1], "calls template_tests.log"),
        (lambda x: x.t(), "returns a view"),
        (lambda x: x.sort()[0], "has None for residual"),
        (lambda x: [x.sort(), torch._dynamo.graph_break(), x.sort()[0]][2], "is not whole in one graph"),
    ],
)
@pytest.mark.slow
def test_a_layer_that_no_template_can_replace_warns(file, plans, body, obstacle):
    class Odd(nn.Module):
        def forward(self, x, residual=None if "None" in obstacle else 1):
            return body(x.sort()[0] if "whole" in obstacle else x)

    with pytest.warns(UserWarning, match=f"norm.cu is not used where Odd {obstacle}"):
        compiled(nn.Sequential(Odd()), file, Odd)(torch.randn(3, 2))


@pytest.mark.parametrize(
    "templates", [{Net(): "a.cu"}, {Net: 3}, {Net: {"file": "a.cu"}}, {Net: {"path": "a.cu", "knobs": {"A": 1}}}]
)
def test_a_bad_option_is_told_its_form(templates):
    with pytest.raises(BackendCompilerFailed, match="maps a layer's class or its name to a file"):
        torch.compile(lambda x: -x, backend="autotune", options={"templates": templates})(torch.ones(1))


@pytest.mark.slow
def test_a_mistake_in_the_head_names_its_line_and_what_the_layer_has(file):
    file.write_text(SOURCE.replace('"eps"]', '"epsilon"]'))
    with pytest.raises(InputError, match="norm.cu:6: epsilon is not known here. Known are: .*eps"), torch.no_grad():
        compiled(Net(), file)(torch.randn(3, 40))

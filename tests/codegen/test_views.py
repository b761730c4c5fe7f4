"""Results share memory as the model's do, so that a later write reaches the same tensors."""

import warnings

import pytest
import torch

from autotune.errors import InputError
from tests.helpers.exports import Both
from tests.helpers.harness import problem_of

LAYERS = "self.f = nn.Linear(8, 8); self.register_buffer('total', torch.zeros(8))"


def models_of(forward, device):
    return Both(problem_of(f"y = x.tanh() * self.f.bias\n{forward}", "torch.randn(4, 8)", LAYERS), device).models()


def after_writes(model, call, x):
    """Every tensor in reach, once each result has been written to."""
    results = call(x := x.clone())
    for number, result in enumerate(results):
        result.add_(10**number)
    return x, results, model.total, getattr(model, "last", None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "forward",
    [
        "return y, x",
        "return y, x.relu_()",
        "return y, x[:, 2:].t(), x.view_as(y), x.clone()",
        "return y, y, y.clone()",
        "return y[1:, -1], y, y.chunk(2, 1)[1]",
        "return y[:, :3], y[:, 3:-1], y[:, -1]",
        "return y.split(4, 1)",
        "return y[:, ::2], y[:, 1::2]",
        "return y, x.tanh(), x.tanh(), torch.tensor(1.0, device=x.device), torch.tensor(1.0, device=x.device)",
        "self.total.add_(y.sum(0))\nreturn self.total, self.total[:2]",
        "self.last = y\nreturn y.flatten(), x[0]",
    ],
)
@pytest.mark.filterwarnings("error:ModelNew falls back")
@torch.no_grad()
def test_a_write_to_a_result_reaches_what_it_does_in_the_model(forward, device):
    torch.compiler.reset()
    model, submission, module = models_of(forward, device)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for batch, call in ((4, module), (3, compiled)):
        x = torch.randn(batch, 8, device=device)
        wanted = after_writes(model, model, x)
        torch.testing.assert_close(after_writes(submission, submission, x), wanted, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(after_writes(module, call, x), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("pieces", ["y[:2], y[-2:]", "y[2], y[-1]", "y[::2], y[-1::2]", "y[:2], y[y.shape[0] // 2 :]"])
@pytest.mark.parametrize("is_compiled", [False, True])
@torch.no_grad()
def test_pieces_that_overlap_only_at_some_sizes(pieces, is_compiled, device):
    torch.compiler.reset()
    model, _, module = models_of(f"return {pieces}", device)
    call = torch.compile(module, fullgraph=True, backend="aot_eager") if is_compiled else module

    def compare(batch):
        x = torch.randn(batch, 8, device=device)
        torch.testing.assert_close(after_writes(module, call, x), after_writes(model, model, x), atol=1e-4, rtol=1e-4)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "ModelNew falls back")
        compare(4)
        compare(6)
    with pytest.warns(UserWarning, match="sizes that meet the conditions"):
        compare(3)


def test_gradients_go_through_shared_results(device):
    model, _, module = models_of("return y[:, :2], y, x.t(), y.detach(), self.f.bias[:3]", device)
    x, gradients = torch.randn(4, 8, device=device, requires_grad=True), []
    for each in (model, module):
        loss = sum(result.square().sum() for result in each(x))
        gradients.append(torch.autograd.grad(loss, [x, each.f.bias]))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("forward", ["return y[:, :5], y[:, 4:]", "return y[0], y[:, 0]", "return y.t(), y.flatten()"])
def test_there_is_no_module_of_overlapping_views_of_a_tensor_that_is_not_returned(forward):
    with pytest.raises(InputError, match="views of mul that may overlap"):
        models_of(forward, "cpu")

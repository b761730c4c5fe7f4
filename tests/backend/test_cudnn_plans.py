"""Attention's backward where it stays cuDNN's, whose plans PyTorch keeps without regard to the tangent's layout."""

import pytest
import torch

from autotune.runtime import attention
from tests.backend.test_problem_passes import Module
from tests.helpers.cudnn import cudnn_on_host
from tests.helpers.harness import problem_of
from tests.helpers.training import default_kernels

pytestmark = pytest.mark.slow

BY_HEAD, BY_ROW = (0, 1, 2, 3), (0, 2, 1, 3)


@pytest.fixture(autouse=True)
def cudnn(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(attention, "PLANS_KNOW_TANGENTS", False)
    with cudnn_on_host():
        yield


def attend(q, k, v, dropout=0.25):
    """Dropout leaves the backward to cuDNN."""
    return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, dropout, True)[0]


def operands(device, rows):
    """Each test has its own number of rows, as a GPU's plans outlive it."""
    return [torch.randn(2, rows, 2, 16, device=device).bfloat16().transpose(1, 2).requires_grad_() for _ in "qkv"]


def gradients(model, inputs, order):
    torch.manual_seed(1)
    out = model(*inputs)
    tangent = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).to(out)
    return torch.autograd.grad(out, inputs, tangent.permute(order).contiguous().permute(order))


def compiled_gradients(model, inputs, order):
    with default_kernels(lambda plan: None):
        return gradients(torch.compile(model, backend="autotune", dynamic=False), inputs, order)


def assert_agree(found, wanted):
    for got, expected in zip(found, wanted, strict=True):
        assert (got - expected).float().norm() < 0.02 * expected.float().norm()


def test_eager_reads_a_second_tangent_in_the_layout_of_the_first(device):
    if attention.PLANS_KNOW_TANGENTS:
        pytest.skip("this torch does not")
    inputs = operands(device, 24)
    first, second = (gradients(attend, inputs, order) for order in (BY_HEAD, BY_ROW))
    assert (first[2] - second[2]).float().norm() > 0.3 * first[2].float().norm()


def test_a_compiled_step_does_not_meet_eagers_plan(device):
    inputs = operands(device, 32)
    wanted = gradients(attend, inputs, BY_HEAD)
    assert_agree(compiled_gradients(attend, inputs, BY_HEAD), wanted)


def test_a_compiled_step_leaves_no_plan_for_eager_to_meet(device):
    inputs = operands(device, 40)
    found = compiled_gradients(attend, inputs, BY_HEAD)
    assert_agree(found, gradients(attend, inputs, BY_HEAD))


def test_the_gate_leaves_none_on_the_thread_of_the_backward(device):
    inputs = operands(device, 48)
    with torch.autograd.set_multithreading_enabled(False):
        found = compiled_gradients(attend, inputs, BY_ROW)
        assert_agree(found, gradients(attend, inputs, BY_ROW))


def test_two_graphs_with_one_attention_and_tangents_in_two_layouts(device):
    inputs = operands(device, 56)
    wanted = gradients(attend, inputs, BY_HEAD)
    for model in (attend, lambda *given: attend(*given).contiguous()):
        assert_agree(compiled_gradients(model, inputs, BY_HEAD), wanted)


def test_a_branch_of_cond(device):
    def model(q, k, v):
        return torch.cond(q.abs().sum() > 0, lambda: attend(q, k, v, 0.0), lambda: attend(k, q, v, 0.0))

    inputs = operands(device, 72)
    wanted = gradients(lambda *given: attend(*given, 0.0), inputs, BY_HEAD)
    assert_agree(compiled_gradients(model, inputs, BY_HEAD), wanted)


def test_the_backward_of_a_module_export(device):
    forward = "torch.ops.aten._scaled_dot_product_cudnn_attention(*[x.tanh().transpose(1, 2)] * 3, None, True, 0.25)[0]"
    module = Module(problem_of(forward, "torch.randn(2, 80, 2, 16).bfloat16()"), device)
    inputs = [torch.randn(2, 80, 2, 16, device=device).bfloat16().requires_grad_()]
    wanted = gradients(module.theirs, inputs, BY_HEAD)
    assert_agree(gradients(module.ours, inputs, BY_HEAD), wanted)
    assert "= backward_by_cudnn(" in module.text


@pytest.mark.parametrize("order", [BY_HEAD, BY_ROW, (2, 0, 1, 3)])
@pytest.mark.parametrize("shape", [(2, 3, 64, 16), (1, 1, 64, 16)])
def test_the_gradients_keep_their_operands_layouts(device, shape, order):
    inputs = [torch.empty_permuted(shape, order, device=device).normal_().bfloat16().requires_grad_() for _ in "qkv"]
    out, log_sum_exp, _, _, *sizes, seed, offset, _ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        *inputs, None, True
    )
    exact = [each.detach().float().requires_grad_() for each in inputs]
    for tangent in (torch.randn_like(out), torch.randn(*shape[:3], 32).to(out)[..., :16], out[:1, :1].expand(shape)):
        with torch.no_grad():
            found = attention.backward_by_cudnn(
                tangent, *inputs, out, log_sum_exp, seed, offset, None, None, None, *sizes, 0.0, False
            )
        reference = torch.nn.functional.scaled_dot_product_attention(*exact)
        assert_agree(found, torch.autograd.grad(reference, exact, tangent.float()))
        assert all(each.permute(order).is_contiguous() for each in found)

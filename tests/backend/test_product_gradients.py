"""The products of a training step in half precision."""

import pytest
import torch
from torch.nn import functional as F

from tests.helpers.training import agreeing_step, planned_step


def exact(*shape, device="cpu", dtype=torch.bfloat16):
    return (torch.randint(-8, 9, shape, device=device) / 8).to(dtype).requires_grad_()


def products(plan):
    return [stage for stage in plan.tuned.stages if stage.template == "matmul"]


def gated(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def test_a_gated_layer_is_nine_products_and_saves_two_of_their_results():
    step = planned_step(gated, exact(2, 20, 64), exact(72, 64), exact(72, 64), exact(1024, 72))
    assert [len(stage.outputs) for stage in step.forward.tuned.stages] == [1, 2, 1]
    assert [len(stage.outputs) for stage in step.backward.tuned.stages] == [3, 1, 1, 1, 1, 1]
    assert all(products(plan) == plan.tuned.stages and not plan.library_ops for plan in (step.forward, step.backward))
    assert sum(value.shape[-2:] in ((20, 72), (40, 72)) for value in step.forward.tuned.graph.outputs) == 2


@pytest.mark.slow
def test_a_gated_layers_gradients_are_eagers(device):
    shapes = (2, 20, 64), (72, 64), (72, 64), (1024, 72)
    step = agreeing_step(gated, *(exact(*shape, device=device) for shape in shapes), tolerance=2**-6)
    assert products(step.forward) and products(step.backward)


def test_autocasts_gradients_leave_their_products_in_float32():
    def layer(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            return F.linear(x, weight)

    plan = planned_step(layer, exact(40, 64, dtype=torch.float32), exact(72, 64, dtype=torch.float32)).backward
    assert [stage.output.dtype for stage in products(plan)] == ["float32"] * 2


@pytest.mark.slow
def test_both_products_read_one_padded_copy_of_an_odd_gradient(device):
    step = agreeing_step(F.linear, exact(2, 20, 24, device=device), exact(301, 24, device=device), tolerance=2**-7)
    assert [stage.inputs["left"].shape for stage in products(step.backward)] == [(2, 20, 320)] * 2

"""How a table of parts names a live model's layers and shapes."""

import functools

import torch
from torch import nn

from autotune.fusion.parts import parts_of
from tests.helpers.harness import plan_of, problem_of
from tests.helpers.library import normalised
from tests.helpers.training import planned_step


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return normalised(self.layer(x)).cumsum(0)


def decorated(forward):
    @functools.wraps(forward)
    def wrapper(*args, **kwargs):
        return forward(*args, **kwargs)

    return wrapper


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    @decorated
    def forward(self, x):
        return self.block(x)


@torch.no_grad()
def test_a_decorator_and_a_librarys_global_module_leave_no_trace_in_a_path():
    parts = parts_of(planned_step(Model(), torch.randn(4, 8)).forward.tuned)
    assert {path for part in parts for path in part.modules} == {"block", "block.layer"}


def test_a_size_that_is_a_sum_is_in_brackets():
    [part] = parts_of(plan_of(problem_of("x[1:].tanh()", "torch.rand(5, 8)")).tuned)
    assert part.shape == "(batch - 1) x 8"

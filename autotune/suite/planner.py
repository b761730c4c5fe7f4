"""A planner that serves one problem after another, in a child process."""

import os
from pathlib import Path

from autotune.frontend.plan import Plan
from autotune.frontend.planner import Planner
from autotune.frontend.problem.source import Problem

_SMALLEST_PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return -x

get_inputs = lambda: [torch.rand(2, 2)]
get_init_inputs = list
"""


class SuitePlanner(Planner):
    def warm_up(self) -> None:
        """Takes the seconds of the tracer's imports, which must not count towards a problem's time-out."""
        os.nice(2)  # behind the worker's launches, ahead of the builders
        self.plan(Problem(Path("<warm-up>"), _SMALLEST_PROBLEM), False)

    def plan_and_shapes(self, problem: Problem, for_host: bool) -> tuple[Plan, list[list[int]]]:
        plan = self.plan(problem, for_host)
        return plan, self.shapes(plan.problem)

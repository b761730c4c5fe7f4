"""Problems from a few lines, and their exports, made in this process."""

import textwrap
from pathlib import Path

import torch
from sandbox import autotune as autotune

from autotune.candidate.cuda import Candidate
from autotune.codegen.program import Program, all_stages
from autotune.codegen.submission import submission_text
from autotune.own.stage import with_template
from autotune.plan.families import space_of
from autotune.plan.planner import Planner
from autotune.plan.space import Target
from autotune.problem.loaded import LoadedProblem
from autotune.problem.source import Problem

ROOT = Path(__file__).parents[1]
PROBLEMS = ROOT / "problems"
SMALL = {"batch_size": 2, "height": 14, "width": 20}
_PLANS = {}


def problem_text(forward, inputs, layers="", parameters="x"):
    return f"""import math, torch
from torch import nn
from torch.nn import functional as F

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        {layers}

    def forward(self, {parameters}):
{textwrap.indent(forward if "return" in forward else f"return {forward}", "        ")}

def get_inputs():
    return [{inputs}]

def get_init_inputs():
    return []
"""


def problem_of(*arguments, **keywords):
    return Problem(Path("problem.py"), problem_text(*arguments, **keywords))


def plan_of(problem):
    """Tracing is slow, and many tests share a problem."""
    if (key := repr(problem)) not in _PLANS:
        _PLANS[key] = Planner().plan(problem, for_host=False)
    return _PLANS[key]


def nearest(stage, knobs):
    """The allowed configuration with those of the knobs that the stage has."""
    space = space_of(
        stage, Target(reference_arithmetic=knobs.get("ARITHMETIC", "float32").replace("split_bf16", "float32"))
    )
    variant = space.variant_of(knobs)
    wanted = {knob.name: knobs[knob.name] for knob in variant.knobs if knob.name in knobs}
    return next(variant.nearest({name: value for name, value in wanted.items() if name != "VARIANT"}))


def cast_defaults(plan):
    """For the stages that only inputs as the evaluator casts them have."""
    own = {stage.key for cover in (plan.tuned, plan.other) for stage in cover.stages}
    return {name: nearest(stage, {}) for name, stage in all_stages(plan).items() if stage.key not in own}


class Export:
    """A problem's model beside its export, with `choose(stage)` or the given knobs for each stage."""

    def __init__(self, problem, device, choose=None, template=None, **knobs):
        self.plan = with_template(plan_of(problem), template) if template else plan_of(problem)
        choose = choose or (lambda stage: nearest(stage, knobs))
        candidates = [Candidate(name, stage, choose(stage)) for name, stage in self.plan.stages.items()]
        configs = {candidate.name: candidate.config for candidate in candidates}
        self.program = Program.of(self.plan, configs | cast_defaults(self.plan), device)
        self.text = submission_text(self.program)
        self.problem = LoadedProblem(problem, torch.device(device))
        namespace = {}
        exec(self.text, namespace)
        self.model_class = namespace["ModelNew"]
        self.reset()

    def reset(self):
        self.model, self.ours = self.problem.model(), self.problem.construct(self.model_class, 0)
        self.inputs = self.problem.inputs()
        return self

    @torch.no_grad()
    def agrees(self, *inputs, tolerance=1e-4):
        inputs = inputs or self.inputs
        wanted = self.model(*(value.clone() if torch.is_tensor(value) else value for value in inputs))
        close = {"atol": tolerance, "rtol": tolerance, "equal_nan": True}
        torch.testing.assert_close(self.ours(*inputs), wanted, **close)
        torch.testing.assert_close(self.ours.state_dict(), self.model.state_dict(), **close)

    def agrees_on_a_side_stream(self):
        self.agrees()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read the input before it changes
            self.inputs[0].neg_()
            self.agrees()


def layouts_of(x):
    """Channels last, with gaps, expanded, and misaligned."""
    misaligned = torch.empty(x.numel() + 1, device=x.device)[1:].view_as(x).copy_(x)
    return x.to(memory_format=torch.channels_last), x.repeat(1, 1, 1, 2)[..., ::2], x[:1].expand_as(x), misaligned


def sets(settings):
    return [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]

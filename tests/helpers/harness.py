"""Problems from a few lines, and their exports, made in this process."""

import textwrap
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from autotune.codegen.cuda import Candidate
from autotune.codegen.program import Program, all_stages
from autotune.codegen.submission import submission_text
from autotune.frontend.custom.stage import with_template
from autotune.frontend.planner import Planner
from autotune.frontend.problem.loaded import LoadedProblem, tensors_in
from autotune.frontend.problem.source import Problem
from autotune.fusion.space import Target
from autotune.kernels.families import space_of
from autotune.measure.audit import Audit
from autotune.measure.tour import audit_tour
from tests.helpers.sandbox import autotune as autotune

ROOT = Path(__file__).parents[2]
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


def plan_of(problem, device="cpu"):
    """Tracing is slow, and many tests share a problem."""
    if (key := (repr(problem), device)) not in _PLANS:
        _PLANS[key] = Planner().plan(problem, for_host=False, device_type=device)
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


def outline(problem):
    """Each stage's family and operations, and the operations that stay in PyTorch."""
    plan = plan_of(problem)
    return [(stage.template, *stage.op_names) for stage in plan.tuned.stages], plan.library_ops


def stage_of(problem, family):
    """The only stage of a problem, which has to be that family's."""
    stages = list(plan_of(problem).stages.values())
    _require("the stages", [stage.template for stage in stages], [family])
    return stages[0]


def candidates_of(plan, choose=None, *, family=None, beside="", library="", **knobs):
    """A kernel for each stage, from `choose(stage)` or the knobs. Without any, PyTorch would be compared with itself.

    `family` names the templates that have to be rendered, as in "conv reduce". All work is then theirs, but for what
    the families in `beside` may take and the operations in `library`, and each knob has to reach a kernel.
    """
    if not plan.stages:
        pytest.fail(f"The plan has no kernel: PyTorch computes {plan.library_ops}.")
    choose = choose or (lambda stage: nearest(stage, knobs))
    candidates = [Candidate(name, stage, choose(stage)) for name, stage in plan.stages.items()]
    if family:
        rendered = {each.stage.template for each in candidates}
        _require("the families", rendered - {*beside.split()}, {*family.split()})
        _require("the library calls", {*plan.library_ops}, {*library.split()})
        _require("the knobs", dict(item for each in candidates for item in each.config.items() & knobs.items()), knobs)
    return candidates


def _require(subject, found, meant):
    """Raises no AssertionError, which a test may be expecting of a comparison."""
    if found != meant:
        pytest.fail(f"The test means {subject} to be {meant}, but they are {found}.")


class Export:
    """A problem's model beside its export. `candidates_of` takes the keywords, and checks the kernels."""

    def __init__(self, problem, device, choose=None, template=None, *, family=None, **wanted):
        plan = plan_of(problem, device)
        self.plan = with_template(plan, template) if template else plan
        self.family, self.candidates = family, candidates_of(self.plan, choose, family=family, **wanted)
        configs = {candidate.name: candidate.config for candidate in self.candidates}
        self.program = Program.of(self.plan, configs | cast_defaults(self.plan), device)
        self.text = submission_text(self.program)
        self.problem = LoadedProblem(problem, torch.device(device))
        self.namespace = namespace = {}
        exec(self.text, namespace)
        self.model_class, self.kernel_class = namespace["ModelNew"], namespace["Kernel"]
        self.reset()

    def reset(self):
        self.model, self.ours = self.problem.model(), self.problem.construct(self.model_class, 0)
        self.inputs = self.problem.inputs()
        return self

    @contextmanager
    def launching(self):
        """Fails unless the block launches a kernel, and each of them if the test names their families."""
        for group in (each for each in self.namespace.values() if type(each).__name__ == "StageGroup"):
            group._known.clear()  # a native call would go past the spy
        with mock.patch.object(self.kernel_class, "launch", autospec=True, side_effect=self.kernel_class.launch) as spy:
            yield
        launched = {call.args[0].body for call in spy.call_args_list}
        idle = [each.name for each in self.candidates if each.body not in launched]
        if not launched or (idle and self.family):
            pytest.fail(f"The export did not launch {', '.join(idle)}.")

    def run(self, *inputs):
        with self.launching():
            return self.ours(*inputs or self.inputs)

    @torch.no_grad()
    def agrees(self, *inputs, tolerance=1e-4):
        inputs = inputs or self.inputs
        wanted = self.model(*(value.clone() if torch.is_tensor(value) else value for value in inputs))
        close = {"atol": tolerance, "rtol": tolerance, "equal_nan": True}
        torch.testing.assert_close(self.run(*inputs), wanted, **close)
        torch.testing.assert_close(self.ours.state_dict(), self.model.state_dict(), **close)

    def agrees_on_a_side_stream(self):
        self.agrees()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read the input before it changes
            self.inputs[0].neg_()
            self.agrees()


@torch.no_grad()
def passes_the_audit(export):
    """The accuracy gate's sharp check, which no right kernel may fail."""
    kernels = {each.name: export.namespace[each.function] for each in export.candidates}
    audit = Audit(audit_tour(export.plan.tuned), kernels, tensors_in(export.inputs)[0].device, "accuracy")
    audit.run(export.problem.model(), export.problem.inputs())
    audit.require_passed()
    _require("the audited stages", audit.errors.keys(), kernels.keys())


def layouts_of(x):
    """Channels last, with gaps, expanded, and misaligned."""
    misaligned = torch.empty(x.numel() + 1, device=x.device)[1:].view_as(x).copy_(x)
    return x.to(memory_format=torch.channels_last), x.repeat(1, 1, 1, 2)[..., ::2], x[:1].expand_as(x), misaligned


def sets(settings):
    return [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]

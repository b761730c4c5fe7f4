"""The audit of every occurrence of a stage, and the profile."""

import pytest
import torch

from autotune.frontend.problem.loaded import LoadedProblem
from autotune.fusion.parts import parts_of
from autotune.measure.audit import Audit
from autotune.measure.profile import profile
from autotune.measure.timing import Timer
from autotune.measure.tour import audit_tour, profile_tour
from tests.helpers.harness import Export, plan_of, problem_of

LAYERS = "self.norms = nn.ModuleList(nn.LayerNorm(32) for _ in range(4)); self.to({})"
FORWARD = "for norm in self.norms:\n    x = norm(x).sort(0).values\nreturn x"


@pytest.mark.parametrize("dtype", ["torch.float32", "torch.bfloat16"])
@torch.no_grad()
def test_an_audit_names_the_occurrence_that_fails(dtype, device):
    export = Export(problem_of(FORWARD, f"torch.randn(24, 32).to({dtype})", LAYERS.format(dtype)), device)
    [kernel], calls = export.candidates, []

    def wrong_in_the_third(*operands):
        calls.append(None)
        return export.namespace[kernel.function](*operands) * (1.02 if len(calls) == 3 else 1)

    def audited(**how):
        calls.clear()
        audit = Audit(audit_tour(export.plan.tuned), {kernel.name: wrong_in_the_third}, x.device, "accuracy")
        audit.run(export.model, [x], **how)
        return audit

    [x] = export.inputs
    assert f"in {kernel.name} at norms.2 (problem.py:12)" in audited().failures[kernel.name].detail
    first = audited(first_only=True)
    assert not first.failures and first.errors[kernel.name] < 1 and len(calls) == 1


@torch.no_grad()
def test_a_profile_times_every_part_and_writes_only_what_the_model_does(device):
    layers = "self.fc = nn.Linear(8, 8); self.register_buffer('log', torch.zeros(4, 8))"
    forward = "self.log.index_add_(0, at, x[:2])\nreturn self.fc(self.fc(x).sort().values).topk(2).values"
    problem = problem_of(forward, "torch.rand(4, 8), torch.tensor([0, 2])", layers, "x, at")
    cover, loaded = plan_of(problem, device).tuned, LoadedProblem(problem, torch.device(device))
    model, (x, at) = loaded.model(), loaded.inputs()
    times = profile(profile_tour(cover), model, [x, at], Timer(x.device))
    assert times.keys() == {part.name for part in parts_of(cover)} and len(times) >= 4
    assert all(0 <= floor_ms <= ms and ms > 0 for ms, floor_ms in times.values())
    assert torch.equal(model.log[at], x[:2])

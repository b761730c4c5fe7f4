"""A training step through the backend, without the search: each stage gets its default kernel, or a chosen one."""

import copy
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from autotune import backend
from autotune.backend import ready, rewrites, tuning
from autotune.codegen.cuda import Candidate, launcher_source
from autotune.codegen.live import live_text
from autotune.frontend.live.plan import LiveGraph, LivePlan
from autotune.fusion.space import Target
from autotune.kernels.families import space_of
from autotune.runtime import building
from autotune.runtime.live import native


@dataclass
class Step:
    """A graph break, or an operator that only the user's process can run, gives a half several plans."""

    forwards: list[LivePlan] = field(default_factory=list)
    backwards: list[LivePlan] = field(default_factory=list)
    outputs: list[torch.Tensor] = field(default_factory=list)
    gradients: list[torch.Tensor | None] = field(default_factory=list)  # of the inputs, and then of the parameters

    @property
    def forward(self):
        [plan] = self.forwards
        return plan

    @property
    def backward(self):
        [plan] = self.backwards
        return plan

    def add(self, plan):
        (self.backwards if plan.live.model.endswith(".backward") else self.forwards).append(plan)


def outline(plan):
    """Each stage's family and operations, and the operations that stay in PyTorch."""
    return [(stage.template, *stage.op_names) for stage in plan.tuned.stages], plan.library_ops


@contextmanager
def default_kernels(note, choose=None):
    """Leaves the search and the gate out. `choose(stage)` may give a configuration, and `note` gets each plan."""

    def built(live, arguments, budget, key):
        target = Target(deterministic=torch.are_deterministic_algorithms_enabled())
        note(plan := LivePlan.of(live, target))
        libraries = {native.LAUNCHER_NAME: building.library_for(launcher_source(), torch.device("cpu"))}
        configs = {}
        for name, stage in plan.stages.items():
            config = configs[name] = (choose and choose(stage)) or space_of(stage, target).defaults()[0]
            libraries[name] = building.library_for(Candidate(name, stage, config).source(live.device.type), live.device)
        return ready.Ready(live_text(plan, list(plan.stages)), libraries, live.can_replay, configs)

    with mock.patch.multiple(tuning, tune=built, keep_verdict=lambda *given: None):
        yield


def compiled_step(model, *inputs, choose=None, dynamic=None, **keywords):
    """Compiles a module or a function, and runs both passes. `eager_step` gives it the same seed and tangents."""
    torch.compiler.reset()
    step = Step()
    with default_kernels(step.add, choose):
        fast = torch.compile(model, backend="autotune", dynamic=dynamic)
        step.outputs, step.gradients = _both_passes(fast, model, inputs, keywords)
    return step


def eager_step(model, *inputs, dtype=None, **keywords):
    """On a copy of the model, whose buffers a step may change. With a `dtype`, all floats are cast to that first."""
    model = copy.deepcopy(model)
    if dtype:
        model = model.to(dtype) if isinstance(model, torch.nn.Module) else model
        inputs, keywords = tree_map_only(torch.Tensor, lambda each: _cast(each, dtype), (inputs, keywords))
    return Step([], [], *_both_passes(model, model, inputs, keywords))


def agreeing_step(model, *inputs, tolerance=1e-4, choose=None, dynamic=None, **keywords):
    """A compiled step whose outputs and gradients are eager's. The tolerance is a share of each one's largest value."""
    wanted = eager_step(model, *inputs, **keywords)
    step = compiled_step(model, *inputs, choose=choose, dynamic=dynamic, **keywords)
    for got, expected in zip(step.outputs + step.gradients, wanted.outputs + wanted.gradients, strict=True):
        largest = 0 if expected is None else float(expected.nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close(got, expected, atol=tolerance * largest, rtol=tolerance, equal_nan=True)
    return step


def planned_step(model, *inputs, target=None, **keywords):
    """Only plans, at any size: nothing is built or computed. Meta tensors become host memory that nothing touches."""
    torch.compiler.reset()
    step = Step()

    def segment(name, budget, module, device):
        step.add(LivePlan.of(LiveGraph.of(name, module, device), target or Target()))
        fakes = torch.fx.map_arg(module.graph.output_node().args[0], lambda node: node.meta["val"])
        return lambda arguments: [_untouched(each) if torch.is_tensor(each) else each for each in fakes]

    def on_host(tensor):
        return _untouched(tensor).requires_grad_(tensor.requires_grad) if tensor.is_meta else tensor

    if isinstance(model, torch.nn.Module):
        for tensor in [each for each in (*model.parameters(), *model.buffers()) if each.is_meta]:
            made = on_host(tensor)  # swapping keeps tied weights tied
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            torch.utils.swap_tensors(tensor, torch.nn.Parameter(made, made.requires_grad) if is_parameter else made)
    inputs, keywords = tree_map_only(torch.Tensor, on_host, (inputs, keywords))
    at_once = torch._functorch.config.patch(force_non_lazy_backward_lowering=True)
    unchecked = mock.patch.object(rewrites.Rewrites, "checked", lambda self, rewritten: rewritten)
    with mock.patch.object(backend, "Segment", segment), at_once, unchecked:
        torch.compile(model, backend="autotune")(*inputs, **keywords)
    return step


def _both_passes(call, model, inputs, keywords):
    leaves = [*tree_leaves((inputs, keywords)), *(model.parameters() if isinstance(model, torch.nn.Module) else ())]
    torch.manual_seed(1)
    outputs = [each for each in tree_leaves(call(*inputs, **keywords)) if torch.is_tensor(each)]
    roots, draws = [each for each in outputs if each.requires_grad], torch.Generator().manual_seed(2)
    tangents = [torch.randn(each.shape, generator=draws).bfloat16().to(each) for each in roots]  # exact in any type
    wanted = [each for each in leaves if getattr(each, "requires_grad", False)]
    return [each.detach() for each in outputs], list(torch.autograd.grad(roots, wanted, tangents, allow_unused=True))


def _cast(tensor, dtype):
    return tensor.detach().to(dtype).requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor


def _untouched(like):
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")

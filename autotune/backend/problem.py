"""`search --backward`: a problem's training step, tuned as a live model's is. It runs in a child process."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from autotune.backend import ready, tuning
from autotune.backend.settings import Budget, Settings
from autotune.codegen.passes import TunedPass, passes_source
from autotune.errors import InputError, NoKernelError
from autotune.frontend.live.halves import Halves, halves_of
from autotune.frontend.live.plan import LiveGraph, LivePlan, target_of
from autotune.frontend.live.segments import in_pytorch, with_segments
from autotune.frontend.problem.loaded import LoadedProblem, tensors_in
from autotune.frontend.problem.source import blaming
from autotune.measure.gate.rewrites import Around, check_rewrites
from autotune.measure.gate.step import Step
from autotune.measure.results import RejectedError, Setup
from autotune.runtime.layouts import with_strides


class PassTuner:
    def tune(self, setup: Setup, module: str, options: Mapping[str, Any]) -> tuple[str, list[str]]:
        """The source of PASSES for that module export, and their runs' names. A pass's stages share its `trials`."""
        settings = Settings(**options)
        problem, namespace = LoadedProblem(setup.problem, torch.device(setup.device)), dict[str, Any]()
        device, name = problem.device, problem.path.stem
        exec(module, namespace)
        model, operator = problem.model(setup.seed), namespace["OPERATOR"]
        inputs = [
            each.clone().requires_grad_(each.is_floating_point()) for each in tensors_in(problem.inputs(setup.seed))
        ]
        tensors = [*inputs, *operator.state_of(model)]
        with blaming(problem.path, " (while tracing its backward)"):
            halves = _traced(operator, tensors, model.training)
        modes = [model.training, *[not model.training] * _is_alike(halves, operator, tensors, not model.training)]
        backward = _whole(f"{name}.backward", halves.backward, problem)
        forward = _whole(name, halves.forward, problem)
        budget = Budget(settings, settings.timeout)
        strides = [
            tuple(map(backward.graph.largest, getattr(like, "strides", ()))) for like in backward.graph.inputs.values()
        ]
        try:
            _check_rewrites(operator, halves, tensors, model.training, strides)
        except RejectedError as miss:
            raise InputError(f"{backward.name} cannot be tuned. It differs from autograd: {miss.detail}.") from None

        def tuned(live: LiveGraph, graph: fx.GraphModule, arguments: Sequence[Any]) -> TunedPass:
            plan = LivePlan.of(live, target_of(device))
            budget.settings = replace(settings, trials=math.ceil(settings.trials / max(1, len(plan.stages))))
            try:
                found = tuning.tune(live, arguments, budget, ready.key_of(graph, device, budget.settings))
            except NoKernelError as error:
                raise InputError(f"{live.name} cannot be tuned. {error}") from None
            return TunedPass(plan, found.kernels if found.text else {})

        with torch.no_grad():
            first = tuned(forward, halves.forward, tensors)
            values = [*tensors, *in_pytorch(halves.forward)(list(tensors))]
            values += [torch.randn_like(values[len(tensors) + at]) for at in halves.tangents]
            second = tuned(backward, halves.backward, _operands(halves, values, strides))
        return passes_source(halves, modes, first, second), [forward.name, backward.name]


def _operands(halves: Halves, values: Sequence[Any], strides: Sequence[Sequence[int]]) -> list[Any]:
    """The backward's, from all values."""
    taken = zip(map(values.__getitem__, halves.operands), strides, strict=True)
    return [with_strides(value, wanted) if torch.is_tensor(value) else value for value, wanted in taken]


def _check_rewrites(
    operator: Any, halves: Halves, tensors: Sequence[torch.Tensor], training: bool, strides: Sequence[Sequence[int]]
) -> None:
    """Compares the halves, as PyTorch runs them, with autograd. Raises RejectedError."""
    contexts: list[Around] = []

    class Rewritten(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *given: torch.Tensor) -> tuple[torch.Tensor, ...]:
            with contexts[-1]():
                results = in_pytorch(halves.forward)(list(given))
            ctx.values, visible = [*given, *results], [each.detach() for each in results[: halves.visible]]
            ctx.mark_non_differentiable(*(each for at, each in enumerate(visible) if at not in halves.tangents))
            return tuple(visible)

        @staticmethod
        def backward(ctx: Any, *tangents: torch.Tensor) -> Any:
            operands = _operands(halves, [*ctx.values, *(tangents[at] for at in halves.tangents)], strides)
            with contexts[-1]():
                found = dict(zip(halves.gradients, in_pytorch(halves.backward)(operands), strict=True))
            return tuple(map(found.get, range(len(tensors))))

    @contextlib.contextmanager
    def running_in(around: Around) -> Iterator[None]:
        contexts.append(around)
        yield
        contexts.pop()

    def traced(*given: torch.Tensor) -> Any:
        return operator.run(given, training, in_pytorch=True)

    fakes = tensors_in([node.meta.get("val") for node in halves.forward.graph.nodes])
    step = Step(tensors, [f"tensor {at}" for at in range(len(tensors))], {each.device for each in tensors})
    check_rewrites(traced, Rewritten.apply, running_in, step, fakes)


def _traced(operator: Any, tensors: Sequence[torch.Tensor], training: bool) -> Halves:
    """The sizes that are free in the module's inputs stay so, as far as PyTorch's formulas allow."""
    shapes = [like.shape for like in operator.modes[training].tensors.values()]
    free = [[dim for dim, size in enumerate(shape) if isinstance(size, str)] for shape in shapes]
    run = functools.partial(operator.run, training=training, in_pytorch=True)
    return halves_of(run, tensors, free + [[]] * (len(tensors) - len(free)), len(free))


def _is_alike(halves: Halves, operator: Any, tensors: Sequence[torch.Tensor], training: bool) -> bool:
    try:
        other = _traced(operator, tensors, training)
    except Exception:  # the model need not train, or evaluate, on these inputs
        return False
    return all(getattr(halves, half).code == getattr(other, half).code for half in ("forward", "backward"))


def _whole(name: str, module: fx.GraphModule, problem: LoadedProblem) -> LiveGraph:
    segments: list[fx.GraphModule] = []

    def note(segment: fx.GraphModule, device: torch.device) -> Any:
        segments.append(segment)

    with_segments(module, note)
    if segments != [module]:
        raise InputError(
            f"--backward needs each pass of {problem.path} to be one graph: on one device, with no custom operator, no "
            "constant that is a tensor of its own, and no size that depends on data. torch.compile takes all those."
        )
    return LiveGraph.of(name, module, problem.device)

"""Problem to Plan. This runs the user's code, so it lives in a child process."""

import ast
import contextlib
import functools
import gc
import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from autotune.errors import InputError
from autotune.frontend.plan import Plan
from autotune.frontend.problem.helpers import helpers_of, sources_of
from autotune.frontend.problem.loaded import META, LoadedProblem, shapes_of, tensors_in, with_batch
from autotune.frontend.problem.ranges import described, gated_sizes, model_signature, require_run_time_sizes
from autotune.frontend.problem.shrink import shrink
from autotune.frontend.problem.source import Problem, blaming
from autotune.frontend.python_state import StateError
from autotune.frontend.trace import trace
from autotune.fusion.cover import cover
from autotune.ir.graph import Graph, Op, values_in
from autotune.ir.pointwise import expression
from autotune.kernels.families import families
from autotune.runtime import comparable

SHAPE_DRAWS = 48
_Varying = dict[tuple[int, int], int]
_Tracer = Callable[[Sequence[Any], _Varying], Graph]


class Planner:
    def __init__(self) -> None:
        gc.set_threshold(200_000)  # or importing the tracer spends a quarter of its time collecting

    def shrink(self, problem: Problem) -> Problem:
        return shrink(problem)

    def shapes(self, problem: Problem) -> list[list[int]]:
        return list(map(list, shapes_of(LoadedProblem(problem, META).inputs())))

    def plan(self, problem: Problem, for_host: bool) -> Plan:
        require_run_time_sizes(problem)
        small = shrink(problem) if for_host else problem
        full = LoadedProblem(problem, META)
        draws = _draws(full)
        full_model, shapes_vary = model_signature(full), any(shapes_of(draw) != shapes_of(draws[0]) for draw in draws)

        loaded = LoadedProblem(small, META)
        inputs = loaded.inputs()
        # Where only the inputs shrank, their sizes count as seen to vary: the export then fits the full problem too.
        served = full if model_signature(loaded) == full_model else loaded
        draws = [inputs, *(draws if served is full else _draws(loaded))]
        varying = _varying_dimensions(problem, draws)

        helpers = helpers_of(small)

        def in_both_modes(model: torch.nn.Module, inputs: Sequence[Any]) -> tuple[Graph, Graph]:
            tracer = functools.partial(trace, model, sources=sources_of(small, helpers))
            with blaming(problem.path, " (while tracing forward)"):
                try:
                    first = _traced(tracer, inputs, varying, shapes_vary)
                    model.train(not model.training)
                    return first, _traced(tracer, inputs, varying, shapes_vary)
                except StateError as error:
                    raise InputError(f"{problem.path}: {error}.") from None

        graph, other = in_both_modes(model := loaded.model(), inputs)
        cast: Sequence[Graph] = ()
        precision = loaded.dtype or torch.float32
        weights = [each for each in (*model.parameters(), *model.buffers()) if each.is_floating_point()]
        if any(tensor.dtype != precision for tensor in (*tensors_in(inputs), *weights)):
            with contextlib.suppress(InputError):  # as on labels, where the evaluator cannot run the model either
                as_cast = [each.to(precision) if torch.is_tensor(each) else each for each in inputs]
                cast = in_both_modes(loaded.model().to(precision), as_cast)
        for each in dict.fromkeys((served, loaded)):
            _require_whole_range(each, graph)
        shrunk = {name: value for name, value in small.settings.items() if name not in problem.settings}
        arguments = _constructor_arguments(loaded)
        tuned, in_other_mode, *as_evaluated = (cover(each, families()) for each in (graph, other, *cast))
        return Plan(small, shrunk, tuned, in_other_mode, arguments, shapes_vary, helpers, tuple(as_evaluated))


def _draws(loaded: LoadedProblem) -> list[list[Any]]:
    return [*map(loaded.inputs, range(SHAPE_DRAWS)), *(loaded.at(sizes).inputs() for sizes in gated_sizes(loaded))]


def _require_whole_range(loaded: LoadedProblem, graph: Graph) -> None:
    """Better refused now than by the gate, after the search."""
    for sizes in gated_sizes(loaded):
        shapes = zip(values_in(graph.inputs), shapes_of(loaded.at(sizes).inputs()), strict=True)
        pairs = [(value.name, *pair) for value, shape in shapes for pair in zip(value.shape, shape, strict=True)]
        there = replace(graph, sizes={traced: size for _, traced, size in pairs if isinstance(traced, str)})
        unmet = [f"a size of {traced} in {name}" for name, traced, size in pairs if there.largest(traced) != size]
        if need := next(itertools.chain(unmet, itertools.filterfalse(there.largest, graph.conditions)), None):
            raise InputError(
                f"{loaded.path}: at {described([sizes])} forward does something else than at the high end of --vary, "
                f"where it counts on {need}. One kernel cannot serve both: narrow the range."
            )


def _constructor_arguments(loaded: LoadedProblem) -> dict[str, Any]:
    model_class, given = loaded.namespace["Model"], loaded.init_inputs()
    is_written_out = any(isinstance(each, ast.ClassDef) and each.name == "Model" for each in loaded.source.tree().body)
    if not is_written_out or "__init__" not in vars(model_class):
        return {"args": comparable(given), "kwargs": comparable({})}
    bound = inspect.signature(model_class.__init__).bind(None, *given)
    bound.apply_defaults()
    return {name: comparable(value) for name, value in list(bound.arguments.items())[1:]}


def _varying_dimensions(problem: Problem, draws: Sequence[Sequence[Any]]) -> _Varying:
    """The batch, and every dimension that differs between draws, each with its largest size."""
    if not tensors_in(draws[0]):
        raise InputError(f"{problem.path}: get_inputs() returns no tensor.")
    if len({tuple(map(len, shapes_of(draw))) for draw in draws}) > 1:
        raise InputError(f"{problem.path}: the number of inputs, or of their dimensions, changes between draws.")
    varying = {}
    for position, values in enumerate(zip(*draws, strict=False)):
        if isinstance(values[0], torch.Tensor):
            for dim, sizes in enumerate(zip(*shapes_of(values), strict=True)):
                if dim == 0 or len(set(sizes)) > 1:
                    varying[position, dim] = max(sizes)
        elif tensors_in(values[0]):
            raise InputError(f"{problem.path}: input {position} holds tensors inside it. Pass each tensor by itself.")
        elif any(value != values[0] for value in values):
            raise InputError(
                f"{problem.path}: input {position} is no tensor, and changes between draws. Make it a tensor."
            )
    return varying


def _traced(trace: _Tracer, inputs: Sequence[Any], varying: _Varying, shapes_vary: bool) -> Graph:
    """Some of PyTorch's functions take no run-time size. The export is then for the drawn shapes alone."""
    try:
        return _trace_for_any_batch(trace, inputs, varying)
    except (AttributeError, RuntimeError, TypeError):
        if shapes_vary:
            raise
        return trace(inputs, {})


def _trace_for_any_batch(trace: _Tracer, inputs: Sequence[Any], varying: _Varying) -> Graph:
    """torch.export takes a size of 1 for a constant and a run-time size for 2 or more, so trace both."""
    batch = next((shape[0] for shape in shapes_of(inputs) if shape), 0)
    widened = list(with_batch(inputs, 2) if batch == 1 else inputs)
    for (position, dim), largest in varying.items():
        if widened[position].shape[dim] == 1 < largest:
            widened[position] = torch.cat([widened[position]] * 2, dim)
    try:
        several, single = trace(widened, varying), None
        single = trace(with_batch(inputs, 1), varying) if "batch" in several.sizes else None
    except (InputError, StateError):
        raise
    except Exception:  # the model takes only one of the two; tracing it as it is drawn tells which
        several, single = trace(inputs, varying), None
    if single and _same_work(several, single) and "batch != 1" not in several.conditions:
        return several
    if batch == 1:
        return trace(inputs, varying)
    refusal = ["batch != 1"] if "batch" in several.sizes else []
    return replace(several, conditions=tuple(dict.fromkeys([*several.conditions, *refusal])))


def _same_work(several: Graph, single: Graph) -> bool:
    def computed(graph: Graph) -> list[Op]:
        """Less the steps that tracing leaves out when they do nothing at one size."""
        return [op for op in graph.ops if op.result.dtype and op.name not in ("slice", "alias", "contiguous")]

    def outline(op: Op) -> object:
        return op.name, list(op.arguments), len(op.result.shape)

    def alike(op: Op, other: Op) -> bool:
        if outline(op) != outline(other):
            return False
        numbers = [name for name, given in op.arguments.items() if expression(op) and isinstance(given, int | float)]
        return all(repr(op.arguments[name]) == repr(other.arguments[name]) for name in numbers)

    first, second = computed(several), computed(single)
    return len(first) == len(second) and all(map(alike, first, second))

"""Problem to Plan. This runs the user's code, so it lives in a child process."""

import ast
import contextlib
import gc
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from autotune.errors import InputError
from autotune.frontend.fake_call import Varying
from autotune.frontend.plan import Forward, Plan, covers_of
from autotune.frontend.precision import convolutions_use_tf32, recurrences_use_tf32
from autotune.frontend.problem.helpers import helpers_of, sources_of
from autotune.frontend.problem.loaded import META, LoadedProblem, shapes_of, tensors_in, with_batch
from autotune.frontend.problem.ranges import described, gated_sizes, model_signature, require_run_time_sizes
from autotune.frontend.problem.shrink import shrink
from autotune.frontend.problem.source import Problem, blaming
from autotune.frontend.python_state import StateError
from autotune.frontend.trace import Trace
from autotune.ir.graph import Graph, Op, values_in
from autotune.ir.pointwise import expression
from autotune.ir.sizes import Expression, Function
from autotune.runtime import comparable

SHAPE_DRAWS = 48
_NOT_ONE = Function("!=", (Expression.of("batch"), 1))
_Tracer = Callable[[Sequence[Any], Varying], Trace]


class Planner:
    def __init__(self) -> None:
        gc.set_threshold(200_000)  # or importing the tracer spends a quarter of its time collecting

    def shrink(self, problem: Problem) -> Problem:
        return shrink(problem)

    def shapes(self, problem: Problem) -> list[list[int]]:
        return list(map(list, shapes_of(LoadedProblem(problem, META).inputs())))

    def plan(self, problem: Problem, for_host: bool, device_type: str | None = None) -> Plan:
        """The plan. For the host, the problem is shrunk and forward sees the CPU; else a GPU, or `device_type`."""
        device_type = device_type or ("cpu" if for_host else "cuda")
        require_run_time_sizes(problem)
        small = shrink(problem) if for_host else problem
        full = LoadedProblem(problem, META)
        draws = _draws(full)
        shapes_vary = any(shapes_of(draw) != shapes_of(draws[0]) for draw in draws)
        full_model = None if small == problem else model_signature(full)

        loaded = LoadedProblem(small, META)
        inputs = loaded.inputs()
        # Where only the inputs shrank, their sizes count as seen to vary: the export then fits the full problem too.
        served = full if full_model is None or model_signature(loaded) == full_model else loaded
        draws = [inputs, *(draws if served is full else _draws(loaded))]
        varying = _varying_dimensions(problem, draws)

        sources = sources_of(small, helpers := helpers_of(small))

        def in_both_modes(model: torch.nn.Module, inputs: Sequence[Any]) -> list[tuple[Graph, Forward]]:
            traces: list[Trace] = []

            def tracer(examples: Sequence[Any], sizes: Varying) -> Trace:
                traces.append(Trace(model, examples, sizes, device_type=device_type, sources=sources))
                return traces[-1]

            with blaming(problem.path, " (while tracing forward)"):
                try:
                    trace, graph = _traced(tracer, inputs, varying, shapes_vary)
                    first = graph, trace.forward()
                    model.train(not model.training)
                    if any(each.depends_on_mode for each in traces):
                        trace, graph = _traced(tracer, inputs, varying, shapes_vary, may_refuse_them=True)
                    return [first, (replace(graph, training=model.training), trace.forward())]
                except StateError as error:
                    raise InputError(f"{problem.path}: {error}.") from None

        traced = in_both_modes(model := loaded.model(), inputs)
        precision = loaded.dtype or torch.float32
        weights = [each for each in (*model.parameters(), *model.buffers()) if each.is_floating_point()]
        tensors = [each for each in inputs if torch.is_tensor(each)]  # the evaluator does not look into lists
        if any(tensor.dtype != precision for tensor in (*tensors, *weights)):
            with contextlib.suppress(InputError):  # as on labels, where the evaluator cannot run the model either
                as_cast = [each.to(precision) if torch.is_tensor(each) else each for each in inputs]
                traced += in_both_modes(loaded.model().to(precision), as_cast)
        graphs, forwards = zip(*traced, strict=True)
        for each in dict.fromkeys((served, loaded)):
            _require_whole_range(each, graphs[0])
        shrunk = {name: value for name, value in small.settings.items() if name not in problem.settings}
        tuned, other, *cast = covers_of(graphs)
        arguments = _constructor_arguments(loaded)
        tf32 = convolutions_use_tf32(), recurrences_use_tf32()
        return Plan(small, shrunk, tuned, other, arguments, shapes_vary, helpers, forwards, tuple(cast), *tf32)


def _draws(loaded: LoadedProblem) -> list[list[Any]]:
    return [*map(loaded.inputs, range(SHAPE_DRAWS)), *(loaded.at(sizes).inputs() for sizes in gated_sizes(loaded))]


def _require_whole_range(loaded: LoadedProblem, graph: Graph) -> None:
    """Refuses a range over which forward does not do one thing: better now than by the gate, after the search."""
    for sizes in gated_sizes(loaded):
        shapes = zip(values_in(graph.inputs), shapes_of(loaded.at(sizes).inputs()), strict=True)
        pairs = [(value.name, *pair) for value, shape in shapes for pair in zip(value.shape, shape, strict=True)]
        there = replace(graph, sizes={str(traced): size for _, traced, size in pairs if isinstance(traced, Expression)})
        unmet = [f"a size of {traced} in {name}" for name, traced, size in pairs if there.largest(traced) != size]
        if unmet := unmet or [str(each) for each in graph.conditions if not there.largest(each)]:
            raise InputError(
                f"{loaded.path}: at {described([sizes])} forward does something else than at the high end of --vary, "
                f"where it counts on {unmet[0]}. One kernel cannot serve both: narrow the range."
            )


def _constructor_arguments(loaded: LoadedProblem) -> dict[str, Any]:
    model_class, given = loaded.namespace["Model"], loaded.init_inputs()
    is_written_out = any(isinstance(each, ast.ClassDef) and each.name == "Model" for each in loaded.source.tree().body)
    if not is_written_out or "__init__" not in vars(model_class):
        return {"args": comparable(given), "kwargs": comparable({})}
    bound = inspect.signature(model_class.__init__).bind(None, *given)
    bound.apply_defaults()
    return {name: comparable(value) for name, value in list(bound.arguments.items())[1:]}


def _varying_dimensions(problem: Problem, draws: Sequence[Sequence[Any]]) -> Varying:
    """The batch, and every dimension that differs between draws, each with its largest size."""
    if not tensors_in(draws[0]):
        raise InputError(f"{problem.path}: get_inputs() returns no tensor.")
    if len({tuple(map(len, shapes_of(draw))) for draw in draws}) > 1:
        raise InputError(f"{problem.path}: the number of inputs, or of their dimensions, changes between draws.")
    for position, values in enumerate(zip(*draws, strict=False)):
        outlines = [tree_map_only(torch.Tensor, lambda _: ..., value) for value in values]
        leaves = tree_leaves(values[0], is_leaf=lambda each: type(each) not in (list, tuple, dict))
        if any(tensors_in([leaf, getattr(leaf, "__dict__", ())]) for leaf in leaves if not torch.is_tensor(leaf)):
            raise InputError(f"{problem.path}: input {position} is an object with tensors. Use a list or a dict.")
        if any(outline != outlines[0] for outline in outlines):
            raise InputError(
                f"{problem.path}: input {position} is no tensor, and changes between draws. Make it a tensor."
            )
    return {
        at: {dim: max(sizes) for dim, sizes in enumerate(zip(*shapes, strict=True)) if dim == 0 or len(set(sizes)) > 1}
        for at, shapes in enumerate(zip(*map(shapes_of, draws), strict=True))
    }


def _traced(
    trace: _Tracer, inputs: Sequence[Any], varying: Varying, shapes_vary: bool, *, may_refuse_them: bool = False
) -> tuple[Trace, Graph]:
    """A trace and its graph: for the drawn shapes alone, if one of PyTorch's functions takes no run-time size."""
    try:
        found, conditions = _trace_for_any_batch(trace, inputs, varying, may_refuse_them)
    except (AttributeError, RuntimeError, TypeError):
        if shapes_vary:
            raise
        found, conditions = trace(inputs, {}), []
    return found, replace(found.graph, conditions=(*dict.fromkeys([*found.graph.conditions, *conditions]),))


def _trace_for_any_batch(
    trace: _Tracer, inputs: Sequence[Any], varying: Varying, may_refuse_them: bool
) -> tuple[Trace, list[Function]]:
    """A trace, and further conditions on it. A size of 1 is a constant and a run-time size 2 or more, so trace both.

    With `may_refuse_them`, the model need not run on `inputs`: a BatchNorm does not train at a batch of 1.
    """
    batch = next((shape[0] for shape in shapes_of(inputs) if shape), 0)
    tensors = tensors_in(with_batch(inputs, 2) if batch == 1 else inputs)
    for at, dims in varying.items():
        for dim, largest in dims.items():
            tensors[at] = torch.cat([tensors[at]] * 2, dim) if tensors[at].shape[dim] == 1 < largest else tensors[at]
    widened = tree_map_only(torch.Tensor, lambda _: tensors.pop(0), list(inputs))

    def attempt(examples: Sequence[Any]) -> Trace | None:
        try:
            return trace(examples, varying)
        except (InputError, StateError):
            raise
        except Exception:  # the model takes only one of the two; tracing it as it is drawn tells which
            return None

    several = attempt(widened) or trace(inputs, varying)
    if "batch" not in several.graph.sizes:
        return (trace(inputs, varying) if batch == 1 else several), []
    single = attempt(with_batch(inputs, 1))
    is_refused = not several.graph.allows("batch", 1) if batch == 1 else _NOT_ONE in several.graph.conditions
    if single and not is_refused and _same_work(several.graph.as_traced.ops, single.ops()):
        return several, []
    if batch == 1 and (single or not may_refuse_them):
        return trace(inputs, varying), []
    return several, [_NOT_ONE]


def _same_work(several: Sequence[Op], single: Sequence[Op]) -> bool:
    def computed(ops: Sequence[Op]) -> list[Op]:
        """The operations less those that tracing leaves out when they do nothing at one size."""
        return [op for op in ops if op.result.dtype and op.name not in ("slice", "alias", "contiguous")]

    def outline(op: Op) -> object:
        return op.name, list(op.arguments), len(op.result.shape)

    def alike(op: Op, other: Op) -> bool:
        if outline(op) != outline(other):
            return False
        numbers = [name for name, given in op.arguments.items() if expression(op) and isinstance(given, int | float)]
        return all(repr(op.arguments[name]) == repr(other.arguments[name]) for name in numbers)

    first, second = computed(several), computed(single)
    return len(first) == len(second) and all(map(alike, first, second))

"""From a model to a Graph, through torch.export on tensors that have no memory."""

import ast
import builtins
import contextlib
import inspect
import io
import itertools
import keyword
import logging
import operator
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from traceback import FrameSummary
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils._sympy.printers import PythonPrinter

from autotune.errors import InputError
from autotune.frontend.assumptions import assumptions_of
from autotune.frontend.lost_arguments import keeping_arguments
from autotune.frontend.precision import traceable_precision
from autotune.frontend.problem.loaded import PROBLEM_MODULE
from autotune.frontend.python_state import PythonState
from autotune.frontend.recurrences import WholeRecurrences, original
from autotune.frontend.results import taken_apart
from autotune.frontend.rewrites import (
    CUMULATIVE,
    LossesByRow,
    OneBatch,
    RealConstants,
    SeenContiguous,
    traceable_momentum,
)
from autotune.ir.graph import (
    DEVICE,
    AsTraced,
    Code,
    Graph,
    Op,
    Size,
    Value,
    attribute_path,
    counts_a_batch,
    values_in,
)
from autotune.ir.memory import Memory, reshapes, writes
from autotune.ir.small_sizes import with_small_sizes_refused
from autotune.runtime.guards import ABSENT

MAX_OPERATIONS = 20_000
_NAMES_OF_FORWARD = (DEVICE.text, "out", "math", "operator", "ops", "torch", "results", "returned", "unmet")
_CONTIGUOUS = torch.ops.aten.contiguous.default
_KEEP_A_CONSTANT = {"lift_fresh_copy", "detach", "to"}
_NOT_THE_MODEL = (str(Path(torch.__file__).parent), str(Path(__file__).parent))


def trace(
    model: torch.nn.Module,
    inputs: Sequence[Any],
    varying: Mapping[tuple[int, int], int],
    sources: Mapping[str, ast.Module],
) -> Graph:
    """`varying` maps each (input, dimension) that should be a run-time size to its largest value.

    `sources` are the user's files by their paths, the problem's first.
    """
    auto = torch.export.Dim.AUTO
    dynamic: Any = torch.export.ShapesCollection()
    for position, value in enumerate(inputs):
        if isinstance(value, torch.Tensor):
            dynamic[value] = {dim: auto for dim in range(value.dim()) if (position, dim) in varying}
    call = _Call(model, list(sources))
    with (
        _quiet(),
        torch.no_grad(),
        traceable_precision(),
        keeping_arguments(),
        traceable_momentum(model),
        RealConstants(),
        LossesByRow(),
        OneBatch(),
        SeenContiguous(),
        WholeRecurrences(),
        _Limited(),
    ):
        program = torch.export.export(call, tuple(inputs), dynamic_shapes=dynamic, strict=False)

    reader = _Reader(program.graph_module)
    named_inputs = dict(zip(_parameter_names(model, len(inputs)), inputs, strict=True))
    graph_inputs = reader.read_inputs(program, named_inputs, varying)
    results = reader.read_ops(program.graph_module)
    ops, outputs, strided = reader.memory.settled(*_bypassing(reader.idle, reader.ops, results))
    graph = Graph(
        training=model.training,
        inputs=graph_inputs,
        state=frozenset(map(attribute_path, model.state_dict())),
        ops=ops,
        outputs=outputs,
        sizes=reader.sizes,
        conditions=reader.conditions(),
        attributes=_numbers_on(model),
        strided=strided,
        returned=call.seen["returned"],
        assigned=call.seen["assigned"],
        assumptions=assumptions_of(call.seen["state"], sources, named_inputs),
        as_traced=AsTraced(tuple(reader.ops), results, frozenset(reader.memory.not_contiguous)),
        other_mode=tuple(name for name, layer in model.named_modules() if layer.training != model.training),
        written=reader.memory.written_externals(reader.ops),
        is_random=reader.is_random,
    )
    return with_small_sizes_refused(graph)


class _Seen(dict[str, Any]):
    """torch.export puts a module's attributes back as they were, and those in a plain dict too."""


class _Call(torch.nn.Module):
    """A model's forward alone, without its own hooks, which run around an export's forward too."""

    def __init__(self, model: torch.nn.Module, files: Sequence[str]) -> None:
        super().__init__()
        self.model, self.files, self.seen = model, files, _Seen()

    def forward(self, *inputs: Any) -> list[Any]:
        forward = self.model.forward
        with PythonState(self.model, self.files) as state:
            result = forward(*inputs)
        assignments = state.undo_assignments()
        for each in assignments:
            old, new = each.replaced, each.tensor
            if old is not ABSENT and not (torch.is_tensor(old) and (old.dtype, old.shape) == (new.dtype, new.shape)):
                raise RuntimeError(f"forward gives {each.path} another shape or type, so that no two calls are alike")
        leaves, returned = taken_apart(result, lambda kind: kind.__module__.startswith(PROBLEM_MODULE))
        self.seen.update(state=state, returned=returned, assigned=tuple(each.path for each in assignments))
        return [*leaves, *(each.tensor for each in assignments)]


def _bypassing(idle: Mapping[str, Value], ops: Sequence[Op], results: list[Any]) -> tuple[Sequence[Op], list[Any]]:
    """Without the operations whose results `idle` maps to their operands."""

    def bypassed(nested: Any) -> Any:
        return tree_map_only(Value, lambda value: idle.get(value.name, value), nested)

    def changed(op: Op) -> Op:
        is_affected = any(value.name in idle for value in op.operands)
        return replace(op, arguments=bypassed(dict(op.arguments))) if is_affected else op

    return [changed(op) for op in ops if op.result.name not in idle], bypassed(results)


class _Reader:
    """Walks the exported graph once."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        self.memory = Memory(module)
        self.ops: list[Op] = []
        self.known: dict[torch.fx.Node, Any] = {}
        self.sizes: dict[str, int] = {}
        self.is_random = False
        self.idle: dict[str, Value] = {}  # from a contiguous() that changes no value and no write, to its operand
        self._symbols: dict[Any, Any] = {}
        self._derived: dict[str, Any] = {}
        self._shape_env: Any = None
        self._views: set[str] = set()
        self._taken = {*_NAMES_OF_FORWARD, *keyword.kwlist, *dir(builtins)}

    def read_inputs(
        self, program: Any, inputs: Mapping[str, Any], varying: Mapping[tuple[int, int], int]
    ) -> dict[str, Any]:
        self._taken |= set(inputs)
        placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        user_nodes = []
        for spec in program.graph_signature.input_specs:
            node = placeholders[spec.arg.name]
            if spec.kind == InputKind.USER_INPUT:
                user_nodes.append(node)
            elif spec.kind == InputKind.CONSTANT_TENSOR and not program.constants[spec.target].is_meta:
                self.known[node] = _literal_tensor(program.constants[spec.target])
            elif spec.target.rpartition(".")[2].startswith("lifted_tensor_"):  # no attribute of the model
                raise RuntimeError("a constant tensor lost its values; make it with torch.tensor, or make it a buffer")
            else:
                self.known[node] = self._value(attribute_path(spec.target.removeprefix("model.")), node.meta["val"])

        graph_inputs = {}
        remaining = iter(user_nodes)
        for position, (name, given) in enumerate(inputs.items()):
            if isinstance(given, torch.Tensor):
                node = next(remaining)
                fake = node.meta["val"]
                shape = [
                    self._input_size(name, dim, size, varying.get((position, dim)))
                    for dim, size in enumerate(fake.shape)
                ]
                self.known[node] = self._value(name, fake)
                graph_inputs[name] = Value(name, tuple(shape), _dtype(fake.dtype))
            else:
                graph_inputs[name] = given
                tree_map(lambda leaf: self.known.setdefault(next(remaining), leaf), given)
        self.memory.external = {value.name for value in values_in(self.known)}
        return graph_inputs

    def _input_size(self, input_name: str, dim: int, size: Any, largest: int | None) -> Size:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        name = self._fresh("batch" if dim == 0 and not self.sizes else f"{input_name}_dim{dim}")
        self.sizes[name], self._shape_env = largest or size.node.hint, size.node.shape_env
        expression = size.node.expr
        if expression.is_Symbol and expression not in self._symbols:
            self._symbols[expression] = type(expression)(name, integer=True, positive=True)
        else:
            self._derived[name] = expression
        return name

    def conditions(self) -> tuple[str, ...]:
        found = [f"{name} == {self._print(expression)}" for name, expression in self._derived.items()]
        guards = self._shape_env.guards if self._shape_env else []
        about_gaps = {guard.expr for guard in guards if _asker(guard).name == "check_contiguous_sizes_strides"}
        about_gaps |= {getattr(expression, "reversed", expression) for expression in about_gaps}
        for guard in guards:
            expression = self._shape_env.replace(guard.expr)
            # Working out strides asks whether a size is 1, or a slice has gaps. Neither changes what is computed.
            only_gaps = guard.expr in about_gaps and _asker(guard).filename.startswith(_NOT_THE_MODEL)
            about_strides = getattr(expression, "rel_op", "") == "!=" and (expression.rhs == 1 or only_gaps)
            if not about_strides and expression.free_symbols and expression.free_symbols <= self._symbols.keys():
                found.append(self._print(expression))
        return tuple(dict.fromkeys(found))

    def read_ops(self, module: torch.fx.GraphModule) -> list[Any]:
        for node in module.graph.nodes:
            if node.op == "output":
                return list(self._argument(node.args[0]))
            if node.op == "call_function":
                self.known[node] = self._read_call(module, node)
        raise AssertionError("a graph ends in its output")

    def _read_call(self, module: torch.fx.GraphModule, node: Any) -> Any:
        target, fake = node.target, node.meta.get("val")
        if isinstance(fake, torch.SymInt) and (size := self._size(fake)) is not None:
            return size if isinstance(size, int) else Code(size, is_size=True)
        if target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            inner = getattr(module, node.args[1].target)
            self.known.update(zip(inner.graph.find_nodes(op="placeholder"), self._argument(node.args[2:]), strict=True))
            return self.read_ops(inner)
        if isinstance(target, torch._ops.HigherOrderOperator):
            raise RuntimeError(f"{target.name()} holds a graph of its own, which is not supported")
        if target is torch.ops.aten._assert_tensor_metadata.default:
            return None
        if target is torch.ops.aten._has_compatible_shallow_copy_type.default:
            raise RuntimeError("an assignment to a tensor's .data cannot be traced; use copy_()")
        given = list(self._argument(node.args))
        if target is torch.ops.aten.alias.default and [user.target for user in node.users] == [_CONTIGUOUS]:
            return given[0]  # SeenContiguous put it there
        if target is operator.getitem and isinstance(given[0], list):
            return given[0][given[1]]

        if isinstance(target, torch._ops.OpOverload):
            function, schema = original(str(target)), target._schema.arguments
            arguments = {parameter.name: parameter.default_value for parameter in schema}
            arguments |= dict(zip(arguments, given, strict=False)) | self._argument(dict(node.kwargs))
            positional = sum(not parameter.kwarg_only for parameter in schema)
            self.is_random |= _draws(function, target, arguments)
        else:
            function = f"{target.__module__.lstrip('_')}.{target.__name__}"
            arguments, positional = {str(i): value for i, value in enumerate(given)}, len(given)
        if function == "aten.batch_norm.default" and arguments["momentum"] == CUMULATIVE:
            mean = arguments["running_mean"]
            counter = mean.name.replace("running_mean", "num_batches_tracked") if mean else "1"
            arguments["momentum"] = Code(f"1 / max(1, int({counter}))")

        mutates, is_written = writes(target), self.memory.is_written(fake)
        if re.fullmatch(r"aten\.(feature_)?(alpha_)?dropout\.default", function) and not (
            arguments["train"] and arguments["p"]
        ):
            self.memory.merge(fake, given[0])
        op = Op(Value(""), function, arguments, positional, mutates, not mutates and self._aliases(target, fake, given))
        # Our own names, which are the same in training and eval, and whichever sizes vary.
        op = replace(op, result=self._value(self._fresh("count_batch" if counts_a_batch(op) else op.name), fake))
        source = given[0] if given else None
        if isinstance(source, Value) and source.constant is not None and op.name in _KEEP_A_CONSTANT and not is_written:
            return _literal_tensor(torch.tensor(source.constant, dtype=fake.dtype))
        self.ops.append(op)
        if op.is_view:
            self._views.add(op.result.name)
        if target is _CONTIGUOUS and op.is_view and not is_written and not self.memory.is_external(fake):
            self.idle[op.result.name] = self.idle.get(given[0].name, given[0])
        if reshapes(target):
            self.memory.reshaping.add(op.result.name)
        if mutates and (twin := _out_of_place(node)):
            self.memory.twins[op.result.name] = twin
        return op.result

    def _aliases(self, target: Any, fake: Any, given: list[Any]) -> bool:
        results = fake if isinstance(fake, list | tuple) else [fake]
        if not results or not all(isinstance(each, torch.Tensor) for each in results):
            return False
        if target is operator.getitem:
            return given[0].name in self._views
        return all(self.memory.lies_in(each, values_in(given)) for each in results)

    def _argument(self, nested: Any) -> Any:
        if isinstance(nested, torch.fx.Node):
            return self.known[nested]
        if isinstance(nested, list | tuple):
            return [self._argument(item) for item in nested]
        if isinstance(nested, dict):
            return {name: self._argument(item) for name, item in nested.items()}
        if isinstance(nested, torch.device):
            return DEVICE
        return Code(str(nested)) if isinstance(nested, torch.dtype | torch.layout | torch.memory_format) else nested

    def _value(self, name: str, fake: Any) -> Value:
        if not isinstance(fake, torch.Tensor):
            return Value(name)
        self.memory.add(name, fake)
        shape = [size for size in map(self._size, fake.shape) if size is not None]
        # A shape that depends on data keeps the tensor away from every template.
        return Value(name, tuple(shape), _dtype(fake.dtype)) if len(shape) == fake.dim() else Value(name)

    def _size(self, size: Any) -> Size | None:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        return self._print(size.node.expr) if size.node.expr.free_symbols <= self._symbols.keys() else None

    def _print(self, expression: Any) -> str:
        text = str(PythonPrinter().doprint(expression.xreplace(self._symbols)))
        return text.replace("torch.sym_float", "float")  # sizes are also evaluated where there is no torch

    def _fresh(self, name: str) -> str:
        numbered = (f"{name}_{number}" for number in itertools.count(1))
        name = next(option for option in itertools.chain([name], numbered) if option not in self._taken)
        self._taken.add(name)
        return name


def _draws(function: str, target: Any, arguments: Mapping[str, Any]) -> bool:
    """Dropout, attention and recurrent layers can draw random numbers, unless an argument switches that off."""
    can_draw = torch.Tag.nondeterministic_seeded in target.tags or function != str(target)
    switches = ("train", "training", "dropout", "dropout_p", *["p"] * ("dropout" in function))
    return can_draw and all(arguments.get(name) not in (0, False) for name in switches)


def _asker(guard: Any) -> FrameSummary:
    frame = guard.sloc.framework_loc
    return frame if isinstance(frame, FrameSummary) else FrameSummary("", 0, "")


def _out_of_place(node: Any) -> str | None:
    """The operation that gives the same result, of the same dtype, in memory of its own."""
    name, overload = node.target.__name__.split(".")
    twin = getattr(
        getattr(torch.ops.aten, re.sub(r"^__i|(?<!_)_$", lambda end: "__" * (end[0] != "_"), name), None),
        overload,
        None,
    )
    if twin is None or twin is node.target or len(twin._schema.arguments) != len(node.target._schema.arguments):
        return None
    arguments, keywords = torch.fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    with contextlib.suppress(AttributeError, RuntimeError, TypeError):
        if twin(*arguments, **keywords).dtype == node.meta["val"].dtype:
            return str(twin)
    return None


def _dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _literal_tensor(tensor: torch.Tensor) -> Value:
    values = repr(tensor.tolist()).replace("inf", "math.inf").replace("nan", "math.nan")
    text = f"torch.tensor({values}, dtype={tensor.dtype}, device={DEVICE.text})"
    return Value(text, tuple(tensor.shape), _dtype(tensor.dtype), None if tensor.dim() else tensor.item())


def _parameter_names(model: torch.nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][:count]
    return names + [f"input_{position}" for position in range(len(names), count)]


def _numbers_on(model: torch.nn.Module) -> dict[str, Any]:
    return {
        attribute_path(f"{prefix}.{name}"): value
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if not name.startswith("_") and (type(value) is float or (module is model and type(value) is int))
    }


class _Limited(TorchFunctionMode):
    """Counts while tracing, so that a runaway loop is refused and not waited for."""

    operations = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.operations += isinstance(result, torch.Tensor)
        if self.operations > MAX_OPERATIONS:
            raise InputError(f"The model's forward is over the limit of {MAX_OPERATIONS} operations.")
        return result


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """torch.export prints pages about an error before it raises it."""
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)

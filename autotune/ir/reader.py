"""From the nodes of a torch.fx graph to operations, with names of our own."""

import builtins
import collections
import functools
import keyword
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from traceback import FrameSummary
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily

from autotune.ir.from_sympy import from_sympy
from autotune.ir.graph import (
    DEVICE,
    Code,
    Op,
    Value,
    attribute_path,
    counts_a_batch,
    identifier,
    map_leaves,
    named_leaves,
)
from autotune.ir.nodes import arguments_of, is_models_file, is_view, name_of, owners_in, written_by, written_in
from autotune.ir.recorder import SYMBOLIC, is_from_data
from autotune.ir.sizes import Expression, Function, Size, symbols_in
from autotune.ir.strides import is_contiguous

_NAMES_OF_FORWARD = (DEVICE.text, "out", "math", "operator", "ops", "torch", "results", "returned", "unmet")
CUMULATIVE = -1.0  # stands in for the momentum=None of a BatchNorm, which reads a tensor's value
_KEEP_A_CONSTANT = {"lift_fresh_copy", "detach", "to"}


class Reader:
    """Reads a graph, before and after its passes, with one set of names for its inputs, state and run-time sizes."""

    def __init__(self, inputs: Mapping[str, Any], state: Mapping[str, fx.Node | None]) -> None:
        self.sizes: dict[str, int] = {}
        self._symbols: dict[Any, str] = {}
        self._derived: dict[str, Any] = {}
        self._shape_env: Any = None
        self._converted = functools.cache(self._convert)
        self._reserved = {*_NAMES_OF_FORWARD, *keyword.kwlist, *dir(builtins), *inputs}
        self._taken, self._counts = self._reserved, collections.Counter[str]()
        names = {node: name for name, node in named_leaves(inputs) if isinstance(node, fx.Node)}
        numbers = {node: names.pop(node) for node in list(names) if not torch.is_tensor(node.meta.get("val"))}
        for node, name in numbers.items():
            self._name_size(name, node.meta.get("val"))
        self._given = set(self._symbols)
        shapes = {node: self._input_shape(name, node) for node, name in names.items()}
        for path, held in state.items():
            if held is not None:
                names.setdefault(held, attribute_path(path))
        self._externals = {node: self._value(name, node.meta["val"]) for node, name in names.items()}
        self._externals |= {node: self._argument(node.meta.get("val")) for node in numbers}
        given = self._externals | {node: replace(self._externals[node], shape=shape) for node, shape in shapes.items()}
        self.inputs = map_leaves(fx.Node, given.__getitem__, dict(inputs))
        self.values: dict[fx.Node, Any] = {}
        self.written: set[fx.Node] = set()  # the owners of memory that the graph changes

    def read(self, graph: fx.Graph) -> tuple[tuple[Op, ...], list[Any]]:
        """The operations, and the graph's results."""
        self._taken, self._counts, self.values = set(self._reserved), collections.Counter(), dict(self._externals)
        owners, ops = owners_in(graph), []
        self.written = written_in(owners)
        for node in graph.nodes:
            fake = node.meta.get("val")
            if isinstance(fake, SYMBOLIC) and (number := self._number(fake)) is not None:
                self.values[node] = number
            elif node.op == "get_attr":
                if node in self.written:
                    raise RuntimeError("forward writes to a tensor that is no input and no buffer; make it a buffer")
                constant = node.meta.get("constant")
                self.values[node] = _literal(
                    getattr(graph.owning_module, node.target) if constant is None else constant
                )
            elif node.op == "call_function" and (constant := self._constant(node)) and owners[node] not in self.written:
                self.values[node] = constant
            elif node.op == "call_function":
                ops.append(self._op(node))
                self.values[node] = ops[-1].result
        return tuple(ops), self._argument(graph.output_node().args[0])

    def conditions(self, comparisons: Iterable[tuple[Any, str, Any]]) -> tuple[Function, ...]:
        """What the trace assumed of the run-time sizes."""
        # A pass may have tied down a size that was free when it was named.
        tied = {
            name: now for symbol, name in self._symbols.items() if (now := self._shape_env.replace(symbol)) != symbol
        }
        equal = self._derived | tied
        found = [Function("==", (Expression.of(name), self._converted(each))) for name, each in equal.items()]
        guards = self._shape_env.guards if self._shape_env else []
        about_gaps = {guard.expr for guard in guards if _asker(guard).name == "check_contiguous_sizes_strides"}
        about_gaps |= {getattr(expression, "reversed", expression) for expression in about_gaps}
        for guard in guards:
            expression = self._shape_env.replace(guard.expr)
            # Working out strides asks whether a size is 1, or a slice has gaps. Neither changes what is computed.
            only_gaps = guard.expr in about_gaps and not is_models_file(_asker(guard).filename)
            about_strides = getattr(expression, "rel_op", "") == "!=" and (expression.rhs == 1 or only_gaps)
            if not about_strides and expression.free_symbols and expression.free_symbols <= self._symbols.keys():
                found.append(self._converted(expression))
        for left, relation, right in comparisons:
            left, right = self._argument([left, right])
            if None not in (left, right) and left != right and symbols_in([left, right]):
                found.append(Function(relation, (left, right)))
        return tuple(dict.fromkeys(found))

    def _name_size(self, name: str, number: Any) -> None:
        if isinstance(number, torch.SymInt) and number.node.expr.is_Symbol and number.node.expr not in self._symbols:
            self._symbols[number.node.expr], self.sizes[name] = name, number.node.hint
            self._shape_env = number.node.shape_env

    def _input_shape(self, input_name: str, node: fx.Node) -> tuple[Size, ...]:
        shape: list[Size] = []
        for dim, size in enumerate(node.meta["val"].shape):
            if isinstance(size, int) or (expression := size.node.expr).is_number:
                shape.append(int(size))
                continue
            if expression.free_symbols <= self._given:
                shape.append(self._size(size))  # type: ignore[arg-type]
                continue
            name = self._fresh(f"{identifier(input_name)}_dim{dim}" if dim or self.sizes else "batch")
            shape.append(Expression.of(name))
            self.sizes[name] = node.meta.get("largest", {}).get(dim, size.node.hint)
            self._shape_env = size.node.shape_env
            if expression.is_Symbol and expression not in self._symbols:
                self._symbols[expression] = name
            else:
                self._derived[name] = expression
        return tuple(shape)

    def _constant(self, node: Any) -> Value | None:
        """The node's value, if it only moves or casts a number that is written out in the source."""
        source = self.values.get(node.args[0]) if name_of(node) in _KEEP_A_CONSTANT else None
        if not isinstance(source, Value) or source.constant is None:
            return None
        with unset_fake_temporarily():
            exact = torch.tensor(source.constant, dtype=getattr(torch, source.dtype or ""), device="cpu")
            return _literal(exact.to(node.meta["val"].dtype))

    def _op(self, node: Any) -> Op:
        target, arguments = node.target, {name: self._argument(each) for name, each in arguments_of(node).items()}
        if isinstance(target, torch._ops.HigherOrderOperator):
            raise RuntimeError(f"{target.name()} holds a graph of its own, which is not supported")
        if isinstance(target, torch._ops.OpOverload):
            function, positional = str(target), sum(not each.kwarg_only for each in target._schema.arguments)
        else:
            function, positional = f"{target.__module__.lstrip('_')}.{target.__name__}", len(arguments)
        if function == "aten.batch_norm.default" and arguments["momentum"] == CUMULATIVE:
            mean = arguments["running_mean"]
            counter = mean.name.replace("running_mean", "num_batches_tracked") if mean else "1"
            arguments["momentum"] = Code(f"1 / max(1, int({counter}))", counter)
        mutates = bool(written_by(node) or node.meta.get("keeps_its_place"))
        op = Op(
            Value(""), function, arguments, positional, mutates, is_view(node), *_origin(node), "widens" in node.meta
        )
        # These names are the same in training and eval, and whichever sizes vary.
        name = self._fresh("count_batch" if counts_a_batch(op) else op.name)
        return replace(op, result=self._value(name, node.meta.get("val")))

    def _argument(self, nested: Any) -> Any:
        if isinstance(nested, fx.Node):
            return self.values[nested]
        if isinstance(nested, list | tuple):
            return [self._argument(item) for item in nested]
        if isinstance(nested, SYMBOLIC):
            return self._number(nested)
        if isinstance(nested, torch.device):
            return DEVICE
        return Code(str(nested)) if isinstance(nested, torch.dtype | torch.layout | torch.memory_format) else nested

    def _value(self, name: str, fake: Any) -> Value:
        # A shape that depends on data keeps the tensor away from every template.
        if not isinstance(fake, torch.Tensor) or None in (shape := tuple(map(self._size, fake.shape))):
            return Value(name, is_contiguous=is_contiguous(fake))
        strides = tuple(map(self._size, fake.stride())) if fake.layout == torch.strided else ()
        return Value(name, shape, _dtype(fake), None, strides, is_contiguous(fake))  # type: ignore[arg-type]

    def _size(self, size: Any) -> Size | None:
        found = size if isinstance(size, int) else self._converted(size.node.expr)
        return Expression.of(found) if isinstance(found, Function) else found

    def _number(self, number: Any) -> Any:
        """A symbolic number as an argument, or None where it depends on data."""
        if is_from_data(number):
            return None
        return self._size(number) if isinstance(number, torch.SymInt) else self._converted(number.node.expr)

    def _convert(self, expression: Any) -> Any:
        return from_sympy(expression, self._symbols) if expression.free_symbols <= self._symbols.keys() else None

    def _fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def _origin(node: fx.Node) -> tuple[str, str]:
    """The path of a node's module, and its innermost line outside PyTorch."""
    stack = node.meta.get("nn_module_stack", {}).values()
    paths = [path for path, _ in stack if not path.startswith("G['__import_")]  # a library's global is no layer
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    lines = [f"{file}:{line}" for file, line in frames if is_models_file(file)]
    # Dynamo spells a path as the Python that reaches the module. Behind a decorator, `self` is `args[0]`.
    path = re.sub(r"^L(\['args'\]\[0\]|\['\w+'\])\.?|^G\['|_modules\['|'\]", "", paths[-1]) if paths else ""
    return path, lines[-1] if lines else ""


def _asker(guard: Any) -> FrameSummary:
    frame = guard.sloc.framework_loc
    return frame if isinstance(frame, FrameSummary) else FrameSummary("", 0, "")


def _dtype(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


@unset_fake_temporarily()  # torch.compile calls its backend inside a fake mode
def _literal(tensor: torch.Tensor) -> Value:
    values = repr(tensor.tolist()).replace("inf", "math.inf").replace("nan", "math.nan")
    text = f"torch.tensor({values}, dtype={tensor.dtype}, device={DEVICE.text})"
    return Value(text, tuple(tensor.shape), _dtype(tensor), None if tensor.dim() else tensor.item())

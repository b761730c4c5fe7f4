"""Watching Dynamo trace a layer's forward. Its graph alone would not say which node is which argument or result.

This wraps a private method of Dynamo's, and only once a template has been given. It changes nothing that is traced.
"""

import functools
import inspect
import itertools
import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo import symbolic_convert, variables
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource

from autotune.frontend.custom.expressions import spelled
from autotune.ir.graph import attribute_path

_CALLS, _RESULTS, _OPEN = "autotune_calls", "autotune_results", "_autotune_call"
_WATCHED: set[str] = set()  # the names of classes


@dataclass(eq=False)
class Call:
    """One call of a layer. Its nodes are marked with it, since later steps of Dynamo's may rename and copy them."""

    kinds: list[type]  # the watched classes whose forward it runs
    layer: "weakref.ref[nn.Module]"
    source: Any  # how Dynamo's guards reach the layer
    autocast: dict[str, torch.dtype]  # by the types of device for which it is on
    is_grad_enabled: bool
    named: dict[str, Any] = field(default_factory=dict)  # its arguments and tensors, as fakes, numbers or None
    results: int | None = None  # how many tensors it made and returned. None where the graph breaks before that

    def position_of(self, node: fx.Node) -> int | None:
        return node.meta.get(_RESULTS, {}).get(self)  # type: ignore[no-any-return]

    def attributes(self, guarded: Collection[str]) -> dict[str, int | float]:
        """The numbers on the layer and its parts. Dynamo compiles again when one with a `guarded` name changes."""
        layer, found = self.layer(), {}
        for path, value in _attributes(layer) if layer is not None else ():
            if type(value) in (int, float, bool):
                found[spelled(attribute_path(path))] = value
                if path.rpartition(".")[2] in guarded and self.source:
                    source = functools.reduce(AttrSource, path.split("."), self.source)
                    install_guard(source.make_guard(GuardBuilder.CONSTANT_MATCH))
        return found


def watch(names: Collection[str]) -> None:
    """For a backend to call. If those classes were not watched yet, Dynamo traces its frame again."""
    if not _WATCHED.issuperset(names):
        if not _WATCHED:
            translator: Any = symbolic_convert.InstructionTranslatorBase
            translator.run = _watching(translator.run)
        _WATCHED.update(names)
        raise TensorifyScalarRestartAnalysis(restart_reason="autotune has templates for layers")
    frame: Any = symbolic_convert.InstructionTranslator.current_tx()
    if finish := vars(frame).pop(_OPEN, None):  # the compiled frame is itself such a forward
        finish(frame.stack[-1] if frame.current_instruction.opname == "RETURN_VALUE" else None)


def calls_in(graph: fx.Graph) -> dict[Call, list[fx.Node]]:
    """Each with its nodes. One that holds another comes before it."""
    found: dict[Call, list[fx.Node]] = {}
    for node in graph.nodes:
        for call in node.meta.get(_CALLS, ()) if node.op not in ("placeholder", "output") else ():
            found.setdefault(call, []).append(node)
    return found


def _watching(run: Any) -> Any:
    @functools.wraps(run)
    def watched(frame: Any) -> None:
        if not (call := _call_of(frame)):
            return run(frame)  # type: ignore[no-any-return]
        names = inspect.getargs(frame.f_code)
        given = {name: _local(frame, name) for name in (*names.args[1:], names.varargs, names.varkw) if name}
        graph = frame.output.current_tracer.graph
        finish = functools.partial(_finish, call, given, frame.output, graph, next(iter(reversed(graph.nodes)), None))
        if frame is frame.output.root_tx:  # whose run includes the backend's
            setattr(frame, _OPEN, finish)
            return run(frame)  # type: ignore[no-any-return]
        run(frame)
        return finish(frame.symbolic_result)

    return watched


def _call_of(frame: Any) -> Call | None:
    code = frame.f_code
    if "forward" not in code.co_name or not code.co_argcount:
        return None
    owner = _local(frame, code.co_varnames[0])
    layer = owner.peek_value() if _is_lazy(owner) else getattr(owner, "value", None)
    watched = (kind for kind in type(layer).__mro__ if kind.__name__ in _WATCHED and issubclass(kind, nn.Module))
    kinds: list[type] = [it for it in watched if getattr(inspect.unwrap(it.forward), "__code__", None) is code]
    if not kinds:
        return None
    autocast = {it: torch.get_autocast_dtype(it) for it in ("cuda", "cpu") if torch.is_autocast_enabled(it)}
    return Call(kinds, weakref.ref(layer), owner.source, autocast, torch.is_grad_enabled())  # type: ignore[arg-type]


def _finish(call: Call, given: dict[str, Any], output: Any, graph: fx.Graph, last: fx.Node | None, result: Any) -> None:
    made = set(itertools.takewhile(lambda node: node is not last, reversed(graph.nodes)))
    for node in made:
        node.meta[_CALLS] = call, *node.meta.get(_CALLS, ())
    if result is None or (layer := call.layer()) is None:
        return
    returned = (node for _, node in _leaves("", result) if isinstance(node, fx.Node) and node.op != "placeholder")
    results = [it for it in dict.fromkeys(returned) if it in made and torch.is_tensor(it.meta.get("example_value"))]
    for position, node in enumerate(results):
        node.meta[_RESULTS] = {**node.meta.get(_RESULTS, {}), call: position}
    call.results = len(results)

    inputs = output.root_tracer.graph.find_nodes(op="placeholder")
    fakes = {
        id(node.meta["grapharg"].example): node.meta["example_value"] for node in inputs if "grapharg" in node.meta
    }
    for path, value in _attributes(layer):
        if value is None or (torch.is_tensor(value) and id(value) in fakes):
            call.named[spelled(attribute_path(path))] = None if value is None else fakes[id(value)]
    for name, leaf in itertools.chain(*map(_leaves, given, given.values())):
        call.named[name] = leaf.meta.get("example_value") if isinstance(leaf, fx.Node) else leaf


def _attributes(layer: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, part in layer.named_modules():
        for name, value in (vars(part) | part._parameters | part._buffers).items():
            yield f"{path}.{name}".lstrip("."), value


def _local(frame: Any, name: str) -> Any:
    """One that an inner function reads is in a cell."""
    value = frame.symbolic_locals.get(name) or getattr(frame, "symbolic_cellvars", {}).get(name)
    return frame.output.side_effects.load_cell(value) if type(value) is variables.CellVariable else value


def _is_lazy(value: Any) -> bool:
    """`isinstance` would make Dynamo read it, and guard it."""
    return issubclass(type(value), variables.LazyVariableTracker) and not value.is_realized()


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The nodes and numbers in one of Dynamo's values, each with the expression that reaches it."""
    if _is_lazy(value):  # nothing has read it
        yield from [(name, None)] * (value.peek_value() is None)
    elif isinstance(value, variables.TensorVariable | variables.SymNodeVariable):
        yield name, value.as_proxy().node
    elif isinstance(value, variables.ConstantVariable):
        yield from [(name, value.value)] * (type(value.value) in (int, float, bool, type(None)))
    elif isinstance(items := getattr(value, "items", None), list | tuple):
        for at, item in enumerate(items):
            yield from _leaves(f"{name}[{at}]", item)
    elif isinstance(items, dict):
        for key, item in items.items():
            if key.vt.is_python_constant():
                yield from _leaves(f"{name}[{key.vt.as_python_constant()!r}]", item)

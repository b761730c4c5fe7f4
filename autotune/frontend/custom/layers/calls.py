"""Watching Dynamo trace a layer's forward. Its graph alone would not say which node is which argument or result.

This wraps a private method of Dynamo's. The wrapper acts only under a `torch.compile` that has templates.
"""

import functools
import inspect
import itertools
import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo import symbolic_convert, variables
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, LocalSource

from autotune.frontend.custom.expressions import numbers_in, spelled
from autotune.ir.graph import attribute_path

Kind = type | str  # a layer's class, or its name
_CALLS = "autotune_calls"  # in a node's meta: the calls that made it, the outermost first
_KINDS = "_autotune_kinds"  # on the backend of one `torch.compile`: what is watched
_FINISH = "_autotune_finish"  # on the compiled frame, if that is itself a watched forward


@dataclass(eq=False)
class Call:
    """One call of a layer's forward."""

    kind: Kind
    layer: "weakref.ref[nn.Module]"
    source: Any  # how Dynamo's guards reach the layer
    autocast: dict[str, torch.dtype]  # by the types of device for which it is on
    is_grad_enabled: bool
    named: dict[str, Any] = field(default_factory=dict)  # its arguments and tensors, as fakes, numbers or None
    returned: list[fx.Node] | None = None  # the tensors that it made and returned. None if the graph breaks first
    at_return: list[tuple[torch.Tensor, str, bool]] = field(default_factory=list)  # fake, layout, requires_grad

    def is_outdated(self) -> bool:
        """Dynamo has one fake for each tensor, and a later `t_()` or `detach_()` changes it."""
        return any(_layout(it) != layout or (needed and not it.requires_grad) for it, layout, needed in self.at_return)

    def attributes(self, guarded: Collection[str]) -> dict[str, int | float]:
        """The numbers on the layer and its parts. Dynamo compiles again when one with a `guarded` name changes."""
        layer, found = self.layer(), dict[str, int | float]()
        for path, value in _attributes(layer) if layer is not None else ():
            found |= (numbers := numbers_in(spelled(attribute_path(path)), value))
            if numbers and path.rpartition(".")[2] in guarded and self.source:
                source = functools.reduce(AttrSource, path.split("."), self.source)
                install_guard(source.make_guard(GuardBuilder.CONSTANT_MATCH))
        return found


def watch(kinds: Collection[Kind], module: fx.GraphModule) -> None:
    """For a backend to call first. If those were not watched yet, Dynamo traces its frame again."""
    frame: Any = symbolic_convert.InstructionTranslator.current_tx()
    watched: frozenset[Kind] = getattr(_backend_of(frame), _KINDS, frozenset())
    if not watched.issuperset(kinds):
        _wrap_dynamo()
        setattr(_backend_of(frame), _KINDS, watched.union(kinds))
        frame.speculation_log.clear()  # it depends on the number of nodes, to which the watcher adds
        raise TensorifyScalarRestartAnalysis(restart_reason="autotune has templates for layers")
    if finish := vars(frame).pop(_FINISH, None):
        finish(frame.stack[-1] if frame.current_instruction.opname == "RETURN_VALUE" else None)
    for part in (each for each in module.modules() if isinstance(each, fx.GraphModule)):
        for end in part.graph.find_nodes(op="call_function", target=_returns):
            end.meta[_CALLS][-1].returned = end.all_input_nodes
            part.graph.erase_node(end)
        part.recompile()


def calls_in(graph: fx.Graph) -> dict[Call, list[fx.Node]]:
    """Each with its nodes. One that holds another comes before it."""
    found: dict[Call, list[fx.Node]] = {}
    for node in graph.nodes:
        for call in node.meta.get(_CALLS, ()) if node.op not in ("placeholder", "output") else ():
            found.setdefault(call, []).append(node)
    return found


def kind_of(layer: object, kinds: Collection[Kind], code: CodeType | None = None) -> Kind | None:
    """The nearest of its classes among those. With `code`, only one that has this as its forward."""
    classes = (each for each in type(layer).__mro__ if issubclass(each, nn.Module))
    matches = ((each, kind) for each in classes for kind in (each, each.__name__) if kind in kinds)
    return next((kind for each, kind in matches if not code or _code_of(each) is code), None)


def name_of(kind: Kind) -> str:
    return kind if isinstance(kind, str) else kind.__name__


def _code_of(layer: type[nn.Module]) -> CodeType | None:
    return getattr(inspect.unwrap(layer.forward), "__code__", None)


@fx.node.has_side_effect
def _returns(*results: torch.Tensor) -> None:
    """Ends a call until the backend has the graph, or Dynamo would drop the results that the model ignores."""


def _backend_of(frame: Any) -> object:
    backend = frame.output.compiler_fn
    return backend.__self__ if inspect.ismethod(backend) else backend  # under DistributedDataParallel it is a method


@functools.cache
def _wrap_dynamo() -> None:
    translator: Any = symbolic_convert.InstructionTranslatorBase
    translator.run = _watching(translator.run)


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
            setattr(frame, _FINISH, finish)
            return run(frame)  # type: ignore[no-any-return]
        run(frame)
        return finish(frame.symbolic_result)

    return watched


def _call_of(frame: Any) -> Call | None:
    code, kinds = frame.f_code, getattr(_backend_of(frame), _KINDS, ())
    if not (kinds and "forward" in code.co_name and code.co_argcount):
        return None
    owner = _local(frame, code.co_varnames[0])
    layer = owner.peek_value() if _is_lazy(owner) else getattr(owner, "value", None)
    if not (kind := kind_of(layer, kinds, code)):
        return None
    autocast = {it: torch.get_autocast_dtype(it) for it in ("cuda", "cpu") if torch.is_autocast_enabled(it)}
    return Call(kind, weakref.ref(layer), owner.source, autocast, torch.is_grad_enabled())  # type: ignore[arg-type]


def _finish(call: Call, given: dict[str, Any], output: Any, graph: fx.Graph, last: fx.Node | None, result: Any) -> None:
    made = set(itertools.takewhile(lambda node: node is not last, reversed(graph.nodes)))
    for node in made:
        node.meta[_CALLS] = call, *node.meta.get(_CALLS, ())
    if result is None or (layer := call.layer()) is None:
        return
    returned = (node for _, node in _leaves("", result) if isinstance(node, fx.Node) and node.op != "placeholder")
    results = [it for it in dict.fromkeys(returned) if it in made and torch.is_tensor(it.meta.get("example_value"))]
    if any(node.op.startswith("call") for node in made):
        graph.call_function(_returns, tuple(results)).meta |= {_CALLS: (call,), "example_value": None}

    inputs = output.root_tracer.graph.find_nodes(op="placeholder")
    fakes = {
        id(node.meta["grapharg"].example): node.meta["example_value"] for node in inputs if "grapharg" in node.meta
    }
    for path, value in _attributes(layer):
        if value is None or (torch.is_tensor(value) and id(value) in fakes):
            call.named[spelled(attribute_path(path))] = None if value is None else fakes[id(value)]
    for name, leaf in itertools.chain(*map(_leaves, given, given.values())):
        call.named[name] = leaf.meta.get("example_value") if isinstance(leaf, fx.Node) else leaf
    tensors = filter(torch.is_tensor, [*call.named.values(), *(node.meta["example_value"] for node in results)])
    call.at_return = [(each, _layout(each), each.requires_grad) for each in tensors]


def _layout(fake: torch.Tensor) -> str:
    return repr([fake.shape, fake.stride() if fake.layout == torch.strided else None])


def _attributes(layer: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, part in layer.named_modules():
        for name, value in (vars(part) | part._parameters | part._buffers).items():
            yield f"{path}.{name}".lstrip("."), value


def _local(frame: Any, name: str) -> Any:
    """One that an inner function reads is in a cell. From torch 2.15 on, Dynamo leaves out one that nothing reads."""
    value = frame.symbolic_locals.get(name) or getattr(frame, "symbolic_cellvars", {}).get(name)
    if value is None and name in frame.f_locals:
        return variables.LazyVariableTracker.create(frame.f_locals[name], LocalSource(name, is_input=True))
    return frame.output.side_effects.load_cell(value) if type(value) is variables.CellVariable else value


def _is_lazy(value: Any) -> bool:
    """`isinstance` would make Dynamo read it, and guard it."""
    return issubclass(type(value), variables.LazyVariableTracker) and not value.is_realized()


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The nodes and numbers in one of Dynamo's values, each with the expression that reaches it."""
    if _is_lazy(value):  # nothing has read it
        if value.peek_value() is None:
            yield name, None
    elif isinstance(value, variables.TensorVariable | variables.SymNodeVariable):
        yield name, value.as_proxy().node
    elif isinstance(value, variables.ConstantVariable):
        if type(value.value) in (int, float, bool, type(None)):
            yield name, value.value
    elif isinstance(items := getattr(value, "items", None), list | tuple):
        for at, item in enumerate(items):
            yield from _leaves(f"{name}[{at}]", item)
    elif isinstance(items, dict):
        for key, item in items.items():
            if key.vt.is_python_constant():
                yield from _leaves(f"{name}[{key.vt.as_python_constant()!r}]", item)

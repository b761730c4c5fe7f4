"""Recording the operators that Python calls on fake tensors, as nodes of a torch.fx graph.

The graph has the form of torch.export's: composite operators such as `linear` are whole, and writes are in place.
"""

import contextlib
import ctypes
import functools
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from autotune.ir.fakes import RECURRENCES, Fakes, aten
from autotune.ir.graph import leaves_of
from autotune.ir.nodes import arguments_of, origin_of
from autotune.ir.strides import is_contiguous

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NEVER_CAST = re.compile(r"(batch|instance|group|layer)_norm|dropout|softmax|max_pool[12]d|relu6|type_as|item")


class Recorder(TorchDispatchMode):
    """A dispatch mode that adds a node for each operator, at the graph's insertion point."""

    supports_higher_order_operators = True  # in order to refuse them

    def __init__(self, graph: fx.Graph, fakes: Fakes) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph, self.fakes = graph, fakes
        self.origin: Mapping[str, Any] = {}  # what new nodes say of where they come from
        self.recorded: list[fx.Node] = []
        self._nodes: dict[int, tuple[torch.Tensor, fx.Node]] = {}  # by the id of the tensor, which it keeps alive
        self._from_data: dict[Any, fx.Proxy] = {}  # the symbols of numbers that depend on a tensor's values

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        # Autograd is what would take composite operators apart.
        above = torch._C._AutoDispatchBelowADInplaceOrView  # type: ignore[attr-defined]
        with _with_cuda_devices(), self.fakes.mode, torch.no_grad(), torch._C._EnablePythonDispatcher(), above(), self:
            yield

    def placeholder(self, tensor: torch.Tensor) -> fx.Node:
        return self._bound(self.graph.placeholder("tensor"), tensor)

    def tensors(self, nested: Any) -> Any:
        """In place of each node, a tensor that stands for it."""

        def tensor(node: fx.Node) -> Any:
            if not isinstance(value := node.meta["val"], torch.Tensor):
                return value
            alias = self.fakes.alias(value)
            self._nodes[id(alias)] = alias, node
            return alias

        return fx.map_arg(nested, tensor)

    def nodes(self, nested: Any) -> Any:
        """In place of each tensor, the node that holds its present value."""
        return fx.node.map_aggregate(nested, self._node)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        if isinstance(func, torch._ops.HigherOrderOperator):
            raise RuntimeError(f"{func.name()} holds a graph of its own, which is not supported")
        if func is aten.detach_.default:
            return args[0]
        with torch.overrides.enable_reentrant_dispatch():
            if torch._C._is_any_autocast_enabled() and _hides_casts(func):
                with self:
                    return func.decompose(*args, **(kwargs or {}))
        return self._record(func, args, kwargs or {})

    def _record(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        given = self.nodes((tuple(args), dict(kwargs)))
        if func is aten.detach.default and "pin_memory" in (made := given[0][0]).kwargs and not made.users:
            return self.tensors(made)  # zeros() and its like detach what they have made
        if func is aten.lift_fresh.default:  # torch.tensor(), which makes another one on every call
            func = aten.lift_fresh_copy.default
        elif any(_is_real(leaf) for leaf in leaves_of([args, kwargs])):
            args, kwargs = self.tensors(given)
        if torch.Tag.inplace_view in func.tags:  # earlier nodes keep the sizes that it had
            for node in self.graph.nodes:
                if node.meta.get("val") is args[0]:
                    node.meta["val"] = self.fakes.alias(args[0])
        result = self.fakes.call(func, args, kwargs)
        asks_for_layout = func is aten.contiguous.default or any(
            isinstance(each, torch.memory_format) and each != torch.preserve_format
            for each in (*args, *kwargs.values())
        )
        if asks_for_layout and result is args[0] and not func._schema.is_mutable:  # other strides would make it a copy
            result = self.fakes.alias(result)
        # Sizes, and what follows from them, need no node: the graph's conditions hold them.
        if any(each is None or torch.is_tensor(each) or is_from_data(each) for each in leaves_of(result)):
            self._bound(self._add(func, *given), result)
        return result

    def _add(self, target: Any, args: Any, kwargs: Any = None) -> fx.Node:
        node = self.graph.call_function(target, args, kwargs)
        node.meta |= {**self.origin, "is_as_written": True}
        self.recorded.append(node)
        return node

    def _bound(self, node: fx.Node, result: Any) -> fx.Node:
        node.meta["val"] = result
        if isinstance(result, list | tuple):
            for at, item in enumerate(result):
                self._bound(self._add(operator.getitem, (node, at)), item)
        elif isinstance(result, torch.Tensor):
            self._nodes[id(result)] = result, node
            if not is_contiguous(result):  # asked first from here, a condition shows that it is only about gaps
                torch._prims_common.is_contiguous_or_false(result)
            for dim, size in enumerate(result.shape):
                if self._is_new_number(size):
                    self._bound(self._add(aten.sym_size.int, (node, dim)), size)
        elif self._is_new_number(result):
            self._from_data[result.node._expr] = fx.Proxy(node, fx.proxy.GraphAppendingTracer(self.graph))
        return node

    def _is_new_number(self, number: Any) -> bool:
        return is_from_data(number) and number.node._expr not in self._from_data

    def _node(self, leaf: Any) -> Any:
        if isinstance(leaf, SYMBOLIC):
            return self._number(leaf)
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if id(leaf) not in self._nodes:
            if not _is_real(leaf) or leaf.is_meta:
                raise RuntimeError("forward reads a tensor that is no input and no attribute; make it a buffer")
            node = self.graph.create_node("get_attr", "constant")
            fake = self.fakes.empty(leaf.shape, leaf.stride(), leaf.dtype, leaf.device)
            node.meta |= {"val": fake, "constant": leaf}
            self._nodes[id(leaf)] = leaf, node
        return self._nodes[id(leaf)][1]

    def _number(self, number: Any) -> fx.Node:
        """A size needs no operands, as its expression says all. What depends on data is computed step by step."""
        expression, tracer = number.node._expr, fx.proxy.GraphAppendingTracer(self.graph)
        if expression in self._from_data:
            return self._from_data[expression].node
        if not free_unbacked_symbols(expression):
            return self._bound(self._add(int, ()), number)
        as_size = functools.partial(number.node.shape_env.create_symintnode, hint=None)
        sizes = {each: fx.Proxy(self._number(as_size(each)), tracer) for each in expression.free_symbols}
        return self._bound(sympy_interp(PythonReferenceAnalysis, sizes | self._from_data, expression).node, number)


def rewrite(node: fx.Node, function: Callable[[dict[str, Any]], Any]) -> fx.Node:
    """Replaces the node by what the function does with its arguments, and returns the last of that."""
    recorder = Recorder(node.graph, Fakes(node.meta["val"].fake_mode))
    recorder.origin = origin_of(node)
    with node.graph.inserting_before(node), recorder.recording():
        result = function(dict(recorder.tensors(arguments_of(node))))
    last: fx.Node = recorder.nodes(result)
    node.replace_all_uses_with(last)
    node.graph.erase_node(node)
    return last


def rewrite_results(node: Any, function: Callable[[dict[str, Any]], Sequence[Any]], **more: fx.Node) -> None:
    """As `rewrite`, for a node with several results. The function also gets `more` among the arguments."""
    recorder = Recorder(node.graph, Fakes(node.args[0].meta["val"].fake_mode))
    recorder.origin = origin_of(node)
    with node.graph.inserting_before(node), recorder.recording():
        results = recorder.nodes(function(dict(recorder.tensors(arguments_of(node) | more))))
    for pick in list(node.users):
        pick.replace_all_uses_with(results[pick.args[1]])
        node.graph.erase_node(pick)
    node.graph.erase_node(node)


def insert(source: fx.Node, function: Callable[[Any], Any]) -> fx.Node:
    """Adds what the function does with the node's result right after it, and returns the last of that."""
    recorder, place = Recorder(source.graph, Fakes(source.meta["val"].fake_mode)), source.next
    recorder.origin = origin_of(source)
    while place.op == "placeholder":
        place = place.next
    with source.graph.inserting_before(place), recorder.recording():
        result = function(recorder.tensors(source))
    return recorder.nodes(result)  # type: ignore[no-any-return]


@contextlib.contextmanager
def _with_cuda_devices() -> Iterator[None]:
    """Indexing first switches to its tensor's device, and a build without CUDA has no code that switches to a GPU.

    So that gets the CPU's, which does nothing. FakeTensorMode does the same for a build with CUDA that finds no GPU.
    """
    if torch.backends.cuda.is_built():
        yield
        return
    library = ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob("libc10.*"))))
    by_device = (ctypes.c_void_p * 2).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    for_cpu, before = by_device
    by_device[1] = for_cpu
    try:
        yield
    finally:
        by_device[1] = before


def _hides_casts(func: Any) -> bool:
    """Autocast's casts are recorded like any others, unless it makes them inside a composite operator."""
    if func in RECURRENCES:
        raise RuntimeError("a recurrent layer under autocast cannot be traced, as its type depends on the GPU")
    keys = [f"Autocast{device.upper()}" for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    is_cast = any(torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key) for key in keys)
    return func._can_decompose() and not (is_cast or func.is_view or _NEVER_CAST.search(func.name()))


def _is_real(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and not isinstance(leaf, FakeTensor)


def is_from_data(number: Any) -> bool:
    return isinstance(number, SYMBOLIC) and bool(free_unbacked_symbols(number.node._expr))

"""A layer's forward, and autograd's backward of it, as graphs of ATen: what a template's kernels are gated against."""

import ast
import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch.compile_utils import fx_graph_cse
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from autotune.frontend.custom.binding import output_names
from autotune.frontend.custom.template import Template
from autotune.ir.fakes import aten, storage_of
from autotune.ir.graph import leaves_of
from autotune.ir.nodes import can_draw, owners_in, written_in
from autotune.ir.strides import is_contiguous, memory_order


class UnfitError(Exception):
    """No template can take the place of this call. The message ends a sentence about the layer."""


@dataclass(frozen=True)
class Traced:
    module: fx.GraphModule
    taken: list[int]  # which of the offered tensors it takes. It takes all sizes

    @property
    def operands(self) -> list[Any]:
        return [node.meta["val"] for node in self.module.graph.find_nodes(op="placeholder")]

    @property
    def results(self) -> list[Tensor]:
        return [node.meta["val"] for node in _results(self.module)]


@dataclass(frozen=True)
class Layer:
    """The part of Dynamo's graph that one call made."""

    module: fx.GraphModule  # it takes the tensors and then the sizes
    tensors: Sequence[Tensor]
    sizes: Sequence[torch.SymInt]
    positions: Mapping[str, int]  # of the tensors, by their names
    numbers: Mapping[str, int | float]
    autocast: Mapping[str, torch.dtype]
    template: Template

    def forward(self, saved: Mapping[str, str]) -> Traced:
        """Its results, and then the `saved` expressions."""
        module = traced(lambda *given: _apart(self._run(given, saved), given), [*self.tensors, *self.sizes])
        owners = owners_in(module.graph)
        if any(node.op == "placeholder" for node in written_in(owners)):
            raise UnfitError("writes to an argument or a buffer")
        for node in module.graph.nodes:
            values = [each for each in leaves_of(node.meta.get("val")) if torch.is_tensor(each)]
            if can_draw(node):
                raise UnfitError("draws random numbers")
            if any(free_unbacked_symbols(each) for each in values):
                raise UnfitError("has a size that depends on data")
            if isinstance(node.target, torch._ops.OperatorBase) and not str(node.target).startswith("aten."):
                raise UnfitError(f"calls {node.target}, which only this process can run")
        return Traced(module, list(range(len(self.tensors))))

    def backward(
        self, forward: Traced, saved: Mapping[str, str], wanted: Sequence[int], read: Collection[int] | None
    ) -> Traced:
        """The gradients of the `wanted` tensors, from the tensors, the forward's results and their tangents.

        `read` are the positions among those that a template's backward names. None asks for autograd's own backward.
        """
        count, results = len(self.tensors), forward.results
        tangents = [each.new_empty(each.shape) for each in results[: len(results) - len(saved)]]
        offered = [*self.tensors, *results, *tangents]

        def joint(*given: Any) -> list[Tensor]:
            leaves = [it.detach().requires_grad_(at in wanted) for at, it in enumerate(given[:count])]
            with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
                made = self._run([*leaves, *given[len(offered) :]], saved)
                pairs = zip(made, given[count + len(results) : len(offered)], strict=False)
                roots = {root: tangent for root, tangent in pairs if root.requires_grad}
                inputs = [leaves[at] for at in wanted]
                found = torch.autograd.grad([*roots], inputs, [*roots.values()], allow_unused=True) if roots else ()
            pairs = zip(inputs, found or [None] * len(inputs), strict=True)
            gradients = [torch.zeros_like(leaf) if it is None else it for leaf, it in pairs]
            return [*made, *(gradients if read is None else _apart([it.contiguous() for it in gradients], given))]

        module = traced(joint, [*offered, *self.sizes])
        if not written_in(owners_in(module.graph)):
            module.graph = fx_graph_cse(module.graph)  # a saved expression may be one of the layer's own
        placeholders, made = module.graph.find_nodes(op="placeholder"), _results(module)
        for at, node in enumerate(made[: len(results)], count):  # as autograd does, it reads what the forward left
            if (read is None or at in read) and node.op != "placeholder":
                node.replace_all_uses_with(placeholders[at])
        module.graph.output_node().args = (_results(module)[len(results) :],)
        module.graph.eliminate_dead_code()
        taken = [at for at in range(len(offered)) if placeholders[at].users or at in (read or ())]
        for at in set(range(len(offered))) - set(taken):
            module.graph.erase_node(placeholders[at])
        module.recompile()
        return Traced(module, taken)

    def _run(self, given: Sequence[Any], saved: Mapping[str, str]) -> list[Tensor]:
        with self._in_its_autocast():
            results = list(self.module(*given))
            named = {**self.numbers, **{name: given[at] for name, at in self.positions.items()}}
            named |= zip(output_names(len(results)), results, strict=True)
            return [*results, *(self._evaluated(name, text, named) for name, text in saved.items())]

    @contextlib.contextmanager
    def _in_its_autocast(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            yield

    def _evaluated(self, name: str, text: str, named: Mapping[str, Any]) -> Tensor:
        class Lookups(ast.NodeTransformer):
            def visit(self, node: ast.AST) -> Any:
                is_named = isinstance(node, ast.expr) and ast.unparse(node) in named
                return ast.Name(f"named[{ast.unparse(node)!r}]") if is_named else self.generic_visit(node)

        try:
            code = ast.unparse(Lookups().visit(ast.parse(text.strip(), mode="eval")))
            return eval(code, {"torch": torch, "named": named}).detach().contiguous()  # type: ignore[no-any-return]
        except Exception as error:
            known = ", ".join(["torch", *named])
            raise self.template.mistake(name, f"{name} gives no tensor: {error!r}. Known are: {known}.") from None


def traced(function: Callable[..., Sequence[Tensor]], fakes: Sequence[Any]) -> fx.GraphModule:
    """The function as a graph of ATen. Its views become reshapes, so that it takes tensors of any strides."""
    mode: Any = next((each.fake_mode for each in fakes if hasattr(each, "fake_mode")), None) or detect_fake_mode()
    with mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
        apart = (each.detach() if torch.is_tensor(each) else each for each in fakes)
        module = make_fx(lambda *given: function(*given))(*apart)
    for node in module.graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    module.recompile()
    return module


def _apart(results: Sequence[Tensor], given: Sequence[Any]) -> list[Tensor]:
    """The results, each dense and with memory of its own, as a kernel's are."""
    taken, apart = {storage_of(each) for each in given if torch.is_tensor(each)}, []
    for each in results:
        is_own = storage_of(each) not in taken and (is_contiguous(each) or memory_order(each))
        apart.append(each if is_own else each.clone(memory_format=torch.contiguous_format))
        taken.add(storage_of(each))
    return apart


def _results(module: fx.GraphModule) -> list[fx.Node]:
    return list(leaves_of(module.graph.output_node().args[0]))

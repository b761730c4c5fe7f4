"""The forward and the backward of a function of tensors, traced without Dynamo: for a problem file's module."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch._functorch.aot_autograd import aot_function
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from autotune.frontend.live.inputs import mark_backward
from autotune.frontend.live.joint import DECOMPOSITIONS, partition
from autotune.frontend.live.segments import extracted

Flat = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]


@dataclass(frozen=True)
class Halves:
    """Values are numbered: the function's tensors, the forward's results, and then the tangents."""

    forward: fx.GraphModule  # it takes all those tensors. Its first results are the function's
    backward: fx.GraphModule
    operands: Sequence[int]  # the values that the backward takes
    visible: int  # how many results the function has
    tangents: Sequence[int]  # those of them that have one
    gradients: Sequence[int]  # the tensors for which the backward has a result
    differentiated: Sequence[int] = ()  # those that were asked for one


class _TracedError(Exception):
    """Ends AOTAutograd's work once the joint graph has been cut."""


def halves_of(function: Flat, tensors: Sequence[torch.Tensor], free: Sequence[Collection[int]], inputs: int) -> Halves:
    """`free` has each tensor's dimensions whose sizes vary. Those after the first `inputs` are weights."""
    mode, is_differentiable = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True), list[bool]()

    def fake(tensor: torch.Tensor, dims: Collection[int]) -> torch.Tensor:
        kinds = [DimDynamic.DYNAMIC if dim in dims else DimDynamic.STATIC for dim in range(tensor.dim())]
        return mode.from_tensor(tensor, symbolic_context=StatelessSymbolicContext(kinds))

    def traced(*given: torch.Tensor) -> list[torch.Tensor]:
        """Where results share memory, AOTAutograd would add others."""
        taken, results = {each.untyped_storage() for each in given}, []
        for result in function(given):
            results.append(result.clone() if result.untyped_storage() in taken else result)
            taken.add(result.untyped_storage())
        is_differentiable[:] = [each.requires_grad for each in results]
        if not any(is_differentiable):
            raise ValueError("none of its results has a gradient")
        return results

    def cut(*arguments: Any, **keywords: Any) -> None:
        raise _TracedError(*partition(*arguments, **keywords))

    try:
        with torch.enable_grad():
            aot_function(traced, cut, partition_fn=cut, decompositions=DECOMPOSITIONS)(*map(fake, tensors, free))
    except _TracedError as found:
        halves = _numbered(found.args[0], found.args[1], is_differentiable, inputs)
        return replace(halves, differentiated=[at for at, each in enumerate(tensors) if each.requires_grad])
    raise AssertionError("AOTAutograd has not cut the graph")


def _numbered(forward: fx.GraphModule, backward: fx.GraphModule, has_tangent: Sequence[bool], inputs: int) -> Halves:
    """The forward no longer returns its own arguments, nor a result twice."""
    given, returned = forward.graph.find_nodes(op="placeholder"), _results(forward)
    marks = {node.name: {"is_static": True, "is_weight": True} for node in given[inputs:]}
    for node in given[inputs:]:
        node.meta |= marks[node.name]
    mark_backward(backward, marks)
    visible = list(returned[: len(has_tangent)])
    results = visible + [node for node in dict.fromkeys(returned) if node not in visible and node not in given]
    taken = backward.graph.find_nodes(op="placeholder")
    tangents = [node for node in taken if node.meta["is_gradient"]]
    numbers = {node.name: at for at, node in enumerate([*given, *results, *tangents])}
    gradients = {at: node for at, node in enumerate(_results(backward)) if node is not None}
    return Halves(
        _returning(forward, results),
        _returning(backward, list(gradients.values())),
        [numbers[node.name] for node in taken],
        len(visible),
        [at for at, has in enumerate(has_tangent) if has],
        list(gradients),
    )


def _results(module: fx.GraphModule) -> Any:
    return module.graph.output_node().args[0]


def _returning(module: fx.GraphModule, results: Sequence[fx.Node]) -> fx.GraphModule:
    inner = (node for node in module.graph.nodes if node.op not in ("placeholder", "output"))
    return extracted(module, module.graph.find_nodes(op="placeholder"), inner, list(results))

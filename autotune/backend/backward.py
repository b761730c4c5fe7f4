"""What AOTAutograd calls in place of a backward graph.

For an output that the loss does not use, it would fill a tangent with zeros, and the backward would add those. A
language model's logits make that gigabytes. So ours is told of no tangent, and runs a graph without it.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx
from torch._functorch import config

from autotune.frontend.live.segments import Boxed, extracted
from autotune.ir.fakes import aten
from autotune.ir.graph import leaves_of
from autotune.ir.nodes import are_alike
from autotune.ir.strides import is_contiguous, memory_order

FEW_BYTES = 16 << 20  # of zeros, which are not worth tuning another graph for


class Backward:
    def __init__(self, module: fx.GraphModule, compile_graph: Callable[[fx.GraphModule], Boxed]) -> None:
        self._module, self._compile = module, compile_graph
        placeholders = enumerate(module.graph.find_nodes(op="placeholder"))
        self._tangents = {at: node.meta["val"] for at, node in placeholders if node.meta["is_gradient"]}
        self._calls: dict[tuple[int, ...], Boxed] = {(): compile_graph(module)}  # by the tangents that they lack

    def __call__(self, arguments: list[Any]) -> Any:
        for at, like in self._tangents.items():
            if arguments[at] is None and (like.nbytes <= FEW_BYTES or not like.is_contiguous()):
                arguments[at] = torch.empty_strided(
                    like.shape, like.stride(), dtype=like.dtype, device=like.device
                ).zero_()
        missing = tuple(at for at in self._tangents if arguments[at] is None)
        if missing not in self._calls:
            self._calls[missing] = self._compile(_without(self._module, missing))
        for at in reversed(missing):
            del arguments[at]
        with torch._C._DisableAutocast():  # around `backward()`, it would hand our kernels other types
            return self._calls[missing](arguments)


def without_zero_tangents(compiled: Callable[..., Any], metadata: object) -> Callable[..., Any]:
    """Makes autograd hand the backward None for each missing tangent. `metadata` tells its node from others."""

    @functools.wraps(compiled)
    def call(*arguments: Any) -> Any:
        results = compiled(*arguments)
        for node in (getattr(each, "grad_fn", None) for each in results):
            if node is not None and getattr(getattr(node, "_forward_cls", None), "metadata", None) is metadata:
                node.set_materialize_grads(False)
                break
        return results

    return call


def tangents_like_outputs(traced: fx.GraphModule) -> Any:
    """A context in which AOTAutograd expects each tangent in its output's layout, and so need not copy it.

    An output whose elements overlap has no layout that could hold a tangent.
    """
    outputs = leaves_of([node.meta.get("example_value") for node in traced.graph.output_node().all_input_nodes])
    are_dense = all(is_contiguous(each) or memory_order(each) for each in outputs)
    return config.patch(guess_tangent_strides_as_outputs=are_dense)  # type: ignore[attr-defined]


def _without(module: fx.GraphModule, missing: Collection[int]) -> fx.GraphModule:
    inner = (node for node in module.graph.nodes if node.op not in ("placeholder", "output"))
    module = extracted(module, module.graph.find_nodes(op="placeholder"), inner, module.graph.output_node().args[0])
    graph, placeholders = module.graph, module.graph.find_nodes(op="placeholder")
    for tangent in map(placeholders.__getitem__, missing):
        like = tangent.meta["val"]
        for user in [each for each in tangent.users if each.target is aten.add.Tensor and not each.kwargs]:
            for other in (each for each in user.args if isinstance(each, fx.Node) and each is not tangent):
                if are_alike(other, user) and other.meta["val"].stride() == user.meta["val"].stride():
                    user.replace_all_uses_with(other)
                    graph.erase_node(user)
        if tangent.users:
            with graph.inserting_before(min(tangent.users)):
                how = {"dtype": like.dtype, "device": like.device}
                zeros = graph.call_function(aten.zeros.default, (list(like.shape),), how)
            tangent.replace_all_uses_with(zeros, propagate_meta=True)
        graph.erase_node(tangent)
    module.recompile()
    return module

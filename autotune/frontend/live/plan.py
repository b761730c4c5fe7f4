"""A live graph's plan."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from autotune.frontend.custom.layers.plan import LayerReader, as_the_model_has_it, with_layers
from autotune.frontend.live.flags import takes
from autotune.frontend.live.segments import extracted
from autotune.frontend.plan import Covered
from autotune.frontend.precision import convolutions_use_tf32
from autotune.fusion.cover import Cover, cover
from autotune.fusion.space import Target
from autotune.ir.fakes import storage_of
from autotune.ir.graph import Graph, Value, values_in
from autotune.ir.normalise import graph_of
from autotune.ir.pointwise import element_bytes
from autotune.ir.sizes import times
from autotune.ir.strides import is_contiguous, memory_order
from autotune.kernels.families import families

TF32_CONVOLUTIONS = "torch.backends.cudnn.conv.fp32_precision == 'tf32'"
FEW_BYTES, SMALL_SHARE = 16 << 20, 0.04


@dataclass(frozen=True)
class LiveGraph:
    """A segment as plain data. Its inputs are the model's, its weights, and its run-time sizes."""

    model: str
    name: str  # with the shape of its first input
    graph: Graph
    device: torch.device
    static: frozenset[str]  # the inputs that stay at one address, or cannot be copied to one
    on_host: frozenset[str]  # 0-d CPU tensors among a GPU's inputs
    can_replay: bool  # from a CUDA graph
    flags: tuple[str, ...]  # conditions on PyTorch's settings, as Python
    ranges: tuple[str, ...]  # and on its sizes
    saved: tuple[str, ...] = ()  # the inputs of a backward that come from its forward, but for weights
    gradients: tuple[str, ...] = ()  # its other inputs

    @classmethod
    def of(cls, model: str, module: fx.GraphModule, device: torch.device) -> "LiveGraph":
        placeholders, output = module.graph.find_nodes(op="placeholder"), module.graph.output_node()
        inner = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
        copy = extracted(module, placeholders, inner, output.args[0]).graph
        inputs = {_name(node, at): node for at, node in enumerate(copy.find_nodes(op="placeholder"))}
        tensors = {name: node.meta["val"] for name, node in inputs.items() if torch.is_tensor(node.meta.get("val"))}
        results = [node.meta["val"] for node in output.all_input_nodes if torch.is_tensor(node.meta.get("val"))]
        graph = as_the_model_has_it(graph_of(copy, inputs, {}, training=False, is_live=True, reader_class=LayerReader))

        has_gaps = {name for name, fake in tensors.items() if not (is_contiguous(fake) or memory_order(fake))}
        static = {name for name in tensors if inputs[name].meta.get("is_static")} | has_gaps | set(graph.written)
        # A replay copies its results, which would part those that share memory, and reads no CPU tensor again.
        memory = list(map(storage_of, results))
        are_apart = len(set(memory) - set(map(storage_of, tensors.values()))) == len(memory)
        on_host = frozenset(name for name, fake in tensors.items() if fake.device != device)
        shows_sizes = graph.sizes.keys() <= inputs.keys()
        can_replay = device.type == "cuda" and are_apart and shows_sizes and not (on_host or graph.is_random)
        can_replay &= copies_little(graph, static)
        may_use_tf32 = takes(graph, "conv", "float32")
        flags = (f"({TF32_CONVOLUTIONS}) is {convolutions_use_tf32()}",) * (may_use_tf32 and device.type == "cuda")
        ranges = tuple(dict.fromkeys(_ranges(graph, inputs)))
        shown = (
            f"{inputs[name].meta.get('label') or name} {' x '.join(map(str, fake.shape))}"
            for name, fake in tensors.items()
            if fake.dim() and not inputs[name].meta.get("is_static")
        )
        name = f"{model} ({first})" if (first := next(shown, None)) else model
        varying = {name: inputs[name].meta for name in tensors if not inputs[name].meta.get("is_static")}
        kinds = (tuple(name for name in varying if varying[name].get(mark)) for mark in ("is_saved", "is_gradient"))
        return cls(model, name, graph, device, frozenset(static), on_host, can_replay, flags, ranges, *kinds)


@dataclass(frozen=True)
class LivePlan(Covered):
    live: LiveGraph
    tuned: Cover
    shapes_vary = False  # from one draw of its inputs to the next

    @classmethod
    def of(cls, live: LiveGraph, target: Target) -> "LivePlan":
        return cls(live, with_layers(cover(live.graph, families(), target)))


def target_of(device: torch.device) -> Target:
    target = Target(deterministic=torch.are_deterministic_algorithms_enabled())
    if device.type != "cuda":
        return target
    gpu: Any = torch.cuda.get_device_properties(device)
    return replace(target, shared_bytes=gpu.shared_memory_per_block_optin, capability=10 * gpu.major + gpu.minor)


def copies_little(graph: Graph, static: Collection[str]) -> bool:
    """Whether the inputs and results, of which a replay holds copies, are small beside all else that a call holds."""

    def total(values: Iterable[Value]) -> int:
        return sum(graph.largest(times(element_bytes(each.dtype), *each.shape)) for each in values if each.dtype)

    inputs = list(values_in(graph.inputs))
    copied = total([*(each for each in inputs if each.name not in static), *values_in(graph.outputs)])
    return copied <= max(FEW_BYTES, SMALL_SHARE * total(inputs))


def _ranges(graph: Graph, inputs: Mapping[str, fx.Node]) -> Iterator[str]:
    """What lies within the `min` and `max` of `mark_dynamic` is taken for granted, and leaves no guard."""
    for name, node in inputs.items():
        given, fake = graph.inputs[name], node.meta.get("val")
        for size, traced in zip(given.shape, fake.shape, strict=True) if torch.is_tensor(fake) else [(given, fake)]:
            if isinstance(traced, torch.SymInt) and traced.node.expr.is_Symbol:
                ends = traced.node.shape_env.var_to_range[traced.node.expr]
                yield from [f"{size} >= {ends.lower}"] * bool(ends.lower > 2)
                yield from [f"{size} <= {ends.upper}"] * bool(ends.upper.is_Integer)


def _name(placeholder: fx.Node, position: int) -> str:
    """A size has the name of its symbol, by which the stages of other graphs know it too."""
    number = placeholder.meta.get("val")
    if isinstance(number, torch.SymInt):
        earlier = placeholder.graph.find_nodes(op="placeholder")[:position]
        if number.node.expr.is_Symbol and all(str(each.meta.get("val")) != str(number) for each in earlier):
            return str(number)
    return f"input_{position}"

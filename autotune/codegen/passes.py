"""The tuned forward and backward of a problem, as the table that its module export carries."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from autotune.codegen.cuda import Candidate, launcher_source
from autotune.codegen.live import live_text
from autotune.codegen.python import literal, text_block
from autotune.frontend.live.halves import Halves
from autotune.frontend.live.plan import LivePlan
from autotune.fusion.space import Config
from autotune.ir.graph import Code, Graph, Value
from autotune.ir.sizes import Expression, times


@dataclass(frozen=True)
class TunedPass:
    plan: LivePlan
    kernels: Mapping[str, Config]


def passes_source(halves: Halves, modes: Sequence[bool], forward: TunedPass, backward: TunedPass) -> str:
    """Defines PASSES. The forward's graph has to be the later one, so that its conditions are those of both."""
    graph, returned = forward.plan.tuned.graph, forward.plan.tuned.graph.as_traced.outputs
    tensors = list(graph.inputs.values())
    values = [*tensors, *returned, *_tangents(halves, graph, backward.plan.tuned.graph)]
    places = {
        size.name: f"tensors[{at}].shape[{dim}]"
        for at, tensor in reversed(list(enumerate(tensors)))
        for dim, size in enumerate(tensor.shape)
        if isinstance(size, Expression)
    }
    shapes = (f"tensors[{at}].shape == {literal(tensor.shape)}" for at, tensor in enumerate(tensors))
    conditions = [*(f"{name} > 1" for name in graph.sizes), *map(str, graph.conditions), *shapes]
    sizes = ", ".join(graph.sizes)
    lines = [
        "PRELUDES,",
        f"{text_block(launcher_source())},",
        f"modes={list(modes)},",
        "suits=suits_passes,",
        f"sizes=lambda tensors: [{', '.join(places[name] for name in graph.sizes)}],",
        f"conditions=lambda tensors, {sizes}: (",
        *(f"    {'and ' * bool(at)}({each})" for at, each in enumerate(conditions)),
        "),",
        f"layouts=lambda {sizes}: [",
        *(f"    {_layout(value)}," for value in values),
        "],",
        f"visible={halves.visible},",
        f"tangents={list(halves.tangents)},",
        f"gradients={list(halves.gradients)},",
        f"differentiated={list(halves.differentiated)},",
        f"forward={_pass(forward, range(len(tensors)))},",
        f"backward={_pass(backward, halves.operands)},",
    ]
    tests = " and ".join(_requirements(forward.plan, backward.plan))
    suits = f"@constant_under_compile\ndef suits_passes(device):\n    return {tests}\n"
    return f"{suits}\n\nPASSES = Passes(\n" + "".join(f"    {line}\n" for line in lines) + ")\n"


def _tangents(halves: Halves, forward: Graph, backward: Graph) -> Iterator[Value]:
    """Each has its result's shape, and the order in memory that the backward was traced with."""
    first = len(forward.inputs) + len(forward.outputs)
    taken = dict(zip(halves.operands, backward.inputs.values(), strict=True))
    for number, at in enumerate(halves.tangents, first):
        result, strides = forward.as_traced.outputs[at], list(map(backward.largest, taken[number].strides))
        order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
        dense = tuple(times(*(result.shape[it] for it in order[order.index(dim) + 1 :])) for dim in range(len(order)))
        yield replace(result, strides=dense)


def _layout(value: object) -> str:
    if not isinstance(value, Value):
        return literal(value)
    return f"TensorLayout{literal((value.shape, value.strides, Code(f'torch.{value.dtype}')))}"


def _pass(tuned: TunedPass, operands: Sequence[int]) -> str:
    bodies = {name: Candidate(name, tuned.plan.stages[name], config).body for name, config in tuned.kernels.items()}
    kernels = literal({name: Code(text_block(body)) for name, body in bodies.items()})
    return f"Pass({text_block(live_text(tuned.plan, list(bodies)))}, operands={list(operands)}, kernels={kernels})"


def _requirements(*plans: LivePlan) -> Iterator[str]:
    device = plans[0].live.device
    yield f"device.type == {device.type!r}"
    if device.type == "cuda":
        yield f"torch.cuda.get_device_capability(device) == {torch.cuda.get_device_capability(device)}"
    if not torch.are_deterministic_algorithms_enabled():
        yield "not torch.are_deterministic_algorithms_enabled()"
    yield from (f"({flag})" for flag in dict.fromkeys(itertools.chain(*(plan.live.flags for plan in plans))))

"""A live graph as a problem, for a worker: the operations as traced, and a copy of one call's inputs."""

import itertools
import textwrap
from collections import defaultdict
from pathlib import Path

from autotune.codegen.live import size_lines
from autotune.codegen.python import function, literal, step_lines
from autotune.frontend.live.flags import flag_lines
from autotune.frontend.live.plan import LiveGraph
from autotune.frontend.problem.source import Problem
from autotune.ir.graph import AsTraced, Code, Graph, Op, Value, values_in

_IMPORTS = "import math", "import operator", "import torch", "from autotune.runtime.attention import backward_by_cudnn"


def problem_of(live: LiveGraph, saved_inputs: Path) -> Problem:
    """Beside a problem's usual names, it defines those that measure/live.py reads."""
    graph, traced = live.graph, live.graph.as_traced
    device = f"_device = torch.device({str(live.device)!r})"
    lines = [*size_lines(graph), *step_lines(traced.ops, {}, keep=list(values_in(traced.outputs)))]
    forward = function("forward", ["self", *graph.inputs], [*lines, f"return {literal(list(traced.outputs))}"])
    layouts = [(it.shape, it.strides) if isinstance(it, Value) else Code(repr(it)) for it in graph.inputs.values()]
    shown = graph.sizes_in(size for value in values_in(graph.inputs) for size in value.shape)
    positions = {name: at for at, name in enumerate(graph.inputs)}
    parts = [
        "\n".join([*_IMPORTS, "", *flag_lines(), device, ""]),
        f"class Model(torch.nn.Module):\n{textwrap.indent(forward, '    ')}",
        function("results_as_made", ["_widened", *graph.inputs], _streaming_lines(graph)),
        function("get_inputs", [], [f"return torch.load({str(saved_inputs)!r}, mmap=True)"]),
        function("layouts_at", list(graph.sizes), [f"return {literal(layouts)}"]),
        f"SIZES, SHOWN = {dict(graph.sizes)}, {shown}",
        f"WRITTEN = {[positions[name] for name in graph.written]}",
        f"STATIC = {sorted(positions[name] for name in live.static)}",
        f"ON_HOST = {sorted(positions[name] for name in live.on_host)}",
        f"SAVED, GRADIENTS = {[[positions[name] for name in names] for names in (live.saved, live.gradients)]}",
        f"UNDEFINED = {_undefined_results(traced)}",
        f"CAN_REPLAY = {live.can_replay}\n",
    ]
    return Problem(Path(f"<{live.name}>"), "\n".join(parts))


def _streaming_lines(graph: Graph) -> list[str]:
    """A generator of each result with its position, and then of the inputs that are written to.

    It widens an input at its first use, and holds nothing past its last: all that a training step saves would not fit.
    """
    waiting = {value.name: value for value in values_in(graph.inputs)}
    written, ops = [waiting[name] for name in graph.written], list[Op]()
    for op in graph.as_traced.ops:
        firsts = (waiting.pop(value.name) for value in op.operands if value.name in waiting)
        ops += [*(Op(value, "operator.call", {"0": Code("_widened"), "1": value}, 2) for value in firsts), op]
    positions = defaultdict(list)
    for at, result in enumerate(graph.as_traced.outputs):
        positions[literal(result)].append(at)
    lines = size_lines(graph)
    for line in step_lines(ops, {}, keep=written):
        name = line.partition(" = ")[0]
        lines += [line, *(f"yield {at}, {name}" for at in positions[name])]
    return [*lines, f"yield from enumerate({literal(written)}, {len(graph.as_traced.outputs)})"]


def _undefined_results(traced: AsTraced) -> list[int]:
    """Attention without dropout leaves the state of its generator unwritten, which a forward saves all the same."""
    idle = {op.result for op in traced.ops if "attention" in op.name and op.arguments.get("dropout_p") == 0}
    states = {op.result for op in traced.ops if op.name == "getitem" and op.operands[0] in idle}
    is_state = (isinstance(it, Value) and it in states and "int" in str(it.dtype) for it in traced.outputs)
    return list(itertools.compress(itertools.count(), is_state))

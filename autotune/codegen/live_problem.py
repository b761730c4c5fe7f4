"""A live graph as a problem, for a worker: the operations as traced, and a copy of one call's inputs."""

import textwrap
from pathlib import Path

from autotune.codegen.live import size_lines
from autotune.codegen.python import function, literal, step_lines
from autotune.frontend.live.flags import flag_lines
from autotune.frontend.live.plan import LiveGraph
from autotune.frontend.problem.source import Problem
from autotune.ir.graph import Code, Value, values_in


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
        "\n".join(["import math", "import operator", "import torch", "", *flag_lines(), device, ""]),
        f"class Model(torch.nn.Module):\n{textwrap.indent(forward, '    ')}",
        function("get_inputs", [], [f"return torch.load({str(saved_inputs)!r}, mmap=True)"]),
        function("layouts_at", list(graph.sizes), [f"return {literal(layouts)}"]),
        f"SIZES, SHOWN = {dict(graph.sizes)}, {shown}",
        f"WRITTEN = {[positions[name] for name in graph.written]}",
        f"STATIC = {sorted(positions[name] for name in live.static)}",
        f"CAN_REPLAY = {live.can_replay}\n",
    ]
    return Problem(Path(f"<{live.name}>"), "\n".join(parts))

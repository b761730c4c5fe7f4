"""PyTorch's tracing takes a run-time size to be 2 or more, and does not say where it has relied on that."""

import itertools
from dataclasses import replace
from typing import Any

from autotune.ir.graph import Graph, Op
from autotune.ir.sizes import Expression, Function


def with_small_sizes_refused(graph: Graph) -> Graph:
    """`x[:2]` is traced with two rows, which a kernel would also read from a batch of one."""
    cuts = [op for op in graph.ops if op.name in ("slice", "narrow", "select", "squeeze") and op.result.dtype]
    refusals = []
    for name, small in itertools.product(graph.sizes, (0, 1)):
        shrunk = replace(graph, sizes={**graph.sizes, name: small})
        if not all(_holds(op, shrunk) for op in cuts) and graph.allows(name, small):
            refusals.append(Function("!=", (Expression.of(name), small)))
    return replace(graph, conditions=(*graph.conditions, *refusals))


def _holds(op: Op, graph: Graph) -> bool:
    """Whether the operation gives its traced shape at the graph's sizes."""

    def number(argument: Any) -> Any:
        return graph.largest(argument) if isinstance(argument, Expression) else argument

    if len(op.operands) > 1 or not op.operands[0].shape:  # it depends on data, or has nothing to cut
        return True
    try:
        before, after = (list(map(graph.largest, value.shape)) for value in (op.operands[0], op.result))
        given = {name: number(argument) for name, argument in op.arguments.items()}
    except (ArithmeticError, ValueError):
        return False
    dim = given.get("dim", list(range(len(before))))
    if op.name == "squeeze":
        dims = {each % len(before) for each in (dim if isinstance(dim, list) else [dim])}
        return len(after) == len(before) - sum(before[each] == 1 for each in dims)
    if op.name == "select":
        return bool(-before[dim] <= given["index"] < before[dim])
    end = given["end"] if op.name == "slice" else None
    length = len(range(before[dim])[given["start"] : end : given.get("step")])
    return bool(length == after[dim] if op.name == "slice" else length >= after[dim])

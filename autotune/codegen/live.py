"""A live graph with its kernels, as the text that runtime/live loads."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from autotune.codegen.launch_table import LaunchTable
from autotune.codegen.peak import group_starts
from autotune.codegen.python import allocation, call_of, function, literal
from autotune.codegen.schedule import Group, scheduled
from autotune.frontend.live.plan import LivePlan
from autotune.fusion.stage import Stage
from autotune.ir.graph import DEVICE, Graph, Op, Value, values_in
from autotune.ir.sizes import Expression


def live_text(plan: LivePlan, stages: Sequence[str]) -> str:
    """Defines `unmet`, `forward` and REPLAY. Those stages run our kernels, and all else runs in PyTorch.

    `forward` empties its list of arguments, so that a backward's saved tensors go as soon as they have been read.
    """
    graph, names = plan.tuned.graph, {plan.stages[name].key: repr(name) for name in stages}
    starts = group_starts(plan.tuned, plan.live.static) if plan.live.gradients else []
    steps = scheduled(plan.tuned, names, starts)
    literals = {value.name for step in steps for value in step.operands if value.constant is not None}
    rename = {text: f"_constant_{at}" for at, text in enumerate(sorted(literals))}
    definitions = [f"{name} = {text}\n" for text, name in rename.items()]

    last_use = {value.name: at for at, step in enumerate(steps) for value in step.operands}
    last_use |= {value.name: len(steps) for value in values_in(graph.outputs)}
    lines, dying = size_lines(graph), defaultdict(list)
    for name in (*plan.live.saved, *plan.live.gradients):
        dying[last_use.get(name, 0)].append(name)
    lines += [f"{name} = {name}.to({DEVICE.text})" for name in sorted(plan.live.on_host & _operands_of(steps))]
    for at, step in enumerate(steps):
        if isinstance(step, Op):
            made = [step.result]
            lines.append(f"{step.result.name} = {call_of(step, rename)}")
        else:
            made = step.results(last_use)
            made += [step.stages[-1].outputs[name] for name in step.stages[-1].restrided]
            table = LaunchTable(step, made := list(dict.fromkeys(made)), graph)
            definitions.append(f"LAUNCHES_{at} = Launches([{', '.join(table.launches(names))}], {table.counts})\n")
            lines += _group_lines(f"LAUNCHES_{at}", step.stages[-1], table, made, rename)
        for value in made:  # each goes as soon as it can, as it would in the model's own forward
            dying[last_use.get(value.name, at)].append(value.name)
        lines += [f"del {', '.join(dict.fromkeys(dying[at]))}"] * bool(dying[at])
    results = map(_as_traced, graph.outputs, graph.as_traced.outputs)
    lines.append(f"return [{', '.join(results)}]")
    forward = function("forward", ["_given"], [f"[{', '.join(graph.inputs)}] = _given", "_given.clear()", *lines])
    return "\n\n".join(["".join(definitions), _unmet(plan), forward, f"REPLAY = {_replay_arguments(plan)}\n"])


def _group_lines(
    name: str, last: Stage, table: LaunchTable, results: Sequence[Value], rename: Mapping[str, str]
) -> Iterator[str]:
    yield from (f"{value.name} = {allocation(value)}" for value in results)
    yield f"{name}{literal((tuple(table.operands), (*table.updated, *results), table.numbers), rename)}"
    for value in map(last.outputs.__getitem__, last.restrided):
        yield f"{value.name} = {allocation(value, as_traced=True)}.copy_({value.name})"
    for output, given in last.in_place.items():
        yield f"{last.outputs[output].name} = {last.inputs[given].name}"


def _operands_of(steps: Sequence[Group | Op]) -> set[str]:
    return {value.name for step in steps if isinstance(step, Group) for value in step.operands}


def size_lines(graph: Graph) -> list[str]:
    """Names the run-time sizes that are no arguments."""
    return [
        f"{size} = {value.name}.shape[{dim}]"
        for value in values_in(graph.inputs)
        for dim, size in enumerate(value.shape)
        if isinstance(size, Expression) and size.name and size.name not in graph.inputs
    ]


def _as_traced(output: object, traced: object) -> str:
    if isinstance(traced, Value) and traced.shape and traced.strides and None not in traced.strides:
        return f"with_strides({literal(output)}, {traced.strides})"
    return literal(output)


def _unmet(plan: LivePlan) -> str:
    """What Dynamo may not guard: its integers can have any sign, and it does not look at cuDNN's flag."""
    graph = plan.tuned.graph
    conditions = [*(f"{name} > 0" for name in graph.sizes), *map(str, graph.conditions)]
    conditions += [*plan.live.ranges, *plan.live.flags]
    lines = [line for each in conditions for line in (f"if not ({each}):", f"    return {each!r}")]
    is_of_sizes = bool(graph.sizes)
    return function("unmet", list(graph.inputs) if is_of_sizes else ["*_"], [*size_lines(graph), *lines, "return None"])


def _replay_arguments(plan: LivePlan) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {"static": [], "copied": [], "sizes": []}
    for at, (name, given) in enumerate(plan.tuned.graph.inputs.items()):
        kind = "sizes" if not isinstance(given, Value) else "static" if name in plan.live.static else "copied"
        positions[kind].append(at)
    return positions

"""A submission's stages in groups, since Python takes longer to launch a small kernel than that takes to run."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

from autotune.codegen.cuda import Candidate
from autotune.codegen.launch_table import LaunchTable
from autotune.codegen.program import Program
from autotune.codegen.python import Call, call_lines, function, literal, local_names
from autotune.codegen.schedule import Group, scheduled
from autotune.fusion.cover import Cover
from autotune.ir.graph import DEVICE, Code, Graph, Op, Value, counts_a_batch, values_in

FEWEST_STAGES = 3  # of a group that gains from a native call

Define = Callable[[Callable[[str], str]], str]  # given a global's source for any name, its name


def grouped_lines(program: Program, cover: Cover, rename: Mapping[str, str], define: Define) -> list[str]:
    """As `Program.step_lines`, with a StageGroup for stages in a row."""
    graph, kernels = cover.graph, {kernel.stage.key: kernel for kernel in program.kernels}
    steps = scheduled(cover, kernels) if can_group(graph) else []
    if not any(isinstance(step, Group) and len(step.stages) >= FEWEST_STAGES for step in steps):
        return program.step_lines(cover, rename)
    outputs = list(values_in(graph.outputs))
    needed = {value.name for value in (*outputs, *(value for step in steps for value in step.operands))}
    calls = []
    for step in steps:
        if isinstance(step, Op):
            calls.append(Call.of_op(step, rename))
        elif len(step.stages) < FEWEST_STAGES or not (results := [*step.results(needed), *step.continued]):
            calls += _stage_calls(step, kernels, rename)
        else:
            table = LaunchTable(step, step.results(needed), graph)
            name = define(functools.partial(_definition, step, table, results, kernels, graph))
            operands = [literal(it, rename) + ".contiguous()" * (not it.is_contiguous) for it in table.operands]
            operands += (literal(value, rename) for value in table.updated)
            sizes = literal(tuple(map(Code, graph.sizes)))
            text = f"{name}({', '.join([DEVICE.text, sizes, *operands])})" + "[0]" * (len(results) == 1)
            calls.append(Call(results, text, step.operands))
    return call_lines(calls, outputs)


def can_group(graph: Graph) -> bool:
    """A group's views are taken ahead of it. With other strides than the traced ones, a view may be a copy."""
    updates = {op.result.name for op in graph.ops if counts_a_batch(op)}
    writes = any(op.mutates and op.result.name not in updates for op in graph.ops)
    views_an_update = any(op.is_view and op.operands[0].name in {*graph.written, *updates} for op in graph.ops)
    return not (graph.strided or writes or views_an_update)


def _stage_calls(group: Group, kernels: Mapping[str, Candidate], rename: Mapping[str, str]) -> Iterator[Call]:
    for stage in group.stages:
        memory = {value: group.memory_of(value) for value in stage.inputs.values()}
        views = {it.name: f"{source.name}.view({it.shape})" for it, source in memory.items() if source != it}
        call = Call.of_stage(stage, kernels[stage.key].function, {**rename, **views})
        yield from (Call.of_op(group.empties[value], rename) for value in memory if value in group.empties)
        yield call._replace(results=list(map(group.memory_of, call.results)), operands=list(memory.values()))


def _definition(
    group: Group,
    table: LaunchTable,
    results: Sequence[Value],
    kernels: Mapping[str, Candidate],
    graph: Graph,
    name: str,
) -> str:
    parameters = local_names(graph, (value.name for value in (*table.operands, *table.updated)))
    lines = [*call_lines(list(_stage_calls(group, kernels, parameters)), results), f"return {literal(list(results))}"]
    by_stages = function(f"run_{name.lower()}", [DEVICE.text, *graph.sizes, *parameters.values()], lines)
    launches = table.launches({key: kernel.name.upper() for key, kernel in kernels.items()})
    arguments = [
        "LAUNCHER,",
        f"run_{name.lower()},",
        f"{' '.join(['lambda', ', '.join(graph.sizes)]).strip()}: {literal(table.numbers)},",
        "[",
        *(f"    {launch}," for launch in launches),
        "],",
        f"{table.counts},",
    ]
    if continued := list(map([*table.operands, *table.updated].index, group.continued)):
        arguments.append(f"continued={continued},")
    return f"{by_stages}\n\n{name} = StageGroup(\n" + "".join(f"    {line}\n" for line in arguments) + ")\n"

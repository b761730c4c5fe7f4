"""The source by which a submission gives its results PyTorch's strides."""

from collections.abc import Mapping
from dataclasses import replace

from autotune.codegen.python import INPUT_LAYOUT, function, literal, local_names, step_lines
from autotune.fusion.cover import Cover
from autotune.ir.graph import DEVICE, Code, Graph, Op, values_in
from autotune.ir.pointwise import expression
from autotune.ir.sizes import Expression

_PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm"}


def has_layouts(graph: Graph) -> bool:
    return any(len(value.shape) > 1 or value.dtype is None for value in values_in(graph.outputs))


def keeps_contiguous(cover: Cover) -> bool:
    """Whether contiguous inputs and weights give contiguous results on any device.

    The trace shows that for our own operations, unless one that knows of channels_last gets a permuted operand.
    """
    traced = cover.graph.as_traced

    def is_plain(op: Op) -> bool:
        permuted = (value for value in op.operands if not value.is_contiguous and len(value.shape) > 2)
        is_trusted = op.name in _PRODUCTS or expression(op) or not any(permuted)
        return op.is_view or (op.result.is_contiguous and bool(is_trusted))

    ends = values_in([cover.graph.externals, traced.outputs])
    library = (step for step in cover.steps if isinstance(step, Op) and not (step.is_view or step.is_python))
    is_ours = all(expression(op) or op.name == "dropout" for op in library)
    return is_ours and all(map(is_plain, traced.ops)) and all(each.is_contiguous for each in ends)


def layouts_source(cover: Cover, name: str) -> str:
    """Defines the Layouts of that name, with the model as PyTorch's operations."""
    graph = cover.graph
    names = local_names(graph, (value.name for value in graph.externals))
    lines = [
        f"{size} = {names[value.name]}.shape[{dim}]"
        for value in values_in(graph.inputs)
        for dim, size in enumerate(value.shape)
        if isinstance(size, Expression)
    ]
    lines.append(f"{DEVICE.text} = {names[graph.device_input.name]}.device")
    ops = [  # a cumulative momentum reads the model
        replace(op, arguments={**op.arguments, "momentum": 0.0})
        if isinstance(op.arguments.get("momentum"), Code)
        else op
        for op in graph.as_traced.ops
    ]
    outputs = list(values_in(graph.as_traced.outputs))
    lines += [line.replace("torch.ops.", "ops.") for line in step_lines(ops, {}, keep=outputs, rename=names)]
    about = '"""Only shows how PyTorch lays the results out. No value of it is ever returned."""'
    definition = function(
        f"{name.lower()}_in_pytorch", [*names.values()], [about, *lines, f"return {literal(outputs, names)}"]
    )
    return f"{definition}\n\n{name} = Layouts({name.lower()}_in_pytorch, keeps_contiguous={keeps_contiguous(cover)})\n"


def layout_lines(graph: Graph, name: str, rename: Mapping[str, str]) -> list[str]:
    """The lines that leave the graph's tensors in `results`."""
    externals, inputs = graph.externals, {value.name for value in values_in(graph.inputs)}
    weights = (value for value in externals if value.name not in inputs and len(value.shape) > 1)
    others = [f"{literal(value, rename)}.stride()" for value in weights]
    return [
        f"results = {literal([*values_in(graph.outputs)], rename)}",
        *([f"{INPUT_LAYOUT} = {', '.join([INPUT_LAYOUT, *others])}"] if others else []),
        f"if {INPUT_LAYOUT} not in {name}.need_nothing:",
        f"    results = {name}.of_results(results, {INPUT_LAYOUT}, {literal(externals, rename)})",
    ]

"""PyTorch's version of one stage, as source."""

from dataclasses import dataclass

from autotune.codegen.python import (
    allocation,
    call_arguments,
    call_parameters,
    function,
    input_lines,
    names_of,
    step_lines,
)
from autotune.fusion.cover import Cover
from autotune.fusion.stage import Stage


@dataclass(frozen=True)
class StageReference:
    """Source of `arguments(model, *inputs)`, which runs up to a stage, and of `reference(*arguments)`."""

    code: str
    updated: tuple[int, ...]  # positions of the arguments that the stage writes to


def stage_reference(cover: Cover, stage: Stage) -> StageReference:
    graph = cover.graph
    before = cover.steps[: next(position for position, step in enumerate(cover.steps) if step is stage)]
    arguments = [
        *input_lines(graph),
        *step_lines(before, {}, keep=list(stage.inputs.values())),
        f"return [{', '.join(call_arguments(stage))}]",
    ]
    fields = {value.name: f"{name}_argument" for name, value in stage.inputs.items()}
    # Operands that give only their shape or dtype, as in zeros_like, are not the kernel's inputs.
    made = {op.result.name for op in stage.ops}
    for value in (value for op in stage.ops for value in op.operands):
        if value.name not in fields.keys() | made and value.constant is None:
            fields[value.name] = allocation(value)
    parameters = [f"{name}_argument" if name in stage.inputs else name for name in call_parameters(stage)]
    outputs = list(stage.outputs.values())
    reference = [*step_lines(stage.ops, {}, keep=outputs, rename=fields), f"return [{names_of(outputs)}]"]
    code = function("arguments", ["self", *graph.inputs], arguments) + function("reference", parameters, reference)
    return StageReference(code, tuple(call_parameters(stage).index(name) for name in stage.updated))

"""The source of PyTorch's version of each stage, and of the one pass through a model that finds their operands."""

import itertools
from collections.abc import Mapping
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
from autotune.fusion.joins import WRITE
from autotune.fusion.stage import Stage
from autotune.ir.graph import Op


@dataclass(frozen=True)
class StageReference:
    code: str  # of `reference(*operands)`, which takes what the kernel's function takes, and lists the outputs
    updated: tuple[int, ...]  # positions of the operands that the stage writes to
    channels: slice | None = None  # of the last of those, where that is a joined tensor and the stage makes one piece


@dataclass(frozen=True)
class ReferencePass:
    """`code` defines `run(run_stage, model, *inputs)`, which is the model in PyTorch up to its last distinct stage.

    It leaves the first occurrence of each earlier one to `run_stage(*operands)`, and returns the last one's operands.
    """

    code: str
    stages: Mapping[str, StageReference]  # by key, in the order in which the pass meets them


def reference_pass(cover: Cover) -> ReferencePass:
    distinct: dict[str, Stage] = {}
    for stage in cover.stages:
        distinct.setdefault(stage.key, stage)
    *_, last = distinct.values()
    steps: list[Stage | Op] = []
    for step in itertools.takewhile(lambda step: step is not last, cover.steps):
        steps += step.ops if isinstance(step, Stage) and distinct[step.key] is not step else [step]
    lines = [
        *input_lines(cover.graph),
        *step_lines(steps, dict.fromkeys(distinct, "_run_stage"), keep=list(last.inputs.values())),
        f"return [{', '.join(call_arguments(last))}]",
    ]
    code = function("run", ["_run_stage", "self", *cover.graph.inputs], lines)
    return ReferencePass(code, {key: stage_reference(stage) for key, stage in distinct.items()})


def stage_reference(stage: Stage) -> StageReference:
    fields = {value.name: f"{name}_argument" for name, value in stage.inputs.items()}
    # Operands that give only their shape or dtype, as in zeros_like, are not the kernel's inputs.
    made = {op.result.name for op in stage.ops}
    for value in (value for op in stage.ops for value in op.operands):
        if value.name not in fields.keys() | made and value.constant is None:
            fields[value.name] = allocation(value)
    parameters = [f"{name}_argument" if name in stage.inputs else name for name in call_parameters(stage)]
    outputs = list(stage.outputs.values())
    reference = [*step_lines(stage.ops, {}, keep=outputs, rename=fields), f"return [{names_of(outputs)}]"]
    code = function("reference", parameters, reference)
    updated, last = tuple(call_parameters(stage).index(name) for name in stage.updated), stage.ops[-1].arguments
    is_piece = stage.ops[-1].function == WRITE
    return StageReference(
        code, updated, slice(last["start"], last["start"] + last["piece"].shape[1]) if is_piece else None
    )

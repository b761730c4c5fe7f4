"""The source of a pass through a model in PyTorch that stops before its steps, for the audit and the profile."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.codegen.python import call_of, function, input_lines, step_lines
from autotune.fusion.cover import Cover
from autotune.fusion.parts import leading_op, steps_by_part
from autotune.fusion.stage import Stage
from autotune.ir.graph import DEVICE, Code, Op, Value
from autotune.measure.stage_reference import StageReference, stage_reference

_OF_AN_OPERATION = "def reference(call, *operands):\n    return [call(*operands)]\n"


@dataclass(frozen=True)
class Visit:
    """One occurrence of a part."""

    name: str  # of the part, which for a stage is the stage's
    occurrence: int  # from 0
    place: str  # "layers.5.mlp (model.py:12)"
    reference: StageReference


@dataclass(frozen=True)
class Tour:
    """`code` defines `run(visit, model, *inputs)`, which calls `visit(position in visits, *operands)` before each."""

    code: str
    visits: Sequence[Visit]


def audit_tour(cover: Cover) -> Tour:
    """Visits every occurrence of every stage."""
    return _tour(cover, {name: steps for name, steps in steps_by_part(cover).items() if isinstance(steps[0], Stage)})


def profile_tour(cover: Cover) -> Tour:
    """Visits the first occurrence of every part."""
    return _tour(cover, {name: steps[:1] for name, steps in steps_by_part(cover).items()})


def _tour(cover: Cover, wanted: Mapping[str, Sequence[Stage | Op]]) -> Tour:
    found = {id(step): (name, at) for name, steps in wanted.items() for at, step in enumerate(steps)}
    steps: list[Stage | Op] = []
    visits: list[Visit] = []
    for step in cover.steps:
        if id(step) in found:
            name, occurrence = found[id(step)]
            reference, operands = _of_stage(step) if isinstance(step, Stage) else _of_operation(step)
            arguments = {str(at): each for at, each in enumerate([Code("_visit"), len(visits), *operands])}
            steps.append(Op(Value(f"_visit_{len(visits)}"), "operator.call", arguments, len(arguments)))
            visits.append(Visit(name, occurrence, _place(leading_op(step)), reference))
        if len(visits) == len(found):  # nothing looks at what follows
            break
        steps.append(step)
    lines = [*input_lines(cover.graph), *step_lines(steps, {}, keep=[])]
    return Tour(function("run", ["_visit", "self", *cover.graph.inputs], lines), visits)


def _place(op: Op) -> str:
    return (op.module or "forward") + f" ({op.line})" * bool(op.line)


def _of_stage(stage: Stage) -> tuple[StageReference, list[Any]]:
    """Each occurrence has a reference of its own, so that a key which hides a difference shows."""
    return stage_reference(stage), [DEVICE, *stage.inputs.values(), *map(Code, stage.symbols), *stage.flags.values()]


def _of_operation(op: Op) -> tuple[StageReference, list[Any]]:
    tensors = {value.name: value for value in op.operands if value.dtype and value.constant is None}
    names = {name: f"_operand_{at}" for at, name in enumerate(tensors)}
    call = Code(f"lambda {', '.join(names.values())}: {call_of(op, names)}")
    updated = tuple(range(1, len(tensors) + 1)) if op.mutates else ()
    return StageReference(_OF_AN_OPERATION, updated), [call, *tensors.values()]

"""A model as a profile lists it: each distinct stage, and each kind of operation that no template covers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.digest import digest
from autotune.fusion.cover import Cover
from autotune.fusion.stage import Stage
from autotune.ir.graph import Op, counts_a_batch
from autotune.ir.loops.lowering import lowered_alone
from autotune.ir.pointwise import expression


@dataclass(frozen=True)
class Part:
    """Steps that are alike. Its times are those of one of them, and None until they are measured."""

    name: str  # of the stage, or for an operation without a template a like one: "topk_0"
    template: str | None
    ops: Sequence[str]
    shape: str  # of its result: "batch x 64"
    modules: Sequence[str]  # the path of the layer, for each time that it occurs
    line: str  # of its first occurrence: "model.py:12"
    eager_ms: float | None = None
    floor_ms: float | None = None

    @property
    def repeats(self) -> int:
        return len(self.modules)


def steps_by_part(cover: Cover) -> dict[str, Sequence[Stage | Op]]:
    """The occurrences of each part, by its name. Views and arithmetic on sizes take no time, and are in none."""
    stages: dict[str, list[Stage]] = defaultdict(list)
    others: dict[str, list[Op]] = defaultdict(list)
    for step in cover.steps:
        if isinstance(step, Stage):
            stages[step.key].append(step)
        elif not (step.is_view or step.is_python):
            others[digest(step.function, [(each.shape, each.dtype) for each in step.operands])].append(step)
    return {
        **{f"{alike[0].template}_{number}": alike for number, alike in enumerate(stages.values())},
        **{f"{alike[0].name}_{number}": alike for number, alike in enumerate(others.values(), len(stages))},
    }


def parts_of(cover: Cover) -> list[Part]:
    parts = []
    for name, steps in steps_by_part(cover).items():
        first, leading = steps[0], list(map(leading_op, steps))
        template, ops, result = (
            (first.template, first.op_names, first.output)
            if isinstance(first, Stage)
            else (None, [first.name], first.result)
        )
        shape = " x ".join(f"({size})" if " " in size else size for size in map(str, result.shape))
        parts.append(Part(name, template, ops, shape, [op.module for op in leading], leading[0].line))
    return parts


def leading_op(step: Stage | Op) -> Op:
    """The operation by which a reader knows the step: a producer, or else the first that is no view nor pointwise."""
    ops = step.ops if isinstance(step, Stage) else [step]
    return min(ops, key=lambda op: (op.is_view, bool(expression(op)) or counts_a_batch(op), bool(lowered_alone(op))))

"""A user's template as a stage of a problem. PyTorch computes what it does not replace."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from autotune.errors import InputError
from autotune.frontend.custom.binding import Signature, custom_stage, output_names
from autotune.frontend.custom.expressions import spelled
from autotune.frontend.custom.template import Template
from autotune.frontend.plan import Plan
from autotune.fusion.cover import Cover
from autotune.fusion.stage import Stage
from autotune.ir.graph import Graph, Op, Value, counts_a_batch, values_in
from autotune.ir.pointwise import STORAGE_TYPES

COPY = "output_copy"  # an operation that may be replaced in any model: a copy of its first output


def with_template(plan: Plan, template: Template) -> Plan:
    """The plan with the template as its stage. Where the evaluator's cast changes its types, built-in stages stay."""

    def covered(cover: Cover) -> Cover:
        return _cover(cover.graph, plan.forward_of(cover).attributes, template)

    tuned, other, cast = covered(plan.tuned), covered(plan.other), plan.cast
    with contextlib.suppress(InputError):  # the cast model may have other operations
        if cast and covered(cast[0]).stages[0].key == tuned.stages[0].key:
            cast = tuple(map(covered, cast))
    return replace(plan, tuned=tuned, other=other, cast=cast)


def with_copy(graph: Graph) -> Graph:
    first = next(values_in(graph.outputs))
    copy = Op(replace(first, name=COPY), "aten.clone.default", {"self": first}, 1)

    outputs = [copy.result if each == first else each for each in graph.outputs]
    return replace(graph, ops=(*graph.ops, copy), outputs=outputs)


def _cover(graph: Graph, attributes: Mapping[str, Any], template: Template) -> Cover:
    wanted = template.declared.get("replaces")
    if wanted and COPY in wanted:
        graph = with_copy(graph)
    names = [op.result.name for op in graph.ops]
    for name in wanted or ():
        if name not in names and not str(name).startswith("count_batch"):  # eval() counts nothing
            raise template.mistake(name, f"the model has no operation {name}. It has: {', '.join(names)}.")
    ops = [op for op in graph.ops if wanted is None or op.result.name in wanted]
    made = {op.result.name: op.result for op in ops}
    used_outside = [value for op in graph.ops if op not in ops for value in op.operands]
    results = [made[name] for name in dict.fromkeys(it.name for it in values_in(graph.outputs)) if name in made]
    results += [value for value in made.values() if value in used_outside and value not in results]
    if not results or any(value.dtype not in STORAGE_TYPES for value in results):
        found = ", ".join(f"{value.name} ({value.dtype or 'no tensor'})" for value in results)
        raise template.mistake(
            "replaces",
            f"a template makes tensors of the types {', '.join(STORAGE_TYPES)}, but its operations give: "
            f"{found or 'nothing'}. List those that it replaces, as in replaces = {names[:2]}. "
            f"The model has: {', '.join(names)}.",
        )
    before, after = _around(graph, ops, template)
    return Cover(graph, (*before, _stage(graph, ops, results, attributes, template), *after))


def _around(graph: Graph, ops: list[Op], template: Template) -> tuple[list[Op], list[Op]]:
    """PyTorch's operations before and after the stage. One that takes an early result waits for the stage's end."""
    end, made = graph.ops.index(ops[-1]), {op.result.name for op in ops}
    before, waiting = list[Op](), dict[str, Op]()
    for op in graph.ops[:end]:
        if op not in ops:
            if any(value.name in made or value.name in waiting for value in op.operands):
                waiting[op.result.name] = op
            else:
                before.append(op)
    needed = [value.name for op in ops for value in op.operands if value.name in waiting]
    if needed or (waiting and any(op.mutates for op in (*waiting.values(), *before))):
        name = [*needed, *waiting][0]
        raise template.mistake(
            "replaces", f"PyTorch would compute {name} in the middle of the kernels. Replace it too."
        )
    return before, [*waiting.values(), *graph.ops[end + 1 :]]


def _stage(
    graph: Graph, ops: list[Op], results: list[Value], attributes: Mapping[str, Any], template: Template
) -> Stage:
    made = {op.result.name for op in ops}
    operands = {v.name: v for op in ops for v in op.operands if v.name not in made and v.constant is None}
    for name in list(operands):  # so that training and eval take the same arguments
        counter = name.removesuffix("running_mean") + "num_batches_tracked"
        if name.endswith("running_mean") and counter in graph.state:
            operands[counter] = Value(counter, (), "int64")
    counters = {op.operands[0].name for op in ops if counts_a_batch(op)}
    scalars = {**graph.inputs, **attributes}
    signature = Signature(
        inputs={spelled(name): operands[name] for name in sorted(operands)},
        outputs=dict(zip(output_names(len(results)), results, strict=True)),
        numbers={spelled(name): value for name, value in scalars.items() if type(value) in (int, float)},
        updated={spelled(it) for it in operands if it in counters or re.search(r"\.(running_|num_batches)", it)},
        others={spelled(value.name): value for value in values_in(graph.inputs)},
        training=graph.training,
    )
    return custom_stage(template, graph, ops, signature)

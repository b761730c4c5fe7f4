"""A user's template as a stage like any other. PyTorch computes what it does not replace."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from autotune.errors import InputError
from autotune.frontend.custom.expressions import FUNCTIONS, Scope, spelled
from autotune.frontend.custom.render import render
from autotune.frontend.custom.template import Template
from autotune.frontend.plan import Plan
from autotune.fusion.cover import Cover
from autotune.fusion.space import Config, Space, Variant
from autotune.fusion.stage import StageBuilder
from autotune.ir.graph import Graph, Op, Value, counts_a_batch, values_in
from autotune.ir.pointwise import STORAGE_TYPES

COPY = "output_copy"  # an operation that may be replaced in any model: a copy of its first output


@dataclass(frozen=True)
class CustomKernel:
    """A template bound to a model. Its repr goes into the stage's key, so it leaves out what outdates no timing."""

    body: str
    variables: Mapping[str, Any]
    launches: tuple[Mapping[str, str], ...]
    workspace: str | None
    template: Template = field(repr=False)
    constraints: Mapping[str, str] = field(repr=False)  # as written, to as evaluated

    def rendered(self, config: Config) -> dict[str, Any]:
        return render(self, config)

    def space(self) -> Space:
        compiled = {text: compile(code, text, "eval") for text, code in self.constraints.items()}

        def allows(config: Config) -> bool:
            for text, code in compiled.items():
                try:
                    if not eval(code, dict(FUNCTIONS), dict(config)):
                        return False
                except (ArithmeticError, TypeError) as error:
                    raise self.template.mistake(text, f"{text!r} fails for {dict(config)}: {error}.") from None
            return True

        return Space((Variant(self.template.knobs, allows),))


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
    made = {op.result.name for op in ops}
    used_outside = [value for op in graph.ops if op not in ops for value in op.operands]
    results = {value.name for value in (*used_outside, *values_in(graph.outputs))} & made
    if not ops or results != {ops[-1].result.name} or ops[-1].result.dtype not in STORAGE_TYPES:
        raise template.mistake(
            "replaces",
            f"a template makes one tensor, but its operations give: {', '.join(sorted(results)) or 'nothing'}. "
            f"List those that it replaces, as in replaces = {names[:2]}. The model has: {', '.join(names)}.",
        )
    stage = StageBuilder("custom", graph)
    kernel = _bind(stage, ops, attributes, template)
    finished = stage.finish(ops, {"custom": kernel}, launches=len(kernel.launches))
    return Cover(graph, tuple(finished if op is ops[-1] else op for op in graph.ops if op not in ops[:-1]))


def _bind(stage: StageBuilder, ops: list[Op], attributes: Mapping[str, Any], template: Template) -> CustomKernel:
    graph, made = stage.graph, {op.result.name for op in ops}
    operands = {v.name: v for op in ops for v in op.operands if v.name not in made and v.constant is None}
    for name in list(operands):  # so that training and eval take the same arguments
        counter = name.removesuffix("running_mean") + "num_batches_tracked"
        if name.endswith("running_mean") and counter in graph.state:
            operands[counter] = Value(counter, (), "int64")
    counters = {op.operands[0].name for op in ops if counts_a_batch(op)}
    pointers = {"out": "args.out", "workspace": "args.workspace", "training": "args.training"}
    for number, (name, value) in enumerate(sorted(operands.items())):
        if value.dtype not in STORAGE_TYPES:
            raise template.mistake(
                "replaces", f"{spelled(name)} is {value.dtype or 'no tensor'}, which templates cannot take."
            )
        stage.tensor(
            f"in{number}", value, updated=name in counters or bool(re.search(r"\.(running_|num_batches)", name))
        )
        pointers.setdefault(spelled(name), f"args.in{number}")
    stage.flags["training"] = int(graph.training)

    tensors = {
        spelled(value.name): value
        for value in (*values_in(graph.inputs), *(operands[name] for name in sorted(operands)))
    }
    scalars = {**graph.inputs, **attributes}
    numbers = {spelled(name): value for name, value in scalars.items() if type(value) in (int, float)}
    scope = Scope(template, tensors | {"out": ops[-1].result}, numbers)

    def cpp(value: object, names: Mapping[str, str] | None = None) -> str:
        items = value if isinstance(value, list) else [value]
        return ", ".join(scope.as_cpp(item, stage.size, names or {"training": "args.training"}) for item in items)

    def kernel(text: str) -> str:
        name, bracket, parameters = text.partition("<")
        knobs = "|".join(knob.name for knob in template.knobs)
        return name + bracket + re.sub(rf"\b({knobs})\b", r"knob_\1", parameters)

    launches = tuple(
        {
            "written": launch["kernel"],
            "kernel": kernel(launch["kernel"]),
            "grid": cpp(launch["grid"]),
            "block": cpp(launch["block"]),
            "shared": cpp(launch.get("shared", 0)),
            "arguments": cpp(launch["arguments"], pointers),
        }
        for launch in template.declared["launch"]
    )
    workspace = cpp(template.declared["workspace"]) if "workspace" in template.declared else None
    constraints = {str(text): scope.as_python(text, graph.largest) for text in template.declared.get("constraints", ())}
    return CustomKernel(template.body, scope.for_jinja(), launches, workspace, template, constraints)

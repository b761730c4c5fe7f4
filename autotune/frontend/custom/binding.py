"""Binding a template to the tensors and numbers of a stage, by the names that its head uses."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from autotune.digest import digest
from autotune.frontend.custom.expressions import FUNCTIONS, Scope, with_knobs
from autotune.frontend.custom.render import render
from autotune.frontend.custom.template import AS_WRITTEN, Template
from autotune.fusion.space import Config, Space, Variant
from autotune.fusion.stage import Stage, StageBuilder
from autotune.ir.graph import Graph, Op, Value
from autotune.ir.pointwise import FLOATS, STORAGE_TYPES
from autotune.ir.sizes import Size


@dataclass(frozen=True)
class Signature:
    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]
    numbers: Mapping[str, Any]
    training: bool
    updated: Collection[str] = ()  # the inputs that the kernels write to
    others: Mapping[str, Value] = field(default_factory=dict)  # tensors of which only the sizes may be named
    sizes: Mapping[str, Size] = field(default_factory=dict)  # whole numbers that are known at run time
    element: str | None = None  # the dtype behind `Element`, unless the outputs or the inputs tell


@dataclass(frozen=True)
class CustomKernel:
    """A template bound to a model. Its repr goes into the stage's key, so it leaves out what outdates no timing."""

    code: str  # a digest of the CUDA, the headers and the knobs' names
    element: str
    variables: Mapping[str, Any]
    launches: tuple[Mapping[str, str], ...]
    workspace: str | None
    template: Template = field(repr=False)
    outputs: tuple[str, ...] = field(repr=False)  # as the head names them
    constraints: Mapping[str, str] = field(repr=False)  # as written, to as evaluated
    on_sizes: Mapping[str, str] = field(repr=False)  # those that read run-time sizes, with these left in

    def rendered(self, config: Config) -> dict[str, Any]:
        return render(self, config)

    def conditions(self, config: Config) -> dict[str, str]:
        """The constraints that another call may break: as written, to as Python in the run-time sizes alone."""
        return {text: with_knobs(code, config) for text, code in self.on_sizes.items()}

    def checked_space(self) -> Space:
        """Rendering its default tells a mistake in the file before any trial."""
        space = space_of(self.template, self.constraints, {})
        for config in space.defaults():
            self.rendered(config)
        return space


def space_of(template: Template, constraints: Mapping[str, str], sizes: Mapping[str, Any]) -> Space:
    """`sizes` are the values of any names that the constraints have beside the knobs."""
    compiled = {text: compile(code, text, "eval") for text, code in constraints.items()}

    def allows(config: Config) -> bool:
        for text, code in compiled.items():
            try:
                if not eval(code, {**FUNCTIONS, **sizes}, dict(config)):
                    return False
            except (ArithmeticError, TypeError) as error:
                raise template.mistake(text, f"{text!r} fails for {dict(config)}: {error}.") from None
        return True

    return Space((Variant(template.knobs or (AS_WRITTEN,), allows),))


def output_names(count: int) -> list[str]:
    return ["out"] if count == 1 else [f"out[{at}]" for at in range(count)]


def element_of(dtypes: Iterable[str | None]) -> str:
    return next((dtype for dtype in dtypes if dtype in FLOATS), "float32")


def custom_stage(template: Template, graph: Graph, ops: Sequence[Op], signature: Signature) -> Stage:
    """The stage in which the template's kernels compute those operations."""
    stage, inputs, outputs = StageBuilder("custom", graph), signature.inputs, signature.outputs
    for name, value in {**inputs, **outputs}.items():
        if value.dtype not in STORAGE_TYPES:
            raise template.mistake("replaces", f"{name} is {value.dtype or 'no tensor'}, which templates cannot take.")
    fields = {value: f"in{at}" for at, value in enumerate(dict.fromkeys(inputs.values()))}
    for name, value in inputs.items():
        stage.tensor(fields[value], value, updated=name in signature.updated)
    stage.flags["training"] = int(signature.training)

    counts = {"training": "args.training"} | {name: stage.size(size) for name, size in signature.sizes.items()}
    pointers = dict.fromkeys(template.declared.get("saved", ()), "static_cast<void*>(nullptr)")
    pointers |= {name: f"args.{fields[value]}" for name, value in inputs.items()}
    pointers |= {name: f"args.out{at or ''}" for at, name in enumerate(outputs)}
    pointers |= {"workspace": "args.workspace", **counts}
    scope = Scope(template, {**signature.others, **inputs, **outputs}, signature.numbers)

    def cpp(value: object, names: Mapping[str, str] = counts) -> str:
        items = value if isinstance(value, list) else [value]
        return ", ".join(scope.as_cpp(item, stage.size, names) for item in items)

    def bound(launch: Mapping[str, Any]) -> dict[str, str]:
        written = launch.get("kernel") or launch["function"]
        name, bracket, parameters = written.partition("<")
        knobs = [knob.name for knob in template.knobs]
        called = name + bracket + re.sub(r"\w+", lambda word: "knob_" * (word[0] in knobs) + word[0], parameters)
        if "function" in launch:
            arguments = cpp(launch["arguments"], pointers | {"stream": "stream"})
            return {"written": written, "function": called, "arguments": arguments}
        geometry = {key: cpp(launch.get(key, 0)) for key in ("grid", "block", "shared")}
        arguments = cpp(launch["arguments"], pointers)
        return {"written": written, "function": "", "kernel": called, **geometry, "arguments": arguments}

    table, first = template.table, next(iter(outputs.values()))
    constraints = {str(text): scope.as_python(text, graph.largest) for text in table.get("constraints", ())}
    kernel = CustomKernel(
        code=digest(template.sources, list(template.headers), sorted(knob.name for knob in template.knobs)),
        element=STORAGE_TYPES[signature.element or element_of(each.dtype for each in (first, *inputs.values()))],
        variables={} if template.is_plain else scope.for_jinja(),
        launches=tuple(map(bound, table["launch"])),
        workspace=cpp(table["workspace"]) if "workspace" in table else None,
        template=template,
        outputs=tuple(outputs),
        constraints=constraints,
        on_sizes={text: code for text in constraints if (code := scope.as_python(text, str)) != constraints[text]},
    )
    return stage.finish(ops, {"custom": kernel}, outputs=list(outputs.values()), launches=len(kernel.launches))

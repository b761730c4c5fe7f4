"""A Program as a KernelBench submission."""

import ast
import functools
import re
import textwrap
from collections.abc import Callable, Sequence

from autotune.codegen.cuda import launcher_source
from autotune.codegen.groups import grouped_lines
from autotune.codegen.guards import guard_source
from autotune.codegen.layouts import has_layouts, layout_lines, layouts_source
from autotune.codegen.program import Program, by_mode, in_mode_order, indented, runtime_source
from autotune.codegen.python import eager_input_lines, function, literal, local_names, text_block
from autotune.codegen.user_code import UserCode
from autotune.fusion.cover import Cover
from autotune.ir.graph import DEVICE, Graph, Value, attribute_path, values_in

NEEDS = "It needs only torch, ninja and nvcc."
_WITHOUT_TEMPLATE = "ModelNew runs built-in kernels, as its template was written for other types than these."


def submission_text(program: Program) -> str:
    kernels, model = program.kernels_source(), forward_source(program)
    if has_groups(model):
        kernels += f"\n\nLAUNCHER = Kernel(PRELUDES, {text_block(launcher_source())})\n"
    return "\n\n".join([runtime_source(kernels + model), kernels, model])


def has_groups(text: str) -> bool:
    return " = StageGroup(\n" in text


def forward_source(program: Program) -> str:
    """ModelNew, and all that it needs but the runtime and the kernels."""
    plan = program.plan
    taken = program.global_names | {"GUARDS", "INPUTS", "LAYOUTS", "guards", "ops", "LAUNCHER", "GROUP", "run_group"}
    numbers = range(sum(len(cover.stages) + 3 for cover in plan.covers))
    taken |= {f"{kind}_{number}" for kind in ("GROUP", "run_group") for number in numbers}
    writer = _ForwardWriter(program, UserCode(plan, taken, as_model_new=True))
    lines = writer.both_modes([plan.tuned, plan.other])
    if is_cast := plan.cast and _is_cast(plan.tuned.graph, plan.cast[0].graph):
        cast = writer.both_modes(plan.cast)
        if _has_template(plan.tuned) and not _has_template(plan.cast[0]):
            cast.insert(0, f"warnings.warn({_WITHOUT_TEMPLATE!r})")
        lines = [f"if {is_cast}:  # as KernelBench's evaluator casts", *indented(cast), *lines]
    forward = textwrap.indent(function("forward", ["self", *plan.tuned.graph.inputs], lines), "    ")
    return "\n\n".join([*writer.tables.values(), f"{writer.code.text()}\n{forward}", "shorten_calls(ModelNew)\n"])


def with_header(lines: Sequence[str], text: str) -> str:
    # Python would take "coding:" in either of the first two lines for a declaration.
    opening = [f"A KernelBench submission, written by autotune. {NEEDS}", ""]
    return "".join(f"# {escaped(line)}".rstrip() + "\n" for line in (*opening, *lines)) + "\n" + text


def split_header(submission: str) -> tuple[str, str]:
    """The comment that `with_header` put on top, and the rest."""
    found = re.match(r"((?:#.*\n)*)\n?", submission)
    assert found
    return found[1], submission[found.end() :]


def escaped(text: str) -> str:
    """With line ends and other control characters written out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


class _ForwardWriter:
    def __init__(self, program: Program, code: UserCode) -> None:
        self._program, self.code = program, code
        self.tables: dict[str, str] = {}  # the definitions of the globals that the lines so far use, by name

    def both_modes(self, covers: Sequence[Cover]) -> list[str]:
        training, evaluating = in_mode_order(covers)
        weights = [self._program.weights(each).values() for each in (training, evaluating)]
        source = guard_source(self._program.plan, training, evaluating, self.code, weights)
        guards = self._table("GUARDS", functools.partial(_guards_definition, source))
        guards += "[self.training]" * _is_modal(source)
        return by_mode(self._lines(training, guards), self._lines(evaluating, guards))

    def _lines(self, cover: Cover, guards: str) -> list[str]:
        graph, forward = cover.graph, self._program.plan.forward_of(cover)
        weights = local_names(graph, self._program.weights(cover))
        check = f"{guards}.checked({', '.join(['self', *graph.inputs])})"
        lines = eager_input_lines(graph, self._table("INPUTS", functools.partial(_inputs_definition, graph)))
        lines += [f"[{', '.join(weights.values())}] = {check}" if weights else check]
        lines += [f"require({it}, {f'sizes with {text}'!r})" for text, it in self._program.constraints(cover).items()]
        lines += self._program.flag_lines(cover)
        lines += grouped_lines(self._program, cover, weights, functools.partial(self._table, "GROUP"))
        leaves = [literal(output, weights) for output in graph.outputs]
        if has_layouts(graph):
            lines += layout_lines(graph, self._table("LAYOUTS", lambda name: layouts_source(cover, name)), weights)
            positions = (at for at, output in enumerate(graph.outputs) if isinstance(output, Value))
            for number, position in enumerate(positions):
                leaves[position] = f"results[{number}]"
        returned = self.code.as_carried(
            forward.returned.source.format(*(f"__{at}__" for at in range(len(leaves))), device=DEVICE.text)
        )
        returned = re.sub(r"\b__(\d+)__\b", lambda found: leaves[int(found[1])], returned)
        if not forward.assigned:
            return [*lines, f"return {returned}"]
        assignments = map(_assignment, forward.assigned, leaves[len(forward.returned.paths) :])
        return [*lines, f"returned = {returned}", *assignments, "return returned"]

    def _table(self, kind: str, definition: Callable[[str], str]) -> str:
        """The name of a global with that definition. Covers that agree share one."""
        names = (f"{kind}_{number + 1}" if number else kind for number in range(len(self.tables) + 1))
        return next(name for name in names if self.tables.setdefault(name, definition(name)) == definition(name))


def _is_modal(source: str) -> bool:
    return any(isinstance(node, ast.Name) and node.id == "training" for node in ast.walk(ast.parse(source)))


def _guards_definition(source: str, name: str) -> str:
    if not _is_modal(source):
        return f"{name} = {source}\n"
    made = function(name.lower(), ["training"], f"return {source}".split("\n"))
    return f"{made}\n\n{name} = {{mode: {name.lower()}(mode) for mode in (True, False)}}\n"


def _inputs_definition(graph: Graph, name: str) -> str:
    """The comment keeps graphs with other inputs from sharing it."""
    inputs = ", ".join(f"{value.name} as {value.dtype} {value.shape}" for value in values_in(graph.inputs))
    return f"{name} = Checked()  # {inputs}\n"


def _has_template(cover: Cover) -> bool:
    return any(stage.template == "custom" for stage in cover.stages)


def _is_cast(usual: Graph, cast: Graph) -> str:
    """An expression that tells the two apart: by the inputs or, where those are alike, by one weight."""
    changed = [value for value in cast.externals if value not in usual.externals]
    telling = [value for value in changed if value.name in cast.inputs] or changed[:1]
    return " and ".join(f"getattr({value.name}, 'dtype', None) is torch.{value.dtype}" for value in telling)


def _assignment(path: str, value: str) -> str:
    owner, _, name = path.rpartition(".")
    return f"setattr({attribute_path(owner)}, {name!r}, {value})"

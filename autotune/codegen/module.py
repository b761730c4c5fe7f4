"""A Program as a module for use in a real model."""

import re
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from autotune.codegen.cuda import prelude
from autotune.codegen.guards import guard_source
from autotune.codegen.layouts import keeps_contiguous
from autotune.codegen.program import Program, by_mode, in_mode_order, runtime_source
from autotune.codegen.python import function, input_lines, literal
from autotune.codegen.submission import NEEDS
from autotune.codegen.user_code import UserCode
from autotune.codegen.views import RESHAPES_IN_PLACE, shared_results
from autotune.digest import digest
from autotune.errors import InputError
from autotune.fusion.cover import Cover
from autotune.ir.graph import Code, Graph, Value, map_leaves, values_in
from autotune.ir.sizes import Size

_OPENING = f"""\
# A PyTorch module, written by autotune. {NEEDS}
#
# Use ModelNew, at the end of this file, in place of Model. Its kernels are one torch.library operator, which
# torch.compile takes whole. Gradients come from running Model's forward again, and so does any call that the kernels
# do not take, with one warning.
"""
_WITH_PASSES = "# But for the calls that PASSES takes: it has a tuned forward and backward, as two more operators.\n"
_MODEL_NEW = '''\
class ModelNew(Model):
    """Model, with its forward in tuned kernels."""

    @functools.wraps(Model.__init__)
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        OPERATOR.adopt(self, *args, **kwargs)

    def forward(self, *args, **kwargs):
        return OPERATOR.call(self, args, kwargs)


make_importable(globals(), OPERATOR.name)
'''


def module_text(program: Program, header: str = "", passes: str = "") -> str:
    """The export as a module. `header` is the submission's, of which the first line is replaced.

    `passes` is the source of a tuned forward and backward.
    """
    plan, covers = program.plan, in_mode_order([program.plan.tuned, program.plan.other])
    graphs = [cover.graph for cover in covers]
    for graph in graphs:
        _require_operator(graph)
    bodies = [input_lines(cover.graph) + program.flag_lines(cover) + program.step_lines(cover) for cover in covers]
    for steps, graph in zip(bodies, graphs, strict=True):
        steps.append(f"return {literal([*values_in(graph.outputs)])}")
    kernels = f"{program.kernels_source()}\n\n{function('run_kernels', ['self', *graphs[0].inputs], by_mode(*bodies))}"
    taken = program.global_names | {"run_kernels", "OPERATOR", "ModelNew", "guards", "PASSES", "suits_passes"}
    code = UserCode(plan, taken, as_model_new=False)
    guards = guard_source(plan, covers[0], covers[1], code)
    sections = [kernels, code.text(), "def guards(training):\n" + textwrap.indent(f"return {guards}\n", "    ")]
    sections[1:1] = [passes] * bool(passes)

    name = re.sub(r"\W", "_", f"tuned_{plan.problem.path.stem[:40]}", flags=re.ASCII)
    weights = dict.fromkeys(
        graph.state[it.name] for graph in graphs for it in graph.externals if it.name in graph.state
    )
    lines = [f"'{name}_{digest(sections)[:8]}',", "Model,", "get_init_inputs,", "run_kernels,"]
    lines += ["devices=list(PRELUDES),", f"weights={list(weights)},", *["passes=PASSES,"] * bool(passes)]
    lines += [f"dtype=torch.{plan.problem.dtype},"] * bool(plan.problem.dtype)
    for keyword, cover in zip(("training", "evaluating"), covers, strict=True):
        lines += [f"{keyword}=Mode(", *(f"    {line}" for line in _mode(program, cover, code)), "),"]
    operator = f"OPERATOR = {'Training' * bool(passes)}Operator(\n" + "".join(f"    {line}\n" for line in lines) + ")\n"
    body = "\n\n".join([*sections, operator, _MODEL_NEW])
    opening = _OPENING + _WITH_PASSES * bool(passes)
    return opening + header.partition("\n")[2] + "\n" + runtime_source(f"{body} Layouts(") + "\n\n" + body


def passes_version(device_type: str) -> str:
    """A digest of all that an export puts around the source of tuned passes."""
    return digest(runtime_source("PASSES = Passes( Operator("), prelude(device_type))


def _require_operator(graph: Graph) -> None:
    if any(value.dtype is None for value in values_in(graph.outputs)):
        raise InputError("An operator must know the shapes of its results, and here one depends on the inputs' values.")
    for op in graph.ops:
        if op.mutates and op.name in RESHAPES_IN_PLACE and op.operands[0].name in graph.written:
            raise InputError(f"An operator cannot reshape {op.operands[0].name} in place, as {op.name}_() does.")


def _mode(program: Program, cover: Cover, code: UserCode) -> Iterator[str]:
    forward = program.plan.forward_of(cover)
    graph, returned = cover.graph, forward.returned
    of_sizes = f"lambda {', '.join(graph.sizes)}:".replace(" :", ":")
    yield f"guard=guards({graph.training}),"
    yield f"inputs={_as_guards(dict(graph.inputs), lambda size: repr(size if isinstance(size, int) else str(size)))},"
    yield f"outputs={of_sizes} {_as_guards(list(graph.outputs), str)},"
    leaves = (f"_leaves[{at}]" for at in range(len(returned.paths)))
    yield f"join=lambda _leaves, _device: {code.as_carried(returned.source.format(*leaves, device='_device'))},"
    tensors = (path for path, each in zip(returned.paths, graph.outputs, strict=False) if isinstance(each, Value))
    yield f"split=lambda result: [{', '.join(tensors)}],"
    yield f"keeps_contiguous={keeps_contiguous(cover)},"
    shared, apart = shared_results(graph)
    if shared:
        parameters = ", ".join(["self", "_leaves", "_device", *graph.inputs, *graph.sizes])
        yield f"views=lambda {parameters}: {literal({at: Code(source) for at, source in shared.items()})},"
    if conditions := [*map(str, graph.conditions), *apart, *program.constraints(cover).values()]:
        yield f"conditions={of_sizes} ({') and ('.join(conditions)}),"
    if forward.other_mode:
        yield f"other_mode={list(forward.other_mode)},"
    if forward.assigned:
        yield f"assigned={list(forward.assigned)},"
    if written := [f"self.{graph.state[name]}" if name in graph.state else name for name in graph.written]:
        yield f"written={written},"
    if graph.is_random:
        yield "is_random=True,"


def _as_guards(nested: Any, spell: Callable[[Size], str]) -> str:
    """The source of a list or dict, with a TensorGuard for each tensor."""

    def guard(tensor: Value) -> Code:
        return Code(f"TensorGuard({', '.join([f'torch.{tensor.dtype}', *map(spell, tensor.shape)])})")

    return literal(map_leaves(Value, guard, nested))

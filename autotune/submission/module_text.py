"""A gated submission as a module for use in a real model. Its kernels and their launches stay as they are."""

import ast
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from autotune.candidate.python import literal
from autotune.digest import digest
from autotune.errors import InputError
from autotune.plan.cover import Plan
from autotune.plan.graph import Code, Graph, Value, values_in
from autotune.submission.model_class import original_model

_OPERATOR_RUNTIME = Path(__file__).with_name("operator_runtime.py")
_OPENING = """\
# A PyTorch module, written by autotune. It needs only torch and nvcc.
#
# Use ModelNew, at the end of this file, in place of Model. Its kernels are one torch.library operator, which
# torch.compile takes whole. Gradients come from running Model's forward again, and so does any call that the kernels
# do not take, with one warning.
"""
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


def module_text(plan: Plan, submission: str) -> str:
    comment, imports, kernels, forward = _parts(submission)
    more_imports, operator_runtime = _split_at_imports(_OPERATOR_RUNTIME.read_text(encoding="utf-8"))
    imports = _in_order([*imports, *more_imports, "import functools"])
    ours = ["\n".join(imports) + "\n", kernels, forward, operator_runtime]
    model = original_model(plan.problem, beside=ast.parse("\n".join([*ours, "OPERATOR = ModelNew = None"])))
    name = re.sub(r"\W", "_", f"tuned_{plan.problem.path.stem[:40]}", flags=re.ASCII)
    operator = _operator(plan, f"{name}_{digest(ours, model, plan.tuned.graph.attributes)[:8]}")
    return _OPENING + comment + "\n" + "\n\n".join([*ours, model, operator, _MODEL_NEW])


def _parts(submission: str) -> tuple[str, list[str], str, str]:
    """Its comment less the first line, its imports, all from there to the last launch, and its forward."""
    comment = "".join(re.findall(r"#.*\n", submission.partition("\n\n")[0] + "\n")[1:])
    imports, rest = _split_at_imports(submission)
    statements, lines = ast.parse(rest).body, rest.split("\n")
    kernel_at = max(at for at, each in enumerate(statements) if re.match(r"\w+ = Kernel\(", lines[each.lineno - 1]))
    model = statements[-1]
    assert isinstance(model, ast.ClassDef)
    forward = textwrap.dedent("\n".join(lines[model.body[-1].lineno - 1 :]))
    kernels = "\n".join(lines[: statements[kernel_at + 1].end_lineno]) + "\n"
    return comment, imports, kernels, forward.replace("def forward(", "def run_kernels(", 1)


def _split_at_imports(text: str) -> tuple[list[str], str]:
    """Less its docstring, and what it takes from the runtime, which an export has within it."""
    statements = ast.parse(text).body
    first = next(each for each in statements if not isinstance(each, ast.Import | ast.ImportFrom | ast.Expr))
    imports = [ast.unparse(each) for each in statements[: statements.index(first)] if not isinstance(each, ast.Expr)]
    return [line for line in imports if "autotune" not in line], "\n".join(text.split("\n")[first.lineno - 1 :])


def _in_order(imports: Sequence[str]) -> list[str]:
    """With one line for each module."""
    names: dict[str, set[str]] = {}
    for start, _, listed in (line.partition(" import ") for line in imports):
        names.setdefault(start, set()).update(filter(None, listed.split(", ")))
    lines = [f"{start} import {', '.join(sorted(listed))}" if listed else start for start, listed in names.items()]
    return sorted(lines, key=lambda line: ("torch" in line, line.startswith("from"), line))


def _operator(plan: Plan, name: str) -> str:
    graphs = sorted((plan.tuned.graph, plan.other.graph), key=lambda graph: not graph.training)
    read = (value for graph in graphs for value in values_in([[op.operands for op in graph.ops], graph.outputs]))
    weights = {_dotted(value.name): _like(value) for value in read if value.name in graphs[0].state}
    lines = [f"{name!r},", "Model,", "get_init_inputs,", "run_kernels,", "devices=list(PRELUDES),"]
    lines += _listed("weights", weights)
    for keyword, graph in zip(("training", "evaluating"), graphs, strict=True):
        lines += [f"{keyword}=Mode(", *(f"    {line}" for line in _mode(graph)), "),"]
    return "OPERATOR = Operator(\n" + "".join(f"    {line}\n" for line in lines) + ")\n"


def _mode(graph: Graph) -> Iterator[str]:
    if any(value.dtype is None for value in values_in(graph.outputs)):
        raise InputError("An operator must know the shapes of its results, and here one depends on the inputs' values.")
    of_sizes = f"lambda {', '.join(graph.sizes)}:".replace(" :", ":")
    inputs = {name: _like(each) if isinstance(each, Value) else each for name, each in graph.inputs.items()}
    yield from _listed("inputs", inputs)
    yield f"outputs={of_sizes} {literal(_as_likes(graph.outputs))},"
    if graph.conditions:
        bracketed = (f"({each})" if " or " in each or " if " in each else each for each in graph.conditions)
        yield f"conditions={of_sizes} {' and '.join(bracketed)},"
    if graph.attributes:
        yield from _listed("attributes", {_dotted(name): value for name, value in graph.attributes.items()})
    if written := [name if name in graph.inputs else f"self.{_dotted(name)}" for name in graph.written]:
        yield f"written={written},"
    if graph.is_random:
        yield "is_random=True,"


def _listed(keyword: str, items: Mapping[str, Any]) -> list[str]:
    if len(items) < 2:
        return [f"{keyword}={literal(dict(items))},"]
    return [f"{keyword}={{", *(f"    {name!r}: {literal(item)}," for name, item in items.items()), "},"]


def _like(value: Value, spell: Any = repr) -> Code:
    return Code(f"Like({', '.join([f'torch.{value.dtype}', *map(spell, value.shape)])})")


def _as_likes(outputs: Any) -> Any:
    if isinstance(outputs, dict):
        return {key: _as_likes(item) for key, item in outputs.items()}
    if isinstance(outputs, list | tuple):
        return (list if isinstance(outputs, list) else tuple)(map(_as_likes, outputs))
    return _like(outputs, str) if isinstance(outputs, Value) else outputs


def _dotted(attribute: str) -> str:
    """From `getattr(self.layers, '0').weight` to `layers.0.weight`."""

    def parts(node: Any) -> list[str]:
        if isinstance(node, ast.Call):
            return [*parts(node.args[0]), ast.literal_eval(node.args[1])]
        return [*parts(node.value), node.attr] if isinstance(node, ast.Attribute) else []

    return ".".join(parts(ast.parse(attribute, mode="eval").body))

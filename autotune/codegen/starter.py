"""`autotune new`: a plain, correct template for a problem, to be made fast by its author."""

import json
import re
from dataclasses import replace

from autotune.codegen.cuda import argument_fields, environment
from autotune.errors import NoKernelError
from autotune.frontend.custom.expressions import spelled
from autotune.frontend.custom.stage import with_copy
from autotune.frontend.plan import Plan
from autotune.fusion.cover import cover
from autotune.fusion.stage import Stage
from autotune.ir.graph import Graph, values_in
from autotune.ir.sizes import source
from autotune.kernels.families import TEMPLATES, families


def starter(plan: Plan) -> str:
    """A template for the plan's weightiest stage or, where it has none, for a copy of PyTorch's result."""
    graph = plan.tuned.graph
    among = {
        name: replace(family, match=family.plain_match or family.match)
        for name, family in families().items()
        if (TEMPLATES / name / "starter.j2").exists()
    }
    stages = [stage for stage in cover(graph, among).stages if _has_starter(stage, graph)]
    if not stages:
        graph = with_copy(graph)
        stages = cover(replace(graph, ops=graph.ops[-1:]), families()).stages
    if not stages:
        raise NoKernelError(f"There is no starter for {plan.problem.path}: no template can make its output's type.")
    stage = min(stages, key=lambda stage: families()[stage.template].rank)

    # By the inputs' shapes, so that the file holds whichever sizes turn out to vary.
    by_shape = {
        str(size): f"{v.name}.shape[{dim}]" for v in values_in(graph.inputs) for dim, size in enumerate(v.shape)
    }
    sizes = [source(size, by_shape) for size in stage.sizes.values()]
    given = [*(spelled(value.name) for value in stage.inputs.values()), "out", *sizes, *stage.flags, "workspace"]
    fields = [field.replace("void*", "float*") for field in argument_fields(stage)]
    if not stage.parameters.get("norm"):
        given, fields = given[:-1], fields[:-1]
    rows = stage.parameters.get("rows", "out.numel")
    count = dict(zip(stage.sizes, sizes, strict=True)).get(rows.removeprefix("args."), rows)
    text = (
        environment()
        .get_template(f"{stage.template}/starter.j2")
        .render(
            parameters=stage.parameters,
            operations=", ".join(stage.op_names),
            replaces=json.dumps([op.result.name for op in stage.ops]),
            left_out=", ".join(op.result.name for op in graph.ops if op not in stage.ops),
            given=json.dumps(given)[1:-1],
            signature=", ".join(fields),
            names=", ".join(field.split()[-1] for field in fields),
            lines=lambda chain: "\n".join(f"  {line}" for line in chain.lines),
            count=count,
        )
    )
    return re.sub(r"\bargs\.", "", text)


def _has_starter(stage: Stage, graph: Graph) -> bool:
    """A user's template makes one tensor, and serves training and eval alike."""
    made = {op.result.name for op in stage.ops}
    used_elsewhere = {value.name for op in graph.ops if op not in stage.ops for value in op.operands}
    results = made & (used_elsewhere | {value.name for value in values_in(graph.outputs)})
    is_modal = "batch_norm" in stage.op_names and not stage.parameters.get("norm")
    return results == {stage.ops[-1].result.name} and not is_modal

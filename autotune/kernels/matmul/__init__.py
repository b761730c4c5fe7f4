"""Matrix products, however they are spelled, with their bias and pointwise tail fused in."""

from collections.abc import Mapping
from typing import Any

from autotune.fusion.family import Family
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.space import Config, Space, Target
from autotune.fusion.stage import PRODUCTS, Stage, StageBuilder
from autotune.ir.graph import Op
from autotune.ir.pointwise import HALVES, has_one_float_type
from autotune.kernels.matmul import float_knobs, half_knobs
from autotune.kernels.matmul.contraction import after_product, as_einsum, readings_of
from autotune.kernels.matmul.operand import SIDES, is_strided, operand_of


def match(op: Op, around: Neighbourhood) -> Stage | None:
    spelled = as_einsum(op)
    # What a loop can compute, such as a matrix times a vector, is bound by memory and left to the loops.
    if not spelled or not has_one_float_type(op) or around.lowered(op) is not None:
        return None
    first, second, kept, bias = spelled
    views = around.in_order(around.views_behind([op]))
    readings = list(readings_of(first, second, kept))
    if not readings or any(0 in value.shape for value in op.operands):
        return None
    if not all(readings[0].place(factor, views) for factor in (first, second)):
        views = []
    product = next((each for each in readings if is_strided(each.place(each.left, views), "row")), readings[0])

    stage = StageBuilder("matmul", around.graph)
    operands = {side: operand_of(side, product, views, stage) for side in SIDES}
    tail = _tail(op, around)
    ops = around.in_order([*views, op, *tail, *around.views_behind(tail)])
    source, own = after_product(op, bias)
    after = [step for each in ops for step in (own if each is op else [each])]
    coordinates = {"batch": len(product.batch), "m": len(product.m), "n": len(product.n)}
    epilogue = stage.chain(after if tail or own else [], source, coordinates, stored=True)
    batches, depth = product.size(product.batch), product.size(product.k)
    parameters = {
        **operands,
        "batches": stage.size(batches),
        "depth": stage.size(depth),
        "largest": {"batches": around.graph.largest(batches), "depth": around.graph.largest(depth)},
        "epilogue": epilogue,
    }
    if op.result.dtype in HALVES:
        return stage.finish(ops, parameters)
    return stage.finish(ops, parameters, launches=2, layer=PRODUCTS)


def _tail(anchor: Op, around: Neighbourhood) -> list[Op]:
    """Pointwise work, and triangles, which only need to know where an element is."""
    tail = around.tail(anchor)
    user = around.sole_user(tail[-1] if tail else anchor)
    if user and user.name in ("triu", "tril") and around.can_join(user, anchor):
        return [*tail, user, *_tail(user, around)]
    return tail


def space(stage: Stage, target: Target) -> Space:
    return half_knobs.space(stage, target) if stage.dtype in HALVES else float_knobs.space(stage, target)


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    return half_knobs.variables(stage, config) if stage.dtype in HALVES else float_knobs.variables(stage, config)


def launches_on(stage: Stage, config: Config, target: Target) -> bool:
    return float_knobs.launches_on(config, target)


FAMILY = Family(match, space, rank=15, variables=variables, launches_on=launches_on)

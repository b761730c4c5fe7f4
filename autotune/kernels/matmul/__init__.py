"""Matrix products, however they are spelled, with their bias and epilogue fused in."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from autotune.fusion.chain import epilogue_of
from autotune.fusion.family import Family
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.space import Config, Space, Target
from autotune.fusion.stage import PRODUCTS, Stage, StageBuilder
from autotune.ir.graph import Op
from autotune.ir.pointwise import HALVES, element_bytes, has_one_float_type
from autotune.kernels.matmul import float_knobs, half_knobs
from autotune.kernels.matmul.contraction import after_product, as_einsum, readings_of
from autotune.kernels.matmul.operand import SIDES, is_strided, operand_of

STORE_BYTES = 16  # the shortest runs in which a permuted result is written


def match(op: Op, around: Neighbourhood) -> Stage | None:
    spelled = as_einsum(op)
    # What a loop can compute, such as a matrix times a vector, is bound by memory and left to the loops.
    if not spelled or not has_one_float_type(op) or around.lowered(op) is not None:
        return None
    first, second, kept, bias = spelled
    views = around.with_views([op])[:-1]
    readings = list(readings_of(first, second, kept))
    if not readings or any(0 in value.shape for value in op.operands):
        return None
    if not all(readings[0].place(factor, views) for factor in (first, second)):
        views = []
    product = next((each for each in readings if is_strided(each.place(each.left, views), "row")), readings[0])

    stage = StageBuilder("matmul", around.graph)
    operands = {side: operand_of(side, product, views, stage) for side in SIDES}
    epilogue = epilogue_of(op, around, store_run=STORE_BYTES // element_bytes(op.result.dtype))
    ops = around.in_order([*views, op, *epilogue.ops])
    source, scaling = after_product(op, bias)
    epilogue = replace(
        epilogue, ops=[step for each in ops for step in (scaling if each is op else [each])], source=source
    )
    coordinates = {"batch": len(product.batch), "m": len(product.m), "n": len(product.n)}
    function, place = epilogue.function(stage, coordinates, stored=True), epilogue.place(coordinates)
    batches, depth = product.size(product.batch), product.size(product.k)
    parameters = {
        **operands,
        "batches": stage.size(batches),
        "depth": stage.size(depth),
        "largest": {"batches": around.graph.largest(batches), "depth": around.graph.largest(depth)},
        "epilogue": function,
        "permuted": stage.offset(place) if place and epilogue.permutations else None,
    }
    if op.result.dtype in HALVES:
        return stage.finish(ops, parameters)
    return stage.finish(ops, parameters, launches=2, layer=PRODUCTS)


def space(stage: Stage, target: Target) -> Space:
    return half_knobs.space(stage, target) if stage.dtype in HALVES else float_knobs.space(stage, target)


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    return half_knobs.variables(stage, config) if stage.dtype in HALVES else float_knobs.variables(stage, config)


def launches_on(stage: Stage, config: Config, target: Target) -> bool:
    return float_knobs.launches_on(config, target)


FAMILY = Family(match, space, rank=15, variables=variables, launches_on=launches_on)

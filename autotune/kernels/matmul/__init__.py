"""Matrix products, however they are spelled, with their bias and epilogue fused in."""

from collections.abc import Mapping, Sequence
from typing import Any

from autotune.fusion.chain import Chain
from autotune.fusion.family import Family
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.space import Config, Space, Target
from autotune.fusion.stage import PRODUCTS, Stage, StageBuilder
from autotune.ir.graph import Op
from autotune.ir.loops.index import Place
from autotune.ir.pointwise import HALVES
from autotune.ir.sizes import Size
from autotune.kernels.matmul import chained, float_knobs, half_knobs
from autotune.kernels.matmul.half_products import Ending, Lines, biased, parameters_of
from autotune.kernels.matmul.operand import SIDES, is_along_k, operand_of
from autotune.kernels.matmul.reading import Reading, with_siblings


def match(op: Op, around: Neighbourhood, *, may_share: bool = True) -> Stage | None:
    if not (reading := Reading.of(op, around)):
        return None
    if op.result.dtype not in HALVES:
        return _in_float32(reading, chained.product_before(reading, around) if may_share else None, around)
    return _in_half_precision(with_siblings(reading, around) if may_share else [reading], around)


def _in_float32(reading: Reading, first: Reading | None, around: Neighbourhood) -> Stage:
    stage, product = StageBuilder("matmul", around.graph), reading.product
    operands = chained.described(first, reading, around, stage) if first else {}
    operands |= {side: operand_of(side, product, reading.views, stage) for side in SIDES if side not in operands}
    epilogue = reading.from_bare_product(reading.epilogue, around)
    function, place = epilogue.function(stage, reading.coordinates, stored=True), epilogue.place(reading.coordinates)
    batches, depth = product.size(product.batch), product.size(product.k)
    parameters = {
        **operands,
        "batches": stage.size(batches),
        "depth": stage.size(depth),
        "largest": {"batches": around.graph.largest(batches), "depth": around.graph.largest(depth)},
        "epilogue": function,
        "permuted": stage.offset(place) if place and epilogue.permutations else None,
    }
    return stage.finish(
        around.in_order([*(first.ops if first else ()), *reading.ops]), parameters, launches=2, layer=PRODUCTS
    )


def _in_half_precision(group: Sequence[Reading], around: Neighbourhood) -> Stage:
    stage, first = StageBuilder("matmul", around.graph), group[0].product
    batches, rows, depth = map(first.size, (first.batch, first.m, first.k))
    outputs = [result for each in group for result in each.epilogue.results]

    def lines(field: str, place: Place, count: Size) -> Lines:
        return Lines.of(field, place, count, depth, stage, along_k=is_along_k(place))

    def ending(each: Reading) -> Ending:
        if each.adds_only_a_vector:
            return biased(each.coordinates, each.bias, each.views, each.epilogue)
        return Ending(each.coordinates, None, each.from_bare_product(Chain([], each.op.result), around), each.epilogue)

    left, products = lines("left", group[0].places[0], rows), []
    for at, each in enumerate(group):
        columns = each.product.size(each.product.n)
        products.append(ending(each).after(lines(f"right{at or ''}", each.places[1], columns), columns, stage, outputs))
    ops = around.in_order(op for each in group for op in each.ops)
    return stage.finish(ops, parameters_of(stage, left, products, batches, rows, depth), outputs=outputs)


def space(stage: Stage, target: Target) -> Space:
    return half_knobs.space(stage, target) if stage.dtype in HALVES else float_knobs.space(stage, target)


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    return half_knobs.variables(stage, config) if stage.dtype in HALVES else float_knobs.variables(stage, config)


def launches(stage: Stage, config: Config) -> int:
    return stage.launches if stage.dtype in HALVES else float_knobs.launches(config)


def launches_on(stage: Stage, config: Config, target: Target) -> bool:
    return (half_knobs.launches_on if stage.dtype in HALVES else float_knobs.launches_on)(config, target)


def has_config(stage: Stage, target: Target) -> bool:
    return half_knobs.has_config(stage, target) if stage.dtype in HALVES else space(stage, target).has_config()


def _match_alone(op: Op, around: Neighbourhood) -> Stage | None:
    return match(op, around, may_share=False)


FAMILY = Family(
    match,
    space,
    15,
    variables=variables,
    plain_match=_match_alone,
    has_config=has_config,
    launches=launches,
    launches_on=launches_on,
)

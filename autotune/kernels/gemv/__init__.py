"""Half-precision products of up to 16 rows, which take as long as their weights take to read."""

import contextlib
from collections.abc import Sequence

from autotune.fusion.family import Family
from autotune.fusion.in_place import are_independent
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.stage import Stage, StageBuilder
from autotune.ir.graph import Op
from autotune.ir.loops.scalars import UnfusableError
from autotune.ir.sizes import times
from autotune.kernels.gemv import knobs
from autotune.kernels.gemv.epilogue import outputs_of, pairing_of, with_epilogues
from autotune.kernels.gemv.product import Product
from autotune.kernels.gemv.prologue import norm_before, prologue_of


def match(op: Op, around: Neighbourhood, *, computes_rows: bool = True) -> Stage | None:
    """The stage with as many siblings as can run together, and then with as much before them as fits."""
    product = Product.of(op, around)
    siblings = product.with_siblings(around) if product else []
    for products in (siblings[first:] for first in range(len(siblings))):
        with contextlib.suppress(UnfusableError):
            members, x = with_epilogues(products, around), products[0].x
            norm = norm_before(x, [each.op for each in products], around)
            views = around.with_views([op], [value for value in op.operands if value != x])[:-1]
            for before in [around.with_views([*views, *norm])] * bool(norm and computes_rows) + [views, []]:
                with contextlib.suppress(UnfusableError):
                    stage = _stage(products, before, members, around)
                    if computes_rows or stage.parameters["prologue"].address:
                        return stage
    return None


def plain_match(op: Op, around: Neighbourhood) -> Stage | None:
    """For rows that do not fit in shared memory."""
    return match(op, around, computes_rows=False)


def _stage(products: Sequence[Product], before: Sequence[Op], members: Sequence[Op], around: Neighbourhood) -> Stage:
    stage, x = StageBuilder("gemv", around.graph), products[0].x
    for number, weights in enumerate(dict.fromkeys(each.weights for each in products)):
        stage.tensor(f"weights{number}", weights)
    for write in (op for op in members if op.mutates):
        stage.write_in_place(write)
    rows, outputs = times(*x.shape[:-1]), outputs_of(members, around)
    parameters = {
        "prologue": prologue_of(x, before, stage),
        "parts": pairing_of(products, members, around).parts(stage),
        "rows": stage.size(rows),
        "most_rows": around.graph.largest(rows),
        "depth": products[0].depth,
    }
    factors = [value for each in products for value in each.op.operands if value != each.bias]
    views = [view for each in products for view in each.views]
    ops = around.in_order([*before, *views, *around.with_views(members, factors)])
    made = stage.finish(ops, parameters, outputs=outputs)
    takes_its_own = any(op.result in made.inputs.values() for op in ops if not op.is_view)
    if takes_its_own or not outputs or not are_independent(ops, around):
        raise UnfusableError
    return made


FAMILY = Family(match, knobs.space, rank=12, variables=knobs.variables, plain_match=plain_match)

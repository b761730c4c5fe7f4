"""The gradient of an embedding's table, by itself or added to another one, as that of a tied weight is."""

import math

from autotune.fusion.family import Family
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.space import Knob, Space, Target, Variant
from autotune.fusion.stage import Stage, StageBuilder
from autotune.ir.graph import Op, Value
from autotune.ir.pointwise import FLOATS, element_bytes
from autotune.ir.sizes import times


def match(op: Op, around: Neighbourhood) -> Stage | None:
    if op.function != "aten.embedding_dense_backward.default" or op.arguments["scale_grad_by_freq"]:
        return None
    gradient, indices = op.arguments["grad_output"], op.arguments["indices"]
    (rows, width), tokens = op.result.shape, times(*indices.shape)
    if gradient.dtype not in FLOATS or not isinstance(width, int) or not width or indices.constant is not None:
        return None
    stage = StageBuilder("embedding_gradient", around.graph)
    stage.tensor("gradient", gradient)
    stage.tensor("indices", indices)
    add = around.sole_user(op)
    if addend := add and _addend(add, op.result):
        stage.tensor("addend", addend)
    parameters = {
        "rows": stage.size(rows),
        "tokens": stage.size(tokens),
        "padding": stage.size(op.arguments["padding_idx"]),
        "width": width,
        "vec": math.gcd(width, 16 // element_bytes(gradient.dtype)),
        "adds": bool(addend),
    }
    return stage.finish([op, add] if add and addend else [op], parameters, launches=3)


def _addend(add: Op, summed: Value) -> Value | None:
    others = [each for each in add.operands if each.name != summed.name]
    if add.function != "aten.add.Tensor" or add.arguments["alpha"] != 1 or len(others) != 1:
        return None
    return others[0] if (others[0].shape, others[0].dtype) == (summed.shape, summed.dtype) else None


def space(stage: Stage, target: Target) -> Space:
    knobs = (Knob("THREADS", (64, 128, 256), 128), Knob("UNROLL", (2, 4, 8, 16), 8))
    return Space((Variant(knobs, lambda config: int(config["THREADS"]) % 32 == 0 and int(config["UNROLL"]) > 0),))


FAMILY = Family(match, space, rank=5)  # a product would take the sum, and keep its operands until the end

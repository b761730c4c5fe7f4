"""A BatchNorm before a convolution, as in DenseNet: the Python side of templates/conv/input_norm.cu.j2."""

import math
from typing import Any, NamedTuple

from autotune.fusion.chain import Chain, epilogue_of, prologue_of
from autotune.fusion.epilogue import norm_described
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.region import FLAT
from autotune.fusion.space import SMS, at_most, ceil_div
from autotune.fusion.stage import StageBuilder
from autotune.ir.graph import Op, Value
from autotune.ir.loops.index import Index
from autotune.ir.loops.statistics import Tracking
from autotune.ir.pointwise import expression
from autotune.ir.sizes import times
from autotune.kernels.conv.estimate import L2_BYTES


class InputNorm(NamedTuple):
    op: Op
    chain: Chain  # from the norm to the convolution

    @staticmethod
    def before(convolution: Op, around: Neighbourhood, *, from_any: bool = False) -> "InputNorm | None":
        """The norm whose result only this layer takes, through work on single values."""
        x = convolution.operands[0]
        op = around.producer(x)
        while op and (expression(op) or op.is_view) and len(set(op.operands)) == 1:
            op = around.producer(op.operands[0])
        if not op or op.function != "aten.batch_norm.default" or not around.is_free_beside(op, convolution):
            return None
        chain, source = epilogue_of(op, around), op.operands[0]
        is_plain = all(value.dtype == "float32" for value in (*op.operands, x)) and source.shape == x.shape
        is_private = chain.result == x and not chain.permutations and around.users(x) == {convolution}
        if around.graph.is_live or not is_plain or not is_private or convolution.operands.count(x) > 1:
            return None
        # A cumulative average reads the count that the same launch moves on.
        has_momentum = Tracking.of(op.arguments.get).momentum is not None
        is_free = from_any or not _follows_convolution(source, around)
        return InputNorm(op, chain) if has_momentum and is_free and image_stride(source, around) else None

    def ops(self, around: Neighbourhood) -> list[Op]:
        return [*around.inseparable(self.op), *self.chain.ops]

    def described(self, around: Neighbourhood, stage: StageBuilder) -> dict[str, Any]:
        shape = [around.graph.largest(size) for size in self.op.result.shape]
        pixels = math.prod(shape[2:])
        # Threads for one round of loads, in as few blocks as leave no SM idle.
        threads = ceil_div(shape[0] * pixels, 8 * math.gcd(pixels, 4))
        blocks = at_most(min(threads / 256, (4 if threads > 1 << 13 else 1) * SMS / shape[1] * 1.5), (1, 2, 4, 8))
        return norm_described(self.op, around, stage, prefix="input_") | {
            "chain": self.chain.function(stage, {FLAT: len(shape)}),
            "pixels": pixels,
            "blocks": blocks,
            "threads": at_most(2 * ceil_div(threads, blocks) - 1, (32, 64, 128, 256, 512)),
        }


def image_stride(x: Value, around: Neighbourhood) -> int | None:
    """The distance between the images of a tensor of fixed sizes that is dense, or the first channels of one."""
    if not all(isinstance(size, int) and size for size in x.shape[1:]):
        return None
    views, image = prologue_of(x, around), times(*x.shape[1:])
    place = views.place({"image": 1, FLAT: len(x.shape) - 1}) if views.ops else None
    stride = place.offset.along("image")[0] if place else image
    if not isinstance(stride, int) or stride % math.prod(map(around.graph.largest, x.shape[2:])):
        return None
    is_dense = not place or place.offset == Index.variable("image", x.shape[0]) * stride + Index.variable(FLAT, image)
    return stride if is_dense else None


def _follows_convolution(value: Value, around: Neighbourhood) -> bool:
    """Whether the norm is better left to the convolution before it. A depthwise one spares no pass over memory."""
    op = around.producer(value)
    while op and op.operands and (expression(op) or "pool" in op.name or op.name == "alias"):
        op = around.producer(op.operands[0]) if around.has_one_user(op.result) else None
    if not (op and op.name.startswith("conv") and around.has_one_user(op.result)):
        return False
    is_depthwise = op.arguments["groups"] > 1 and op.arguments["weight"].shape[1] == 1
    return not is_depthwise or 4 * math.prod(map(around.graph.largest, value.shape)) < 2 * L2_BYTES

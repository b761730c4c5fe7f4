"""Prologues and epilogues of kernels whose threads keep their channels, and move from pixel to pixel.

A channel is a row of the loop IR, and a pixel a step along it. So what depends on the channel alone, such as a
BatchNorm's scale, is computed once, and every other operand comes in packs of channels.
"""

from dataclasses import dataclass

from autotune.fusion.chain import Chain
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.stage import StageBuilder
from autotune.ir.graph import Op, Value
from autotune.ir.loops.index import Index, Place
from autotune.ir.loops.passes import Pass
from autotune.ir.loops.scalars import ROW, STEP, Loop, UnfusableError, stored_as
from autotune.ir.pointwise import HALVES
from autotune.ir.sizes import times

_RESULT = Value("the result", (), "float32")  # the kernel takes it from registers


@dataclass(frozen=True)
class ByChannel:
    """A chain as include/by_channel.j2 lays it out."""

    row: dict[str, str]  # the type of each scalar that belongs to the channel
    settling: tuple[str, ...]  # the lines that compute those
    sweep: Pass  # at each pixel; its one store names the result

    @classmethod
    def of(cls, chain: Chain, stage: StageBuilder) -> "ByChannel":
        """The chain over a tensor whose last dimension is the channels. An epilogue's result will be stored."""
        tensor = chain.source or chain.result
        *pixels, channels = tensor.shape
        loop = Loop(times(*pixels))
        if not loop.step or not loop.step.terms:
            raise UnfusableError
        last = chain.scalar({STEP: len(pixels), ROW: 1}, loop, loop.scalar("values[e]", "float32", loop.step))
        last = stored_as(last, chain.result.dtype) if chain.source else last
        stores = [(Place(_RESULT, loop.step * channels + Index.variable(ROW, channels)), last)]
        writer = stage.writer(ROW, [_RESULT], half=tensor.dtype in HALVES)
        [settlement] = writer.settlements(stores)
        [sweep] = writer.passes(stores, keeping=False)
        if writer.multiples:
            raise UnfusableError
        return cls(writer.row, settlement.lines, sweep)

    @property
    def only_loads(self) -> bool:
        return not self.sweep.lines and len(self.sweep.loads) == 1


def between_permutations(first: Op, last: Op, around: Neighbourhood) -> tuple[Op, Op] | None:
    """The views by which operations on (image, channel, *pixel) take and give tensors of (image, *pixel, channel)."""
    before, after = around.producer(first.operands[0]), around.sole_user(last)
    rank = len(last.result.shape)
    if not (before and after and around.is_transparent(before)) or around.is_read_through(after):
        return None
    if _order_of(before) != [0, rank - 1, *range(1, rank - 1)] or _order_of(after) != [0, *range(2, rank), 1]:
        return None
    return (before, after) if after.result.is_contiguous or not around.graph.is_live else None


def _order_of(view: Op) -> list[int]:
    """The dimensions of its source, in the order in which a permutation shows them. Empty for any other operation."""
    order = list(range(len(view.result.shape)))
    if view.function == "aten.permute.default":
        return [order[dim] for dim in view.arguments["dims"]]
    if view.function == "aten.transpose.int" and order:
        first, second = view.arguments["dim0"], view.arguments["dim1"]
        order[first], order[second] = order[second], order[first]
        return order
    return []

"""Padding that a convolution can take over."""

from autotune.fusion.neighbourhood import Neighbourhood
from autotune.ir.graph import Op


def zero_padding(convolution: Op, rank: int, around: Neighbourhood) -> Op | None:
    """The F.pad with which causal and TensorFlow-style layers start."""
    x = convolution.operands[0]
    op = around.producer(x)
    if not op or op.function not in ("aten.pad.default", "aten.constant_pad_nd.default") or op in around.claimed:
        return None
    pads = op.arguments["pad"]
    with_zeros = op.arguments.get("mode", "constant") == "constant" and op.arguments["value"] in (None, 0)
    widens = len(pads) <= 2 * rank and all(isinstance(pad, int) and pad >= 0 for pad in pads)
    is_private = around.sole_user(op) is convolution and convolution.operands.count(x) == 1
    return op if with_zeros and widens and is_private else None

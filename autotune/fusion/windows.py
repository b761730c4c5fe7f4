"""The geometry of a convolution or a pool, read from its arguments."""

from typing import NamedTuple

from autotune.fusion.neighbourhood import Neighbourhood
from autotune.ir.graph import Op


class Window(NamedTuple):
    """A window along one axis."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0  # before the first element
    overhangs: bool = False
    adaptive: bool = False

    def reach(self, outputs: int) -> int:
        """The inputs from the first tap of that many neighbouring windows to the last."""
        return (outputs - 1) * self.stride + (self.kernel - 1) * self.dilation + 1


def windows_of(op: Op, rank: int, padding: Op | None = None) -> list[Window]:
    """The window along each axis, or none if an argument varies. `padding` is an F.pad before the operation."""
    given = op.arguments
    kernels = given["weight"].shape[2:] if "weight" in given else given["kernel_size"]
    pads = 0 if isinstance(given["padding"], str) else given["padding"]
    settings = [
        (list(setting) * rank)[:rank] if isinstance(setting, list | tuple) else [setting] * rank
        for setting in (kernels, given["stride"] or kernels, given.get("dilation", 1), pads)
    ]
    if not all(isinstance(number, int) for setting in settings for number in setting):
        return []
    windows, extra_pads = [], [*(padding.arguments["pad"] if padding else ()), *[0] * 2 * rank]
    for axis, (kernel, stride, dilation, pad) in enumerate(zip(*settings, strict=True)):
        total = dilation * (kernel - 1) if given["padding"] == "same" else 2 * pad
        before, after = extra_pads[2 * (rank - 1 - axis) :][:2]
        overhangs = bool(total or before or after or given.get("ceil_mode"))
        windows.append(Window(kernel, stride, dilation, total // 2 + before, overhangs))
    return windows


def zero_padding(convolution: Op, rank: int, around: Neighbourhood) -> Op | None:
    """The F.pad with which causal and TensorFlow-style layers start, and which a convolution can take over."""
    x = convolution.operands[0]
    op = around.producer(x)
    if not op or op.function not in ("aten.pad.default", "aten.constant_pad_nd.default") or op in around.claimed:
        return None
    pads = op.arguments["pad"]
    with_zeros = op.arguments.get("mode", "constant") == "constant" and op.arguments["value"] in (None, 0)
    widens = len(pads) <= 2 * rank and all(isinstance(pad, int) and pad >= 0 for pad in pads)
    is_private = around.sole_user(op) is convolution and convolution.operands.count(x) == 1
    return op if with_zeros and widens and is_private else None

"""Dense convolution of channels_last images in half precision, as a stage of `matmul`: a row is a window's pixels.

TMA gathers the windows, 64 channels of one tap at a time. An image with few channels would leave those k-tiles nearly
empty, so the taps of one axis, or of both, are first laid out as further channels.

The gradient of the weights is the same product the other way round: a pixel is a term, and a tap's channel a column.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from autotune.fusion.chain import epilogue_of
from autotune.fusion.family import Family
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.stage import Stage, StageBuilder
from autotune.fusion.windows import Window, windows_of
from autotune.ir.graph import Op, Value
from autotune.ir.loops.index import Bound, Index, Place, unflattened
from autotune.ir.loops.lazy import Point, in_memory
from autotune.ir.loops.lowering import lower
from autotune.ir.loops.scalars import Loop
from autotune.ir.pointwise import HALVES, has_one_float_type
from autotune.ir.sizes import Size, times
from autotune.kernels import matmul
from autotune.kernels.matmul.half_estimate import TILE_K
from autotune.kernels.matmul.half_products import PACK, Lines, biased, parameters_of

FEW_CHANNELS = 32
MOST_UNFOLDED = 2.5  # times the image's own size
LONGEST_STRIDE, LONGEST_REACH = 8, 127  # TMA's limits


@dataclass(frozen=True)
class _Axis:
    window: Window
    inputs: Size
    outputs: Size
    is_unfolded: bool

    @property
    def gathered(self) -> Window:
        """What is left for TMA."""
        return Window() if self.is_unfolded else self.window

    @property
    def pixels(self) -> Size:
        return self.outputs if self.is_unfolded else self.inputs

    @property
    def unfolded_taps(self) -> int:
        return self.window.kernel // self.gathered.kernel

    def source(self, pixel: Index, tap: Index) -> Index:
        return pixel * self.window.stride + tap * self.window.dilation - self.window.pad if self.is_unfolded else pixel


def match(op: Op, around: Neighbourhood) -> Stage | None:
    if op.function == "aten.convolution_backward.default":
        return _weight_gradient(op, around)
    is_plain = op.function == "aten.conv2d.default" and op.arguments["groups"] == 1 and has_one_float_type(op)
    result = around.sole_user(op) if is_plain and op.result.dtype in HALVES else None
    if not (result and result.name == "permute" and list(result.arguments["dims"]) == [0, 2, 3, 1]):
        return None
    x, weight, bias = (op.arguments[name] for name in ("input", "weight", "bias"))
    (images, channels, *inputs), (_, columns, *outputs) = x.shape, op.result.shape
    if not (windows := windows_of(op, 2)) or not isinstance(channels, int) or 0 in (*x.shape, *op.result.shape):
        return None
    down, across = axes = list(map(_Axis, windows, inputs, outputs, _unfolded(windows, channels)))
    views, depth = around.with_views([op])[:-1], (down.unfolded_taps, across.unfolded_taps, channels)
    *inner_taps, channel = unflattened(Index.variable("k", times(*depth)), depth)

    pixels, taps = (images, down.pixels, across.pixels), (down.gathered.kernel, across.gathered.kernel)
    image, *pixel = unflattened(Index.variable("row", times(*pixels)), pixels)
    sources = list(map(_Axis.source, axes, pixel, inner_taps))
    bounds = [Bound(at, it.inputs) for at, it in zip(sources, axes, strict=True) if it.is_unfolded and it.window.pad]
    left = _place(x, views, (image, channel, *sources), bounds)
    tap = map(Index.__add__, unflattened(Index.variable("batch", times(*taps)), taps), inner_taps)
    right = _place(weight, views, (Index.variable("row", columns), channel, *tap))
    if not (left and right):
        return None

    stage, epilogue = StageBuilder("matmul", around.graph), epilogue_of(result, around, store_run=PACK)
    image_lines = Lines.of("left", left, times(*pixels), times(*depth), stage, along_k=True)
    weight_lines = Lines.of("right", right, columns, times(*depth), stage, along_k=True)
    ending = biased({"batch": 0, "m": 3, "n": 1}, bias, views, epilogue)
    products, window = [ending.after(weight_lines, columns, stage, [epilogue.result])], None
    if any(axis.gathered != Window() for axis in axes):
        window = {
            "side": "left",
            "across": across.gathered[:4],
            "down": down.gathered[:4],
            "sizes": tuple(map(stage.size, reversed(pixels))),
            "outputs": tuple(map(stage.size, reversed(outputs))),
        }
    sizes = 1, times(images, *outputs), times(*depth)
    parameters = parameters_of(stage, image_lines, products, *sizes, window=window, taps=times(*taps))
    return stage.finish(around.in_order([*views, op, result, *epilogue.ops]), parameters, outputs=[epilogue.result])


def _weight_gradient(op: Op, around: Neighbourhood) -> Stage | None:
    given = op.arguments
    dy, x, weight = (given[name] for name in ("grad_output", "input", "weight"))
    is_plain = list(given["output_mask"]) == [False, True, False] and given["groups"] == 1 and not given["transposed"]
    pick = around.sole_user(op) if is_plain and x.dtype in HALVES and len(x.shape) == 4 else None
    result = pick and around.sole_user(pick)
    if not (pick and result and result.name == "permute" and list(result.arguments["dims"]) == [0, 2, 3, 1]):
        return None
    (images, channels, *inputs), (_, rows, *outputs) = x.shape, dy.shape
    windows = windows_of(op, 2) if isinstance(channels, int) and channels % TILE_K == 0 else []  # a box has one tap
    if not windows or any(_unfolded(windows, TILE_K)) or 0 in (*x.shape, *dy.shape):
        return None
    views = around.with_views([op], [weight])[:-1]

    def pixels_of(value: Value) -> Place | None:
        sizes = (images, *value.shape[2:])
        image, *pixel = unflattened(Index.variable("k", times(*sizes)), sizes)
        return _place(value, views, (image, Index.variable("row", value.shape[1]), *pixel))

    left, right = pixels_of(dy), pixels_of(x)
    if not (left and right):
        return None
    stage, epilogue = StageBuilder("matmul", around.graph), epilogue_of(result, around, store_run=PACK)
    depth, columns = times(images, *outputs), times(*weight.shape[1:])
    gradient_lines = Lines.of("left", left, rows, depth, stage, along_k=False)
    image_lines = Lines.of("right", right, columns, depth, stage, along_k=False)
    if not image_lines.is_aligned:
        return None
    ending = biased({"batch": 0, "m": 1, "n": 3}, None, views, epilogue)
    window = {
        "side": "right",
        "across": windows[1][:4],
        "down": windows[0][:4],
        "sizes": tuple(map(stage.size, (*inputs[::-1], images))),
        "outputs": tuple(map(stage.size, reversed(outputs))),
        "channels": channels,
    }
    products = [ending.after(image_lines, columns, stage, [epilogue.result])]
    parameters = parameters_of(stage, gradient_lines, products, 1, rows, depth, window=window)
    ops = around.in_order([*views, op, pick, result, *epilogue.ops])
    return stage.finish(ops, parameters, outputs=[epilogue.result])


def _unfolded(windows: Sequence[Window], channels: int) -> list[bool]:
    """Whether the taps along the height, and along the width, become channels."""
    down, across = (it.stride > LONGEST_STRIDE or max(it.reach(1), it.pad) > LONGEST_REACH for it in windows)
    has_few = channels < FEW_CHANNELS
    growth = windows[0].kernel * windows[1].kernel / windows[0].stride / windows[1].stride
    return [down or (has_few and growth <= MOST_UNFOLDED), across or has_few]


def _place(value: Value, views: Sequence[Op], at: Sequence[Index], bounds: Sequence[Bound] = ()) -> Place | None:
    lazy = lower(views).get(value.name) or in_memory(value)
    place = lazy(Point(Loop(), tuple(at), tuple(bounds))).place
    return place if place and place.bounds == tuple(bounds) and place.tensor.dtype == value.dtype else None


FAMILY = Family(match, matmul.space, rank=9, has_config=matmul.has_config)

"""Dense convolution of channels_last images in half precision, as a stage of `matmul`: a row is a window's pixels.

TMA gathers the windows, 64 channels of one tap at a time. An image with few channels would leave those k-tiles nearly
empty, so the taps of one axis, or of both, are first laid out as further channels.

The gradient of the weights is the same product the other way round: a pixel is a term, and a tap's channel a column.
That of the data under a stride is a batch of products, one for each phase: see phases.cu.j2.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autotune.fusion.chain import Chain, epilogue_of
from autotune.fusion.family import Family
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.stage import Stage, StageBuilder
from autotune.fusion.stored_results import with_stored_results
from autotune.fusion.windows import Window, windows_of
from autotune.ir.graph import Op, Value
from autotune.ir.loops.index import Bound, Index, Place, unflattened
from autotune.ir.loops.lazy import Point, in_memory
from autotune.ir.loops.lowering import lower
from autotune.ir.loops.scalars import Loop
from autotune.ir.pointwise import HALVES, has_one_float_type
from autotune.ir.sizes import Size, minus, quotient, times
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
        return _gradient(op, around)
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
    left = _pixels(x, views, "row", "k", axes)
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
        window = _window("left", [axis.gathered[:4] for axis in axes], pixels, outputs, stage)
    sizes = 1, times(images, *outputs), times(*depth)
    parameters = parameters_of(stage, image_lines, products, *sizes, window=window, taps=times(*taps))
    return stage.finish(around.in_order([*views, op, result, *epilogue.ops]), parameters, outputs=[epilogue.result])


def _gradient(op: Op, around: Neighbourhood) -> Stage | None:
    given = op.arguments
    dy, x, wanted = given["grad_output"], given["input"], list(given["output_mask"])
    is_plain = wanted in ([True, False, False], [False, True, False]) and given["groups"] == 1
    is_half_image = x.dtype in HALVES and len(x.shape) == 4 and isinstance(x.shape[1], int)
    pick = around.sole_user(op) if is_plain and is_half_image and not given["transposed"] else None
    result = pick and around.sole_user(pick)
    if not (pick and result and result.name == "permute" and list(result.arguments["dims"]) == [0, 2, 3, 1]):
        return None
    if not (windows := windows_of(op, 2)) or 0 in (*x.shape, *dy.shape):
        return None
    views = around.with_views([op], [x if wanted[0] else given["weight"]])[:-1]
    stage = StageBuilder("matmul", around.graph)
    epilogue = with_stored_results(epilogue_of(result, around, store_run=PACK), result, around)
    parameters = (_of_data if wanted[0] else _of_weight)(op, windows, views, epilogue, stage)
    ops = around.in_order([*views, op, pick, result, *epilogue.ops])
    return stage.finish(ops, parameters, outputs=epilogue.results) if parameters else None


def _of_data(
    op: Op, windows: Sequence[Window], views: Sequence[Op], epilogue: Chain, stage: StageBuilder
) -> Mapping[str, Any] | None:
    dy, x, weight = (op.arguments[name] for name in ("grad_output", "input", "weight"))
    (images, columns, *inputs), (_, depth, *outputs) = x.shape, dy.shape
    phases, gathered, steps = [], [], list[Size]()
    for (kernel, stride, dilation, pad, *_), size, output in zip(windows, inputs, outputs, strict=True):
        steps.append(quotient(size, stride) or 0)
        before, fewer = max(0, (kernel - 1 - pad) // stride), minus(output, steps[-1])
        if not (steps[-1] and dilation == 1 and isinstance(fewer, int)) or max(kernel, pad) > LONGEST_REACH // 2:
            return None
        phases.append((kernel, stride, pad, before))
        gathered.append((2 * before + fewer + 1, 1, 1, before))  # a window that fits once for each pixel of a phase

    taps, strides = [each.kernel for each in windows], [each.stride for each in windows]
    tap = unflattened(Index.variable("batch", times(*taps)), tuple(taps))
    left = _pixels(dy, views, "row", "k")
    right = _place(weight, views, (Index.variable("k", depth), Index.variable("row", columns), *tap))
    if not (left and right):
        return None
    gradient_lines = Lines.of("left", left, times(images, *outputs), depth, stage, along_k=True)
    weight_lines = Lines.of("right", right, columns, depth, stage, along_k=False)
    by_phase = epilogue.made_in((images, steps[0], strides[0], steps[1], strides[1], columns), (2, 4, 0, 1, 3, 5))
    ending = biased({"batch": 2, "m": 3, "n": 1}, None, views, by_phase)
    window = _window("left", gathered, (images, *outputs), steps, stage) | {"phases": tuple(phases)}
    products = [ending.after(weight_lines, columns, stage, epilogue.results)]
    sizes = times(*strides), times(images, *steps), depth
    return parameters_of(stage, gradient_lines, products, *sizes, window=window, taps=times(*taps))


def _of_weight(
    op: Op, windows: Sequence[Window], views: Sequence[Op], epilogue: Chain, stage: StageBuilder
) -> Mapping[str, Any] | None:
    dy, x = op.arguments["grad_output"], op.arguments["input"]
    (images, channels, *inputs), (_, rows, *outputs) = x.shape, dy.shape
    down, across = axes = list(map(_Axis, windows, inputs, outputs, _unfolded(windows, channels)))
    left, right = _pixels(dy, views, "k", "row"), _pixels(x, views, "k", "row", axes)
    if not (left and right) or down.is_unfolded > across.is_unfolded:
        return None
    pixels, depth = (images, down.pixels, across.pixels), times(images, *outputs)
    taps, width = down.gathered.kernel * across.gathered.kernel, down.unfolded_taps * across.unfolded_taps * channels
    gradient_lines = Lines.of("left", left, rows, depth, stage, along_k=False)
    image_lines = Lines.of("right", right, width, depth, stage, along_k=False)
    # A box has 64 channels of one tap. Where those do not fill a tile's columns, each tap is a batch.
    batches = 1 if width % TILE_K == 0 and image_lines.is_aligned else taps
    columns, window = taps * width // batches, None
    if any(axis.gathered != Window() for axis in axes):
        window = _window("right", [axis.gathered[:4] for axis in axes], pixels, outputs, stage)
        window |= {"channels": width, "pixels": stage.size(times(*pixels))}
    ending = biased({"batch": 1, "m": 1, "n": 1}, None, views, epilogue.made_in((rows, batches, columns), (1, 0, 2)))
    image_lines = replace(image_lines, rows=stage.size(columns), largest_rows=columns)
    products = [ending.after(image_lines, columns, stage, epilogue.results)]
    return parameters_of(stage, gradient_lines, products, batches, rows, depth, window=window)


def _window(
    side: str, gathered: Sequence[Sequence[int]], pixels: Sequence[Size], outputs: Sequence[Size], stage: StageBuilder
) -> dict[str, Any]:
    """What TMA gathers, as copying.cu.j2 takes it."""
    return {
        "side": side,
        "across": gathered[1],
        "down": gathered[0],
        "sizes": tuple(map(stage.size, reversed(pixels))),
        "outputs": tuple(map(stage.size, reversed(outputs))),
    }


def _pixels(value: Value, views: Sequence[Op], along: str, within: str, axes: Sequence[_Axis] = ()) -> Place | None:
    """An image's element, by two variables: one runs along its pixels, and one over the unfolded channels of each."""
    images, channels, *sizes = value.shape
    down, across = axes = axes or [_Axis(Window(), size, size, is_unfolded=False) for size in sizes]
    pixels, depth = (images, down.pixels, across.pixels), (down.unfolded_taps, across.unfolded_taps, channels)
    image, *pixel = unflattened(Index.variable(along, times(*pixels)), pixels)
    *taps, channel = unflattened(Index.variable(within, times(*depth)), depth)
    sources = list(map(_Axis.source, axes, pixel, taps))
    bounds = [Bound(at, it.inputs) for at, it in zip(sources, axes, strict=True) if it.is_unfolded and it.window.pad]
    return _place(value, views, (image, channel, *sources), bounds)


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

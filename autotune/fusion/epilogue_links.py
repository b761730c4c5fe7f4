"""The operations after a convolution that can work on its tiles, one link after another."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from autotune.fusion.chain import Chain, epilogue_of, values_of
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.windows import Window, windows_of
from autotune.ir.graph import Op
from autotune.ir.loops.statistics import Tracking
from autotune.ir.pointwise import FLOATS

Triple = tuple[int, int, int]
Axes = tuple[str, ...]  # a name for each dimension of a tensor

SPATIAL = ("d", "h", "w")
MOST_ROW_VALUES = 1024  # that a warp keeps in registers
_POOL = re.compile(r"aten\.(max|avg)_pool([123])d\.default")
_GLOBAL_POOL = re.compile(r"aten\.adaptive_avg_pool([123])d\.default")
_NORMS = ("aten.batch_norm.default", "aten.instance_norm.default", "aten.group_norm.default")
_REDUCERS = {"sum": "Sum", "mean": "Sum", "max": "Largest", "amax": "Largest", "min": "Smallest", "amin": "Smallest"}


@dataclass(frozen=True)
class _Step:
    """What an operation does to a tile."""

    kind: str  # convolution, pool, channels, rows, norm, row_softmax or reduction
    reduced: Axes = ()
    reducer: str = ""
    window: Triple = (1, 1, 1)


@dataclass(frozen=True, kw_only=True)
class Link(_Step):
    """An operation that is not pointwise, or the convolution itself, with the epilogue of its result."""

    op: Op
    value: Op  # gives the operation's result: itself, or the one that picks the values from (values, indices)
    axes: Axes  # of that result
    chain: Chain

    @property
    def averages(self) -> bool:
        return self.op.name == "mean" or "avg" in self.op.name


def links_after(convolution: Op, around: Neighbourhood) -> Iterator[Link]:
    """The links, of which any first few make a stage. At most one is a norm, and a reduction or a view ends them."""
    axes, chain = ("image", "channel", *SPATIAL[5 - len(convolution.result.shape) :]), epilogue_of(convolution, around)
    link: Link | None = Link("convolution", op=convolution, value=convolution, axes=axes, chain=chain)
    may_norm = True
    while link:
        yield link
        may_norm &= link.kind != "norm" and "channel" not in link.reduced
        is_last = link.kind in ("reduction", "row_softmax") or link.chain.result.shape != link.value.result.shape
        link = None if is_last else _next(link, around, may_norm=may_norm)


def _next(before: Link, around: Neighbourhood, *, may_norm: bool) -> Link | None:
    source, axes = before.chain.result, before.axes
    users = around.users(source)
    for op in around.in_order(filter(None, users)):
        is_plain = all(value.dtype in FLOATS for value in op.operands) and op.operands.count(source) == 1
        if not is_plain or op.operands[0] != source or not around.is_free_beside(op, before.op):
            continue
        step = _pool(op, axes) or _rows(op) or _reduction(op, axes) or (_norm(op, around) if may_norm else None)
        step = step or (_row_softmax(op, axes) if before.kind == "norm" else None)
        value = values_of(op, around)
        if step and value and value.result.dtype == source.dtype:
            chain, is_norm = epilogue_of(value, around), step.kind == "norm"
            # The work after a norm still has the same element of the norm's input at hand.
            if users <= {op, *(each for each in chain.ops if is_norm and not each.is_view)}:
                keeps_axes = len(value.result.shape) == len(axes)
                left = tuple(axis for axis in axes if keeps_axes or axis not in step.reduced)
                return Link(**vars(step), op=op, value=value, axes=left, chain=chain)
    return None


def _pool(op: Op, axes: Axes) -> _Step | None:
    """A pool whose windows tile the tensor, so that none lies in two boxes."""
    if not (found := _POOL.fullmatch(op.function)) or axes[-(rank := int(found[2])) :] != SPATIAL[-rank:]:
        return None
    windows = windows_of(op, rank)
    tiles = windows and all(each == Window(each.kernel, stride=each.kernel) for each in windows)
    if not tiles or op.arguments.get("divisor_override"):
        return None
    d, h, w = [1] * (3 - rank) + [each.kernel for each in windows]
    return _Step("pool", reducer="Largest" if found[1] == "max" else "Sum", window=(d, h, w))


def _rows(op: Op) -> _Step | None:
    is_over_rows = op.function == "aten.layer_norm.default" and len(op.arguments["normalized_shape"]) == 1
    return _Step("rows") if is_over_rows and isinstance(op.result.shape[-1], int) else None


def _row_softmax(op: Op, axes: Axes) -> _Step | None:
    if op.name != "softmax" or _reduced_axes(op, axes) != ("w",):
        return None
    width = op.result.shape[-1]
    return _Step("row_softmax") if isinstance(width, int) and 0 < width <= MOST_ROW_VALUES else None


def _norm(op: Op, around: Neighbourhood) -> _Step | None:
    if op.function not in _NORMS or not isinstance(op.arguments.get("num_groups", 1), int):
        return None
    tracking = Tracking.of(op.arguments.get)
    can_track = op.name == "batch_norm" and (tracking.momentum is not None or around.counter_for(op))
    return _Step("norm") if can_track or not tracking.buffers else None


def _reduction(op: Op, axes: Axes) -> _Step | None:
    over = _reduced_axes(op, axes)
    if not over or "image" in over:
        return None
    reducer = "Sum" if _GLOBAL_POOL.fullmatch(op.function) else _REDUCERS.get(op.name, "")
    if over == ("channel",):
        return _Step("channels", () if op.name.endswith("softmax") else over, reducer)
    whole_planes = set(over) >= set(axes) & set(SPATIAL)
    return _Step("reduction", over, reducer) if reducer and (whole_planes or set(over) <= {"d", "h"}) else None


def _reduced_axes(op: Op, axes: Axes) -> Axes:
    if found := _GLOBAL_POOL.fullmatch(op.function):
        rank = int(found[1])
        return axes[-rank:] if op.result.shape[-rank:] == (1,) * rank else ()
    if not op.function.startswith("aten.") or op.name not in (*_REDUCERS, "logsumexp", "softmax", "log_softmax"):
        return ()
    given = op.arguments.get("dim")
    dims = {dim % len(axes) for dim in ([given] if isinstance(given, int) else given or ())}
    return tuple(axis for dim, axis in enumerate(axes) if dim in dims)

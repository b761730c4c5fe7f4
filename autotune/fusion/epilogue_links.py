"""The operations after a convolution that can work on its tiles, one link of the chain after another."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from autotune.fusion.batch_norm import counting_ops, is_fusable_batch_norm
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.ir.graph import Op
from autotune.ir.pointwise import FLOATS

Triple = tuple[int, int, int]
Axes = tuple[str, ...]  # a name for each dimension of a tensor

SPATIAL = ("d", "h", "w")
_POOL = re.compile(r"aten\.(max|avg)_pool([123])d\.default")
_GLOBAL_POOL = re.compile(r"aten\.adaptive_avg_pool([123])d\.default")
_REDUCERS = {"sum": "Sum", "mean": "Sum", "max": "Largest", "amax": "Largest", "min": "Smallest", "amin": "Smallest"}


@dataclass(frozen=True)
class Link:
    """An operation that is not pointwise, or the convolution itself, with the pointwise work after it."""

    kind: str  # convolution, pool, channels, rows, norm or reduction
    op: Op
    value: Op  # gives the operation's result: itself, or the one that picks the values from (values, indices)
    axes: Axes  # of that result
    reduced: Axes = ()
    reducer: str = ""
    window: Triple = (1, 1, 1)
    companions: list[Op] = field(default_factory=list)
    pointwise: list[Op] = field(default_factory=list)

    @property
    def ops(self) -> list[Op]:
        return [self.op, *self.companions, *self.pointwise]

    @property
    def last(self) -> Op:
        return self.pointwise[-1] if self.pointwise else self.value

    @property
    def averages(self) -> bool:
        return self.op.name == "mean" or "avg" in self.op.name


def links_after(convolution: Op, around: Neighbourhood) -> Iterator[Link]:
    """Any number of them from the start makes a stage. There is at most one norm, and a reduction ends it."""
    axes = ("image", "channel", *SPATIAL[5 - len(convolution.result.shape) :])
    link: Link | None = Link("convolution", convolution, convolution, axes, pointwise=around.tail(convolution))
    may_norm = True
    while link:
        yield link
        may_norm &= link.kind != "norm" and "channel" not in link.reduced
        link = None if link.kind == "reduction" else _next(link, around, may_norm=may_norm)


def _next(before: Link, around: Neighbourhood, *, may_norm: bool) -> Link | None:
    source, axes = before.last.result, before.axes
    users = around.users(source)
    for op in around.in_order(filter(None, users)):
        is_plain = all(value.dtype in FLOATS for value in op.operands) and op.operands.count(source) == 1
        if not is_plain or op.operands[0] != source or not around.is_free_beside(op, before.last):
            continue
        link = _pool(op, axes) or _rows(op, axes) or _reduction(op, axes, around)
        link = link or (_norm(op, axes, around) if may_norm else None)
        if link and link.value.result.dtype == source.dtype:
            link = replace(link, pointwise=around.tail(link.value))
            # The work after a norm still has the norm's input at hand.
            if users <= {op, *(link.pointwise if link.kind == "norm" else ())}:
                return link
    return None


def _pool(op: Op, axes: Axes) -> Link | None:
    """Only windows that tile the tensor, so that none lies in two boxes."""
    if not (found := _POOL.fullmatch(op.function)) or axes[-(rank := int(found[2])) :] != SPATIAL[-rank:]:
        return None

    def spelled(name: str) -> list[int]:
        given = op.arguments.get(name, 1)
        return [given] * rank if isinstance(given, int) else (list(given) * rank)[:rank]

    window = spelled("kernel_size")
    tiles = spelled("stride") in ([], window) and not any(spelled("padding")) and set(spelled("dilation")) == {1}
    if not tiles or op.arguments["ceil_mode"] or op.arguments.get("divisor_override"):
        return None
    if not all(isinstance(size, int) for size in window):
        return None
    d, h, w = [1] * (3 - rank) + window
    return Link("pool", op, op, axes, reducer="Largest" if found[1] == "max" else "Sum", window=(d, h, w))


def _rows(op: Op, axes: Axes) -> Link | None:
    is_over_rows = op.function == "aten.layer_norm.default" and len(op.arguments["normalized_shape"]) == 1
    return Link("rows", op, op, axes) if is_over_rows and isinstance(op.result.shape[-1], int) else None


def _norm(op: Op, axes: Axes, around: Neighbourhood) -> Link | None:
    if is_fusable_batch_norm(op, around):
        return Link("norm", op, op, axes, companions=counting_ops(op, around))
    is_instance_norm = op.function == "aten.instance_norm.default" and op.arguments["running_mean"] is None
    is_group_norm = op.function == "aten.group_norm.default" and isinstance(op.arguments["num_groups"], int)
    return Link("norm", op, op, axes) if is_instance_norm or is_group_norm else None


def _reduction(op: Op, axes: Axes, around: Neighbourhood) -> Link | None:
    over, value = _reduced_axes(op, axes), _values_of(op, around)
    if not over or value is None or "image" in over:
        return None
    left = axes if len(value.result.shape) == len(axes) else tuple(axis for axis in axes if axis not in over)
    reducer = "Sum" if _GLOBAL_POOL.fullmatch(op.function) else _REDUCERS.get(op.name, "")
    companions = [each for each in around.inseparable(op) if each is not op]
    if over == ("channel",):
        keeps_channels = op.name.endswith("softmax")
        return Link("channels", op, value, left, () if keeps_channels else over, reducer, companions=companions)
    whole_planes = set(over) >= set(axes) & set(SPATIAL)
    if reducer and (whole_planes or set(over) <= {"d", "h"}):
        return Link("reduction", op, value, left, over, reducer, companions=companions)
    return None


def _reduced_axes(op: Op, axes: Axes) -> Axes:
    if found := _GLOBAL_POOL.fullmatch(op.function):
        rank = int(found[1])
        return axes[-rank:] if op.result.shape[-rank:] == (1,) * rank else ()
    if not op.function.startswith("aten.") or op.name not in (*_REDUCERS, "logsumexp", "softmax", "log_softmax"):
        return ()
    given = op.arguments.get("dim")
    dims = {dim % len(axes) for dim in ([given] if isinstance(given, int) else given or ())}
    return tuple(axis for dim, axis in enumerate(axes) if dim in dims)


def _values_of(op: Op, around: Neighbourhood) -> Op | None:
    """None where the indices of a maximum or minimum are wanted too."""
    if op.result.dtype:
        return op
    picks = around.users(op.result)
    wanted = [pick for pick in picks if pick is None or around.users(pick.result)]
    pick = wanted[0] if len(wanted) == 1 else None
    return pick if pick and pick.name == "getitem" and pick.arguments["1"] == 0 else None

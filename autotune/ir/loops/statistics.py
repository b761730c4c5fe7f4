"""Reductions, softmax and the norms, written out as one would by hand. So both spellings get the same kernel."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from autotune.ir.graph import Code, Op, Value
from autotune.ir.loops.lazy import Lazy, apply, cast
from autotune.ir.loops.rules import Call, rule
from autotune.ir.loops.scalars import FINITE_MEAN, TOTAL, UnfusableError
from autotune.ir.pointwise import HALVES, STORAGE_TYPES
from autotune.ir.sizes import quotient, times

FLOAT32_EPSILON = 2.0**-23


class Tracking(NamedTuple):
    """What a batch, instance or group norm does about running statistics, for a loop and an epilogue alike."""

    buffers: tuple[Any, ...]  # the running mean and variance, if it has them
    measures: bool  # whether it uses its input's statistics, and blends those into the buffers
    momentum: float | None  # None for the average over all batches so far

    @classmethod
    def of(cls, argument: Callable[..., Any]) -> "Tracking":
        """`argument` looks one up by its name, as a dict's `get` does."""
        mean, momentum = argument("running_mean"), argument("momentum", 0)
        return cls(
            () if mean is None else (mean, argument("running_var")),
            bool(argument("training", argument("use_input_stats", True))),
            None if isinstance(momentum, Code) else momentum,
        )


def counter_of(op: Op) -> Value | None:
    """The `num_batches_tracked` that a BatchNorm's module keeps beside its running mean."""
    mean = op.arguments["running_mean"] if op.name == "batch_norm" else None
    if mean is None or not mean.name.endswith(".running_mean"):
        return None
    return Value(mean.name.removesuffix("running_mean") + "num_batches_tracked", (), "int64")


@rule("sum")
def _sum(call: Call) -> Lazy:
    if call.result_dtype == "int64":
        return _kept(call, _count(cast(call.self, "int64"), call.get("dim")))
    return _kept(call, _as_result(call).sum(call.get("dim")))


@rule("mean")
def _mean(call: Call) -> Lazy:
    return _kept(call, _as_result(call).mean(call.get("dim")))


@rule("prod")
def _product(call: Call) -> Lazy:
    return _kept(call, _as_result(call).statistic("Product", TOTAL, call.get("dim")))


@rule("any all")
def _logical(call: Call) -> Lazy:
    if call.get("dim") == []:  # which here means no dimension
        raise UnfusableError
    test = "{0} != 0" if call.name == "any" else "{0} == 0"
    return _kept(call, apply(test, _count(apply(test, call.self, dtype="int64"), call.get("dim")), dtype="bool"))


@rule("amax amin")
def _extreme(call: Call) -> Lazy:
    return _kept(call, call.self.max(call.dim) if call.name == "amax" else _smallest(call.self, call.dim))


@rule("aminmax")
def _both_extremes(call: Call) -> list[Lazy]:
    return [_kept(call, _smallest(call.self, call.dim)), _kept(call, call.self.max(call.dim))]


@rule("max min argmax argmin")
def _extreme_with_index(call: Call) -> Lazy | list[Lazy]:
    """An extreme, its index, or both. A reducer whose result nobody uses is never computed."""
    if call.get("other") is not None:
        raise UnfusableError
    x, dim, largest = call.self, call.get("dim"), call.name.endswith("max")
    value = _kept(call, x.max(dim) if largest else _smallest(x, dim))
    index = _kept(call, (x if largest else x * -1).statistic("FirstLargest", "{0}.index", dim, "int64"))
    return index if call.name.startswith("arg") else value if dim is None else [value, index]


@rule("var std var_mean std_mean")
def _spread(call: Call) -> Lazy | list[Lazy]:
    x, dim = call.self, call.get("dim")
    correction = call.get("correction", call.get("unbiased"))
    freedom = apply("fmaxf({0} - {1}, 0.f)", x.count(dim), 1 if correction is None else correction)
    variance = (x - x.mean(dim)).square().sum(dim) / freedom
    spread = _kept(call, variance if call.name.startswith("var") else apply("sqrtf({0})", variance))
    # PyTorch takes this mean from Welford's algorithm, in which an infinity becomes NaN.
    return [spread, _kept(call, apply(FINITE_MEAN, x.mean(dim)))] if call.name.endswith("mean") else spread


@rule("linalg_vector_norm linalg_norm norm")
def _norm(call: Call) -> Lazy:
    order, dims = call.get("ord", call.get("p")), call.get("dim")
    if call.name == "linalg_norm" and order not in (None, "fro") and len(call.self.dims(dims)) != 1:
        raise UnfusableError  # a matrix norm
    return _kept(call, norm(_as_result(call), 2 if order in (None, "fro") else order, dims))


@rule("pairwise_distance")
def _distance(call: Call) -> Lazy:
    return norm(call.x1 - call.x2 + call.eps, call.p, -1).reshaped(call.result_shape)


@rule("cosine_similarity")
def _cosine(call: Call) -> Lazy:
    product = call.x1 * call.x2
    first, second = (norm(x.broadcast(product.shape), 2, call.dim) for x in (call.x1, call.x2))
    cosine = apply("{0} / maximum({1}, {3}) / maximum({2}, {3})", product.sum(call.dim), first, second, call.eps)
    return cosine.reshaped(call.result_shape)


@rule("logsumexp")
def _logsumexp(call: Call) -> Lazy:
    x = _as_result(call)
    top, total = x.max(call.dim), (x - x.max(call.dim)).exp().sum(call.dim)
    return _kept(call, apply("fabsf({0}) == INFINITY ? {0} : {0} + logf({1})", top, total))


@rule("softmax")
def _softmax(call: Call) -> Lazy:
    x = _as_result(call)
    exponentials = (x - x.max(call.dim)).exp()
    return exponentials * apply("1.f / {0}", exponentials.sum(call.dim))


@rule("log_softmax")
def _log_softmax(call: Call) -> Lazy:
    return log_softmax(_as_result(call), call.dim)


@rule("layer_norm native_layer_norm")
def _layer_norm(call: Call) -> Lazy | list[Lazy]:
    """The native norms also give the statistics that their backward takes."""
    x, dims = call.input, range(-len(call.normalized_shape), 0)
    result = _affine(_standardised(x, dims, call.eps), call.weight, call.bias)
    return [result, *_moments(x, dims, call.eps)] if call.name.startswith("native") else result


@rule("rms_norm fused_rms_norm")
def _rms_norm(call: Call) -> Lazy | list[Lazy]:
    mean_square = call.input.square().mean(range(-len(call.normalized_shape), 0))
    scale = _reciprocal_deviation(mean_square, FLOAT32_EPSILON if call.eps is None else call.eps)
    result = _affine(call.input * scale, call.weight, None)
    return [result, scale] if call.name.startswith("fused") else result


@rule("group_norm")
def _group_norm(call: Call) -> Lazy:
    x = call.input
    length = quotient(times(*x.shape[1:]), call.num_groups) if isinstance(call.num_groups, int) else None
    if length is None:
        raise UnfusableError
    stored = f"group_moment<{STORAGE_TYPES[call.stored_dtype]}>({{0}})" if call.stored_dtype in HALVES else "{0}"
    grouped = _standardised(x.reshaped([x.shape[0], call.num_groups, length]), -1, call.eps, stored)
    return _by_channel(grouped.reshaped(x.shape), call)


@rule("native_batch_norm")
def _native_batch_norm(call: Call) -> list[Lazy]:
    x = call.input
    if not call.training:
        raise UnfusableError
    saved = _moments(x, [0, *range(2, len(x.shape))], call.eps)
    return [_channel_norm(call), *(each.reshaped(x.shape[1:2]) for each in saved)]


@rule("batch_norm instance_norm")
def _channel_norm(call: Call) -> Lazy:
    x, tracking = call.input, Tracking.of(call.get)
    if not tracking.measures:
        mean, variance = (along_channels(buffer, x) for buffer in tracking.buffers)
        return _by_channel((x - mean) * _reciprocal_deviation(variance, call.eps), call)
    dims = [0] * (call.name != "instance_norm") + list(range(2, len(x.shape)))
    result = _by_channel(_standardised(x, dims, call.eps), call)
    if not tracking.buffers:
        return result
    if call.name == "instance_norm":  # its running statistics would take a second reduction, over the batch
        raise UnfusableError
    unbiased = (x - x.mean(dims)).square().sum(dims) / (x.count(dims) - 1)
    blend = "{3} == 0.f ? {0} : (1.f - {2}) * {0} + {2} * {1}"
    updates = (
        (old.stored, apply(blend, old, new.reshaped(old.shape), tracking.momentum, x.count(dims)))
        for old, new in zip(tracking.buffers, (x.mean(dims), unbiased), strict=True)
    )
    return replace(result, updates=tuple(updates))


@rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
def _global_average(call: Call) -> Lazy:
    rank = int(call.name[-2])
    if call.result_shape[-rank:] != (1,) * rank:
        raise UnfusableError
    is_one_pixel = call.self.shape == call.result_shape
    return call.self.reshaped(call.result_shape) if is_one_pixel else call.self.mean(range(-rank, 0))


def norm(x: Lazy, order: Any, dims: Any) -> Lazy:
    size = apply("fabsf({0})", x)
    if not isinstance(order, int | float):
        raise UnfusableError
    if math.isinf(order):
        return size.max(dims) if order > 0 else _smallest(size, dims)
    if order == 2:
        return apply("sqrtf({0})", x.square().sum(dims))
    if order in (0, 1):
        return (size if order else apply("{0} != 0.f", x)).sum(dims)
    return apply("powf({0}, {1})", apply("powf({0}, {1})", size, order).sum(dims), 1 / order)


def log_softmax(x: Lazy, dim: int) -> Lazy:
    shifted = x - x.max(dim)
    return shifted - shifted.exp().sum(dim).log()


def along_channels(vector: Lazy, x: Lazy) -> Lazy:
    return vector.reshaped([times(*vector.shape), *[1] * (len(x.shape) - 2)] if x.shape else [])


def _as_result(call: Call) -> Lazy:
    if call.result_dtype != "float32":
        raise UnfusableError
    return cast(call.self, "float32")


def _kept(call: Call, statistic: Lazy) -> Lazy:
    """The statistic without the reduced dimensions, unless `keepdim` says otherwise."""
    assert statistic.rows is not None
    dropped = () if call.get("keepdim") else statistic.rows.dims
    return statistic.reshaped([size for dim, size in enumerate(statistic.shape) if dim not in dropped])


def _count(x: Lazy, dims: Any) -> Lazy:
    return x.statistic("Sum<int64_t>", TOTAL, dims, "int64")


def _smallest(x: Lazy, dims: Any) -> Lazy:
    if x.dtype != "float32":
        raise UnfusableError
    return apply("-{0}", apply("-{0}", x).max(dims))


def _reciprocal_deviation(variance: Lazy, eps: float) -> Lazy:
    return apply("rsqrtf({0})", variance + eps)


def _moments(x: Lazy, dims: Any, eps: float) -> tuple[Lazy, Lazy]:
    """The mean, and the reciprocal of the deviation."""
    mean = x.mean(dims)
    return mean, _reciprocal_deviation((x - mean).square().mean(dims), eps)


def _standardised(x: Lazy, dims: Any, eps: float, stored: str = "{0}") -> Lazy:
    """`x` with a mean of 0 and a variance of 1. `stored` is what becomes of those two before their use."""
    mean, scale = _moments(x, dims, eps)
    return (x - apply(stored, mean)) * apply(stored, scale)


def _affine(x: Lazy, weight: Lazy | None, bias: Lazy | None) -> Lazy:
    scaled = x if weight is None else x * weight
    return scaled if bias is None else scaled + bias


def _by_channel(x: Lazy, call: Call) -> Lazy:
    return _affine(x, *(None if vector is None else along_channels(vector, x) for vector in (call.weight, call.bias)))

"""The backward of softmax and of the norms.

They stay whole operators, so that a stage's reference, and what runs in place of a missing kernel, is PyTorch's own.
"""

from collections.abc import Sequence

from autotune.ir.loops.lazy import Lazy, apply
from autotune.ir.loops.rules import Call, rule
from autotune.ir.loops.statistics import along_channels


@rule("softmax_backward_data")
def _softmax(call: Call) -> Lazy:
    gradient, shares = call.arguments[:2]
    return shares * (gradient - (gradient * shares).sum(call.dim))  # type: ignore[no-any-return]


@rule("log_softmax_backward_data")
def _log_softmax(call: Call) -> Lazy:
    gradient, logarithms = call.arguments[:2]
    return gradient - logarithms.exp() * gradient.sum(call.dim)  # type: ignore[no-any-return]


@rule("native_layer_norm_backward fused_rms_norm_backward")
def _layer_norm(call: Call) -> list[Lazy]:
    x, gradient, is_centred = call.input, call.grad_out, "layer" in call.name
    first = len(x.shape) - len(call.normalized_shape)
    dims, of_rows = range(first, len(x.shape)), [*x.shape[:first], *[1] * len(call.normalized_shape)]
    scale = call.rstd.reshaped(of_rows)
    normed = (x - call.mean.reshaped(of_rows) if is_centred else x) * scale
    inner = gradient if call.weight is None else gradient * call.weight
    slope = inner - normed * _average(inner * normed, dims)
    of_input = (slope - _average(inner, dims) if is_centred else slope) * scale
    of_affine = (term.sum(range(first)) if first else term for term in (gradient * normed, gradient))
    return [of_input, *(each.reshaped(x.shape[first:]) for each in of_affine)]


@rule("native_batch_norm_backward")
def _batch_norm(call: Call) -> list[Lazy]:
    x, gradient = call.input, call.grad_out
    dims = [0, *range(2, len(x.shape))]
    mean = along_channels(call.save_mean if call.train else call.running_mean, x)
    scale = along_channels(call.save_invstd if call.train else apply("rsqrtf({0})", call.running_var + call.eps), x)
    centred = x - mean
    of_weight, of_bias = (gradient * centred).sum(dims) * scale, gradient.sum(dims)
    share = apply("1.f / {0}", x.count(dims))
    slope = gradient - of_bias * share - centred * (of_weight * scale * share) if call.train else gradient
    of_input = slope * (scale if call.weight is None else scale * along_channels(call.weight, x))
    of_input = Lazy(of_input.shape, of_input.dtype, of_input, of_bias.rows)  # also in eval, where it needs no sum
    return [of_input, *(each.reshaped(x.shape[1:2]) for each in (of_weight, of_bias))]


def _average(term: Lazy, dims: Sequence[int]) -> Lazy:
    """By a reciprocal, which for a fixed length the compiler takes."""
    return term.sum(dims) * apply("1.f / {0}", term.count(dims))

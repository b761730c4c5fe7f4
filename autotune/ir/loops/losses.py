"""The losses of torch.nn.functional. One that reduces twice is traced as two operations."""

from autotune.ir.loops.lazy import Lazy, apply, constant, positions
from autotune.ir.loops.rules import Call, rule
from autotune.ir.loops.scalars import UnfusableError
from autotune.ir.loops.statistics import along_channels, log_softmax, norm

NONE, MEAN = 0, 1  # values of `reduction`; the third is a sum
_X_LOG_X = "({0} == 0.f ? 0.f : {0} * logf({0}))"


@rule("mse_loss")
def _squared_error(call: Call) -> Lazy:
    return _reduced(call, (call.self - call.target).square())


@rule("l1_loss smooth_l1_loss huber_loss")
def _absolute_error(call: Call) -> Lazy:
    error = apply("fabsf({0})", call.self - call.target)
    if call.name == "huber_loss":
        error = apply("{0} < {1} ? 0.5f * {0} * {0} : {1} * ({0} - 0.5f * {1})", error, call.delta)
    elif beta := call.get("beta"):
        error = apply("{0} < {1} ? {0} * {0} * {2} : {0} - 0.5f * {1}", error, beta, 0.5 / beta)
    return _reduced(call, error)


@rule("kl_div")
def _divergence(call: Call) -> Lazy:
    code = "expf({0}) * ({0} - {1})" if call.log_target else f"{_X_LOG_X} - {{0}} * {{1}}"
    return _reduced(call, apply(code, call.target, call.self))


@rule("binary_cross_entropy")
def _binary_entropy(call: Call) -> Lazy:
    code = "({1} - 1.f) * maximum(log1pf(-{0}), -100.f) - {1} * maximum(logf({0}), -100.f)"
    loss = apply(code, call.self, call.target)
    for name, share in (("input", call.self), ("target", call.target)):
        is_valid = apply("{0} >= 0.f && {0} <= 1.f", share, dtype="bool")
        loss = call.checked(loss, is_valid, f"all elements of {name} should be between 0 and 1")
    return _reduced(call, _weighted(loss, call.weight))


@rule("binary_cross_entropy_with_logits")
def _binary_entropy_of_logits(call: Call) -> Lazy:
    log_sigmoid = apply("minimum({0}, 0.f) - log1pf(expf(-fabsf({0})))", call.self)
    if call.pos_weight is not None:
        log_sigmoid = log_sigmoid * ((call.pos_weight - 1) * call.target + 1)
    return _reduced(call, _weighted(apply("(1.f - {1}) * {0} - {2}", call.self, call.target, log_sigmoid), call.weight))


@rule("soft_margin_loss")
def _soft_margin(call: Call) -> Lazy:
    return _reduced(call, apply("log1pf(expf(-{0} * {1}))", call.self, call.target))


@rule("margin_ranking_loss")
def _ranking(call: Call) -> Lazy:
    return _reduced(call, apply("maximum({2} - {1} * {0}, 0.f)", call.input1 - call.input2, call.target, call.margin))


@rule("hinge_embedding_loss")
def _hinge(call: Call) -> Lazy:
    code = "({1} != 1 ? maximum({2} - {0}, 0.f) : 0.f) + ({1} != -1 ? {0} : 0.f)"
    return _reduced(call, apply(code, call.self, call.target, call.margin))


@rule("poisson_nll_loss")
def _poisson(call: Call) -> Lazy:
    x, target = call.input, call.target
    loss = x.exp() - target * x if call.log_input else x - target * (x + call.eps).log()
    if call.full:
        loss = loss + apply(f"{{0}} > 1.f ? {_X_LOG_X} - {{0}} + 0.5f * logf(6.2831853f * {{0}}) : 0.f", target)
    return _reduced(call, loss)


@rule("cross_entropy_loss nll_loss_nd")
def _cross_entropy(call: Call) -> Lazy:
    """Cross-entropy. The label's score is summed out of its row, so a bad label reads nothing that it should not."""
    x, target, smoothing = call.self, call.target, call.get("label_smoothing", 0)
    dim = min(1, len(x.shape) - 1)
    top = constant(0) if call.name == "nll_loss_nd" else x.max(dim)
    log_total = constant(0) if call.name == "nll_loss_nd" else (x - top).exp().sum(dim).log()
    weight = None if call.weight is None else along_channels(call.weight, x)
    if target.dtype == "float32":
        shares = target * (1 - smoothing) + constant(smoothing) / x.count(dim) if smoothing else target
        return _by_row(call, (log_softmax(x, dim) * _weighted(shares, weight)).sum(dim) * -1)

    label = target.reshaped([1 if at == dim else size for at, size in enumerate(x.shape)])

    def at_label(values: Lazy) -> Lazy:
        return apply("{0} == {1} ? {2} : 0.f", positions(x.shape, dim), label, values).sum(dim)

    loss = _weighted(top - at_label(x) + log_total, None if weight is None else at_label(weight))
    if smoothing:
        loss = loss * (1 - smoothing) - _weighted(log_softmax(x, dim), weight).mean(dim) * smoothing
    is_ignored = apply("{0} == {1}", label, constant(call.ignore_index, "int64"), dtype="bool")
    is_valid = apply("{0} || within({1}, {2})", is_ignored, label, x.count(dim, "int64"), dtype="bool")
    return _by_row(call, call.checked(apply("{0} ? 0.f : {1}", is_ignored, loss), is_valid))


@rule("triplet_margin_loss")
def _triplet(call: Call) -> Lazy:
    """The triplet loss. PyTorch stores the distances, and in half precision their rounding shows."""

    def distance(first: Lazy, second: Lazy) -> Lazy:
        return norm((first - second).rounded(call.stored_dtype) + call.eps, call.p, -1).rounded(call.stored_dtype)

    far = distance(call.anchor, call.negative)
    if call.swap:
        far = apply("minimum({0}, {1})", far, distance(call.positive, call.negative))
    return _by_row(call, apply("maximum({0} + {1} - {2}, 0.f)", call.margin, distance(call.anchor, call.positive), far))


@rule("cosine_embedding_loss")
def _cosine_embedding(call: Call) -> Lazy:
    first, second = (x.square().sum(-1) + 1e-12 for x in (call.input1, call.input2))
    cosine = apply("{0} / sqrtf({1} * {2})", (call.input1 * call.input2).sum(-1), first, second)
    target = call.target.reshaped([*call.target.shape, 1])
    code = "{1} == 1 ? 1.f - {0} : {1} == -1 ? maximum({0} - {2}, 0.f) : 0.f"
    return _by_row(call, apply(code, cosine, target, call.margin))


def _weighted(loss: Lazy, weight: Lazy | None) -> Lazy:
    return loss if weight is None else loss * weight


def _reduced(call: Call, loss: Lazy) -> Lazy:
    if call.reduction == NONE:
        return loss
    return (loss.mean(None) if call.reduction == MEAN else loss.sum(None)).reshaped([])


def _by_row(call: Call, loss: Lazy) -> Lazy:
    if call.reduction != NONE:
        raise UnfusableError
    return loss.reshaped(call.result_shape)

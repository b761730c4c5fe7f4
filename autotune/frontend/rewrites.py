"""What is spelled otherwise while a model is traced, with the same result."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

CUMULATIVE = -1.0  # stands in for BatchNorm's momentum=None, which reads a tensor's value
_BY_LABEL = (functional.cross_entropy, functional.nll_loss)
_BY_ROW = (*_BY_LABEL, functional.triplet_margin_loss, functional.cosine_embedding_loss)


class LossesByRow(TorchFunctionMode):
    """A loss that reduces each row and then all rows is two stages, and so has to be two operations."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (*_BY_ROW, functional.kl_div):
            return func(*args, **(kwargs or {}))
        bound = inspect.signature(func).bind(*args, **(kwargs or {}))
        bound.apply_defaults()
        given = bound.arguments
        if func is functional.kl_div:
            return _divergence_by_row(given)
        if given["reduction"] not in ("none", "mean", "sum") or (given["size_average"], given["reduce"]) != (
            None,
            None,
        ):
            return func(**given)
        has_labels = func in _BY_LABEL and not given["target"].is_floating_point()
        # On the meta device and with a run-time batch, PyTorch gives the losses of a matrix no dimension.
        widened = has_labels and given["input"].dim() == 2
        given |= {name: given[name].unsqueeze(-1) for name in ("input", "target") if widened}
        losses = func(**given | {"reduction": "none"})
        if given["reduction"] == "none":
            return losses.squeeze(-1) if widened else losses
        if given["reduction"] == "sum":
            return losses.sum()
        if not has_labels:
            return losses.mean()
        scores, labels, weight, ignored = (given[name] for name in ("input", "target", "weight", "ignore_index"))
        if weight is None:
            return _quotient_of_sums(losses, labels != ignored)
        weights = functional.nll_loss(
            torch.full_like(scores, -1), labels, weight, ignore_index=ignored, reduction="none"
        )
        return _quotient_of_sums(losses, weights)


def _quotient_of_sums(losses: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Inside PyTorch's loss the sums are float32: in float16 a few thousand rows would overflow."""
    if losses.element_size() > 2:
        return losses.sum() / weights.sum()
    return (losses.sum(dtype=torch.float32) / weights.sum(dtype=torch.float32)).to(losses.dtype)


def _divergence_by_row(given: dict[str, Any]) -> torch.Tensor:
    """Its operands mostly come from a softmax, which can then stay on chip."""
    shape, is_usual = given["input"].shape, (given["size_average"], given["reduce"]) == (None, None)
    has_rows = len(shape) > 1 and isinstance(shape[-1], int) and shape[-1] >= 32
    if not (is_usual and has_rows and given["reduction"] in ("sum", "batchmean")):
        return functional.kl_div(**given)
    terms = functional.kl_div(given["input"], given["target"], reduction="none", log_target=given["log_target"])
    is_half = terms.element_size() == 2
    total = terms.sum(-1, dtype=torch.float32).sum().to(terms.dtype) if is_half else terms.sum(-1).sum()
    return total if given["reduction"] == "sum" else total / shape[0]


class OneBatch(TorchFunctionMode):
    """`gather` would take indices for fewer rows than it is given, and could then share no loop with what made them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.gather, torch.Tensor.gather):
            given = dict(zip(("input", "dim", "index"), args, strict=False)) | (kwargs or {})
            batches = [size for name in ("input", "index") for size in given[name].shape[:1]]
            are_free = len(batches) == 2 and all(isinstance(size, torch.SymInt) for size in batches)
            if are_free and given["dim"] % given["input"].dim() and batches[0].node.hint == batches[1].node.hint:
                torch._check(batches[0] == batches[1])
        return func(*args, **(kwargs or {}))


class SeenContiguous(TorchFunctionMode):
    """`contiguous()` leaves no trace on a tensor that already is, but copies one that comes with other strides."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.contiguous:
            return torch.ops.aten.contiguous.default(torch.ops.aten.alias.default(args[0]), **(kwargs or {}))
        return func(*args, **(kwargs or {}))


class RealConstants(TorchFunctionMode):
    """`torch.tensor(0.5, device=x.device)` and `x[:, [2, 0]]` would lose their values on the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]  # it would pass for a constant
            return args[0].detach()
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            args = args[0], _with_real_lists(args[1]), *args[2:]
        if func is torch.Tensor.new_tensor:
            func, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, "device": args[0].device, **kwargs}
        makes_tensor = func in (torch.tensor, torch.as_tensor, torch.asarray)
        if makes_tensor and kwargs.get("device") and not isinstance(args[0], torch.Tensor):
            return func(*args, **{**kwargs, "device": "cpu"}).to("meta")
        return func(*args, **kwargs)


def _with_real_lists(index: Any) -> Any:
    def holds_numbers(item: Any) -> bool:
        return isinstance(item, int) or (isinstance(item, list | tuple | range) and all(map(holds_numbers, item)))

    def real(item: Any) -> Any:
        if isinstance(item, int) or not holds_numbers(item):
            return item
        return torch.tensor(item, dtype=None if item else torch.int64, device="cpu").to("meta")

    if isinstance(index, list) and not all(isinstance(item, int) for item in index):
        return index  # PyTorch may take it for a tuple
    return tuple(map(real, index)) if isinstance(index, tuple) else real(index)


@contextlib.contextmanager
def traceable_momentum(model: torch.nn.Module) -> Iterator[None]:
    norms: list[Any] = [
        m for m in model.modules() if isinstance(m, torch.nn.modules.batchnorm._BatchNorm) and m.momentum is None
    ]
    for norm in norms:
        norm.momentum = CUMULATIVE
    try:
        yield
    finally:
        for norm in norms:
            norm.momentum = None

"""On the host, PyTorch stands in for itself on a GPU. In half precision some of its CPU kernels are too coarse to."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from autotune.frontend.lost_arguments import keeping_arguments
from autotune.frontend.problem.loaded import tensors_in
from autotune.measure.gate.compare import HALVES, any_is_half, identical

_NORMS = ("batch_norm", "instance_norm")
_COARSE = (*_NORMS, "conv_transpose", "log_softmax", "cross_entropy", "nll_loss")  # how their names start


@contextlib.contextmanager
def like_gpu(device: torch.device, sources: Iterable[torch.Tensor]) -> Iterator[None]:
    """Makes the host's coarse operations compute in float32 and round once, as their CUDA kernels do."""
    if device.type == "cpu" and any_is_half(sources):
        with unaltered(), _Widened():
            yield
    else:
        yield


@contextlib.contextmanager
def unaltered() -> Iterator[None]:
    """Goes around any TorchFunctionMode under which a reference runs, since its mere presence changes results.

    Arguments get lost, and nn.TransformerEncoder leaves its fast path, which alone gives zeros for padding.
    """
    with keeping_arguments(), mock.patch("torch.overrides.has_torch_function", lambda arguments: False):
        yield


class _Widened(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = getattr(func, "__name__", ""), (args, kwargs or {})
        tensors = tensors_in(given) if name.startswith(_COARSE) else []
        is_coarse = any_is_half(tensors[:1]) and given[1].get("out") is None
        if not is_coarse or any(isinstance(leaf, torch.dtype) for leaf in tree_leaves(given)):
            return func(*args, **(kwargs or {}))
        wide = tree_map_only(torch.Tensor, lambda tensor: tensor.float() if tensor.dtype in HALVES else tensor, given)
        result = func(*wide[0], **wide[1])
        for tensor, widened in zip(tensors, tensors_in(wide), strict=True):
            if name.startswith(_NORMS) and tensor.dim() == 1 and not identical(tensor, widened):  # a running statistic
                tensor.detach().copy_(widened)
        return result.to(tensors[0].dtype)

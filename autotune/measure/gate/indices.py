"""Checking indices before they reach the device.

The gate derives inputs from the model's own, and an index may not fit those. On the host PyTorch then raises. On a
GPU it asserts inside a kernel, which costs the process its context.
"""

from collections.abc import Iterator
from typing import Any

import torch

from autotune.measure.interception import Interception, name_of

_ALONG_A_DIMENSION = {"gather", "scatter", "scatter_add", "scatter_reduce"}
_ALONG_A_DIMENSION |= {"index_select", "index_add", "index_copy", "index_fill", "index_reduce"}


class CheckedIndices(Interception):
    """A mode in which an operation raises IndexError where its CUDA kernel would assert."""

    def __init__(self) -> None:
        super().__init__(_run_checked)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # so that a model that uses torch.compile runs as it otherwise does


def _run_checked(operation: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(operation, "namespace", None) == "aten":
        given = dict(zip((each.name for each in operation._schema.arguments), args, strict=False)) | kwargs
        for values, lowest, highest in _ranges(name := name_of(operation), given):
            for end in values.aminmax() if values.numel() else ():
                if not lowest <= end.item() <= highest:
                    raise IndexError(f"{name} takes values from {lowest} to {highest}, not {end.item()}")
    return operation(*args, **kwargs)


def _places_in_windows(rank: int, given: dict[str, Any]) -> Iterator[tuple[torch.Tensor, int, int]]:
    """A pool's saved indices mean nothing at another size of its input. One outside its window has no one result."""
    settings = given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"], given["dilation"]
    places = given["indices"]
    for dim in range(-1, -rank - 1, -1):
        window, stride, padding, dilation = (each[dim % len(each)] for each in settings)
        size, starts = given["self"].size(dim), torch.arange(places.size(dim), device=places.device) * stride - padding
        yield places % size - starts.view(-1, *[1] * (-1 - dim)), 0, dilation * (window - 1)
        places = places // size
    yield places, 0, 0


def _ranges(name: str, given: dict[str, Any]) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Each argument whose values are limited, with the lowest and the highest that the operation takes."""
    x: Any = given.get("self")
    if name in ("index", "index_put", "index_put_impl"):
        dim = 0
        for index in given["indices"]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, -x.size(dim), x.size(dim) - 1
            dim += index.dim() if is_mask else 1
    elif name in _ALONG_A_DIMENSION:
        size = x.size(given["dim"]) if x.dim() else 1
        yield given["index"], -size if name == "index_fill" else 0, size - 1
    elif name in ("take", "put"):
        yield given["index"], -x.numel(), x.numel() - 1
    elif name in ("embedding", "embedding_renorm", "embedding_bag", "embedding_bag_forward_only"):
        yield given["indices"], 0, len(given.get("weight", x)) - 1
        if "offsets" in given:
            yield given["offsets"], 0, given["indices"].numel()
    elif name == "embedding_dense_backward":
        yield given["indices"], 0, given["num_weights"] - 1
    elif name.startswith("max_pool") and name.endswith("backward"):
        yield from _places_in_windows(int(name[len("max_pool")]), given)
    elif name.startswith("nll_loss") or name == "multi_margin_loss":
        labels = given["target"]
        counted = labels[labels != given["ignore_index"]] if "ignore_index" in given else labels
        yield counted, 0, x.size(1 if x.dim() > 1 else 0) - 1
    elif name == "binary_cross_entropy":
        yield from ((given[each], 0, 1) for each in ("self", "target"))
    elif name == "sparse_coo_tensor_with_dims_and_tensors":  # which not even the host checks
        yield from ((row, 0, size - 1) for row, size in zip(given["indices"], given["size"], strict=False))

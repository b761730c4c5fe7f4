"""Running a model, or a stage, in a wider type than its own, which stands in for the true result."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from autotune.frontend.precision import without_tf32
from autotune.frontend.problem.loaded import tensors_in
from autotune.measure.failures import is_out_of_memory
from autotune.measure.gate.compare import HALVES, any_is_half
from autotune.measure.gate.like_gpu import unaltered
from autotune.measure.gate.wide_attention import compute_exactly
from autotune.measure.interception import Interception, name_of

_FLOATS = (*HALVES, torch.float32, torch.float64)
# They take only halves, and not all of them say so.
_ONLY_HALVES = {
    name
    for kind in ("flash", "cudnn")
    for whole in (f"scaled_dot_product_{kind}_attention",)
    for name in (whole, f"{whole}_backward", f"{kind}_attention_forward", f"{kind}_attention_backward")
}
# The type that a wide tensor would have had in the model.
_own_types: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.dtype] = weakref.WeakKeyDictionary()


def wide_type(sources: Iterable[torch.Tensor]) -> torch.dtype:
    return torch.float32 if any_is_half(sources) else torch.float64


def widen(values: Any, dtype: torch.dtype) -> Any:
    """Copies of the tensors among the values, with their strides, and with narrower floats in `dtype`."""
    return tree_map_only(
        torch.Tensor, lambda t: _widened(t, dtype) if _is_narrow(t.dtype, dtype) else t.clone(), values
    )


def widen_in_place(tensors: Iterable[torch.Tensor], dtype: torch.dtype) -> None:
    """For the tensors of a spare model."""
    for tensor in tensors:
        tensor.data = _widened(tensor.detach(), dtype)


@contextlib.contextmanager
def widened(dtype: torch.dtype) -> Iterator[None]:
    """Makes all operations compute in `dtype`, with no TF32, whatever a cast, a factory or autocast asks for."""
    with without_tf32(), unaltered(), _Upcasts(), Interception(functools.partial(_run_wide, dtype)):
        yield


def run_wide(function: Callable[..., Any], arguments: Sequence[Any], dtype: torch.dtype) -> Any:
    """The function's result on wide copies of the arguments."""
    arguments = widen(list(arguments), dtype)
    with widened(dtype):
        return function(*arguments)


class _Upcasts(TorchFunctionMode):
    """Makes `x.float()` of what would be a half a new tensor, as it is in the model. PyTorch sees nothing to do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), name_of(func)
        is_upcast = name == "float" or (name == "to" and torch.float32 in _types_in((args, kwargs)))
        if is_upcast and args and result is args[0] and _own_type(result) in HALVES:
            _own_types[(result := result.clone()).untyped_storage()] = torch.float32
        return result


def _run_wide(dtype: torch.dtype, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
    reads_bits = operation is torch.ops.aten.view.dtype
    if not hasattr(operation, "_schema") or (operation.is_view and not reads_bits):
        return operation(*args, **kwargs)
    given = dict(zip((each.name for each in operation._schema.arguments), args, strict=False)) | kwargs
    to_wide = functools.partial(_widened, dtype=dtype)
    if not (reads_bits or name_of(operation) in _ONLY_HALVES or _draws(operation, given)):
        asked = tree_map_only(torch.dtype, lambda each: dtype if _is_narrow(each, dtype) else each, (args, kwargs))
        try:
            result = _run_converted(operation, asked, given, to_wide)
        except RuntimeError as error:  # it has no kernel for the wide type
            if is_out_of_memory(error):
                raise
        else:
            if operation._schema.is_mutable:
                return result
            if own := _own_result_type(given):
                _own_types.update((t.untyped_storage(), own) for t in tensors_in(result) if _is_plain_float(t))
            return tree_map_only(torch.Tensor, to_wide, result)
    result = _run_converted(operation, (args, kwargs), given, lambda tensor: _cast(tensor, _own_type(tensor)))
    if operation._schema.is_mutable:
        return result
    compute_exactly(operation, given, result := tree_map_only(torch.Tensor, to_wide, result))
    return result


def _run_converted(
    operation: Any, arguments: Any, given: dict[str, Any], convert: Callable[[torch.Tensor], torch.Tensor]
) -> Any:
    """Runs it on converted tensors. What it writes to one of them goes back to the original."""
    converted = {id(tensor): convert(tensor) for tensor in tensors_in(arguments)}
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: converted[id(tensor)], arguments)
    result = operation(*args, **kwargs)
    names = [each.name for each in operation._schema.arguments if each.alias_info and each.alias_info.is_write]
    written = [each for each in tensors_in([given.get(name) for name in names]) if converted[id(each)] is not each]
    originals = {id(converted[id(each)]): each.copy_(converted[id(each)]) for each in written}
    return tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _draws(operation: Any, given: dict[str, Any]) -> bool:
    """Whether it draws random numbers, which depend on the type that they are drawn in."""
    if torch.Tag.nondeterministic_seeded not in operation.tags:
        return False
    return bool(given.get("dropout_p")) if "attention" in name_of(operation) else given.get("train") is not False


def _own_result_type(given: dict[str, Any]) -> torch.dtype | None:
    floats = [tensor for tensor in tensors_in(given) if _is_plain_float(tensor)]
    types = _types_in(given) or [_own_type(each) for each in floats if each.dim()] or list(map(_own_type, floats))
    return functools.reduce(torch.promote_types, types) if types else None


def _types_in(values: Any) -> list[torch.dtype]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.dtype)]


def _own_type(tensor: torch.Tensor) -> torch.dtype:
    return _own_types.get(tensor.untyped_storage(), tensor.dtype) if _is_plain_float(tensor) else tensor.dtype


def _is_plain_float(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _FLOATS and tensor.layout == torch.strided and not tensor.is_nested


def _is_narrow(own: torch.dtype, wide: torch.dtype) -> bool:
    return own in _FLOATS and own.itemsize < wide.itemsize


def _widened(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not _is_narrow(tensor.dtype, dtype):
        return tensor
    if _is_plain_float(wide := _cast(tensor, dtype)):
        _own_types[wide.untyped_storage()] = tensor.dtype
    return wide


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Keeps gaps and overlaps too: a view in a traced graph, or an attention's bias, may need those strides."""
    if tensor.dtype == dtype or not (_is_plain_float(tensor) and tensor.numel()):
        return tensor.to(dtype)
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).to(dtype).as_strided(tensor.shape, tensor.stride())

"""What an operator gives on fake tensors, which have a device, sizes and strides but no data.

PyTorch's own answer depends on the machine: on its GPU, and on whether it was built with cuDNN. A plan must not, so
the answer is worked out on the meta device, and then put on the operands' device.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_aggregate

from autotune.ir.graph import leaves_of

aten = torch.ops.aten
CPU, META = torch.device("cpu"), torch.device("meta")


class Fakes:
    """Runs operators on the tensors of one mode. A model repeats itself, so answers are remembered."""

    def __init__(self, mode: FakeTensorMode) -> None:
        self.mode = mode
        self._known: dict[object, Callable[..., Any]] = {}  # each makes a result from the first operand and a device
        with mode, torch._C._EnablePythonDispatcher():
            self._keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()

    def empty(self, sizes: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Any:
        with self._past_the_mode():
            return FakeTensor(self.mode, torch.empty_strided(sizes, strides, dtype=dtype, device=META), device)

    def alias(self, tensor: torch.Tensor, device: torch.device | None = None) -> Any:
        device = device or tensor.device
        with self._past_the_mode():
            return FakeTensor(self.mode, tensor, device)

    def call(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        leaves = list(leaves_of([args, kwargs]))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        given = [leaf for leaf in leaves if isinstance(leaf, torch.device)]
        devices = given or [getattr(tensor, "fake_device", CPU) for tensor in tensors] or [CPU]
        device = max(devices, key=lambda each: each != CPU)
        constants = [getattr(tensor, "constant", tensor) is not None for tensor in tensors]
        if tensors and all(constants) and device == CPU:  # the mode computes those, so forward may ask for their values
            with self._as_usual():
                return operator(*args, **kwargs)

        first: Any = args[0] if args else None
        if operator in _SCATTERS:
            operator, args, kwargs, leaves = aten.clone.default, [first], {}, [first]
        key = operator, *kwargs, *(len(each) for each in args if isinstance(each, list)), *map(_key, leaves)
        if (again := self._known.get(key)) and not any(constants[:1]):
            return again(first, device)
        if operator is aten.select.int and (selected := self._selected(*args)) is not None:
            return selected
        with self._as_usual(), _on_meta(tensors):
            args, kwargs = map_aggregate((args, kwargs), lambda x: META if isinstance(x, torch.device) else x)  # type: ignore[arg-type, misc]
            result = _STAND_INS.get(operator, operator)(*args, **kwargs)
        if result is first and given and device != first.fake_device:
            return self.alias(first, device)
        if result is first and not given and torch.Tag.inplace_view not in operator.tags:
            self._known[key] = lambda operand, device: operand
        elif _is_plain(result) and not operator._schema.is_mutable:
            layout = result.shape, result.stride()
            if storage_of(result) not in map(storage_of, tensors):
                self._known[key] = lambda operand, device, dtype=result.dtype: self.empty(*layout, dtype, device)
            elif len(tensors) == 1 and result.dtype == tensors[0].dtype and operator.is_view and not given:
                offset = result.storage_offset() - first.storage_offset()
                self._known[key] = lambda operand, device: self._view(operand, *layout, offset)

        def moved(each: Any) -> Any:
            return self.alias(each, device) if isinstance(each, FakeTensor) and each.fake_device == META else each

        return type(result)(map(moved, result)) if isinstance(result, list | tuple) else moved(result)

    def _selected(self, tensor: Any, dim: int, index: Any) -> Any:
        """A loop over steps takes another index each time. None where the mode has to be asked."""
        sizes, strides = list(tensor.shape), list(tensor.stride())
        if not (-len(sizes) <= dim < len(sizes) and type(index) is type(sizes[dim]) is int and 0 <= index < sizes[dim]):
            return None
        del sizes[dim]
        return self._view(tensor, sizes, strides, index * strides.pop(dim))

    def _view(self, tensor: Any, sizes: Sequence[Any], strides: Sequence[Any], offset: Any) -> Any:
        offset += tensor.storage_offset()
        with self._past_the_mode():
            return FakeTensor(self.mode, tensor.as_strided(sizes, strides, offset), tensor.fake_device)

    def _as_usual(self) -> Any:
        """Inside a dispatch mode, most of the dispatcher is switched off."""
        return torch._C._ForceDispatchKeyGuard(*self._keys)

    @contextlib.contextmanager
    def _past_the_mode(self) -> Iterator[None]:
        sizes = self.mode.shape_env.suppress_guards() if self.mode.shape_env else contextlib.nullcontext()
        with torch._C.DisableTorchFunction(), in_kernel_invocation_manager(self.mode), sizes:
            yield


def storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _is_plain(result: Any) -> bool:
    """Whether it is one tensor, whose sizes do not depend on data."""
    return isinstance(result, torch.Tensor) and result.layout == torch.strided and not free_unbacked_symbols(result)


def _key(leaf: Any) -> object:
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, *(_key(each) for each in (*leaf.shape, *leaf.stride()))
    return type(leaf), leaf.node._expr if isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool) else leaf


@contextlib.contextmanager
def _on_meta(tensors: Sequence[Any]) -> Iterator[None]:
    devices = [tensor.fake_device for tensor in tensors]
    for tensor in tensors:
        tensor.fake_device = META
    try:
        yield
    finally:
        for tensor, device in zip(tensors, devices, strict=True):
            tensor.fake_device = device


def _recurrence(steps: torch.Tensor, hidden: Any, *settings: Any) -> tuple[torch.Tensor, ...]:
    """PyTorch would run each step of each layer: minutes for a long sequence."""
    states, is_bidirectional = hidden if isinstance(hidden, list) else [hidden], settings[-2]
    time = int(settings[-1])  # it is the outermost dimension in memory, also under batch_first
    output = steps.new_empty(steps.shape[time], steps.shape[1 - time], states[0].shape[-1] * (1 + is_bidirectional))
    return output.transpose(0, time), *map(torch.empty_like, states)


def _by_label(loss: Any) -> Callable[..., Any]:
    """With a run-time batch, PyTorch gives the losses of a matrix no dimension."""

    def widened(scores: Any, labels: Any, weight: Any = None, reduction: int = 1, *rest: Any) -> Any:
        if reduction or scores.dim() != 2 or labels.dim() != 1:
            return loss(scores, labels, weight, reduction, *rest)
        return loss(scores[..., None], labels[..., None], weight, reduction, *rest).squeeze(-1)

    return widened


RECURRENCES = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
_SCATTERS = (aten.slice_scatter.default, aten.select_scatter.default)
_STAND_INS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(RECURRENCES, _recurrence),
    **{loss: _by_label(loss) for loss in (aten.cross_entropy_loss.default, aten.nll_loss_nd.default)},
}

"""Launching stages in a row by one native call, with the tensors between them in one block of memory."""

import array
import ctypes
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from autotune.runtime import (
    PLAIN_TENSORS,
    Kernel,
    _current_gpu,
    _current_stream,
    _dispatch_modes,
    _function_modes,
    _TensorGuards,
    forward_only,
    load_all,
    uninitialised,
)

MOST_KNOWN_CALLS = 64  # of one group: each set of run-time sizes is one

_is_nested = operator.attrgetter("is_nested")


class NativeCall:
    def __init__(
        self,
        launcher: ctypes.CDLL,
        launches: Sequence[tuple[ctypes.CDLL, int, Sequence[int]]],
        *,
        words: int,
        buffers: int,
    ) -> None:
        """A launch is a stage's library, and where an idle buffer and its arguments are among the `words`, from 1."""
        table = [1 + words, buffers, len(launches)]
        for library, idle, positions in launches:
            entries = (getattr(library, entry, None) for entry in ("run", "workspace_bytes"))
            table += [ctypes.cast(each, ctypes.c_void_p).value or 0 for each in entries]  # type: ignore[arg-type]
            table += [idle, len(positions), *positions]
        self._table = array.array("q", table)
        self.address = self._table.buffer_info()[0]
        launcher.python_entry.restype = ctypes.py_object
        self._run, self._block_bytes = map(launcher.python_entry, (launcher.run, launcher.workspace_bytes))

    def __call__(self, device: torch.device, words: tuple[int, ...]) -> None:
        """`words` start with the `address`. The device must be the current one."""
        block_bytes = self._block_bytes(words, 0, 0)
        block = uninitialised((block_bytes,), (1,), torch.uint8, device) if block_bytes else None
        stream = 0 if device.index is None else _current_stream(device.index)
        if error := self._run(words, 0 if block is None else block.data_ptr(), stream):
            message = ctypes.string_at(error).decode()
            raise (IndexError if message.startswith("index out of range") else RuntimeError)(message)


class _KnownCall(NamedTuple):
    is_alike: Callable[..., bool]  # given the operands
    results: Sequence[tuple[Any, ...]]  # the shape, strides and type of each
    numbers: tuple[int, ...]
    native: NativeCall


class StageGroup:
    """Stages in a row. A call goes `by_stages`, which checks each operand, and later ones like it are one native call.

    `numbers` gives, for the run-time sizes, the words that follow the pointers to the operands and the results.
    The operands at the positions `continued` are joined tensors that it adds pieces to, and returns after its results.
    """

    def __init__(
        self,
        launcher: Kernel,
        by_stages: Callable[..., list[Tensor]],
        numbers: Callable[..., tuple[int, ...]],
        launches: Sequence[tuple[Kernel, int, Sequence[int]]],
        continued: Sequence[int] = (),
        **counts: int,
    ) -> None:
        self._launcher, self._by_stages, self._numbers = launcher, by_stages, numbers
        self._launches, self._continued, self._counts = launches, continued, counts
        self._kernels = list(dict.fromkeys(kernel for kernel, _, _ in launches))
        self._known: dict[object, _KnownCall] = {}

    def __call__(self, device: torch.device, sizes: tuple[int, ...], *operands: Tensor) -> list[Tensor]:
        is_watched = is_dynamo_compiling() or _dispatch_modes() or _function_modes()
        is_elsewhere = device.index is not None and device.index != _current_gpu()  # which raises without a driver
        if is_watched or is_elsewhere or any(map(_is_nested, operands)):
            return self._by_stages(device, *sizes, *operands)
        known = self._known.get((device, sizes))
        if known and known.is_alike(*operands):
            pointers = list(map(Tensor.data_ptr, operands))
            if not functools.reduce(operator.or_, pointers, 0) % 16:
                results = [uninitialised(shape, strides, dtype, device) for shape, strides, dtype in known.results]
                known.native(device, (known.native.address, *pointers, *map(Tensor.data_ptr, results), *known.numbers))
                results += [operands[at].data for at in self._continued]
                return [forward_only(each, *operands) for each in results] if torch.is_grad_enabled() else results
        load_all([self._launcher, *self._kernels], device)
        results = self._by_stages(device, *sizes, *operands)
        are_dense = all(type(it) in PLAIN_TENSORS and it.device == device and it.is_contiguous() for it in operands)
        if are_dense and (known or len(self._known) < MOST_KNOWN_CALLS):
            self._known[device, sizes] = _KnownCall(
                _TensorGuards(*operands, dynamic_dims_sizes=None, dynamic_dims_strides=None).check,
                [
                    (tuple(each.shape), each.stride(), each.dtype)
                    for each in results[: len(results) - len(self._continued)]
                ],
                self._numbers(*sizes),
                known.native if known else self._native_call(device),
            )
        return results

    def _native_call(self, device: torch.device) -> NativeCall:
        launches = [(kernel.libraries[device], idle, positions) for kernel, idle, positions in self._launches]
        return NativeCall(self._launcher.libraries[device], launches, **self._counts)

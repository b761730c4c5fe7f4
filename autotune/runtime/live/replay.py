"""Replaying a program from a CUDA graph, which leaves out the host's time for each launch."""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune.runtime.layouts import copy_with_strides

MOST_RECORDINGS = 8  # of one program: each holds memory

_current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor]
    results: Sequence[Any]


class _Pool:
    """The memory that all recordings for one stream share: they run one at a time, and keep nothing in it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._graphs = weakref.WeakSet[torch.cuda.CUDAGraph]()

    def record(self, forward: Callable[..., Sequence[Any]], arguments: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        graph, other = torch.cuda.CUDAGraph(), next(iter(self._graphs), None)
        if other is None:  # cuBLAS should have no workspace for it yet, so that it takes one from this pool
            self._stream = torch.cuda.Stream(priority=-1)  # torch reuses streams, and few programs take these
        self._free_workspaces()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(other.pool() if other else None, capture_error_mode="thread_local")
            try:
                results = forward(*arguments)
            finally:
                graph.capture_end()
        self._graphs.add(graph)
        self._free_workspaces()
        return graph, results

    def _free_workspaces(self) -> None:
        """cuBLAS keeps 32 MB for each stream. They are freed all or none, and a stranger's graph may count on one."""
        ours = {(0, 0), *(graph.pool() for graph in self._graphs)}
        if all(segment["segment_pool_id"] in ours for segment in torch.cuda.memory_snapshot()):
            torch._C._cuda_clearCublasWorkspaces()


@functools.cache
def _pool_of(device: int, stream: int) -> _Pool:
    return _Pool()


class Replayed:
    """A program's `forward`, recorded for each set of sizes and addresses that comes twice in a row.

    A recording reads the `static` arguments where they lie, and copies of the `copied` ones. Its results are copied
    too, so no later call overwrites them.
    """

    def __init__(
        self,
        forward: Callable[..., Sequence[Any]],
        device: torch.device,
        *,
        static: Sequence[int],
        copied: Sequence[int],
        sizes: Sequence[int],
    ) -> None:
        self._forward, self._index = forward, device.index
        self._static, self._copied, self._sizes = static, copied, sizes
        self._recordings: dict[object, _Recording] = {}
        self._latest: object = None

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        if torch._C._cuda_isCurrentStreamCapturing():
            return self._forward(*arguments)
        argument, stream = arguments.__getitem__, _current_stream(self._index)
        key = stream, *map(Tensor.data_ptr, map(argument, self._static)), *map(argument, self._sizes)
        pool = _pool_of(self._index, stream)
        with pool.lock:
            if recording := self._recordings.get(key):
                for at, tensor in zip(self._copied, recording.inputs, strict=True):
                    tensor.copy_(arguments[at])
                recording.graph.replay()
                return _copies(recording.results)
            is_likely_again = key == self._latest or not (self._latest or self._sizes)
            self._latest = key
            # This also lets PyTorch's libraries set themselves up, which they cannot while a stream is captured.
            results = self._forward(*arguments)
            if is_likely_again and len(self._recordings) < MOST_RECORDINGS:
                self._recordings[key] = self._recorded(pool, list(arguments))
            return results

    def _recorded(self, pool: _Pool, arguments: list[Any]) -> _Recording:
        with torch.inference_mode(False), torch.no_grad():  # so that a call in either mode may write to them
            for at in self._copied:
                arguments[at] = arguments[at].clone()
        graph, results = pool.record(self._forward, arguments)
        return _Recording(graph, [arguments[at] for at in self._copied], results)


def _copies(results: Sequence[Any]) -> list[Any]:
    return [copy_with_strides(each) if isinstance(each, Tensor) else each for each in results]

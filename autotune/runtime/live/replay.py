"""Replaying a program from a CUDA graph, which leaves out the host's time for each launch."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune.runtime.layouts import copy_with_strides

MOST_RECORDINGS = 8  # of one program: each holds memory

_current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
_side_streams: dict[tuple[int, int], torch.cuda.Stream] = {}  # cuBLAS takes memory for each stream that it meets


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor]
    results: Sequence[Any]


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
        self._pools: dict[int, Any] = {}  # by stream: one recording at a time runs on each
        self._latest: object = None
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        if torch._C._cuda_isCurrentStreamCapturing():
            return self._forward(*arguments)
        argument, stream = arguments.__getitem__, _current_stream(self._index)
        key = stream, *map(Tensor.data_ptr, map(argument, self._static)), *map(argument, self._sizes)
        with self._lock:
            if recording := self._recordings.get(key):
                for at, tensor in zip(self._copied, recording.inputs, strict=True):
                    tensor.copy_(arguments[at])
                recording.graph.replay()
                return _copies(recording.results)
            is_likely_again = key == self._latest or not (self._latest or self._sizes)
            self._latest = key
            if is_likely_again and len(self._recordings) < MOST_RECORDINGS:
                return self._run_and_record(key, stream, arguments)
        return self._forward(*arguments)

    def _run_and_record(self, key: object, stream: int, arguments: Sequence[Any]) -> Sequence[Any]:
        """The run lets PyTorch's libraries set themselves up, which they cannot while a stream is captured."""
        current, graph, recorded = torch.cuda.current_stream(), torch.cuda.CUDAGraph(), list(arguments)
        if (self._index, stream) not in _side_streams:
            _side_streams[self._index, stream] = torch.cuda.Stream()
        side = _side_streams[self._index, stream]
        with torch.inference_mode(False), torch.no_grad():  # so that a call in either mode may write to them
            for at in self._copied:
                recorded[at] = arguments[at].clone()
        side.wait_stream(current)
        with torch.cuda.stream(side):
            results = self._forward(*arguments)
        current.wait_stream(side)
        results = _copies(results)
        side.wait_stream(current)
        with torch.cuda.stream(side):
            graph.capture_begin(self._pools.get(stream), capture_error_mode="thread_local")
            try:
                outputs = self._forward(*recorded)
            finally:
                graph.capture_end()
        self._pools[stream] = graph.pool()
        self._recordings[key] = _Recording(graph, [recorded[at] for at in self._copied], outputs)
        return results


def _copies(results: Sequence[Any]) -> list[Any]:
    return [copy_with_strides(each) if isinstance(each, Tensor) else each for each in results]

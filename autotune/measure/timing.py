"""Timing as KernelBench does it: CUDA events, with the L2 cache flushed before each sample."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import torch

from autotune.measure.results import STRAGGLER_MS, is_hopeless
from autotune.measure.series import Series

FLUSH_BYTES = 256 << 20
# The launch hides behind the flush. While compilers crowd the CPU, it needs a longer one to hide behind.
CROWDED_FLUSHES = 4
SLOW_ON_THE_HOST_MS = 1000  # from where one sample will do

Work = Callable[[], object]


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class Timer:
    def __init__(self, device: torch.device) -> None:
        self.device, self._on_gpu = device, device.type == "cuda"

    def trial(self, work: Work, best_ms: float | None) -> float:
        """A trial's time: the median of a few samples, or one sample where that is hopeless."""
        first = self._median([self._sample(work, CROWDED_FLUSHES)])
        if not self._on_gpu or (best_ms is not None and is_hopeless(first, best_ms)):
            return first
        return self._median(
            [self._sample(work, CROWDED_FLUSHES) for _ in range(_rounds(15 / self._cost(work, first), 5, 60))]
        )

    def glance(self, work: Work) -> float:
        """A rough time of work that has run before, with its launch hidden."""
        return self._median([self._sample(work, CROWDED_FLUSHES) for _ in range(3 if self._on_gpu else 1)])

    def interleaved(self, works: Sequence[Work], budget_ms: float = 400, *, crowded: bool = False) -> list[float]:
        """The time of each work. All run in every round, so that drift of clocks and heat meets them alike.

        Every other sample can be a microsecond longer, whatever it times, so each work gets as many of both.
        `crowded` says that compilers run meanwhile, as they do during trials.
        """
        firsts = [self._sample(work)[0] for work in works]
        if not self._on_gpu and sum(firsts) > SLOW_ON_THE_HOST_MS:
            return firsts
        warm_up = sum(map(self._cost, works, firsts))
        pairs_of_rounds = _rounds(budget_ms / warm_up / 2, 3, 100) if self._on_gpu else 2
        order, flushes = -1 if len(works) % 2 == 0 else 1, CROWDED_FLUSHES if crowded else 1
        samples = []
        for _ in range(pairs_of_rounds):
            samples.append([self._sample(work, flushes) for work in works])
            samples.append([self._sample(work, flushes) for work in works[::order]][::order])
        return [self._median(column) for column in zip(*samples, strict=True)]

    def floor(self, least_bytes: int, bfloat16_operations: int) -> tuple[float, str]:
        """The least time that this much work takes on the device, and which of the two decides it."""
        computing = bfloat16_operations / self._bfloat16_operations_per_ms if bfloat16_operations else 0.0
        return max((least_bytes / self._bytes_per_ms, "memory"), (computing, "arithmetic"))

    @cached_property
    def _bytes_per_ms(self) -> float:
        """The bandwidth of a copy, counting both directions, or of a fill if that is better."""
        half = torch.empty(2, 2 * FLUSH_BYTES, dtype=torch.uint8, device=self.device).view(torch.float32)
        return half.nbytes / min(
            self._back_to_back(lambda: half[0].copy_(half[1])), self._back_to_back(lambda: half.fill_(1.0))
        )

    @cached_property
    def _bfloat16_operations_per_ms(self) -> float:
        """The tensor cores' rate on zeros, which draw the least power, so that no real data is faster."""
        size = 8192
        matrix = torch.zeros(size, size, dtype=torch.bfloat16, device=self.device)
        return 2 * size**3 / self._back_to_back(lambda: matrix @ matrix, repeats=2)

    def _back_to_back(self, work: Work, repeats: int = 8) -> float:
        def repeated() -> None:
            for _ in range(repeats):
                work()

        return min(self._sample(repeated)[0] for _ in range(3)) / repeats

    @cached_property
    def _flush(self) -> torch.Tensor:
        return torch.empty(FLUSH_BYTES // 8, dtype=torch.int64, device=self.device)

    @cached_property
    def _events(self) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        return torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def _sample(self, work: Work, flushes: int = 1) -> tuple[float, float]:
        """Milliseconds on the current stream, and those for which other streams went on after it."""
        if not self._on_gpu:
            began = time.perf_counter()
            work()
            return 1e3 * (time.perf_counter() - began), 0.0
        start, end = self._events
        series = work if isinstance(work, Series) else None
        if series:
            series.hold_gpu()
        for _ in range(1 if series else flushes):
            self._flush.fill_(42)
        start.record()
        result = work()
        end.record()
        end.synchronize()
        ended = time.perf_counter()
        torch.cuda.synchronize()
        straggling = 1e3 * (time.perf_counter() - ended)
        del result
        return start.elapsed_time(end) / (series.length if series else 1), straggling

    @staticmethod
    def _cost(work: Work, ms: float) -> float:
        """The milliseconds that a sample takes."""
        return 0.2 + (ms * work.length + 1e3 * work.held_seconds if isinstance(work, Series) else ms)

    @staticmethod
    def _median(samples: Sequence[tuple[float, float]]) -> float:
        on_stream, straggling = map(statistics.median, zip(*samples, strict=True))
        return float(on_stream + (straggling if straggling > STRAGGLER_MS else 0.0))


def over_range(times: Sequence[float]) -> float:
    """One time for several sizes. In a geometric mean a tenth gained counts the same at each of them."""
    return statistics.geometric_mean(times) if len(times) > 1 and all(times) else max(times)


def each_over_range(times_by_size: Iterable[Sequence[float]]) -> list[float]:
    return list(map(over_range, zip(*times_by_size, strict=True)))


def _rounds(affordable: float, fewest: int, most: int) -> int:
    return max(fewest, min(most, int(affordable)))

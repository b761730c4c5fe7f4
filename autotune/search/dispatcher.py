"""Measuring what has been built: on one device in the caller's thread, or on several in a thread each."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Self

from autotune.measure.build.result import Build
from autotune.measure.results import TrialResult
from autotune.search.store.trials import Pending
from autotune.workers.device_pool import DeviceWorker
from autotune.workers.outcomes import Outcomes
from autotune.workers.remote import NodeLostError

POLL_SECONDS = 0.05

Measured = tuple[Pending, Build, TrialResult]
NextBuilt = Callable[[float | None], tuple[Pending, Build] | None]  # within a time-out
Measure = Callable[[DeviceWorker, Pending, Build], TrialResult]


class Lane:
    """One device, on which the caller measures."""

    def __init__(self, stations: Sequence[DeviceWorker], next_built: NextBuilt, measure: Measure) -> None:
        self._stations, self._next_built, self._measure = stations, next_built, measure

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def next_done(self, timeout: float | None) -> Measured | None:
        built = self._next_built(timeout)
        return built and (*built, self._measure(self._stations[0], *built))

    def rest(self) -> Iterator[Measured]:
        """Starts no more, and waits for what is on the devices."""
        yield from ()


class Dispatcher(Lane):
    """What a lost node was measuring goes to another."""

    def __enter__(self) -> Self:
        self._done = Outcomes[Measured]()
        self._orphans: queue.SimpleQueue[tuple[Pending, Build]] = queue.SimpleQueue()
        self._stopping = False
        self._threads = [threading.Thread(target=self._lane, args=[each], daemon=True) for each in self._stations]
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping = True
        for station, thread in zip(self._stations, self._threads, strict=True):
            if thread.is_alive():
                station.worker.dismiss()
        for thread in self._threads:
            thread.join()

    def next_done(self, timeout: float | None) -> Measured | None:
        return self._done.take(timeout)

    def rest(self) -> Iterator[Measured]:
        self._stopping = True
        for thread in self._threads:
            thread.join()
        while measured := self.next_done(0):
            yield measured

    def _lane(self, station: DeviceWorker) -> None:
        try:
            while not self._stopping:
                if built := self._take():
                    try:
                        self._done.put((*built, self._measure(station, *built)))
                    except NodeLostError:
                        self._orphans.put(built)
                        if all(each.is_lost for each in self._stations):
                            raise
                        return
        except Exception as error:
            self._done.put(error)

    def _take(self) -> tuple[Pending, Build] | None:
        try:
            return self._orphans.get_nowait()
        except queue.Empty:
            return self._next_built(POLL_SECONDS)

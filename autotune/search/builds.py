"""One pool of builders for any number of models, in which the model that is next on a device goes first."""

import contextlib
import functools
import heapq
import itertools
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, Future

from autotune.measure.build.pool import BUILDS_PER_PROCESS, BuildPool, Job
from autotune.measure.build.result import Build
from autotune.options import Options
from autotune.workers.device_pool import DevicePool

POLL_SECONDS = 0.05
REMEMBERED = 64  # of a model's latest builds; for an older one, a builder has to look in the cache


class BuildQueue:
    """Hands the pool a job only when a builder is free, because the pool itself takes them in order."""

    def __init__(self, pool: BuildPool[Future[Build]]) -> None:
        self.jobs, self._pool = pool.jobs, pool
        self._lock, self._order = threading.Lock(), itertools.count()
        self._waiting: list[tuple[int, int, Job, Future[Build]]] = []
        self._running: set[Future[Build]] = set()
        self._error: Exception | None = None
        self._collector = threading.Thread(target=self._collect, daemon=True)
        self._collector.start()

    def submit(self, priority: int, job: Job) -> Future[Build]:
        """Queues a job. A lower `priority` goes first."""
        with self._lock:
            self.require_working()
            heapq.heappush(self._waiting, (priority, next(self._order), job, future := Future[Build]()))
            self._feed()
        return future

    def cancel(self, priority: int) -> None:
        with self._lock:
            self._waiting = sorted(request for request in self._waiting if request[0] != priority)

    def require_working(self) -> None:
        """Raises what stopped the builders, such as a full disk."""
        if self._error:
            raise self._error

    def close(self) -> None:
        """Makes every unfinished build raise CancelledError, in whichever thread waits for it."""
        self._fail(CancelledError())
        self._collector.join()

    def _fail(self, error: Exception) -> None:
        with self._lock:
            self._error = self._error or error
            for future in (*self._running, *(request[-1] for request in self._waiting)):
                future.set_exception(self._error)
            self._running, self._waiting = set(), []

    def _feed(self) -> None:
        while self._waiting and len(self._running) < self.jobs:
            *_, job, future = heapq.heappop(self._waiting)
            self._running.add(future)
            self._pool.submit(future, job)

    def _collect(self) -> None:
        try:
            while not self._error:
                if done := self._pool.next_done(POLL_SECONDS):
                    with self._lock:
                        if (future := done[0]) in self._running:
                            self._running.remove(future)
                            self._feed()
                            future.set_result(done[1])
        except Exception as error:
            self._fail(error)


class Builds:
    """One model's builds in a queue. `start` gives a job's future, and the same one for a job that it has seen."""

    def __init__(self, queue: BuildQueue, priority: int = 0) -> None:
        self.jobs = queue.jobs
        self.start = functools.lru_cache(REMEMBERED)(functools.partial(queue.submit, priority))

    def all(self, jobs: Iterable[Job]) -> list[Build]:
        return [future.result() for future in list(map(self.start, jobs))]


@contextlib.contextmanager
def open_builders(device_pool: DevicePool, options: Options) -> Iterator[BuildQueue]:
    """Leaving the block ends the builders, and whatever they are still building."""
    limit = 1 if options.submission else BUILDS_PER_PROCESS  # a process can import an extension's name only once
    with (
        BuildPool[Future[Build]](device_pool.builders, timeout=options.build_timeout, builds_per_process=limit) as pool,
        contextlib.closing(BuildQueue(pool)) as queue,
    ):
        yield queue

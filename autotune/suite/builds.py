"""One pool of builders for all problems, in which the problem that is next on the device goes first."""

import heapq
import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Self

from autotune.measure.build.pool import BuildPool, Job
from autotune.measure.build.result import Build

if TYPE_CHECKING:
    from autotune.search.store.trials import Pending

POLL_SECONDS = 0.1

_Delivery = Callable[[Build], None]


class SharedBuilds:
    """Hands the pool a job only when a builder is free, because the pool itself takes them in order."""

    def __init__(self, pool: BuildPool[_Delivery]) -> None:
        self.jobs = pool.jobs
        self._pool, self._idle = pool, pool.jobs
        self._changed = threading.Condition()
        self._waiting: list[tuple[int, int, Job, _Delivery]] = []
        self._tickets = itertools.count()
        self._error: Exception | None = None
        self._closed = False
        self._collector = threading.Thread(target=self._collect, daemon=True)

    def __enter__(self) -> Self:
        self._collector.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._collector.join()

    def stop(self) -> None:
        """From another thread: whoever waits for a build raises CancelledError."""
        with self._changed:
            self._error = CancelledError()
            self._changed.notify_all()

    def request(self, turn: int, job: Job, deliver: _Delivery) -> None:
        with self._changed:
            heapq.heappush(self._waiting, (turn, next(self._tickets), job, deliver))
            self._feed()

    def cancel(self, turn: int) -> None:
        with self._changed:
            self._waiting = sorted(request for request in self._waiting if request[0] != turn)

    def wait_for(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        """Raises what stopped the builders, such as a full disk."""
        with self._changed:
            self._changed.wait_for(lambda: self._error or condition(), timeout)
            if self._error:
                raise self._error

    def _feed(self) -> None:
        while self._idle and self._waiting:
            _, _, job, deliver = heapq.heappop(self._waiting)
            self._pool.submit(deliver, job)
            self._idle -= 1

    def _collect(self) -> None:
        while not (self._closed or self._error):
            try:
                done = self._pool.next_done(POLL_SECONDS)
            except Exception as error:
                done, self._error = None, error
            with self._changed:
                if done:
                    deliver, build = done
                    deliver(build)
                    self._idle += 1
                    self._feed()
                self._changed.notify_all()


class Share:
    """One problem's builds. A lower `turn` goes first, and nothing is built twice."""

    def __init__(self, shared: SharedBuilds, turn: int) -> None:
        self.jobs = shared.jobs
        self._shared, self._turn = shared, turn
        self._requested: set[Job] = set()
        self._built: dict[Job, Build] = {}
        self._tickets: deque[tuple[Pending, Job]] = deque()

    def start(self, job: Job) -> None:
        if job not in self._requested:
            self._requested.add(job)
            self._shared.request(self._turn, job, lambda build: self._built.update({job: build}))

    def submit(self, ticket: "Pending", job: Job) -> None:
        self._tickets.append((ticket, job))
        self.start(job)

    def next_done(self, timeout: float | None = None) -> "tuple[Pending, Build] | None":
        def first_built() -> "tuple[Pending, Job] | None":
            return next((entry for entry in self._tickets if entry[1] in self._built), None)

        self._shared.wait_for(first_built, timeout)
        if (entry := first_built()) is None:
            return None
        self._tickets.remove(entry)
        return entry[0], self._built[entry[1]]

    def build_all(self, jobs: Sequence[Job]) -> list[Build]:
        for job in jobs:
            self.start(job)
        self._shared.wait_for(lambda: all(job in self._built for job in jobs))
        return [self._built[job] for job in jobs]

    def close(self) -> None:
        self._shared.cancel(self._turn)

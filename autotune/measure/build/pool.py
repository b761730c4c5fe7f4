"""Building in parallel, for any number of models, while the coordinator does other things."""

import contextlib
import heapq
import itertools
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future

from autotune.errors import InputError
from autotune.measure.build.result import Build
from autotune.workers.remote import Host, LostError, NodeLostError, Remote

BUILDS_PER_PROCESS = 100  # a builder also loads each library

Job = tuple[str, ...]  # a method of Builder, and its arguments
_Request = tuple[int, int, Job, Future[Build]]  # after its priority and its number, by which requests sort


class BuildPool:
    """Builder processes, each tended by one of joblib's threads, and the jobs that wait for them."""

    def __init__(self, hosts: Sequence[Host], *, timeout: float, builds_per_process: int) -> None:
        """`hosts` has an entry for each build at a time."""
        import joblib  # slow to import, and neither the fork server nor a command that only reads needs it

        self.jobs = len(hosts)
        self._timeout, self._builds_per_process = timeout, builds_per_process
        self._builders = [Remote(host, "autotune.measure.build.builder:Builder") for host in hosts]
        self._changed, self._numbers = threading.Condition(), itertools.count()
        self._waiting: list[_Request] = []  # a heap
        self._error: Exception | None = None
        # With one job joblib would run it in our own thread.
        parallel = joblib.Parallel(max(2, self.jobs), backend="threading", return_as="generator")
        self._threads = parallel(joblib.delayed(self._tend)(builder) for builder in self._builders)

    def submit(self, priority: int, job: Job) -> Future[Build]:
        """Queues a job. A lower `priority` goes first."""
        self.require_working()
        self._queue((priority, next(self._numbers), job, future := Future[Build]()))
        return future

    def cancel(self, priority: int) -> None:
        """Drops the waiting jobs of that priority."""
        with self._changed:
            self._waiting = sorted(request for request in self._waiting if request[0] != priority)

    def require_working(self) -> None:
        """Raises what stopped the builders, such as a full disk."""
        if self._error:
            raise self._error

    def close(self) -> None:
        """Ends the builders. Every unfinished build raises CancelledError, in whichever thread waits for it."""
        self._stop(CancelledError())
        for builder in self._builders:
            builder.dismiss()
        list(self._threads)

    def _queue(self, request: _Request) -> None:
        with self._changed:
            heapq.heappush(self._waiting, request)
            self._changed.notify()
            if self._error:  # no builder is left to take it
                self._stop(self._error)

    def _stop(self, error: Exception) -> None:
        with self._changed:
            self._error = self._error or error
            while self._waiting:
                self._waiting.pop()[-1].set_exception(self._error)
            self._changed.notify_all()

    def _next(self) -> _Request | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._error)
            return None if self._error else heapq.heappop(self._waiting)

    def _tend(self, builder: Remote) -> None:
        with contextlib.closing(builder):
            while request := self._next():
                *_, job, future = request
                try:
                    build = self._build(builder, job)
                except Exception as error:
                    if not isinstance(error, NodeLostError):
                        self._stop(error)
                    elif all(each.host.is_lost for each in self._builders):
                        self._stop(InputError(str(error)))  # and not the loss of the node that measures
                    self._queue(request)
                    return
                future.set_result(build)
                if builder.calls >= self._builds_per_process:
                    builder.close()

    def _build(self, builder: Remote, job: Job) -> Build:
        """Runs a job. A builder that was killed from outside is no fault of the candidate, so it gets a second try."""
        method, *arguments = ("packed", *job) if builder.host.is_remote else job
        for _attempt in range(2):
            try:
                build: Build = builder.call(method, *arguments, timeout=self._timeout)
            except LostError as lost:
                failure = Build(None, f"while compiling: {lost}", timed_out=lost.timed_out)
                if lost.timed_out:
                    break
                continue
            if build.library is None:
                builder.host.require_alive()  # its compiler may have been the first to go
            return build
        return failure

"""Building in parallel, while the coordinator does other things."""

import queue
from collections.abc import Sequence
from typing import Generic, Self, TypeVar

from autotune.errors import InputError
from autotune.measure.build.result import Build
from autotune.workers.outcomes import Outcomes
from autotune.workers.remote import Host, LostError, NodeLostError, Remote

BUILDS_PER_PROCESS = 100  # load_inline also loads each library into its caller

Job = tuple[str, ...]  # a method of Builder, and its arguments
Ticket = TypeVar("Ticket")


class BuildPool(Generic[Ticket]):
    """Builder processes, each tended by one of joblib's threads. Results come in the order they finish."""

    def __init__(self, hosts: Sequence[Host], *, timeout: float, builds_per_process: int) -> None:
        """`hosts` has an entry for each build at a time."""
        import joblib  # slow to import, and neither the fork server nor a command that only reads needs it

        self.jobs = len(hosts)
        self._timeout, self._builds_per_process = timeout, builds_per_process
        self._builders = [Remote(host, "autotune.measure.build.builder:Builder") for host in hosts]
        self._closed = False
        self._waiting: queue.SimpleQueue[tuple[Ticket, Job] | None] = queue.SimpleQueue()
        self._done = Outcomes[tuple[Ticket, Build]]()
        # With one job joblib would run it in our own thread.
        parallel = joblib.Parallel(max(2, self.jobs), backend="threading", return_as="generator")
        self._threads = parallel(joblib.delayed(self._tend)(builder) for builder in self._builders)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        for builder in self._builders:
            self._waiting.put(None)
            builder.dismiss()
        list(self._threads)

    def submit(self, ticket: Ticket, job: Job) -> None:
        self._waiting.put((ticket, job))

    def next_done(self, timeout: float | None = None) -> tuple[Ticket, Build] | None:
        return self._done.take(timeout)

    def _tend(self, builder: Remote) -> None:
        try:
            while (job := self._waiting.get()) and not self._closed:
                try:
                    self._done.put((job[0], self._build(builder, job[1])))
                except NodeLostError as lost:
                    self._waiting.put(job)
                    if all(each.host.is_lost for each in self._builders):
                        raise InputError(str(lost)) from None  # and not the loss of the node that measures
                    return
                if builder.calls >= self._builds_per_process:
                    builder.close()
        except Exception as error:
            self._done.put(error)
        finally:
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

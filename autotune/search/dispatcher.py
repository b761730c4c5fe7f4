"""Measuring what has been built: on one device in the caller's thread, or on several in a thread each."""

import threading
from collections.abc import Callable, Iterator, Sequence
from queue import Empty, SimpleQueue
from typing import Generic, Self, TypeVar

from autotune.workers.device_pool import DeviceWorker
from autotune.workers.remote import NodeLostError

POLL_SECONDS = 0.05

Task = TypeVar("Task")
Result = TypeVar("Result")


class Dispatcher(Generic[Task, Result]):
    """Gives each task to the next worker that is free. What a lost node was working on goes to another."""

    def __init__(
        self, workers: Sequence[DeviceWorker], tasks: SimpleQueue[Task], work: Callable[[DeviceWorker, Task], Result]
    ) -> None:
        self._workers, self._tasks, self._work = workers, tasks, work
        self._done, self._stopping = SimpleQueue[Result | Exception](), False
        threaded = workers if len(workers) > 1 else ()
        self._threads = {each: threading.Thread(target=self._serve, args=[each], daemon=True) for each in threaded}

    def __enter__(self) -> Self:
        for thread in self._threads.values():
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping = True
        busy = [each.process for each, thread in self._threads.items() if thread.is_alive()]
        for process in busy:
            process.dismiss()
        self._join()
        for process in busy:
            process.renew()

    def next_done(self, timeout: float | None) -> Result | None:
        if self._threads:
            return self._result(timeout)
        task = _taken(self._tasks, timeout)
        return None if task is None else self._work(self._workers[0], task)

    def rest(self) -> Iterator[Result]:
        """Starts no more tasks, and waits for those that are on the devices."""
        self._join()
        while result := self._result(0):
            yield result

    def _result(self, timeout: float | None) -> Result | None:
        """A thread's next result. Its error is raised where that would have been taken."""
        if isinstance(outcome := _taken(self._done, timeout), Exception):
            raise outcome
        return outcome

    def _join(self) -> None:
        self._stopping = True
        for thread in self._threads.values():
            thread.join()

    def _serve(self, worker: DeviceWorker) -> None:
        try:
            while not self._stopping:
                if task := _taken(self._tasks, POLL_SECONDS):
                    try:
                        self._done.put(self._work(worker, task))
                    except NodeLostError:
                        self._tasks.put(task)
                        if all(each.is_lost for each in self._workers):
                            raise
                        return
        except Exception as error:
            self._done.put(error)


def _taken(queue: SimpleQueue[Task], timeout: float | None) -> Task | None:
    try:
        return queue.get(timeout=timeout)
    except Empty:
        return None

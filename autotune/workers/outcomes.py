"""Handing results from threads to the one that waits for them."""

import queue
from typing import Generic, TypeVar

Result = TypeVar("Result")


class Outcomes(Generic[Result]):
    """Results in the order they finish. A thread's error is raised where its result would have been taken."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Result | Exception] = queue.SimpleQueue()

    def put(self, outcome: Result | Exception) -> None:
        self._queue.put(outcome)

    def take(self, timeout: float | None) -> Result | None:
        try:
            outcome = self._queue.get(timeout=timeout)
        except queue.Empty:
            return None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

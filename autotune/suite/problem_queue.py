"""The problems that wait for a device."""

import itertools
import math
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from autotune.suite.planner_pool import Planned
from autotune.suite.problems import SuiteProblem
from autotune.suite.row import Demand

AHEAD = 3  # problems whose candidates are built while the device works on another


@dataclass(frozen=True, eq=False)
class Task:
    problem: SuiteProblem
    demand: Demand
    planned: Future[Planned]


class ProblemQueue:
    """Hands planned problems to devices. It stays open while any holds one, which a lost node would give back."""

    def __init__(self, tasks: Sequence[Task], devices: int) -> None:
        self._waiting, self._unfinished, self._devices = list(tasks), len(tasks), devices
        self._changed = threading.Condition()
        self.priorities = itertools.count()  # of the problems' builds, in the order in which devices take them
        for task in tasks:
            task.planned.add_done_callback(lambda _: self._notify())

    @property
    def is_open(self) -> bool:
        return self._unfinished > 0

    def take(self, holding: int, timeout: float) -> Task | None:
        """The next problem for a device that holds so many already. Only one that holds none waits."""
        with self._changed:
            if not holding:
                self._changed.wait_for(
                    lambda: self._planned() or not self.is_open, None if math.isinf(timeout) else timeout
                )
            # Near the end, what one device took ahead would leave the others idle.
            has_room = holding <= AHEAD and len(self._waiting) > (self._devices - 1) * holding
            if task := self._planned() if has_room and self.is_open else None:
                self._waiting.remove(task)
            return task

    def give_back(self, tasks: Iterable[Task]) -> None:
        """Takes back the problems of a device that is lost."""
        with self._changed:
            self._waiting[:0], self._devices = tasks, self._devices - 1
            self._changed.notify_all()

    def finish(self) -> None:
        with self._changed:
            self._unfinished -= 1
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._unfinished = 0
            self._changed.notify_all()

    def _planned(self) -> Task | None:
        """The first problem whose plan is ready, so that one that is slow to plan holds up no other."""
        return next((task for task in self._waiting if task.planned.done()), None)

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

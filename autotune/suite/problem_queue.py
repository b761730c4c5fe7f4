"""The problems that wait for a device."""

import itertools
import math
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from autotune.suite.planner_pool import Scouted
from autotune.suite.problems import SuiteProblem
from autotune.suite.row import Demand

AHEAD = 3  # problems whose candidates are built while the device works on another


@dataclass(frozen=True, eq=False)
class Case:
    entrant: SuiteProblem
    demand: Demand
    plan: Future[Scouted]


class ProblemQueue:
    """It stays open while any device holds a problem, which a lost node would give back."""

    def __init__(self, cases: Sequence[Case], devices: int) -> None:
        self._waiting, self._unfinished, self._devices = list(cases), len(cases), devices
        self._changed = threading.Condition()
        self.turns = itertools.count()  # the order in which builds go
        for case in cases:
            case.plan.add_done_callback(lambda _: self._notify())

    @property
    def is_open(self) -> bool:
        return self._unfinished > 0

    def take(self, holding: int, timeout: float) -> Case | None:
        """For a device that holds so many already. Only one that holds none waits."""
        with self._changed:
            if not holding:
                self._changed.wait_for(
                    lambda: self._planned() or not self.is_open, None if math.isinf(timeout) else timeout
                )
            # Near the end, what one device took ahead would leave the others idle.
            has_room = holding <= AHEAD and len(self._waiting) > (self._devices - 1) * holding
            if case := self._planned() if has_room and self.is_open else None:
                self._waiting.remove(case)
            return case

    def give_back(self, cases: Iterable[Case]) -> None:
        """From a device that is lost."""
        with self._changed:
            self._waiting[:0], self._devices = cases, self._devices - 1
            self._changed.notify_all()

    def finish(self) -> None:
        with self._changed:
            self._unfinished -= 1
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._unfinished = 0
            self._changed.notify_all()

    def _planned(self) -> Case | None:
        """A problem that is slow to plan holds up no other."""
        return next((case for case in self._waiting if case.plan.done()), None)

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

"""The processes of a suite: planners that run ahead, one pool of builders, and a shift on each device."""

import contextlib
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cached_property
from typing import TYPE_CHECKING, Any

from autotune.build.pool import BUILDS_PER_PROCESS, BuildPool
from autotune.fleet import Fleet
from autotune.options import Options
from autotune.process.remote import Nursery
from autotune.rig import open_fleet
from autotune.study.known import Entry
from autotune.suite.builds import SharedBuilds
from autotune.suite.docket import Case, Docket
from autotune.suite.entrants import Entrant
from autotune.suite.folder import Shelf
from autotune.suite.row import Demand
from autotune.suite.scouts import Scouts
from autotune.verdict.referee import CHECK_TRIALS

if TYPE_CHECKING:
    from autotune.suite.shift import OnRow

CORES_PER_PLANNER = 6


class Runner:
    """Starts its processes when they are first needed, and `stack` ends them."""

    def __init__(self, stack: contextlib.ExitStack, options: Options, table: Sequence[Entry]) -> None:
        self._stack, self._options, self._table = stack, options, table

    @cached_property
    def fleet(self) -> Fleet:
        return open_fleet(self._stack, self._nursery, self._options, spare=True)

    def run(self, work: Sequence[tuple[Entrant, Demand]], shelf: Shelf, deadline: float, on_row: "OnRow") -> None:
        """It returns or raises only when no thread is writing, so Ctrl-C leaves nothing half done."""
        options = self._options
        fleet = self.fleet.with_compiler()  # a machine without one is an error, and not a failure of every problem
        docket = Docket(self._start_planning(work), len(fleet.stations))
        pool: BuildPool[Any] = BuildPool(
            fleet.builders, timeout=options.build_timeout, builds_per_process=BUILDS_PER_PROCESS
        )
        builds = self._stack.enter_context(SharedBuilds(self._stack.enter_context(pool)))
        from autotune.suite.shift import Shared, Shift  # Optuna is slow to import, and the planners are busy meanwhile

        shared = Shared(options, self._table, fleet, builds, docket, shelf, on_row, threading.Lock())
        shifts = [Shift(station, shared) for station in fleet.stations]
        if len(shifts) == 1:
            shifts[0].run(deadline)
            return
        with ThreadPoolExecutor(len(shifts)) as threads:
            try:
                for ended in as_completed([threads.submit(shift.run, deadline) for shift in shifts]):
                    ended.result()
            finally:
                docket.close()
                builds.stop()
                for station in fleet.stations:
                    station.worker.dismiss()

    def _start_planning(self, work: Sequence[tuple[Entrant, Demand]]) -> list[Case]:
        cores = min(len(self.fleet.builders), os.cpu_count() or 1)  # planners stay on this machine
        count = max(1, min(len(work), cores // CORES_PER_PLANNER))
        timeout = CHECK_TRIALS * self._options.trial_timeout
        scouts = Scouts(self._nursery, count, for_host=not self.fleet.device.is_gpu, timeout=timeout)
        self._stack.enter_context(scouts)
        return [
            Case(entrant, demand, scouts.plan(entrant.problem, is_tidy=entrant.is_tidy))
            for entrant, demand in work
            if entrant.problem
        ]

    @cached_property
    def _nursery(self) -> Nursery:
        return self._stack.enter_context(Nursery())

"""The processes of a suite: planners that run ahead, one pool of builders, and a shift on each device."""

import contextlib
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cached_property
from typing import TYPE_CHECKING, Any

from autotune.measure.build.pool import BUILDS_PER_PROCESS, BuildPool
from autotune.measure.client import CHECK_TRIALS
from autotune.options import Options
from autotune.search.known import Entry
from autotune.search.rig import open_device_pool
from autotune.suite.builds import SharedBuilds
from autotune.suite.planner_pool import PlannerPool
from autotune.suite.problem_queue import Case, ProblemQueue
from autotune.suite.problems import SuiteProblem
from autotune.suite.result_store import ResultStore
from autotune.suite.row import Demand
from autotune.workers.device_pool import DevicePool
from autotune.workers.remote import ForkServer

if TYPE_CHECKING:
    from autotune.suite.device_loop import OnRow

CORES_PER_PLANNER = 6


class Runner:
    """Starts its processes when they are first needed, and `stack` ends them."""

    def __init__(self, stack: contextlib.ExitStack, options: Options, table: Sequence[Entry]) -> None:
        self._stack, self._options, self._table = stack, options, table

    @cached_property
    def device_pool(self) -> DevicePool:
        return open_device_pool(self._stack, self._fork_server, self._options, spare=True)

    def run(
        self, work: Sequence[tuple[SuiteProblem, Demand]], shelf: ResultStore, deadline: float, on_row: "OnRow"
    ) -> None:
        """It returns or raises only when no thread is writing, so Ctrl-C leaves nothing half done."""
        options = self._options
        device_pool = (
            self.device_pool.with_compiler()
        )  # a machine without one is an error, and not a failure of every problem
        docket = ProblemQueue(self._start_planning(work), len(device_pool.stations))
        pool: BuildPool[Any] = BuildPool(
            device_pool.builders, timeout=options.build_timeout, builds_per_process=BUILDS_PER_PROCESS
        )
        builds = self._stack.enter_context(SharedBuilds(self._stack.enter_context(pool)))
        from autotune.suite.device_loop import (  # Optuna is slow to import, and the planners are busy meanwhile
            DeviceLoop,
            Shared,
        )

        shared = Shared(options, self._table, device_pool, builds, docket, shelf, on_row, threading.Lock())
        shifts = [DeviceLoop(station, shared) for station in device_pool.stations]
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
                for station in device_pool.stations:
                    station.worker.dismiss()

    def _start_planning(self, work: Sequence[tuple[SuiteProblem, Demand]]) -> list[Case]:
        cores = min(len(self.device_pool.builders), os.cpu_count() or 1)  # planners stay on this machine
        count = max(1, min(len(work), cores // CORES_PER_PLANNER))
        timeout = CHECK_TRIALS * self._options.trial_timeout
        scouts = PlannerPool(self._fork_server, count, for_host=not self.device_pool.device.is_gpu, timeout=timeout)
        self._stack.enter_context(scouts)
        return [
            Case(entrant, demand, scouts.plan(entrant.problem, is_tidy=entrant.is_tidy))
            for entrant, demand in work
            if entrant.problem
        ]

    @cached_property
    def _fork_server(self) -> ForkServer:
        return self._stack.enter_context(ForkServer())

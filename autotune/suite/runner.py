"""The processes of a suite: planners that run ahead, one pool of builders, and a loop on each device."""

import contextlib
import importlib
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cached_property

from autotune.measure.client import CHECK_TRIALS
from autotune.options import Options
from autotune.search.builds import open_builders
from autotune.search.known import Entry
from autotune.search.problem import open_device_pool
from autotune.suite.device_loop import DeviceLoop, OnRow, Shared
from autotune.suite.planner_pool import PlannerPool
from autotune.suite.problem_queue import ProblemQueue, Task
from autotune.suite.problems import SuiteProblem
from autotune.suite.result_store import ResultStore
from autotune.suite.row import Demand
from autotune.workers.device_pool import DevicePool
from autotune.workers.remote import ForkServer

CORES_PER_PLANNER = 6


class Runner(contextlib.ExitStack):
    """Starts a suite's processes when they are first needed, and ends them when it is closed."""

    def __init__(self, options: Options, table: Sequence[Entry]) -> None:
        super().__init__()
        self._options, self._table = options, table

    @cached_property
    def device_pool(self) -> DevicePool:
        return open_device_pool(self, self._fork_server, self._options, spare=True)

    def run(
        self, work: Sequence[tuple[SuiteProblem, Demand]], results: ResultStore, deadline: float, on_row: OnRow
    ) -> None:
        """Tunes the problems. It returns or raises only when no thread is writing, so Ctrl-C leaves none half done."""
        options = self._options
        pool = self.device_pool.with_compiler()  # a machine without one is an error, and no failure of every problem
        cores = min(len(pool.builders), os.cpu_count() or 1)  # planners stay on this machine
        count, timeout = max(1, min(len(work), cores // CORES_PER_PLANNER)), CHECK_TRIALS * options.trial_timeout
        planners = PlannerPool(self._fork_server, count, for_host=not pool.device.is_gpu, timeout=timeout)
        self.callback(planners.close)
        queue = ProblemQueue([Task(each, demand, planners.plan(each)) for each, demand in work], len(pool.stations))
        builders = self.enter_context(open_builders(pool, options))
        importlib.import_module("autotune.search.store.trials")  # Optuna, while the planners start

        shared = Shared(options, self._table, pool, builders, queue, results, on_row, threading.Lock())
        loops = [DeviceLoop(worker, shared) for worker in pool.stations]
        if len(loops) == 1:
            loops[0].run(deadline)
            return
        with ThreadPoolExecutor(len(loops)) as threads:
            try:
                for ended in as_completed([threads.submit(loop.run, deadline) for loop in loops]):
                    ended.result()
            finally:
                queue.close()
                builders.close()
                for each in pool.stations:
                    each.worker.dismiss()

    @cached_property
    def _fork_server(self) -> ForkServer:
        return self.enter_context(ForkServer())

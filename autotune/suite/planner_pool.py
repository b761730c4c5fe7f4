"""Planning ahead of the device, in a few planners that are kept warm."""

import queue
from concurrent.futures import Future, ThreadPoolExecutor

from autotune.frontend.plan import Plan
from autotune.suite.problems import SuiteProblem
from autotune.workers.calls import call_users_code
from autotune.workers.remote import ForkServer, Remote

Planned = tuple[Plan, list[list[int]]]  # with the shapes of the inputs


class _WarmPlanner(Remote):
    """A planner whose every new process warms up first."""

    def begin(self, method: str, *arguments: object) -> None:
        if not self.calls and method != "warm_up":
            self.call("warm_up")
        super().begin(method, *arguments)


class PlannerPool:
    def __init__(self, fork_server: ForkServer, count: int, *, for_host: bool, timeout: float) -> None:
        self._for_host, self._timeout = for_host, timeout
        self._planners = [_WarmPlanner(fork_server, "autotune.suite.planner:SuitePlanner") for _ in range(count)]
        self._idle: queue.LifoQueue[Remote] = queue.LifoQueue()
        for planner in self._planners:
            self._idle.put(planner)
        self._threads = ThreadPoolExecutor(count)

    def plan(self, problem: SuiteProblem) -> Future[Planned]:
        return self._threads.submit(self._plan, problem)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for planner in self._planners:
            planner.dismiss()
        self._threads.shutdown()
        for planner in self._planners:
            planner.close()

    def _plan(self, problem: SuiteProblem) -> Planned:
        planner = self._idle.get()
        try:
            if not problem.is_tidy:
                planner.close()
            planned: Planned = call_users_code(
                planner, problem.path, "plan_and_shapes", problem.source, self._for_host, timeout=self._timeout
            )
            return planned
        finally:
            if not problem.is_tidy:
                planner.close()
            self._idle.put(planner)

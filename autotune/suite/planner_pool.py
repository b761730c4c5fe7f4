"""Planning ahead of the device, in a few planners that are kept warm."""

import queue
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from autotune.frontend.plan import Plan
from autotune.frontend.problem.source import Problem
from autotune.workers.calls import call_users_code
from autotune.workers.remote import ForkServer, Remote

Scouted = tuple[Plan, list[list[int]]]  # with the shapes of the inputs


class _Planner(Remote):
    """Warms up each new child."""

    def __init__(self, fork_server: ForkServer) -> None:
        super().__init__(fork_server, "autotune.suite.planner:SuitePlanner")

    def begin(self, method: str, *arguments: object) -> None:
        if not self.calls and method != "warm_up":
            self.call("warm_up")
        super().begin(method, *arguments)


class PlannerPool:
    def __init__(self, fork_server: ForkServer, count: int, *, for_host: bool, timeout: float) -> None:
        self._for_host, self._timeout = for_host, timeout
        self._planners = [_Planner(fork_server) for _ in range(count)]
        self._idle: queue.LifoQueue[_Planner] = queue.LifoQueue()
        for planner in self._planners:
            self._idle.put(planner)
        self._threads = ThreadPoolExecutor(count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for planner in self._planners:
            planner.dismiss()
        self._threads.shutdown()
        for planner in self._planners:
            planner.close()

    def plan(self, problem: Problem, *, is_tidy: bool) -> Future[Scouted]:
        return self._threads.submit(self._plan, problem, is_tidy)

    def _plan(self, problem: Problem, is_tidy: bool) -> Scouted:
        planner = self._idle.get()
        try:
            if not is_tidy:
                planner.close()
            scouted: Scouted = call_users_code(
                planner, problem.path, "plan_and_shapes", problem, self._for_host, timeout=self._timeout
            )
            return scouted
        finally:
            if not is_tidy:
                planner.close()
            self._idle.put(planner)

"""Taking problems through one device, while the next ones are planned and built."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.build.pool import BUILDS_PER_PROCESS, BuildPool
from autotune.errors import InputError, NoKernelError, StorageError
from autotune.problem.source import Problem
from autotune.process.remote import LostError, Nursery, Remote
from autotune.rig import Options, Rig
from autotune.study.known import Entry
from autotune.suite.builds import Share, SharedBuilds
from autotune.suite.entrants import Entrant
from autotune.suite.folder import Shelf
from autotune.suite.row import Demand, Row, Status
from autotune.suite.scouts import Scouted, Scouts
from autotune.verdict.referee import CHECK_TRIALS, WORKER, RunawayError, call_users_code
from autotune.verdict.results import Device, Setup

if TYPE_CHECKING:
    from autotune.suite.turn import Turn

AHEAD = 3  # problems whose candidates are built while the device works on another
SPARE_CORES = 2  # beside a GPU, for the worker: a late launch would count as the kernel's time
CORES_PER_PLANNER = 6

OnRow = Callable[[Entrant, Row, str | None], None]  # with the submission


class Runner:
    """Starts its processes when they are first needed, and `stack` ends them."""

    def __init__(self, stack: contextlib.ExitStack, options: Options, table: Sequence[Entry]) -> None:
        self._stack, self._options, self._table = stack, options, table

    @cached_property
    def device(self) -> Device:
        found: Device = self._ask_worker("describe", self._options.device)
        return found

    def run(self, work: Sequence[tuple[Entrant, Demand]], shelf: Shelf, deadline: float, on_row: OnRow) -> None:
        """Only this thread uses the device and writes, so Ctrl-C leaves nothing half done."""
        plans = self._start_planning([entrant for entrant, _ in work])
        from autotune.suite.turn import Turn  # Optuna is slow to import, and the planners are busy meanwhile

        waiting = dict(enumerate(work))
        ready: deque[tuple[Entrant, Turn]] = deque()

        @self._stack.callback
        def close_unfinished() -> None:
            for _, turn in ready:
                turn.close()

        while (waiting or ready) and (left := deadline - time.monotonic()) > 0:
            # A problem that is slow to plan holds up no other.
            planned = next((place for place in waiting if plans[place].done()), None)
            if planned is not None and len(ready) <= AHEAD:
                entrant, demand = waiting.pop(planned)
                row = Row(device=self.device.name, torch=self.device.torch, asked=demand, notes=[*self.device.warnings])
                turn = Turn(row, Share(self._builds, turn=len(work) - len(waiting)), shelf.study(entrant.key))
                with self._on_device(entrant, turn):
                    self._admit(entrant, turn, plans.pop(planned))
                if turn.is_searching:
                    ready.append((entrant, turn))
                    continue
            elif ready:
                entrant, turn = ready.popleft()
                with self._on_device(entrant, turn):
                    turn.tune(deadline)
            else:
                wait(plans.values(), None if math.isinf(left) else left, FIRST_COMPLETED)
                continue
            with contextlib.closing(turn):
                if turn.row.status != Status.PENDING:
                    self._finish(entrant, turn, on_row)

    def _start_planning(self, entrants: Sequence[Entrant]) -> dict[int, Future[Scouted]]:
        _ = self._compiler  # a machine without one is an error, and not a failure of every problem
        count = max(1, min(len(entrants), self._builds.jobs // CORES_PER_PLANNER))
        timeout = CHECK_TRIALS * self._options.trial_timeout
        scouts = Scouts(self._nursery, count, for_host=not self.device.is_gpu, timeout=timeout)
        self._stack.enter_context(scouts)
        return {at: scouts.plan(each.problem, is_tidy=each.is_tidy) for at, each in enumerate(entrants) if each.problem}

    def _admit(self, entrant: Entrant, turn: "Turn", planned: Future[Scouted]) -> None:
        problem, device, options = entrant.problem, self.device, self._options
        assert problem is not None

        def rig(as_run: Problem, shapes: list[list[int]]) -> Rig:
            setup = Setup(as_run, device.spec, options.seed, weights_on_device=True)
            return Rig(problem, options, device, self._compiler, setup, shapes, self._nursery, self._worker)

        # What cannot be traced may still run. Only a plan would have made it small enough for the host.
        if (error := planned.exception()) and device.is_gpu and not isinstance(error, RunawayError):
            with contextlib.suppress(InputError):
                turn.take_baseline(rig(problem, []))
        plan, shapes = planned.result()
        turn.take_baseline(rig(plan.problem, shapes))
        turn.begin(plan, self._table)

    def _finish(self, entrant: Entrant, turn: "Turn", on_row: OnRow) -> None:
        if turn.row.asked.compile and turn.row.eager_ms:
            with self._on_device(entrant, turn, only_compile=True):
                turn.time_compile()
        on_row(entrant, turn.row, turn.submission)

    @contextlib.contextmanager
    def _on_device(self, entrant: Entrant, turn: "Turn", *, only_compile: bool = False) -> Iterator[None]:
        """Whatever goes wrong inside ends up in the row, and the next problem finds the device empty."""
        row, began = turn.row, time.monotonic()
        if not entrant.is_tidy:
            self._worker.close()
        try:
            with turn.step():
                yield
        except StorageError:
            raise
        except NoKernelError as error:
            row.status, row.reason = Status.NOT_COVERED.value, str(error)
        except Exception as error:
            if only_compile:
                row.compile_failure = _reason(error)
            else:
                row.status, row.reason = Status.FAILED.value, _reason(error)
            self._worker.close()
            self._require_sound_machine()
        if not entrant.is_tidy:
            self._worker.close()
        elif self._worker.calls:
            try:
                self._worker.call("release", timeout=CHECK_TRIALS * self._options.trial_timeout)
            except (LostError, RuntimeError):
                self._worker.close()
        row.seconds = round(row.seconds + time.monotonic() - began, 2)

    def _require_sound_machine(self) -> None:
        """A full disk or a lost GPU ends the suite, or it would be stored as the failure of every problem."""
        self._builds.wait_for(lambda: True)
        self._ask_worker("describe", self.device.spec)

    def _ask_worker(self, method: str, *arguments: object) -> Any:
        return call_users_code(self._worker, Path("torch"), method, *arguments)

    @cached_property
    def _nursery(self) -> Nursery:
        return self._stack.enter_context(Nursery())

    @cached_property
    def _worker(self) -> Remote:
        """One for all problems: a CUDA context and cuDNN take seconds to start."""
        return self._stack.enter_context(contextlib.closing(Remote(self._nursery, WORKER)))

    @cached_property
    def _compiler(self) -> str:
        return str(self._ask_worker("compiler", self.device.type))

    @cached_property
    def _builds(self) -> SharedBuilds:
        import joblib  # slow to import

        options = self._options
        jobs = options.jobs or max(1, joblib.cpu_count() - SPARE_CORES * self.device.is_gpu)
        pool: BuildPool[Any] = BuildPool(
            self._nursery, jobs=jobs, timeout=options.build_timeout, builds_per_process=BUILDS_PER_PROCESS
        )
        return self._stack.enter_context(SharedBuilds(self._stack.enter_context(pool)))


def _reason(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    last_line = str(error).strip().rpartition("\n")[2]
    return f"A bug in autotune, which `autotune search` shows in full: {type(error).__name__}: {last_line}"

"""Taking problems through one device, while the next ones are built."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass

from autotune.errors import InputError, NoKernelError, StorageError
from autotune.frontend.problem.source import Problem
from autotune.measure.client import CHECK_TRIALS
from autotune.measure.results import Baseline
from autotune.options import Options
from autotune.search.builds import BuildQueue, Builds
from autotune.search.clients import Clients
from autotune.search.driver import Driver, Stop
from autotune.search.known import Entry
from autotune.search.problem import conditions_of, setup_of
from autotune.search.selection import Selection
from autotune.search.stages import Stages
from autotune.search.store.location import open_study
from autotune.suite.problem_queue import ProblemQueue, Task
from autotune.suite.problems import SuiteProblem
from autotune.suite.result_store import ResultStore
from autotune.suite.row import Row, Status
from autotune.workers.calls import RunawayError, ask_about_machine
from autotune.workers.device_pool import DevicePool, DeviceWorker
from autotune.workers.remote import LostError, NodeLostError

HANGS = 2  # trials, each of which keeps the device for a whole time-out, before a search gives up

OnRow = Callable[[SuiteProblem, Row, str | None], None]  # with the submission


@dataclass(frozen=True)
class Shared:
    """What the loops of all devices share."""

    options: Options
    table: Sequence[Entry]
    device_pool: DevicePool
    builders: BuildQueue
    queue: ProblemQueue
    results: ResultStore
    on_row: OnRow
    writing: threading.Lock  # held to open a study, and to keep a row


class _Held(contextlib.ExitStack):
    """A problem that a device has taken. Closing it closes its study, and drops its builds."""

    builds: Builds
    clients: Clients
    stages: Stages
    driver: Driver | None = None  # once its search has started
    submission: str | None = None

    def __init__(self, task: Task, row: Row) -> None:
        super().__init__()
        self.task, self.row = task, row


class DeviceLoop:
    """One worker serves all of a device's problems: a CUDA context and cuDNN take seconds to start."""

    def __init__(self, worker: DeviceWorker, shared: Shared) -> None:
        self._worker, self._device, self._shared = worker, worker.device, shared
        self._held: list[_Held] = []  # the first is next on the device

    def run(self, deadline: float) -> None:
        queue = self._shared.queue
        try:
            try:
                while queue.is_open and (left := deadline - time.monotonic()) > 0:
                    if task := queue.take(len(self._held), left):
                        self._admit(task)
                    elif self._held:
                        with self._on_device(held := self._held[0]):
                            self._tune(held, deadline)
                        self._finish(held)
            finally:
                for held in self._held:
                    held.close()
        except NodeLostError:
            if all(each.is_lost for each in self._shared.device_pool.stations):
                raise
            queue.give_back([held.task for held in self._held])  # their finished trials are in their studies

    def _admit(self, task: Task) -> None:
        """Takes a problem's baseline, and starts its builds."""
        shared, device, problem = self._shared, self._device, task.problem.source
        assert problem is not None
        row = Row(device=device.name, torch=device.torch, asked=task.demand, notes=[*device.warnings])
        self._held.append(held := _Held(task, row))
        held.builds = Builds(shared.builders, priority := next(shared.queue.priorities))
        held.callback(shared.builders.cancel, priority)
        with self._on_device(held):
            # What cannot be traced may still run. Only a plan would have made it small enough for the host.
            if (error := task.planned.exception()) and device.is_gpu and not isinstance(error, RunawayError):
                with contextlib.suppress(InputError):
                    self._baseline(held, problem)
            plan, shapes = task.planned.result()
            arithmetic = self._baseline(held, plan.problem).arithmetic
            conditions = conditions_of(problem, plan.problem, shapes, shared.device_pool)
            stages = held.stages = Stages(str(problem.path), plan, device, shared.options, conditions, arithmetic)
            with shared.writing:
                storage = held.enter_context(open_study(shared.results.study(task.problem.key), writing=True))
                driver = Driver(stages, held.clients, storage)
                driver.start(held.builds, task.demand.trials, shared.table)
            for of_other_mode in stages.program({}).kernels:
                held.builds.start(stages.job_of(of_other_mode))
            held.driver = driver
        if held.driver is None:
            self._finish(held)

    def _baseline(self, held: _Held, as_run: Problem) -> Baseline:
        options = self._shared.options
        held.clients = Clients([self._worker], setup_of(as_run, self._device, options, in_suite=True), options)
        baseline = held.clients.first.baseline()
        held.row.constant_output = baseline.is_constant
        if self._device.is_gpu:
            held.row.note_baseline(baseline)
        return baseline

    def _tune(self, held: _Held, deadline: float) -> None:
        """Searches, and fills in the row. At the deadline it stays pending, and the trials so far are in the study."""
        row, driver, key = held.row, held.driver, held.task.problem.key
        assert driver is not None
        try:
            row.stopped = driver.search(deadline, hangs=HANGS).value
        finally:
            row.trials = len(driver.run.trials)
        if row.stopped == Stop.TIMEOUT:
            return
        if row.stopped == Stop.HANGING:
            row.notes.append(f"Its search was given up after {HANGS} trials had hung.")
        # The study's winner may carry an older runtime, so it stands only where it is the row's present submission.
        stored, present = driver.run.winner, self._shared.results.present_submission(key)
        winner = driver.winner(held.builds, afresh=not (stored and present and stored.submission == present))
        row.note_winner(driver.run, held.stages)
        held.submission = winner.submission

    def _time_compile(self, held: _Held) -> None:
        """Times torch.compile. All the row's times are taken again beside it, so that they compare."""
        if held.driver and held.submission:
            result = Selection(held.stages, held.driver.run, held.clients, held.builds).against_compile()
            held.row.note_times(result, on_gpu=True)
            held.row.compile_ms = result.compile_ms
        else:
            held.row.eager_ms, held.row.compile_ms = held.clients.first.eager_and_compiled()

    def _finish(self, held: _Held) -> None:
        if held.row.status != Status.PENDING:
            if held.row.asked.compile and held.row.eager_ms:
                with self._on_device(held, only_compile=True):
                    self._time_compile(held)
            with self._shared.writing:
                self._shared.on_row(held.task.problem, held.row, held.submission)
        self._held.remove(held)
        held.close()
        self._shared.queue.finish()

    @contextlib.contextmanager
    def _on_device(self, held: _Held, *, only_compile: bool = False) -> Iterator[None]:
        """Puts whatever goes wrong inside into the row, and leaves the device empty for the next problem."""
        row, process, is_tidy, began = held.row, self._worker.worker, held.task.problem.is_tidy, time.monotonic()
        if not is_tidy:
            process.close()
        try:
            with contextlib.ExitStack() as on_error:
                on_error.push(held)  # its study puts an error into its own words, if it is the cause
                yield
                on_error.pop_all()
        except (StorageError, NodeLostError, CancelledError):
            raise
        except NoKernelError as error:
            row.status, row.reason = Status.NOT_COVERED.value, str(error)
        except Exception as error:
            if only_compile:
                row.compile_failure = _reason(error)
            else:
                row.status, row.reason = Status.FAILED.value, _reason(error)
            process.close()
            # A full disk or a lost GPU ends the suite, or it would be stored as the failure of every problem.
            self._shared.builders.require_working()
            ask_about_machine(process, "describe", self._device.spec)
        if not is_tidy:
            process.close()
        elif process.calls:
            try:
                process.call("release", timeout=CHECK_TRIALS * self._shared.options.trial_timeout)
            except (LostError, RuntimeError):
                process.close()
        row.seconds = round(row.seconds + time.monotonic() - began, 2)


def _reason(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    last_line = str(error).strip().rpartition("\n")[2]
    return f"A bug in autotune, which `autotune search` shows in full: {type(error).__name__}: {last_line}"

"""Taking a suite's problems through the devices, while the next ones are planned and built."""

import contextlib
import importlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from functools import cached_property

from autotune.errors import InputError, NoKernelError, StorageError
from autotune.frontend.problem.source import Problem
from autotune.measure.client import CHECK_TRIALS
from autotune.measure.results import Baseline
from autotune.options import Options
from autotune.search.builds import Builds, open_builders
from autotune.search.clients import Clients
from autotune.search.driver import Driver, Stop
from autotune.search.known import table_of
from autotune.search.problem import conditions_of, open_device_pool, setup_of
from autotune.search.problem_stages import ProblemStages
from autotune.search.store.location import open_study
from autotune.suite.planner_pool import PlannerPool
from autotune.suite.problem_queue import ProblemQueue, Task
from autotune.suite.problems import SuiteProblem
from autotune.suite.result_store import ResultStore
from autotune.suite.row import Demand, Row, Status
from autotune.workers.calls import RunawayError, ask_about_machine
from autotune.workers.device_pool import DevicePool, DeviceWorker
from autotune.workers.remote import ForkServer, LostError, NodeLostError

CORES_PER_PLANNER = 6
HANGS = 2  # trials, each of which keeps the device for a whole time-out, before a search gives up

OnRow = Callable[[SuiteProblem, Row, str | None], None]  # with the submission


class Runner(contextlib.ExitStack):
    """Starts a suite's processes when they are first needed, and ends them when it is closed."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options, self.table = options, table_of(options)
        self.writing = threading.Lock()  # held to open a study, and to keep a row

    @cached_property
    def device_pool(self) -> DevicePool:
        return open_device_pool(self, self._fork_server, self.options, spare=True)

    def run(
        self, work: Sequence[tuple[SuiteProblem, Demand]], results: ResultStore, deadline: float, on_row: OnRow
    ) -> None:
        """Tunes the problems. It returns or raises only when no thread is writing, so Ctrl-C leaves none half done."""
        self.results, self.on_row = results, on_row
        pool = self.device_pool = self.device_pool.with_compiler()  # or every problem would fail for lack of one
        cores = min(len(pool.builders), os.cpu_count() or 1)  # planners stay on this machine
        count, timeout = max(1, min(len(work), cores // CORES_PER_PLANNER)), CHECK_TRIALS * self.options.trial_timeout
        planners = PlannerPool(self._fork_server, count, for_host=not pool.device.is_gpu, timeout=timeout)
        self.callback(planners.close)
        tasks = [Task(problem, demand, planners.plan(problem)) for problem, demand in work]
        self.queue = ProblemQueue(tasks, len(pool.workers))
        self.builders = self.enter_context(open_builders(pool, self.options))
        importlib.import_module("autotune.search.store.trials")  # Optuna, while the planners start

        loops = [_DeviceLoop(worker, self) for worker in pool.workers]
        if len(loops) == 1:
            loops[0].run(deadline)
            return
        with ThreadPoolExecutor(len(loops)) as threads:
            try:
                for ended in as_completed([threads.submit(loop.run, deadline) for loop in loops]):
                    ended.result()
            finally:
                self.queue.close()
                self.builders.close()
                for each in pool.workers:
                    each.process.dismiss()

    @cached_property
    def _fork_server(self) -> ForkServer:
        return self.enter_context(ForkServer())


class _Held(contextlib.ExitStack):
    """A problem that a device has taken. Closing it closes its study, and drops its builds."""

    builds: Builds
    clients: Clients
    stages: ProblemStages
    driver: Driver | None = None  # once its search has started
    submission: str | None = None

    def __init__(self, task: Task, row: Row) -> None:
        super().__init__()
        self.task, self.row = task, row


class _DeviceLoop:
    """One worker serves all of a device's problems: a CUDA context and cuDNN take seconds to start."""

    def __init__(self, worker: DeviceWorker, runner: Runner) -> None:
        self._worker, self._device, self._runner = worker, worker.device, runner
        self._held: list[_Held] = []  # the first is next on the device

    def run(self, deadline: float) -> None:
        queue = self._runner.queue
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
            if all(each.is_lost for each in self._runner.device_pool.workers):
                raise
            queue.give_back([held.task for held in self._held])  # their finished trials are in their studies

    def _admit(self, task: Task) -> None:
        """Takes a problem's baseline, and starts its builds."""
        runner, device, problem = self._runner, self._device, task.problem.source
        assert problem is not None
        row = Row(device=device.name, torch=device.torch, asked=task.demand, notes=[*device.warnings])
        self._held.append(held := _Held(task, row))
        held.builds = Builds(runner.builders, priority := next(runner.queue.priorities))
        held.callback(runner.builders.cancel, priority)
        with self._on_device(held):
            # What cannot be traced may still run. Only a plan would have made it small enough for the host.
            if (error := task.planned.exception()) and device.is_gpu and not isinstance(error, RunawayError):
                with contextlib.suppress(InputError):
                    self._baseline(held, problem)
            plan, shapes = task.planned.result()
            arithmetic = self._baseline(held, plan.problem).arithmetic
            conditions = conditions_of(problem, plan.problem, shapes, runner.device_pool)
            stages = ProblemStages(str(problem.path), plan, device, runner.options, conditions, arithmetic)
            held.stages = stages
            with runner.writing:
                storage = held.enter_context(open_study(runner.results.study(task.problem.key), writing=True))
                driver = Driver(stages, held.clients, storage)
            trials = task.demand.trials + task.demand.each_stage * len(stages.spaces)
            if len(stages.spaces) > trials:  # or no build could start before its turn on the device
                driver.profile()
            with runner.writing:
                driver.start(held.builds, trials, runner.table)
            for job in stages.untuned_jobs():
                held.builds.start(job)
            held.driver = driver
        if held.driver is None:
            self._finish(held)

    def _baseline(self, held: _Held, as_run: Problem) -> Baseline:
        options = self._runner.options
        held.clients = Clients([self._worker], setup_of(as_run, self._device, options, in_suite=True), options)
        baseline = held.clients.first.baseline()
        held.row.constant_output = baseline.is_constant
        if self._device.is_gpu:
            held.row.note_baseline(baseline)
            held.row.tf32_share = baseline.tf32_share
        return baseline

    def _tune(self, held: _Held, deadline: float) -> None:
        """Searches, and fills in the row. At the deadline it stays pending, and the trials so far are in the study."""
        row, driver = held.row, held.driver
        assert driver is not None
        try:
            row.stopped = driver.search(deadline, hangs=HANGS).value
        finally:
            row.trials = len(driver.run.trials)
        if row.stopped == Stop.TIMEOUT:
            return
        if row.stopped == Stop.HANGING:
            row.notes.append(f"Its search was given up after {HANGS} trials had hung.")
        driver.select(held.builds)  # anew, since a stored winner may carry an older runtime and older times
        held.submission = row.note_winner(driver.run, held.stages)

    def _time_compile(self, held: _Held) -> None:
        """Times torch.compile. All the row's times are taken again beside it, so that they compare."""
        if held.driver and held.submission:
            choice = {trial.stage: trial for trial in held.driver.run.winning_trials()}
            result, *_ = held.stages.gate(
                held.clients.first, held.builds, choice, whole_gate=False, against_compile=True
            )
            if not result.verdict.passed:
                raise InputError(result.verdict.detail)
            held.row.note_times(result, on_gpu=True)
            held.row.compile_ms = result.compile_ms
        else:
            held.row.eager_ms, held.row.compile_ms = held.clients.first.eager_and_compiled()

    def _finish(self, held: _Held) -> None:
        if held.row.status != Status.PENDING:
            if held.row.asked.compile and held.row.eager_ms:
                with self._on_device(held, only_compile=True):
                    self._time_compile(held)
            with self._runner.writing:
                self._runner.on_row(held.task.problem, held.row, held.submission)
        self._held.remove(held)
        held.close()
        self._runner.queue.finish()

    @contextlib.contextmanager
    def _on_device(self, held: _Held, *, only_compile: bool = False) -> Iterator[None]:
        """Puts whatever goes wrong inside into the row, and leaves the device empty for the next problem."""
        row, process, is_tidy, began = held.row, self._worker.process, held.task.problem.is_tidy, time.monotonic()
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
            self._runner.builders.require_working()
            ask_about_machine(process, "describe", self._device.spec)
        if not is_tidy:
            process.close()
        elif process.calls:
            try:
                process.call("release", timeout=CHECK_TRIALS * self._runner.options.trial_timeout)
            except (LostError, RuntimeError):
                process.close()
        row.seconds = round(row.seconds + time.monotonic() - began, 2)


def _reason(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    last_line = str(error).strip().rpartition("\n")[2]
    return f"A bug in autotune, which `autotune search` shows in full: {type(error).__name__}: {last_line}"

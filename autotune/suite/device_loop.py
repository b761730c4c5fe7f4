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
from autotune.options import Options
from autotune.search.known import Entry
from autotune.search.rig import Rig, setup_of
from autotune.suite.builds import Share, SharedBuilds
from autotune.suite.problem_queue import Case, ProblemQueue
from autotune.suite.problem_run import ProblemRun
from autotune.suite.problems import SuiteProblem
from autotune.suite.result_store import ResultStore
from autotune.suite.row import Row, Status
from autotune.workers.calls import RunawayError, ask_about_machine
from autotune.workers.device_pool import DevicePool, DeviceWorker
from autotune.workers.remote import LostError, NodeLostError

OnRow = Callable[[SuiteProblem, Row, str | None], None]  # with the submission


@dataclass(frozen=True)
class Shared:
    """By the shifts of all devices."""

    options: Options
    table: Sequence[Entry]
    device_pool: DevicePool
    builds: SharedBuilds
    docket: ProblemQueue
    shelf: ResultStore
    on_row: OnRow
    writing: threading.Lock  # held to open a study, and to keep a row


class DeviceLoop:
    """One worker serves all its problems: a CUDA context and cuDNN take seconds to start."""

    def __init__(self, station: DeviceWorker, shared: Shared) -> None:
        self._station, self._worker, self._shared = station, station.worker, shared
        self._held: dict[Case, ProblemRun] = {}  # the first is next on the device

    def run(self, deadline: float) -> None:
        docket = self._shared.docket
        try:
            try:
                while docket.is_open and (left := deadline - time.monotonic()) > 0:
                    if case := docket.take(len(self._held), left):
                        self._admit(case)
                    elif self._held:
                        self._tune(next(iter(self._held)), deadline)
            finally:
                for turn in self._held.values():
                    turn.close()
        except NodeLostError:
            if all(station.is_lost for station in self._shared.device_pool.stations):
                raise
            docket.give_back(self._held)  # their finished trials are in their studies

    def _admit(self, case: Case) -> None:
        shared, device, problem = self._shared, self._station.device, case.entrant.problem
        assert problem is not None
        row = Row(device=device.name, torch=device.torch, asked=case.demand, notes=[*device.warnings])
        share = Share(shared.builds, turn=next(shared.docket.turns))
        turn = self._held[case] = ProblemRun(row, share, shared.shelf.study(case.entrant.key))

        def rig(as_run: Problem, shapes: list[list[int]]) -> Rig:
            setup = setup_of(as_run, device, shared.options, in_suite=True)
            return Rig(problem, shared.options, shared.device_pool, [self._station], setup, shapes)

        with self._on_device(case.entrant, turn):
            # What cannot be traced may still run. Only a plan would have made it small enough for the host.
            if (error := case.plan.exception()) and device.is_gpu and not isinstance(error, RunawayError):
                with contextlib.suppress(InputError):
                    turn.take_baseline(rig(problem, []))
            plan, shapes = case.plan.result()
            turn.take_baseline(rig(plan.problem, shapes))
            with shared.writing:
                turn.begin(plan, shared.table)
        if not turn.is_searching:
            self._finish(case)

    def _tune(self, case: Case, deadline: float) -> None:
        with self._on_device(case.entrant, turn := self._held[case]):
            turn.tune(deadline, self._shared.shelf.present_submission(case.entrant.key))
        self._finish(case)

    def _finish(self, case: Case) -> None:
        turn = self._held[case]
        if turn.row.status != Status.PENDING:
            if turn.row.asked.compile and turn.row.eager_ms:
                with self._on_device(case.entrant, turn, only_compile=True):
                    turn.time_compile()
            with self._shared.writing:
                self._shared.on_row(case.entrant, turn.row, turn.submission)
        self._held.pop(case).close()
        self._shared.docket.finish()

    @contextlib.contextmanager
    def _on_device(self, entrant: SuiteProblem, turn: ProblemRun, *, only_compile: bool = False) -> Iterator[None]:
        """Whatever goes wrong inside ends up in the row, and the next problem finds the device empty."""
        row, began = turn.row, time.monotonic()
        if not entrant.is_tidy:
            self._worker.close()
        try:
            with turn.step():
                yield
        except (StorageError, NodeLostError, CancelledError):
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
                self._worker.call("release", timeout=CHECK_TRIALS * self._shared.options.trial_timeout)
            except (LostError, RuntimeError):
                self._worker.close()
        row.seconds = round(row.seconds + time.monotonic() - began, 2)

    def _require_sound_machine(self) -> None:
        """A full disk or a lost GPU ends the suite, or it would be stored as the failure of every problem."""
        self._shared.builds.wait_for(lambda: True)
        ask_about_machine(self._worker, "describe", self._station.device.spec)


def _reason(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    last_line = str(error).strip().rpartition("\n")[2]
    return f"A bug in autotune, which `autotune search` shows in full: {type(error).__name__}: {last_line}"

"""Tuning a segment. The user's process is the coordinator. Until it is gated, a kernel runs only in a worker."""

import contextlib
import functools
import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import joblib
import optuna
import torch
from torch.utils.serialization import config as serialization

from autotune.backend import ready
from autotune.backend.inheritance import inherited_configs
from autotune.backend.ready import Key, Ready
from autotune.backend.settings import Budget, Settings
from autotune.backend.storing import keep_program
from autotune.codegen.live_problem import problem_of
from autotune.errors import InputError, NoKernelError
from autotune.frontend.live.plan import LiveGraph, LivePlan, target_of
from autotune.frontend.precision import products_use_tf32
from autotune.frontend.problem.source import Problem
from autotune.ir.graph import values_in
from autotune.measure.build.cache import private_folder, writing_to_cache
from autotune.options import Options
from autotune.report import summaries
from autotune.report.progress import live_progress, print_summary
from autotune.report.terminal import console, say
from autotune.runtime.layouts import copy_with_strides
from autotune.search import known
from autotune.search.builds import Builds, open_builders
from autotune.search.clients import Clients
from autotune.search.driver import Driver
from autotune.search.live import LiveStages
from autotune.search.own_kernels import require_own_kernels
from autotune.search.problem import conditions_of, setup_of
from autotune.search.store.file import open_study
from autotune.search.store.programs import StoredStep, holds_programs, store_step
from autotune.search.store.rows import Storage
from autotune.workers.calls import ask_about_machine
from autotune.workers.device_pool import DevicePool, DeviceWorker, cores_for_builds
from autotune.workers.remote import ForkServer, Remote

WORKER = "autotune.measure.live:LiveWorker"
TRIALS_AT_A_NEW_SIZE = 3
RESERVE = 0.25  # of the time that is left: further trials leave it to the first trials of later graphs


def tune(live: LiveGraph, arguments: Sequence[Any], budget: Budget, key: Key) -> Ready:
    """The best program that the budget allows. Raises NoKernelError where the graph cannot run in a worker."""
    settings, fork_server = budget.settings, _fork_server()
    try:
        plan = LivePlan.of(live, target_of(live.device))
    except InputError:  # a mistake in a user's template
        raise
    except Exception as error:
        raise NoKernelError(f"Planning it failed with {error!r}.") from error
    if not plan.stages:
        return Ready(None, {})
    if live.device.type == "cuda":
        torch.cuda.empty_cache()
    with contextlib.ExitStack() as stack:
        storage = stack.enter_context(_study(settings.study, [live.device]))
        if found := ready.find(key, settings.study):  # another process has just tuned it
            return found
        began = (watch := _Stopwatch()).began
        stack.callback(lambda: setattr(budget, "seconds", budget.seconds - (time.monotonic() - began)))
        process = stack.enter_context(contextlib.closing(Remote(fork_server, WORKER)))
        saved = _saved(arguments, stack.enter_context(private_folder()))
        worker = DeviceWorker(ask_about_machine(process, "describe", str(live.device)), process)
        pool = DevicePool([worker], [fork_server] * cores_for_builds(joblib.cpu_count(), [worker]), []).with_compiler()
        search = _Search(plan, problem_of(live, saved), pool, settings, watch)
        found, is_final = search.run(storage, began + budget.seconds)
        keep_program(storage, plan, key.graph, found, pool.device, settings, is_final=is_final)
        if is_final:
            ready.keep(key, settings.study, found)
        return found


def keep_verdict(model: str, key: Key, miss: str, study: Path, devices: Iterable[torch.device]) -> None:
    """Keeps how a training step's rewrites differ from autograd, for later processes and for bundles."""
    with _study(study, devices) as storage:
        store_step(storage, StoredStep(model, key.graph, miss))
        ready.keep_verdict(key, study, miss)


@contextlib.contextmanager
def _study(path: Path, devices: Iterable[torch.device]) -> Iterator[Storage]:
    for device in (each for each in devices if each.type == "cuda"):
        # Before the study's lock: a collective that is under way may need a rank that is about to wait for it.
        torch.cuda.synchronize(device)
    with contextlib.ExitStack() as stack:
        stack.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        stack.enter_context(private_folder())  # so that a cache which cannot be written is not blamed on its study
        storage = stack.enter_context(open_study(path, writing=True, waiting=_say_waiting))
        if not holds_programs(storage):
            ready.forget(path)
        yield storage


class _Stopwatch:
    def __init__(self) -> None:
        self.began = self._latest = time.monotonic()
        self._laps: list[str] = []

    def lap(self, name: str) -> None:
        before, self._latest = self._latest, time.monotonic()
        self._laps.append(f"{self._latest - before:.0f} s {name}")

    def __str__(self) -> str:
        return f"Tuning took {self._latest - self.began:.0f} s: {', '.join(self._laps)}."


class _Search:
    def __init__(
        self, plan: LivePlan, problem: Problem, pool: DevicePool, settings: Settings, watch: _Stopwatch
    ) -> None:
        self._plan, self._pool, self._settings, self._watch = plan, pool, settings, watch
        deterministic = torch.are_deterministic_algorithms_enabled()
        self._options = Options(gate=settings.gate, tf32=products_use_tf32(), deterministic=deterministic)
        setup = setup_of(replace(problem, tf32=self._options.tf32), pool.device, self._options)
        self._setup = replace(setup, in_series=pool.device.is_gpu)
        self._clients = Clients(pool.workers, self._setup, self._options)

    def run(self, storage: Storage, deadline: float) -> tuple[Ready, bool]:
        """The winner, and whether a later process should take it as it is, and not search on."""
        with self._builders() as builds:
            subject = self._subject()
            driver = Driver(subject, self._clients, storage)
            is_final = self._try(driver, subject, builds, storage, deadline)
            self._watch.lap("building and measuring")
        with self._builders() as builds:  # anew, since a timeout leaves the others busy
            if not driver.has_winner():
                driver.select(builds)
                self._try_pytorch_alone(driver, subject, builds)
            winner = driver.run.winner
            assert winner
            built = subject.built(builds, winner.kernels)
        self._watch.lap("selecting and gating")
        require_own_kernels(driver.run, subject.own_stages)
        print_summary(driver.run, self._settings.study)
        say(console(stderr=True), f"  {self._watch}")
        libraries = {name: str(build.library) for name, build in built.items()}
        replayed = bool(winner.result and winner.result.replayed)
        return Ready(winner.submission, libraries, replayed, winner.kernels), is_final

    def _subject(self) -> LiveStages:
        plan, pool, graph = self._plan, self._pool, self._plan.tuned.graph
        shapes = [list(map(graph.largest, value.shape)) for value in values_in(graph.inputs)]
        conditions = conditions_of(self._setup.problem, self._setup.problem, shapes, pool)
        conditions |= {"live": plan.live.model, "problem": problem_of(plan.live, Path()).digest}
        conditions |= {} if self._settings.library else {"library": False}
        may_round = pool.device.is_gpu and any(it.layer and it.dtype == "float32" for it in plan.stages.values())
        arithmetic = self._clients.first.survey() if may_round else {}
        subject = LiveStages(plan.live.name, plan, pool.device, self._options, conditions, arithmetic)
        subject.pytorch_competes = self._settings.library
        return subject

    def _try(self, driver: Driver, subject: LiveStages, builds: Builds, storage: Storage, deadline: float) -> bool:
        """Makes the trials. False where they were cut short, by Ctrl-C or before each stage had one."""
        inherited = inherited_configs(storage, subject)
        caps = dict.fromkeys(subject.spaces, self._settings.trials)
        if subject.plan.tuned.graph.sizes:  # Dynamo has met a new size, which should not cost a new search
            caps |= dict.fromkeys(inherited, min(self._settings.trials, TRIALS_AT_A_NEW_SIZE))
        total = None if self._settings.timeout < math.inf else sum(caps.values())
        further = deadline - RESERVE * (deadline - time.monotonic()) if total is None else math.inf
        say(console(stderr=True), f"autotune: tuning {subject.name}, in {len(caps)} stage{'s' * (len(caps) > 1)}")
        try:
            with live_progress(total) as show:
                builds.start(subject.launcher_job())
                driver.start(builds, 0, known.read_table(), caps=caps, firsts=inherited)
                self._watch.lap("starting")
                if time.monotonic() < deadline:
                    driver.profile()
                self._watch.lap("profiling")
                driver.search(
                    deadline,
                    lambda run: show(summaries.progress(run, self._pool.disturbances)),
                    further_deadline=further,
                )
        except KeyboardInterrupt:
            say(console(stderr=True), "autotune: interrupted, and checking the best so far. Ctrl-C again stops that.")
            return False
        return {trial.stage for trial in driver.run.trials} == caps.keys()

    def _try_pytorch_alone(self, driver: Driver, subject: LiveStages, builds: Builds) -> None:
        """Where no kernel has won, the graph may still gain from its passes, and from a replay."""
        winner = driver.run.winner
        if winner and not winner.submission and self._pool.device.is_gpu:
            result, text, _ = subject.gate(self._clients.first, builds, {})
            if result.verdict.passed and not result.shortfall:
                stages = [replace(stage, trial=None) for stage in winner.stages]
                driver.store.set_winner(replace(winner, stages=stages, result=result, submission=text))

    @contextlib.contextmanager
    def _builders(self) -> Iterator[Builds]:
        """What stops the builders is the user's to mend. After any other error, the model still runs."""
        with open_builders(self._pool, self._options) as builders:
            try:
                yield Builds(builders)
            except (InputError, RuntimeError) as error:
                builders.require_working()
                raise NoKernelError(str(error)) from error


@functools.cache
def _fork_server() -> ForkServer:
    """One for all graphs, as it takes seconds to start. It holds no GPU, and ends with this process."""
    return ForkServer()


def _saved(arguments: Sequence[Any], folder: Path) -> Path:
    """A worker gets a copy, since a candidate may write anywhere."""
    types = dict[torch.UntypedStorage, torch.dtype]()

    def savable(tensor: torch.Tensor) -> torch.Tensor:
        """`torch.save` refuses one memory in two types, as where a forward has saved a tensor and its complex view."""
        if tensor._is_zerotensor():  # and autograd's zeros that have no memory
            return copy_with_strides(tensor)
        is_first_type = types.setdefault(tensor.untyped_storage(), tensor.dtype) == tensor.dtype
        return tensor if is_first_type else copy_with_strides(tensor)

    unchecked = serialization.patch({"save.compute_crc32": False})  # type: ignore[attr-defined]
    with writing_to_cache(), unchecked, (folder / "inputs").open("wb") as file:
        torch.save([savable(each.detach()) if torch.is_tensor(each) else each for each in arguments], file)
    return folder / "inputs"


def _say_waiting() -> None:
    say(console(stderr=True), "autotune: waiting for another process, which is tuning in the same study")


os.register_at_fork(after_in_child=_fork_server.cache_clear)

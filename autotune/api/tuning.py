"""search."""

import contextlib
import importlib
import math
import time
from collections.abc import Callable
from pathlib import Path

from autotune.api.arguments import checked
from autotune.api.passes import tune_passes
from autotune.errors import InputError, NoKernelError
from autotune.options import Options
from autotune.report import files, summaries
from autotune.report.files import DEFAULTS, PathLike, Settings
from autotune.report.summaries import Report
from autotune.search import known
from autotune.search.builds import Builds, open_builders
from autotune.search.driver import Driver
from autotune.search.own_kernels import compile_check
from autotune.search.problem import prepare
from autotune.search.problem_stages import ProblemStages
from autotune.search.store.location import open_study, require_reachable
from autotune.search.store.records import Run


@checked
def search(
    problem: PathLike,
    *,
    trials: int = 100,
    study: PathLike | None = None,
    settings: Settings = None,
    timeout: float | None = None,
    record: PathLike | None = None,
    backward: bool = False,
    options: Options = DEFAULTS,
    on_progress: Callable[[Report], None] = lambda progress: None,
) -> Report:
    """Tunes until the study holds `trials` finished trials of the problem's stages, and then verifies the best of them.

    `record` names a table of best known configurations, which the winner joins.
    `backward` then tunes a training step's two passes, with as many trials each, for an export as a module.
    """
    seconds = math.inf if timeout is None else timeout
    end = time.monotonic() + seconds
    deadline = time.monotonic() + seconds / (3 if backward else 1)
    source = options.problem(problem, settings)
    location = files.study_location(source, study, options)
    table = known.table_of(options)
    if record and (options.template or options.submission):
        raise InputError("--record is for the built-in templates, so it goes with neither --template nor --submission.")

    if backward and (options.submission or options.ray or options.storage):
        raise InputError("--backward tunes on this machine, into a file. It takes no --submission, --ray or --storage.")

    def reach_study() -> None:
        importlib.import_module("autotune.search.store.trials")  # Optuna, while the fork server imports torch
        importlib.import_module("alembic.command")  # which Optuna wants for opening a study
        require_reachable(location)

    with contextlib.ExitStack() as stack:
        subject, clients, device_pool = prepare(stack, source, options, reach_study)
        files.require_recordable(record, options, on_gpu=device_pool.device.is_gpu)
        driver = Driver(subject, clients, stack.enter_context(open_study(location, writing=True)))
        run, before = driver.run, len(driver.run.trials)
        warnings = [*device_pool.left_out, *device_pool.disturbances]
        if backward and options.template:
            warnings.append(
                f"--backward tunes built-in kernels: {options.template} only serves calls without gradients."
            )
        if driver.store.is_new and (previous := driver.store.previous_run()):
            warnings.append(summaries.changed_conditions(previous, run))

        def on_trial(run: Run) -> None:
            on_progress(summaries.progress(run, warnings + device_pool.losses))

        on_trial(run)
        with open_builders(device_pool, options) as pool:
            driver.start(Builds(pool), trials, table)
            stopped = driver.search(deadline, on_trial)
        for name, stage in subject.own_stages.items():
            if outcome := compile_check(run, name, stage):
                raise NoKernelError(outcome)
        if not driver.has_winner():
            with open_builders(device_pool, options) as pool:  # anew, since a time-out leaves the others busy
                driver.select(Builds(pool))
        report = summaries.of_run(run, location) | {"stopped": stopped.value, "new_trials": len(run.trials) - before}
        report |= {"warnings": warnings + device_pool.losses, "workers": device_pool.worker_reports}
        report |= files.record_entries(record, known.entries_of(run, subject.workloads))
    if backward:  # now that the workers have given the device's memory back
        assert isinstance(subject, ProblemStages) and isinstance(location, Path)
        seconds = max(0.0, end - time.monotonic())
        report["passes"] = tune_passes(subject, run, device_pool.device, location, trials, seconds)
    return report

"""search."""

import contextlib
import importlib
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.errors import InputError
from autotune.frontend.custom.template import Template
from autotune.frontend.problem.source import Problem
from autotune.measure.build.cache import private_folder
from autotune.report import summaries as reports
from autotune.report.files import (
    DEFAULTS,
    PathLike,
    Settings,
    record_entries,
    require_recordable,
    study_place,
)
from autotune.report.summaries import Report
from autotune.search import known
from autotune.search.constants import ConstantTuning
from autotune.search.rig import Options, open_rig
from autotune.search.selection import Selection
from autotune.search.session import Session
from autotune.search.store.location import Place, open_study, require_reachable
from autotune.search.store.read_only import copy_if_read_only
from autotune.search.store.records import Run, Winner
from autotune.workers.remote import ForkServer

# Optuna is slow to import, so the modules that need it are imported where they are used:
# by then the fork server is importing torch beside them.
if TYPE_CHECKING:
    from autotune.search.store.trials import TrialStore

Tuning = Session | ConstantTuning


def search(
    problem: PathLike,
    *,
    trials: int = 100,
    study: PathLike | None = None,
    settings: Settings = None,
    timeout: float | None = None,
    record: PathLike | None = None,
    options: Options = DEFAULTS,
    on_progress: Callable[[Report], None] = lambda progress: None,
) -> Report:
    """Tunes until the study holds `trials` finished trials, and then verifies the best of them.

    `record` names a table of best known configurations, which the winner joins.
    """
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    source = options.problem(problem, settings)
    path = study_place(source, study, options)
    table = [] if options.cold else known.read_table(options.known)
    if record and (options.template or options.submission):
        raise InputError("--record is for the built-in templates, so it goes with neither --template nor --submission.")
    with open_tuning(source, path, options) as (tuning, ledger):
        from autotune.search.loop import Search

        require_recordable(record, options, on_gpu=tuning.rig.device.is_gpu)
        if isinstance(tuning, Session):
            ledger.start_with(tuning.starts(table))
        run, before, device_pool = ledger.run, len(ledger.run.trials), tuning.rig.device_pool
        warnings = [
            *device_pool.left_out,
            *device_pool.disturbances,
            *reports.changed_conditions(run, ledger.other_runs),
        ]

        def on_trial(run: Run) -> None:
            on_progress(reports.progress(run, warnings + device_pool.losses))

        on_trial(run)
        with tuning.pool() as pool:
            stopped = Search(tuning, ledger, pool, trials=trials).run(deadline=deadline, on_trial=on_trial)
        current_winner(tuning, ledger)
        extras: Report = {"new_trials": len(run.trials) - before, "stopped": stopped.value}
        extras |= {"warnings": warnings + device_pool.losses, "workers": device_pool.workers}
        if record and isinstance(tuning, Session):
            extras |= record_entries(Path(record), tuning.entries(run))
        return reports.of_run(run, path) | extras


@contextlib.contextmanager
def prepare_tuning(
    source: Problem, options: Options, meanwhile: Callable[[], object] = lambda: None
) -> Iterator[Tuning]:
    """`meanwhile` runs while the first child process is starting."""
    if options.template and options.submission:
        raise InputError("Give --template or --submission, not both.")
    template = Template.read(Path(options.template)) if options.template else None
    with contextlib.ExitStack() as stack:
        fork_server = stack.enter_context(ForkServer())
        meanwhile()
        rig, planner = stack.enter_context(open_rig(fork_server, source, options))
        tuning: Tuning
        if options.submission:
            tuning = ConstantTuning(rig, Path(options.submission), stack.enter_context(private_folder()))
        else:
            tuning = Session.open(rig, planner, template)
            tuning.require_something_to_tune()
        planner.close()
        yield tuning


@contextlib.contextmanager
def open_tuning(
    source: Problem, path: Place, options: Options, resuming: Run | None = None
) -> Iterator[tuple[Tuning, "TrialStore"]]:
    def reach_study() -> None:
        importlib.import_module("autotune.search.store.trials")
        require_reachable(path)

    with prepare_tuning(source, options, reach_study) as tuning:
        from autotune.search.store.trials import TrialStore

        conditions, spaces = tuning.conditions, tuning.spaces
        if resuming and (changed := reports.differences(resuming.conditions, conditions)):
            raise InputError(f"The trials in {path} differ from today in: {changed}. Run `autotune search` again.")
        # An export need not keep the winner that it finds.
        usable = copy_if_read_only(path) if resuming and isinstance(path, Path) else contextlib.nullcontext(path)
        with usable as place, open_study(place, writing=True) as storage:
            name, seed, sampler = str(source.path), options.seed, options.sampler
            yield (
                tuning,
                TrialStore(storage, problem=name, conditions=conditions, spaces=spaces, seed=seed, sampler=sampler),
            )


def current_winner(tuning: Tuning, ledger: "TrialStore") -> Winner:
    run = ledger.run
    if not run.is_decided(tuning.rig.options.rules):
        ledger.set_winner(Selection(tuning, run).winner() if isinstance(tuning, Session) else tuning.winner(run))
    assert run.winner is not None
    return run.winner

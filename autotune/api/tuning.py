"""search and export."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from autotune import reports
from autotune.api.files import (
    DEFAULTS,
    PathLike,
    Settings,
    latest_run,
    record_entries,
    require_recordable,
    require_writable,
    study_path,
    write,
)
from autotune.api.judging import judge_text
from autotune.build.cache import private_folder
from autotune.errors import InputError, NoKernelError
from autotune.own.constants import ConstantTuning
from autotune.own.template import Template
from autotune.problem.source import Problem
from autotune.process.remote import Nursery
from autotune.reports import Report
from autotune.rig import Options, open_rig
from autotune.session import Session, plan_digest, plan_in_child
from autotune.study import known
from autotune.study.records import Run, Winner
from autotune.submission.finals import Finals

# Optuna is slow to import, so the modules that need it are imported where they are used:
# by then the nursery is importing torch beside them.
if TYPE_CHECKING:
    from autotune.study.ledger import Ledger

_Tuning = Session | ConstantTuning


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
    path = study_path(source, study)
    table = [] if options.cold else known.read_table(options.known)
    if record and (options.template or options.submission):
        raise InputError("--record is for the built-in templates, so it goes with neither --template nor --submission.")
    with _open(source, path, options) as (tuning, ledger):
        from autotune.study.search import Search

        require_recordable(record, on_gpu=tuning.rig.device.is_gpu)
        if isinstance(tuning, Session):
            ledger.start_with(tuning.starts(table))
        run, before = ledger.run, len(ledger.run.trials)
        warnings = [*tuning.rig.device.warnings, *reports.changed_conditions(run, ledger.other_runs)]

        def on_trial(run: Run) -> None:
            on_progress(reports.progress(run, warnings))

        on_trial(run)
        with tuning.pool() as pool:
            stopped = Search(tuning, ledger, pool, trials=trials).run(deadline=deadline, on_trial=on_trial)
        _current_winner(tuning, ledger)
        extras: Report = {"new_trials": len(run.trials) - before, "stopped": stopped.value, "warnings": warnings}
        if record and isinstance(tuning, Session):
            extras |= record_entries(Path(record), tuning.entries(run))
        return reports.of_run(run, path) | extras


def export(
    problem: PathLike,
    output: PathLike,
    *,
    trial: int | None = None,
    verify: bool = False,
    sanitize: bool = False,
    study: PathLike | None = None,
    settings: Settings = None,
    options: Options = DEFAULTS,
) -> Report:
    """Writes the verified winner, or gates the given trial and writes that.

    `verify` builds the written file anew, away from the package, and gates it again.
    `sanitize` also runs it under compute-sanitizer.
    """
    source, output = options.problem(problem, settings), Path(output)
    path = study_path(source, study)
    require_writable(output, [source.path, path, options.template, options.submission])
    run = latest_run(source, path, options)
    options = replace(options, device=options.device or run.conditions["device_type"])
    winner = run.winner if trial is None and _still_stands(source, run, options) else None
    if winner is None:
        if (flag := run.conditions["own_code"]) and not (options.template or options.submission):
            raise InputError(f"This has to be built again, so it needs the search's {flag} and --knob options.")
        with _open(source, path, options, resuming=run) as (tuning, ledger):
            run = ledger.run
            winner = _current_winner(tuning, ledger) if trial is None else _single_trial(tuning, run, trial)
    if winner.submission is None:
        raise NoKernelError(reports.why_no_submission(run, winner))
    write(output, winner.submission)
    report = reports.of_run(replace(run, winner=winner), path) | {"output": str(output)}
    if verify or sanitize:
        judged = judge_text(source, winner.submission, output, options, alone=True, sanitize=sanitize)
        if not judged["correct"]:
            raise NoKernelError(f"{output} was written, but fails verification: {judged['detail']}")
        report["verification"] = judged
    return report


@contextlib.contextmanager
def _open(
    source: Problem, path: Path, options: Options, resuming: Run | None = None
) -> Iterator[tuple[_Tuning, "Ledger"]]:
    if options.template and options.submission:
        raise InputError("Give --template or --submission, not both.")
    template = Template.read(Path(options.template)) if options.template else None
    with contextlib.ExitStack() as stack:
        nursery = stack.enter_context(Nursery())
        from autotune.study.file import open_study
        from autotune.study.ledger import Ledger

        rig, planner = stack.enter_context(open_rig(nursery, source, options))
        tuning: _Tuning
        if options.submission:
            tuning = ConstantTuning(rig, Path(options.submission), stack.enter_context(private_folder()))
        else:
            tuning = Session.open(rig, planner, template)
            tuning.require_something_to_tune()
        planner.close()
        conditions, spaces = tuning.conditions, tuning.spaces
        if resuming and (changed := reports.differences(resuming.conditions, conditions)):
            raise InputError(f"The trials in {path} differ from today in: {changed}. Run `autotune search` again.")
        storage = stack.enter_context(open_study(path, writing=True))
        name, seed, sampler = str(source.path), options.seed, options.sampler
        yield tuning, Ledger(storage, problem=name, conditions=conditions, spaces=spaces, seed=seed, sampler=sampler)


def _current_winner(tuning: _Tuning, ledger: "Ledger") -> Winner:
    run = ledger.run
    if not run.is_decided(tuning.rig.options.rules):
        ledger.crown(Finals(tuning, run).winner() if isinstance(tuning, Session) else tuning.winner(run))
    assert run.winner is not None
    return run.winner


def _single_trial(tuning: _Tuning, run: Run, number: int) -> Winner:
    trial = run.trial(number)
    if trial is None:
        raise InputError(f"There is no finished trial {number}; `autotune show` lists the best ones.")
    winner = Finals(tuning, run).with_trial(trial) if isinstance(tuning, Session) else tuning.with_trial(run, trial)
    assert winner.judgement is not None
    if not (verdict := winner.judgement.verdict).passed:
        raise NoKernelError(f"Trial {number} fails ({verdict.cause}): {verdict.detail}")
    return winner


def _still_stands(source: Problem, run: Run, options: Options) -> bool:
    """Then the text that was gated is written as it is, and no GPU is needed."""
    winner = run.winner
    if winner is None or winner.trials != len(run.trials):
        return False
    if any(rule not in (DEFAULTS.rules[name], winner.options[name]) for name, rule in options.rules.items()):
        return False
    if run.conditions["own_code"]:  # where its file is named, that is checked against the study
        return not (options.template or options.submission)
    with Nursery() as nursery:  # the problem may import a file that has changed
        present = plan_in_child(nursery, source, for_host=run.conditions["device_type"] == "cpu")
    return bool(plan_digest(present) == run.conditions["plan"])

"""export."""

from dataclasses import replace
from pathlib import Path

from autotune import reports
from autotune.api.files import (
    DEFAULTS,
    PathLike,
    Settings,
    latest_run,
    require_writable,
    study_place,
    write,
)
from autotune.api.judging import judge_text
from autotune.api.tuning import Tuning, current_winner, open_tuning
from autotune.errors import InputError, NoKernelError
from autotune.problem.source import Problem
from autotune.process.remote import Nursery
from autotune.reports import Report
from autotune.rig import Options
from autotune.session import Session, plan_digest, plan_in_child
from autotune.study.records import Run, Winner
from autotune.submission.finals import Finals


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
    path = study_place(source, study, options)
    require_writable(output, [source.path, path, options.template, options.submission])
    run = latest_run(source, path, options)
    options = replace(options, device=options.device or run.conditions["device_type"])
    winner = run.winner if trial is None and _still_stands(source, run, options) else None
    if winner is None:
        if (flag := run.conditions["own_code"]) and not (options.template or options.submission):
            raise InputError(f"This has to be built again, so it needs the search's {flag} and --knob options.")
        with open_tuning(source, path, options, resuming=run) as (tuning, ledger):
            run = ledger.run
            winner = current_winner(tuning, ledger) if trial is None else _single_trial(tuning, run, trial)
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


def _single_trial(tuning: Tuning, run: Run, number: int) -> Winner:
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

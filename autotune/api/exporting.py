"""export."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from autotune.api.judging import judge_text
from autotune.api.tuning import Tuning, current_winner, open_tuning, prepare_tuning
from autotune.codegen.module import module_text
from autotune.codegen.program import Program, all_stages
from autotune.codegen.submission import split_header, submission_text
from autotune.errors import InputError, NoKernelError
from autotune.frontend.custom.stage import with_template
from autotune.frontend.custom.template import Template
from autotune.frontend.problem.source import Problem
from autotune.report import summaries as reports
from autotune.report.files import (
    DEFAULTS,
    STUDIES,
    PathLike,
    Settings,
    latest_run,
    require_writable,
    study_place,
    write,
)
from autotune.report.summaries import Report
from autotune.search.rig import Options
from autotune.search.selection import Selection
from autotune.search.session import Session, plan_digest, plan_in_child
from autotune.search.store.records import Run, Winner
from autotune.suite.exports import suite_exports
from autotune.suite.kernelbench_run import run_file_name
from autotune.workers.remote import ForkServer

FORMATS = ("submission", "module", "kernelbench-run")
_GATED_AGAIN = (
    "The stored winner is not what the problem and the templates give now, so its configuration was built and gated "
    "again. `autotune search` tunes it anew."
)


def export(
    problem: PathLike,
    output: PathLike,
    *,
    format: str = FORMATS[0],
    level: int | None = None,
    problem_id: int | None = None,
    trial: int | None = None,
    verify: bool = False,
    sanitize: bool = False,
    study: PathLike | None = None,
    settings: Settings = None,
    options: Options = DEFAULTS,
) -> Report:
    """Writes the verified winner, or gates the given trial and writes that.

    The format "module" makes it an operator for use in a real model. For "kernelbench-run", `output` is a folder,
    `level` and `problem_id` stand in for what the problem's path does not say, and a folder as `problem` or as `study`
    means the results of a suite.
    `verify` builds the written file anew, away from the package, and gates it again.
    `sanitize` also runs it under compute-sanitizer.
    """
    if format not in FORMATS:
        raise InputError(f"--format takes {', '.join(FORMATS)}, not {format!r}.")
    problem, output, as_module = Path(problem), Path(output), format == "module"
    if format == "kernelbench-run":
        if output.exists() and not output.is_dir():
            raise InputError(f"{output} is a file. For kernelbench-run, name the run's folder.")
        if problem.is_dir() or (study and Path(study).is_dir()):
            if trial is not None or (problem_id is not None and problem.is_dir()):
                raise InputError("--trial and --problem-id belong to one problem's study, and not to a suite.")
            name = functools.partial(run_file_name, level=level, problem_id=problem_id)
            return _export_suite(
                problem, output, name, Path(study or STUDIES / "suite"), settings, options, verify, sanitize
            )
    elif (level, problem_id) != (None, None):
        raise InputError("--level and --problem-id go with --format kernelbench-run.")

    source = options.problem(problem, settings)
    if format == "kernelbench-run":
        output /= run_file_name(problem, level, problem_id)
    path = study_place(source, study, options)
    require_writable(output, [source.path, path, options.template, options.submission])
    run = latest_run(source, path, options)
    if as_module and run.conditions["own_code"] == "--submission":
        raise InputError("--format module is for templates: a --submission launches its kernels in a way of its own.")
    options = replace(options, device=options.device or run.conditions["device_type"])
    winner, warnings = run.winner, []
    program = _stored_program(source, run) if trial is None and _is_decided(run, options) else None
    if trial is not None or not _is_decided(run, options):
        with open_tuning(source, path, _with_own_code(run, options), resuming=run) as (tuning, ledger):
            run = ledger.run
            winner = current_winner(tuning, ledger) if trial is None else _single_trial(tuning, run, trial)
        program = _program_of(tuning, winner)
    elif winner and winner.submission and not program and not _is_users_submission(run):
        with prepare_tuning(source, _with_own_code(run, options)) as tuning:
            winner = _gated_again(tuning, run)
        program, warnings = _program_of(tuning, winner), [_GATED_AGAIN]
    assert winner is not None
    if winner.submission is None:
        raise NoKernelError(reports.why_no_submission(run, winner))
    text = module_text(program, split_header(winner.submission)[0]) if as_module and program else winner.submission
    write(output, text)
    report = reports.of_run(replace(run, winner=winner), path)
    report |= {"output": str(output), "format": format, "warnings": warnings}
    if verify or sanitize:
        report["verification"] = _verified(source, text, output, options, sanitize=sanitize, as_module=as_module)
    return report


def _export_suite(
    problems: Path,
    output: Path,
    name: Callable[[Path], str],
    folder: Path,
    settings: Settings,
    options: Options,
    verify: bool,
    sanitize: bool,
) -> Report:
    found = suite_exports(problems, folder, settings or {}, options)
    files: dict[Path, tuple[Problem, str]] = {}
    for source, text in found.texts:
        if (file := output / name(source.path)) in files:
            raise InputError(f"{files[file][0].path} and {source.path} would both be {file.name}.")
        require_writable(file, [source.path])
        files[file] = source, text
    for file, (_, text) in files.items():
        write(file, text)
    options = replace(options, device=options.device or ("cuda" if found.on_gpu else "cpu"))
    for file, (source, text) in files.items() if verify or sanitize else ():
        _verified(source, text, file, options, sanitize=sanitize)
    return {
        "output": str(output),
        "format": "kernelbench-run",
        "files": {str(source.path): str(file) for file, (source, _) in files.items()},
        "missing": found.missing,
        "on_gpu": found.on_gpu,
        "verified": verify or sanitize,
        "warnings": found.warnings,
    }


def _verified(source: Problem, text: str, output: Path, options: Options, **how: bool) -> Report:
    judged = judge_text(source, text, output, options, alone=True, **how)
    if not judged["correct"]:
        raise NoKernelError(f"{output} was written, but fails verification: {judged['detail']}")
    return judged


def _single_trial(tuning: Tuning, run: Run, number: int) -> Winner:
    trial = run.trial(number)
    if trial is None:
        raise InputError(f"There is no finished trial {number}; `autotune show` lists the best ones.")
    winner = Selection(tuning, run).with_trial(trial) if isinstance(tuning, Session) else tuning.with_trial(run, trial)
    assert winner.judgement is not None
    if not (verdict := winner.judgement.verdict).passed:
        raise NoKernelError(f"Trial {number} fails ({verdict.cause}): {verdict.detail}")
    return winner


def _gated_again(tuning: Tuning, run: Run) -> Winner:
    assert isinstance(tuning, Session)
    winner = Selection(tuning, run).gated_again()
    if winner.judgement and not (verdict := winner.judgement.verdict).passed:
        raise NoKernelError(
            f"The stored winner fails now ({verdict.cause}): {verdict.detail} Run `autotune search` again."
        )
    return winner


def _is_decided(run: Run, options: Options) -> bool:
    """Whether the stored winner was chosen from all the trials, under any rule that is named now."""
    winner = run.winner
    if winner is None or winner.trials != len(run.trials):
        return False
    if any(rule not in (DEFAULTS.rules[name], winner.options[name]) for name, rule in options.rules.items()):
        return False
    # Where the user's own file is named, that is checked against the study.
    return not (
        options.submission or (winner.is_damaged and _is_users_submission(run)) or options.template and winner.template
    )


def _is_users_submission(run: Run) -> bool:
    return bool(run.conditions["own_code"] == "--submission")


def _with_own_code(run: Run, options: Options) -> Options:
    if (flag := run.conditions["own_code"]) and not (options.template or options.submission):
        raise InputError(f"This has to be built again, so it needs the search's {flag} and --knob options.")
    return options


def _stored_program(source: Problem, run: Run) -> Program | None:
    """The winner's, if it still renders to the very text that was gated. Then no GPU is needed."""
    winner, device_type = run.winner, run.conditions["device_type"]
    if not (winner and winner.submission and winner.kernels):
        return None
    with ForkServer() as fork_server:
        plan = plan_in_child(fork_server, source, for_host=device_type == "cpu")
    if winner.template:
        plan = with_template(plan, Template(**{**winner.template, "path": Path(winner.template["path"])}))
    if winner.is_damaged or plan_digest(plan) != run.conditions["plan"] or winner.kernels.keys() - all_stages(plan):
        return None
    program = Program.of(plan, winner.kernels, device_type)
    return program if submission_text(program) == split_header(winner.submission)[1] else None


def _program_of(tuning: Tuning, winner: Winner) -> Program | None:
    return Program.of(tuning.plan, winner.kernels, tuning.rig.device.type) if isinstance(tuning, Session) else None

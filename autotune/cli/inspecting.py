"""The commands that tune nothing."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import autotune
from autotune.cli.options import (
    CONDITIONS,
    Output,
    ProblemFile,
    Settings,
    Study,
    parse_settings,
)
from autotune.cli.outcome import command, finish
from autotune.errors import InputError
from autotune.options import Options


@command("trial_timeout", *CONDITIONS)
def evaluate(
    problem: ProblemFile,
    submission: Annotated[Path, Argument(metavar="SUBMISSION", help="A file that defines ModelNew.")],
    study: Study = None,
    settings: Settings = None,
    *,
    options: Options,
    as_json: bool,
) -> None:
    """Gate and time any ModelNew file."""
    from autotune.cli import display

    report = autotune.evaluate(problem, submission, settings=parse_settings(settings), options=options)
    finish(report, display.evaluation, as_json, succeeded=report["correct"])


@command("template", "knobs", "no_split", *CONDITIONS)
def plan(
    problem: ProblemFile,
    study: Study = None,
    settings: Settings = None,
    *,
    options: Options,
    as_json: bool,
) -> None:
    """Show stages, fused operations and what stays in PyTorch. Needs no GPU."""
    from autotune.cli import display

    report = autotune.make_plan(problem, settings=parse_settings(settings), options=options)
    finish(report, display.plan, as_json)


@command(*CONDITIONS, "storage")
def show(
    problem: Annotated[Path | None, Argument(metavar="[PROBLEM]", help="Without it, all studies are listed.")] = None,
    as_csv: Annotated[bool, Option("--csv", help="Print every trial, in the form that `replay` reads.")] = False,
    study: Study = None,
    settings: Settings = None,
    *,
    options: Options,
    as_json: bool,
) -> None:
    """List studies, or show one study's best trials and failures."""
    from autotune.cli import display

    which: dict[str, Any] = {
        "study": study,
        "settings": parse_settings(settings),
        "options": options,
    }
    if not as_csv:
        finish(autotune.show(problem, **which), display.run if problem else display.studies, as_json)
    elif problem and not as_json:
        print(autotune.trials_csv(problem, **which), end="")
    else:
        raise InputError("--csv needs a PROBLEM, and does not go with --json.")


@command(*CONDITIONS, "storage")
def report(
    problem: ProblemFile,
    output: Output,
    no_compile: Annotated[bool, Option("--no-compile", help="Measure nothing: leave torch.compile out.")] = False,
    study: Study = None,
    settings: Settings = None,
    *,
    options: Options,
    as_json: bool,
) -> None:
    """Write one self-contained page with plots."""
    from autotune.cli import display

    constants = parse_settings(settings)
    found = autotune.report(problem, output, measure=not no_compile, study=study, settings=constants, options=options)
    finish(found, display.written, as_json)


@command("device", "seed")
def new(
    problem: ProblemFile,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The file to write.", show_default="<problem>.cu.j2")
    ] = None,
    study: Study = None,
    settings: Settings = None,
    *,
    as_json: bool,
) -> None:
    """Write a working template, to tune with --template."""
    from autotune.cli import display

    finish(autotune.new(problem, output, settings=parse_settings(settings)), display.written, as_json)


@command("sampler", "seed")
def replay(
    space: Annotated[Path, Argument(metavar="SPACE", help="A CSV, or .csv.gz, with a column a knob and time_ms.")],
    trials: Annotated[int, Option(min=1, help="Trials a search.")] = 200,
    seeds: Annotated[int, Option(min=1, help="Searches to average.")] = 20,
    batch: Annotated[int, Option(min=1, help="Trials in flight at a time.")] = 8,
    stage: Annotated[str | None, Option(help="Which one, in a recording of several stages.")] = None,
    *,
    options: Options,
    as_json: bool,
) -> None:
    """Run a sampler on a recorded space. Needs no GPU."""
    from autotune.cli import display

    sampler, seed = options.sampler, options.seed
    found = autotune.replay(space, trials=trials, seeds=seeds, batch=batch, sampler=sampler, seed=seed, stage=stage)
    finish(found, display.replayed, as_json)


@command()
def doctor(*, as_json: bool) -> None:
    """Check GPU, driver, nvcc, torch and ninja, and build and run a kernel."""
    from autotune.cli import display

    report = autotune.doctor()
    finish(report, display.checks, as_json)
    if not report["ready"]["cpu"]:
        raise typer.Exit(2)

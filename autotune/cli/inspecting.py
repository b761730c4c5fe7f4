"""The commands that tune nothing."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import autotune
from autotune.cli import display
from autotune.cli.options import (
    AsJson,
    Device,
    Dtype,
    Knobs,
    Mode,
    NoSplit,
    Output,
    ProblemFile,
    Sampler,
    Seed,
    Settings,
    Storage,
    Study,
    Template,
    Tf32,
    TrialTimeout,
    Vary,
    options_of,
    parse_settings,
)
from autotune.cli.outcome import exit_status, finish
from autotune.errors import InputError
from autotune.rig import Options


def evaluate(
    context: typer.Context,
    problem: ProblemFile,
    submission: Annotated[Path, Argument(metavar="SUBMISSION", help="A file that defines ModelNew.")],
    trial_timeout: TrialTimeout = Options.trial_timeout,
    mode: Mode = Options.mode,
    tf32: Tf32 = False,
    dtype: Dtype = None,
    vary: Vary = None,
    study: Study = None,
    device: Device = None,
    seed: Seed = 0,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Gate and time any ModelNew file."""
    with exit_status(as_json):
        options = options_of(context)
        report = autotune.evaluate(problem, submission, settings=parse_settings(settings), options=options)
        finish(report, display.evaluation, as_json, succeeded=report["correct"])


def plan(
    context: typer.Context,
    problem: ProblemFile,
    template: Template = None,
    knobs: Knobs = None,
    no_split: NoSplit = False,
    mode: Mode = Options.mode,
    tf32: Tf32 = False,
    dtype: Dtype = None,
    vary: Vary = None,
    study: Study = None,
    device: Device = None,
    seed: Seed = 0,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Show stages, fused operations and what stays in PyTorch. Needs no GPU."""
    with exit_status(as_json):
        options = options_of(context)
        report = autotune.make_plan(problem, settings=parse_settings(settings), options=options)
        finish(report, display.plan, as_json)


def show(
    context: typer.Context,
    problem: Annotated[Path | None, Argument(metavar="[PROBLEM]", help="Without it, all studies are listed.")] = None,
    as_csv: Annotated[bool, Option("--csv", help="Print every trial, in the form that `replay` reads.")] = False,
    mode: Mode = Options.mode,
    tf32: Tf32 = False,
    dtype: Dtype = None,
    vary: Vary = None,
    storage: Storage = None,
    study: Study = None,
    device: Device = None,
    seed: Seed = 0,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """List studies, or show one study's best trials and failures."""
    with exit_status(as_json):
        which: dict[str, Any] = {
            "study": study,
            "settings": parse_settings(settings),
            "options": options_of(context),
        }
        if not as_csv:
            finish(autotune.show(problem, **which), display.run if problem else display.studies, as_json)
        elif problem and not as_json:
            print(autotune.trials_csv(problem, **which), end="")
        else:
            raise InputError("--csv needs a PROBLEM, and does not go with --json.")


def report(
    context: typer.Context,
    problem: ProblemFile,
    output: Output,
    no_compile: Annotated[bool, Option("--no-compile", help="Measure nothing: leave torch.compile out.")] = False,
    mode: Mode = Options.mode,
    tf32: Tf32 = False,
    dtype: Dtype = None,
    vary: Vary = None,
    storage: Storage = None,
    study: Study = None,
    device: Device = None,
    seed: Seed = 0,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Write one self-contained page with plots."""
    with exit_status(as_json):
        options, constants = options_of(context), parse_settings(settings)
        found = autotune.report(
            problem, output, measure=not no_compile, study=study, settings=constants, options=options
        )
        finish(found, display.written, as_json)


def new(
    problem: ProblemFile,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The file to write.", show_default="<problem>.cu.j2")
    ] = None,
    study: Study = None,
    device: Device = None,
    seed: Seed = 0,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Write a plain, working template for a problem, to tune with --template."""
    with exit_status(as_json):
        finish(autotune.new(problem, output, settings=parse_settings(settings)), display.written, as_json)


def replay(
    space: Annotated[Path, Argument(metavar="SPACE", help="A CSV, or .csv.gz, with a column a knob and time_ms.")],
    trials: Annotated[int, Option(min=1, help="Trials a search.")] = 200,
    seeds: Annotated[int, Option(min=1, help="Searches to average.")] = 20,
    batch: Annotated[int, Option(min=1, help="Trials in flight at a time.")] = 8,
    stage: Annotated[str | None, Option(help="Which one, in a recording of several stages.")] = None,
    sampler: Sampler = Options.sampler,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Run a sampler on a recorded space. Needs no GPU."""
    with exit_status(as_json):
        found = autotune.replay(space, trials=trials, seeds=seeds, batch=batch, sampler=sampler, seed=seed, stage=stage)
        finish(found, display.replayed, as_json)


def doctor(as_json: AsJson = False) -> None:
    """Check GPU, driver, nvcc, torch and ninja."""
    with exit_status(as_json):
        report = autotune.doctor()
        finish(report, display.checks, as_json)
        if not report["ready"]["cpu"]:
            raise typer.Exit(2)

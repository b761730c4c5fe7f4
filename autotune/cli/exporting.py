"""The export command."""

from typing import Annotated

import typer
from typer import Option

import autotune
from autotune.cli import display
from autotune.cli.options import (
    AsJson,
    Device,
    Dtype,
    Knobs,
    Mode,
    NoLibrary,
    NoSplit,
    Output,
    ProblemFile,
    Seed,
    Settings,
    Storage,
    Study,
    Submission,
    Template,
    Tf32,
    TrialTimeout,
    Vary,
    options_of,
    parse_settings,
)
from autotune.cli.outcome import exit_status, finish
from autotune.rig import Options


def export(
    context: typer.Context,
    problem: ProblemFile,
    output: Output,
    trial: Annotated[int | None, Option(min=0, help="Gate and write this trial, not the best.")] = None,
    verify: Annotated[bool, Option("--verify", help="Build the file in a fresh process, and gate it again.")] = False,
    sanitize: Annotated[bool, Option("--sanitize", help="Also run it under memcheck and racecheck.")] = False,
    template: Template = None,
    submission: Submission = None,
    knobs: Knobs = None,
    no_library: NoLibrary = False,
    no_split: NoSplit = False,
    trial_timeout: TrialTimeout = Options.trial_timeout,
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
    """Write the best verified kernel as a ModelNew submission."""
    with exit_status(as_json):
        options = options_of(context)
        report = autotune.export(
            problem,
            output,
            trial=trial,
            verify=verify,
            sanitize=sanitize,
            study=study,
            settings=parse_settings(settings),
            options=options,
        )
        finish(report, display.exported, as_json)

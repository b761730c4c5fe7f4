"""The export command."""

from typing import Annotated

from typer import Option

import autotune
from autotune.cli.options import (
    CONDITIONS,
    OWN_CODE,
    RULES,
    Output,
    ProblemFile,
    Settings,
    Study,
    parse_settings,
)
from autotune.cli.outcome import command, finish
from autotune.options import Options


@command(*OWN_CODE, *RULES, "trial_timeout", *CONDITIONS, "storage")
def export(
    problem: ProblemFile,
    output: Output,
    trial: Annotated[int | None, Option(min=0, help="Gate and write this trial, not the best.")] = None,
    verify: Annotated[bool, Option("--verify", help="Build the file in a fresh process, and gate it again.")] = False,
    sanitize: Annotated[bool, Option("--sanitize", help="Also run it under memcheck and racecheck.")] = False,
    study: Study = None,
    settings: Settings = None,
    *,
    options: Options,
    as_json: bool,
) -> None:
    """Write the best verified kernel as a ModelNew submission."""
    from autotune.cli import display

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

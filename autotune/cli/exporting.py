"""The export command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import autotune
from autotune.cli.options import (
    CONDITIONS,
    OWN_CODE,
    RULES,
    Settings,
    Study,
    parse_settings,
)
from autotune.cli.outcome import command, finish
from autotune.errors import InputError
from autotune.options import Options


@command(*OWN_CODE, *RULES, "trial_timeout", *CONDITIONS, "storage")
def export(
    problem: Annotated[
        Path, Argument(metavar="PROBLEM", help="A problem file or, for kernelbench-run, also a suite's folder of them.")
    ],
    folder: Annotated[Path | None, Argument(metavar="[DIR]", help="The run folder, for kernelbench-run.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="The file, or the run folder, to write.")] = None,
    format: Annotated[
        str, Option(help="submission; module, for use in a real model; or kernelbench-run, for KernelBench's scripts.")
    ] = "submission",
    level: Annotated[int | None, Option(min=0, help="For kernelbench-run.", show_default="from the path")] = None,
    problem_id: Annotated[int | None, Option(min=0, help="For kernelbench-run.", show_default="from the path")] = None,
    trial: Annotated[int | None, Option(min=0, help="Gate and write this trial, not the best.")] = None,
    verify: Annotated[bool, Option("--verify", help="Build the file in a fresh process, and gate it again.")] = False,
    sanitize: Annotated[bool, Option("--sanitize", help="Also run it under memcheck and racecheck.")] = False,
    study: Study = None,
    settings: Settings = None,
    *,
    options: Options,
    as_json: bool,
) -> None:
    """Write the best verified kernel as a ModelNew submission, or as a module."""
    from autotune.cli import display

    target = folder or output
    if target is None or (folder and (output or format != "kernelbench-run")):
        raise InputError("Write `export PROBLEM -o FILE`, or `export PROBLEM --format kernelbench-run DIR`.")
    report = autotune.export(
        problem,
        target,
        format=format,
        level=level,
        problem_id=problem_id,
        trial=trial,
        verify=verify,
        sanitize=sanitize,
        study=study,
        settings=parse_settings(settings),
        options=options,
    )
    finish(report, display.exported, as_json)

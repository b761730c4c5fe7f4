"""The commands that tune: search and suite."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import autotune
from autotune.cli.options import (
    CONDITIONS,
    OWN_CODE,
    RULES,
    SEARCHING,
    ProblemFile,
    Record,
    Settings,
    Study,
    Timeout,
    parse_settings,
)
from autotune.cli.outcome import command, finish
from autotune.options import SUITE_TRIALS, Options
from autotune.url import Url


@command(
    *OWN_CODE,
    *RULES,
    *SEARCHING,
    *CONDITIONS,
    "storage",
    interrupted="Finished trials are kept: run the same command to resume.",
)
def search(
    problem: ProblemFile,
    trials: Annotated[int, Option(min=1, help="Finished trials that the study should hold.")] = 100,
    timeout: Timeout = None,
    record: Record = None,
    study: Study = None,
    settings: Settings = None,
    *,
    options: Options,
    as_json: bool,
) -> None:
    """Tune a problem. The same command resumes."""
    from autotune.cli import display

    with display.live_progress(trials) as on_progress:
        report = autotune.search(
            problem,
            trials=trials,
            study=study,
            settings=parse_settings(settings),
            timeout=timeout,
            record=record,
            options=options,
            on_progress=on_progress,
        )
    export_command = _export_command(problem, study, settings or [], options)
    if report["submission"]:
        report["export"] = export_command
    elif failed := [*report["rejected"], *(trial["number"] for trial in report["first_failures"].values())]:
        report["reproduce"] = f"{export_command} --trial {failed[0]}"
    if options.storage and Url.parse(options.storage).secrets and report.keys() & {"export", "reproduce"}:
        report["hint"] = "That URL leaves the password out: put it back, or use PGPASSWORD or ~/.pgpass."
    finish(report, display.search_result, as_json, succeeded=report["best"] is not None)


@command(
    *RULES,
    *SEARCHING,
    *CONDITIONS,
    "storage",
    interrupted="Finished rows and trials are kept: run the same command to resume.",
)
def suite(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Problem files, and folders of them.")],
    trials: Annotated[int, Option(min=1, help="Finished trials that each problem should have.")] = SUITE_TRIALS,
    timeout: Timeout = None,
    with_compile: Annotated[bool, Option("--compile", help="Also time torch.compile.")] = False,
    retry: Annotated[bool, Option("--retry", help="Run the problems that have no submission again.")] = False,
    refresh: Annotated[bool, Option("--refresh", help="Measure the rows that older templates made again.")] = False,
    csv: Annotated[Path | None, Option(help="Also write the scoreboard to this file, as CSV.")] = None,
    markdown: Annotated[Path | None, Option(help="Also write the scoreboard to this file, as Markdown.")] = None,
    record: Record = None,
    study: Annotated[
        Path | None, Option(help="The folder for rows, studies and exports.", show_default="studies/suite")
    ] = None,
    settings: Settings = None,
    *,
    options: Options,
    as_json: bool,
) -> None:
    """Tune many problems, and print the scoreboard. The same command resumes, on another machine too."""
    from autotune.cli import display
    from autotune.suite.row import Status

    report = autotune.suite(
        paths,
        trials=trials,
        study=study,
        settings=parse_settings(settings),
        timeout=timeout,
        compile=with_compile,
        retry=retry,
        refresh=refresh,
        record=record,
        csv=csv,
        markdown=markdown,
        options=options,
        on_progress=display.suite_progress,
    )
    has_no_kernel = all(row["status"] in (Status.FAILED, Status.NOT_COVERED) for row in report["rows"])
    finish(report, display.scoreboard, as_json, succeeded=not has_no_kernel)


def _export_command(problem: Path, study: Path | None, settings: list[str], options: Options) -> str:
    """With the flags that find this search's run again."""
    given: list[tuple[str, object]] = [("--study", study), ("--device", options.device)]
    given += [("--storage", options.storage and Url.parse(options.storage).public)]
    given += [("--template", options.template), ("--submission", options.submission)]
    given += [("--mode", options.mode != Options.mode and options.mode), ("--dtype", options.dtype)]
    given += [("--vary", f"{name}={low}:{high}") for name, (low, high) in options.vary.items()]
    given += [("--set", setting) for setting in settings]
    given += [("--knob", f"{name}={','.join(map(str, values))}") for name, values in options.knobs.items()]
    words = [str(problem), *(word for flag, value in given if value for word in (flag, str(value)))]
    words += ["--tf32"] * options.tf32
    return f"autotune export {shlex.join(words)} -o {'tuned' if options.submission else 'submission'}.py"

"""The commands that tune: search and suite."""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import autotune
from autotune.api.scoring import SUITE_TRIALS
from autotune.cli import display
from autotune.cli.options import (
    AsJson,
    BuildTimeout,
    Cold,
    Device,
    Dtype,
    Jobs,
    Knobs,
    Known,
    Mode,
    NoLibrary,
    NoSplit,
    ProblemFile,
    Ray,
    Record,
    Sampler,
    Seed,
    Settings,
    Storage,
    Study,
    Submission,
    Template,
    Tf32,
    Timeout,
    TrialTimeout,
    Vary,
    options_of,
    parse_settings,
)
from autotune.cli.outcome import exit_status, finish
from autotune.rig import Options
from autotune.suite.row import Status


def search(
    context: typer.Context,
    problem: ProblemFile,
    trials: Annotated[int, Option(min=1, help="Finished trials that the study should hold.")] = 100,
    timeout: Timeout = None,
    template: Template = None,
    submission: Submission = None,
    knobs: Knobs = None,
    no_library: NoLibrary = False,
    no_split: NoSplit = False,
    sampler: Sampler = Options.sampler,
    cold: Cold = False,
    known: Known = None,
    record: Record = None,
    jobs: Jobs = None,
    ray: Ray = None,
    trial_timeout: TrialTimeout = Options.trial_timeout,
    build_timeout: BuildTimeout = Options.build_timeout,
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
    """Tune a problem. The same command resumes."""
    with exit_status(as_json, interrupted="Finished trials are kept: run the same command to resume."):
        options = options_of(context)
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
        given = [("--study", study), ("--device", device), ("--template", template), ("--submission", submission)]
        given += [("--mode", mode)] * (mode != Options.mode)
        given += [("--dtype", dtype), *(("--vary", size) for size in vary or [])]
        given += [*(("--set", setting) for setting in settings or []), *(("--knob", knob) for knob in knobs or [])]
        same_run = [str(problem), *(word for flag, value in given if value for word in (flag, str(value)))]
        same_run += ["--tf32"] * tf32
        export_command = f"autotune export {shlex.join(same_run)} -o {'tuned' if submission else 'submission'}.py"
        if report["submission"]:
            report["export"] = export_command
        elif failed := [*report["rejected"], *(trial["number"] for trial in report["first_failures"].values())]:
            report["reproduce"] = f"{export_command} --trial {failed[0]}"
        finish(report, display.search_result, as_json, succeeded=report["best"] is not None)


def suite(
    context: typer.Context,
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Problem files, and folders of them.")],
    trials: Annotated[int, Option(min=1, help="Finished trials that each problem should have.")] = SUITE_TRIALS,
    timeout: Timeout = None,
    with_compile: Annotated[bool, Option("--compile", help="Also time torch.compile.")] = False,
    retry: Annotated[bool, Option("--retry", help="Run the problems that have no submission again.")] = False,
    csv: Annotated[Path | None, Option(help="Also write the scoreboard to this file, as CSV.")] = None,
    markdown: Annotated[Path | None, Option(help="Also write the scoreboard to this file, as Markdown.")] = None,
    no_library: NoLibrary = False,
    no_split: NoSplit = False,
    sampler: Sampler = Options.sampler,
    cold: Cold = False,
    known: Known = None,
    record: Record = None,
    jobs: Jobs = None,
    ray: Ray = None,
    trial_timeout: TrialTimeout = Options.trial_timeout,
    build_timeout: BuildTimeout = Options.build_timeout,
    mode: Mode = Options.mode,
    tf32: Tf32 = False,
    dtype: Dtype = None,
    vary: Vary = None,
    storage: Storage = None,
    study: Annotated[
        Path | None, Option(help="The folder for rows, studies and exports.", show_default="studies/suite")
    ] = None,
    device: Device = None,
    seed: Seed = 0,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Tune many problems, and print the scoreboard. The same command resumes, on another machine too."""
    with exit_status(as_json, interrupted="Finished rows and trials are kept: run the same command to resume."):
        report = autotune.suite(
            paths,
            trials=trials,
            study=study,
            settings=parse_settings(settings),
            timeout=timeout,
            compile=with_compile,
            retry=retry,
            record=record,
            csv=csv,
            markdown=markdown,
            options=options_of(context),
            on_progress=display.suite_progress,
        )
        has_no_kernel = all(row["status"] in (Status.FAILED, Status.NOT_COVERED) for row in report["rows"])
        finish(report, display.scoreboard, as_json, succeeded=not has_no_kernel)

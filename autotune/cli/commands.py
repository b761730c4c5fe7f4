"""The commands, in the order in which the help lists them. `shared` holds their study, settings and options."""

import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import autotune
from autotune.cli.app import Report, command, exit_status
from autotune.cli.app import app as app
from autotune.cli.options import CONDITIONS, CUSTOM_CODE, RULES, SEARCHING
from autotune.errors import InputError
from autotune.options import SUITE_TRIALS, Options
from autotune.url import LOOKS_LIKE_URL, MISPLACED, Url

ProblemFile = Annotated[
    Path, Argument(metavar="PROBLEM", help="A file with Model, get_inputs() and get_init_inputs().")
]
ProblemOrModels = Annotated[Path | None, Argument(metavar="PROBLEM", help="A problem file. Without it, live models.")]
ModelName = Annotated[str | None, Option(metavar="TEXT", help="Only the live models with this in their name.")]
Timeout = Annotated[float | None, Option(min=0, max=10**9, help="Seconds after which no more trials start.")]
Record = Annotated[Path | None, Option(help="Add a GPU's winners to this table of best known configurations.")]
FromPath = Annotated[int | None, Option(min=0, help="For kernelbench-run.", show_default="from the path")]


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"autotune {version('autotune')}")
        raise Exit


@app.callback()
def refuse_misplaced_url(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Refuses a database's URL that is not after --storage: any other complaint would repeat its password."""
    with exit_status("--json" in sys.argv):
        for before, word in zip(sys.argv, sys.argv[1:], strict=False):
            flag, _, value = word.partition("=") if word.startswith("--") else (before, "", word)
            if flag != "--storage" and LOOKS_LIKE_URL.match(value):
                raise InputError(MISPLACED)


@command(
    ("study", *CUSTOM_CODE, *RULES, *SEARCHING, *CONDITIONS, "storage"),
    status=lambda report: int(report["best"] is None),
    interrupted="Finished trials are kept: run the same command to resume.",
)
def search(
    problem: ProblemFile,
    trials: Annotated[int, Option(min=1, help="Finished trials that the study should hold.")] = 100,
    timeout: Timeout = None,
    record: Record = None,
    backward: Annotated[bool, Option("--backward", help="Also tune a training step, for --format module.")] = False,
    **shared: Any,
) -> Report:
    """Tune a problem file. The same command resumes, and `export` writes the result. For several files, see `suite`."""
    from autotune.report.progress import live_progress

    with live_progress(trials) as progress:
        given: dict[str, Any] = {"trials": trials, "timeout": timeout, "record": record, "backward": backward}
        report = autotune.search(problem, on_progress=progress, **given | shared)
    export_command, storage = _export_command(problem, **shared), shared["options"].storage
    if backward:
        report["export"] = export_command.replace("-o submission.py", "--format module -o module.py")
    elif report["submission"]:
        report["export"] = export_command
    elif failed := [*report["rejected"], *(trial["number"] for trial in report["first_failures"].values())]:
        report["reproduce"] = f"{export_command} --trial {failed[0]}"
    if storage and Url.parse(storage).secrets and report.keys() & {"export", "reproduce"}:
        report["hint"] = "That URL leaves the password out: put it back, or use PGPASSWORD or ~/.pgpass."
    return report


@command(("study", *CUSTOM_CODE, *RULES, "trial_timeout", *CONDITIONS, "storage"))
def export(
    problem: Annotated[
        Path | None,
        Argument(metavar="PROBLEM", help="A problem file or, for kernelbench-run, also a suite's folder of them."),
    ] = None,
    folder: Annotated[Path | None, Argument(metavar="DIR", help="The run folder, for kernelbench-run.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="The file, or the folder, to write.")] = None,
    format: Annotated[
        str,
        Option(
            help="submission; module, for use in a real model; kernelbench-run, for KernelBench's scripts; "
            "or bundle, of the live models of --study."
        ),
    ] = "submission",
    model: ModelName = None,
    arch: Annotated[list[str] | None, Option(metavar="SM", help="Also build for this GPU, such as 80.")] = None,
    level: FromPath = None,
    problem_id: FromPath = None,
    trial: Annotated[int | None, Option(min=0, help="Gate and write this trial, not the best.")] = None,
    prebuilt: Annotated[
        bool, Option("--prebuilt", help="Put the compiled kernels in, so that it needs only torch and a driver.")
    ] = False,
    verify: Annotated[bool, Option("--verify", help="Build the file in a fresh process, and gate it again.")] = False,
    sanitize: Annotated[bool, Option("--sanitize", help="Also run it under memcheck and racecheck.")] = False,
    **shared: Any,
) -> Report:
    """Write the best kernels as a submission, a module or a bundle."""
    target = folder or output
    if target is None or (folder and (output or format != "kernelbench-run")):
        raise InputError(
            "Write `export PROBLEM -o FILE`, `export PROBLEM --format kernelbench-run DIR`, "
            "or `export --study PATH --format bundle -o DIR`."
        )
    shared |= {"level": level, "problem_id": problem_id, "trial": trial, "verify": verify, "sanitize": sanitize}
    return autotune.export(problem, target, format=format, model=model, prebuilt=prebuilt, arch=arch or (), **shared)


@command(
    (*RULES, *SEARCHING, *CONDITIONS, "storage"),
    status=lambda report: int(all(row["status"] in ("failed", "not_covered") for row in report["rows"])),
    interrupted="Finished rows and trials are kept: run the same command to resume.",
)
def suite(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Problem files, and folders of them.")],
    trials: Annotated[int, Option(min=1, help="Finished trials that each problem should have.")] = SUITE_TRIALS,
    each_stage: Annotated[bool, Option("--each-stage", help="Besides, one trial for each distinct stage.")] = False,
    timeout: Timeout = None,
    compile: Annotated[bool, Option("--compile", help="Also time torch.compile.")] = False,
    retry: Annotated[bool, Option("--retry", help="Run the problems that have no submission again.")] = False,
    refresh: Annotated[bool, Option("--refresh", help="Measure the rows that older templates made again.")] = False,
    csv: Annotated[Path | None, Option(help="Also write the scoreboard to this file, as CSV.")] = None,
    markdown: Annotated[Path | None, Option(help="Also write the scoreboard to this file, as Markdown.")] = None,
    record: Record = None,
    study: Annotated[
        Path | None, Option(help="The folder for rows, studies and exports.", show_default="studies/suite")
    ] = None,
    **shared: Any,
) -> Report:
    """Tune many problems, and print the scoreboard. The same command resumes, on another machine too."""
    from autotune.cli.display import suite_progress

    shared |= {"trials": trials, "timeout": timeout, "compile": compile, "retry": retry, "refresh": refresh}
    shared |= {"csv": csv, "markdown": markdown, "record": record, "study": study, "each_stage": each_stage}
    return autotune.suite(paths, on_progress=suite_progress, **shared)


@command(("study", "trial_timeout", *CONDITIONS), name="eval", status=lambda report: int(not report["correct"]))
def evaluate(
    problem: ProblemFile,
    submission: Annotated[Path, Argument(metavar="SUBMISSION", help="A file that defines ModelNew.")],
    **shared: Any,
) -> Report:
    """Gate and time any ModelNew file."""
    return autotune.evaluate(problem, submission, settings=shared["settings"], options=shared["options"])


@command(("study", "template", "knobs", "no_split", *CONDITIONS))
def plan(problem: ProblemOrModels = None, model: ModelName = None, **shared: Any) -> Report:
    """Show the stages, and what stays in PyTorch. Needs no GPU."""
    return autotune.make_plan(problem, model=model, **shared)


@command(("study", *CONDITIONS, "storage"))
def show(
    problem: Annotated[Path | None, Argument(metavar="PROBLEM", help="Without it, all studies are listed.")] = None,
    model: ModelName = None,
    as_csv: Annotated[bool, Option("--csv", help="Print every trial, in the form that `replay` reads.")] = False,
    **shared: Any,
) -> Report | None:
    """List studies, or show the result of a problem or a live model."""
    if not as_csv:
        return autotune.show(problem, model=model, **shared)
    if not problem or model is not None or "--json" in sys.argv:
        raise InputError("--csv needs a PROBLEM, and does not go with --json or --model.")
    print(autotune.trials_csv(problem, **shared), end="")
    return None


@command(("study", *CONDITIONS, "storage"))
def report(
    output: Annotated[Path, Option("--output", "-o", help="The file to write.")],
    problem: ProblemOrModels = None,
    model: ModelName = None,
    no_compile: Annotated[bool, Option("--no-compile", help="Measure nothing: leave torch.compile out.")] = False,
    **shared: Any,
) -> Report:
    """Write one self-contained page with plots."""
    return autotune.report(problem, output, measure=not no_compile, model=model, **shared)


@command(("study", "settings", "device", "seed"))
def new(
    problem: ProblemFile,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The file to write.", show_default="<problem>.cu.j2")
    ] = None,
    **shared: Any,
) -> Report:
    """Write a working template, to tune with --template."""
    return autotune.new(problem, output, settings=shared["settings"])


@command(("sampler", "seed"))
def replay(
    space: Annotated[Path, Argument(metavar="SPACE", help="A CSV, or .csv.gz, with a column a knob and time_ms.")],
    trials: Annotated[int, Option(min=1, help="Trials a search.")] = 200,
    seeds: Annotated[int, Option(min=1, help="Searches to average.")] = 20,
    batch: Annotated[int, Option(min=1, help="Trials in flight at a time.")] = 8,
    stage: Annotated[str | None, Option(help="Which one, in a recording of several stages.")] = None,
    **shared: Any,
) -> Report:
    """Run a sampler on a recorded space. Needs no GPU."""
    sampler, seed = shared["options"].sampler, shared["options"].seed
    return autotune.replay(space, trials=trials, seeds=seeds, batch=batch, sampler=sampler, seed=seed, stage=stage)


@command((), status=lambda report: 0 if report["ready"]["cpu"] else 2)
def doctor(**shared: Any) -> Report:
    """Check the GPU and the build tools, by running a kernel."""
    return autotune.doctor()


def _export_command(problem: Path, study: Path | None, settings: Mapping[str, Any], options: Options) -> str:
    """The export command, with the flags that find this search's run again."""
    given = [("--study", study), ("--storage", options.storage and Url.parse(options.storage).public)]
    words = [str(problem), *(word for flag, value in given if value for word in (flag, str(value)))]
    words += options.flags(settings)
    return f"autotune export {shlex.join(words)} -o {'tuned' if options.submission else 'submission'}.py"

"""export."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from autotune.api.arguments import checked
from autotune.api.evaluating import evaluate_text
from autotune.api.passes import stored_passes
from autotune.api.prebuilding import prebuilt_texts
from autotune.codegen.module import module_text
from autotune.codegen.prebuilt import is_prebuilt
from autotune.codegen.program import Program
from autotune.codegen.submission import split_header
from autotune.errors import InputError, NoKernelError
from autotune.frontend.custom.stage import with_template
from autotune.frontend.custom.template import Template
from autotune.frontend.plan import Plan
from autotune.frontend.problem.source import Problem
from autotune.measure.build.portable import parse_archs
from autotune.measure.results import RAN_PREBUILT
from autotune.options import Options
from autotune.report import files, summaries
from autotune.report.files import DEFAULTS, STUDIES, PathLike, Settings
from autotune.report.summaries import Report
from autotune.search.builds import Builds, open_builders
from autotune.search.clients import Clients
from autotune.search.constants import Constants
from autotune.search.driver import Driver
from autotune.search.problem import imports_of, plan_in_child, prepare
from autotune.search.problem_stages import ProblemStages, plan_digest, renders_as_gated
from autotune.search.selection import Selection
from autotune.search.store.location import Location, open_study
from autotune.search.store.read_only import copy_if_read_only
from autotune.search.store.records import Run, Winner
from autotune.suite.exports import run_file_name, suite_exports
from autotune.workers.devices import NoGpuError

FORMATS = ("submission", "module", "kernelbench-run", "bundle")
_OUTDATED = "The stored winner is not what the problem, the templates and this autotune give now"


@checked
def export(
    problem: PathLike | None = None,
    output: PathLike | None = None,
    *,
    format: str = FORMATS[0],
    model: str | None = None,
    arch: str | float | Sequence[str | float] = (),
    level: int | None = None,
    problem_id: int | None = None,
    trial: int | None = None,
    prebuilt: bool = False,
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
    "bundle" takes no `problem`: it writes a folder of the study's live models, or of those with `model` in their names.
    `prebuilt` puts the compiled kernels into the file, for the GPU that it was tuned on and for those of `arch`.
    `verify` builds the written file anew, away from the package, and gates it again.
    `sanitize` also runs it under compute-sanitizer.
    """
    if format not in FORMATS:
        raise InputError(f"--format takes {', '.join(FORMATS)}, not {format!r}.")
    if output is None:
        raise InputError("Name what to write, as in output='submission.py'.")
    if format == "bundle":
        from autotune.api.bundling import export_bundle  # it imports torch

        given: dict[str, object] = {"a PROBLEM": problem, "--trial": trial, "--set": settings or None}
        given |= {"--level": level, "--problem-id": problem_id}
        given |= {"--verify": verify or None, "--sanitize": sanitize or None}
        return export_bundle(Path(output).expanduser(), study, model, arch, options, given)
    if problem is None or model is not None:
        raise InputError(
            f"--format {format} takes a PROBLEM{', and no --model' * (model is not None)}. "
            "For live models, write `export --study PATH --format bundle -o DIR`."
        )
    if (archs := parse_archs(arch)) and not prebuilt:
        raise InputError("--arch goes with --prebuilt or a bundle: any other export builds for the GPU that it finds.")
    problem, output, as_module = Path(problem), Path(output), format == "module"
    if format == "kernelbench-run":
        if os.path.exists(output) and not output.is_dir():
            raise InputError(f"{output} is a file. For kernelbench-run, name the run's folder.")
        if problem.is_dir() or (study and Path(study).is_dir()):
            if trial is not None or (problem_id is not None and problem.is_dir()):
                raise InputError("--trial and --problem-id belong to one problem's study, and not to a suite.")
            texts, report = suite_exports(problem, Path(study or STUDIES / "suite"), settings or {}, options)
            written = _run_folder(texts, output, level, problem_id)
            report |= {"output": str(output), "format": format}
            return _write_suite(written, report, archs if prebuilt else None, options, verify=verify, sanitize=sanitize)
    elif (level, problem_id) != (None, None):
        raise InputError("--level and --problem-id go with --format kernelbench-run.")

    source = options.problem(problem, settings)
    if format == "kernelbench-run":
        output /= run_file_name(problem, level, problem_id)
    run, location = files.latest_run(source, study, options)
    files.require_writable(output, [source.path, location, options.template, options.submission])
    is_ours = run.conditions["own_code"] != "--submission"  # and so rendered from a plan
    if as_module and not is_ours:
        raise InputError("--format module is for templates: a --submission launches its kernels in a way of its own.")
    if prebuilt and not is_ours:
        raise InputError("--prebuilt is for templates: a --submission builds its kernels in a way of its own.")
    options = replace(options, device=options.device or run.conditions["device_type"])
    winner, plan, warnings = run.winner, None, []
    if trial is not None or not _is_decided(source, run, options):
        run, plan = _made_anew(source, run, location, options, trial)
    elif winner and winner.submission:
        plan = _plan_as_gated(source, run, winner) if is_ours else None
        if plan is None and (is_ours or _has_other_imports(source, run)):
            run, plan = _gated_again(source, run, winner, options)
            warnings.append(
                f"{_OUTDATED}, so its configuration was built and gated again, on {run.conditions['device']}. "
                "`autotune search` tunes it anew."
            )
    assert run.winner is not None
    passes, outdated = stored_passes(run) if as_module else ("", [])
    warnings += [*outdated, *_edits_since(run.winner)]
    if not (text := run.winner.submission or "") and not passes:
        raise NoKernelError(summaries.why_no_submission(run, run.winner))
    if as_module:  # PyTorch may have won without gradients, and only then
        plan = plan or plan_in_child(source, for_host=not run.on_gpu)
        program = Program.of(plan, run.winner.kernels, run.conditions["device_type"])
        text = module_text(program, split_header(text)[0], passes)
    report = summaries.of_run(run, location) | {"output": str(output), "format": format, "warnings": warnings}
    if prebuilt:
        built, report["prebuilt"], told = prebuilt_texts({output: text}, archs)
        text, report["warnings"] = built[output], warnings + told
    files.write(output, text)
    report |= {"tuned_backward": bool(passes)} if as_module else {}
    if verify or sanitize:
        report["verification"] = _verified(source, text, output, options, plan, sanitize=sanitize, as_module=as_module)
    return report


def _run_folder(
    texts: Sequence[tuple[Problem, str]], output: Path, level: int | None, problem_id: int | None
) -> dict[Path, tuple[Problem, str]]:
    """The file for each of a suite's submissions, with its problem and its text. All can be written."""
    written: dict[Path, tuple[Problem, str]] = {}
    for source, text in texts:
        if (file := output / run_file_name(source.path, level, problem_id)) in written:
            raise InputError(f"{written[file][0].path} and {source.path} would both be {file.name}.")
        files.require_writable(file, [source.path])
        written[file] = source, text
    return written


def _write_suite(
    written: dict[Path, tuple[Problem, str]],
    report: Report,
    archs: Sequence[str] | None,
    options: Options,
    *,
    verify: bool,
    sanitize: bool,
) -> Report:
    """With `archs`, even an empty list, the files are prebuilt."""
    texts = {file: text for file, (_, text) in written.items()}
    if archs is not None:
        texts, report["prebuilt"], told = prebuilt_texts(texts, archs)
        report["warnings"] += told
    for file, text in texts.items():
        files.write(file, text)
    options = replace(options, device=options.device or ("cuda" if report["on_gpu"] else "cpu"))
    for file, (source, _) in written.items() if verify or sanitize else ():
        _verified(source, texts[file], file, options, sanitize=sanitize)
    names = {str(source.path): str(file) for file, (source, _) in written.items()}
    return report | {"files": names, "verified": verify or sanitize}


def _verified(
    source: Problem, text: str, output: Path, options: Options, plan: Plan | None = None, **how: bool
) -> Report:
    report = evaluate_text(source, text, output, options, alone=True, plan=plan, **how)
    if not report["correct"]:
        raise NoKernelError(f"{output} was written, but fails verification: {report['detail']}")
    if is_prebuilt(text) and RAN_PREBUILT not in report["checks"]:
        raise NoKernelError(f"{output} was written, but cannot be verified here. {' '.join(report['notes'])}")
    return report


def _is_decided(source: Problem, run: Run, options: Options) -> bool:
    """Whether the stored winner was chosen from all the trials, under any rule that is named now."""
    winner = run.winner
    if winner is None or winner.trials != len(run.trials):
        return False
    named = {name: rule for name, rule in options.rules.items() if rule != DEFAULTS.rules[name]}
    if len(run.winning_trials()) == len(winner.stages) and not winner.library_ops:
        named.pop("library", None)  # it leaves nothing to PyTorch as it is
    if any(rule != winner.options[name] for name, rule in named.items()):
        return False
    if run.conditions["own_code"] == "--submission":
        return _has_other_imports(source, run) or not (options.submission or winner.is_damaged)
    if options.template and winner.template:  # an edited one makes other trials, which the study has to hold
        return Template.read(Path(options.template)).has_text_of(Template.of_stored(winner.template))
    return True


def _edits_since(winner: Winner) -> list[str]:
    """A warning, if the winner's template is still there and is no longer what was tuned."""
    with contextlib.suppress(InputError):
        stored = Template.of_stored(winner.template) if winner.template else None
        if stored and not Template.read(stored.path).has_text_of(stored):
            return [f"{stored.path} or a header has been edited. This is the kernel as it was tuned: search again."]
    return []


def _has_other_imports(source: Problem, run: Run) -> bool:
    return run.conditions.get("imports") != imports_of(source)


def _plan_as_gated(source: Problem, run: Run, winner: Winner) -> Plan | None:
    """Today's plan, if the winner still renders from it to the very text that was gated. Then no GPU is needed."""
    if not winner.kernels or winner.is_damaged:
        return None
    plan = plan_in_child(source, for_host=not run.on_gpu)
    if winner.template:
        plan = with_template(plan, Template.of_stored(winner.template))
    is_same = plan_digest(plan) == run.conditions["plan"]
    return plan if is_same and renders_as_gated(plan, winner, run.conditions["device_type"]) else None


def _gated_again(source: Problem, run: Run, winner: Winner, options: Options) -> tuple[Run, Plan | None]:
    """The run under today's conditions, with its winner's configurations gated under them. Nothing is stored."""
    as_chosen = replace(options, library=options.library and winner.options["library"], split=winner.options["split"])
    with contextlib.ExitStack() as stack:
        subject, clients, builds = _prepared(stack, source, run, as_chosen, _OUTDATED)
        winner = Selection(subject, run, clients, builds).gated_again()
    return replace(run, conditions=subject.conditions, winner=winner), subject.plan


def _made_anew(
    source: Problem, run: Run, location: Location, options: Options, trial: int | None
) -> tuple[Run, Plan | None]:
    """The run with the given trial as its winner, or else with the best, which is also stored; and their plan."""
    with contextlib.ExitStack() as stack:
        subject, clients, builds = _prepared(stack, source, run, options, "This is not the study's stored winner")
        if changed := summaries.differences(run.conditions, subject.conditions):
            raise InputError(f"The trials in {location} differ from today in: {changed}. Run `autotune search` again.")
        if trial is not None:
            return replace(run, winner=Selection(subject, run, clients, builds).with_trial(trial)), subject.plan
        if isinstance(location, Path):  # an export need not keep the winner that it finds
            location = stack.enter_context(copy_if_read_only(location))
        driver = Driver(subject, clients, stack.enter_context(open_study(location, writing=True)))
        if not driver.has_winner():
            driver.select(builds)
        return driver.run, subject.plan


def _prepared(
    stack: contextlib.ExitStack, source: Problem, run: Run, options: Options, reason: str
) -> tuple[ProblemStages | Constants, Clients, Builds]:
    """What it takes to build and gate a run's kernels. `reason` says why an export has to."""
    needs = f"{reason}, so it has to be built and gated again"
    if (flag := run.conditions["own_code"]) and not (options.template or options.submission):
        raise InputError(f"{needs}, which needs the search's {flag} and --knob options.")
    try:
        subject, clients, device_pool = prepare(stack, source, options)
    except NoGpuError:
        raise InputError(
            f"{needs} on a GPU, and torch finds none here (--device {options.device}). Nothing was written, and the "
            f"study is as it was: run this command on a machine with a GPU. It was tuned on {run.conditions['device']}."
        ) from None
    return subject, clients, Builds(stack.enter_context(open_builders(device_pool, options)))

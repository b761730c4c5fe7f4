"""show, report and replay."""

from pathlib import Path

from autotune.api.arguments import checked
from autotune.api.evaluating import evaluate_text
from autotune.errors import InputError, StorageError
from autotune.measure.build.cache import shared_study
from autotune.options import Options
from autotune.report import summaries
from autotune.report.files import (
    DEFAULTS,
    STUDIES,
    PathLike,
    Settings,
    latest_run,
    live_runs,
    require_one_subject,
    require_writable,
    runs_in,
    write,
)
from autotune.report.html import page, page_of_runs
from autotune.report.insights import knob_importance, limit
from autotune.report.summaries import Report
from autotune.search.samplers.space_csv import to_csv
from autotune.search.store.location import InDatabase, Location, name_of, require_no_url, study_names
from autotune.search.store.records import Run
from autotune.url import Url


@checked
def show(
    problem: PathLike | None = None,
    *,
    study: PathLike | None = None,
    model: str | None = None,
    settings: Settings = None,
    options: Options = DEFAULTS,
) -> Report:
    """One problem's latest run or, with no problem, a list of all runs.

    With `study` or `model`, the graphs of live models are in `models`, and not in the list.
    """
    require_one_subject(problem, model)
    if problem is not None:
        run, path = latest_run(options.problem(problem, settings), study, options, any_gate=True)
        stages = dict.fromkeys(trial.stage for trial in run.trials)
        return _with_limit(run, path) | {"importance": {stage: knob_importance(run, stage) for stage in stages}}
    if model is not None:
        runs, path = live_runs(study, model, options)
        return {"studies": [], "models": [_with_limit(run, path) for run in runs], "warnings": []}
    listed, models, unreadable = [], [], []
    for path in _locations(study, options):
        try:
            runs = runs_in(path)
            listed += [summaries.of_run(run, path) for run in runs if not (study and run.is_live)]
            models += [_with_limit(run, path) for run in runs if study and run.is_live]
        except InputError as error:
            if study or isinstance(error, StorageError):
                raise
            unreadable.append(str(error))
    return {"studies": listed, "models": models, "warnings": unreadable}


def _with_limit(run: Run, path: Location) -> Report:
    found = summaries.of_run(run, path)
    return found | {"limit": limit(run, found)}


def _locations(study: PathLike | None, options: Options) -> list[Location]:
    given = [require_no_url(Path(study))] if study else []
    if options.storage is None:
        return [*(given or [*sorted(STUDIES.glob("*.db")), *filter(Path.exists, [shared_study()])])]
    url = Url.parse(options.storage)
    return [InDatabase(url, str(name)) for name in given or study_names(url)]


@checked
def trials_csv(
    problem: PathLike, *, study: PathLike | None = None, settings: Settings = None, options: Options = DEFAULTS
) -> str:
    """A CSV of the latest run, in the form that `replay` reads."""
    return to_csv(latest_run(options.problem(problem, settings), study, options, any_gate=True)[0])


@checked
def report(
    problem: PathLike | None = None,
    output: PathLike | None = None,
    *,
    measure: bool = True,
    study: PathLike | None = None,
    model: str | None = None,
    settings: Settings = None,
    options: Options = DEFAULTS,
) -> Report:
    """Writes one page: of a problem's latest run or, with no problem, of the study's live models.

    With `measure`, and on the study's own GPU, a problem's winner is first timed beside torch.compile.
    """
    require_one_subject(problem, model)
    if output is None:
        raise InputError("Name the page to write, as in output='report.html'.")
    output = Path(output)
    if problem is None:
        runs, path = live_runs(study, model, options)
        require_writable(output, [path])
        models = [summaries.of_run(run, path) for run in runs]
        write(output, page_of_runs(list(zip(runs, models, strict=True))))
        return {"models": models, "output": str(output), "warnings": []}
    source = options.problem(problem, settings)
    run, path = latest_run(source, study, options, any_gate=True)
    require_writable(output, [source.path, path])
    found, warnings = summaries.of_run(run, path), []
    if measure and found["on_gpu"] and run.winner and run.winner.submission:
        try:
            on_gpu = Options(device=options.device or "cuda", seed=options.seed, mode=options.mode, gate=found["gate"])
            fresh = evaluate_text(source, run.winner.submission, Path(name_of(path)), on_gpu, against_compile=True)
            if fresh["device"] != found["device"] or not fresh["correct"]:
                raise InputError(fresh["detail"] or f"This GPU is {fresh['device']}, not {found['device']}.")
            figures = ("eager_ms", "speedup", "slower_than_eager", "floor_ms", "floor_by", "compile_ms")
            found |= {name: fresh[name] for name in figures} | {"notes": fresh["notes"]}
            found["best"]["ms"] = fresh["ms"]
        except InputError as error:
            warnings.append(f"torch.compile was not timed. {error}")
    write(output, page(run, found))
    return found | {"output": str(output), "warnings": warnings}


@checked
def replay(
    space: PathLike,
    *,
    trials: int = 200,
    seeds: int = 20,
    batch: int = 8,
    sampler: str = "gp",
    seed: int = 0,
    stage: str | None = None,
) -> Report:
    """Runs a sampler on a recorded space."""
    from autotune.search.samplers.replay import score_sampler  # Optuna is slow to import

    sampler = Options(sampler=sampler).sampler  # which refuses an unknown one
    return score_sampler(sampler, Path(space), stage, trials=trials, seeds=seeds, batch=batch, seed=seed)

"""Finding studies, and writing results without harming anything."""

import contextlib
import os
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.frontend.problem.source import Problem
from autotune.measure.build.cache import shared_study
from autotune.options import Options
from autotune.report import summaries
from autotune.report.mismatch import listed, why_no_run
from autotune.search import known
from autotune.search.store.location import InDatabase, Location, file_of, open_study, require_no_url
from autotune.search.store.records import Run
from autotune.url import Url

STUDIES = Path("studies")
DEFAULTS = Options()
PathLike = str | os.PathLike[str]
Settings = Mapping[str, Any] | None


def study_location(problem: Problem, study: PathLike | None, options: Options) -> Location:
    given = require_no_url(Path(study)) if study else None
    if options.storage is None:
        return given or STUDIES / f"{problem.path.stem}.db"
    return InDatabase(Url.parse(options.storage), str(given or problem.path.stem))


def runs_in(path: Location) -> list[Run]:
    from autotune.search.store.trials import read_runs  # Optuna is slow to import

    with open_study(path, writing=False) as storage:
        return read_runs(storage)


def runs_of(problem: Problem, runs: Iterable[Run], options: Options) -> list[Run]:
    """The problem's runs, the likeliest meant first: with trials, under the options' gate, on a GPU, and latest."""
    custom = "--template" if options.template else "--submission" if options.submission else None
    matching = [
        run
        for run in runs
        if run.conditions["problem"] == problem.digest
        and run.mode == problem.mode
        and options.device_type in (None, run.conditions["device_type"])
        and custom in (None, run.conditions.get("own_code"))
        and options.gate in (DEFAULTS.gate, summaries.gate_of(run))  # the default may just be a flag left out
    ]

    def rank(run: Run) -> tuple[bool, bool, bool, float]:
        return bool(run.trials), summaries.gate_of(run) == options.gate, run.on_gpu, run.last_used

    return sorted(matching, key=rank, reverse=True)


def latest_run(
    problem: Problem, study: PathLike | None, options: Options, *, any_gate: bool = False
) -> tuple[Run, Location]:
    """The problem's latest run, and where its study is. With `any_gate`, one under another gate may stand in."""
    path = study_location(problem, study, options)
    if isinstance(path, Path) and not study and not os.path.exists(path):
        raise InputError(
            f"There is no study at {path}. Run `autotune search {shlex.quote(str(problem.path))}` first. "
            "If it ran in another folder or with --study, name that file in --study."
        )
    runs = runs_in(path)
    if not (matching := runs_of(problem, runs, options)):
        raise InputError(why_no_run(problem, path, runs))
    if (gate := summaries.gate_of(matching[0])) != options.gate and not any_gate:
        raise InputError(f"{path} has trials of {problem.path} only under the {gate} gate. Add --gate {gate}.")
    return matching[0], path


def live_location(study: PathLike | None, options: Options) -> Location:
    """The given study, or else the one that live models share."""
    if options.storage is None:
        return require_no_url(Path(study)).expanduser() if study else shared_study()  # as the backend reads it
    if not study:
        raise InputError("With --storage, name a PROBLEM or a --study.")
    return InDatabase(Url.parse(options.storage), str(require_no_url(Path(study))))


def live_runs(study: PathLike | None, model: str | None, options: Options) -> tuple[list[Run], Location]:
    """The graphs of live models whose names contain `model`, the latest first, and where their study is."""
    path = live_location(study, options)
    if not study and not shared_study().exists():
        raise InputError(f"Name a PROBLEM or a --study: no live model has been tuned into {path} yet.")
    runs = runs_in(path)
    if not (live := [run for run in runs if run.is_live]):
        raise InputError(f"{path} has no live model, so name a PROBLEM. It holds: {listed(runs)}.")
    if not (named := [run for run in live if (model or "").casefold() in run.problem.casefold()]):
        raise InputError(f"{path} has no live model with {model!r} in its name. It holds: {listed(live)}.")
    return named, path


def require_one_subject(problem: PathLike | None, model: str | None) -> None:
    if problem is not None and model is not None:
        raise InputError("--model picks among live models, so it does not go with a PROBLEM.")


def require_writable(output: Path, precious: Iterable[Location | None]) -> None:
    if os.path.isdir(output):  # Path's would raise where a folder may not be entered
        raise InputError(f"{output} is a folder. Name the file to write.")
    files = map(file_of, filter(None, precious))
    if os.path.exists(output) and any(file and file.exists() and output.samefile(file) for file in files):
        raise InputError(f"Writing to {output} would overwrite a file that this command reads.")


def require_recordable(table: PathLike | None, options: Options, *, on_gpu: bool) -> None:
    """Checks --record before the work whose result would have nowhere to go."""
    if table and options.vary:
        raise InputError("--record keeps the time of one shape, so it does not go with --vary.")
    if table and not on_gpu:
        raise InputError("--record needs a GPU's results: times on the host say nothing about one.")
    if table:
        _present_entries(Path(table))


def record_entries(table: PathLike | None, entries: Iterable[known.Entry]) -> summaries.Report:
    """Adds the entries to the table of --record, if there is one."""
    if not table:
        return {}
    present = _present_entries(table := Path(table))
    merged = known.merged(present, entries)
    write(table, known.to_csv(merged))
    return {"recorded": {"table": str(table), "changed": sum(entry not in present for entry in merged)}}


def _present_entries(table: Path) -> list[known.Entry]:
    """Reads a table that may be new. Any other file is refused, and so never overwritten."""
    return known.read_table(table) if table.exists() and (table.is_dir() or table.stat().st_size) else []


def write(output: Path, text: str) -> None:
    """Writes a file by a rename, so that a full disk leaves an older export whole."""
    draft = output.with_name(f".{output.name}.{os.getpid()}")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        if output.exists() and not output.is_file():  # a pipe or a device
            output.write_text(text, encoding="utf-8")
            return
        draft.write_text(text, encoding="utf-8")
        draft.replace(output)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise InputError(f"Cannot write {output}: {error.strerror}.") from None

"""Finding studies, and writing results without harming anything."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.frontend.problem.source import Problem
from autotune.options import Options
from autotune.report import summaries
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


def latest_run(problem: Problem, study: PathLike | None, options: Options) -> tuple[Run, Location]:
    """The problem's latest run, and where its study is. A run on a GPU comes before one on the host."""
    path = study_location(problem, study, options)
    runs, device_type = runs_in(path), options.device_type
    custom = "--template" if options.template else "--submission" if options.submission else None
    matching = [
        run
        for run in runs
        if run.conditions["problem"] == problem.digest
        and run.mode == problem.mode
        and device_type in (None, run.conditions["device_type"])
        and custom in (None, run.conditions["own_code"])
    ]
    if not matching:
        raise InputError(
            f"{path} has no trials of this version of {problem.path}, with these --set values, this --mode, --tf32, "
            f"--dtype and --vary, and this device. It holds: {'; '.join(map(summaries.one_line, runs)) or 'nothing'}."
        )
    return max(matching, key=lambda run: (bool(run.trials), run.on_gpu, run.last_used)), path


def require_writable(output: Path, precious: Iterable[Location | None]) -> None:
    if output.is_dir():
        raise InputError(f"{output} is a folder. Name the file to write.")
    files = map(file_of, filter(None, precious))
    if output.exists() and any(file and file.exists() and output.samefile(file) for file in files):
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

"""Reading a suite's submissions back from its folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autotune.errors import InputError, NoKernelError
from autotune.frontend.problem.source import Problem
from autotune.options import Options
from autotune.report import summaries as reports
from autotune.report.files import runs_in
from autotune.suite.problems import SuiteProblem, find_entrants
from autotune.suite.result_store import ResultStore
from autotune.suite.row import Row, Status


@dataclass
class Exports:
    on_gpu: bool
    warnings: list[str]
    texts: list[tuple[Problem, str]] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)  # why each other problem has none


def suite_exports(problems: Path, folder: Path, settings: Mapping[str, Any], options: Options) -> Exports:
    """Those of a GPU, if it has any and the device is not the host. The two are never mixed."""
    entrants, _ = find_entrants([problems], settings, options, outside=folder)
    for on_gpu in (True, False) if options.device is None else (options.device_type != "cpu",):
        shelf = ResultStore(folder, options, on_gpu=on_gpu)
        if rows := {each.name: row for each in entrants if each.problem and (row := shelf.read(each.key))}:
            break
    else:
        raise InputError(
            f"{folder} has no suite's results for {problems} with these options. "
            "Give the --study, --set, --mode, --dtype, --vary and other options that `autotune suite` had."
            + _held_instead(folder, entrants)
        )
    found = Exports(on_gpu, shelf.warnings)
    found.warnings += ["These were not tuned on a GPU, and each file says so."] * (not on_gpu)
    for entrant in entrants:
        if not (entrant.problem and (row := rows.get(entrant.name))):
            found.missing[entrant.name] = entrant.unreadable or "not run"
            continue
        try:
            found.texts.append((entrant.problem, _submission(shelf, entrant.key, row)))
        except NoKernelError as error:
            found.missing[entrant.name] = str(error)
    if not found.texts:
        reasons = {why: name for name, why in reversed(found.missing.items())}
        listed = "".join(f" {name}: {why.rstrip('.')}." for why, name in reversed(reasons.items()))
        raise NoKernelError(f"No problem of {problems} has a submission in {folder}.{listed}")
    return found


def _submission(shelf: ResultStore, key: str, row: Row) -> str:
    if row.status != Status.TUNED:
        raise NoKernelError(row.reason or row.status)
    if shelf.is_outdated(row):
        raise NoKernelError("It is outdated, made by older templates: `autotune suite --refresh` makes it again.")
    try:
        return shelf.submission(key, row)
    except InputError as error:
        raise NoKernelError(f"{error} `autotune suite` makes it again.") from None


def _held_instead(folder: Path, entrants: Sequence[SuiteProblem]) -> str:
    """The runs of one problem show which options those were."""
    names = {entrant.key.rpartition("-")[0] for entrant in entrants}
    studies = [study for study in sorted(folder.glob("*/*.db")) if study.stem.rpartition("-")[0] in names]
    runs = runs_in(studies[0]) if studies else []
    return f" It holds, for one: {'; '.join(map(reports.one_line, runs))}." if runs else ""

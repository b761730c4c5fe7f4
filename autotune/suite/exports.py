"""A suite's submissions, read back from its folder, and the names that KernelBench's scripts expect of them."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from autotune.errors import InputError, NoKernelError
from autotune.frontend.problem.source import Problem
from autotune.options import Options
from autotune.report.files import runs_in
from autotune.report.summaries import Report, one_line
from autotune.suite.problems import SuiteProblem, find_problems
from autotune.suite.result_store import ResultStore
from autotune.suite.row import Row, Status


def suite_exports(
    path: Path, folder: Path, settings: Mapping[str, Any], options: Options
) -> tuple[list[tuple[Problem, str]], Report]:
    """The submissions, and a report on the rest. They are a GPU's if it has any, and never mixed with the host's."""
    problems, _ = find_problems([path], settings, options, outside=folder)
    for on_gpu in (True, False) if options.device is None else (options.device_type != "cpu",):
        results = ResultStore(folder, options, on_gpu=on_gpu)
        if rows := {each.name: row for each in problems if each.source and (row := results.read(each.key))}:
            break
    else:
        raise InputError(
            f"{folder} has no suite's results for {path} with these options. "
            "Give the --study, --set, --mode, --dtype, --vary and other options that `autotune suite` had."
            + _held_instead(folder, problems)
        )
    texts, missing = [], {}
    for problem in problems:
        try:
            if not (problem.source and (row := rows.get(problem.name))):
                raise NoKernelError(problem.unreadable or "not run")
            texts.append((problem.source, _submission(results, problem.key, row)))
        except NoKernelError as error:
            missing[problem.name] = str(error)
    if not texts:
        reasons = {why: name for name, why in reversed(missing.items())}
        listed = "".join(f" {name}: {why.rstrip('.')}." for why, name in reversed(reasons.items()))
        raise NoKernelError(f"No problem of {path} has a submission in {folder}.{listed}")
    warnings = results.warnings + ["These were not tuned on a GPU, and each file says so."] * (not on_gpu)
    return texts, {"missing": missing, "on_gpu": on_gpu, "warnings": warnings}


def run_file_name(problem: Path, level: int | None = None, problem_id: int | None = None) -> str:
    """A submission's name in a run's folder. What is not given is read from a path like level2/87_Name.py."""
    if level is None and (found := re.fullmatch(r"level[_-]?([0-9]+)", Path(os.path.abspath(problem)).parent.name)):
        level = int(found[1])
    if problem_id is None and (found := re.match(r"([0-9]+)(_|$)", problem.stem)):
        problem_id = int(found[1])
    if lacking := [flag for flag, number in (("--level", level), ("--problem-id", problem_id)) if number is None]:
        raise InputError(f"{problem} is no path like level2/87_Name.py, so it needs {' and '.join(lacking)}.")
    if not all(type(number) is int and number >= 0 for number in (level, problem_id)):
        raise InputError(f"A level and a problem's id are whole numbers, and not {level!r} and {problem_id!r}.")
    return f"level_{level}_problem_{problem_id}_sample_0_kernel.py"


def _submission(results: ResultStore, key: str, row: Row) -> str:
    if row.status != Status.TUNED:
        raise NoKernelError(row.reason or row.status)
    if results.is_outdated(row):
        raise NoKernelError("It is outdated, made by older templates: `autotune suite --refresh` makes it again.")
    try:
        return results.submission(key, row)
    except InputError as error:
        raise NoKernelError(f"{error} `autotune suite` makes it again.") from None


def _held_instead(folder: Path, problems: Sequence[SuiteProblem]) -> str:
    """A sentence on the runs of one problem, which show the options that the suite had."""
    names = {problem.key.rpartition("-")[0] for problem in problems}
    studies = [study for study in sorted(folder.glob("*/*.db")) if study.stem.rpartition("-")[0] in names]
    runs = runs_in(studies[0]) if studies else []
    return f" It holds, for one: {'; '.join(map(one_line, runs))}." if runs else ""

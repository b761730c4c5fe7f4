"""The names under which KernelBench's scripts look for submissions in a run's folder."""

import os
import re
from pathlib import Path

from autotune.errors import InputError


def run_file_name(problem: Path, level: int | None = None, problem_id: int | None = None) -> str:
    """What is not given is read from a path like level2/87_Name.py."""
    if level is None and (found := re.fullmatch(r"level[_-]?([0-9]+)", Path(os.path.abspath(problem)).parent.name)):
        level = int(found[1])
    if problem_id is None and (found := re.match(r"([0-9]+)(_|$)", problem.stem)):
        problem_id = int(found[1])
    if lacking := [flag for flag, number in (("--level", level), ("--problem-id", problem_id)) if number is None]:
        raise InputError(f"{problem} is no path like level2/87_Name.py, so it needs {' and '.join(lacking)}.")
    if not all(type(number) is int and number >= 0 for number in (level, problem_id)):
        raise InputError(f"A level and a problem's id are whole numbers, and not {level!r} and {problem_id!r}.")
    return f"level_{level}_problem_{problem_id}_sample_0_kernel.py"

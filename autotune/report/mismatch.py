"""Why a study has no run of the problem as it was named, and what to write instead."""

import ast
import contextlib
import itertools
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath

from autotune.errors import InputError
from autotune.frontend.problem.source import Problem
from autotune.options import Options
from autotune.report import summaries
from autotune.search.store.location import Location
from autotune.search.store.records import Run

MOST_GUESSES = 256  # at the settings of one run


def why_no_run(problem: Problem, study: Location, runs: Sequence[Run]) -> str:
    of_files = sorted((run for run in runs if not run.is_live), key=lambda run: (not run.trials, -run.last_used))
    name, search = problem.path.name, f"`autotune search {shlex.quote(str(problem.path))}`"
    if found := next((pair for run in of_files for pair in _as_searched(problem, run)), None):
        run, flags = found
        custom = f" and its {code}" if (code := run.conditions.get("own_code")) else ""
        return (
            f"{study} has no trials of {name} with these options. Give those that its search had, and no others: "
            f"`{shlex.join(flags)}`{custom}. Or run {search} with the present ones."
        )
    if any(PurePath(run.problem).name == name for run in of_files):
        return (
            f"{study} has no trials of this version of {name}: its code has changed since the search. "
            f"Run {search} again; the trials of stages that are still the same count."
        )
    return f"{study} has no trials of {name}. Give another --study, or run {search}. It holds: {listed(runs)}."


def listed(runs: Sequence[Run]) -> str:
    return "; ".join(map(summaries.one_line, runs)) or "nothing"


def _as_searched(problem: Problem, run: Run) -> Iterator[tuple[Run, list[str]]]:
    """The run with its search's flags, if it is of this very file.

    On the host a run's settings also hold what was shrunk, so only the digest tells which of them the user gave.
    """
    conditions, names = run.conditions, list(run.conditions["settings"])
    options = Options(
        device=conditions["device_type"],
        mode=run.mode,
        tf32=bool(conditions.get("tf32")),
        dtype=conditions.get("dtype"),
        vary={name: (low, high) for name, (low, high) in conditions.get("vary", {}).items()},
        gate=summaries.gate_of(run),
    )
    subsets = (subset for count in range(len(names)) for subset in itertools.combinations(names, count))
    for subset in itertools.islice(itertools.chain([tuple(names)], subsets), MOST_GUESSES):
        with contextlib.suppress(InputError, ValueError, SyntaxError):
            settings = {name: ast.literal_eval(conditions["settings"][name]) for name in subset}
            searched = replace(problem, settings=settings, tf32=options.tf32, dtype=options.dtype, vary=options.vary)
            if searched.digest == conditions["problem"]:
                yield run, options.flags(settings)

"""What the recorded figures say about a run, for the page and the terminal alike."""

import math
import random
from collections.abc import Sequence
from typing import Any

from autotune.report.summaries import Report
from autotune.search.store.records import Run, Trial

FEWEST_TRIALS = 12  # for knob importance
LAUNCH_MS = 0.008  # an empty kernel takes a few microseconds between two events
NEAR_FLOOR = 0.8
LOW_OCCUPANCY = 0.35
_RESOURCES = {"memory": "memory bandwidth", "arithmetic": "arithmetic throughput"}


def timed(run: Run, stage: str | None = None) -> list[Trial]:
    """The passed trials whose time has a logarithm, fastest first."""
    return [trial for trial in run.passed(stage) if 0 < (trial.verdict.ms or 0) < math.inf]


def floor_name(report: Report) -> str:
    return f"{report['floor_by']} floor" if report.get("floor_by") in _RESOURCES else "floor"


def limit(run: Run, report: Report) -> str | None:
    """One sentence on what limits the winner; None without a winner that was timed on a GPU."""
    ms = report["best"] and report["best"]["ms"]
    if not (report["on_gpu"] and report["submission"] and ms):
        return None
    share = (report.get("floor_ms") or 0) / ms
    reached = f"{min(share, 1):.0%}" if share >= 0.01 else "under 1%"
    reaches = f"reaches {reached} of the speed that the {floor_name(report)} allows"
    if share >= NEAR_FLOOR:
        resource = _RESOURCES.get(report.get("floor_by", ""), "the hardware")
        return f"The winner is limited by {resource}: it {reaches}, so little is left to tune."
    if ms < LAUNCH_MS and share < 0.5:
        return f"The winner is launch-bound: it takes {1e3 * ms:.2g} microseconds, and a launch alone takes a few."
    left_ms = (1 - report.get("replaced_share", 1)) * (report.get("eager_ms") or 0)
    if left_ms > ms / 2:
        return (
            f"The winner is limited by what is left to PyTorch, which takes about {min(left_ms, ms):.3g} "
            f"of its {ms:.3g} ms."
        )
    kernel = _slowest_kernel(run)
    if not share:
        return kernel and f"No floor was measured for the winner; {kernel}."
    return f"The winner {reaches}; {kernel or 'no recorded figure explains the rest'}."


def knob_importance(run: Run, stage: str) -> dict[str, float]:
    """Each knob's share of the spread in log time, largest first. Knobs that never varied are left out."""
    trials = timed(run, stage)
    times = [math.log(trial.verdict.ms or 0) for trial in trials]
    if len(trials) < FEWEST_TRIALS or times[0] == times[-1]:
        return {}
    knobs = sorted({knob for trial in trials for knob in trial.config})
    columns = [(knob, column) for knob in knobs for column in _columns([trial.config.get(knob) for trial in trials])]
    if not columns:
        return {}

    from sklearn.ensemble import ExtraTreesRegressor  # slow to import

    forest = ExtraTreesRegressor(n_estimators=48, min_samples_leaf=2, random_state=0)
    forest.fit(list(zip(*(column for _, column in columns), strict=True)), times)
    shares: dict[str, float] = {}
    for (knob, _), share in zip(columns, forest.feature_importances_, strict=True):
        shares[knob] = shares.get(knob, 0.0) + max(0.0, float(share))
    total = sum(shares.values())
    return {knob: shares[knob] / total for knob in sorted(shares, key=lambda knob: -shares[knob])} if total else {}


def _columns(values: Sequence[Any]) -> list[list[float]]:
    """A knob's features: numbers by rank, anything else one column a value."""
    present = [value for value in values if value is not None]
    distinct = list(dict.fromkeys(present))
    if len(distinct) < 2:
        return []
    # Marking a knob as absent would credit it with its variant's effect; a random value says nothing.
    chance = random.Random(0)
    filled = [chance.choice(present) if value is None else value for value in values]
    if all(isinstance(value, int | float) for value in distinct):
        ranks = {value: float(rank) for rank, value in enumerate(sorted(distinct))}
        return [[ranks[value] for value in filled]]
    return [[float(value == option) for value in filled] for option in distinct]


def _slowest_kernel(run: Run) -> str | None:
    """A clause on the spills and occupancy of the kernel that takes most of the winner's time."""
    used = [stage for stage in (run.winner.stages if run.winner else ()) if stage.trial is not None]
    repeats = {part.name: part.repeats for part in run.parts}
    stage = max(used, key=lambda stage: (stage.ms or 0) * repeats.get(stage.name, 1), default=None)
    if stage is None or stage.trial is None or (trial := run.trial(stage.trial)) is None:
        return None
    verdict, clauses = trial.verdict, []
    if verdict.spill_bytes is not None:
        clauses.append(f"spills {verdict.spill_bytes} bytes" if verdict.spill_bytes else "does not spill")
    if verdict.occupancy:
        registers = f" with {verdict.registers} registers a thread" if verdict.registers else ""
        clauses.append(f"runs at {verdict.occupancy:.0%} occupancy{registers}")
    if not clauses:
        return None
    subject = "its kernel" if len(used) == 1 else f"its slowest kernel, {stage.name},"
    return f"{subject} {' and '.join(clauses)}{_evidence(trial, timed(run, stage.name))}"


def _evidence(winner: Trial, trials: Sequence[Trial]) -> str:
    """A clause on whether avoiding spills or low occupancy paid in the other trials."""
    occupancy = winner.verdict.occupancy
    if winner.verdict.spill_bytes:
        kind, others = "without spills", [trial for trial in trials if trial.verdict.spill_bytes == 0]
    elif occupancy and occupancy < LOW_OCCUPANCY:
        kind = "at higher occupancy"
        others = [trial for trial in trials if (trial.verdict.occupancy or 0) > occupancy]
    else:
        return ", so neither explains the rest" if occupancy and winner.verdict.spill_bytes == 0 else ""
    if not others:
        return f", and no trial ran {kind}"
    slower = (others[0].verdict.ms or 0) / (winner.verdict.ms or math.inf) - 1
    return f", yet the best trial {kind} was {slower:.0%} slower" if slower >= 0.01 else ""

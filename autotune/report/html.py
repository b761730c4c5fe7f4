"""Runs as one page that needs no network and no script."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import jinja2

from autotune.report import charts, insights, parts
from autotune.report.summaries import Report, assignments
from autotune.search.store.records import Run, StageResult, Trial

OPEN_STAGES = 2  # the rest start folded
ARITHMETICS = {
    "float32": "products and sums in float32",
    "split_bf16": "each operand split into two bfloat16 parts for the tensor cores, sums in float32",
    "tf32_away": "operands rounded to TF32 with ties away from zero, sums in float32",
    "tf32_even": "operands rounded to TF32 with ties to even, sums in float32",
}


@dataclass(frozen=True)
class _Stage:
    name: str
    trials: int
    result: StageResult | None
    best_ms: float | None
    progress: charts.Chart | None
    resources: Mapping[str, charts.Chart | None]
    importance: Mapping[str, float]
    top: list[Trial]


def page(run: Run, report: Report) -> str:
    """A run's page. `report` is from `summaries.of_run`, with `compile_ms` and `floor_by` where they are known."""
    return page_of_runs([(run, report)])


def page_of_runs(runs: Sequence[tuple[Run, Report]]) -> str:
    """One page for several runs of a study, such as the graphs of live models."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("autotune.report", "layout"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        ms=_ms,
        figure=_figure,
        percent=parts.percent,
        plain=_plain,
        left_to_pytorch=parts.left_to_pytorch,
        short_line=parts.short_line,
    )
    environment.globals.update(frame=charts)
    text = environment.get_template("page.html.j2").render(
        title=_title([report for _, report in runs]),
        graphs=[_graph(run, report) for run, report in runs],
        open_stages=OPEN_STAGES,
        fewest_trials=insights.FEWEST_TRIALS,
        arithmetics=ARITHMETICS,
    )
    return text.encode(errors="backslashreplace").decode()  # a file's name need not be valid UTF-8


def _title(reports: Sequence[Report]) -> str:
    """The name of the only run, or else those of the models that the graphs are of."""
    if len(reports) == 1:
        return str(reports[0]["name"])
    names = list(dict.fromkeys(report["name"].partition(" (")[0].removesuffix(".backward") for report in reports))
    return ", ".join(names[: parts.NAMED]) + f" and {len(names) - parts.NAMED} more" * (len(names) > parts.NAMED)


def _graph(run: Run, report: Report) -> dict[str, Any]:
    """What the templates say about one run."""
    return {
        "run": run,
        "report": report,
        "winners": {stage.trial for stage in run.winner.stages} if run.winner and report["submission"] else (),
        "limit": insights.limit(run, report),
        "floor_name": insights.floor_name(report),
        "stages": [_stage(run, report, row["name"]) for row in report["parts"] if row["template"]],
    }


def _stage(run: Run, report: Report, name: str) -> _Stage:
    trials = [trial for trial in run.trials if trial.stage == name]
    result = next((each for each in run.winner.stages if each.name == name), None) if run.winner else None
    winner = result.trial if result and report["submission"] else None
    rejected = run.winner.rejected if run.winner else {}
    kept = [trial for trial in insights.timed(run, name) if trial.number not in rejected]
    resources = {
        "registers": charts.against("registers", "registers a thread", attrgetter("verdict.registers"), kept, winner),
        "occupancy": charts.against("occupancy", "occupancy, %", _occupancy, kept, winner),
    }
    return _Stage(
        name,
        len(trials),
        result,
        kept[0].verdict.ms if kept else None,
        charts.progress(trials, winner, rejected),
        resources if report["on_gpu"] else {},
        insights.knob_importance(run, name),
        [trial for rank, trial in enumerate(kept) if rank < 8 or trial.number == winner],
    )


def _occupancy(trial: Trial) -> float | None:
    return trial.verdict.occupancy and 100 * trial.verdict.occupancy


def _ms(ms: float | None) -> str:
    return "–" if ms is None else f"{ms:.4g} ms"


def _figure(value: float | None, spec: str = ",") -> str:
    return "–" if value is None else format(value, spec)


def _plain(value: Any) -> str:
    """A configuration or a condition on one line."""
    if isinstance(value, Mapping):
        return assignments(value)
    return " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)

"""Reports as text for people. Each command's is printed by the function of its name."""

import shlex
from collections.abc import Mapping
from typing import Any

from rich.console import Console

from autotune.cli.tables import parts_table, table
from autotune.report.parts import left_to_pytorch
from autotune.report.summaries import HOST_NOTICE, Report, assignments, outcome, size_and_type_flags
from autotune.report.terminal import console, say, say_command
from autotune.suite import board

PARTS_AFTER_SEARCH = 10
_STOPS = {
    "space_spent": "Stopped early: every allowed configuration has been tried.",
    "timeout": "Stopped at --timeout; the same command goes on.",
    "every_trial_fails": "Stopped early: every trial of a stage fails.",
}
# The columns that may go below their row, and how they are written there.
_OF_PROBLEMS = {"device": "on {}", "arithmetic": "in {}", "launches": "launches: {}"}
_OF_PROBLEMS |= {"library call": "library call: {}", "result": "{}"}
_OF_RUNS = {"settings": "with {}", "study": "in {}", "device": "on {}", "gate": "{} gate", "mode": "{} mode"}
_RUN_FIGURES = ["trials", "best", "over eager"]


def search(out: Console, report: Report) -> None:
    # The fastest trials of several stages are only those of the smallest.
    _run(out, report, top=5 if len(report.get("stages", ())) <= 1 else 0, most_parts=PARTS_AFTER_SEARCH)
    say(out, _STOPS.get(report["stopped"]))
    for key, label in (("export", "To export it"), ("reproduce", "To reproduce it")):
        if key in report:
            say_command(out, label, report[key])
    say(out, report.get("hint"))
    _recorded(out, report)


def suite_progress(state: Report) -> None:
    row = state["row"]
    speed = f", {row['speedup']:.2f}x eager" if row["speedup"] and row["ms"] else ""
    count = f"{state['finished']}/{state['problems']}"
    say(console(stderr=True), f"{count} {row['problem']}: {board.result_of(row)}{speed} ({row['seconds']:.1f} s)")


def suite(out: Console, report: Report) -> None:
    problems, summary = board.problem_table(report), board.summary_table(report)
    table(out, problems.headings, problems.rows, numbers=problems.numbers, movable=_OF_PROBLEMS)
    say(out, *board.remarks(report))
    table(out, summary.headings, summary.rows, numbers=summary.numbers)
    say(out, *board.legend(report), *report["warnings"], report["stopped"] == "timeout" and "Stopped at --timeout.")
    say(out, f"{report['new_rows']} new rows. The scoreboard is in {report['csv']} and {report['markdown']}.")
    _recorded(out, report)


def _recorded(out: Console, report: Report) -> None:
    if recorded := report.get("recorded"):
        say(out, f"{recorded['changed']} entries of {recorded['table']} are new or better.")


def _run(out: Console, report: Report, top: int | None = None, most_parts: int | None = None) -> None:
    new = f", {report['new_trials']} new" if "stopped" in report else ""
    where = f"{report['study']} in {report['storage']}" if "storage" in report else report["study"]
    say(out, f"{report['name']} on {report['device']}: {report['trials']} trials{new}, {report['gate']} gate")
    say(out, f"Study: {where}")
    say(out, _settings(report["conditions"]["settings"]), report["mode"] == "eval" and "In eval() mode")
    say(out, (flags := size_and_type_flags(report["conditions"])) and f"With {flags}")
    say(out, report["conditions"].get("tf32") and "With TF32 for matrix products, in the reference too")
    figures = ["ms", "error", "regs", "spills", "shared", "occupancy"]
    trials, movable = list(map(_trial_row, report["top"][:top])), {"configuration": "{}", "stage": "of {}"}
    table(out, ["trial", "stage", *figures, "configuration"], trials, numbers=figures, movable=movable)
    rows = [
        [cause, report["failures"][cause], trial["number"], trial["detail"]]
        for cause, trial in report["first_failures"].items()
    ]
    table(out, ["failure", "count", "first", "message"], rows, numbers=["count", "first"])
    say(out, *(f"Trial {number} failed the whole gate: {reason}" for number, reason in report["rejected"].items()))
    parts_table(out, report["parts"], most=most_parts)
    _winner(out, report)
    say(out, report.get("limit"))
    for stage, shares in report.get("importance", {}).items():
        listed = ", ".join(f"{knob} {share:.0%}" for knob, share in shares.items() if share >= 0.01)
        say(out, listed and f"What decides the time of {stage}: {listed}.")


def new(out: Console, report: Report) -> None:
    say(out, *report.get("warnings", []), f"Wrote {report['output']}.")


report = new


def replay(out: Console, report: Report) -> None:
    rows = [[trials, f"{score:.3f}"] for trials, score in report["score"].items()]
    table(out, ["trials", "optimum / best found"], rows, numbers=["trials"])
    say(out, f"{report['sampler']} on {report['configs']:,} configurations: {report['sampler_ms']:.1f} ms a trial.")
    say(out, f"{report['repeated']} trials were repeated, and {report['invalid']} invalid.")


def export(out: Console, report: Report) -> None:
    if "graphs" in report:
        rows = [[graph[name] for name in ("name", "arch", "kernels", "device")] for graph in report["graphs"]]
        table(out, ["graph", "arch", "kernels", "gated on"], rows, numbers=["kernels"], movable={"gated on": "on {}"})
        say(out, *report["warnings"], f"Wrote {report['output']}, of {report['bytes'] / 1e6:.1f} MB.")
        frozen = ", 'frozen': True" * any(graph["frozen"] for graph in report["graphs"])
        options = f"{{'bundle': {report['output']!r}{frozen}}}"
        say(out, f"To use it: `torch.compile(model, backend='autotune', options={options})`")
        return
    archs = [f"sm_{it}".replace("sm_host", "the host") for each in report.get("prebuilt", {}).values() for it in each]
    prebuilt = f", prebuilt for {' and '.join(dict.fromkeys(archs))}" * bool(archs)
    runs = f"{'loads and runs' if archs else 'builds and runs'} without autotune, and passed the whole gate again"
    if "files" in report:
        table(out, ["without a file", "why"], list(report["missing"].items()))
        say(out, *report["warnings"], f"Wrote {len(report['files'])} files to {report['output']}{prebuilt}.")
        say(out, report["verified"] and f"Each {runs}.")
        return
    _winner(out, report)
    mark = "" if report["on_gpu"] else ", marked as not tuned on a GPU"
    mark = ", with its tuned backward" * report.get("tuned_backward", False) + mark
    say(out, *report["warnings"], f"Wrote {report['output']}{prebuilt}{mark}.")
    if verified := report.get("verification"):
        say(out, f"It {runs}.")
        if report["format"] == "module":
            say(out, f"Checked with: {'; '.join(verified['checks'])}.", *verified["notes"])
        say(out, verified.get("sanitized") and f"compute-sanitizer finds nothing: {', '.join(verified['sanitized'])}.")
        say(out, verified.get("not_sanitized") and f"Not sanitized: {verified['not_sanitized']}.")


def evaluate(out: Console, report: Report) -> None:
    say(out, *report["warnings"], _settings(report["settings"]))
    if not report["correct"]:
        say(out, f"Rejected ({report['cause']}): {report['detail']}")
        return
    say(out, f"Accepted on {report['device']}, with an error of {report['error']:.2g} of the tolerance.")
    say(out, f"Checked with: {'; '.join(report['checks'])}.", _speed(report["ms"], report), *report["notes"])


def plan(out: Console, report: Report) -> None:
    if "models" in report:
        _models(out, report)
        return
    say(out, *report["warnings"], _settings(report["shrunk"]))
    parts_table(out, report["parts"], estimated=report["estimated"])
    if report["estimated"]:
        say(out, report["parts"] and "Shares are estimated from bytes and flops; a search measures them.")
    else:
        say(out, f"Times are from {report['study']}, on {report['device']}, under the {report['gate']} gate.")
    say(out, not report["stages"] and "No template covers any operation.")
    say(out, left_to_pytorch(report["parts"]), f"Run-time sizes: {', '.join(report['run_time_sizes']) or 'none'}")


def show(out: Console, report: Report) -> None:
    if "studies" not in report:
        _run(out, report)
        return
    runs = report["studies"]
    rows = [_study_row(run) for run in runs if not run["live"]]
    headings = ["problem", "study", "settings", "mode", "gate", "device", *_RUN_FIGURES]
    table(out, headings, rows, numbers=_RUN_FIGURES, movable=_OF_RUNS)
    for study in dict.fromkeys(run["study"] for run in runs if run["live"]):
        rows = [[run["problem"], *_result_cells(run)] for run in runs if run["live"] and run["study"] == study]
        table(out, ["live model", "gate", "device", *_RUN_FIGURES], rows, numbers=_RUN_FIGURES, movable=_OF_RUNS)
        say_command(out, "Their parts", f"autotune show --study {shlex.quote(study)}")
    _models(out, report)
    say(
        out,
        not (runs or report["models"]) and "There is no study yet. `autotune search PROBLEM` makes one.",
        *report["warnings"],
    )


def _models(out: Console, report: Report) -> None:
    """Prints each graph of live models."""
    for at, run in enumerate(report["models"]):
        out.line(2 * bool(at))
        say(out, f"{run['problem']} on {run['device']}: {run['trials']} trials, {run['gate']} gate")
        parts_table(out, run["parts"])
        _winner(out, run)
        say(out, run.get("limit"))


def doctor(out: Console, report: Report) -> None:
    rows = [[check["name"], check["found"] or f"MISSING. {check['remedy']}"] for check in report["checks"]]
    table(out, ["needed", "found"], rows)
    for extra, use in (("ray", "--ray"), ("postgres", "--storage with PostgreSQL")):
        say(out, not report["extras"][extra] and f"The extra `{extra}` is not installed. Only {use} needs it.")
    on_host = "works" if report["ready"]["cpu"] else "does not work either"
    not_ready = f"Not ready for a GPU; `--device cpu` {on_host}."
    say(out, "Ready to tune on a GPU." if report["ready"]["cuda"] else not_ready)


def _winner(out: Console, report: Report) -> None:
    if report["submission"] and len(report["stages"]) == 1 and (best := report["best"])["trials"]:
        say(out, f"Best: trial {best['trials'][0]}: {assignments(best['config'])}")
    say(out, *outcome(report))
    if report["submission"] or report["live"]:
        say(out, left_to_pytorch(report["parts"]), *report.get("notes", ()))


def _speed(ms: float, report: Report) -> str:
    if "speedup" not in report:
        return f"{_ms(ms)}. {HOST_NOTICE}"
    return (
        f"{_ms(ms)}: {report['speedup']:.2f}x eager's {_ms(report['eager_ms'])}. "
        f"The floor is {_ms(report['floor_ms'])}."
    )


def _ms(ms: float) -> str:
    return f"{ms:.4g} ms"


def _trial_row(trial: Report) -> list[object]:
    figures = [f"{trial['ms']:.4g}", f"{trial['error']:.2g}"]
    resources = [trial["registers"], trial["spill_bytes"], trial["shared_bytes"]]
    occupancy = trial["occupancy"] and f"{trial['occupancy']:.0%}"
    return [trial["number"], trial["stage"], *figures, *resources, occupancy, assignments(trial["config"])]


def _study_row(run: Report) -> list[object]:
    asked = f"{assignments(run['conditions']['settings'])} {size_and_type_flags(run['conditions'])}".strip()
    return [run["problem"], run["study"], asked, run["mode"], *_result_cells(run)]


def _result_cells(run: Report) -> list[object]:
    speedup = f"{run['speedup']:.2f}x" if "speedup" in run else None
    return [run["gate"], run["device"], run["trials"], run["best"] and _ms(run["best"]["ms"]), speedup]


def _settings(settings: Mapping[str, Any]) -> str | None:
    return f"With {assignments(settings)}" if settings else None

"""Reports as text for people. Each command's is printed by the function of its name."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

from autotune.report.summaries import HOST_NOTICE, Report, assignments, size_and_type_flags
from autotune.report.terminal import console, printable, say
from autotune.suite import board

SHORTEST_NAME = 20  # columns, to which a narrow terminal may cut a problem's name
_STOPS = {
    "space_spent": "Stopped early: every allowed configuration has been tried.",
    "timeout": "Stopped at --timeout; the same command goes on.",
    "every_trial_fails": "Stopped early: every trial of a stage fails.",
}


def search(out: Console, report: Report) -> None:
    _run(out, report, top=5)
    say(out, _STOPS.get(report["stopped"]))
    for key, label in (("export", "To export it"), ("reproduce", "To reproduce it")):
        say(out, key in report and f"{label}: {report[key]}")
    say(out, report.get("hint"))
    _recorded(out, report)


def suite_progress(state: Report) -> None:
    row = state["row"]
    speed = f", {row['speedup']:.2f}x eager" if row["speedup"] and row["ms"] else ""
    count = f"{state['finished']}/{state['problems']}"
    say(console(stderr=True), f"{count} {row['problem']}: {board.result_of(row)}{speed} ({row['seconds']:.1f} s)")


def suite(out: Console, report: Report) -> None:
    devices = report["summary"]["devices"]
    problems = board.problem_table(report)
    if len(devices) == 1 and sum(_widths(problems)) > out.width:
        say(out, f"On {devices[0]}:")
        problems = board.problem_table(report, with_device=False)
    _unbroken_table(out, problems)
    say(out, *board.remarks(report))
    _unbroken_table(out, board.summary_table(report))
    say(out, *board.legend(report), *report["warnings"], report["stopped"] == "timeout" and "Stopped at --timeout.")
    say(out, f"{report['new_rows']} new rows. The scoreboard is in {report['csv']} and {report['markdown']}.")
    _recorded(out, report)


def _recorded(out: Console, report: Report) -> None:
    if recorded := report.get("recorded"):
        say(out, f"{recorded['changed']} entries of {recorded['table']} are new or better.")


def _run(out: Console, report: Report, top: int | None = None) -> None:
    new = f", {report['new_trials']} new" if "stopped" in report else ""
    where = f"{report['study']} in {report['storage']}" if "storage" in report else report["study"]
    say(out, f"{report['problem']} on {report['device']}: {report['trials']} trials{new}, in {where}")
    say(out, _settings(report["conditions"]["settings"]), report["mode"] == "eval" and "In eval() mode")
    say(out, (flags := size_and_type_flags(report["conditions"])) and f"With {flags}")
    say(out, report["conditions"].get("tf32") and "With TF32 for matrix products, in the reference too")
    headings = ["trial", "stage", "ms", "error", "regs", "spills", "shared", "occupancy", "configuration"]
    _table(out, headings, list(map(_trial_row, report["top"][:top])))
    rows = [
        [cause, report["failures"][cause], trial["number"], trial["detail"]]
        for cause, trial in report["first_failures"].items()
    ]
    _table(out, ["failure", "count", "first", "message"], rows)
    say(out, *(f"Trial {number} failed the whole gate: {reason}" for number, reason in report["rejected"].items()))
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
    _table(out, ["trials", "optimum / best found"], rows)
    say(out, f"{report['sampler']} on {report['configs']:,} configurations: {report['sampler_ms']:.1f} ms a trial.")
    say(out, f"{report['repeated']} trials were repeated, and {report['invalid']} invalid.")


def export(out: Console, report: Report) -> None:
    if "files" in report:
        _table(out, ["without a file", "why"], list(report["missing"].items()))
        say(out, *report["warnings"], f"Wrote {len(report['files'])} files to {report['output']}.")
        say(out, report["verified"] and "Each builds and runs without autotune, and passed the whole gate again.")
        return
    _winner(out, report)
    mark = "" if report["on_gpu"] else ", marked as not tuned on a GPU"
    say(out, *report["warnings"], f"Wrote {report['output']}{mark}.")
    if verified := report.get("verification"):
        say(out, "It builds and runs without autotune, and passed the whole gate again.")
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
    rows = [
        [
            stage["name"],
            ", ".join(stage["ops"]),
            " x ".join(map(str, stage["output"])),
            stage["launches"],
            f"{stage['configs']:,}",
        ]
        for stage in report["stages"]
    ]
    say(out, _settings(report["shrunk"]))
    _table(out, ["stage", "fused operations", "output", "launches", "configurations"], rows)
    say(out, not rows and "No template covers any operation.")
    say(out, f"Left to PyTorch: {', '.join(report['library_ops']) or 'nothing'}")
    say(out, f"Run-time sizes: {', '.join(report['run_time_sizes']) or 'none'}")


def show(out: Console, report: Report) -> None:
    if "studies" not in report:
        _run(out, report)
        return
    rows = list(map(_study_row, report["studies"]))
    _table(out, ["study", "problem", "settings", "mode", "device", "trials", "best", "over eager"], rows)
    say(out, not rows and "There is no study yet.", *report["warnings"])


def doctor(out: Console, report: Report) -> None:
    rows = [[check["name"], check["found"] or f"MISSING. {check['remedy']}"] for check in report["checks"]]
    _table(out, ["", "found"], rows)
    for extra, use in (("ray", "--ray"), ("postgres", "--storage with PostgreSQL")):
        say(out, not report["extras"][extra] and f"The extra `{extra}` is not installed. Only {use} needs it.")
    on_host = "works" if report["ready"]["cpu"] else "does not work either"
    not_ready = f"Not ready for a GPU; `--device cpu` {on_host}."
    say(out, "Ready to tune on a GPU." if report["ready"]["cuda"] else not_ready)


def _winner(out: Console, report: Report) -> None:
    if report["submission"]:
        best = report["best"]
        say(out, f"Best: trial {', '.join(map(str, best['trials']))}: {assignments(best['config'])}")
        computing, error = " and ".join(best["arithmetic"]), f"an error of {best['error']:.2g} of the tolerance"
        say(out, _speed(best["ms"], report), f"It passed the whole gate, computing in {computing}, with {error}.")
        left = [*report["library_ops"], *(stage["name"] for stage in report["stages"] if stage["trial"] is None)]
        share = report.get("replaced_share")
        replaced = "" if share is None else f" Our kernels replace {share:.0%} of eager's time."
        say(out, f"Left to PyTorch: {', '.join(left) or 'nothing'}.{replaced}", *report["notes"])
    say(out, report.get("why"))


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
    best = run["best"] and _ms(run["best"]["ms"])
    speedup = f"{run['speedup']:.2f}x" if "speedup" in run else None
    return [run["study"], run["problem"], asked, run["mode"], run["device"], run["trials"], best, speedup]


def _settings(settings: Mapping[str, Any]) -> str | None:
    return f"With {assignments(settings)}" if settings else None


def _widths(table: board.Table) -> list[int]:
    """Each column's width, with the space after it. A heading may take several lines."""
    columns = zip(table.headings, *table.rows, strict=True)
    return [2 + max(cell_len(printable(text)) for text in (*heading.split(), *cells)) for heading, *cells in columns]


def _unbroken_table(out: Console, table: board.Table) -> None:
    """Prints a table with one line a row. Only the first column is cut to fit, and never a number."""
    first, *others = _widths(table)
    widths = [min(first, max(SHORTEST_NAME, out.width - sum(others))), *others]
    shown = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), width=sum(widths) - 1)
    for heading, is_number, width in zip(table.headings, table.numbers, widths, strict=True):
        lines = "\n".join(textwrap.wrap(heading, width - 2))
        shown.add_column(lines, justify="right" if is_number else "left", no_wrap=True, width=width - 2)
    for row in table.rows:
        shown.add_row(*map(printable, row))
    out.print("", shown, "", soft_wrap=False, crop=False)


def _table(out: Console, headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if not rows:
        return
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*("" if cell is None else printable(cell) for cell in row))
    out.print(table, soft_wrap=False)

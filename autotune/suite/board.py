"""The scoreboard as text: the tables and remarks that the terminal and Markdown share, and CSV."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.codegen.submission import escaped
from autotune.frontend.problem.source import vary_flags
from autotune.report.summaries import HOST_NOTICE, Report, assignments
from autotune.search.samplers.space_csv import to_cell
from autotune.suite.row import Status

CSV_COLUMNS = (
    *("problem", "status", "device", "mode", "eager_ms", "compile_ms", "ms", "floor_ms", "speedup", "arithmetic"),
    *("launches", "library_call", "library_ops", "constant_output", "slower_than_eager", "error", "trials"),
    *("seconds", "torch", "reason", "compile_failure", "notes", "export", "peak_bytes", "eager_peak_bytes"),
    *("outdated", "eager_tf32_ms"),
)


@dataclass(frozen=True)
class _Column:
    heading: str
    cell: Callable[[Report], object]
    is_number: bool = True
    needs: str | None = None  # "gpu", or "compile" for a board on which some row has that time


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[str]]
    numbers: list[str]  # the headings of the columns that are aligned right


def _figure(heading: str, key: str, form: str, needs: str | None = "gpu") -> _Column:
    return _Column(heading, lambda line: None if line[key] is None else form.format(line[key]), needs=needs)


def _mean(heading: str, key: str, count: str, needs: str) -> _Column:
    def cell(summary: Report) -> str | None:
        some = f" ({summary[count]})" if summary[count] < summary["problems"] else ""
        return summary[key] and f"{summary[key]:.2f}x{some}"  # type: ignore[no-any-return]

    return _Column(heading, cell, needs=needs)


def result_of(line: Report) -> str:
    marks = ["slower than eager"] * bool(line["slower_than_eager"]) + ["constant"] * bool(line["constant_output"])
    return ", ".join([line["status"].replace("_", " "), *marks, *["outdated"] * line["outdated"]])


_PROBLEMS = (
    _Column("problem", lambda line: line["problem"], is_number=False),
    _figure("eager ms", "eager_ms", "{:.4g}"),
    _figure("compile ms", "compile_ms", "{:.4g}", "compile"),
    _figure("ours ms", "ms", "{:.4g}"),
    _figure("host ms", "ms", "{:.4g}", "host"),
    _figure("floor ms", "floor_ms", "{:.3g}"),
    _figure("over eager", "speedup", "{:.2f}x"),
    _Column("arithmetic", lambda line: " ".join(line["arithmetic"]), is_number=False),
    _figure("launches", "launches", "{}", None),
    _Column("library call", lambda line: {True: "yes", False: "no", None: ""}[line["library_call"]], is_number=False),
    _Column("device", lambda line: line["device"], is_number=False),
    _Column("result", result_of, is_number=False),
)
_SUMMARIES = (
    _Column("of", lambda summary: summary["name"], is_number=False),
    *(_figure(key.replace("_", " "), key, "{}", None) for key in ("problems", "tuned", "no_library_call", "failed")),
    _figure("fast_1", "fast_1", "{:.0%}"),
    _figure("fast_2", "fast_2", "{:.0%}"),
    _figure("over eager", "speedup", "{:.2f}x"),
    _mean("over eager with TF32", "over_tf32", "with_tf32", "gpu"),
    _mean("over compile", "over_compile", "with_compile", "compile"),
    _mean("compile over eager", "compile_speedup", "with_compile", "compile"),
    _mean("floor over eager", "floor_speedup", "with_floor", "gpu"),
)


def problem_table(board: Report) -> Table:
    return _table(board, _PROBLEMS, board["rows"])


def summary_table(board: Report) -> Table:
    cards = len(board["summary"]["devices"])
    everything = f"all, on {cards} kinds of device" if cards > 1 else "all"
    named = [*board["by_folder"].items(), *board["by_device"].items(), (everything, board["summary"])]
    return _table(board, _SUMMARIES, [summary | {"name": name} for name, summary in named])


def remarks(board: Report) -> list[str]:
    """Sentences on single problems: why there is no submission, and what a figure should not hide."""
    found = []
    for line in board["rows"]:
        sentences = [
            line["reason"],
            line["slower_than_eager"] and f"As a whole model it is slower than eager: {line['speedup']:.2f}x.",
            line["constant_output"] and "Its true output is the same for every draw of its inputs.",
            line["compile_failure"] and f"torch.compile was not timed: {line['compile_failure']}",
            *line["notes"],
        ]
        if said := " ".join(text.rstrip(".") + "." for text in sentences if text):
            found.append(f"{line['problem']}: {said}")
    return found


def legend(board: Report) -> list[str]:
    summary = board["summary"]
    counting = (
        "Speed-ups are geometric means, each row against its own baseline. A problem without a submission counts as "
        "eager's time. A number in brackets says how many problems a mean is of."
    )
    lines = [
        counting if board["on_gpu"] else HOST_NOTICE,
        board["mode"] == "eval" and "Every model ran in eval() mode.",
        board.get("dtype") and f"Weights and inputs were cast to {board['dtype']}, in the baselines too.",
        "The gate was accuracy: a submission may miss KernelBench's tolerance." * (board.get("gate") == "accuracy"),
        board["tf32"] and "Matrix products could use TF32, in the baselines too.",
        board.get("vary") and f"With {' '.join(vary_flags(board['vary']))}: times are geometric means over the range.",
        board["settings"] and f"With {assignments(board['settings'])}.",
        summary["outdated"]
        and f"{summary['outdated']} rows are outdated, made by older templates: --refresh measures them again.",
        summary[Status.PENDING] and f"{summary[Status.PENDING]} problems are pending: the same command goes on.",
    ]
    return list(filter(None, lines))


def to_markdown(board: Report) -> str:
    listed = "\n".join(f"- {_plain(remark)}" for remark in remarks(board))
    tables = map(_markdown_table, (summary_table(board), problem_table(board)))
    return "\n\n".join(filter(None, ["# Scoreboard", *map(_plain, legend(board)), *tables, listed])) + "\n"


def to_csv(board: Report) -> str:
    def cell(value: Any) -> str:
        value = " ".join(value) if isinstance(value, list) else value
        return to_cell(escaped(value) or None if isinstance(value, str) else value)

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(CSV_COLUMNS)
    writer.writerows([cell({"mode": board["mode"], **line}[name]) for name in CSV_COLUMNS] for line in board["rows"])
    return text.getvalue()


def _table(board: Report, columns: Iterable[_Column], lines: Sequence[Mapping[str, Any]]) -> Table:
    has = {None, "gpu" if board["on_gpu"] else "host", *["compile"] * bool(board["summary"]["with_compile"])}
    shown = [column for column in columns if column.needs in has]
    rows = [[str(column.cell(dict(line)) or "") for column in shown] for line in lines]
    return Table([column.heading for column in shown], rows, [column.heading for column in shown if column.is_number])


def _markdown_table(table: Table) -> str:
    rule = ["---:" if heading in table.numbers else "---" for heading in table.headings]
    rows = [table.headings, rule, *([_plain(cell) for cell in row] for row in table.rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _plain(text: str) -> str:
    """The text with nothing that Markdown would act on. An underscore inside a word is none of that."""
    inline = r"[\\`*\[\]<>|~&$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    marked = re.sub(inline, r"\\\g<0>", escaped(text).strip())
    return re.sub(r"^(\d+(?=[.)] )|(?=[#+-]))", r"\1\\", marked)  # the start of a list or a heading

"""Tables that fit a terminal."""

import textwrap
from collections.abc import Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

from autotune.report.parts import Row, percent, short_line
from autotune.report.summaries import assignments
from autotune.report.terminal import printable, say
from autotune.suite import board

SHORTEST_NAME = 20  # columns, to which a narrow terminal may cut a problem's name
SIDE_BY_SIDE = 140  # columns, from which a part's outcome stands beside it and not under it
LONGEST_DETAIL = 200  # characters of a failure's message, which JSON and the page give whole
MOST_MODULES = 3


def parts_table(out: Console, rows: Sequence[Row], *, estimated: bool = False, most: int | None = None) -> None:
    """Prints a few lines for each part: what it is, where it comes from, and what became of it."""
    shown, rest = rows[:most], rows[most:] if most else []
    figures = {
        "share": ["" if row["share"] is None else "~" * estimated + percent(row["share"]) for row in shown],
        "eager\nms": [f"{row['eager_ms']:.4g}" if row["eager_ms"] else "" for row in shown],
        "now\nms": [f"{row['ms']:.4g}" if row["ms"] else "" for row in shown],
    }
    figures = {heading: cells for heading, cells in figures.items() if any(cells)}
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False, leading=1)
    for heading in figures:
        table.add_column(heading, justify="right", no_wrap=True)
    is_wide = out.width >= SIDE_BY_SIDE
    for heading in ("part", "runs as") if is_wide else ("part",):
        table.add_column(heading, overflow="fold")
    for row, *numbers in zip(shown, *figures.values(), strict=True):
        texts = [_identity(row), _outcome(row)] if is_wide else [_identity(row) + _outcome(row)]
        table.add_row(*numbers, *("\n".join(map(printable, filter(None, lines))) for lines in texts))
    if shown:
        out.print("", table, "", soft_wrap=False)
    say(out, rest and f"{len(rest)} smaller parts are not shown; `autotune show` lists all.")


def _identity(row: Row) -> list[str]:
    repeats = f" ({row['repeats']} times)" if (row["repeats"] or 1) > 1 else ""
    ops = f": {', '.join(row['ops'])}" if row["ops"] and row["ops"] != [row["name"]] else ""
    modules, more = row["modules"][:MOST_MODULES], len(row["modules"]) - MOST_MODULES
    places = [*modules, f"and {more} more" * (more > 0), row["line"] and f"at {short_line(row['line'])}"]
    return [f"{row['name']}{repeats}{ops}{row['shape'] and ' -> '}{row['shape']}", " ".join(filter(None, places))]


def _outcome(row: Row) -> list[str]:
    lines = []
    if row["reason"]:
        detail = " ".join((row["detail"] or "").split())
        detail = detail if len(detail) <= LONGEST_DETAIL else f"{detail[:LONGEST_DETAIL]}..."
        lines.append(f"PyTorch ({row['reason']}){detail and ': '}{detail}")
    elif row["config"] is not None:
        lines.append(f"trial {row['trial']}: {assignments(row['config'])}")
    if "configs" in row:
        lines.append(f"{row['configs']:,} configurations, {row['launches']} launch{'es' * (row['launches'] != 1)}")
    return lines


def column_widths(table: board.Table) -> list[int]:
    """Each column's width, with the space after it. A heading may take several lines."""
    columns = zip(table.headings, *table.rows, strict=True)
    return [2 + max(cell_len(printable(text)) for text in (*heading.split(), *cells)) for heading, *cells in columns]


def unbroken_table(out: Console, table: board.Table) -> None:
    """Prints a table with one line a row. Only the first column is cut to fit, and never a number."""
    first, *others = column_widths(table)
    widths = [min(first, max(SHORTEST_NAME, out.width - sum(others))), *others]
    shown = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), width=sum(widths) - 1)
    for heading, is_number, width in zip(table.headings, table.numbers, widths, strict=True):
        lines = "\n".join(textwrap.wrap(heading, width - 2))
        shown.add_column(lines, justify="right" if is_number else "left", no_wrap=True, width=width - 2)
    for row in table.rows:
        shown.add_row(*map(printable, row))
    out.print("", shown, "", soft_wrap=False, crop=False)


def plain_table(out: Console, headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Prints a table whose cells may wrap, without its empty columns."""
    if not rows:
        return
    filled = [at for at in range(len(headings)) if any(row[at] not in (None, "") for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 1, 0, 0))
    for at in filled:
        table.add_column(headings[at], overflow="fold")
    for row in rows:
        table.add_row(*("" if row[at] is None else printable(row[at]) for at in filled))
    out.print(table, soft_wrap=False)

"""Tables that fit a terminal, and from which nothing is cut."""

import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from rich.cells import cell_len
from rich.console import Console

from autotune.report.parts import Row, percent, short_line
from autotune.report.summaries import assignments
from autotune.report.terminal import printable, say, wrapped

GAP = "  "
NARROWEST = 28  # columns, which a long name or a wrapped text is given at the least
LONGEST_DETAIL = 200  # characters of a failure's message, which JSON and the page give whole
MOST_MODULES = 3


@dataclass(frozen=True)
class _Column:
    heading: str
    cells: list[list[str]]  # each has some lines
    is_number: bool
    width: int

    @property
    def least(self) -> int:
        return self.width if self.is_number else min(self.width, NARROWEST)


def table(
    out: Console,
    headings: Sequence[str],
    rows: Sequence[Sequence[object]],
    *,
    numbers: Collection[str] = (),
    movable: Mapping[str, str] | None = None,
    spaced: bool = False,
) -> None:
    """Prints a table without its empty columns. `numbers` are aligned right, and a cell that is a list has lines.

    Where it is too wide, the columns of `movable` go below their row, in that order and in the form that each is
    given; what most rows share is said once. Then a long name in the first column gets a line to itself, or a text in
    the last one wraps. Figures that still do not fit follow as a second table.
    """
    found = [_column(heading, [row[at] for row in rows], heading in numbers) for at, heading in enumerate(headings)]
    columns = {column.heading: column for column in found if any(column.cells)}
    below: list[list[str]] = [[] for _ in rows]
    usual: list[str] = []
    for heading, form in (movable or {}).items():
        if heading in columns and _width(list(columns.values()), wrapping=False) > out.width:
            texts = [form.format(*cell) if cell else "" for cell in columns.pop(heading).cells]
            if (commonest := statistics.mode(texts)) and texts.count(commonest) > max(1, len(rows) / 2):
                usual.insert(0, commonest)
                texts = ["" if text == commonest else text or f"no {heading}" for text in texts]
            for notes, text in zip(below, texts, strict=True):
                notes[:0] = filter(None, [text])
    if not columns:
        return
    first, *others = columns.values()
    groups = [[first]]
    for column in others:
        if len(groups[-1]) > 1 and _width([*groups[-1], column], wrapping=True) > out.width:
            groups.append([first])
        groups[-1].append(column)
    for group in groups:
        out.line()
        _print(out, _fitted(group, out.width), below if group is groups[-1] else [[] for _ in rows], spaced)
    say(out, usual and f"Unless a row says otherwise: {'; '.join(usual)}")
    out.line()


def _column(heading: str, values: Sequence[object], is_number: bool) -> _Column:
    listed = (value if isinstance(value, list) else [value] for value in values)
    cells = [[printable(line) for line in lines if line not in (None, "")] for lines in listed]
    texts = [*heading.split(), *(line for cell in cells for line in cell)]
    return _Column(heading, cells, is_number, max(map(cell_len, texts), default=0))


def _width(columns: Sequence[_Column], *, wrapping: bool) -> int:
    """The least that they need."""
    flexible = (0, len(columns) - 1) if wrapping else (0,)
    widths = (column.least if at in flexible else column.width for at, column in enumerate(columns))
    return sum(widths) + len(GAP) * (len(columns) - 1)


def _span(columns: Sequence[_Column]) -> int:
    return sum(column.width + len(GAP) for column in columns) - len(GAP)


def _fitted(columns: list[_Column], width: int) -> list[_Column]:
    """Headings wrap where they have to. Then the first column gives way, and then the last."""
    roomy = [replace(column, width=max(column.width, len(column.heading))) for column in columns]
    if _span(roomy) <= width:
        return roomy
    for at in (0, -1):
        if (excess := _span(columns) - width) > 0 and not columns[at].is_number:
            least = columns[at].least if at == 0 else min(columns[at].least, NARROWEST // 2)
            columns[at] = replace(columns[at], width=max(least, columns[at].width - excess))
    return columns


def _print(out: Console, columns: Sequence[_Column], below: Sequence[Sequence[str]], spaced: bool) -> None:
    def lines_of(cells: Sequence[Sequence[str]]) -> list[str]:
        lines = []
        for at in range(max(map(len, cells))):
            texts = (cell[at] if at < len(cell) else "" for cell in cells)
            lines.append(GAP.join(map(_padded, texts, columns)).rstrip())
        return lines

    headings = [wrapped(column.heading, column.width) for column in columns]
    height = max(map(len, headings))
    out.print("\n".join(lines_of([[""] * (height - len(lines)) + lines for lines in headings])), style="bold")
    rule = "─" if out.is_terminal and not out.options.ascii_only else "-"
    lines = [rule * _span(columns)]
    for at, notes in enumerate(below):
        lines += [""] * bool(spaced and at)
        cells = [[line for text in column.cells[at] for line in wrapped(text, column.width)] for column in columns]
        if len(columns) > 1 and len(cells[0]) > 1:
            lines, cells[0] = lines + wrapped(columns[0].cells[at][0], out.width), []
        lines += lines_of(cells) + [GAP * 2 + line for line in wrapped("; ".join(notes), out.width - 2 * len(GAP))]
    out.print("\n".join(lines))


def _padded(text: str, column: _Column) -> str:
    space = " " * (column.width - cell_len(text))
    return space + text if column.is_number else text + space


def parts_table(out: Console, rows: Sequence[Row], *, estimated: bool = False, most: int | None = None) -> None:
    """Prints a few lines for each part: what it is, where it comes from, and what became of it."""
    shown, rest = rows[:most], rows[most:] if most else []
    cells = [
        [
            None if row["share"] is None else "~" * estimated + percent(row["share"]),
            *(f"{row[key]:.4g}" if row[key] else None for key in ("eager_ms", "ms")),
            _identity(row) + _outcome(row),
        ]
        for row in shown
    ]
    figures = ["share", "eager ms", "now ms"]
    table(out, [*figures, "part"], cells, numbers=figures, spaced=True)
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

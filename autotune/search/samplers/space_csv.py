"""A recorded space: a column a knob, and `time_ms`, which is empty for a failure."""

import csv
import io
import math
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from autotune.errors import InputError
from autotune.fusion.space import Config, KnobValue
from autotune.search.sheet import Row, read_sheet
from autotune.search.store.records import Run

TIME, STAGE = "time_ms", "stage"
TOTALS = ("total", "grand_total")
MAX_ROWS, MAX_KNOBS = 500_000, 256
TEXT = "'"  # before a cell, it tells a spreadsheet and us that the rest is text
NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,'\s]\d{3})+([.,]\d+)?")
MAX_EXACT = 2**53  # Optuna stores a whole number as a float


def to_csv(run: Run) -> str:
    has_stages = len({trial.stage for trial in run.trials}) > 1
    names = list(dict.fromkeys(name for trial in run.trials for name in trial.config))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    headings = [TEXT + name if role_of(name) in (TIME, STAGE) else to_cell(name) for name in names]
    writer.writerow([STAGE] * has_stages + headings + [TIME])
    for trial in {(trial.stage, frozenset(trial.config.items())): trial for trial in run.trials}.values():
        knobs = [to_cell(trial.config.get(name)) for name in names]
        writer.writerow([to_cell(trial.stage)] * has_stages + knobs + [to_cell(trial.verdict.ms)])
    return text.getvalue()


def read_space(path: Path, stage: str | None = None) -> list[tuple[Config, float | None]]:
    """Each configuration once, with its time. `stage` chooses in a file that holds several."""
    sheet = read_sheet(path, lambda cell: role_of(cell) == TIME)
    if sheet is None:
        raise InputError(f"{path}, line 1: there is no header with a column for each knob and one called {TIME}.")
    separator, ((line, header), *rows) = sheet
    found: dict[frozenset[tuple[str, KnobValue]], tuple[int, Config, float | None]] = {}
    try:
        knobs, time_column, stage_column = _columns(header)
        if not 0 < len(rows) <= MAX_ROWS:
            raise ValueError(f"the header is followed by {len(rows)} rows, and must be by 1 to {MAX_ROWS}")
        unnamed = {column for column, cell in enumerate(header) if not cell.strip()}
        for line, cells in rows:  # noqa: B007 (the message below names it)
            if len(cells) <= max(time_column, stage_column or 0, *knobs.values()):
                raise ValueError(f"it has {len(cells)} cells, and the header has {len(header)}")
            if stray := [cell for i, cell in enumerate(cells) if (i >= len(header) or i in unnamed) and cell.strip()]:
                raise ValueError(f"{stray[0]!r} stands in a column that has no heading")
        mark = decimal_mark([cells[time_column].strip() for _, cells in rows], separator)
        for line, cells in _of_stage(path, rows, stage_column, stage):
            config = {name: value_of(cells[column], mark) for name, column in knobs.items() if cells[column].strip()}
            if not config:
                raise ValueError("it gives no knob a value")
            if cells is rows[-1][1] and role_of(cells[0]) in TOTALS:
                raise ValueError(f"this looks like a row of totals. Delete it, or write {TEXT}{cells[0].strip()}")
            ms = time_of(cells[time_column], mark)
            first, _, first_ms = found.setdefault(frozenset(config.items()), (line, config, ms))
            if ms != first_ms:
                raise ValueError(f"it gives the configuration of line {first} another time")
    except ValueError as error:
        raise InputError(f"{path}, line {line}: {error}.") from None
    return [(config, ms) for _, config, ms in found.values()]


def _columns(header: Sequence[str]) -> tuple[dict[str, int], int, int | None]:
    """Where the knobs, the time and the stage are."""
    knobs: dict[str, int] = {}
    others: dict[str, int] = {}
    for column, cell in enumerate(header):
        columns, name = (others, role_of(cell)) if role_of(cell) in (TIME, STAGE) else (knobs, text_of(cell))
        if name and columns.setdefault(name, column) != column:
            raise ValueError(f"two columns are called {name!r}")
    if TIME not in others or not 0 < len(knobs) <= MAX_KNOBS:
        raise ValueError(f"the header must name {TIME} and 1 to {MAX_KNOBS} knobs")
    return knobs, others[TIME], others.get(STAGE)


def _of_stage(path: Path, rows: list[Row], column: int | None, stage: str | None) -> list[Row]:
    if column is None:
        if stage is not None:
            raise InputError(f"{path} has no {STAGE} column, so there is no stage to choose.")
        return rows
    stages = list(dict.fromkeys(text_of(cells[column]) for _, cells in rows))
    if stage not in stages and (stage is not None or len(stages) > 1):
        raise InputError(f"{path} holds the stages {', '.join(stages)}. Each is a space of its own: choose one.")
    return [(line, cells) for line, cells in rows if stage in (None, text_of(cells[column]))]


def decimal_mark(times: Sequence[str], separator: str) -> str:
    """The decimal mark, by the first time that can be read in only one way, and else by the separator."""
    for cell in times:
        if NUMBER.fullmatch(cell) and not GROUPED.fullmatch(cell) and (mark := re.search("[.,]", cell)):
            return mark[0]
    return "," if separator == ";" else "."


def time_of(cell: str, mark: str) -> float | None:
    if not cell.strip():
        return None
    ms = value_of(cell, mark)
    if isinstance(ms, str) or not 1e-100 < ms < 1e100:
        raise ValueError(f"{TIME} is {cell.strip()!r}. It must be a number above zero, or empty for a failure")
    return float(ms)


@lru_cache(maxsize=4096)  # a knob has few values and many rows
def value_of(cell: str, mark: str) -> KnobValue:
    text = cell.strip()
    if NUMBER.fullmatch(text) and set(text) & set(".,") <= {mark}:
        number = float(text.replace(",", "."))
        if not math.isfinite(number):
            raise ValueError(f"{text!r} is too large")
        return int(number) if number.is_integer() and abs(number) <= MAX_EXACT else number
    if NUMBER.fullmatch(text) or GROUPED.fullmatch(text):
        raise ValueError(
            f"{text!r} is ambiguous. Write numbers with {mark!r} as the decimal mark and no thousands separator"
        )
    return text_of(cell)


def text_of(cell: str) -> str:
    return cell[1:] if cell.startswith(TEXT) else cell.strip()


def role_of(heading: str) -> str:
    return re.sub(r"[\s-]", "_", heading.strip().lower())


def to_cell(value: KnobValue | None) -> str:
    """A value's cell. Text is marked where a spreadsheet would run it, or it would read back as something else."""
    if not isinstance(value, str):
        return "" if value is None else str(value)
    is_number = NUMBER.fullmatch(value) or GROUPED.fullmatch(value)
    is_plain = (
        value and value == value.strip() and value[0] not in "=+-@'" and not is_number and role_of(value) not in TOTALS
    )
    return value if is_plain else TEXT + value

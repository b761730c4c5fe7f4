"""The cells of a CSV file, however a spreadsheet saved it."""

import codecs
import csv
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from autotune.errors import InputError

MAX_BYTES = 32 << 20  # unpacked
HEADER_LINES = 20  # a title may stand above the header

Row = tuple[int, list[str]]  # with its line


def read_sheet(path: Path, is_heading: Callable[[str], bool]) -> tuple[str, list[Row]] | None:
    """The separator, and the rows from the first that has such a heading, without the blank ones."""
    text = _text(path)
    declared = re.match(r'"?sep=(.)', text, re.IGNORECASE)
    for line, content in zip(range(1, HEADER_LINES + 1), io.StringIO(text, newline=""), strict=False):
        for separator in declared[1] if declared and declared[1] not in '" \r' else ",;\t|":
            try:
                cells = next(csv.reader([content], delimiter=separator, skipinitialspace=True))
            except csv.Error:
                continue
            if len(cells) > 1 and any(map(is_heading, cells)):
                return separator, list(_rows(path, text, separator, line))
    return None


def _rows(path: Path, text: str, separator: str, first: int) -> Iterator[Row]:
    lines = io.StringIO(text, newline="").readlines()[first - 1 :]
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), first
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: a quote is out of place, or a cell is too long ({error}).") from None


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if data.startswith(b"\x1f\x8b") and len(data) <= MAX_BYTES:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} holds more than {MAX_BYTES >> 20} MiB, the limit for a CSV.")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or an archive. Save it as CSV.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif 0 in data[:2]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            if "\0" not in (text := data.decode(encoding)):
                return text
        except UnicodeDecodeError:
            continue
    raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV in UTF-8.")

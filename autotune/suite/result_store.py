"""A suite's folder. It names nothing outside itself, so it can be copied to another machine."""

import contextlib
import json
import types
import typing
from dataclasses import asdict, is_dataclass, replace
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.frontend.problem.source import read_text
from autotune.report.files import write
from autotune.search.known import Entry
from autotune.search.rig import Options
from autotune.search.store.location import InDatabase, Place
from autotune.search.store.lock import only_writer
from autotune.suite.provenance import Provenance, checksum
from autotune.suite.row import Row, Status
from autotune.url import Url

FORMAT_VERSION = 1
# From a row of this format.
_MAY_BE_MISSING: dict[str, Any] = {
    "families": [],
    **dict.fromkeys(("peak_bytes", "eager_peak_bytes", "made_by", "checksum")),
}


class ResultStore:
    """The half of the folder for GPUs, or that for the host: a row, a study and an export for each problem.

    The options that decide which trial wins share the study, and each have a row and an export of their own.
    """

    def __init__(self, folder: Path, options: Options, *, on_gpu: bool) -> None:
        self._rules = "-no-library" * (not options.library) + "-no-split" * (not options.split)
        self.path = folder / ("gpu" if on_gpu else "host")
        self.url = None if options.storage is None else Url.parse(options.storage)
        self.warnings: list[str] = []
        self._provenance = Provenance()

    def study(self, key: str) -> Place:
        """In a database it is named after the folder alone, which may lie elsewhere on another machine."""
        if self.url:
            return InDatabase(self.url, f"{self.path.parent.resolve().name}/{self.path.name}/{key}")
        return self.path / f"{key}.db"

    def export(self, key: str) -> Path:
        return self.path / f"{key}{self._rules}.py"

    def row_file(self, key: str) -> Path:
        return self.path / f"{key}{self._rules}.json"

    def read(self, key: str) -> Row | None:
        path = self.row_file(key)
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored["format"]) > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format {version}, and this autotune reads up to {FORMAT_VERSION}. Upgrade autotune."
                )
            return _sound(_typed({**_MAY_BE_MISSING, **stored["row"]}, Row))
        except FileNotFoundError:
            return None
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            warning = f"{path} is damaged ({error}), so its problem counts as not yet run."
            self.warnings += [warning] * (warning not in self.warnings)
            return None

    def is_outdated(self, row: Row) -> bool:
        return row.made_by != self._provenance.digest(row.families)

    def submission(self, key: str, row: Row) -> str:
        """A tuned row's export. Raises InputError unless that is the file which passed the gate."""
        text = read_text(self.export(key))
        if row.checksum not in (None, checksum(text)):
            raise InputError(f"{self.export(key)} has changed since it passed the gate.")
        return text

    def present_submission(self, key: str) -> str | None:
        """The export, if today's templates made it and it is whole."""
        with contextlib.suppress(InputError):
            if (row := self.read(key)) and row.status == Status.TUNED and not self.is_outdated(row):
                return self.submission(key, row)
        return None

    def keep(self, key: str, row: Row, submission: str | None) -> Row:
        """Returns the row as it is stored. It goes last, so that a kill leaves none without its export."""
        row = replace(row, made_by=self._provenance.digest(row.families), checksum=submission and checksum(submission))
        if submission:
            write(self.export(key), submission)
        write(self.row_file(key), json.dumps({"format": FORMAT_VERSION, "row": asdict(row)}, indent=1) + "\n")
        if not submission:
            self.export(key).unlink(missing_ok=True)
        return row


def only_suite_in(folder: Path) -> contextlib.AbstractContextManager[None]:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. For a suite, --study names a folder.")
    return only_writer(folder, folder / ".lock")


def _sound(row: Row) -> Row:
    times = (row.ms, row.eager_ms, row.compile_ms, row.floor_ms or None)
    if not all(ms is None or 1e-100 < ms < 1e100 for ms in times):
        raise ValueError("a time is no positive number")
    if Status(row.status) == Status.PENDING or (row.status == Status.TUNED) != (row.ms is not None):
        raise ValueError("its status does not go with its time")
    for cells in row.known:
        Entry.of_cells(cells)
    return row


def _typed(value: Any, kind: Any) -> Any:
    """JSON as the dataclass or the plain type that it should be. Raises TypeError or KeyError."""
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _typed(value, arguments[0])
    if is_dataclass(kind):
        return origin(**{name: _typed(value[name], each) for name, each in typing.get_type_hints(kind).items()})
    if type(value) is not origin and (type(value), origin) != (int, float):
        raise TypeError(f"{value!r:.40} is no {origin.__name__}")
    if origin is dict:
        return {name: _typed(item, arguments[1]) for name, item in value.items()}
    return [_typed(item, arguments[0]) for item in value] if origin is list else value

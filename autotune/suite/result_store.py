"""A suite's folder. It names nothing outside itself, so it can be copied to another machine."""

import contextlib
import json
import types
import typing
from dataclasses import asdict, is_dataclass, replace
from pathlib import Path
from typing import Any

from autotune.codegen.cuda import template_digest
from autotune.digest import digest
from autotune.errors import InputError
from autotune.frontend.problem.source import read_text
from autotune.kernels.families import TEMPLATES
from autotune.options import Options
from autotune.report.files import write
from autotune.search.known import Entry
from autotune.search.store.location import InDatabase, Location
from autotune.search.store.lock import only_writer
from autotune.search.store.migration import suite_row
from autotune.search.store.records import require_known_format
from autotune.suite.row import Row, Status
from autotune.url import Url

ROW_FORMAT = 1
RUNTIME = Path(__file__).parents[1] / "runtime"


class ResultStore:
    """The half of the folder for GPUs, or that for the host: a row, a study and an export for each problem.

    The gates and the options that decide which trial wins share the study. Each has its own row and export.
    """

    def __init__(self, folder: Path, options: Options, *, on_gpu: bool) -> None:
        self._rules = "-no-library" * (not options.library) + "-no-split" * (not options.split)
        self._rules += "".join(f"-{gate}" for gate in options.gate_conditions.values())
        self.path = folder / ("gpu" if on_gpu else "host")
        self.url = None if options.storage is None else Url.parse(options.storage)
        self.warnings: list[str] = []
        families = (path.parent.name for path in TEMPLATES.glob("*/kernel.cu.j2"))
        self._templates = {family: template_digest(family) for family in families}
        self._runtime = digest([path.read_text(encoding="utf-8-sig") for path in sorted(RUNTIME.glob("*.py"))])

    def study(self, key: str) -> Location:
        """Where a problem's study is. In a database it is named after the folder alone, which may move."""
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
            require_known_format(str(path), stored["format"], ROW_FORMAT)
            return _sound(_typed(suite_row(stored["row"]), Row))
        except FileNotFoundError:
            return None
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            warning = f"{path} is damaged ({error}), so its problem counts as not yet run."
            self.warnings += [warning] * (warning not in self.warnings)
            return None

    def is_outdated(self, row: Row) -> bool:
        return row.made_by != self._made_by(row)

    def submission(self, key: str, row: Row) -> str:
        """A tuned row's export. Raises InputError unless that is the file which passed the gate."""
        text = read_text(self.export(key))
        if row.checksum not in (None, _checksum(text)):
            raise InputError(f"{self.export(key)} has changed since it passed the gate.")
        return text

    def keep(self, key: str, row: Row, submission: str | None) -> Row:
        """Stores a row, and returns it as stored. It goes last, so that a kill leaves none without its export."""
        row = replace(row, made_by=self._made_by(row), checksum=submission and _checksum(submission))
        if submission:
            write(self.export(key), submission)
        write(self.row_file(key), json.dumps({"format": ROW_FORMAT, "row": asdict(row)}, indent=1) + "\n")
        if not submission:
            self.export(key).unlink(missing_ok=True)
        return row

    def _made_by(self, row: Row) -> str:
        """A digest of today's runtime and of the row's families. With none named, any might have given a kernel."""
        families = sorted(row.families or self._templates)
        return digest(self._runtime, [(family, self._templates.get(family)) for family in families])


def only_suite_in(folder: Path) -> contextlib.AbstractContextManager[None]:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. For a suite, --study names a folder.")
    return only_writer(folder, folder / ".lock")


def _checksum(export: str) -> str:
    """An export's digest, whatever line ends a copy to another machine has given it."""
    return digest(export.replace("\r\n", "\n").replace("\r", "\n"))


def _sound(row: Row) -> Row:
    times = (row.ms, row.eager_ms, row.compile_ms, row.tf32_share, row.floor_ms or None)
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

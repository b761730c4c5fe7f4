"""The study file: an Optuna database in SQLite, marked as ours, with one writer at a time."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from autotune.errors import InputError
from autotune.search.store.lock import Waiting, only_writer
from autotune.search.store.read_only import copy_if_read_only, is_read_only
from autotune.search.store.records import FORMAT_VERSION, require_known_format
from autotune.search.store.rows import ERRORS, Storage, root_cause

APPLICATION_ID = 0x41545545


@contextlib.contextmanager
def open_study(path: Path, *, writing: bool, waiting: Waiting = None) -> Iterator[Storage]:
    """Opens a study file, and makes it for a writer. Readers take no lock, and work during a search."""
    if path.is_dir():
        example = min(path.glob("*.db"), default=path / "study.db")
        raise InputError(f"{path} is a folder. --study names a file, such as {example}.")
    with contextlib.ExitStack() as stack:
        if writing:
            stack.enter_context(_only_writer(path, waiting))
        file = path if writing else stack.enter_context(copy_if_read_only(path))
        try:
            if writing and not _holds_anything(path):
                _create(path)
            _require_ours(path, file)
            storage = _connect(file)
            stack.callback(storage.close)
            yield storage
        except ERRORS as error:
            raise InputError(
                f"Cannot use the study {path}: {root_cause(error)}. What it held is left as it was."
            ) from None


def _holds_anything(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _only_writer(path: Path, waiting: Waiting) -> contextlib.AbstractContextManager[None]:
    if is_read_only(path):
        raise InputError(
            f"Cannot write to the study {path}: it or its folder is read-only. "
            "Give another --study, which may be a copy of this one and of its -wal file."
        )
    return only_writer(path, Path(f"{path.resolve()}.lock"), waiting)


def _create(path: Path) -> None:
    """Makes the file under another name first, so that a study is there whole or not at all."""
    draft = Path(f"{path.resolve()}.new")
    for suffix in ("", "-journal", "-wal", "-shm"):
        Path(f"{draft}{suffix}").unlink(missing_ok=True)
    _connect(draft).close()
    with contextlib.closing(sqlite3.connect(draft)) as database:
        database.executescript(
            f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION}; "
            "PRAGMA journal_mode = WAL"
        )
    os.replace(draft, path.resolve())


def _require_ours(path: Path, file: Path) -> None:
    """Refuses all but a sound study. `file` is the one at `path`, or a copy of it."""
    if not _holds_anything(path):
        raise InputError(f"There is no study at {path}. Run `autotune search` first, or give another --study.")
    with contextlib.closing(sqlite3.connect(file, timeout=30)) as database:
        owner, version, health = (
            database.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("application_id", "user_version", "quick_check")
        )
    if owner != APPLICATION_ID:
        raise InputError(f"{path} is not a study of autotune, and is left as it was. Give another --study.")
    require_known_format(str(path), version)
    if health != "ok":
        raise InputError(f"The study {path} is damaged, and is left as it was. Restore it, or give another --study.")


def _connect(path: Path) -> Storage:
    def connect() -> sqlite3.Connection:
        database = sqlite3.connect(path, timeout=30, check_same_thread=False)
        # With a write-ahead log this survives any kill; a power cut may cost the last trials.
        database.execute("PRAGMA synchronous = NORMAL")
        return database

    return Storage("sqlite", {"creator": connect})

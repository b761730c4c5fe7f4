"""SQLite files that this user may not write to. With a write-ahead log, even reading makes files beside them."""

import contextlib
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path

from autotune.errors import InputError


def is_read_only(path: Path) -> bool:
    real = path.resolve()
    return any(os.path.exists(each) and not os.access(each, os.W_OK) for each in (real, real.parent))


@contextlib.contextmanager
def copy_if_read_only(path: Path) -> Iterator[Path]:
    """The file itself, or else a private copy with all that its log holds."""
    with contextlib.ExitStack() as stack:
        try:
            if is_read_only(path) and _has_log(path):
                copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), path.name)
                _copy(path.resolve(), copy)
                path = copy
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"Cannot read the study {path}: {error}.") from None
        yield path


def _has_log(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(20)[18:] == b"\2\2"  # the header's mark of that mode


def _copy(path: Path, copy: Path) -> None:
    log, index = Path(f"{path}-wal"), Path(f"{path}-shm")
    if log.exists() and index.exists():  # its owner may be writing, and SQLite then reads through the owner's index
        with (
            contextlib.closing(sqlite3.connect(path, timeout=30)) as original,
            contextlib.closing(sqlite3.connect(copy)) as database,
        ):
            original.backup(database)
        return
    shutil.copyfile(path, copy)
    if log.exists():
        shutil.copyfile(log, f"{copy}-wal")

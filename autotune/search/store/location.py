"""Where a study is kept: in a file of its own, or under a name in a database."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.errors import InputError
from autotune.url import LOOKS_LIKE_URL, MISPLACED, Url

# Optuna is slow to import, so the modules that need it are imported where they are used.
if TYPE_CHECKING:
    from autotune.search.store.rows import Storage

LONGEST_NAME = 300  # Optuna's names have 512 characters, and ours also hold a stage's key


@dataclass(frozen=True)
class InDatabase:
    url: Url
    name: str

    def __post_init__(self) -> None:
        if len(self.name) > LONGEST_NAME or not self.name.isprintable():
            raise InputError(f"In a database, a study's name has at most {LONGEST_NAME} printable characters.")

    def __str__(self) -> str:
        return f"{self.name} in {self.url}"


Location = Path | InDatabase


def require_no_url(study: Path) -> Path:
    """Refuses a URL as a path, where it would become a folder that is named after its password."""
    if LOOKS_LIKE_URL.match(str(study)):
        raise InputError(MISPLACED)
    return study


def name_of(location: Location) -> str:
    """The study's name, as --study takes it."""
    return location.name if isinstance(location, InDatabase) else str(location)


def file_of(location: Location) -> Path | None:
    if isinstance(location, Path):
        return location
    from autotune.search.store.database import sqlite_file

    return sqlite_file(location.url)


def require_reachable(location: Location) -> None:
    """Checks that the database answers, before the work whose results would have nowhere to go."""
    if isinstance(location, InDatabase):
        study_names(location.url)


def study_names(url: Url) -> list[str]:
    from autotune.search.store import database

    return database.study_names(url)


def open_study(location: Location, *, writing: bool) -> "contextlib.AbstractContextManager[Storage]":
    """Opens a study, which has one writer at a time. Readers take no lock, and work during a search."""
    from autotune.search.store import database, file

    if isinstance(location, Path):
        return file.open_study(location, writing=writing)
    return database.open_study(location.url, location.name, writing=writing)

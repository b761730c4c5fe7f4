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

LONGEST_NAME = 300  # Optuna's names have 512 characters, and ours also hold the stage and the run


@dataclass(frozen=True)
class InDatabase:
    url: Url
    name: str

    def __post_init__(self) -> None:
        if len(self.name) > LONGEST_NAME or not self.name.isprintable():
            raise InputError(f"In a database, a study's name has at most {LONGEST_NAME} printable characters.")

    def __str__(self) -> str:
        return f"{self.name} in {self.url}"


Place = Path | InDatabase


def require_no_url(study: Path) -> Path:
    """It would become a folder that is named after its password."""
    if LOOKS_LIKE_URL.match(str(study)):
        raise InputError(MISPLACED)
    return study


def name_of(place: Place) -> str:
    """What --study takes."""
    return place.name if isinstance(place, InDatabase) else str(place)


def file_of(place: Place) -> Path | None:
    if isinstance(place, Path):
        return place
    from autotune.search.store.database import sqlite_file

    return sqlite_file(place.url)


def require_reachable(place: Place) -> None:
    """Before the work whose results would have nowhere to go."""
    if isinstance(place, InDatabase):
        from autotune.search.store.database import study_names

        study_names(place.url)


def open_study(place: Place, *, writing: bool) -> "contextlib.AbstractContextManager[Storage]":
    """A study has one writer at a time. Readers take no lock, and work during a search."""
    from autotune.search.store import database, file

    if isinstance(place, Path):
        return file.open_study(place, writing=writing)
    return database.open_study(place.url, place.name, writing=writing)

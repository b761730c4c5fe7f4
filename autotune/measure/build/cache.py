"""Where builds are made and kept."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from autotune.digest import digest
from autotune.errors import InputError

_ABANDONED_AFTER_SECONDS = 24 * 3600


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "autotune")
    return Path(os.environ.get("AUTOTUNE_CACHE") or default).absolute()


def shared_study() -> Path:
    """Where live models keep their trials, unless they are given a study."""
    return cache_folder() / "models.db"


@contextlib.contextmanager
def writing_to_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write to the build cache {cache_folder()}: {error.strerror or error}. "
            "Name another folder for builds in AUTOTUNE_CACHE."
        ) from None


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    """A temporary folder under the cache, so that a rename is atomic and what a killed build leaves is found again."""
    attempts = cache_folder() / "attempts"
    with writing_to_cache():
        attempts.mkdir(parents=True, exist_ok=True)
        temporary = tempfile.TemporaryDirectory(dir=attempts, ignore_cleanup_errors=True)
    for old in attempts.iterdir():
        with contextlib.suppress(OSError):
            if time.time() - old.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(old)
    with temporary as folder:
        yield Path(folder)


def keep_files(files: Mapping[str, bytes]) -> Path:
    """The folder, named by its content, that now holds these files from another machine."""
    checksums = sorted((name, hashlib.sha256(content).hexdigest()) for name, content in files.items())
    folder = cache_folder() / "received" / digest(checksums)
    with writing_to_cache():
        for name, content in files.items():
            if not (folder / name).is_file() or (folder / name).read_bytes() != content:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with private_folder() as draft:
                    (draft / "file").write_bytes(content)
                    (draft / "file").replace(folder / name)
    return folder


def checksum_of(library: Path) -> str:
    return hashlib.sha256(library.read_bytes()).hexdigest()[:16]


def is_whole(library: str | Path) -> bool:
    """Whether a library in the cache has the checksum in its name: loading one that was cut short kills a process."""
    return Path(library).stem.endswith(f"-{checksum_of(Path(library))}")

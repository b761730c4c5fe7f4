"""One writer at a time."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from autotune.errors import InputError


@contextlib.contextmanager
def only_writer(study: Path, lock: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if not holds_file(lock, stack):
            raise InputError(f"Another autotune is writing to {study}. Wait for it, or give another --study.")
        yield


def holds_file(lock: Path, until: contextlib.ExitStack) -> bool:
    """Tries to lock a file. The kernel drops the lock when its holder dies, so none is ever stale."""
    with contextlib.ExitStack() as stack:
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(lock.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            raise InputError(f"Cannot write the study's lock {lock}: {error.strerror}.") from None
        until.push(stack.pop_all())
        return True

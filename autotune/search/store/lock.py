"""One writer at a time."""

import contextlib
import fcntl
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from autotune.errors import InputError

POLL_SECONDS = 0.2

Waiting = Callable[[], None] | None  # announces a wait for another writer. Without it, meeting one is an error.


@contextlib.contextmanager
def only_writer(study: Path, lock: Path, waiting: Waiting = None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if not holds_file(lock, stack):
            if not waiting:
                raise InputError(f"Another autotune is writing to {study}. Wait for it, or give another --study.")
            waiting()
            while not holds_file(lock, stack):
                time.sleep(POLL_SECONDS)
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
            raise InputError(f"Cannot write the study's lock {lock}: {error.strerror}. Give another --study.") from None
        until.push(stack.pop_all())
        return True

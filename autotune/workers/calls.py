"""Calls to a child process that may hang or die, with the blame put where it belongs."""

import contextlib
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.workers.remote import ForkServer, LostError, Remote

WORKER = "autotune.measure.worker:Worker"


class RunawayError(InputError):
    """The problem's own code hung, or took its process down."""


def call_users_code(remote: Remote, path: Path, method: str, *arguments: object, timeout: float = 900) -> Any:
    """Makes a call that runs only the problem. One death may come from outside; two are the file's."""
    for _attempt in range(2):
        try:
            return remote.call(method, *arguments, timeout=timeout)
        except LostError as lost:
            failure = lost
            if lost.timed_out:
                break
    raise RunawayError(f"While running {path}: {failure}.")


def ask_about_machine(worker: Remote, method: str, *arguments: object) -> Any:
    """Makes a call that runs nothing but torch."""
    return call_users_code(worker, Path("torch"), method, *arguments)


def call_once(fork_server: ForkServer, served: str, path: Path, method: str, *arguments: object) -> Any:
    with contextlib.closing(Remote(fork_server, served)) as remote:
        return call_users_code(remote, path, method, *arguments)

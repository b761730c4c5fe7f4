"""The coordinator's side of child processes."""

import contextlib
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import CancelledError
from multiprocessing.connection import Connection
from typing import Any, Protocol, Self

from autotune.errors import InputError
from autotune.url import without_passwords


class LostError(Exception):
    """The child died or was ended; the next call gets a new one."""

    def __init__(self, message: str, *, timed_out: bool = False, killed: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out
        self.killed = killed  # by somebody else: a fault of its own gives another signal


class NodeLostError(InputError):
    """The child's whole machine is gone, through no fault of its work. This ends a command only if none is left."""


class Host(Protocol):
    """Where children run: this machine's fork server, or a node of a cluster."""

    is_remote: bool  # then it shares no files with the others
    is_lost: bool

    def spawn(self) -> tuple[Connection, socket.socket]:
        """A child's connection, and its lifeline."""

    def require_alive(self) -> None:
        """Raises NodeLostError if the host is gone. Ask before a failure is blamed on what ran there."""


def launch(module: str, control: int, prelude: str = "") -> subprocess.Popen[bytes]:
    """Runs the module's `main`, which gets one end of a socket."""
    start = f"{prelude}import sys; sys.path[:] = {sys.path!r}; from {module} import main; main({control})"
    # Standard output is kept for results, and Ctrl-C for the coordinator.
    return subprocess.Popen(
        [sys.executable, "-c", start],
        env=without_passwords(os.environ),
        stdin=subprocess.DEVNULL,
        stdout=2,
        pass_fds=[control],
        start_new_session=True,
    )


def request_child(control: socket.socket, request: bytes) -> tuple[Connection, socket.socket]:
    (work, their_work), (lifeline, their_lifeline) = socket.socketpair(), socket.socketpair()
    with work, their_work, their_lifeline:
        try:
            socket.send_fds(control, [request], [their_work.fileno(), their_lifeline.fileno()])
        except OSError:
            lifeline.close()
            raise BrokenPipeError from None
        return Connection(work.detach()), lifeline


def end_child(lifeline: socket.socket) -> bytes:
    """Has a child's fork server end it. Returns its packed exit code, or no bytes where the fork server is dead."""
    with lifeline, contextlib.suppress(OSError):
        lifeline.shutdown(socket.SHUT_WR)
        return lifeline.recv(4)
    return b""


class ForkServer:
    """Starts this machine's fork server. Leaving the block ends it and all its children."""

    is_remote = is_lost = False

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise InputError("autotune runs kernels on Linux only.")
        self._control, theirs = socket.socketpair()
        self._lock = threading.Lock()
        self._has_children = False
        with theirs:
            self._process = self._launch(theirs.fileno())

    @staticmethod
    def _launch(control: int) -> subprocess.Popen[bytes]:
        # A quarter of the imports' time is otherwise spent collecting garbage.
        return launch("autotune.workers.fork_server", control, "import gc; gc.disable(); ")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._control.close()
        if not self._has_children:
            self._process.kill()
        self._process.wait()

    def spawn(self) -> tuple[Connection, socket.socket]:
        with self._lock:
            try:
                child = request_child(self._control, b"+")
            except BrokenPipeError:
                raise InputError("The process that starts workers has ended. Run the same command again.") from None
            self._has_children = True
        return child

    def require_alive(self) -> None:
        """Does nothing: this machine is not lost while the coordinator runs."""


class Remote:
    """An object in a child process, which is started when it is needed.

    The class is named as "module:Class", because importing it would import torch here too.
    """

    def __init__(self, host: Host, served: str) -> None:
        self.host, self._served = host, served
        self._is_dismissed = self._is_starting = False
        self._child: tuple[Connection, socket.socket] | None = None
        self.calls = 0  # of the present child

    def call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        self.begin(method, *arguments)
        return self.result(timeout)

    def start(self) -> None:
        """Has the child do its imports now, while the caller does something else."""
        self.begin("__repr__")
        self._is_starting = True

    def begin(self, method: str, *arguments: object) -> None:
        if self._is_starting and self._child:
            with contextlib.suppress(LostError):  # then this call starts another
                self.result()
        self._is_starting = False
        with contextlib.suppress(ConnectionError):  # `result` will find it dead
            if self._child is None:
                self._child = self.host.spawn()
                self._child[0].send(self._served)
            self.calls += 1
            self._child[0].send((method, arguments))
        if self._is_dismissed:
            self.close()
            raise CancelledError

    def result(self, timeout: float | None = None, phases: Mapping[str, float] | None = None) -> Any:
        """The call's result. `phases` gives the time-out that begins anew whenever the child announces one."""
        assert self._child is not None
        connection = self._child[0]
        try:
            while connection.poll(timeout):
                if not isinstance(message := connection.recv(), str):
                    break
                timeout = (phases or {}).get(message, timeout)
            else:
                self._close_failed()
                raise LostError(f"no result after {timeout:g} s", timed_out=True)
        except (EOFError, OSError):
            code = self._close_failed()
            cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            raise LostError(f"the process {cause}", killed=code == -signal.SIGKILL) from None
        value, error = message
        if error:
            raise error
        return value

    def dismiss(self) -> None:
        """Ends the child for good, from another thread. A call in progress raises CancelledError, as do later ones."""
        self._is_dismissed = True
        if child := self._child:
            with contextlib.suppress(OSError):
                child[1].shutdown(socket.SHUT_WR)

    def renew(self) -> None:
        """Ends the child, and undoes `dismiss`: the next call gets a new one."""
        self.close()
        self._is_dismissed = False

    def close(self) -> int:
        """Ends the child and whatever it started, and returns its exit code."""
        if self._child is None:
            return 0
        (connection, lifeline), self._child, self.calls = self._child, None, 0
        with connection:
            code = end_child(lifeline)
        return int(struct.unpack("i", code)[0]) if code else -signal.SIGKILL

    def _close_failed(self) -> int:
        """Closes a child that has failed, and raises where that was not its own doing."""
        code = self.close()
        if self._is_dismissed:
            raise CancelledError from None
        self.host.require_alive()
        return code

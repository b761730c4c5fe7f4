"""What runs on each node, as a Ray actor: a fork server, whose children's sockets are read and written from afar."""

import contextlib
import importlib.metadata
import itertools
import os
import socket
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path

from autotune.digest import digest
from autotune.workers.remote import ForkServer, end_child

CHUNK_BYTES = 96 << 10  # Ray sends up to 100 KiB inside its messages, and more through its object store
POLL_SECONDS = 5


@dataclass(frozen=True)
class Version:
    """Which autotune a machine has. Two checkouts may have one number, so it is the code that must be equal."""

    number: str = field(compare=False)
    code: str

    @classmethod
    def here(cls) -> "Version":
        package = Path(__file__).parents[2]
        # Only the coordinator reads templates.
        files = sorted(path for path in package.rglob("*.py") if not path.is_relative_to(package / "templates"))
        try:
            number = importlib.metadata.version("autotune")
        except importlib.metadata.PackageNotFoundError:
            number = "from a checkout"
        return cls(number, digest([path.read_bytes() for path in files])[:8])

    def __str__(self) -> str:
        return f"autotune {self.number} (code {self.code})"


class Relay:
    """A node's fork server. Its methods are called from many threads, at most one a child in each direction."""

    def __init__(self) -> None:
        self._fork_server = ForkServer()
        self._children: dict[int, tuple[socket.socket, socket.socket]] = {}
        self._numbers = itertools.count()

    def version(self) -> Version:
        return Version.here()

    def start(self) -> None:
        """Returns once the fork server has imported torch."""
        if not self.end(self.spawn()):
            raise RuntimeError("torch cannot be imported there")

    def spawn(self) -> int:
        connection, lifeline = self._fork_server.spawn()
        with connection:
            self._children[number := next(self._numbers)] = socket.socket(fileno=os.dup(connection.fileno())), lifeline
        return number

    def send(self, child: int, data: bytes) -> None:
        with contextlib.suppress(OSError):  # `receive` will find it dead
            self._children[child][0].sendall(data)

    def receive(self, child: int) -> bytes | None:
        """The child's next bytes: None where it has nothing to say yet, and b"" where it is dead."""
        try:
            work = self._children[child][0]
            return work.recv(CHUNK_BYTES) if wait([work], POLL_SECONDS) else None
        except (KeyError, OSError, ValueError):
            return b""

    def end(self, child: int) -> bytes:
        work, lifeline = self._children.pop(child)
        with work:
            return end_child(lifeline)

    def close(self) -> None:
        """Lets the fork server end the compilers, before Ray kills it."""
        self._fork_server.__exit__()

"""The coordinator's side of a cluster: nodes that start children as a fork server does. Nothing here imports Ray."""

import contextlib
import importlib.util
import os
import re
import socket
import struct
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from autotune.errors import InputError
from autotune.workers.remote import NodeLostError, end_child, launch, request_child

JOIN_SECONDS = 30
GRACE_SECONDS = 0.5  # the processes of a node that goes down die one after another


@dataclass(frozen=True)
class Claim:
    """What to take of each node."""

    gpus: bool | None  # None where they are wanted if the cluster has any
    cpus: int  # at most
    host_workers: int


@dataclass(frozen=True)
class Offer:
    """What is held of one node."""

    name: str
    cpus: int
    gpus: int


class Node:
    """A machine of the cluster, whose fork server is reached through the gateway."""

    is_remote = True

    def __init__(self, offer: Offer, number: int, gateway: socket.socket) -> None:
        self.name, self.cpus, self.gpus = offer.name, offer.cpus, offer.gpus
        self._request, self._gateway = struct.pack("i", number), gateway
        self.is_lost = False

    def spawn(self) -> tuple[Connection, socket.socket]:
        if not self.is_lost:
            with contextlib.suppress(ConnectionError):
                return request_child(self._gateway, self._request)
        raise self._lost()

    def require_alive(self) -> None:
        time.sleep(0 if self.is_lost else GRACE_SECONDS)
        connection, lifeline = self.spawn()
        with connection:
            if not end_child(lifeline):
                raise self._lost()

    def _lost(self) -> NodeLostError:
        self.is_lost = True
        return NodeLostError(
            f"Node {self.name} was lost, and no other can do its work. "
            "Finished trials are kept: run the same command to resume."
        )


@contextlib.contextmanager
def open_nodes(address: str, claim: Claim) -> Iterator[tuple[list[Node], list[str]]]:
    """The cluster's nodes, and why any are left out. Leaving the block gives the cluster back."""
    if importlib.util.find_spec("ray") is None:
        raise InputError("--ray needs Ray, which is not installed. Install autotune with its extra: `autotune[ray]`.")
    _require_listening(address)
    control, theirs = socket.socketpair()
    with theirs:
        gateway = launch("autotune.workers.cluster.gateway", theirs.fileno())
    patience = 0  # until it has children to end
    try:
        with Connection(os.dup(control.fileno())) as connection:
            connection.send((address, claim))
            _answer(connection, address, JOIN_SECONDS)
            answers = _answer(connection, address, 10 * JOIN_SECONDS)
        patience = 10
        nodes = [Node(offer, at, control) for at, offer in enumerate(answers) if isinstance(offer, Offer)]
        yield nodes, [reason for reason in answers if isinstance(reason, str)]
    finally:
        control.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            gateway.wait(patience)
        gateway.kill()
        gateway.wait()


def _require_listening(address: str) -> None:
    """Raises at once where nothing listens. Ray itself would go on trying for minutes."""
    if address == "auto":
        return
    found = re.fullmatch(r"(?:ray://)?\[?([\w.:-]+?)\]?:([0-9]{1,5})", address)
    if not found or int(found[2]) > 65535:
        raise InputError(f"--ray takes HOST:PORT, ray://HOST:PORT or auto, not {address!r}.")
    try:
        socket.create_connection((found[1], int(found[2])), timeout=10).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"No Ray cluster answers at {address}: {cause}. `ray start --head` starts one.") from None


def _answer(gateway: Connection, address: str, seconds: float) -> Any:
    try:
        if not gateway.poll(seconds):
            raise InputError(
                f"No Ray cluster answered at {address} within {seconds:g} s. Is that its address, and is this machine "
                "one of its nodes? `ray start --address ADDRESS --num-cpus 0` makes it one."
            )
        answer = gateway.recv()
    except (EOFError, OSError):
        raise InputError(f"The connection to the Ray cluster at {address} broke off.") from None
    if isinstance(answer, InputError):
        raise answer
    return answer

"""The one process that talks to Ray. To the coordinator it is a fork server whose children run elsewhere.

Ray's driver takes signals over, waits minutes for a cluster that is not there, and ends its process when the head
is lost. None of that may happen to the owner of the study.
"""

import contextlib
import logging
import os
import re
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection, wait
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from autotune.errors import InputError
from autotune.workers.cluster.nodes import Claim, Offer
from autotune.workers.cluster.relay import CHUNK_BYTES, Relay, Version

SILENCE_SECONDS = 30  # after which a node counts as lost, whatever Ray thinks of it
START_SECONDS = 180  # for a node to import torch
RELEASE_SECONDS = 15  # for Ray to take back what the last command held


def main(control_descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # where Ray prints pages about each node that dies
    control = socket.socket(fileno=control_descriptor)
    coordinator = Connection(os.dup(control_descriptor))
    links: list[_Link] = []
    try:
        address, claim = coordinator.recv()
        try:
            _join(address)
            coordinator.send(None)
            links, taken = _place_relays(claim)
            coordinator.send([*_greet(links), *taken])
        except InputError as error:
            coordinator.send(error)
        while (request := socket.recv_fds(control, 4, 2))[1]:
            link, sockets = links[struct.unpack("i", request[0])[0]], [socket.socket(fileno=fd) for fd in request[1]]
            threading.Thread(target=link.carry, args=sockets, daemon=True).start()
    except (EOFError, ConnectionError):
        pass  # the coordinator has gone
    finally:
        with contextlib.suppress(Exception):
            closing = [link.relay.close.remote() for link in links if not link.is_lost]
            ray.wait(closing, num_returns=len(closing), timeout=5)
            for link in links:
                link.give_up()  # for a client of ray://, Ray would keep them in case it came back
    os._exit(0)


def _join(address: str) -> None:
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise InputError(f"Cannot join the Ray cluster at {address}: {' '.join(str(error).split())[:800]}") from None


def _place_relays(claim: Claim) -> "tuple[list[_Link], list[str]]":
    """Starts a relay on each node that has something free, which it then holds. Also says what other jobs hold."""
    nodes = sorted((node for node in ray.nodes() if node["Alive"]), key=_name)
    wants_gpus = claim.gpus if claim.gpus is not None else any(node["Resources"].get("GPU") for node in nodes)
    needed = "GPU" if wants_gpus else "CPU"
    if not any(node["Resources"].get(needed) for node in nodes):
        raise InputError(f"The Ray cluster has no {needed}.{' `--device cpu` works without one.' * wants_gpus}")
    deadline = time.monotonic() + RELEASE_SECONDS
    free = _free_resources()
    while not any(amounts.get(needed, 0) >= 1 for amounts in free.values()):
        if time.monotonic() > deadline:
            raise InputError(f"Other jobs hold every {needed} of the Ray cluster. `ray status` shows them.")
        time.sleep(0.5)
        free = _free_resources()
    links, taken = [], []
    for node in nodes:
        amounts = free.get(node["NodeID"], {})
        cpus, gpus = min(int(amounts.get("CPU", 0)), claim.cpus), int(amounts.get("GPU", 0)) * wants_gpus
        if cpus or gpus:
            links.append(_Link(node["NodeID"], Offer(_name(node), cpus, gpus), claim.host_workers))
        if (held := int(node["Resources"].get(needed, 0)) - int(amounts.get(needed, 0))) > 0:
            taken.append(f"Other jobs hold {held} of the {needed}s of node {_name(node)}.")
    return links, taken


def _free_resources() -> dict[str, dict[str, float]]:
    """What each node has free. A client of ray:// can only ask through a task."""
    ask: Any = available_resources_per_node
    return dict(ray.get(ray.remote(num_cpus=0)(ask).remote()) if ray.util.client.ray.is_connected() else ask())


def _name(node: dict[str, Any]) -> str:
    return f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})"


def _greet(links: "list[_Link]") -> list[Offer | str]:
    """What each node offers, or why it is left out."""
    ours, deadline = Version.here(), time.monotonic() + START_SECONDS

    def greeted(link: _Link) -> Offer | str:
        name = link.offer.name
        remedy = "Every node needs the same autotune as this machine, in the Python that runs Ray there."
        try:
            theirs = ray.get(link.relay.version.remote(), timeout=max(0.1, deadline - time.monotonic()))
            if theirs != ours:
                raise InputError(f"Node {name} has {theirs}, and this machine has {ours}. {remedy}")
            ray.get(link.relay.start.remote(), timeout=max(0.1, deadline - time.monotonic()))
        except ray.exceptions.RayError as error:
            if missing := re.findall(r"^(?:ModuleNotFound|Import|Attribute)Error: .*", str(error), re.MULTILINE):
                raise InputError(f"Node {name} cannot import this autotune ({missing[-1][:400]}). {remedy}") from None
            link.give_up()
            return f"Node {name} is left out, because it did not start: {str(error).strip().splitlines()[-1][:400]}"
        return link.offer

    threads = ThreadPoolExecutor(len(links))  # never waited for, so that one refusal ends all
    greetings = [threads.submit(greeted, link) for link in links]
    for greeting in as_completed(greetings):
        greeting.result()
    return [greeting.result() for greeting in greetings]


class _Link:
    """The connection to one node's relay."""

    def __init__(self, node_id: str, offer: Offer, host_workers: int) -> None:
        self.offer, self.is_lost = offer, False
        actor: Any = ray.remote(Relay)
        self.relay = actor.options(
            num_cpus=offer.cpus,
            num_gpus=offer.gpus,
            max_concurrency=4 * (offer.cpus + offer.gpus + host_workers + 1),  # no call may wait for a thread
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
        ).remote()

    def give_up(self) -> None:
        self.is_lost = True
        with contextlib.suppress(Exception):
            ray.kill(self.relay)

    def carry(self, work: socket.socket, lifeline: socket.socket) -> None:
        """Carries one child's bytes until its end. Where the node is lost, its sockets close with no exit code."""
        with work, lifeline, contextlib.suppress(OSError):
            child = self._call("spawn")
            threading.Thread(target=self._carry_answers, args=(child, work), daemon=True).start()
            try:
                with contextlib.suppress(ConnectionResetError):
                    while lifeline not in wait([work, lifeline]) and (data := work.recv(CHUNK_BYTES)):
                        self._call("send", child, data)
                lifeline.sendall(self._call("end", child))
            finally:
                work.shutdown(socket.SHUT_RDWR)

    def _carry_answers(self, child: int, work: socket.socket) -> None:
        with contextlib.suppress(OSError):
            try:
                while (data := self._call("receive", child)) != b"":
                    work.sendall(data or b"")
            finally:
                work.shutdown(socket.SHUT_WR)

    def _call(self, method: str, *arguments: object) -> Any:
        if not self.is_lost:
            try:
                return ray.get(getattr(self.relay, method).remote(*arguments), timeout=SILENCE_SECONDS)
            except Exception:
                self.give_up()
        raise ConnectionAbortedError

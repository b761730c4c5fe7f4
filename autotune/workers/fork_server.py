"""The process from which all others are forked, and which ends them.

It imports torch once, so a new child takes milliseconds. Each child leads a session of its own and
has a lifeline: a socket whose other end the coordinator holds. When that closes, on purpose or by
`kill -9`, the whole session is killed, compilers included.
"""

import contextlib
import ctypes
import gc
import importlib
import logging
import os
import select
import signal
import socket
import struct
import sys
import sysconfig
import time
import traceback
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from autotune.errors import InputError
from autotune.workers.devices import NoGpuError

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_caller: list[Connection] = []  # in a child, its one connection


def main(control_descriptor: int) -> None:
    control = socket.socket(fileno=control_descriptor)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # only until there may be children to look after
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # for ninja, where no venv is activated
    with _without_gpus():
        importlib.import_module("autotune.runtime")
        importlib.import_module("torch.utils.cpp_extension")
    gc.freeze()
    gc.enable()  # it is off from the start, for the imports
    _prctl(_PR_SET_PDEATHSIG, 0)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)

    children: dict[socket.socket, int] = {}
    try:
        while True:
            for ready in select.select([control, *children], [], [])[0]:
                if ready is not control:
                    code = _end(children.pop(ready))
                    with ready, contextlib.suppress(OSError):
                        ready.sendall(struct.pack("i", code))
                    continue
                _, descriptors, _, _ = socket.recv_fds(control, 1, 2)
                if not descriptors:
                    return
                work, lifeline = descriptors[0], socket.socket(fileno=descriptors[1])
                children[lifeline] = _fork(work, [control, lifeline, *children])
                os.close(work)
    finally:
        for pid in children.values():
            _end(pid)
        os._exit(0)  # unloading torch takes a second, for nothing


def announce(phase: str) -> None:
    """Tells a child's caller that it is alive and begins that phase, which starts that phase's time-out."""
    for connection in _caller:
        connection.send(phase)


@contextlib.contextmanager
def _without_gpus() -> Iterator[None]:
    """Hides the GPUs: torch's extension builder asks for one, and CUDA is unusable after a fork once it was asked.

    torch can ask NVML instead, but turns to CUDA for a MIG device or where NVML fails. With no GPU visible, it
    asks neither.
    """
    hiding = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "CUDA_VISIBLE_DEVICES": ""}
    given = {name: os.environ[name] for name in hiding if name in os.environ}
    os.environ.update(hiding)
    logging.disable(logging.WARNING)  # that it finds no GPU
    yield
    logging.disable(logging.NOTSET)
    for name in hiding:
        del os.environ[name]
    os.environ.update(given)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _fork(work: int, inherited: list[socket.socket]) -> int:
    with warnings.catch_warnings(action="ignore"):  # torch's idle threads hold no lock
        if pid := os.fork():
            return pid
    try:
        os.setsid()
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for other in inherited:
            other.close()
        os.set_inheritable(work, False)
        _serve(Connection(work))
    finally:
        os._exit(0)


def _serve(connection: Connection) -> None:
    """Makes the object that the first message names, and calls its methods."""
    _caller.append(connection)
    module, _, name = connection.recv().partition(":")
    served = None
    reply: tuple[object, Exception | None]
    while True:
        method, arguments = connection.recv()
        try:
            served = served or getattr(importlib.import_module(module), name)()
            reply = (getattr(served, method)(*arguments), None)
        except InputError as error:
            reply = (None, (NoGpuError if isinstance(error, NoGpuError) else InputError)(str(error)))
        except Exception:
            reply = (None, RuntimeError(f"In a child process:\n{traceback.format_exc()}"))
        sys.stdout.flush()
        connection.send(reply)


def _end(leader: int) -> int:
    """Kills a child's session, and returns the child's exit code."""
    os.kill(leader, signal.SIGKILL)
    while members := [pid for pid, state in _members(leader) if state != "Z"]:
        for pid in members:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)
    code = os.waitstatus_to_exitcode(os.waitpid(leader, 0)[1])
    for pid, _ in _members(leader):  # orphans, which came to us as the subreaper
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)
    return code


def _members(session: int) -> list[tuple[int, str]]:
    """The id and state of a session's processes. A process group would miss the compilers: ninja gives each its own."""
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if os.getsid(pid) == session:
                found.append((pid, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]))
    return found

"""Commands as real processes, and a private copy of the package in which templates may be broken.

A cold command starts as a user's does, and spends four seconds importing libraries. A warm one is forked from a
server that has imported them, and forks its fork server too. It still imports the package itself anew, and has the same
processes, which die in the same ways.
"""

import contextlib
import gc
import json
import multiprocessing
import os
import runpy
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parents[2]
NEGATION = """
import torch

rows, columns = 5, 201

class Model(torch.nn.Module):
    def forward(self, x):
        return -x

def get_inputs():
    return [torch.rand(rows, columns)]

def get_init_inputs():
    return []
"""
# Only for speed: a name that an installed version lacks is skipped.
_LIBRARIES = [
    *("torch", "torch.utils.cpp_extension", "torch.export._trace", "sympy.tensor.tensor"),
    *("optuna", "optuna.storages._rdb.models", "alembic.command", "sqlalchemy.dialects.sqlite", "scipy.optimize"),
    *("jinja2", "joblib", "psutil", "rich.progress", "rich.table", "typer", "typer._adapters"),
]

Preparation = Callable[[], object] | None  # runs first in the new process, and must pickle


class WarmCommand:
    """As much of `subprocess.Popen` as the tests use."""

    allowed = False  # not where start-up or memory is measured, nor with a GPU, since CUDA survives no fork

    def __init__(self, words: list[str], cwd: Path, env: Mapping[str, str], prepare: Preparation) -> None:
        server = multiprocessing.get_context("forkserver")
        server.set_forkserver_preload(_LIBRARIES)
        readers, writers = zip(*(server.Pipe(duplex=False) for _ in range(2)), strict=True)
        self._process = server.Process(target=_run_warm, args=(words, cwd, dict(env), prepare, writers), daemon=True)
        self._process.start()
        for writer in writers:
            writer.close()
        self.pid, self.kill = self._process.pid, self._process.kill
        self._received = {reader: bytearray() for reader in readers}

    @property
    def returncode(self) -> int | None:
        return self._process.exitcode

    def send_signal(self, number: int) -> None:
        if self.returncode is None:
            os.kill(self.pid, number)

    def communicate(self, timeout: float = 1200) -> tuple[str, ...]:
        """Ends when the last process that holds its pipes is gone."""
        deadline = time.monotonic() + timeout
        while readers := [reader for reader in self._received if not reader.closed]:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("autotune", timeout)
            for reader in wait(readers, deadline - time.monotonic()):
                self._received[reader] += (chunk := os.read(reader.fileno(), 1 << 16))
                if not chunk:
                    reader.close()
        self._process.join()
        return tuple(data.decode() for data in self._received.values())


def _run_warm(
    words: list[str], cwd: Path, env: dict[str, str], prepare: Preparation, outputs: Sequence[Connection]
) -> None:
    gc.freeze()  # a collection would touch, and so copy, every page of the libraries
    for descriptor, output in enumerate(outputs, 1):
        os.dup2(output.fileno(), descriptor)
        output.close()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if prepare:
        prepare()
    sys.argv[1:] = words
    sys.path.insert(0, str(cwd))  # as `-m` does
    assert "autotune" not in sys.modules, "it would not be the sandbox's copy"
    from autotune.workers.remote import ForkServer

    ForkServer._launch = staticmethod(_forked_server)
    runpy.run_module("autotune", run_name="__main__")


def _forked_server(control: int) -> psutil.Process:
    from autotune.workers.fork_server import main

    if pid := os.fork():
        return psutil.Process(pid)
    try:
        os.setsid()
        os.dup2(2, 1)
        os.closerange(3, control)
        os.closerange(control + 1, os.sysconf("SC_OPEN_MAX"))
        main(control)
    finally:
        os._exit(1)


Command = subprocess.Popen[str] | WarmCommand


def start_command(
    arguments: Sequence[object],
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    prepare: Preparation = None,
    cold: bool = False,
) -> Command:
    """`python -m autotune` with those arguments."""
    words = list(map(str, arguments))
    if WarmCommand.allowed and not cold:
        return WarmCommand(words, cwd or Path.cwd(), os.environ if env is None else env, prepare)

    def before_exec() -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job inherits it as ignored
        if prepare:
            prepare()

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, "-m", "autotune", *words]
    return subprocess.Popen(command, cwd=cwd, env=env, text=True, preexec_fn=before_exec, **pipes)


def autotune(*arguments: object, status: int = 0, as_json: bool = True, **options: Any) -> Any:
    """Runs a command that must end with that status and no traceback. Gives its report, with its log."""
    return _outcome(start_command([*arguments, *["--json"] * as_json], **options), status, as_json)


def _outcome(command: Command, status: int, as_json: bool = True) -> Any:
    try:
        output, log = command.communicate(timeout=1200)
    finally:
        command.kill()
    if command.returncode != status or "Traceback" in log:
        raise AssertionError(f"status {command.returncode}, not {status}:\n{log}")
    return {**json.loads(output), "log": log} if as_json else subprocess.CompletedProcess([], status, output, log)


class Sandbox:
    def __init__(self, folder: Path, device: str, cache: Path | None = None) -> None:
        self.folder, self.device, self.cache = folder, device, cache or folder / "cache"
        for name in ("autotune", "templates"):
            # Bytecode that another process is still writing is gone by the time it would be copied.
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.pyc.*"))
        self.family = folder / "templates" / "faulty"
        self.problem, self.study = folder / "negation.py", folder / "studies" / "negation.db"
        self.problem.write_text(NEGATION)
        self.environment = {**os.environ, "AUTOTUNE_CACHE": str(self.cache), "SANDBOX": uuid.uuid4().hex}

    def faults(self, **knobs: Sequence[object]) -> None:
        if not self.family.exists():
            shutil.copytree(Path(__file__).with_name("faulty"), self.family)
            (self.family / "family.py").rename(self.folder / "autotune" / "kernels" / "faulty.py")
            os.mkfifo(self.family / "pipe_that_nobody_writes")
        (self.family / "faults.json").write_text(json.dumps({name: list(values) for name, values in knobs.items()}))

    def start(self, command: str, *arguments: object, **options: Any) -> Command:
        """From the copy, because `-m` looks in the working folder first."""
        words = [command, self.problem, *arguments, "--device", self.device, "--json"]
        return start_command(words, cwd=self.folder, env=self.environment, **options)

    def run(self, command: str, *arguments: object, status: int = 0, **options: Any) -> Mapping[str, Any]:
        return _outcome(self.start(command, *arguments, **options), status)

    def processes(self) -> list[psutil.Process]:
        """All that this sandbox started and that still live, however deep.

        A forked process shows the environment of the program it came from, so it is known by its working folder.
        """
        mark, folder = self.environment["SANDBOX"], str(self.folder.resolve())
        return [
            process
            for process in psutil.process_iter(["environ", "cwd", "status", "cmdline"])
            if (process.info["environ"] or {}).get("SANDBOX") == mark or process.info["cwd"] == folder
            if process.info["status"] != "zombie"
        ]

    def stored_trials(self) -> list[tuple[str, str]]:
        """The state and the knobs of every trial in the file, read without the package."""
        if not self.study.exists():
            return []
        query = """SELECT state, (SELECT group_concat(param_name || '=' || param_value) FROM
                   (SELECT * FROM trial_params p WHERE p.trial_id = t.trial_id ORDER BY param_name)) FROM trials t"""
        with contextlib.closing(sqlite3.connect(self.study, timeout=30)) as database:
            return database.execute(query).fetchall()

    def count(self) -> int:
        with contextlib.closing(sqlite3.connect(self.study, timeout=30)) as database:
            return database.execute("SELECT count(*) FROM trials").fetchone()[0]

    def finished(self) -> list[str]:
        return [knobs for state, knobs in self.stored_trials() if state in ("COMPLETE", "FAIL")]


def wait_until(condition: Callable[[], object], seconds: float = 180) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not true after {seconds} s")
        time.sleep(0.02)

"""A real Ray cluster on this machine's loopback, whose nodes each have their own folder and can be killed."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Self

import psutil

from tests.helpers.sandbox import ROOT, wait_until

# For nodes and commands alike.
ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps Ray to loopback on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # or a head reports that its statistics are off
    "RAY_worker_niceness": "0",  # or the nodes starve beside other tests
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


class Node:
    def __init__(self, folder: Path) -> None:
        self.folder, self.cache = folder, folder / "cache"
        folder.mkdir()
        # Without this file in its home, a head asks three clouds' metadata services, even with statistics off.
        (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")

    def processes(self) -> list[psutil.Process]:
        """Known by their home, or by their working folder where Ray has written a title over their environment."""
        return [
            process
            for process in psutil.process_iter(["environ", "cwd", "status"])
            if str(self.folder) in ((process.info["environ"] or {}).get("HOME"), process.info["cwd"])
            if process.info["status"] != "zombie"
        ]

    def kill(self) -> None:
        """The youngest first, so that Ray outlives the workers and the compilers for a moment."""

        def is_dead() -> bool:
            for process in (living := self.processes())[::-1]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            return not living

        wait_until(is_dead)


class Cluster:
    """Its first node is the head. Leaving the block kills them all."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.mkdtemp()).resolve()  # short, because it holds sockets
        self.nodes: list[Node] = []
        self._starter = subprocess.Popen(
            [sys.executable, __file__],
            cwd=self._folder,
            env={**os.environ, **ENVIRONMENT, "RAY_TMPDIR": str(self._folder)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._starter.kill()
        for node in self.nodes:
            node.kill()
        self._starter.communicate()
        shutil.rmtree(self._folder, ignore_errors=True)

    def add_node(self, cpus: int = 1, gpus: int = 0, package: Path = ROOT, **variables: str) -> Node:
        """`package` is the folder in which it finds autotune."""
        self.nodes.append(node := Node(self._folder / f"node{len(self.nodes)}"))
        variables |= {"HOME": str(node.folder), "AUTOTUNE_CACHE": str(node.cache), "PYTHONPATH": str(package)}
        print(json.dumps([cpus, gpus, variables]), file=self._starter.stdin, flush=True)
        self.address = json.loads(self._starter.stdout.readline())
        return node


def _start_nodes() -> None:
    """One for each line of input. A node takes this process's environment and working folder."""
    from ray.cluster_utils import Cluster

    answers, usual = os.fdopen(os.dup(1), "w"), dict(os.environ)
    os.dup2(2, 1)
    cluster = Cluster()
    for line in sys.stdin:
        cpus, gpus, variables = json.loads(line)
        os.environ.update(variables)
        with contextlib.chdir(variables["HOME"]):
            quiet = {"include_dashboard": False, "no_monitor": True, "include_log_monitor": False}
            cluster.add_node(num_cpus=cpus, num_gpus=gpus, node_ip_address="127.0.0.1", **quiet)
        os.environ.clear()
        os.environ.update(usual)
        print(json.dumps(cluster.address), file=answers, flush=True)


if __name__ == "__main__":
    _start_nodes()

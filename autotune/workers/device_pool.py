"""The devices that measure and the cores that build, and finding those of this machine."""

import contextlib
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from autotune.errors import InputError
from autotune.workers.calls import WORKER, ask_about_machine
from autotune.workers.cluster.nodes import Node
from autotune.workers.devices import ALL, Device, device_specs
from autotune.workers.remote import ForkServer, Host, Remote


@dataclass(eq=False)
class DeviceWorker:
    """A device, and the process that runs kernels on it."""

    device: Device
    process: Remote
    trials: int = 0  # that it has measured

    @property
    def node(self) -> str | None:
        return self.process.host.name if isinstance(self.process.host, Node) else None

    @property
    def is_lost(self) -> bool:
        return self.process.host.is_lost

    def __str__(self) -> str:
        return f"{self.device.spec} of node {self.node}" if self.node else self.device.spec


@dataclass(frozen=True)
class DevicePool:
    """Workers and builders. All its devices are of one model, so that their timings compare."""

    workers: Sequence[DeviceWorker]
    builders: Sequence[Host]  # one entry for each build at a time
    left_out: Sequence[str]  # devices and nodes, and why
    nodes: Sequence[Node] = ()
    compiler: str = ""

    @property
    def device(self) -> Device:
        return self.workers[0].device

    def with_compiler(self) -> "DevicePool":
        """The pool with its compiler's version. Raises InputError where there is none."""
        compiler = self.compiler or ask_about_machine(self.workers[0].process, "compiler", self.device.type)
        return replace(self, compiler=compiler)

    @property
    def worker_reports(self) -> list[dict[str, Any]]:
        return [
            {"device": each.device.spec, "node": each.node, "trials": each.trials, "lost": each.is_lost}
            for each in self.workers
        ]

    @property
    def disturbances(self) -> list[str]:
        several = len(self.workers) > 1
        return [f"{each}: " * several + text for each in self.workers for text in each.device.warnings]

    @property
    def losses(self) -> list[str]:
        return [f"Node {node.name} was lost, and the others took its work." for node in self.nodes if node.is_lost]


def local_device_pool(
    stack: contextlib.ExitStack, fork_server: ForkServer, device: str | None, *, jobs: int | None, spare: bool
) -> DevicePool:
    """The pool of this machine. With `spare`, builders leave cores to the workers of GPUs."""
    import joblib  # slow to import

    specs: Sequence[str | None] = device_specs(device) if device else [None]
    found = workers_on(stack, fork_server, specs)
    workers, left_out = of_one_model(found)
    if left_out and specs != [ALL]:
        models = ", ".join(f"{each} is {each.device.name}" for each in found)
        raise InputError(f"--device names GPUs of different models, whose timings do not compare: {models}.")
    jobs = jobs or cores_for_builds(joblib.cpu_count(), workers if spare else [])
    return DevicePool(workers, [fork_server] * jobs, left_out)


def workers_on(stack: contextlib.ExitStack, host: Host, specs: Sequence[str | None]) -> list[DeviceWorker]:
    """A worker for each device. The first describes all devices, and the others start when they get work."""

    def worker() -> Remote:
        return stack.enter_context(contextlib.closing(Remote(host, WORKER)))

    first = worker()
    specs = ask_about_machine(first, "gpus") if specs == [ALL] else specs
    devices = [ask_about_machine(first, "describe", spec) for spec in specs]
    return [DeviceWorker(device, worker() if at else first) for at, device in enumerate(devices)]


def of_one_model(workers: Sequence[DeviceWorker]) -> tuple[list[DeviceWorker], list[str]]:
    """The workers of the commonest model, and a word on each of the others. A tie falls the same way every time."""
    models = {each: f"{each.device.name} with torch {each.device.torch}" for each in workers}
    chosen = statistics.mode(sorted(models.values(), reverse=True))
    left_out = [
        f"{each} is left out: it is {model}, and its timings would not compare with those of {chosen}."
        for each, model in models.items()
        if model != chosen
    ]
    return [each for each in workers if models[each] == chosen], left_out


def cores_for_builds(cores: int, beside: Sequence[DeviceWorker]) -> int:
    """The cores less one for each GPU's worker and the coordinator: a late launch would count as the kernel's time."""
    gpus = sum(each.device.is_gpu for each in beside)
    return max(1, cores - gpus - bool(gpus))

"""The devices that measure and the cores that build: on this machine, or on a cluster."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autotune.cluster.nodes import Claim, Node, open_nodes
from autotune.devices import ALL, device_specs
from autotune.errors import InputError
from autotune.process.remote import Host, Nursery, Remote
from autotune.verdict.referee import WORKER, call_users_code
from autotune.verdict.results import Device

MAX_JOBS = 256


@dataclass(eq=False)
class Station:
    """A device, and the worker that runs kernels on it."""

    device: Device
    worker: Remote
    trials: int = 0  # that it has measured

    @property
    def node(self) -> str | None:
        return self.worker.host.name if isinstance(self.worker.host, Node) else None

    @property
    def is_lost(self) -> bool:
        return self.worker.host.is_lost

    def __str__(self) -> str:
        return f"{self.device.spec} of node {self.node}" if self.node else self.device.spec


@dataclass(frozen=True)
class Fleet:
    """All its devices are of one model, so that their timings compare."""

    stations: Sequence[Station]
    builders: Sequence[Host]  # one entry for each build at a time
    left_out: Sequence[str]  # devices and nodes, and why
    nodes: Sequence[Node] = ()
    compiler: str = ""

    @property
    def device(self) -> Device:
        return self.stations[0].device

    def with_compiler(self) -> "Fleet":
        """Raises InputError where there is none."""
        return replace(self, compiler=self.compiler or _ask(self.stations[0].worker, "compiler", self.device.type))

    @property
    def workers(self) -> list[dict[str, Any]]:
        return [
            {"device": each.device.spec, "node": each.node, "trials": each.trials, "lost": each.is_lost}
            for each in self.stations
        ]

    @property
    def disturbances(self) -> list[str]:
        several = len(self.stations) > 1
        return [f"{each}: " * several + text for each in self.stations for text in each.device.warnings]

    @property
    def losses(self) -> list[str]:
        return [f"Node {node.name} was lost, and the others took its work." for node in self.nodes if node.is_lost]


def local_fleet(
    stack: contextlib.ExitStack, nursery: Nursery, device: str | None, *, jobs: int | None, spare: bool
) -> Fleet:
    """With `spare`, builders leave cores to the workers of GPUs."""
    import joblib  # slow to import

    specs: Sequence[str | None] = device_specs(device) if device else [None]
    found = _stations_of(stack, nursery, specs)
    stations, left_out = _of_one_model(found)
    if left_out and specs != [ALL]:
        models = ", ".join(f"{each} is {each.device.name}" for each in found)
        raise InputError(f"--device names GPUs of different models, whose timings do not compare: {models}.")
    jobs = jobs or _cores_for_builds(joblib.cpu_count(), stations if spare else [])
    return Fleet(stations, [nursery] * jobs, left_out)


def cluster_fleet(stack: contextlib.ExitStack, address: str, device: str | None, *, jobs: int | None) -> Fleet:
    specs = device_specs(device) if device else []
    if any(":" in spec for spec in specs):
        raise InputError(f"With --ray, --device takes cuda or all for every GPU of the cluster, or cpu, not {device}.")
    claim = Claim("cpu" not in specs if specs else None, jobs or MAX_JOBS, max(1, specs.count("cpu")))
    nodes, left_out = stack.enter_context(open_nodes(address, claim))
    device_type = "cuda" if claim.gpus or any(node.gpus for node in nodes) else "cpu"

    def stations_of(node: Node) -> list[Station]:
        on_gpus = [f"cuda:{index}" for index in range(node.gpus)]
        return _stations_of(stack, node, on_gpus if device_type == "cuda" else ["cpu"] * claim.host_workers)

    def toolchain_of(node: Node) -> tuple[str, str, str]:
        with contextlib.closing(Remote(node, WORKER)) as asked:
            compiler, here = _ask(asked, "compiler", device_type), _ask(asked, "describe", "cpu")
        return compiler, here.torch, here.name

    found = [station for each in _on_each(nodes, stations_of, "measures", left_out).values() for station in each]
    if not found:
        raise InputError(" ".join(["No node of the Ray cluster can run kernels.", *left_out]))
    stations, other_models = _of_one_model(found)
    # A library only loads beside the torch that it was linked to, and another compiler would make another kernel.
    toolchains = _on_each([node for node in nodes if node.cpus], toolchain_of, "builds", left_out)
    torch, machine = stations[0].device.torch, _ask(stations[0].worker, "describe", "cpu").name
    fitting = [toolchain for toolchain in toolchains.values() if toolchain[1:] == (torch, machine)]
    if not fitting:
        raise InputError(
            " ".join([f"No node of the Ray cluster has a free CPU to build for torch {torch}.", *left_out])
        )
    chosen, lanes = max(sorted(fitting), key=fitting.count), []
    for node, toolchain in toolchains.items():
        if toolchain == chosen:
            lanes.append([node] * _cores_for_builds(node.cpus, [each for each in stations if each.worker.host is node]))
        else:
            left_out.append(f"Node {node.name} builds nothing: it has {'; '.join(toolchain)}, not {'; '.join(chosen)}.")
    builders = [node for across in itertools.zip_longest(*lanes) for node in across if node]
    return Fleet(stations, builders[: claim.cpus], [*left_out, *other_models], nodes, compiler=chosen[0])


def _stations_of(stack: contextlib.ExitStack, host: Host, specs: Sequence[str | None]) -> list[Station]:
    """The first worker describes them all, and the others start when they get work."""

    def worker() -> Remote:
        return stack.enter_context(contextlib.closing(Remote(host, WORKER)))

    first = worker()
    devices = [_ask(first, "describe", spec) for spec in (_ask(first, "gpus") if specs == [ALL] else specs)]
    return [Station(device, worker() if place else first) for place, device in enumerate(devices)]


def _of_one_model(stations: Sequence[Station]) -> tuple[list[Station], list[str]]:
    """Those of the commonest model, and a word on each of the others. A tie falls the same way every time."""
    models = [f"{each.device.name} with torch {each.device.torch}" for each in stations]
    chosen = max(sorted(models, reverse=True), key=models.count)
    return [each for each, model in zip(stations, models, strict=True) if model == chosen], [
        f"{each} is left out: it is {model}, and its timings would not compare with those of {chosen}."
        for each, model in zip(stations, models, strict=True)
        if model != chosen
    ]


def _cores_for_builds(cores: int, beside: Sequence[Station]) -> int:
    """A GPU's worker needs a core, and the coordinator another: a late launch would count as the kernel's time."""
    gpus = sum(station.device.is_gpu for station in beside)
    return max(1, cores - gpus - bool(gpus))


def _on_each(nodes: Sequence[Node], ask: Callable[[Node], Any], work: str, left_out: list[str]) -> dict[Node, Any]:
    """Asks all at once. A node that lacks something is noted, and has no answer."""
    answers = {}
    with ThreadPoolExecutor(16) as threads:
        for node, answer in [(node, threads.submit(ask, node)) for node in nodes]:
            try:
                answers[node] = answer.result()
            except InputError as error:
                left_out += [f"Node {node.name} {work} nothing: {error}"] * (not node.is_lost)
    return answers


def _ask(worker: Remote, method: str, *arguments: object) -> Any:
    return call_users_code(worker, Path("torch"), method, *arguments)

"""Which nodes of a cluster measure, and which build."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from autotune.errors import InputError
from autotune.workers.calls import WORKER, ask_about_machine
from autotune.workers.cluster.nodes import Claim, Node, open_nodes
from autotune.workers.device_pool import DevicePool, DeviceWorker, cores_for_builds, of_one_model, workers_on
from autotune.workers.devices import device_specs
from autotune.workers.remote import Remote

MAX_JOBS = 256
Answer = TypeVar("Answer")


class _Toolchain(NamedTuple):
    compiler: str
    torch: str

    def __str__(self) -> str:
        return f"{self.compiler} and torch {self.torch}"


def cluster_device_pool(
    stack: contextlib.ExitStack, address: str, device: str | None, *, jobs: int | None
) -> DevicePool:
    specs = device_specs(device) if device else []
    if any(":" in spec for spec in specs):
        raise InputError(f"With --ray, --device takes cuda or all for every GPU of the cluster, or cpu, not {device}.")
    claim = Claim("cpu" not in specs if specs else None, jobs or MAX_JOBS, max(1, specs.count("cpu")))
    nodes, left_out = stack.enter_context(open_nodes(address, claim))
    on_gpus = claim.gpus or any(node.gpus for node in nodes)

    def workers_of(node: Node) -> list[DeviceWorker]:
        gpus = [f"cuda:{index}" for index in range(node.gpus)]
        return workers_on(stack, node, gpus if on_gpus else ["cpu"] * claim.host_workers)

    found = [worker for each in _on_each(nodes, workers_of, "measures", left_out).values() for worker in each]
    if not found:
        raise InputError(" ".join(["No node of the Ray cluster can run kernels.", *left_out]))
    workers, other_models = of_one_model(found)
    builders, compiler = _builders(nodes, workers, left_out)
    return DevicePool(workers, builders[: claim.cpus], [*left_out, *other_models], nodes, compiler)


def _builders(nodes: Sequence[Node], workers: Sequence[DeviceWorker], left_out: list[str]) -> tuple[list[Node], str]:
    """The nodes that build, alternating and once for each core, and their compiler.

    A library only loads beside the torch that it was linked to, and another compiler would make another kernel.
    """
    device = workers[0].device

    def toolchain_of(node: Node) -> _Toolchain:
        with contextlib.closing(Remote(node, WORKER)) as worker:
            compiler = ask_about_machine(worker, "compiler", device.type)
            return _Toolchain(compiler, ask_about_machine(worker, "describe", "cpu").torch)

    toolchains = _on_each([node for node in nodes if node.cpus], toolchain_of, "builds", left_out)
    fitting = sorted(toolchain for toolchain in toolchains.values() if toolchain.torch == device.torch)
    if not fitting:
        lack = f"No node of the Ray cluster has a free CPU, a compiler and torch {device.torch} to build with."
        raise InputError(" ".join([lack, *left_out]))
    chosen, cores = max(fitting, key=fitting.count), []
    for node, toolchain in toolchains.items():
        if toolchain == chosen:
            beside = [each for each in workers if each.process.host is node]
            cores.append([node] * cores_for_builds(node.cpus, beside))
        else:
            left_out.append(f"Node {node.name} builds nothing: it has {toolchain}, and others have {chosen}.")
    return [node for row in itertools.zip_longest(*cores) for node in row if node], chosen.compiler


def _on_each(
    nodes: Sequence[Node], ask: Callable[[Node], Answer], work: str, left_out: list[str]
) -> dict[Node, Answer]:
    """Asks all nodes at once. A node that lacks something has no answer, and `left_out` gets the reason."""
    answers = {}
    with ThreadPoolExecutor(16) as threads:
        for node, answer in [(node, threads.submit(ask, node)) for node in nodes]:
            try:
                answers[node] = answer.result()
            except InputError as error:
                if not node.is_lost:
                    left_out.append(f"Node {node.name} {work} nothing: {error}")
    return answers

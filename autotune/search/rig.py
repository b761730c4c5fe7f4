"""One problem on one model of device: the processes, and the conditions of any measurement."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from autotune.frontend.problem.helpers import helpers_digest, helpers_of
from autotune.frontend.problem.source import MODES, Problem
from autotune.measure.build.pool import BUILDS_PER_PROCESS, BuildPool
from autotune.measure.client import WorkerClient
from autotune.measure.results import Setup
from autotune.options import Options as Options
from autotune.workers.calls import call_users_code
from autotune.workers.cluster.discovery import cluster_device_pool
from autotune.workers.device_pool import DevicePool, DeviceWorker, local_device_pool
from autotune.workers.devices import Device
from autotune.workers.remote import ForkServer, NodeLostError, Remote

PLANNER = "autotune.frontend.planner:Planner"
Result = TypeVar("Result")


@dataclass(frozen=True)
class Rig:
    problem: Problem  # as it was given; `setup` holds it as it is run
    options: Options
    device_pool: DevicePool
    stations: Sequence[DeviceWorker]  # those of the fleet that work on this problem
    setup: Setup
    shapes: list[list[int]]

    @property
    def device(self) -> Device:
        return self.stations[0].device

    @property
    def compiler(self) -> str:
        return self.device_pool.compiler

    @property
    def client(self) -> WorkerClient:
        """For all but trials: the same one, until its node is lost."""
        return self.client_of(next((each for each in self.stations if not each.is_lost), self.stations[0]))

    def client_of(self, station: DeviceWorker) -> WorkerClient:
        setup, options = replace(self.setup, device=station.device.spec), self.options
        return WorkerClient(station.worker, setup, timeout=options.trial_timeout, build_timeout=options.build_timeout)

    def on_one_device(self, work: Callable[[WorkerClient], Result]) -> Result:
        """Where its node is lost, the work starts again on the next, so that all its timings are of one device."""
        while True:
            try:
                return work(self.client)
            except NodeLostError:
                if all(station.is_lost for station in self.stations):
                    raise

    @property
    def conditions(self) -> dict[str, Any]:
        """Timings are comparable only where all of these are equal."""
        helpers = helpers_of(self.problem)
        return {
            "problem": self.problem.digest,
            "settings": {name: repr(value) for name, value in sorted(self.setup.problem.settings.items())},
            "shapes": self.shapes,
            "flags": list(self.device.flags),
            "device_type": self.device.type,
            "device": self.device.name,
            "compiler": self.compiler,
            "torch": self.device.torch,
            # A run without these keys has their defaults, whenever it was made.
            **({"imports": helpers_digest(helpers)} if helpers else {}),
            **({"tf32": True} if self.problem.tf32 else {}),
            **({"dtype": self.problem.dtype} if self.problem.dtype else {}),
            **({"vary": {name: list(ends) for name, ends in self.problem.vary.items()}} if self.problem.vary else {}),
            **({"mode": self.problem.mode} if self.problem.mode != MODES[0] else {}),
        }

    def pool(self, builds_per_process: int = BUILDS_PER_PROCESS) -> BuildPool[Any]:
        timeout = self.options.build_timeout
        return BuildPool(self.device_pool.builders, timeout=timeout, builds_per_process=builds_per_process)


def open_device_pool(
    stack: contextlib.ExitStack, fork_server: ForkServer, options: Options, *, spare: bool = False
) -> DevicePool:
    if options.ray is not None:
        return cluster_device_pool(stack, options.ray, options.device, jobs=options.jobs)
    return local_device_pool(stack, fork_server, options.device, jobs=options.jobs, spare=spare)


def setup_of(problem: Problem, device: Device, options: Options, *, in_suite: bool = False) -> Setup:
    helpers = helpers_of(problem) if options.ray else {}
    return Setup(problem, device.spec, options.seed, weights_on_device=in_suite, helpers=helpers, crowded=in_suite)


@contextlib.contextmanager
def open_rig(
    fork_server: ForkServer, problem: Problem, options: Options, *, compiles: bool = True
) -> Iterator[tuple[Rig, Remote]]:
    """Also gives the planner, which on the host has just shrunk the problem."""
    with contextlib.ExitStack() as stack:
        device_pool = open_device_pool(stack, fork_server, options)
        device_pool = device_pool.with_compiler() if compiles else device_pool
        device, planner = device_pool.device, stack.enter_context(contextlib.closing(Remote(fork_server, PLANNER)))
        small = problem if device.is_gpu else call_users_code(planner, problem.path, "shrink", problem)
        shapes = call_users_code(planner, problem.path, "shapes", small)
        yield (
            Rig(problem, options, device_pool, device_pool.stations, setup_of(small, device, options), shapes),
            planner,
        )

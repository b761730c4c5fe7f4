"""One problem on one model of device: the processes, and the conditions of any measurement."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from autotune.build.pool import BUILDS_PER_PROCESS, BuildPool
from autotune.cluster.muster import cluster_fleet
from autotune.fleet import Fleet, Station, local_fleet
from autotune.options import Options as Options
from autotune.problem.helpers import helpers_digest, helpers_of
from autotune.problem.source import MODES, Problem
from autotune.process.remote import NodeLostError, Nursery, Remote
from autotune.verdict.referee import Referee, call_users_code
from autotune.verdict.results import Device, Setup

PLANNER = "autotune.plan.planner:Planner"
Result = TypeVar("Result")


@dataclass(frozen=True)
class Rig:
    problem: Problem  # as it was given; `setup` holds it as it is run
    options: Options
    fleet: Fleet
    stations: Sequence[Station]  # those of the fleet that work on this problem
    setup: Setup
    shapes: list[list[int]]

    @property
    def device(self) -> Device:
        return self.stations[0].device

    @property
    def compiler(self) -> str:
        return self.fleet.compiler

    @property
    def referee(self) -> Referee:
        """For all but trials: the same one, until its node is lost."""
        return self.referee_at(next((each for each in self.stations if not each.is_lost), self.stations[0]))

    def referee_at(self, station: Station) -> Referee:
        setup, options = replace(self.setup, device=station.device.spec), self.options
        return Referee(station.worker, setup, timeout=options.trial_timeout, build_timeout=options.build_timeout)

    def on_one_device(self, work: Callable[[Referee], Result]) -> Result:
        """Where its node is lost, the work starts again on the next, so that all its timings are of one device."""
        while True:
            try:
                return work(self.referee)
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
        return BuildPool(self.fleet.builders, timeout=timeout, builds_per_process=builds_per_process)


def open_fleet(stack: contextlib.ExitStack, nursery: Nursery, options: Options, *, spare: bool = False) -> Fleet:
    if options.ray is not None:
        return cluster_fleet(stack, options.ray, options.device, jobs=options.jobs)
    return local_fleet(stack, nursery, options.device, jobs=options.jobs, spare=spare)


def setup_of(problem: Problem, device: Device, options: Options, *, in_suite: bool = False) -> Setup:
    helpers = helpers_of(problem) if options.ray else {}
    return Setup(problem, device.spec, options.seed, weights_on_device=in_suite, helpers=helpers, crowded=in_suite)


@contextlib.contextmanager
def open_rig(
    nursery: Nursery, problem: Problem, options: Options, *, compiles: bool = True
) -> Iterator[tuple[Rig, Remote]]:
    """Also gives the planner, which on the host has just shrunk the problem."""
    with contextlib.ExitStack() as stack:
        fleet = open_fleet(stack, nursery, options)
        fleet = fleet.with_compiler() if compiles else fleet
        device, planner = fleet.device, stack.enter_context(contextlib.closing(Remote(nursery, PLANNER)))
        small = problem if device.is_gpu else call_users_code(planner, problem.path, "shrink", problem)
        shapes = call_users_code(planner, problem.path, "shapes", small)
        yield Rig(problem, options, fleet, fleet.stations, setup_of(small, device, options), shapes), planner

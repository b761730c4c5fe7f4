"""One problem on one device: the processes, and the conditions of any measurement."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from autotune.build.pool import BUILDS_PER_PROCESS, BuildPool
from autotune.options import Options as Options
from autotune.problem.source import MODES, Problem
from autotune.process.remote import Nursery, Remote
from autotune.verdict.referee import WORKER, Referee, call_users_code
from autotune.verdict.results import Device, Setup

PLANNER = "autotune.plan.planner:Planner"


@dataclass(frozen=True)
class Rig:
    problem: Problem  # as it was given; `setup` holds it as it is run
    options: Options
    device: Device
    compiler: str
    setup: Setup
    shapes: list[list[int]]
    nursery: Nursery
    worker: Remote

    @property
    def referee(self) -> Referee:
        return Referee(
            self.worker, self.setup, timeout=self.options.trial_timeout, build_timeout=self.options.build_timeout
        )

    @property
    def conditions(self) -> dict[str, Any]:
        """Timings are comparable only where all of these are equal."""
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
            **({"tf32": True} if self.problem.tf32 else {}),
            **({"dtype": self.problem.dtype} if self.problem.dtype else {}),
            **({"vary": {name: list(ends) for name, ends in self.problem.vary.items()}} if self.problem.vary else {}),
            **({"mode": self.problem.mode} if self.problem.mode != MODES[0] else {}),
        }

    def pool(self, builds_per_process: int = BUILDS_PER_PROCESS) -> BuildPool[Any]:
        jobs, timeout = self.options.jobs, self.options.build_timeout
        return BuildPool(self.nursery, jobs=jobs, timeout=timeout, builds_per_process=builds_per_process)


@contextlib.contextmanager
def open_rig(
    nursery: Nursery, problem: Problem, options: Options, *, compiles: bool = True
) -> Iterator[tuple[Rig, Remote]]:
    """Also gives the planner, which on the host has just shrunk the problem."""
    with contextlib.closing(Remote(nursery, WORKER)) as worker, contextlib.closing(Remote(nursery, PLANNER)) as planner:
        device = call_users_code(worker, problem.path, "describe", options.device)
        compiler = call_users_code(worker, problem.path, "compiler", device.type) if compiles else ""
        small = problem if device.is_gpu else call_users_code(planner, problem.path, "shrink", problem)
        shapes = call_users_code(planner, problem.path, "shapes", small)
        yield (
            Rig(problem, options, device, compiler, Setup(small, device.spec, options.seed), shapes, nursery, worker),
            planner,
        )

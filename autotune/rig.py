"""One problem on one kind of device: the options, the processes, and the conditions of any measurement."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from autotune.build.pool import BUILDS_PER_PROCESS, BuildPool
from autotune.devices import device_specs
from autotune.errors import InputError
from autotune.fleet import Fleet, Station, cluster_fleet, local_fleet
from autotune.problem.helpers import helpers_of
from autotune.problem.source import DTYPES, MODES, Problem
from autotune.process.remote import NodeLostError, Nursery, Remote
from autotune.verdict.referee import Referee, call_users_code
from autotune.verdict.results import Device, Setup

PLANNER = "autotune.plan.planner:Planner"
Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class Options:
    device: str | None = None  # "cpu", "cuda", "cuda:N", a list with commas, or "all"; by default a GPU if any
    seed: int = 0
    mode: str = MODES[0]  # "eval" calls model.eval() on the reference and the submission
    tf32: bool = False  # whether matrix products may use TF32, in the reference and in kernels
    dtype: str | None = None  # what floating-point weights and inputs are cast to; by default nothing is
    vary: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # constants that are run-time sizes, low to high
    library: bool = True  # whether PyTorch may keep a stage at which it is faster
    split: bool = True  # whether split bfloat16 products are candidates
    template: Path | None = None  # tune this file and not the built-in templates
    submission: Path | None = None  # or the constants of this ModelNew file
    knobs: Mapping[str, Sequence[int | float | str]] = field(default_factory=dict)  # in place of their own values
    sampler: str = "gp"
    known: Path | None = None  # a table of best known configurations, in place of the one that ships
    cold: bool = False  # whether to start from no table at all
    jobs: int | None = None  # builds at a time; by default one a core
    ray: str | None = None  # the address of a Ray cluster to build and measure on
    storage: str | None = field(default=None, repr=False)  # a database's URL, in place of study files
    trial_timeout: float = 60.0
    build_timeout: float = 300.0

    def __post_init__(self) -> None:
        if self.device:
            device_specs(self.device)
        if self.mode not in MODES:
            raise InputError(f"--mode takes {' or '.join(MODES)}, not {self.mode!r}.")
        if self.dtype not in (None, *DTYPES):
            raise InputError(f"--dtype takes {', '.join(DTYPES)}, not {self.dtype!r}.")
        if self.cold and self.known:
            raise InputError("Give --cold or --known, not both.")

    def problem(self, path: str | os.PathLike[str], settings: Mapping[str, Any] | None = None) -> Problem:
        """The file, to be run as these options say."""
        return replace(Problem.read(Path(path), settings, self.mode, self.tf32), dtype=self.dtype, vary=self.vary)

    @property
    def device_type(self) -> str | None:
        """Of the devices that were named, if any were."""
        return ("cpu" if "cpu" in self.device else "cuda") if self.device else None

    @property
    def rules(self) -> dict[str, Any]:
        """The options that decide which trial wins."""
        return {"library": self.library, "split": self.split, "knobs": {k: list(v) for k, v in self.knobs.items()}}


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
            **({"mode": self.problem.mode} if self.problem.mode != MODES[0] else {}),
        }

    def pool(self, builds_per_process: int = BUILDS_PER_PROCESS) -> BuildPool[Any]:
        timeout = self.options.build_timeout
        return BuildPool(self.fleet.builders, timeout=timeout, builds_per_process=builds_per_process)


def open_fleet(
    stack: contextlib.ExitStack, nursery: Nursery, options: Options, *, spare: bool = False, compiles: bool = True
) -> Fleet:
    if options.ray is not None:
        return cluster_fleet(stack, options.ray, options.device, jobs=options.jobs)
    return local_fleet(stack, nursery, options.device, jobs=options.jobs, spare=spare, compiles=compiles)


def setup_of(problem: Problem, device: Device, options: Options, *, weights_on_device: bool = False) -> Setup:
    return Setup(problem, device.spec, options.seed, weights_on_device, helpers_of(problem) if options.ray else {})


@contextlib.contextmanager
def open_rig(
    nursery: Nursery, problem: Problem, options: Options, *, compiles: bool = True
) -> Iterator[tuple[Rig, Remote]]:
    """Also gives the planner, which on the host has just shrunk the problem."""
    with contextlib.ExitStack() as stack:
        fleet = open_fleet(stack, nursery, options, compiles=compiles)
        device, planner = fleet.stations[0].device, stack.enter_context(contextlib.closing(Remote(nursery, PLANNER)))
        small = problem if device.is_gpu else call_users_code(planner, problem.path, "shrink", problem)
        shapes = call_users_code(planner, problem.path, "shapes", small)
        yield Rig(problem, options, fleet, fleet.stations, setup_of(small, device, options), shapes), planner

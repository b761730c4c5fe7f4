"""One problem on one device: the options, the processes, and the conditions of any measurement."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from autotune.build.pool import BUILDS_PER_PROCESS, BuildPool
from autotune.errors import InputError
from autotune.problem.source import DTYPES, MODES, Problem
from autotune.process.remote import Nursery, Remote
from autotune.verdict.referee import WORKER, Referee, call_users_code
from autotune.verdict.results import Device, Setup

PLANNER = "autotune.plan.planner:Planner"


@dataclass(frozen=True, kw_only=True)
class Options:
    device: str | None = None  # "cpu", "cuda" or "cuda:N"; by default a GPU where there is one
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
    def rules(self) -> dict[str, Any]:
        """The options that decide which trial wins."""
        return {"library": self.library, "split": self.split, "knobs": {k: list(v) for k, v in self.knobs.items()}}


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

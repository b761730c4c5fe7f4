"""What a command is asked to do. `--help` imports this, so it imports little."""

import numbers
import os
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self, Union, get_args, get_origin

from autotune.errors import InputError
from autotune.frontend.problem.source import DTYPES, MODES, Problem, require_range
from autotune.workers.devices import device_specs

SAMPLERS = ("gp", "tpe", "random", "grid")  # the first is the default
GATES = ("evaluator", "accuracy")  # the first is the default for problem files, and the second for live models
SUITE_TRIALS = 16
# For an annotation, the classes that will do, and what to call them.
_KINDS: dict[object, tuple[Any, str]] = {
    bool: (numbers.Integral, "True or False"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "a string"),
    Path: ((str, os.PathLike), "a path"),
    os.PathLike: (os.PathLike, "a path"),
    Mapping: (Mapping, "a dict"),
    Sequence: (Iterable, "a list"),
    Callable: (Callable, "a function"),
    types.NoneType: (types.NoneType, "None"),
}


def require_type(what: str, value: object, annotation: Any) -> None:
    """Checks a value against its annotation, but not its items."""
    members = get_args(annotation) if get_origin(annotation) in (Union, types.UnionType) else [annotation]
    origins = (get_origin(member) or member for member in members)
    kinds = [_KINDS.get(origin) or (origin, f"{origin.__name__}(...)") for origin in origins]
    if not any(isinstance(value, classes) for classes, _ in kinds):
        found = repr(value) if isinstance(value, str | int | float | None) else f"a {type(value).__name__}"
        raise InputError(f"{what} takes {' or '.join(name for _, name in kinds)}, not {found}.")


@dataclass(frozen=True, kw_only=True)
class Options:
    device: str | None = None  # "cpu", "cuda", "cuda:N", a list with commas, or "all"; by default a GPU if any
    seed: int = 0
    mode: str = MODES[0]  # "eval" calls model.eval() on the reference and the submission
    tf32: bool = False  # whether matrix products may use TF32, in the reference and in kernels
    dtype: str | None = None  # what floating-point weights and inputs are cast to; by default nothing is
    vary: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # constants that are run-time sizes, low to high
    gate: str = GATES[0]
    library: bool = True  # whether PyTorch may keep a stage at which it is faster
    split: bool = True  # whether split bfloat16 products are candidates
    deterministic: bool = False  # whether only kernels that give the same bits on each run are
    template: Path | None = None  # tune this file and not the built-in templates
    submission: Path | None = None  # or the constants of this ModelNew file
    knobs: Mapping[str, Sequence[int | float | str]] = field(default_factory=dict)  # in place of their own values
    sampler: str = SAMPLERS[0]
    known: Path | None = None  # a table of best known configurations, in place of the one that ships
    cold: bool = False  # whether to start from no table at all
    jobs: int | None = None  # builds at a time; by default one a core
    ray: str | None = None  # the address of a Ray cluster to build and measure on
    storage: str | None = field(default=None, repr=False)  # a database's URL, in place of study files
    trial_timeout: float = 60.0
    build_timeout: float = 300.0

    def __new__(cls, **given: Any) -> Self:
        if unknown := given.keys() - (names := cls.__dataclass_fields__):
            raise InputError(
                f"Options has no {min(unknown)!r}. It has: {', '.join(names)}. "
                "trials, timeout, study and settings are arguments of the functions themselves."
            )
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name in ("device", "dtype"):  # torch's own objects go by their names
            if type(value := getattr(self, name)).__module__ == "torch":
                object.__setattr__(self, name, str(value).removeprefix("torch."))
        for each in fields(self):
            if each.name != "storage":  # which may hold a password
                require_type(f"The option {each.name!r}", getattr(self, each.name), each.type)
        if self.device:
            device_specs(self.device)
        if self.mode not in MODES:
            raise InputError(f"--mode takes {' or '.join(MODES)}, not {self.mode!r}.")
        if self.dtype not in (None, *DTYPES):
            raise InputError(f"--dtype takes {', '.join(DTYPES)}, not {self.dtype!r}.")
        for name, ends in self.vary.items():
            if not (isinstance(ends, tuple | list) and list(map(type, ends)) == [int, int]):
                raise InputError(f"vary takes both ends of a range, as in {{{name!r}: (16, 4096)}}, not {ends!r}.")
            require_range(name, *ends)
        if self.gate not in GATES:
            raise InputError(f"The gate is {' or '.join(GATES)}, not {self.gate!r}.")
        if self.sampler not in SAMPLERS:
            raise InputError(f"There is no sampler {self.sampler!r}. Choose from {', '.join(SAMPLERS)}.")
        if self.template and self.submission:
            raise InputError("Give --template or --submission, not both.")
        if self.cold and self.known:
            raise InputError("Give --cold or --known, not both.")

    def problem(self, path: str | os.PathLike[str], settings: Mapping[str, Any] | None = None) -> Problem:
        """The problem in that file, to be run as these options say."""
        vary = {name: (low, high) for name, (low, high) in sorted(self.vary.items())}
        return replace(Problem.read(Path(path), settings, self.mode, self.tf32), dtype=self.dtype, vary=vary)

    def flags(self, settings: Mapping[str, Any]) -> list[str]:
        """The words of a command line that name a run with these options and settings."""
        given: list[tuple[str, object]] = [("--device", self.device)]
        given += [("--template", self.template), ("--submission", self.submission)]
        given += [("--mode", self.mode != MODES[0] and self.mode), ("--dtype", self.dtype)]
        given += [("--gate", self.gate != GATES[0] and self.gate)]
        given += [("--vary", f"{name}={low}:{high}") for name, (low, high) in self.vary.items()]
        given += [("--set", f"{name}={value!r}") for name, value in settings.items()]
        given += [("--knob", f"{name}={','.join(map(str, values))}") for name, values in self.knobs.items()]
        return [word for flag, value in given if value for word in (flag, str(value))] + ["--tf32"] * self.tf32

    @property
    def device_type(self) -> str | None:
        """The type of the devices that were named, if any were."""
        return ("cpu" if "cpu" in self.device else "cuda") if self.device else None

    @property
    def gate_conditions(self) -> dict[str, str]:
        """The gate, as one of a run's conditions. The default is none, so that older runs keep their names."""
        return {} if self.gate == GATES[0] else {"gate": self.gate}

    @property
    def rules(self) -> dict[str, Any]:
        """The options that decide which trial wins."""
        return {"library": self.library, "split": self.split, "knobs": {k: list(v) for k, v in self.knobs.items()}}

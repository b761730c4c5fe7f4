"""The backend's options."""

import functools
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.measure.build.cache import shared_study
from autotune.options import GATES
from autotune.search.store.location import require_no_url

TRIALS = 4  # for each stage, where neither `trials` nor `timeout` is given
TRIALS_WITHIN_A_TIMEOUT = 1000
_OF_A_SEARCH = ("trials", "timeout", "study", "gate", "library")


@dataclass(frozen=True)
class Settings:
    trials: int = TRIALS
    timeout: float = math.inf
    study: Path = field(default_factory=shared_study)
    gate: str = GATES[1]
    library: bool = True
    frozen: bool = False
    bundle: Path | None = None
    templates: Mapping[Any, Any] | None = field(default=None, repr=False)  # a graph's key has those that it uses


@dataclass
class Budget:
    """One `torch.compile`'s settings, and what its graphs have left of the timeout."""

    settings: Settings
    seconds: float


Absolute = Callable[[Path], Path]
_BUDGETS: dict[int, tuple[object, Absolute, Budget]] = {}  # by the id of the options, which it keeps alive


def budget_of(options: Mapping[str, Any] | None) -> Budget:
    """Dynamo hands the same options to each graph of a model. A `chdir` between two does not move their paths."""
    _, absolute, budget = _BUDGETS.get(id(options)) or (options, functools.cache(Path.absolute), None)
    settings = _settings_of(options or {}, absolute)
    if budget is None or budget.settings != settings:
        _BUDGETS[id(options)] = options, absolute, (budget := Budget(settings, settings.timeout))
    return budget


def _settings_of(options: Mapping[str, Any], absolute: Absolute) -> Settings:
    names = [each.name for each in fields(Settings)]
    if not isinstance(options, Mapping):
        raise InputError(f'The options of the backend "autotune" are a dict, with any of: {", ".join(names)}.')
    if unknown := [name for name in options if name not in names]:
        raise InputError(f'The backend "autotune" has no option {unknown[0]!r}. It has: {", ".join(names)}.')
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        is_valid, wanted = {
            "trials": (is_number and isinstance(value, int) and value >= 1, "a whole number of at least 1"),
            "timeout": (is_number and value >= 0, "a number of seconds"),
            "study": (isinstance(value, str | os.PathLike), "a file's path"),
            "bundle": (isinstance(value, str | os.PathLike) and value != "", "a folder's path"),
            "templates": (isinstance(value, Mapping), "a dict from layers' classes to files"),
            "gate": (value in GATES, " or ".join(map(repr, GATES))),
        }.get(name, (isinstance(value, bool), "True or False"))
        if not is_valid:
            raise InputError(f"The option {name!r} takes {wanted}, not {value!r}.")
    if "bundle" in given:
        if searching := [name for name in _OF_A_SEARCH if name in given]:
            raise InputError(f"With the option 'bundle' nothing is searched, so it does not go with {searching[0]!r}.")
        # There may be no home for the default study to be in.
        given["bundle"] = given["study"] = absolute(Path(given["bundle"]).expanduser())
    if "study" in given:
        given["study"] = absolute(require_no_url(Path(given["study"])).expanduser())
    if given.get("timeout", math.inf) < math.inf:
        given.setdefault("trials", TRIALS_WITHIN_A_TIMEOUT)
    return Settings(**given)

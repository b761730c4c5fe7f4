"""An autotuner for CUDA templates: a PyTorch problem file in, a verified kernel out."""

import importlib
from typing import TYPE_CHECKING

from autotune.errors import InputError, NoKernelError
from autotune.options import Options

_MODULES = {
    "doctor": "evaluating",
    "evaluate": "evaluating",
    "export": "exporting",
    "make_plan": "planning",
    "new": "planning",
    "replay": "reading",
    "report": "reading",
    "search": "tuning",
    "show": "reading",
    "suite": "scoring",
    "trials_csv": "reading",
}

if TYPE_CHECKING:
    from autotune.api.evaluating import doctor, evaluate
    from autotune.api.exporting import export
    from autotune.api.planning import make_plan, new
    from autotune.api.reading import replay, report, show, trials_csv
    from autotune.api.scoring import suite
    from autotune.api.tuning import search
else:
    # The first import of a folder binds its name, and these belong to functions.
    for _name in ("report", "search", "suite"):
        importlib.import_module(f"autotune.{_name}")
        del globals()[_name]

    def __getattr__(name: str) -> object:
        """A function is imported when it is first used, so that `--help` answers at once."""
        if name not in _MODULES:
            raise AttributeError(f"module 'autotune' has no attribute {name!r}")
        return getattr(importlib.import_module(f"autotune.api.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_MODULES]


__all__ = [
    "InputError",
    "NoKernelError",
    "Options",
    "doctor",
    "evaluate",
    "export",
    "make_plan",
    "new",
    "replay",
    "report",
    "search",
    "show",
    "suite",
    "trials_csv",
]

"""An autotuner for CUDA templates: a PyTorch problem file in, a verified kernel out."""

import importlib
from typing import TYPE_CHECKING

from autotune.errors import InputError, NoKernelError
from autotune.errors import backend_line as _backend_line
from autotune.options import Options

__all__ = ["InputError", "NoKernelError", "Options", "doctor", "evaluate", "export", "make_plan", "new", "replay"]
__all__ += ["report", "search", "show", "suite", "trials_csv"]

if TYPE_CHECKING:
    from autotune.api import doctor, evaluate, export, make_plan, new, replay, report, search, show, suite, trials_csv
else:
    # Only the first import of a folder binds its name here, and these names belong to functions.
    for _name in ("report", "search", "suite"):
        importlib.import_module(f"autotune.{_name}")
        globals().pop(_name, None)

    def __getattr__(name: str) -> object:
        """Imports the functions when one is first used, so that `--help` answers at once."""
        if name not in __all__:
            advice = f". A model is tuned by {_backend_line()}" * (name in ("compile", "tune", "optimize", "autotune"))
            raise AttributeError(f"module 'autotune' has no attribute {name!r}{advice}")
        return getattr(importlib.import_module("autotune.api"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

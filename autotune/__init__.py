"""An autotuner for CUDA templates: a PyTorch problem file in, a verified kernel out."""

from autotune.api.exporting import export
from autotune.api.judging import doctor, evaluate
from autotune.api.planning import make_plan, new
from autotune.api.reading import replay, report, show, trials_csv
from autotune.api.scoring import suite  # which has imported the folder of that name, and now hides it
from autotune.api.tuning import search
from autotune.errors import InputError, NoKernelError
from autotune.rig import Options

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

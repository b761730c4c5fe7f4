"""The commands as functions. Each returns what `--json` prints."""

from autotune.api.evaluating import doctor, evaluate
from autotune.api.exporting import export
from autotune.api.planning import make_plan, new
from autotune.api.reading import replay, report, show, trials_csv
from autotune.api.scoring import suite
from autotune.api.tuning import search

__all__ = ["doctor", "evaluate", "export", "make_plan", "new", "replay", "report", "search", "show", "suite"]
__all__ += ["trials_csv"]

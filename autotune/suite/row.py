"""One problem's result, with the card and the baselines that it was measured against."""

from dataclasses import dataclass, field
from enum import StrEnum


class Status(StrEnum):
    TUNED = "tuned"  # it has a submission that passed the whole gate
    EAGER_WINS = "eager_wins"
    NOT_COVERED = "not_covered"
    FAILED = "failed"
    PENDING = "pending"


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What is asked of every problem."""

    trials: int
    compile: bool = False


@dataclass(kw_only=True)
class Row:
    """Filled in while its problem is under way. On the host, `ms` is its only time."""

    status: str = Status.PENDING.value
    reason: str = ""
    device: str | None = None
    torch: str | None = None
    ms: float | None = None
    eager_ms: float | None = None
    compile_ms: float | None = None
    compile_failure: str = ""
    floor_ms: float | None = None
    floor_by: str | None = None
    peak_bytes: int | None = None
    eager_peak_bytes: int | None = None
    error: float | None = None
    arithmetic: list[str] = field(default_factory=list)
    launches: int | None = None  # of our kernels, in one forward
    library_ops: list[str] = field(default_factory=list)  # that remain in the submission
    constant_output: bool | None = None
    trials: int = 0
    stopped: str | None = None  # why its search ended
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0  # for which it had the device
    asked: Demand = Demand(trials=0)
    known: list[dict[str, str]] = field(default_factory=list)  # its lines for the table of best known configurations
    families: list[str] = field(default_factory=list)  # that competed for the stages of its submission
    made_by: str | None = None  # the digest of their templates and of the runtime
    checksum: str | None = None  # of its export

    def meets(self, demand: Demand, *, retry: bool = False) -> bool:
        """Whether measuring it again would add nothing that is asked for."""
        lacks_trials = self.stopped == "trials" and self.trials < demand.trials
        lacks_compile = demand.compile and self.eager_ms is not None and not self.asked.compile
        is_retried = retry and (self.status != Status.TUNED or bool(self.compile_failure))
        return not (lacks_trials or lacks_compile or is_retried)

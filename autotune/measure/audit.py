"""The audit: each kernel gets its stage's check wherever that occurs, on the reference's own intermediate values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from autotune.frontend.problem.loaded import tensors_in
from autotune.measure.bench import define
from autotune.measure.failures import blaming_candidate
from autotune.measure.gate.like_gpu import like_gpu
from autotune.measure.results import Cause, RejectedError, TrialResult
from autotune.measure.stage_check import StageCheck
from autotune.measure.tour import Tour
from autotune.workers.fork_server import announce


@dataclass
class Audit:
    """The findings of any number of passes, by stage. `kernels` are the stages' functions, as `load` gives them."""

    tour: Tour
    kernels: Mapping[str, Callable[..., Any]]
    device: torch.device
    gate: str
    failures: dict[str, TrialResult] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # the worst, in units of the bound

    def run(
        self, model: torch.nn.Module, inputs: Sequence[Any], *, first_only: bool = False, like_evaluator: bool = True
    ) -> None:
        """One pass, which writes to the inputs and the state what the model does. Only a lost context raises."""

        def check(position: int, *operands: Any) -> None:
            visit = self.tour.visits[position]
            name, reference = visit.name, visit.reference
            if name not in self.kernels or name in self.failures or (first_only and visit.occurrence):
                return
            announce("checking")
            eager = define(reference.code)["reference"]
            stage = StageCheck(eager, operands, reference.updated, self.device, self.gate, reference.channels)
            try:
                with blaming_candidate():
                    errors, _ = stage.run(self.kernels[name], like_evaluator=like_evaluator)
            except RejectedError as miss:
                miss.detail = f"in {name} at {visit.place}, {miss.detail}"
                self.failures[name] = miss.result()
                if miss.cause in (Cause.CRASH, Cause.MEMORY):
                    raise
            else:
                self.errors[name] = max(errors.evaluator, self.errors.get(name, 0.0))

        with like_gpu(self.device, tensors_in((inputs, model.state_dict()))):
            define(self.tour.code)["run"](check, model, *inputs)

    def require_passed(self) -> None:
        """Raises the first failure."""
        for failure in self.failures.values():
            raise RejectedError(Cause(failure.cause or ""), failure.detail)

    @property
    def findings(self) -> dict[str, Any]:
        """The fields of a ModelResult."""
        failed = {name: failure.detail for name, failure in self.failures.items()}
        return {"failed_stages": failed, "stage_errors": dict(self.errors)}

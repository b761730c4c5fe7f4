"""One call of a whole model in a wider type, and the accuracy gate's comparisons with all that it leaves."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from autotune.frontend.problem.loaded import seed_everything, tensors_in
from autotune.measure.gate.accuracy import accuracy_ratio, check_accuracy, once
from autotune.measure.gate.compare import Errors
from autotune.measure.gate.state import attributes_of
from autotune.measure.gate.structure import Copies, Structure
from autotune.measure.gate.wide import wide_type, widen, widen_in_place, widened

LEFT_IN_INPUT = "what it leaves in an input"


class _Left(NamedTuple):
    outputs: list[torch.Tensor]
    in_inputs: list[torch.Tensor]
    state: dict[str, Any]


class WideCall:
    """It is made when a comparison first needs it. `spare` copies the model as it was before the call."""

    def __init__(
        self,
        spare: Callable[[], torch.nn.Module],
        inputs: Sequence[Any],
        written: Collection[str],
        sources: Sequence[torch.Tensor],
        seed: int,
    ) -> None:
        def run() -> _Left:
            model, dtype = spare(), wide_type(sources)
            widen_in_place(tensors_in(attributes_of(model)), dtype)
            copies = Copies(inputs, lambda tensor: widen(tensor, dtype))
            seed_everything(seed)
            with widened(dtype):
                returned = model(*copies.arguments)
            in_inputs = [*(copies.tensors[name] for name in written), *copies.containers().tensors]
            return _Left(Structure(returned).tensors, in_inputs, attributes_of(model))

        self._run, self._left, self._sources = run, once(run), sources

    def rerun(self) -> None:
        """Makes the call anew, if it can be made, for a mode that watches it."""
        once(self._run)()

    def check_outputs(
        self, ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor], *, like_evaluator: bool
    ) -> Errors:
        wide = self._part(lambda left: left.outputs)
        return check_accuracy(ours, theirs, wide, self._sources, like_evaluator=like_evaluator)

    def check_input(self, at: int, ours: torch.Tensor, theirs: torch.Tensor) -> None:
        wide = self._part(lambda left: left.in_inputs[at : at + 1])
        check_accuracy([ours], [theirs], wide, self._sources, like_evaluator=False, name=LEFT_IN_INPUT)

    def accepts_state(self, name: str, at: int, ours: torch.Tensor, theirs: torch.Tensor) -> bool:
        wide = self._part(lambda left: Structure(left.state.get(name)).tensors[at : at + 1])()
        if not wide or wide[0].shape != theirs.shape:
            return False
        return accuracy_ratio(ours, theirs, wide[0].to(theirs.device))[0] <= 1

    def _part(self, pick: Callable[[_Left], list[torch.Tensor]]) -> Callable[[], list[torch.Tensor] | None]:
        return lambda: pick(left) if (left := self._left()) else None

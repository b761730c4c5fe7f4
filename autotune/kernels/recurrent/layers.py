"""A recurrence as the kernel takes it, and PyTorch's operators for whole layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from autotune.fusion.neighbourhood import Neighbourhood
from autotune.ir.graph import Op, Value, values_in

CELLS = {"lstm": "Lstm", "gru": "Gru", "rnn_tanh": "Elman<true>", "rnn_relu": "Elman<false>"}  # of cells.cuh
GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}

Weights = tuple[Value | None, ...]  # the matrices for the input and for the state, and then their biases


@dataclass(frozen=True)
class Recurrence:
    kind: str  # a key of CELLS
    ops: Sequence[Op]
    x: Value
    states: Sequence[Value]
    weights: Sequence[Weights]  # of each layer and direction
    results: Mapping[str, Value]  # those of "out", "hn" and "cn" that are used
    batch_first: bool
    directions: int = 1
    joined: str = ""  # where the two matrices are one: whose columns come first, "input" or "hidden"

    @property
    def layers(self) -> int:
        return len(self.weights) // self.directions

    @property
    def is_consistent(self) -> bool:
        """Whether all sizes fit each other, with nothing projected or broadcast."""
        if len(self.x.shape) != 3:
            return False
        batch, features, hidden = self.x.shape[not self.batch_first], self.x.shape[2], self.states[0].shape[-1]
        if not (isinstance(features, int) and isinstance(hidden, int) and features and hidden):
            return False
        rows = GATES[self.kind] * hidden
        for at, tensors in enumerate(self.weights):
            terms = features if at < self.directions else self.directions * hidden
            columns = [terms + hidden] * 2 if self.joined else [terms, hidden]
            shapes = [*((rows, each) for each in columns), (rows,), (rows,)]
            if any(value and value.shape != shape for value, shape in zip(tensors, shapes, strict=True)):
                return False
        return all(each.shape[-2:] == (batch, hidden) for each in self.states)


def whole_layers(op: Op, around: Neighbourhood) -> Recurrence | None:
    if op.name not in CELLS or not op.function.endswith(".input") or None in around.users(op.result):
        return None
    given = op.arguments
    tensors, directions, each = given["params"], 1 + given["bidirectional"], 2 + 2 * given["has_biases"]
    states, count = list(values_in(given["hx"])), given["num_layers"] * directions
    drops_out = given["train"] and given["dropout"] and given["num_layers"] > 1
    if drops_out or len(tensors) != count * each or any(state.shape[:-2] != (count,) for state in states):
        return None
    _, *picks = around.inseparable(op)
    if len({pick.arguments["1"] for pick in picks}) < len(picks):
        return None
    used = {("out", "hn", "cn")[pick.arguments["1"]]: pick.result for pick in picks if around.users(pick.result)}
    weights = [(*tensors[at : at + each], None, None)[:4] for at in range(0, len(tensors), each)]
    return Recurrence(op.name, [op, *picks], given["input"], states, weights, used, given["batch_first"], directions)

"""A recurrent layer step by step, so that the operands of its products can be rounded."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from autotune.frontend.precision import without_tf32

Results = tuple[Tensor, ...]  # the output, and the last states
Rounding = Callable[[Tensor], Tensor]


def _lstm(from_input: Tensor, from_state: Tensor, h: Tensor, c: Tensor) -> Results:
    entering, kept, fresh, leaving = (from_input + from_state).chunk(4, -1)
    c = kept.sigmoid() * c + entering.sigmoid() * fresh.tanh()
    return leaving.sigmoid() * c.tanh(), c


def _gru(from_input: Tensor, from_state: Tensor, h: Tensor) -> Results:
    reset, kept, _ = (from_input + from_state).sigmoid().chunk(3, -1)
    fresh = (from_input.chunk(3, -1)[2] + reset * from_state.chunk(3, -1)[2]).tanh()
    return (fresh + kept * (h - fresh),)


_CELLS: dict[str, Callable[..., Results]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_input, from_state, h: ((from_input + from_state).tanh(),),
    "rnn_relu": lambda from_input, from_state, h: ((from_input + from_state).relu(),),
}


class Recurrence(NamedTuple):
    cell: Callable[..., Results]
    x: Tensor
    states: Sequence[Tensor]
    weights: Sequence[Sequence[Tensor]]  # of each layer and direction: the two matrices, and any biases
    directions: int
    batch_first: bool

    @classmethod
    def of(cls, name: str, arguments: Sequence[Any]) -> "Recurrence | None":
        """The call of a function, if it is a recurrent layer in float32 with no packing, projection or dropout."""
        if name not in _CELLS or len(arguments) != 9 or not isinstance(arguments[3], bool):
            return None
        x, given, weights, has_biases, layers, dropout, train, is_bidirectional, batch_first = arguments
        states, each = [given] if torch.is_tensor(given) else given, 2 + 2 * has_biases
        is_plain = states[0].shape == states[-1].shape and not (train and dropout and layers > 1)
        if not is_plain or x.dtype != torch.float32 or torch.is_autocast_enabled(x.device.type):
            return None
        by_layer = [weights[at : at + each] for at in range(0, len(weights), each)]
        return cls(_CELLS[name], x, states, by_layer, 1 + is_bidirectional, batch_first)

    @property
    def layer(self) -> tuple[int, ...]:
        return tuple(self.weights[0][1].shape)

    @property
    def products(self) -> int:
        return self.x.shape[:2].numel() * sum(matrix.numel() for each in self.weights for matrix in each[:2])

    def first_layer(self) -> "Recurrence":
        return self._replace(weights=self.weights[:1], directions=1)

    @without_tf32()
    def step_by_step(self, for_input: Rounding, for_state: Rounding) -> Results:
        """The results, with the operands of either kind of product rounded in its way."""
        x, outputs, last = self.x.transpose(0, int(self.batch_first)), [], []
        for at, (input_weights, hidden_weights, *biases) in enumerate(self.weights):
            order = slice(None, None, -1 if at % self.directions else 1)
            state, steps, matrix = tuple(each[at] for each in self.states), [], for_state(hidden_weights)
            for from_input in linear(for_input(x), for_input(input_weights), *biases[:1]).unbind()[order]:
                state = self.cell(from_input, linear(for_state(state[0]), matrix, *biases[1:]), *state)
                steps.append(state[0])
            outputs.append(torch.stack(steps[order]))
            last.append(state)
            if len(outputs) == self.directions:
                x, outputs = torch.cat(outputs, -1), []
        return x.transpose(0, int(self.batch_first)), *map(torch.stack, zip(*last, strict=True))

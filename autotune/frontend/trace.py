"""One call of a problem's model: its graph, and what an export needs to know of the Python around that."""

import ast
import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

from autotune.frontend.assumptions import assumptions_of
from autotune.frontend.fake_call import FakeCall, Varying
from autotune.frontend.plan import Forward
from autotune.frontend.python_state import PythonState, StateError
from autotune.frontend.results import taken_apart
from autotune.ir.graph import Graph, Op, attribute_path, map_leaves
from autotune.ir.normalise import graph_of
from autotune.ir.reader import Reader
from autotune.runtime.guards import ABSENT


class Trace:
    """The model's forward is called alone, without its own hooks, which run around an export's forward too."""

    def __init__(
        self,
        model: torch.nn.Module,
        inputs: Sequence[Any],
        varying: Varying,
        *,
        device_type: str,
        sources: Mapping[str, ast.Module],  # the user's files by their paths, the problem's first
    ) -> None:
        self._model, self._sources, self._device_type = model, sources, device_type
        self._call = call = FakeCall(model, inputs, device_type, varying)
        self._examples = dict(zip(_parameter_names(model, len(inputs)), inputs, strict=True))
        placeholders = map_leaves(torch.Tensor, call.recorder.nodes, call.inputs)
        self._inputs = dict(zip(self._examples, placeholders, strict=True))
        forward, (given, structure) = model.forward, tree_flatten(call.inputs)
        self._state = PythonState(model, list(sources))
        with call.running():
            with self._state:
                result = forward(*call.inputs)
            self._assignments = self._state.undo_assignments()  # while BatchNorm's momentum is still stood in for
        left, structure_left = tree_flatten(call.inputs)
        if structure_left != structure or any(old is not new for old, new in zip(given, left, strict=True)):
            raise StateError("forward changes a list or dict that it is given, which an export cannot do again")
        for each in self._assignments:
            old, new = each.replaced, each.tensor
            if old is not ABSENT and not (torch.is_tensor(old) and (old.dtype, old.shape) == (new.dtype, new.shape)):
                raise RuntimeError(f"forward gives {each.path} another shape or type, so that no two calls are alike")
        leaves, self._returned = taken_apart(result)
        call.recorder.graph.output(call.nodes([*leaves, *(each.tensor for each in self._assignments)]))

    @property
    def depends_on_mode(self) -> bool:
        """Whether train() or eval() could make forward do something else."""
        is_overridden = any(type(each).train is not torch.nn.Module.train for each in self._model.modules())
        return is_overridden or any("training" in each.read for each in self._state.watched.values())

    def ops(self) -> tuple[Op, ...]:
        """As they were called. Only before `graph`, which changes them."""
        return Reader(self._inputs, self._call.state).read(self._call.recorder.graph)[0]

    @cached_property
    def graph(self) -> Graph:
        return graph_of(self._call.recorder.graph, self._inputs, self._call.state, training=self._model.training)

    def forward(self) -> Forward:
        """Only while the model is in the mode of the trace."""
        model = self._model
        return Forward(
            returned=self._returned,
            assigned=tuple(each.path for each in self._assignments),
            assumptions=assumptions_of(self._state, self._sources, self._examples, self._device_type),
            attributes={
                attribute_path(f"{path}.{name}"): value
                for path, layer in model.named_modules()
                for name, value in vars(layer).items()
                if not name.startswith("_") and (type(value) is float or (layer is model and type(value) is int))
            },
            other_mode=tuple(path for path, layer in model.named_modules() if layer.training != model.training),
        )


def _parameter_names(model: torch.nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][:count]
    return names + [f"input_{position}" for position in range(len(names), count)]

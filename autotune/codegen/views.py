"""The results of a module that share memory with an input, a weight or each other.

An operator's results may not, so the module takes these views again after the operator has run.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from autotune.codegen.python import call_of, literal
from autotune.errors import InputError
from autotune.ir.graph import DEVICE, Graph, Op, Value, leaves_of, map_leaves
from autotune.ir.sizes import Size, symbols_in, value_at

RESHAPES_IN_PLACE = {"t", "transpose", "swapaxes", "swapdims", "squeeze", "unsqueeze", "as_strided"}
RESHAPES_IN_PLACE |= {"resize", "resize_as", "set"}
_Origin = tuple[str, tuple[Op, ...]]  # the tensor that owns a value's memory, and the views from there to the value


def shared_results(graph: Graph) -> tuple[dict[int, str], list[str]]:
    """An expression for each such output, by its position, and the conditions on sizes that keep the others apart.

    `_leaves` are the operator's own results.
    """
    makers = {op.result.name: op for op in graph.ops}
    at_hand: dict[_Origin, str] = {(value.name, ()): value.name for value in graph.externals}
    origins = {at: _origin(each, makers) for at, each in enumerate(graph.outputs) if isinstance(each, Value)}
    shared, own = {}, list[_Origin]()
    for at, (owner, views) in sorted(origins.items(), key=lambda item: len(item[1][1])):
        if steps := [count for count in range(len(views) + 1) if (owner, views[:count]) in at_hand]:
            shared[at] = _replayed(at_hand[owner, views[: steps[-1]]], views[steps[-1] :])
        elif owner in makers:  # a literal is a new tensor wherever it stands
            at_hand[owner, views] = f"_leaves[{at}]"
            own.append((owner, views))
    conditions = []
    for (owner, first), (other, second) in itertools.combinations(own, 2):
        if owner != other:
            continue
        from autotune.runtime.layouts import are_apart  # torch is slow to import

        pieces = _parting(first, second)
        if not pieces or not are_apart(*map_leaves(object, lambda each: value_at(each, graph.sizes), pieces)):
            raise InputError(
                f"The model returns views of {owner} that may overlap, which an operator's results cannot. "
                "Return that tensor too, or a clone() of one of them."
            )
        if symbols_in(leaves_of(pieces)):
            conditions.append(f"are_apart{literal(pieces)}")
    return dict(sorted(shared.items())), conditions


def _origin(value: Value, makers: Mapping[str, Op]) -> _Origin:
    views: list[Op] = []
    while op := makers.get(value.name):
        is_in_place = op.mutates and op.function.split(".")[1].endswith("_") and op.name not in RESHAPES_IN_PLACE
        if op.is_view:
            views.insert(0, op)
        elif not is_in_place and not isinstance(op.arguments.get("out"), Value):
            break
        value = op.arguments.get("out") or op.operands[0]
    return value.name, tuple(views)


def _replayed(source: str, views: Sequence[Op]) -> str:
    for op in views:
        viewed, *others = op.operands  # the others give only a shape or a type, as in view_as
        likes = {
            it.name: f"torch.empty((), dtype=torch.{it.dtype}, device={DEVICE.text}).expand({it.shape})"
            for it in others
        }
        source = call_of(op, likes | {viewed.name: source})
    return source


def _parting(first: Sequence[Op], second: Sequence[Op]) -> tuple[Size, Any, Any] | None:
    """Where two chains of views part at pieces of one dimension: its size, and those pieces."""
    cuts = (
        [op for op in views if op.name != "slice" or op.result.shape != op.operands[0].shape]
        for views in (first, second)
    )
    for one, other in zip(*cuts, strict=False):
        if call_of(one, {one.operands[0].name: ""}) == call_of(other, {other.operands[0].name: ""}):
            continue
        if one.name == other.name == "getitem":  # of a list of pieces
            indices = one.arguments["1"], other.arguments["1"]
            return max(indices) + 1, *indices
        shape = one.operands[0].shape
        dims = {op.arguments["dim"] % len(shape) if op.name in ("select", "slice") else None for op in (one, other)}
        return (shape[dim], _piece(one), _piece(other)) if (dim := dims.pop()) is not None and not dims else None
    return None


def _piece(view: Op) -> Any:
    """An index, or the start, end and step of a slice."""
    given = view.arguments
    return given["index"] if view.name == "select" else (given["start"], given["end"], given["step"])

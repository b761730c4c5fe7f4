"""The results of a module that share memory with an input, a weight or each other.

An operator's results may not, so the module takes these views again after the operator has run.
"""

import itertools
from collections.abc import Mapping, Sequence

from autotune.codegen.python import call_of
from autotune.errors import InputError
from autotune.ir.graph import DEVICE, Graph, Op, Value

RESHAPES_IN_PLACE = {"t", "transpose", "swapaxes", "swapdims", "squeeze", "unsqueeze", "as_strided"}
RESHAPES_IN_PLACE |= {"resize", "resize_as", "set"}
_Origin = tuple[str, tuple[Op, ...]]  # the tensor that owns a value's memory, and the views from there to the value


def shared_results(graph: Graph) -> dict[int, str]:
    """An expression for each such output, by its position. `_leaves` are the operator's own."""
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
    for (owner, first), (other, second) in itertools.combinations(own, 2):
        if owner == other and not _are_apart(first, second, graph):
            raise InputError(
                f"The model returns views of {owner} that may overlap, which an operator's results cannot. "
                "Return that tensor too, or a clone() of one of them."
            )
    return dict(sorted(shared.items()))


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


def _are_apart(first: Sequence[Op], second: Sequence[Op], graph: Graph) -> bool:
    """Whether two chains of views part at different pieces of one tensor."""
    cuts = (
        [op for op in views if op.name != "slice" or op.result.shape != op.operands[0].shape]
        for views in (first, second)
    )
    for one, other in zip(*cuts, strict=False):
        if call_of(one, {one.operands[0].name: ""}) != call_of(other, {other.operands[0].name: ""}):
            (dim, these), (its_dim, those) = _piece(one, graph), _piece(other, graph)
            interleave = these.step == those.step and (these.start - those.start) % these.step != 0
            return dim == its_dim is not None and (interleave or these.stop <= those.start or those.stop <= these.start)
    return False


def _piece(view: Op, graph: Graph) -> tuple[int | None, range]:
    """The dimension that a view cuts, and the indices that it takes. A list of pieces counts as dimension -1."""
    given, shape = view.arguments, view.operands[0].shape
    if view.name == "getitem":
        return -1, range(given["1"], given["1"] + 1)
    if view.name not in ("select", "slice"):
        return None, range(0)
    dim, indices = given["dim"] % len(shape), range(graph.largest(shape[given["dim"]]))
    if view.name == "select":
        return dim, indices[graph.largest(given["index"]) :][:1]
    return dim, indices[slice(*(given[name] and graph.largest(given[name]) for name in ("start", "end", "step")))]

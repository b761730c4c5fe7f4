"""Where the user declares the weights frozen, what follows from them alone is computed once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from autotune.frontend.live.segments import Boxed, extracted, is_pure
from autotune.ir.nodes import owners_in, written_in


def with_weights_folded(module: fx.GraphModule, compile_rest: Callable[[fx.GraphModule], Boxed]) -> Boxed:
    """A function like the module. The rest of its graph takes the folded values as further weights."""
    graph, owners = module.graph, owners_in(module.graph)
    placeholders = graph.find_nodes(op="placeholder")
    # A result must be new on each call.
    changing = written_in(owners) | {owners[node] for node in graph.output_node().all_input_nodes}
    weights = [node for node in placeholders if node.meta.get("is_weight") and node not in changing]
    constant = dict.fromkeys(weights)
    for node in graph.nodes:
        is_fixed = is_pure(node) and owners[node] not in changing and not has_free_symbols(node.meta["val"])
        if is_fixed and all(each in constant for each in node.all_input_nodes):
            constant[node] = None

    kept, folded = dict[fx.Node, None](), list[fx.Node]()
    for node in reversed(graph.nodes):
        if node.op in ("placeholder", "output"):
            continue
        is_needed = any(user in kept for user in node.users)
        if node in constant and is_needed and owners[node] is node and torch.is_tensor(node.meta["val"]):
            folded.append(node)
        elif node not in constant or is_needed or graph.output_node() in node.users:
            kept[node] = None
    if not folded:
        return compile_rest(module)
    fold = extracted(module, weights, (node for node in constant if node.op != "placeholder"), folded)
    rest = extracted(module, [*placeholders, *folded], reversed(kept), graph.output_node().args[0])
    for node in rest.graph.find_nodes(op="placeholder")[len(placeholders) :]:
        node.meta["is_static"] = True
    return _Folded(fold, list(map(placeholders.index, weights)), compile_rest(rest))


class _Folded:
    """Folds again for other weights: torch.compile gives all instances of a class one graph."""

    def __init__(self, fold: fx.GraphModule, positions: Sequence[int], rest: Boxed) -> None:
        self._fold, self._positions, self._rest = fold, positions, rest
        self._latest: tuple[object, object, Sequence[torch.Tensor]] = (None, None, ())

    def __call__(self, arguments: list[Any]) -> Any:
        weights = [arguments[at] for at in self._positions]
        key = [(each.data_ptr(), each.is_inference() or each._version) for each in weights]
        known, _, values = self._latest
        if known != key:
            values = self._fold(*weights)
            if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):  # or they are empty yet
                # Holding their memory keeps other weights from getting the same addresses.
                self._latest = key, [each.untyped_storage() for each in weights], values
        return self._rest([*arguments, *values])

"""TMA reads rows that start at multiples of 16 bytes. The gradient of an odd vocabulary's logits has none such."""

from collections import defaultdict
from typing import Any

from torch import fx

from autotune.ir.fakes import aten
from autotune.ir.nodes import name_of, owners_in, shape_of, written_in
from autotune.ir.recorder import insert
from autotune.ir.strides import is_contiguous

_PRODUCTS = ("linear", "matmul", "mm")
_WHOLE_VIEWS = ("view", "unsafe_view", "alias", "t")
LONG_ROW, CACHE_LINE = 256, 64  # elements


def pad_shared_operands(graph: fx.Graph) -> None:
    """Each product would make its own aligned copy. They share one, which the loop before them may write directly."""
    written = written_in(owners := owners_in(graph))
    readers: dict[fx.Node, list[tuple[fx.Node, Any]]] = defaultdict(list)
    for product in [node for node in graph.nodes if name_of(node) in _PRODUCTS]:
        for operand in product.all_input_nodes:
            source: Any = operand
            while name_of(source) in _WHOLE_VIEWS and source.target is not aten.view.dtype:
                source = source.args[0]
            if _has_odd_rows(source) and owners[source] not in written and _shows_rows(operand, source):
                readers[source].append((product, operand))
    for source, uses in readers.items():
        if len(uses) > 1:
            padded = insert(source, _padded)
            for product, operand in uses:
                product.replace_input_with(operand, _seen_as(operand, padded))


def _has_odd_rows(node: fx.Node) -> bool:
    fake = node.meta["val"]
    is_long = fake.dim() > 1 and isinstance(fake.shape[-1], int) and fake.shape[-1] >= LONG_ROW
    return bool(is_long and fake.element_size() == 2 and fake.shape[-1] % 8 and is_contiguous(fake))


def _shows_rows(view: fx.Node, source: fx.Node) -> bool:
    """Whether it has the source's rows as its rows, or else as a matrix's columns."""
    return shape_of(view)[-1 if is_contiguous(view.meta["val"]) else 0] == shape_of(source)[-1]


def _padded(x: Any) -> Any:
    return aten.constant_pad_nd(x, [0, -x.shape[-1] % CACHE_LINE]).narrow(-1, 0, x.shape[-1])


def _seen_as(view: fx.Node, padded: fx.Node) -> fx.Node:
    sizes, is_straight = view.meta["val"].shape, is_contiguous(view.meta["val"])
    return insert(padded, lambda x: x.view(sizes) if is_straight else x.view(sizes[::-1]).t())

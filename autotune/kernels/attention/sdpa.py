"""Attention by its own operator, scaled_dot_product_attention."""

import math
from collections.abc import Iterator, Sequence

from autotune.ir.graph import Op, Value
from autotune.ir.loops.index import Index, unflattened
from autotune.ir.loops.lazy import Indices, Lazy, Point, apply, in_memory, positions
from autotune.ir.loops.lowering import lower
from autotune.ir.loops.scalars import CHOICE, Loop, UnfusableError
from autotune.ir.sizes import Size, quotient
from autotune.kernels.attention.pattern import CHANNEL, KEY, PRODUCT, QUERY, Element, Pattern, Term


def patterns_at(op: Op) -> Iterator[Pattern]:
    if op.function != "aten.scaled_dot_product_attention.default" or not all(each.dtype for each in op.operands):
        return
    q, k, v, mask, scale = (op.arguments[name] for name in ("query", "key", "value", "attn_mask", "scale"))
    *outer, queries, value_size = op.result.shape
    keys, head_size = k.shape[-2:]
    if op.arguments["dropout_p"] != 0 or not isinstance(head_size, int) or not head_size:
        return
    shape = (*outer, queries, keys)

    def term(loop: Loop, at: Indices, sides: Sequence[Op]) -> Term:
        query, key = Index.variable(QUERY, queries), Index.variable(KEY, keys)
        scores = Lazy(shape, "float32", lambda point: loop.scalar(PRODUCT, "float32"))
        scores *= 1 / math.sqrt(head_size) if scale is None else scale
        if mask:
            given = lower(sides).get(mask.name) or in_memory(mask)
            scores = apply(CHOICE, given, scores, -math.inf) if mask.dtype == "bool" else scores + given
        if op.arguments["is_causal"]:
            is_past = apply("{0} <= {1}", positions(shape, -1), positions(shape, -2), dtype="bool")
            scores = apply(CHOICE, is_past, scores, -math.inf)

        def element(tensor: Value, row: Index) -> Element:
            sizes = tensor.shape[:-2]
            indices = map(_shared, at[len(at) - len(sizes) :], outer[len(at) - len(sizes) :], sizes)
            return Element(tensor, (*indices, row, Index.variable(CHANNEL, tensor.shape[-1])))

        score = scores(Point(loop, (*at, query, key)))
        return Term(element(q, query), element(k, key), element(v, key), element(op.result, query), score)

    sizes = queries, keys, head_size, value_size
    yield Pattern([op], [mask] if mask else [], tuple(outer), *sizes, term, empty_row_is_zero=True)


def _shared(index: Index, size: Size, own_size: Size) -> Index:
    """The index in a tensor that has fewer along the dimension: one for all, or a head for each group."""
    if not (group := quotient(size, own_size)):
        raise UnfusableError
    return unflattened(index, (own_size, group))[0]

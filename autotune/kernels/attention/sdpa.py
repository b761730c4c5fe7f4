"""Attention by its own operators: scaled_dot_product_attention, and the fused pairs that it becomes in training."""

import math
from collections.abc import Iterator, Mapping, Sequence

from autotune.fusion.neighbourhood import Neighbourhood
from autotune.ir.graph import FUSED_ATTENTION, Op, Value
from autotune.ir.loops.index import Index, unflattened
from autotune.ir.loops.lazy import Indices, Lazy, Point, apply, constant, in_memory, positions
from autotune.ir.loops.lowering import lower
from autotune.ir.loops.scalars import CHOICE, Loop, UnfusableError
from autotune.ir.sizes import Size, quotient
from autotune.kernels.attention.pattern import BY_KEY, CHANNEL, KEY, PRODUCT, QUERY, STATISTICS, Element, Pattern, Term

_WHOLE = "aten.scaled_dot_product_attention.default"


def patterns_at(op: Op, around: Neighbourhood) -> Iterator[Pattern]:
    if op.function == _WHOLE and all(each.dtype for each in op.operands):
        yield from _patterns(op, [op], {"out": op})
    elif (fused := FUSED_ATTENTION.fullmatch(op.function)) and None not in (users := around.users(op.result)):
        names = ("dq", "dk", "dv") if fused["backward"] else ("out", "log_sum_exp")
        picks = around.in_order(filter(None, users))
        used = {pick.arguments["1"]: pick for pick in picks if around.users(pick.result)}
        makers = {name: used.pop(at) for at, name in enumerate(names) if at in used}
        given = op.arguments
        # Only FlashAttention on a GPU counts a causal mask from the last query and key.
        is_shifted = (
            fused["kind"] == "flash" and not fused["cpu"] and given["query"].shape[-2] != given["key"].shape[-2]
        )
        is_whole = bool(makers) if fused["backward"] else "out" in makers
        if is_whole and not used and len(given["query"].shape) == 4 and not (given["is_causal"] and is_shifted):
            seeds = [made for made in map(around.producer, op.operands) if made and made.name == "new_empty"]
            yield from _patterns(op, [*seeds, op, *picks], makers)


def _patterns(op: Op, ops: Sequence[Op], makers: Mapping[str, Op]) -> Iterator[Pattern]:
    given = op.arguments
    tensors = {"q": given["query"], "k": given["key"], "v": given["value"]}
    tensors |= {name: maker.result for name, maker in makers.items()}
    if is_backward := "out" not in makers:
        tensors |= {"out": given["out"], "d_out": op.operands[0], "log_sum_exp": given["logsumexp"]}
    mask, (*outer, queries, value_size) = given.get("attn_mask", given.get("attn_bias")), tensors["out"].shape
    keys, head_size = tensors["k"].shape[-2:]
    if given["dropout_p"] != 0 or not isinstance(head_size, int) or not head_size:
        return
    shape, scale = (*outer, queries, keys), 1 / math.sqrt(head_size) if given["scale"] is None else given["scale"]

    def term(loop: Loop, at: Indices, sides: Sequence[Op]) -> Term:
        query, key = Index.variable(QUERY, queries), Index.variable(KEY, keys)
        scores = Lazy(shape, "float32", lambda point: loop.scalar(PRODUCT, "float32")) * scale
        if mask:
            added = lower(sides).get(mask.name) or in_memory(mask)
            scores = apply(CHOICE, added, scores, -math.inf) if mask.dtype == "bool" else scores + added
        if given["is_causal"]:
            is_past = apply("{0} <= {1}", positions(shape, -1), positions(shape, -2), dtype="bool")
            scores = apply(CHOICE, is_past, scores, -math.inf)

        def element(name: str, tensor: Value) -> Element:
            if name in STATISTICS:
                return Element(tensor, (*at, query, Index())[: len(tensor.shape)])
            sizes, row = tensor.shape[:-2], key if name in BY_KEY else query
            indices = map(_shared, at[len(at) - len(sizes) :], outer[len(at) - len(sizes) :], sizes)
            return Element(tensor, (*indices, row, Index.variable(CHANNEL, tensor.shape[-1])))

        score, slope = scores(Point(loop, (*at, query, key))), constant(scale)(Point(loop, ()))
        return Term({name: element(name, it) for name, it in tensors.items()}, score, slope if is_backward else None)

    sizes = tuple(outer), queries, keys, head_size, value_size
    yield Pattern(
        ops, makers, [mask] if mask else [], *sizes, term, empty_row_is_zero=True, is_operator=op.function != _WHOLE
    )


def _shared(index: Index, size: Size, own_size: Size) -> Index:
    """The index in a tensor that has fewer along the dimension: one for all, or a head for each group."""
    if not (group := quotient(size, own_size)):
        raise UnfusableError
    return unflattened(index, (own_size, group))[0]

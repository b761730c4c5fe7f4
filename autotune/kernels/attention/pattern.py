"""An attention as it was found in a graph, whichever way it is written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autotune.ir.graph import Op, Value
from autotune.ir.loops.lazy import Indices, Shape
from autotune.ir.loops.scalars import Loop, Scalar
from autotune.ir.sizes import Size

# The names of a kernel's indices, and of Q[query] . K[key]. A channel is a position in a row of Q, K, V or the result.
BATCH, HEAD, QUERY, KEY, CHANNEL, PRODUCT = "batch", "head", "query", "key", "channel", "product"


class Element(NamedTuple):
    tensor: Value
    indices: Indices


class Term(NamedTuple):
    """One term of the sum over keys. The score is a function of PRODUCT, which is `q` times `k` over the channels."""

    q: Element
    k: Element
    v: Element
    out: Element
    score: Scalar


@dataclass(frozen=True)
class Pattern:
    ops: Sequence[Op]  # from the first product to the second
    side_operands: Sequence[Value]  # what the score reads beside the product: masks, biases, scales
    outer: Shape  # the dimensions that batch and head run over
    queries: Size
    keys: Size
    head_size: Size
    value_size: Size
    # At indices of the outer dimensions, with those operations behind the side operands computed in place.
    # It raises UnfusableError where the indices show that this is no attention after all.
    term: Callable[[Loop, Indices, Sequence[Op]], Term]
    softmax: bool = True
    empty_row_is_zero: bool = False
    log_sum_exp: Value | None = None  # of each row's scores, where the model keeps it, as for a backward

    @property
    def outputs(self) -> list[Value]:
        return [self.ops[-1].result, *filter(None, [self.log_sum_exp])]

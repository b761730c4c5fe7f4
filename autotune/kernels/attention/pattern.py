"""An attention as it was found in a graph, whichever way it is written."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autotune.ir.graph import Op, Value
from autotune.ir.loops.lazy import Indices, Shape
from autotune.ir.loops.scalars import Loop, Scalar
from autotune.ir.sizes import Size

# The names of a kernel's indices, and of Q[query] . K[key]. A channel is a position in a row of Q, K, V or the result.
BATCH, HEAD, QUERY, KEY, CHANNEL, PRODUCT = "batch", "head", "query", "key", "channel", "product"

# A kernel's tensors, by their names in problem.cuh.
BY_KEY = ("k", "v", "dk", "dv")  # the others have a row for each query
STATISTICS = ("log_sum_exp", "total")  # a float32 for each query, and no channels


class Element(NamedTuple):
    tensor: Value
    indices: Indices


class Term(NamedTuple):
    """One term of the sum over keys. The score is a function of PRODUCT, which is `q` times `k` over the channels."""

    elements: Mapping[str, Element]
    score: Scalar
    slope: Scalar | None = None  # in a backward: the score's derivative by PRODUCT


@dataclass(frozen=True)
class Pattern:
    ops: Sequence[Op]  # from the first product to the last
    makers: Mapping[str, Op]  # of the tensors that the kernel writes. The first has the type of Q.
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
    is_operator: bool = False  # of PyTorch's, whose log-sum-exp is 0 for an empty row, and may be padded

    @property
    def outputs(self) -> list[Value]:
        return [op.result for op in self.makers.values()]

    @property
    def dtype(self) -> str:
        return str(self.outputs[0].dtype)

    @property
    def is_backward(self) -> bool:
        return "out" not in self.makers

"""The softmax behind an attention's weights: one operator, or exponentials over their sum."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune.fusion.chain import COPIES
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.ir.graph import Op, Value
from autotune.ir.loops.index import Index
from autotune.ir.loops.lazy import Lazy, Point
from autotune.ir.loops.lowering import lower
from autotune.ir.loops.scalars import Scalar, UnfusableError
from autotune.ir.sizes import Size

MAX_VIEWS = 16  # between the softmax and the second product

_TOPS = ("amax", "max", "logsumexp")
_CASTS = ("to", "to_copy", "type_as", "dropout")  # a dropout that draws is nothing that a loop can join


@dataclass(frozen=True)
class Softmax:
    scores: Value
    dim: int
    ops: Sequence[Op]
    after: Sequence[Op] = ()  # views and casts, up to the weights

    @property
    def empty_row_is_zero(self) -> bool:
        return self.ops[-1].name == "safe_softmax"

    def statistics(self, around: Neighbourhood) -> list[Op]:
        """The rows' log-sum-exp in float32, if it is taken. If the softmax itself takes it off, also what is left."""
        if any(op.is_view for op in self.after) or {self.scores.dtype, self.ops[-1].result.dtype} != {"float32"}:
            return []
        if self.ops[0].name == "logsumexp" and self.ops[-1].name == "div":
            return [self.ops[0], self.ops[-2]]
        users = (op for op in around.in_order(filter(None, around.users(self.scores))) if op.name == "logsumexp")
        return [op for op in users if list(op.arguments["dim"]) in ([-1], [self.dim])][:1]

    def scores_by_weight(self, scores: Lazy, key: Index, keys: Size) -> Lazy:
        """For each weight, its score. The softmax has to run over all keys, and over nothing else."""
        result = self.ops[-1].result

        def element(point: Point) -> Scalar:
            others = point.moved(self.dim, Index()).indices
            is_by_key = point.indices[self.dim] == key and scores.shape[self.dim] == keys
            if not is_by_key or any(index.variables & key.variables for index in others):
                raise UnfusableError
            return point.loop.rounded(scores(point), result.dtype)

        # The kernel rounds the weights by itself. The scores must not be rounded in their place.
        in_floats = [replace(op, result=replace(op.result, dtype="float32")) for op in self.after]
        lowered = lower(in_floats, {result.name: Lazy(scores.shape, "float32", element)})
        return lowered[[*self.ops, *self.after][-1].result.name]  # type: ignore[no-any-return]


def softmax_behind(weights: Value, last: Op, around: Neighbourhood) -> Softmax | None:
    value, after = weights, list[Op]()
    while len(after) < MAX_VIEWS and value.dtype in ("float32", weights.dtype) and (op := around.producer(value)):
        if found := _named(op, around) or _spelled_out(op, around):
            return replace(found, after=after) if all(around.is_free_beside(it, last) for it in found.ops) else None
        if not (around.can_join(op, last) and (op.is_view or op.name in (*COPIES, *_CASTS))):
            break
        value, after = op.operands[0], [op, *after]
    return None


def _named(op: Op, around: Neighbourhood) -> Softmax | None:
    if op.function not in ("aten.softmax.int", "aten._safe_softmax.default") or not op.result.shape:
        return None
    scores, dim = op.operands[0], op.arguments["dim"] % len(op.result.shape)
    shift = _less_the_largest(scores, dim, around) if op.name == "softmax" else []
    return Softmax(shift[-1].operands[0] if shift else scores, dim, [*shift, op])


def _spelled_out(op: Op, around: Neighbourhood) -> Softmax | None:
    """Only with the largest score taken off, since the model's exponentials would otherwise overflow."""
    if op.function != "aten.div.Tensor" or len(op.operands) != 2:
        return None
    exp, total = map(around.producer, op.operands)
    if not (exp and total and exp.name == "exp" and total.name == "sum" and total.operands == [exp.result]):
        return None
    dim = reduced(total)
    shift = _less_the_largest(exp.operands[0], dim, around) if dim is not None else []
    return Softmax(shift[-1].operands[0], dim or 0, [*shift, exp, total, op]) if shift else None


def _less_the_largest(value: Value, dim: int, around: Neighbourhood) -> list[Op]:
    """The operations of `x - x.amax(dim, keepdim=True)`, or of x less its log-sum-exp, if they make the value."""
    sub = around.producer(value)
    if not sub or not is_difference(sub):
        return []
    ops, (scores, top) = [sub], sub.operands
    while top != scores and (op := around.producer(top)) and op.name in ("detach", "alias", "getitem", *_TOPS):
        ops += around.inseparable(op) if op.name == "getitem" and op.arguments["1"] == 0 else [op]
        top = op.operands[0]
    reductions = [op for op in dict.fromkeys(ops) if op.name in _TOPS]
    picks_index = any(op.name == "getitem" and op.arguments["1"] and around.users(op.result) for op in ops)
    is_shift = top == scores and not picks_index and [*map(reduced, reductions)] == [dim]
    return around.in_order(ops) if is_shift else []


def is_difference(op: Op) -> bool:
    return op.function == "aten.sub.Tensor" and op.arguments["alpha"] == 1 and len(op.operands) == 2


def reduced(op: Op) -> int | None:
    """The one dimension over which it reduces, if it keeps that and the type."""
    dims = op.arguments.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or []
    is_plain = len(dims) == 1 and op.arguments["keepdim"] and not op.arguments.get("dtype") and op.operands[0].shape
    return dims[0] % len(op.operands[0].shape) if is_plain else None

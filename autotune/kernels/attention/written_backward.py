"""The backward of attention that was written out, in the one form that frontend/live/joint_attention.py gives it.

The score and its derivative are whatever lies between the fixed parts of that form.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from autotune.fusion.neighbourhood import Neighbourhood
from autotune.ir.graph import Op, Value
from autotune.ir.loops.index import Index
from autotune.ir.loops.lazy import Indices, Lazy, Point, constant
from autotune.ir.loops.lowering import lower
from autotune.ir.loops.scalars import Loop, Scalar, UnfusableError
from autotune.ir.pointwise import expression
from autotune.kernels.attention.pattern import BY_KEY, CHANNEL, KEY, PRODUCT, QUERY, STATISTICS, Element, Pattern, Term
from autotune.kernels.attention.softmax import is_difference, reduced
from autotune.kernels.attention.written_out import MAX_STEPS, products_behind

Found = TypeVar("Found")
_ZEROS = {"zeros": None, "zeros_like": None, "new_zeros": None, "scalar_tensor": "s", "full": "fill_value"}


def patterns_at(op: Op, around: Neighbourhood) -> Iterator[Pattern]:
    """The backward whose weights the operation makes."""
    if op.function == "aten.div.Tensor" and len(op.operands) == 2 and len(op.result.shape) == 3:
        try:
            yield _Reader(op, around, [op]).pattern()
        except UnfusableError:
            return


@dataclass(frozen=True)
class _Reader:
    """Each method raises UnfusableError where the graph is not as it expects."""

    weights: Op
    around: Neighbourhood
    ops: list[Op]  # those that it has met

    def pattern(self) -> Pattern:
        exponentials, total = self.weights.operands
        scores, log_sum_exp = self._behind(exponentials, "exp", "sub")
        scoring, _ = _expected(next(products_behind(scores, self.weights, self.around), None))
        q, k = self._factors(scoring.op.result)

        d_scores = self._user(self.weights, "mul")
        d_weights, row_sums = self._behind(d_scores.operands[-1], "sub")
        d_out, v = self._factors(d_weights)
        gradient, out = map(self._narrow, self._behind(row_sums, "sum", "mul"))
        derivative = self._following(d_scores, lambda op: op.result.dtype == "float32")
        gradients = {op.result for op in derivative}
        _expected(all(self._is_linear(op, gradients) for op in derivative[1:]))
        steps = self._following(scoring.op, lambda op: op not in self.ops)[1:]  # with all that the derivative reads

        tensors = {"q": q, "k": k, "v": v, "out": out, "d_out": d_out, "log_sum_exp": log_sum_exp, "total": total}
        narrowed = self._user(derivative[-1], "to")
        found = {
            "dq": self._product(narrowed, k),
            "dk": self._product(self._user_if_any(narrowed, "transpose"), q),
            "dv": self._product(self._user_if_any(self._user_if_any(self.weights, "to"), "transpose"), d_out),
        }
        makers = {name: op for name, op in found.items() if op}
        tensors |= {name: op.result for name, op in makers.items()}
        (stacks, queries, keys), head_size, value_size = self.weights.result.shape, q.shape[-1], v.shape[-1]
        _expected(
            makers and gradient == d_out and out.shape == d_out.shape and d_scores.operands[0] == self.weights.result
        )
        _expected(log_sum_exp.shape == total.shape == (stacks, queries, 1) and scores.shape == d_weights.shape)
        _expected(scores.shape == scoring.op.result.shape == (stacks, queries, keys))
        _expected(all(self.around.is_free_beside(op, self.weights) for op in self.ops))

        def term(loop: Loop, outer: Indices, sides: Sequence[Op]) -> Term:
            at = (*outer, Index.variable(QUERY, queries), Index.variable(KEY, keys))

            def only_here(scalar: Scalar) -> Lazy:
                return Lazy(scores.shape, "float32", lambda point: _expected(scalar if point.indices == at else None))

            # The derivative is linear in the score's gradient, so at 1 it is the slope.
            given = {
                scoring.op.result.name: only_here(loop.scalar(PRODUCT, "float32")),
                d_scores.result.name: only_here(constant(1.0)(Point(loop, ()))),
            }
            lazies = lower(self.around.in_order([*sides, *steps, *derivative[1:]]), given)
            score, slope = (lazies[each.name](Point(loop, at)) for each in (scores, derivative[-1].result))
            return Term(_elements(tensors, at), score, slope)

        made = {op.result.name for op in self.ops}
        operands = (value for op in (*steps, *derivative[1:]) for value in op.operands)
        sides = [value for value in operands if value.name not in made]
        return Pattern(
            self.around.in_order(self.ops), makers, sides, (stacks,), queries, keys, head_size, value_size, term
        )

    def _behind(self, value: Value, name: str, *earlier: str) -> list[Value]:
        """The operands of the operation that makes the value, or of the earlier ones that lead to it."""
        op = _expected(self.around.producer(value))
        _expected(_is(op, name) and value.dtype == "float32")
        self.ops.append(op)
        return self._behind(op.operands[0], *earlier) if earlier else op.operands

    def _narrow(self, value: Value) -> Value:
        return self._behind(value, "to")[0]

    def _factors(self, product: Value) -> tuple[Value, Value]:
        """Of `first.float() @ second.float().mT`."""
        first, second = self._behind(product, "bmm")
        return self._narrow(first), self._narrow(*self._behind(second, "transpose"))

    def _user_if_any(self, op: Op | None, name: str) -> Op | None:
        users = self.around.users(op.result) if op else set()
        found = self.around.in_order(user for user in users if user and _is(user, name))[:1]
        self.ops.extend(found)
        return found[0] if found else None

    def _user(self, op: Op, name: str) -> Op:
        return _expected(self._user_if_any(op, name))

    def _product(self, first: Op | None, second: Value) -> Op | None:
        product = self._user_if_any(first, "bmm")
        _expected(not (product and first) or product.operands == [first.result, second])
        return product

    def _following(self, start: Op, is_wanted: Callable[[Op], bool]) -> list[Op]:
        """The operation, and in order those that come of it."""
        found = [start]
        for op in found:
            users = self.around.in_order(filter(None, self.around.users(op.result)))
            found += [user for user in users if is_wanted(user) and user not in found]
            _expected(len(found) <= MAX_STEPS and (op is start or self.around.can_join(op, start)))
        self.ops.extend(found)
        return self.around.in_order(found)

    def _is_linear(self, op: Op, gradients: set[Value]) -> bool:
        """Autograd's own operations are. A custom function's backward may clip its gradient."""
        taken = [isinstance(each, Value) and each in gradients for each in op.arguments.values()]
        if op.name in ("add", "sub", "where", "masked_fill"):
            chosen = (op.arguments[name] for name in ("self", "other", "value") if name in op.arguments)
            return all(self._is_zero(each) or each in gradients for each in chosen)
        if op.is_view or op.name in ("neg", "clone", "reshape", "tril", "triu", "mul"):
            return sum(taken) == 1
        is_by_first = op.name.endswith("_backward") or (op.name == "div" and not op.arguments.get("rounding_mode"))
        return is_by_first and bool(expression(op)) and taken[0] and sum(taken) == 1

    def _is_zero(self, given: object) -> bool:
        if not isinstance(given, Value) or not (op := self.around.producer(given)):
            return getattr(given, "constant", given) == 0
        return op.name in _ZEROS and not op.arguments.get(_ZEROS[op.name] or "")


def _elements(tensors: Mapping[str, Value], at: Indices) -> dict[str, Element]:
    stack, query, key = at

    def element(name: str, tensor: Value) -> Element:
        channel = Index() if name in STATISTICS else Index.variable(CHANNEL, tensor.shape[-1])
        return Element(tensor, (stack, key if name in BY_KEY else query, channel))

    return {name: element(name, tensor) for name, tensor in tensors.items()}


def _is(op: Op, name: str) -> bool:
    if op.name == name == "transpose":
        return {op.arguments[dim] % 3 for dim in ("dim0", "dim1")} == {1, 2}
    if op.name == name == "sum":
        return reduced(op) == 2
    return is_difference(op) if name == "sub" else op.name == name and (name != "mul" or len(op.operands) == 2)


def _expected(found: Found | None) -> Found:
    if not found:
        raise UnfusableError
    return found

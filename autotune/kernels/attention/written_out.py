"""Attention written out: a product, views and pointwise work, perhaps a softmax, and another product."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from autotune.fusion.chain import COPIES
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.ir.graph import Op, Value
from autotune.ir.loops.index import Index, unflattened
from autotune.ir.loops.lazy import Indices, Lazy, Point, Shape
from autotune.ir.loops.lowering import lower
from autotune.ir.loops.scalars import Loop, Scalar, UnfusableError
from autotune.ir.pointwise import FLOATS, expression
from autotune.ir.sizes import times
from autotune.kernels.attention.pattern import CHANNEL, KEY, PRODUCT, QUERY, STATISTICS, Element, Pattern, Term
from autotune.kernels.attention.softmax import Softmax, softmax_behind
from autotune.kernels.matmul.contraction import Factor, Labels, after_product, as_einsum

MAX_STEPS = 48  # operations between the first product and the scores


class _Product(NamedTuple):
    op: Op
    first: Factor
    second: Factor
    kept: Labels
    bias: Value | None

    @staticmethod
    def of(op: Op) -> "_Product | None":
        """None unless both factors have each label that is summed over."""
        product = _Product(op, *spelled) if (spelled := as_einsum(op)) else None
        is_plain = product and all(
            label in product.first.sizes.keys() & product.second.sizes for label in product.summed
        )
        return product if is_plain else None

    @property
    def summed(self) -> Labels:
        return [label for label in self.first.sizes | self.second.sizes if label not in self.kept]

    def shape(self, labels: Labels) -> Shape:
        return tuple((self.first.sizes | self.second.sizes).get(label, 1) for label in labels)

    def spread(self, variable: str, labels: Labels) -> dict[Hashable, Index]:
        """An index for each of the labels, over all of which the variable runs."""
        whole = Index.variable(variable, times(*self.shape(labels)))
        return dict(zip(labels, unflattened(whole, self.shape(labels)), strict=True))


@dataclass(frozen=True)
class _WrittenOut:
    scoring: _Product  # Q times K
    steps: Sequence[Op]  # from there to the scores
    softmax: Softmax | None
    mixing: _Product  # the weights, which are its first factor, times V

    @property
    def channels(self) -> Labels:
        _, weights, values, kept, _ = self.mixing
        return [label for label in kept if label in values.sizes and label not in weights.sizes]

    @property
    def rows(self) -> Labels:
        return [label for label in self.mixing.first.labels if label not in (*self.mixing.summed, *self.channels)]

    @property
    def queries(self) -> Labels:
        """The innermost label of the weights that V lacks, if there is one."""
        return [label for label in self.rows if label not in self.mixing.second.sizes][-1:]

    @property
    def outer(self) -> Labels:
        return [label for label in self.rows if label not in self.queries]

    def _statistics(self, around: Neighbourhood) -> list[Op]:
        """The operations that take them of the softmax's rows, if those are in the kernel's order."""
        softmax, mixing = self.softmax, self.mixing
        is_in_order = [*mixing.first.labels] == [*self.outer, *self.queries, *mixing.summed]
        if not (softmax and is_in_order and softmax.dim == len(mixing.first.labels) - 1):
            return []
        ops = softmax.statistics(around)
        return ops if all(around.is_free_beside(op, mixing.op) for op in ops) else []

    def pattern(self, around: Neighbourhood) -> Pattern:
        scoring, softmax, mixing, kept = self.scoring, self.softmax, self.mixing, self._statistics(around)
        weighing = dict.fromkeys([*softmax.ops, *softmax.after, *kept]) if softmax else []
        statistics = dict(zip(STATISTICS, kept, strict=False))
        made = {op.result.name for op in (scoring.op, *self.steps)}
        operands = filter(None, (scoring.bias, *(value for op in self.steps for value in op.operands)))
        return Pattern(
            ops=[scoring.op, *self.steps, *weighing, mixing.op],
            makers={"out": mixing.op, **statistics},
            side_operands=[value for value in operands if value.name not in made],
            outer=mixing.shape(self.outer),
            queries=times(*mixing.shape(self.queries)),
            keys=times(*mixing.shape(mixing.summed)),
            head_size=times(*scoring.shape(scoring.summed)),
            value_size=times(*mixing.shape(self.channels)),
            term=partial(self.term, statistics),
            softmax=bool(softmax),
            empty_row_is_zero=bool(softmax and softmax.empty_row_is_zero),
        )

    def term(self, statistics: Mapping[str, Op], loop: Loop, outer: Indices, sides: Sequence[Op]) -> Term:
        """Follows one weight back to the first product, which has to be asked for just one of its elements."""
        scoring, mixing, asked = self.scoring, self.mixing, set[Indices]()
        indices = dict(zip(self.outer, outer, strict=True))
        for variable, labels in {QUERY: self.queries, KEY: mixing.summed, CHANNEL: self.channels}.items():
            indices |= mixing.spread(variable, labels)

        def product(point: Point) -> Scalar:
            asked.add(point.indices)
            return loop.scalar(PRODUCT, "float32")

        bare, scaling = after_product(scoring.op, scoring.bias)
        given = {bare.name: Lazy(bare.shape, "float32", product).rounded(bare.dtype)}
        lazy = lower([*sides, *scaling, *self.steps], given)[[scoring.op, *self.steps][-1].result.name]
        if self.softmax:
            lazy = self.softmax.scores_by_weight(lazy, indices[mixing.summed[0]], *mixing.shape(mixing.summed))
        score = lazy(Point(loop, _element(mixing.first, indices).indices))
        if len(asked) != 1:
            raise UnfusableError
        inner = dict(zip(scoring.kept, asked.pop(), strict=True)) | scoring.spread(CHANNEL, scoring.summed)
        factors = _element(scoring.first, inner), _element(scoring.second, inner)
        q, k = sorted(factors, key=lambda factor: any(KEY in index.variables for index in factor.indices))
        out = _element(Factor(mixing.op.result, mixing.kept), indices)
        row = (*_element(mixing.first, indices).indices[:-1], Index())
        kept = {name: Element(op.result, row[: len(op.result.shape)]) for name, op in statistics.items()}
        return Term({"q": q, "k": k, "v": _element(mixing.second, indices), "out": out, **kept}, score)


def patterns_at(op: Op, around: Neighbourhood) -> Iterator[Pattern]:
    """The attentions whose second product it may be."""
    last = _Product.of(op)
    if not last or len(last.summed) != 1 or after_product(op, last.bias)[1]:
        return
    for mixing in (last, last._replace(first=last.second, second=last.first)):
        softmax = softmax_behind(mixing.first.value, op, around)
        # Two layers with an activation between them are no attention: their weights serve the whole batch.
        if softmax or mixing.first.sizes.keys() & mixing.second.sizes.keys() & {*mixing.kept}:
            for scoring, steps in products_behind(softmax.scores if softmax else mixing.first.value, op, around):
                if softmax or not all(step.is_view for step in steps):
                    yield _WrittenOut(scoring, steps, softmax, mixing).pattern(around)


def products_behind(scores: Value, last: Op, around: Neighbourhood) -> Iterator[tuple[_Product, list[Op]]]:
    """Each product from which views and pointwise work lead to the scores, with those operations."""
    count, values, steps, products = times(*scores.shape), [scores], set[Op](), dict[Op, _Product]()
    for value in values:
        op = around.producer(value)
        if op is None or op in steps or value.dtype not in FLOATS or times(*value.shape) != count:
            continue
        if (product := _Product.of(op)) and around.is_free_beside(op, last):
            products[op] = product
        elif len(steps) < MAX_STEPS and around.can_join(op, last) and _takes_elements_singly(op):
            steps.add(op)
            values += op.operands
    for product in products.values():
        made, following = {product.op.result.name}, []
        for op in around.in_order(steps):
            if any(value.name in made for value in op.operands):
                made.add(op.result.name)
                following.append(op)
        yield product, following


def _takes_elements_singly(op: Op) -> bool:
    return op.is_view or op.name in (*COPIES, "tril", "triu") or bool(expression(op))


def _element(factor: Factor, indices: Mapping[Hashable, Index]) -> Element:
    return Element(factor.value, tuple(indices[label] if label in factor.sizes else Index() for label in factor.labels))

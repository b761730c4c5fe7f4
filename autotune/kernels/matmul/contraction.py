"""A matrix product, however it is spelled, as a sum over k of two factors."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from autotune.ir.graph import Op, Value
from autotune.ir.loops.index import Index, Place, unflattened
from autotune.ir.loops.lazy import Point, in_memory
from autotune.ir.loops.lowering import lower
from autotune.ir.loops.scalars import Loop
from autotune.ir.sizes import Size, times

OPERANDS: dict[str, tuple[Any, ...]] = {
    "matmul": ("self", "other", None),
    "mm": ("self", "mat2", None),
    "bmm": ("self", "mat2", None),
    "linear": ("input", "weight", "bias"),
    "addmm": ("mat1", "mat2", "self"),
    "baddbmm": ("batch1", "batch2", "self"),
}

Labels = Sequence[Hashable]  # one a dimension, as the letters of an einsum


@dataclass(frozen=True)
class Factor:
    value: Value
    labels: Labels

    @property
    def sizes(self) -> dict[Hashable, Size]:
        """The size of each label, without those along which the factor is broadcast."""
        return {label: size for label, size in zip(self.labels, self.value.shape, strict=True) if size != 1}


@dataclass(frozen=True)
class Contraction:
    """out[batch, m, n] = the sum over k of left[batch, m, k] * right[batch, n, k]. Each index is a run of labels."""

    left: Factor
    right: Factor
    batch: Labels
    m: Labels
    n: Labels
    k: Labels

    def shape(self, labels: Labels) -> tuple[Size, ...]:
        return tuple((self.left.sizes | self.right.sizes).get(label, 1) for label in labels)

    def size(self, labels: Labels) -> Size:
        return times(*self.shape(labels))

    def place(self, factor: Factor, views: Sequence[Op]) -> Place | None:
        """Where the factor's element (batch, row, k) lies, seen through the views."""
        indices: dict[Hashable, Index] = {}
        runs = {"batch": self.batch, "row": self.m if factor is self.left else self.n, "k": self.k}
        for name, labels in runs.items():
            whole = Index.variable(name, self.size(labels))
            indices |= zip(labels, unflattened(whole, self.shape(labels)), strict=True)
        lazy = lower(views).get(factor.value.name) or in_memory(factor.value)
        at = tuple(indices[label] if label in factor.sizes else Index() for label in factor.labels)
        place = lazy(Point(Loop(), at)).place
        return place if place and not place.bounds and place.tensor.dtype == factor.value.dtype else None


def as_einsum(op: Op) -> tuple[Factor, Factor, Labels, Value | None] | None:
    """The operation as an einsum: its two factors, the result's labels, and what is added."""
    if op.function == "aten.einsum.default":
        return _einsum(op)
    if op.name not in OPERANDS or op.mutates or op.function != f"aten.{op.name}.default":
        return None
    left, right, bias = (name and op.arguments[name] for name in OPERANDS[op.name])
    alpha, beta = _scales(op)
    if not all(isinstance(scale, int | float) for scale in (alpha, beta)) or not alpha or len(right.shape) < 2:
        return None
    kept = range(-len(op.result.shape), 0)
    if op.name == "linear":
        return Factor(left, [*kept[:-1], "k"]), Factor(right, [-1, "k"]), kept, bias
    if len(left.shape) < 2:
        return None
    labels = [*range(-len(left.shape), -1), "k"], [*range(-len(right.shape), -2), "k", -1]
    return Factor(left, labels[0]), Factor(right, labels[1]), kept, bias


def _scales(op: Op) -> tuple[Any, Any]:
    return op.arguments.get("alpha", 1), op.arguments.get("beta", 1)


def after_product(op: Op, bias: Value | None) -> tuple[Value, list[Op]]:
    """The bare product, and the steps from it to the result. As in BLAS, a beta of 0 hides a NaN in the bias."""
    (alpha, beta), steps, result = _scales(op), list[Op](), op.result
    if bias is not None and beta:
        result = Value(f"{result.name} without bias", result.shape, "float32")
        steps.append(Op(op.result, "aten.add.Tensor", {"self": result, "other": bias, "alpha": beta}, 2))
    if alpha != 1:
        scaled, result = result, Value(f"{result.name} unscaled", result.shape, "float32")
        steps.append(Op(scaled, "aten.mul.Tensor", {"self": result, "other": alpha}, 2))
    return result, steps[::-1]


def _einsum(op: Op) -> tuple[Factor, Factor, Labels, None] | None:
    given, arrow, kept = op.arguments["equation"].replace(" ", "").replace("...", ".").partition("->")
    if len(op.operands) != 2:
        return None
    if not arrow:
        kept = "." * ("." in given) + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))

    def labels(letters: str, value: Value) -> Labels:
        before, dots, after = letters.partition(".")
        return [*before, *range(len(before + after) - len(value.shape) if dots else 0, 0), *after]

    first, second = (
        Factor(value, labels(letters, value)) for letters, value in zip(given.split(","), op.operands, strict=True)
    )
    return first, second, labels(kept, op.result), None


def readings_of(first: Factor, second: Factor, kept: Labels) -> Iterator[Contraction]:
    """The ways to read an einsum as a product, the most dimensions in m first. A label of one factor may be a batch."""
    summed = [label for label in first.sizes | second.sizes if label not in kept]
    if not all(label in first.sizes and label in second.sizes for label in summed):
        return
    for left, right in ((first, second), (second, first)):
        n = len(list(takewhile(lambda label: label not in left.sizes, reversed(kept))))  # noqa: B023
        rest = kept[: len(kept) - n]
        most = len(list(takewhile(lambda label: label not in right.sizes, reversed(rest))))  # noqa: B023
        for m in range(most, -1, -1):
            product = Contraction(left, right, rest[: len(rest) - m], rest[len(rest) - m :], kept[len(rest) :], summed)
            if product.size(product.n) != 1 and (product.size(product.m) != 1 or product.size(product.batch) == 1):
                yield product

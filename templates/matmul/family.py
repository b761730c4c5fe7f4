"""Matrix products, however they are spelled, with their bias and pointwise tail fused in."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, TypedDict

from autotune.plan.families import Family
from autotune.plan.fusion import Neighbourhood
from autotune.plan.graph import Op, Size, Value
from autotune.plan.loops.index import Digit, Index, Place, unflattened
from autotune.plan.loops.lazy import Point, canonical, in_memory
from autotune.plan.loops.lowering import lower
from autotune.plan.loops.scalars import Loop
from autotune.plan.loops.sizes import is_negative, known_factor, times
from autotune.plan.space import Config, Knob, Space, Target, Variant, at_most, ceil_div
from autotune.plan.stage import PRODUCTS, Stage, StageBuilder

SIDES = ("left", "right")
TF32 = ("tf32_even", "tf32_away")
TILE_NS, STAGES = (16, 32, 64, 128, 192, 256), (2, 3, 4, 5, 6, 8)
SPLITS = (1, 2, 3, 4, 6, 8, 16, 32, 64, 128)
SLAB_K, SLAB_ROW_BYTES, BARRIER_BYTES = 32, 128, 1024
SMS = 132  # only the defaults assume it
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
        """Without the dimensions along which it is broadcast."""
        return {label: size for label, size in zip(self.labels, canonical(self.value.shape), strict=True) if size != 1}


@dataclass(frozen=True)
class Contraction:
    """out[batch, m, n] = the sum over k of left[batch, m, k] * right[batch, n, k]. Each index is a run of labels."""

    left: Factor
    right: Factor
    batch: Labels
    m: Labels
    n: Labels
    k: Labels

    def shape(self, labels: Labels) -> list[Size]:
        return [(self.left.sizes | self.right.sizes).get(label, 1) for label in labels]

    def size(self, labels: Labels) -> Size:
        return times(*self.shape(labels))

    def place(self, factor: Factor, views: Sequence[Op]) -> Place | None:
        """Where the factor's element (batch, row, k) lies, seen through the views."""
        indices: dict[Hashable, Index] = {}
        for name, labels in {
            "batch": self.batch,
            "row": self.m if factor is self.left else self.n,
            "k": self.k,
        }.items():
            indices |= zip(
                labels, unflattened(Index.variable(name, self.size(labels)), self.shape(labels)), strict=True
            )
        lazy = lower(views).get(factor.value.name) or in_memory(factor.value)
        at = tuple(indices[label] if label in factor.sizes else Index() for label in factor.labels)
        place = lazy(Point(Loop(), at)).place
        return place if place and not place.bounds and place.tensor.dtype == "float32" else None


class Operand(TypedDict):
    """A factor as the template sees it. Texts are C++."""

    field: str
    rows: str
    offset: str  # of the element (batch, row, k)
    is_batched: bool
    along_k: bool  # whether neighbours in memory differ in k, and not in their row
    width: int  # how many of those neighbours may move at once
    strides: tuple[str, str, str] | None  # for the copy engine: start, the other dimension's, and the batch's
    largest_rows: int


def match(op: Op, around: Neighbourhood) -> Stage | None:
    spelled = _spelled(op)
    # What a loop can compute, such as a matrix times a vector, is bound by memory and left to the loops.
    if not spelled or any(value.dtype != "float32" for value in op.operands) or around.lowered(op) is not None:
        return None
    first, second, kept, bias = spelled
    views = around.in_order(around.views_behind([op]))
    readings = list(_readings(first, second, kept))
    if not readings or any(0 in value.shape for value in op.operands):
        return None
    if not all(readings[0].place(factor, views) for factor in (first, second)):
        views = []
    product = next((each for each in readings if _is_strided(each.place(each.left, views), "row")), readings[0])

    stage = StageBuilder("matmul", around.graph)
    operands = {side: _operand(side, product, views, stage) for side in SIDES}
    tail = _tail(op, around)
    ops = around.in_order([*views, op, *tail, *around.views_behind(tail)])
    source, after = op.result, [each for each in ops if each is not op]
    if bias is not None:
        source = Value(f"{op.result.name} without bias", op.result.shape, "float32")
        biased = Op(op.result, "aten.add.Tensor", {"self": source, "other": bias, "alpha": 1}, 2)
        after = [biased if each is op else each for each in ops]
    coordinates = {"batch": len(product.batch), "m": len(product.m), "n": len(product.n)}
    epilogue = stage.chain(after if tail or bias else [], source, coordinates)
    batches, depth = product.size(product.batch), product.size(product.k)
    facts = {
        **operands,
        "batches": stage.size(batches),
        "depth": stage.size(depth),
        "largest": {"batches": around.graph.largest(batches), "depth": around.graph.largest(depth)},
        "epilogue": epilogue,
    }
    return stage.finish(ops, facts, launches=2, layer=PRODUCTS)


def _spelled(op: Op) -> tuple[Factor, Factor, Labels, Value | None] | None:
    """The operation as an einsum of two factors: they, the result's labels, and what is added."""
    if op.function == "aten.einsum.default":
        return _einsum(op)
    if op.name not in OPERANDS or op.mutates or op.function != f"aten.{op.name}.default":
        return None
    left, right, bias = (name and op.arguments[name] for name in OPERANDS[op.name])
    if (op.arguments.get("alpha", 1), op.arguments.get("beta", 1)) != (1, 1) or len(right.shape) < 2:
        return None
    kept = range(-len(op.result.shape), 0)
    if op.name == "linear":
        return Factor(left, [*kept[:-1], "k"]), Factor(right, [-1, "k"]), kept, bias
    if len(left.shape) < 2:
        return None
    labels = [*range(-len(left.shape), -1), "k"], [*range(-len(right.shape), -2), "k", -1]
    return Factor(left, labels[0]), Factor(right, labels[1]), kept, bias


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
        Factor(value, labels(own, value)) for own, value in zip(given.split(","), op.operands, strict=True)
    )
    return first, second, labels(kept, op.result), None


def _readings(first: Factor, second: Factor, kept: Labels) -> Iterator[Contraction]:
    """Those with the most dimensions in m come first. A label that one factor lacks may also count as a batch."""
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


def _stride(place: Place, variable: str) -> Size | None:
    """None where the offset is not simply a multiple of the variable."""
    terms = [
        (digit, weight) for digit, weight in place.offset.terms if variable in Index(frozenset({(digit, 1)})).variables
    ]
    if not terms:
        return 0
    digit, weight = terms[0]
    is_plain = len(terms) == 1 and digit == Digit(variable, 1, digit.count, False) and not is_negative(weight)
    return weight if is_plain else None


def _is_strided(place: Place | None, variable: str) -> bool:
    return place is not None and _stride(place, variable) is not None


def _operand(side: str, product: Contraction, views: Sequence[Op], stage: StageBuilder) -> Operand:
    factor, rows = (product.left, product.m) if side == "left" else (product.right, product.n)
    place = product.place(factor, views)
    assert place is not None
    stage.tensor(side, place.tensor)
    along_k = place.along("k")[0] == 1 or place.along("row")[0] != 1
    inner, outer, length = ("k", "row", product.k) if along_k else ("row", "k", rows)
    step, multiples = place.along(inner)
    start, pitch, batch_stride = place.offset.constant, _stride(place, outer), _stride(place, "batch")
    strides = None
    if _stride(place, inner) == 1 and pitch and batch_stride is not None:
        is_aligned = all(known_factor(size) % 4 == 0 for size in (start, pitch, batch_stride))
        strides = (stage.size(start), stage.size(pitch), stage.size(batch_stride)) if is_aligned else None
    return Operand(
        field=side,
        rows=stage.size(product.size(rows)),
        offset=place.offset.text(stage.writer().size),  # type: ignore[arg-type]
        is_batched=batch_stride != 0,
        along_k=along_k,
        width=math.gcd(4, *map(known_factor, [*multiples, product.size(length)])) if step == 1 else 1,
        strides=strides,
        largest_rows=stage.graph.largest(product.size(rows)),
    )


def _tail(anchor: Op, around: Neighbourhood) -> list[Op]:
    """Pointwise work, and triangles, which only need to know where an element is."""
    tail = around.tail(anchor)
    user = around.sole_user(tail[-1] if tail else anchor)
    if user and user.name in ("triu", "tril") and around.can_join(user, anchor):
        return [*tail, user, *_tail(user, around)]
    return tail


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    a, b = _a_and_b(stage, config["STREAMED"])
    return {"CLUSTER": 1, "COPIES": "engine", **config, "ENGINE": config["VARIANT"], "a": a, "b": b}


def _a_and_b(stage: Stage, streamed: object) -> tuple[Operand, Operand]:
    left, right = stage.facts["left"], stage.facts["right"]
    return (left, right) if streamed == "left" else (right, left)


def space(stage: Stage, target: Target) -> Space:
    batches, depth = stage.facts["largest"]["batches"], stage.facts["largest"]["depth"]
    slabs, is_hopper = ceil_div(depth, SLAB_K), target.capability == 90
    tf32 = target.reference_arithmetic in TF32
    arithmetics = (*TF32 * tf32, *["split_bf16"] * target.split)

    def elements(side: str) -> int:
        return int(stage.facts[side]["largest_rows"] * (batches if stage.facts[side]["is_batched"] else 1))

    def tiles(streamed: object, tile_m: int, tile_n: int) -> int:
        a, b = _a_and_b(stage, streamed)
        return int(batches * ceil_div(a["largest_rows"], tile_m) * ceil_div(b["largest_rows"], tile_n))

    def most_stages(tile_m: int, tile_n: int) -> int:
        return (target.shared_bytes - BARRIER_BYTES) // ((tile_m + tile_n) * SLAB_ROW_BYTES)

    def fits(knobs: Mapping[str, Any], tile_m: int, registers: int, smallest_n: int) -> bool:
        a, b = _a_and_b(stage, knobs["STREAMED"])
        # Three warpgroups share the registers evenly, unless the one that copies can hand its own over.
        budget = 255 if knobs["WARPGROUPS"] == 1 else 240 if is_hopper else 168
        return bool(
            target.capability >= (90 if knobs.get("COPIES") == "engine" else 80)
            and registers <= budget
            and knobs["STAGES"] <= most_stages(tile_m, knobs["TILE_N"])
            and knobs["TILE_N"] < max(2 * b["largest_rows"], smallest_n + 1)
            and (
                knobs["SPLIT"] == 1
                or knobs["SPLIT"] <= min(slabs, 8 * SMS / tiles(knobs["STREAMED"], tile_m, knobs["TILE_N"]))
            )
            and (knobs.get("CLUSTER", 1) == 1 or a["largest_rows"] > tile_m)
            and 16 * elements(a["field"]) >= elements(b["field"])
        )

    def tensor_cores_allow(knobs: Mapping[str, Any]) -> bool:
        sums = knobs["M_TILES"] * knobs["TILE_N"] // 2
        registers = sums + sums // 2 * bool(knobs["CARRY"]) + 24 * knobs["M_TILES"] + 24
        return (
            knobs["ARITHMETIC"] in arithmetics
            and (is_hopper or knobs["VARIANT"] == "mma")
            and knobs["CARRY"] < depth
            and fits(knobs, 64 * knobs["WARPGROUPS"] * knobs["M_TILES"], registers, smallest_n=16)
        )

    def fma_allows(knobs: Mapping[str, Any]) -> bool:
        registers = knobs["TILE_N"] // 2 + 80
        return knobs["ARITHMETIC"] == "float32" and fits(knobs, 64 * knobs["WARPGROUPS"], registers, smallest_n=64)

    def tiling(tile_m: int, tile_ns: Sequence[int], widest: int) -> tuple[Knob, ...]:
        """By default the larger operand is streamed, in the widest tiles that keep the SMs busy."""
        streamed = max(SIDES, key=lambda side: (elements(side), stage.facts[side]["strides"] is not None))
        columns = _a_and_b(stage, streamed)[1]["largest_rows"]

        def split(tile_n: int) -> int:
            return at_most(min(SMS / tiles(streamed, tile_m, tile_n), slabs / 8), SPLITS)

        def cost(tile_n: int) -> float:
            waves = ceil_div(tiles(streamed, tile_m, tile_n) * split(tile_n), SMS)
            return waves * (tile_n + 48) * (slabs / split(tile_n) + 2 + 8 * (split(tile_n) > 1))

        tile_n = min((n for n in tile_ns if n <= widest and (n < 2 * columns or n == tile_ns[0])), key=cost)
        return (
            Knob("STREAMED", SIDES, streamed),
            Knob("TILE_N", tuple(tile_ns), tile_n),
            Knob("WARPGROUPS", (1, 2), 2),
            Knob("STAGES", STAGES, at_most(min(6, most_stages(tile_m, tile_n)), STAGES)),
            Knob("SPLIT", SPLITS, split(tile_n)),
            Knob("GROUP", (1, 4, 8, 16, 128), 8),
        )

    # cuBLAS lets its TF32 sums drift, and a kernel that is compared with it has to drift along.
    carry = Knob("CARRY", (0, 128, 256, 512, 1024), 512 if depth > 512 and not tf32 else 0)
    arithmetic = Knob("ARITHMETIC", ("split_bf16", *TF32), target.reference_arithmetic if tf32 else "split_bf16")
    copies = Knob("COPIES", ("engine", "threads"), "engine" if target.capability >= 90 else "threads")
    wgmma = (
        Knob("VARIANT", ("wgmma",), "wgmma"),
        arithmetic,
        *tiling(128, TILE_NS, 256),
        Knob("M_TILES", (1, 2), 1),
        Knob("CLUSTER", (1, 2), 2),
        carry,
    )
    mma = (
        Knob("VARIANT", ("mma",), "mma"),
        arithmetic,
        *tiling(256, TILE_NS[:4], 64),
        Knob("M_TILES", (1, 2), 2),
        copies,
        carry,
    )
    fma = (
        Knob("VARIANT", ("fma",), "fma"),
        Knob("ARITHMETIC", ("float32",), "float32"),
        *tiling(128, (64, 128, 192, 256), 256 if is_hopper else 128),
        Knob("UNROLL", (1, 2, 4), 2),
        copies,
    )
    has_tensor_cores = bool(arithmetics) and target.capability >= 80
    variants = [Variant(wgmma, tensor_cores_allow)] * (has_tensor_cores and is_hopper)
    return Space((*variants, *[Variant(mma, tensor_cores_allow)] * has_tensor_cores, Variant(fma, fma_allows)))


FAMILY = Family(match, space, rank=15, variables=variables)

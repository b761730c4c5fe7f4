"""Matrix products, however they are spelled, with their bias and pointwise tail fused in."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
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
from autotune.plan.space import SMS, Config, Knob, Space, Target, Variant, at_most, ceil_div
from autotune.plan.stage import PRODUCTS, Stage, StageBuilder

SIDES = ("left", "right")
TF32 = ("tf32_even", "tf32_away")
TILE_NS, STAGES = (16, 32, 64, 128, 192, 256), (2, 3, 4, 5, 6, 8)
SPLITS, GROUPS = (1, 2, 3, 4, 6, 8, 16, 32, 64, 128), (1, 4, 8, 16, 128)
SLAB_K, SLAB_ROW_BYTES, BARRIER_BYTES = 32, 128, 1024
L2_BYTES = 50 << 20  # only the defaults assume it
LONGEST_RUN = 1024  # terms over which the tensor cores' drift stays well under the error of splitting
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
    source, own = _after_product(op, bias)
    after = [step for each in ops for step in (own if each is op else [each])]
    coordinates = {"batch": len(product.batch), "m": len(product.m), "n": len(product.n)}
    epilogue = stage.chain(after if tail or own else [], source, coordinates)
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


def _after_product(op: Op, bias: Value | None) -> tuple[Value, list[Op]]:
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
    a, b = _Workload(stage).operands(config["STREAMED"])
    engine, _, in_place = str(config["VARIANT"]).partition("_")
    implied = {"M_TILES": 1, "CLUSTER": 1, "COPIES": "engine", "ENGINE": engine}
    return {**implied, **config, "a": a, "b": b, "in_place": bool(in_place)}


class _Workload:
    """A stage at its largest sizes."""

    def __init__(self, stage: Stage) -> None:
        self._sides: list[Operand] = [stage.facts[side] for side in SIDES]
        self.batches: int = stage.facts["largest"]["batches"]
        self.slabs: int = ceil_div(stage.facts["largest"]["depth"], SLAB_K)
        self.longest_sum = self.slabs * SLAB_K if stage.facts["depth"].isdigit() else math.inf
        self.output_bytes = 4 * self.batches * math.prod(side["largest_rows"] for side in self._sides)
        self.larger = max(self._sides, key=lambda side: (self.rows(side), side["strides"] is not None))["field"]

    def operands(self, streamed: object) -> list[Operand]:
        """A and B."""
        return self._sides if streamed == "left" else self._sides[::-1]

    def rows(self, operand: Operand) -> int:
        return operand["largest_rows"] * (self.batches if operand["is_batched"] else 1)

    def suits_encoding_in_place(self, streamed: str) -> bool:
        """Whether the copy engine can fetch both operands, and few tiles of A meet each slab of B."""
        a, b = self.operands(streamed)
        is_little_used = a["largest_rows"] * self.batches * b["largest_rows"] <= 2048 * self.rows(b)
        return bool(a["strides"] and b["strides"] and b["along_k"] and is_little_used and self.rows(a) >= self.rows(b))

    def tiles(self, streamed: object, m_tiles: int, tile_n: int, warpgroups: int = 2) -> int:
        a, b = self.operands(streamed)
        return (
            self.batches * ceil_div(a["largest_rows"], 64 * warpgroups * m_tiles) * ceil_div(b["largest_rows"], tile_n)
        )

    def split(self, streamed: str, m_tiles: int, tile_n: int) -> int:
        return at_most(min(SMS / self.tiles(streamed, m_tiles, tile_n), self.slabs / 8), SPLITS)

    def cost(self, streamed: str, shape: tuple[int, int]) -> float:
        """Waves, times the time of a slab, times the slabs of a tile with what it costs to begin and end it."""
        (m_tiles, tile_n), split = shape, self.split(streamed, *shape)
        waves = ceil_div(self.tiles(streamed, *shape) * split, SMS)
        return waves * (m_tiles * (max(tile_n, 48) + 14) + 10) * (self.slabs / split + 2 + 8 * (split > 1))


def space(stage: Stage, target: Target) -> Space:
    work, is_hopper, tf32 = _Workload(stage), target.capability == 90, target.reference_arithmetic in TF32
    arithmetics = (*TF32 * tf32, *["split_bf16"] * target.split)

    def most_stages(tile_m: int, tile_n: int) -> int:
        return (target.shared_bytes - BARRIER_BYTES) // ((tile_m + tile_n) * SLAB_ROW_BYTES)

    def fits(knobs: Mapping[str, Any], *, registers: int, narrowest: int) -> bool:
        (a, b), m_tiles = work.operands(knobs["STREAMED"]), knobs.get("M_TILES", 1)
        tile_m, tile_n = 64 * knobs["WARPGROUPS"] * m_tiles, knobs["TILE_N"]
        tiles = work.tiles(knobs["STREAMED"], m_tiles, tile_n, knobs["WARPGROUPS"])
        # Three warpgroups share the registers evenly, unless the one that copies can hand its own over.
        budget = 255 if knobs["WARPGROUPS"] == 1 else 240 if is_hopper else 168
        return bool(
            target.capability >= (90 if knobs.get("COPIES") == "engine" else 80)
            and registers <= budget
            and knobs["STAGES"] <= most_stages(tile_m, tile_n)
            and (tile_n < 2 * b["largest_rows"] or tile_n == narrowest)
            and (knobs["SPLIT"] == 1 or knobs["SPLIT"] <= min(work.slabs, 8 * SMS / tiles))
            and (knobs.get("CLUSTER", 1) == 1 or a["largest_rows"] > tile_m)
            and 16 * work.rows(a) >= work.rows(b)
        )

    def tensor_cores_allow(knobs: Mapping[str, Any]) -> bool:
        sums, part = knobs["M_TILES"] * knobs["TILE_N"] // 2, work.longest_sum / knobs["SPLIT"]
        registers = sums + sums // 2 * bool(knobs["CARRY"]) + 8 * knobs["M_TILES"] + 32
        return (
            knobs["ARITHMETIC"] in arithmetics
            and knobs["CARRY"] < work.longest_sum
            and (knobs["ARITHMETIC"] in TF32 or (knobs["CARRY"] or part) <= LONGEST_RUN)
            and fits(knobs, registers=registers, narrowest=TILE_NS[0])
        )

    def fma_allows(knobs: Mapping[str, Any]) -> bool:
        return knobs["ARITHMETIC"] == "float32" and fits(knobs, registers=knobs["TILE_N"] // 2 + 80, narrowest=64)

    def tiling(sides: Sequence[str], tile_ns: tuple[int, ...], m_tiles: tuple[int, ...], widest: int) -> list[Knob]:
        """By default the larger operand is streamed, in the tiles that cost least."""
        streamed = work.larger if work.larger in sides else sides[0]
        columns = work.operands(streamed)[1]["largest_rows"]
        useful = [n for n in tile_ns if n < 2 * columns or n == tile_ns[0]]
        m, n = min(
            ((m, n) for m in m_tiles for n in useful if n <= widest and m * n <= 256), key=partial(work.cost, streamed)
        )
        tiles_in_l2 = L2_BYTES / 3 / (n * work.slabs * SLAB_ROW_BYTES)
        return [
            Knob("STREAMED", tuple(sides), streamed),
            Knob("TILE_N", tile_ns, n),
            *[Knob("M_TILES", m_tiles, m)] * (len(m_tiles) > 1),
            Knob("WARPGROUPS", (1, 2), 2),
            Knob("STAGES", STAGES, at_most(min(6, most_stages(128 * m, n)), STAGES)),
            Knob("SPLIT", SPLITS, work.split(streamed, m, n)),
            Knob("GROUP", GROUPS, at_most(max(8, tiles_in_l2), GROUPS)),
            Knob("STORES", ("kept", "evicted"), "evicted" if work.output_bytes > 2 * L2_BYTES else "kept"),
        ]

    larger = work.operands(work.larger)[0]
    shares_b = larger["strides"] and work.slabs >= 8 and larger["largest_rows"] >= 2048
    # cuBLAS lets its TF32 sums drift, and a kernel that is compared with it has to drift along.
    carry = Knob("CARRY", (0, 128, 256, 512, 1024), LONGEST_RUN * (work.longest_sum > LONGEST_RUN and not tf32))
    arithmetic = Knob("ARITHMETIC", ("split_bf16", *TF32), target.reference_arithmetic if tf32 else "split_bf16")
    copies = Knob("COPIES", ("engine", "threads"), "engine" if target.capability >= 90 else "threads")
    wgmma = (
        Knob("VARIANT", ("wgmma",), "wgmma"),
        arithmetic,
        *tiling(SIDES, TILE_NS, (1, 2), widest=256),
        Knob("CLUSTER", (1, 2), 2 if shares_b else 1),
        carry,
    )
    mma = (Knob("VARIANT", ("mma",), "mma"), arithmetic, *tiling(SIDES, TILE_NS[:4], (1, 2), widest=64), copies, carry)
    fma = (
        Knob("VARIANT", ("fma",), "fma"),
        Knob("ARITHMETIC", ("float32",), "float32"),
        *tiling(SIDES, TILE_NS[2:], (1,), widest=128),
        Knob("UNROLL", (8, 16, 32), 16),
        copies,
    )
    if target.capability < 80:  # without its knobs, or their points would all be tried in vain
        return Space((Variant(fma[:1], lambda knobs: False),))
    exact = Variant(fma, fma_allows)
    if not arithmetics:
        return Space((exact,))
    if not is_hopper:
        return Space((Variant(mma, tensor_cores_allow), exact))
    likeliest = [Variant(wgmma, tensor_cores_allow)]
    if sides := list(filter(work.suits_encoding_in_place, SIDES)):
        label = Knob("VARIANT", ("wgmma_in_place",), "wgmma_in_place")
        likeliest.append(
            Variant((label, arithmetic, *tiling(sides, TILE_NS, (1, 2), widest=256), carry), tensor_cores_allow)
        )
    # Where wgmma fails the gate, so does mma.sync.
    return Space((*likeliest, exact, Variant(mma, tensor_cores_allow)))


FAMILY = Family(match, space, rank=15, variables=variables)

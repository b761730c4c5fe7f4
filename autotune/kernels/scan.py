"""Scans along one dimension, with the flips and shifts that make them reverse or exclusive."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from autotune.fusion.chain import Chain, epilogue_of, prologue_of, values_of
from autotune.fusion.family import Family
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.region import FLAT
from autotune.fusion.space import Knob, Space, Target, Variant, at_most
from autotune.fusion.stage import Stage, StageBuilder
from autotune.ir.graph import Op, Value
from autotune.ir.pointwise import FLOATS, HALVES, STORAGE_TYPES, expression
from autotune.ir.sizes import minus, times

IDENTITIES = {"cumsum": 0.0, "cumprod": 1.0, "logcumsumexp": -math.inf, "cummax": -math.inf, "cummin": math.inf}
MAX_STEPS = 12  # on either side of the scan

THREADS, SPLITS = (32, 64, 128, 256, 512), (1, 4, 16, 64, 256, 512, 1024)
BLOCKS_TO_FILL_A_GPU = 256
LOADS_TO_FILL_A_GPU = 1 << 20  # elements in flight

Move = Literal["flip", "pad front", "pad back", "drop front", "drop back", "pointwise"]


class Step(NamedTuple):
    """An operation on the way into or out of a scan, by what it does along the scanned dimension."""

    op: Op
    source: Value
    moves: tuple[Move, ...] = ()
    filler: tuple[Op, ...] = ()  # makes the identity that a cat joins on


class Form(NamedTuple):
    """A scan with the steps around it, which together keep the shape."""

    ops: list[Op]  # the last one makes the result
    source: Value
    before: Sequence[Step]
    after: Sequence[Step]
    reverse: bool
    exclusive: bool


def match(op: Op, around: Neighbourhood) -> Stage | None:
    if op.name not in IDENTITIES or op.function != f"aten.{op.name}.default" or not op.arguments["self"].shape:
        return None
    reader = FormReader(op, around)
    form = max(reader.forms(), key=lambda form: len(form.ops), default=None)
    if form is None:
        return None

    shape, dim, last = form.source.shape, reader.dim, form.ops[-1]
    # Pointwise work that only lends the filler its shape is replaced, and never computed.
    replaced = around.with_head(form.ops)
    prologue = prologue_of(form.source, around, replaced)
    epilogue = epilogue_of(last, around, may_cast=last.result.dtype in FLOATS)
    inside, scanned = pointwise_on(form.source, form.before)
    value = replace(last.result, name=op.result.name, dtype=op.result.dtype or op.arguments["self"].dtype)
    outside, finished = pointwise_on(value, form.after)
    if outside:
        outside[-1] = replace(outside[-1], result=replace(finished, name=last.result.name))

    extents = {"outer": times(*shape[:dim]), "length": shape[dim], "inner": times(*shape[dim + 1 :])}
    rows = extents["inner"] == 1
    contiguous = [shape[dim]] if rows else shape[dim + 1 :]
    after = Chain([*outside, *epilogue.ops], epilogue.result, value if outside else last.result)
    stage, flat = StageBuilder("scan", around.graph), {FLAT: len(shape)}
    parameters = {
        "prologue": Chain([*prologue.ops, *inside], scanned).function(stage, flat),
        "epilogue": after.function(stage, flat, stored=True),
        **{name: stage.size(size) for name, size in extents.items()},
        "largest": {name: max(1, around.graph.largest(size)) for name, size in extents.items()},
        "rows": rows,
        "grain": math.gcd(32, math.prod(size for size in contiguous if isinstance(size, int))),
        "monoid": op.name if value.dtype in FLOATS else "integer sum",
        "reverse": form.reverse,
        "exclusive": form.exclusive,
    }
    result = [last, *epilogue.ops][-1]
    return stage.finish([*around.in_order({*prologue.ops, *replaced, *epilogue.ops} - {result}), result], parameters)


class FormReader:
    """Finds the ways in which the operations around one scan amount to a single scan."""

    def __init__(self, scan: Op, around: Neighbourhood) -> None:
        self.scan, self.around = scan, around
        self.rank = len(scan.arguments["self"].shape)
        self.dim: int = scan.arguments["dim"] % self.rank

    def forms(self) -> Iterator[Form]:
        values = values_of(self.scan, self.around)
        counts = values and self.scan.name == "cumsum" and values.result.dtype == "int64"
        if values is None or not (values.result.dtype in FLOATS or counts):
            return
        core = self.around.inseparable(self.scan)
        for before in self.ways_in(self.scan.arguments["self"], MAX_STEPS):
            source = before[0].source if before else self.scan.arguments["self"]
            for after in self.ways_out(values.result, MAX_STEPS):
                last, kind = after[-1].op if after else values, direction_and_shift(before, after)
                is_whole = source.shape == last.result.shape and not self.around.is_read_through(last)
                if kind and is_whole and source.dtype in STORAGE_TYPES:
                    steps = [op for step in (*before, *after) for op in (step.op, *step.filler)]
                    if ops := self.enclosed({*core, *steps}, source, last):
                        yield Form(ops, source, before, after, *kind)

    def ways_in(self, value: Value, depth: int) -> Iterator[list[Step]]:
        yield []
        op = self.around.producer(value)
        if depth and op and (step := self.step(op)):
            # Pointwise work at either end is left to the prologue and the epilogue, which take more of it.
            yield from (
                [*way, step] for way in self.ways_in(step.source, depth - 1) if way or "pointwise" not in step.moves
            )

    def ways_out(self, value: Value, depth: int) -> Iterator[list[Step]]:
        yield []
        for op in self.around.in_order(filter(None, self.around.users(value))) if depth else ():
            if (step := self.step(op)) and step.source == value:
                yield from (
                    [step, *way] for way in self.ways_out(op.result, depth - 1) if way or "pointwise" not in step.moves
                )

    def enclosed(self, region: set[Op], source: Value, last: Op) -> list[Op] | None:
        """The region with the views that lend a filler its shape, or None if one kernel cannot stand in for it."""
        around, unvisited = self.around, list(region)
        while unvisited:
            for value in unvisited.pop().operands:
                view = around.producer(value)
                is_private = value != source and around.users(value) <= region
                if view and view not in region and is_private and around.is_transparent(view):
                    region.add(view)
                    unvisited.append(view)
        ops = [*around.in_order(region - {last}), last]
        is_closed = all(around.users(op.result) <= region for op in ops[:-1])
        return ops if is_closed and all(around.is_free_beside(op, last) and not op.mutates for op in ops) else None

    def step(self, op: Op) -> Step | None:
        tensors = {value for value in op.operands if value.constant is None}
        if not op.function.startswith("aten.") or len(op.result.shape) != self.rank:
            return None
        if op.name in ("cat", "concat", "concatenate"):
            return self.joining_step(op)
        if len(tensors) != 1:
            return None
        [source] = tensors
        moves = self.moves(op, source) if len(source.shape) == self.rank else None
        return None if moves is None else Step(op, source, moves)

    def moves(self, op: Op, source: Value) -> tuple[Move, ...] | None:
        given, same_shape = op.arguments, op.result.shape == source.shape
        if op.name in ("flip", "flipud", "fliplr"):
            dims = given.get("dims", [int(op.name == "fliplr")])
            return ("flip",) if [dim % self.rank for dim in dims] == [self.dim] else None
        if op.name in ("slice", "narrow", "alias", "contiguous") and given.get("step", 1) == 1:
            if same_shape:
                return ()
            shorter = minus(source.shape[self.dim], op.result.shape[self.dim]) == 1
            if shorter and given["start"] in (None, 0, 1):
                return ("drop front",) if given["start"] else ("drop back",)
        if op.name in ("pad", "constant_pad_nd") and given.get("mode", "constant") == "constant":
            at = 2 * (self.rank - 1 - self.dim)
            sides: dict[tuple[int, Any], Move] = {(at, 1): "pad front", (at + 1, 1): "pad back"}
            sides |= {(at, -1): "drop front", (at + 1, -1): "drop back"}
            amounts = [side for side in enumerate(given["pad"]) if side[1] != 0]
            if self.is_identity(given["value"] or 0, source) and all(side in sides for side in amounts):
                return tuple(sides[side] for side in amounts)
        return ("pointwise",) if same_shape and expression(op) else None

    def joining_step(self, op: Op) -> Step | None:
        parts = op.arguments["tensors"]
        if len(parts) != 2 or op.arguments["dim"] % self.rank != self.dim:
            return None
        sides: tuple[Move, Move] = ("pad front", "pad back")
        for side, joined, source in zip(sides, parts, reversed(parts), strict=True):
            fits = len(joined.shape) == len(source.shape) and joined.shape[self.dim] == 1
            if fits and source.dtype == op.result.dtype and (filler := self.filler(joined)):
                return Step(op, source, (side,), filler)
        return None

    def filler(self, value: Value) -> tuple[Op, ...]:
        """The operations that make this tensor, if it holds nothing but the scan's identity."""
        op = self.around.producer(value)
        if op is None:
            return ()
        if self.around.is_transparent(op):
            earlier = self.filler(op.operands[0])
            return (*earlier, op) if earlier else ()
        fills = {"zeros": 0, "ones": 1, "full": op.arguments.get("fill_value")}
        return (op,) if self.is_identity(fills.get(op.name.removeprefix("new_").removesuffix("_like")), value) else ()

    def is_identity(self, number: object, held_in: Value) -> bool:
        return number == IDENTITIES[self.scan.name] and (held_in.dtype in FLOATS or number in (0, 1))


def direction_and_shift(before: Sequence[Step], after: Sequence[Step]) -> tuple[bool, bool] | None:
    """Whether the scan is reverse and whether it is exclusive, or None if the steps do anything else.

    Padding the identity on where the scan starts, and dropping the element where it ends, commute with the
    scan and with each other. So they may stand anywhere, provided that no pointwise work separates the
    padding from the scan.
    """
    inward, outward = ([move for step in steps for move in step.moves] for steps in (before, after))
    reverse = inward.count("flip") % 2 == 1
    if reverse != (outward.count("flip") % 2 == 1):
        return None
    shifts = []
    for moves in (inward[::-1], outward):  # away from the scan
        flipped = changed = False
        for move in moves:
            flipped ^= move == "flip"
            changed |= move == "pointwise"
            action, _, side = move.partition(" ")
            if action == "pad" and changed:
                return None
            if side:
                shifts.append((action, "start" if (side == "front") != flipped else "end"))
    return (reverse, bool(shifts)) if sorted(shifts) in ([], [("drop", "end"), ("pad", "start")]) else None


def pointwise_on(value: Value, steps: Sequence[Step]) -> tuple[list[Op], Value]:
    """The pointwise steps alone, as if applied to `value`, and their result."""
    ops = []
    for step in steps:
        if "pointwise" in step.moves:
            arguments = {name: value if given == step.source else given for name, given in step.op.arguments.items()}
            value = replace(step.op.result, shape=value.shape)
            ops.append(replace(step.op, result=value, arguments=arguments))
    return ops, value


def rows_variant(rows: int, length: int, per_word: int) -> Variant:
    count = rows * length

    def allows(knobs: Mapping[str, Any]) -> bool:
        tile, tiles, split = 4 * knobs["UNROLL"] * knobs["THREADS"], knobs["TILES"], knobs["SPLIT"]
        if tile < min(512, count / BLOCKS_TO_FILL_A_GPU / 4):
            return False
        if split > 1:
            return bool(tiles == 1 and rows < min(split, BLOCKS_TO_FILL_A_GPU) and split * tile < 2 * count)
        return bool(tiles * tile < max(256, 2 * count) and (tiles == 1 or tiles * tile >= 2 * length))

    # A few dozen blocks that read once move as much as a full GPU that reads twice.
    split = at_most(count / 4096, SPLITS) if rows < 32 and length >= 1 << 16 else 1
    share = count / split if split > 1 else max(length, count / (2 * BLOCKS_TO_FILL_A_GPU))
    largest_tile = 16384 if split == 1 and rows < 2 * BLOCKS_TO_FILL_A_GPU else 4096 * per_word
    # A run of halves takes many registers, so where rows abound small blocks overlap their phases better.
    small_blocks = per_word == 2 and rows >= 16 * BLOCKS_TO_FILL_A_GPU
    tile = at_most(min(2 * share - 1, 2048 if small_blocks else largest_tile), [128 << shift for shift in range(8)])
    threads = at_most(tile / (16 * per_word), THREADS)
    tiles = 1 if small_blocks else at_most(count / (4 * BLOCKS_TO_FILL_A_GPU * tile), (1, 2, 4))
    knobs = (
        Knob("THREADS", THREADS, threads),
        Knob("UNROLL", (1, 2, 4, 8), tile // (4 * threads)),
        Knob("TILES", (1, 2, 4, 8), tiles if split == 1 and tiles * tile >= 2 * length else 1),
        Knob("SPLIT", SPLITS, split),
    )
    return Variant(knobs, allows)


def columns_variant(outer: int, length: int, inner: int, grain: int, per_word: int) -> Variant:
    """The variant for a scan across columns. `grain` divides `inner` at every size."""
    widths = tuple(vec for vec in (1, 2, 4) if grain % vec == 0 or inner % vec == 0)
    all_lanes = (1, 2, 4, 8, 16, 32, 64, 128, 256)

    least_in_flight = min(outer * length * inner / 64, LOADS_TO_FILL_A_GPU / 8)

    def allows(knobs: Mapping[str, Any]) -> bool:
        threads, lanes, vec, unroll, split = (knobs[name] for name in ("THREADS", "LANES", "VEC", "UNROLL", "SPLIT"))
        team, blocks = threads // lanes, outer * inner / (lanes * vec)
        return bool(
            team >= 1
            and min(8, length) <= vec * unroll <= 32
            and outer * inner * team * unroll * split >= least_in_flight
            and lanes * vec >= min(16, inner)  # two sectors
            and team * unroll * split < max(4, 2 * length)
            and (blocks > 0.5 or threads == 32 or lanes * vec <= 16)
            and (split == 1 or blocks < BLOCKS_TO_FILL_A_GPU / 2 and blocks * split <= 8 * BLOCKS_TO_FILL_A_GPU)
        )

    vec = widths[-1]
    unroll = at_most(min(2 * length - 1, 32 // vec), (2, 4, 8, 16))
    packs = outer * inner // vec
    # As many lanes as leave enough blocks, and a whole line of 128 bytes where there is one.
    lanes = at_most(max(packs / (2 * BLOCKS_TO_FILL_A_GPU), min(32 * per_word // vec, 2 * packs - 1)), all_lanes[:-1])
    team = at_most(min(length / unroll, LOADS_TO_FILL_A_GPU * per_word / unroll / packs), all_lanes)
    threads = at_most(min(256, lanes * team), THREADS)
    lanes = max(lanes, threads // team)
    blocks, tiles = math.ceil(packs / lanes), length * lanes / (threads * unroll)
    starved = blocks < BLOCKS_TO_FILL_A_GPU / 2 and blocks * threads * vec * unroll < LOADS_TO_FILL_A_GPU / 3
    split = at_most(min(2 * BLOCKS_TO_FILL_A_GPU / blocks, tiles / 2), SPLITS) if starved else 1
    knobs = (
        Knob("THREADS", THREADS[:-1], threads),
        Knob("LANES", all_lanes, lanes),
        Knob("VEC", widths, vec),
        Knob("UNROLL", (2, 4, 8, 16), unroll),
        Knob("SPLIT", SPLITS[:-1], split),
    )
    return Variant(knobs, allows)


def space(stage: Stage, target: Target) -> Space:
    outer, length, inner = (stage.parameters["largest"][name] for name in ("outer", "length", "inner"))
    per_word = 2 if stage.dtype in HALVES else 1  # elements in four bytes
    if stage.parameters["rows"]:
        return Space((rows_variant(outer, length, per_word),))
    return Space((columns_variant(outer, length, inner, stage.parameters["grain"], per_word),))


FAMILY = Family(match, space, rank=30)

"""Prologues and epilogues: what a producer does to each element as it loads it, and before it stores it.

Every producer finds both here, and gets them as C++ functions of its coordinates, by way of the loop IR.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.region import FLAT, MAX_OPERATIONS
from autotune.fusion.stage import StageBuilder
from autotune.ir.graph import TRANSPOSITION, VIEW_OR_COPY, Op, Value
from autotune.ir.loops.index import SECTOR, Index, Place, flattened, unflattened
from autotune.ir.loops.layouts import permuted
from autotune.ir.loops.lazy import Lazy, Point, Shape, in_memory
from autotune.ir.loops.lowering import deep_recursion, lower
from autotune.ir.loops.passes import Access, Pass, Writer
from autotune.ir.loops.scalars import Loop, Scalar, UnfusableError, needed_for, stored_as
from autotune.ir.pointwise import FLOATS, STORAGE_TYPES, computed_type, expression
from autotune.ir.sizes import known_factor, times

COPIES = VIEW_OR_COPY | {"clone"}
Coordinates = Mapping[str, int]  # a function's indices, each with the number of dimensions that it runs over
Permutations = tuple[tuple[Shape, tuple[int, ...]], ...]  # each a view's sizes, and their order in its source's memory


@dataclass(frozen=True)
class Function:
    """The body of a C++ function of one element."""

    lines: tuple[str, ...]
    result: str
    type: str
    streamed: Mapping[str, str] = field(default_factory=dict)  # operands that the caller loads, with their types


@dataclass(frozen=True)
class Chain:
    """Operations that make each element of `result` by itself.

    An epilogue makes it from one element of `source`, the producer's result. A prologue has none, and reads memory.
    Either way, coordinates are the producer's: they run over the tensor that it makes, or over the one that it takes.
    """

    ops: Sequence[Op]  # with the views that they read through
    result: Value
    source: Value | None = None
    permutations: Permutations = ()  # on the way from the source to the result
    others: Sequence["Chain"] = ()  # an epilogue's further results, which its operations make too
    made_as: tuple[Shape, tuple[int, ...]] | None = None  # see `made_in`

    @property
    def results(self) -> list[Value]:
        return [each.result for each in (self, *self.others)]

    def function(
        self,
        stage: StageBuilder,
        coordinates: Coordinates,
        *,
        stored: bool = False,
        streams: bool = False,
        **others: Value,
    ) -> Function:
        """The chain in C++. The function gets the source as `value`, and `others` by their names.

        Floats come and go as `float`, and are rounded wherever PyTorch holds them in half precision. That is spared
        for the result if it will only be `stored` in its own tensor. A prologue's caller does the loads at `FLAT`.
        An epilogue's caller, if it `streams`, does those at the element's own place.
        """
        loop, writer = Loop(), stage.writer()

        def parameter(name: str, value: Value) -> Lazy:
            scalar = loop.scalar(name, computed_type(value.dtype))
            return Lazy(value.shape, scalar.dtype or "", lambda point: scalar).rounded(value.dtype)

        given = {
            value.name: parameter(name, value) for name, value in {"value": self.source, **others}.items() if value
        }
        last = self._element(self._lowered(given), coordinates, loop)
        last = stored_as(last, self.result.dtype) if stored else last
        scalars, own = list(needed_for([last])), self.place(coordinates) if streams else None
        at = own.offset if own else None if given else _flat(self.result)
        loads = {it: it.place.tensor for it in scalars if it.place and it.place.offset == at and not it.place.bounds}
        for scalar, tensor in loads.items():
            writer.call(scalar, writer.field(tensor))
        streamed = {writer.field(tensor): STORAGE_TYPES[tensor.dtype or ""] for tensor in loads.values()}
        lines = writer.lines(scalar for scalar in scalars if scalar not in loads)
        return Function(tuple(lines), writer.name(last), str(STORAGE_TYPES[last.dtype or ""]), streamed)

    def sweep(
        self, writer: Writer, coordinates: Coordinates, outer: str, unrounded: Collection[Op] = ()
    ) -> tuple[Pass, tuple[Access, ...]]:
        """An epilogue over packs, with its stores, and those of its loads that do not depend on the `outer` coordinate.

        It gets the source, already rounded, as `value[e]`.
        """
        assert self.source
        loop, stores = Loop(), []
        scalar = loop.scalar("float(value[e])", "float32")
        scalar.fits = frozenset([self.source.dtype or ""])
        given = {self.source.name: Lazy(self.source.shape, "float32", lambda point: scalar)}
        lowered = lower(self.ops, given, unrounded)
        for each in (self, *self.others):
            place, element = each.place(coordinates), each._element(lowered[each.result.name], coordinates, loop)
            assert place
            stores.append((place, stored_as(element, each.result.dtype)))
        sweep = writer.elementwise(stores)
        places = (each.place for each in needed_for(last for _, last in stores) if each.place)
        return sweep, tuple(load for load, at in zip(sweep.loads, places, strict=True) if outer not in at.variables)

    def scalar(self, coordinates: Coordinates, loop: Loop, source: Scalar | None = None) -> Scalar:
        """The chain's element as a scalar of the loop. An epilogue makes it from `source`."""
        given = {}
        if self.source and source:
            unrounded = Lazy(self.source.shape, "float32", lambda point: source)
            given[self.source.name] = unrounded.rounded(self.source.dtype)
        return self._element(self._lowered(given), coordinates, loop)

    def place(self, coordinates: Coordinates) -> Place | None:
        """Where an epilogue stores its element, or where a prologue of views alone finds it."""
        place = self._element(in_memory(self.result) if self.source else self._lowered({}), coordinates, Loop()).place
        return place if place and not place.bounds and place.tensor.dtype == self.result.dtype else None

    def moves_runs_of(self, length: int) -> bool:
        """Whether aligned runs of that many elements stay together, and aligned."""
        place = self.place({FLAT: len((self.source or self.result).shape)})
        step, multiples = place.along(FLAT) if place else (0, [])
        return step == 1 and all(known_factor(size) % length == 0 for size in multiples)

    def made_in(self, sizes: Shape, order: tuple[int, ...]) -> "Chain":
        """For a producer whose coordinates run over the source as it is after a reshape and a permutation."""
        return replace(self, made_as=(sizes, order), others=[each.made_in(sizes, order) for each in self.others])

    def as_source(self, lazy: Lazy) -> Lazy:
        """A tensor of the result's shape, by the producer's indices. The views after that are undone, last first."""
        for sizes, order in reversed(self.permutations):
            lazy = permuted(lazy.reshaped(sizes), order)
        if self.made_as:
            return permuted(lazy.reshaped(self.made_as[0]), self.made_as[1])
        return lazy.reshaped(self.source.shape) if self.source and lazy.shape != self.source.shape else lazy

    def _lowered(self, given: Mapping[str, Lazy]) -> Lazy:
        return lower(self.ops, given).get(self.result.name) or in_memory(self.result)

    def _element(self, lazy: Lazy, coordinates: Coordinates, loop: Loop) -> Scalar:
        """An element of a tensor of the result's shape."""
        lazy = self.as_source(lazy)
        all_sizes, indices = iter(lazy.shape), list[Index]()
        for name, rank in coordinates.items():
            shape = tuple(islice(all_sizes, rank))
            indices += unflattened(Index.variable(name, times(*shape)), shape)
        with deep_recursion():
            return lazy(Point(loop, tuple(indices)))


def prologue_of(value: Value, around: Neighbourhood, available: Sequence[Op] = ()) -> Chain:
    """The prologue that makes `value`: some of the `available` operations, and the views behind them.

    Views by themselves count only where PyTorch would have to copy: a dense one costs nothing. One that puts
    neighbours a sector apart is still copied. A producer's tiles overlap and have few loads in flight, so it would
    fetch a whole sector for each element several times, and wait for each. The copy does so once.
    """
    names, ops = {value.name}, list[Op]()
    for op in reversed(available):
        if op.result.name in names:
            names.update(operand.name for operand in op.operands)
            ops.append(op)
    if ops:
        full_sized = (each for op in ops for each in op.operands if each.shape == value.shape)
        scattered = [each for each in full_sized if _is_scattered(_place_behind_views(each, around))]
        return Chain(around.with_views(ops, scattered), value)
    place = _place_behind_views(value, around)
    spares_copy = place and place.offset != _flat(value) and not _is_scattered(place)
    return Chain(_views_behind(value, around) if spares_copy else [], value)


def epilogue_of(producer: Op, around: Neighbourhood, *, may_cast: bool = False, store_run: int = 0) -> Chain:
    """The most work after the producer that takes its elements one by one, and leaves one result.

    That has the producer's type or, if it `may_cast`, any type of float. Views on the way may change the shape.
    They may change the order too if the producer can store anywhere, in runs of `store_run` elements.
    """
    source, dtypes = producer.result, FLOATS if may_cast else {producer.result.dtype}
    made: dict[str, Permutations] = {source.name: ()}
    ops, taken, open_uses = list[Op](), 0, around.users(source)
    while open_uses and None not in open_uses and len(ops) < MAX_OPERATIONS:
        op = around.in_order(filter(None, open_uses))[0]
        permutations = permutations_after(op, made, around) if around.is_free_beside(op, producer) else None
        if permutations is None:
            break
        ops.append(op)
        made[op.result.name] = permutations
        open_uses.discard(op)
        # A view at the end is better left to its readers, unless it is one that changes nothing.
        can_end = not op.is_view or (_is_pointwise(op) and not around.is_read_through(op))
        if not open_uses and can_end and op.result.dtype in dtypes and op.result.name not in around.graph.strided:
            stored = Chain([], op.result, source, permutations)
            can_store = not permutations or can_store_in_runs(stored, store_run, may_cancel=around.graph.is_live)
            taken = len(ops) if can_store else taken
        open_uses |= around.users(op.result)
    result = ops[taken - 1].result if taken else source
    ops = around.with_head(ops[:taken], after=producer)
    return Chain(around.with_views(ops, [source]), result, source, made[result.name])


def layouts_after(producer: Op, around: Neighbourhood) -> Iterator[Chain]:
    """Ever longer epilogues that only put the producer's elements in another order. The first is empty."""
    chain, last = Chain([], producer.result, producer.result), producer
    yield chain
    while (op := around.sole_user(last)) and (op.is_view or op.name in COPIES) and not around.is_read_through(op):
        sizes = tuple(size for size in op.result.shape if size != 1)
        if (
            op.result.name in around.graph.strided
            or (order := _order_in_memory(op, last.result, sizes, around)) is None
        ):
            return
        permutations = chain.permutations + ((sizes, order),) * (list(order) != sorted(order))
        chain, last = Chain([*chain.ops, op], op.result, producer.result, permutations), op
        yield chain


def values_of(op: Op, around: Neighbourhood) -> Op | None:
    """The operation, or the one that picks the values from its (values, indices). None if the indices are used."""
    if op.result.dtype:
        return op
    wanted = [pick for pick in around.users(op.result) if pick is None or around.users(pick.result)]
    pick = wanted[0] if len(wanted) == 1 else None
    return pick if pick and pick.name == "getitem" and pick.arguments["1"] == 0 else None


def _views_behind(value: Value, around: Neighbourhood) -> list[Op]:
    view = around.producer(value)
    return around.with_views([view]) if view and around.is_transparent(view) else []


def _place_behind_views(value: Value, around: Neighbourhood) -> Place | None:
    """Where a view's element `FLAT` lies in the tensor behind it. None for any other value."""
    views = _views_behind(value, around) if value.dtype in STORAGE_TYPES else []
    return Chain(views, value).place({FLAT: len(value.shape)}) if views else None


def _is_scattered(place: Place | None) -> bool:
    return place is not None and place.distance(FLAT) == SECTOR


def can_store_in_runs(epilogue: Chain, run: int, *, may_cancel: bool) -> bool:
    assert epilogue.source
    with contextlib.suppress(UnfusableError):  # the index of many permutations grows too long
        if run or not may_cancel:
            return bool(run) and epilogue.moves_runs_of(run)
        place = epilogue.place({FLAT: len(epilogue.source.shape)})
        return bool(place and place.offset == _flat(epilogue.source) and epilogue.result.is_contiguous)
    return False


def _is_pointwise(op: Op) -> bool:
    return bool(expression(op)) or op.name in ("alias", "detach")


def permutations_after(op: Op, made: Mapping[str, Permutations], around: Neighbourhood) -> Permutations | None:
    """The result's permutations, or None unless each of its elements comes from one of the producer's."""
    operands = [value for value in op.operands if value.name in made]
    before, *others = {made[value.name] for value in operands}
    # In a problem, the product before a BatchNorm has to serve both modes.
    is_fixed_norm = around.graph.is_live and op.name == "batch_norm" and not op.arguments["training"]
    if _is_pointwise(op) or ((op.name in ("triu", "tril") or is_fixed_norm) and around.can_join(op, op)):
        return before if not others and all(value.shape == op.result.shape for value in operands) else None
    sizes = tuple(size for size in op.result.shape if size != 1)
    order = _order_in_memory(op, operands[0], sizes, around) if len(operands) == 1 and around.can_join(op, op) else None
    if order is None or op.name == TRANSPOSITION:
        return None
    return before if list(order) == sorted(order) else (*before, (sizes, order))


def _order_in_memory(view: Op, source: Value, sizes: Shape, around: Neighbourhood) -> tuple[int, ...] | None:
    """The view's `sizes` by falling stride, if it shows every element of its source exactly once."""
    lazy, place = around.lowered(view), None
    indices = tuple(Index.variable(str(dim), size) for dim, size in enumerate(sizes))
    with contextlib.suppress(UnfusableError):
        if isinstance(lazy, Lazy) and not lazy.checks and times(*sizes) == times(*source.shape):
            place = lazy.reshaped(sizes)(Point(Loop(), indices)).place
    if place is None or place.tensor != source or place.bounds or view.result.dtype != source.dtype:
        return None
    by_stride, order = {place.offset.along(str(dim))[0]: dim for dim in range(len(sizes))}, list[int]()
    while (dim := by_stride.pop(times(*(sizes[dim] for dim in order)), None)) is not None:
        order.insert(0, dim)
    dense = flattened(tuple(indices[dim] for dim in order), tuple(sizes[dim] for dim in order))
    return tuple(order) if len(order) == len(sizes) and place.offset == dense else None


def _flat(value: Value) -> Index:
    return Index.variable(FLAT, times(*value.shape))

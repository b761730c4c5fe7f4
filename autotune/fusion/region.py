"""Growing a stage around one operation, for as long as all of it fits one loop."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from autotune.fusion.neighbourhood import Neighbourhood
from autotune.ir.graph import TRANSPOSITION, Op, Value
from autotune.ir.loops.columns import column_sums, is_of_columns, require_columns_last, require_runs_last
from autotune.ir.loops.index import SECTOR, Bound, Index, Place, flattened, unflattened
from autotune.ir.loops.lazy import Indices, Lazy, Point, Rows
from autotune.ir.loops.lowering import deep_recursion, lower
from autotune.ir.loops.passes import Store
from autotune.ir.loops.scalars import (
    ROW,
    RUN,
    RUN_SUM,
    STEP,
    Loop,
    UnfusableError,
    keep_infinite_means,
    needed_for,
    stored_as,
)
from autotune.ir.pointwise import HALVES
from autotune.ir.sizes import Size, times

FLAT = "i"  # the variable of a loop without statistics
MAX_OPERATIONS, MAX_ACCESSES, MAX_PASSES = 1000, 64, 16
LARGE = 24  # operations, from which a region takes its neighbours in batches
LARGE_PRODUCT = 1 << 23  # elements
MAX_SIBLINGS = 16  # readers of one operand that are asked whether they are statistics of the same rows
# Every attempt lowers the whole region. So that planning is linear, a region stops growing once its attempts have
# handled a fixed number of operations and scalars, and some more for each operation that it has.
FIXED_EFFORT, EFFORT_PER_OPERATION = 2000, 4


@dataclass(frozen=True)
class Region:
    members: frozenset[Op]
    ops: list[Op]  # the members, and the views through which they read
    outputs: list[Value]
    stores: list[Store]
    rows: Rows | None
    sums_columns: bool = False  # whether it may

    @cached_property
    def places(self) -> list[Place]:
        """The places that each turn of the innermost loop touches, loads first."""
        loads = [scalar.place for scalar in needed_for(scalar for _, scalar in self.stores) if scalar.place]
        places = [*loads, *(place for place, _ in self.stores)]
        return [place for place in places if self.rows is None or STEP in place.variables]

    @property
    def has_halves(self) -> bool:
        return any(place.tensor.dtype in HALVES for place in self.places)

    @property
    def sums_runs(self) -> bool:
        return any(scalar.code == RUN_SUM for _, scalar in self.stores)

    @cached_property
    def lane(self) -> str:
        """The variable along which neighbouring threads should lie."""
        if self.rows is None or self.sums_columns or times(*self.rows.across) == 1:
            return STEP if self.rows else FLAT
        written = [place for place, _ in self.stores if place in self.places]
        wide = [place for place in (*self.places, *written) if ROW in place.variables]
        return min((STEP, ROW), key=lambda lane: sum(place.distance(lane) for place in wide))

    @cached_property
    def scattered(self) -> list[Place]:
        return [place for place in self.places if place.distance(self.lane) == SECTOR]

    @property
    def scattered_stores(self) -> int:
        return sum(place in self.scattered for place, _ in self.stores)


def grow(seed: Op, around: Neighbourhood, *, with_statistics: bool, sums_columns: bool = False) -> Region | None:
    """The region around a seed. A neighbour joins if the loop can compute it, unless that scatters its accesses."""
    first = around.first_result(seed)
    if first is None or around.is_transparent(seed) or bool(first.rows) != with_statistics:
        return None
    grower = _Grower(around, first.rows, times(*first.shape), sums_columns)
    with deep_recursion():
        # Most pointwise work comes in at one go, which spares a long chain its many attempts.
        region = grower.attempt([seed])
        region = region and grower.better(region, around.with_head([seed], 2 * LARGE))
        while region and (grown := grower.step(grower.leap(region))) is not region:
            region = grown
    if region:
        keep_infinite_means([scalar for _, scalar in region.stores])
    return region


def _rows_of(op: Op, around: Neighbourhood) -> Rows | None:
    return first.rows if (first := around.first_result(op)) else None


@dataclass
class _Grower:
    around: Neighbourhood
    rows: Rows | None
    count: Size  # of a loop without rows
    sums_columns: bool = False
    effort: int = 0

    def leap(self, region: Region) -> Region:
        """Takes as many of a large region's nearest operations as fit, by doubling and then bisection."""
        count, has_failed = len(region.members) * (len(region.members) >= LARGE), False
        while count > len(region.members) // 8:
            grown = self.better(region, itertools.islice(self._nearest(region), count))
            has_failed |= grown is region
            region, count = grown, count // 2 if has_failed else count * 2
        return region

    def step(self, region: Region) -> Region:
        """Tries each neighbour by itself."""
        for op in self.around.in_order(self._neighbours(region)):
            region = self.better(region, [op])
        for output in region.outputs:
            # A permutation that the caller gets may be cheaper to write than what it permutes.
            for views in self.around.view_chains(output):
                if self.around.graph.is_live and not views[-1].result.is_contiguous:  # it would be copied back
                    continue
                adopted = self.attempt([*region.members, *views])
                region = adopted if adopted and len(adopted.scattered) < len(region.scattered) else region
        return region

    def better(self, region: Region, joining: Iterable[Op]) -> Region:
        new = [op for op in joining if op not in region.members and not self.around.is_transparent(op)]
        has_time = self.effort < FIXED_EFFORT + EFFORT_PER_OPERATION * len(region.ops)
        grown = self.attempt([*region.members, *new]) if new and has_time else None
        if grown is None or grown.scattered_stores > region.scattered_stores:
            return region
        # Pointwise work would read just as raggedly in a stage of its own; a statistic would choose its own order.
        has_statistics = any(map(self.around.has_statistics, grown.members - region.members))
        return region if has_statistics and len(grown.scattered) > len(region.scattered) else grown

    def attempt(self, wanted: Sequence[Op]) -> Region | None:
        height = times(*self.rows.across) if self.rows and self.sums_columns else None
        sums_runs = self.around.graph.is_backward and not self.sums_columns
        loop = Loop(times(*self.rows.along) if self.rows else None, height, sums_runs=sums_runs)
        try:
            region = self._fit(self._closed(wanted), loop)
        except (UnfusableError, RecursionError):  # Python 3.12 has a fixed limit for calls through C
            return None
        finally:
            self.effort += max(len(wanted), len(loop))
        has_few_passes = all(scalar.phase <= MAX_PASSES for _, scalar in region.stores)
        if region.sums_runs and (region.lane != STEP or region.scattered):
            return None
        return region if has_few_passes and len(region.places) <= MAX_ACCESSES else None

    def _neighbours(self, region: Region) -> Iterator[Op]:
        around = self.around
        for op in region.ops:
            yield from around.readers(op.result) if op in region.members else ()
            for value in op.operands:
                yield from filter(None, [around.producer(value)])
                if self.rows and value.name not in around.graph.state:  # another statistic of the same data
                    yield from filter(around.has_statistics, itertools.islice(around.readers(value), MAX_SIBLINGS))
                if around.graph.is_backward and not self.rows and times(*value.shape) == self.count:
                    yield from itertools.islice(around.readers(value), MAX_SIBLINGS)  # as a product's two gradients
                if self.sums_columns and self.rows and times(*value.shape) == times(*self.rows.shape):
                    for product in itertools.islice(around.readers(value), MAX_SIBLINGS):  # as a weight's gradient has
                        if product.name == "mul":
                            yield from filter(around.has_statistics, around.readers(product.result))

    def _nearest(self, region: Region) -> Iterator[Op]:
        """The operations that a loop could compute, by their distance from the region."""
        around, seen, queue = self.around, set(region.ops), list(region.ops)
        for op in queue:
            readers = () if around.is_transparent(op) else around.readers(op.result)
            for other in (*filter(None, map(around.producer, op.operands)), *readers):
                if other not in seen and around.can_join(other, region.ops[-1]):
                    seen.add(other)
                    queue.append(other)
                    yield other

    def _closed(self, wanted: Sequence[Op]) -> frozenset[Op]:
        """The wanted operations, with all that needs a result before the last of them, which is where a stage runs."""
        around, members, readers, joining, end = self.around, set[Op](), set[Op](), set(wanted), 0
        limit = min(MAX_OPERATIONS, 2 * (len(wanted) + LARGE))  # or one neighbour could bring the whole graph along
        while joining:
            joining = {each for op in joining for each in around.inseparable(op)}
            members |= joining
            if len(members) > limit or not all(around.can_join(op, wanted[0]) for op in joining):
                raise UnfusableError
            end = max(end, *map(around.position, joining))
            readers = readers.union(*(around.readers(op.result) for op in joining)) - members
            joining = {reader for reader in readers if around.position(reader) < end}
        transposes = self.rows and any(op.name == TRANSPOSITION for op in members)
        if transposes or (around.graph.is_live and self._holds_large_products(members)):
            raise UnfusableError
        return frozenset(members)

    def _holds_large_products(self, members: set[Op]) -> bool:
        """Whether what reduces a row would wait for a later large product, as one chunk of logits for the next."""
        around = self.around
        operands = {value for op in around.with_views(members) for value in op.operands if value.shape}
        large = (it for it in operands if around.graph.largest(times(*it.shape)) >= LARGE_PRODUCT)
        made_at = [around.position(op) for op in map(around.producer, large) if op and op in around.claimed]
        earlier = (op for op in members if len(made_at) > 1 and around.position(op) < max(made_at))
        return any(op.name == "gather" or (self.rows and self.rows == _rows_of(op, around)) for op in earlier)

    def _fit(self, members: frozenset[Op], loop: Loop) -> Region:
        around = self.around
        ops = around.with_views(members)
        made = [op.result for op in ops if op in members]
        outputs = [value for value in made if around.is_needed_outside(value, members)]
        if not outputs or any(value.dtype is None for value in outputs):
            raise UnfusableError
        lowered = lower(ops)
        stores = [self._store(value, lowered[value.name], loop) for value in outputs]
        updates = {buffer: new for op in members for buffer, new in getattr(lowered[op.result.name], "updates", ())}
        for buffer in sorted(updates, key=str):
            if buffer is None or not around.has_one_user(buffer) or not self.rows:
                raise UnfusableError
            stores.append(self._update(buffer, updates[buffer], loop, Index.variable(ROW, times(*self.rows.across))))
        if self.sums_columns:
            require_columns_last(stores)
        elif loop.sums_runs and self.rows:
            require_runs_last(stores, loop, times(*self.rows.across))
        if self.rows and all(scalar.phase == 0 for _, scalar in stores) and not column_sums(stores):
            raise UnfusableError
        results = [scalar for _, scalar in stores]
        checks = [check for op in members for check in getattr(lowered[op.result.name], "checks", ())]
        # A bad index fails also where its result is sliced away, and does so before it reaches a buffer.
        if checks and (updates or not all(check.is_complete(set(needed_for(results))) for check in checks)):
            raise UnfusableError
        return Region(members, ops, outputs, stores, self.rows, self.sums_columns)

    def _store(self, value: Value, lazy: Lazy, loop: Loop) -> Store:
        """An output's store: of the ways to spread it over the loop, the first that writes it in order."""
        found: list[Store] = []
        for indices in self._coverings(lazy.shape, loop):
            with contextlib.suppress(UnfusableError):
                scalar = stored_as(lazy(Point(loop, indices)), value.dtype)
                store = Place(value, flattened(indices, lazy.shape)), scalar
                if self.sums_columns and is_of_columns(store) and not column_sums([store]):
                    continue
                found.append(store)
                if not self.rows or not Region(frozenset(), [], [], [store], self.rows, self.sums_columns).scattered:
                    return found[-1]
        if not found:
            raise UnfusableError
        return found[0]

    def _coverings(self, shape: tuple[Size, ...], loop: Loop) -> Iterator[Indices]:
        """Indices that meet each element of the shape exactly once."""
        if self.rows is None or loop.step is None:
            if times(*shape) == self.count:
                yield unflattened(Index.variable(FLAT, self.count), shape)
            return
        row = Index.variable(ROW, times(*self.rows.across))
        if self.sums_columns and times(*shape) == loop.length:
            yield unflattened(loop.step, shape)
        if times(*shape) == times(*self.rows.across):
            yield unflattened(row, shape)
        elif loop.sums_runs and isinstance(loop.length, int) and times(*shape, RUN) == times(*self.rows.shape):
            runs = loop.length // RUN
            yield unflattened(row * runs + loop.step.divided(RUN, runs)[0], shape)
        elif times(*shape) == times(*self.rows.shape):
            dims = list(
                zip(self.rows.indices(unflattened(row, self.rows.across), loop.step), self.rows.shape, strict=True)
            )
            orders = itertools.islice(itertools.permutations(dims), 120)
            for position, order in enumerate(orders):
                indices, sizes = zip(*order, strict=True)
                if position == 0 or sizes == shape:
                    yield unflattened(flattened(indices, sizes), shape)

    def _update(self, buffer: Value, lazy: Lazy, loop: Loop, row: Index) -> Store:
        if lazy.shape:
            return self._store(buffer, lazy, loop)
        return Place(buffer, Index(), (Bound(row, 1),)), lazy(Point(loop, ()))

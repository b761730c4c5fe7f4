"""Which operations can join a stage."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import accumulate

from autotune.ir.graph import VIEW_OR_COPY, Graph, Op, Value, counts_a_batch, values_in
from autotune.ir.loops.lazy import Lazy
from autotune.ir.loops.lowering import lowered_alone
from autotune.ir.loops.statistics import Tracking, counter_of
from autotune.ir.pointwise import expression


class Neighbourhood:
    """A graph as families see it while it is being covered."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.claimed: set[Op] = set()
        self.lowered = cache(lowered_alone)
        self._in_stages: set[Op] = set()
        self._runs_at: dict[Op, int] = {}
        self._position = {op: position for position, op in enumerate(graph.ops)}
        self._producer = {op.result.name: op for op in graph.ops}
        self._users: dict[str, list[Op | None]] = defaultdict(list)  # None stands for the caller
        for value in values_in(graph.outputs):
            self._users[value.name].append(None)
        for op in graph.ops:
            for name in dict.fromkeys(value.name for value in op.operands):
                self._users[name].append(op)
        # Fusing moves an operation later, and it must not move past a write to what it reads.
        writes = (int(op.mutates and not self._only_counts(op)) for op in graph.ops)
        self._epoch = dict(zip(graph.ops, accumulate(writes), strict=True))

    def in_order(self, ops: Iterable[Op]) -> list[Op]:
        return sorted(set(ops), key=self._position.__getitem__)

    def claim(self, ops: Sequence[Op], outputs: Collection[Value], recomputed: Collection[Op] = ()) -> None:
        """Gives operations to a stage. Those that it recomputes stay free, as do views that it only reads through."""
        taken = [op for op in ops if op.result in outputs or not (self.is_transparent(op) or op in recomputed)]
        self.claimed.update(taken)
        self._in_stages.update(ops)
        self._runs_at |= dict.fromkeys(taken, self._position[ops[-1]])
        if recomputed:
            self._read_past(recomputed, ops, set(taken))

    def _read_past(self, recomputed: Collection[Op], ops: Sequence[Op], taken: set[Op]) -> None:
        """The stage stops being a user of what it recomputes, and becomes one of all that it takes from outside.

        So the last stage to recompute an operation finds that nothing else needs it.
        """
        made, private = {op.result.name for op in ops}, set[str]()
        for op in ops:
            if op in recomputed or (op not in taken and op.operands[0].name in private):
                private.add(op.result.name)
                self._users[op.result.name] = [user for user in self._users[op.result.name] if user not in taken]
        for name in {value.name for op in ops for value in op.operands} - made:
            self._users[name].append(ops[-1])

    def needed_elsewhere(self, ops: Sequence[Op], inputs: Iterable[Value], outputs: Collection[Value]) -> list[Op]:
        """Those of a stage's operations, views and its outputs aside, whose results must also be in memory."""
        own, shared, viewed = set(ops), list[Op](), set[str]()
        for value in inputs:
            while (view := self.producer(value)) and view.is_view:
                value = view.operands[0]
            viewed.add(value.name)
        for op in reversed([op for op in ops if op.result not in outputs]):
            if self.is_transparent(op):
                own.remove(op)
            elif op.result.name in viewed or self.is_needed_outside(op.result, own):
                own.remove(op)
                shared.append(op)
        return shared[::-1]

    @contextmanager
    def leaving_out(self, ops: set[Op]) -> Iterator[None]:
        """Free operations count as claimed for a while."""
        self.claimed |= ops
        try:
            yield
        finally:
            self.claimed -= ops

    def position(self, op: Op) -> int:
        return self._runs_at.get(op, self._position[op])

    def producer(self, value: Value) -> Op | None:
        return self._producer.get(value.name)

    def users(self, value: Value) -> set[Op | None]:
        """The operations that take the value, and None if the caller gets it."""
        return set(self._users[value.name])

    def has_one_user(self, value: Value) -> bool:
        return len(self._users[value.name]) == 1

    def is_transparent(self, op: Op) -> bool:
        """Whether the operation is a view whose source a loop can read in its place."""
        return op.is_view and op not in self.claimed and self._can_compute(op) and not self._shows_memory_order(op)

    def first_result(self, op: Op) -> Lazy | None:
        """The operation's result, or the first of several, if a loop can compute it."""
        lowered = self.lowered(op)
        return lowered if isinstance(lowered, Lazy | None) else lowered(0)

    def has_statistics(self, op: Op) -> bool:
        first = self.first_result(op)
        return bool(first and first.rows)

    def readers(self, value: Value) -> Iterator[Op]:
        """The value's users, seen through views."""
        for user in filter(None, self._users[value.name]):
            yield from self.readers(user.result) if self.is_transparent(user) else [user]

    def is_needed_outside(self, value: Value, ops: Collection[Op]) -> bool:
        outside = (user for user in self._users[value.name] if user not in ops)
        return any(
            not (user and self.is_transparent(user)) or self.is_needed_outside(user.result, ops) for user in outside
        )

    def is_read_through(self, view: Op) -> bool:
        """Whether a stage reads the view's source in its place. No other stage can then end with the view."""
        return view in self._in_stages

    def with_views(self, ops: Iterable[Op], taken_whole: Collection[Value] = ()) -> list[Op]:
        """`ops`, and the views through which they read any operand that is not `taken_whole`."""
        found = set(unvisited := list(ops))
        while unvisited:
            for value in unvisited.pop().operands:
                view = self.producer(value)
                if view and view not in found and value not in taken_whole and self.is_transparent(view):
                    found.add(view)
                    unvisited.append(view)
        return self.in_order(found)

    def view_chains(self, value: Value) -> Iterator[list[Op]]:
        """Ever longer runs of views, each the only user of the one before. None that a stage reads through."""
        chain: list[Op] = []
        while self.has_one_user(value) and (view := self._users[value.name][0]):
            if not self.is_transparent(view) or self.is_read_through(view):
                return
            chain, value = [*chain, view], view.result
            yield chain

    def inseparable(self, op: Op) -> list[Op]:
        """The operation with those that pick out its results, count its batches, or put it in memory order."""
        if (pair := self._with_its_memory_order(op)) and pair[0].name != "getitem":
            return pair
        op = pair[0] if pair else op
        source = self.producer(op.operands[0]) if op.name == "getitem" else op
        if source is None or source.result.dtype or source.is_view:
            return [op, *self.counting_for(op)]
        picks = filter(None, self._users[source.result.name])
        return [source, *(each for pick in picks for each in self._with_its_memory_order(pick) or [pick])]

    def counting_for(self, norm: Op) -> list[Op]:
        """A BatchNorm's `num_batches_tracked += 1`, if it has one and nothing else uses the count."""
        counter = counter_of(norm)
        users = self._users[counter.name] if counter and Tracking.of(norm.arguments.get).measures else []
        counting = [op for op in users if op and op not in self.claimed and self._only_counts(op)]
        return [op for op in counting if self._position[op] < self._position[norm]]

    def counter_for(self, norm: Op) -> Value | None:
        """The count that a BatchNorm's kernel keeps. It takes it in eval too, so that one kernel serves both modes."""
        counter = counter_of(norm)
        if counter and Tracking.of(norm.arguments.get).measures:
            return counter if self.counting_for(norm) else None
        return counter if counter and counter.name in self.graph.state else None

    def can_join(self, op: Op, other: Op) -> bool:
        return self.is_free_beside(op, other) and self._can_compute(op)

    def sole_user(self, op: Op) -> Op | None:
        users = self._users[op.result.name]
        user = users[0] if len(users) == 1 else None
        return user if user and self.is_free_beside(user, op) else None

    def with_head(self, ops: Sequence[Op], limit: float = math.inf, after: Op | None = None) -> list[Op]:
        """`ops`, and the pointwise work before them that nothing else needs, but for the producer they come `after`."""
        region, unvisited = set(ops), list(ops)
        while unvisited and len(region) < limit:
            user = unvisited.pop()
            for value in user.operands:
                op = self._producer.get(value.name)
                # PReLU's weight runs along the channels, not along the last dimension.
                if (
                    op is None
                    or op is after
                    or op in region
                    or (user.name == "prelu" and value == user.arguments["weight"])
                ):
                    continue
                is_pointwise = expression(op) or op.name == "alias"
                if self.is_free_beside(op, user) and is_pointwise and region.issuperset(self._users[value.name]):
                    region.add(op)
                    unvisited.append(op)
        return self.in_order(region)

    def _only_counts(self, op: Op) -> bool:
        return counts_a_batch(op) and self.has_one_user(op.operands[0]) and not self._users[op.result.name]

    def _can_compute(self, op: Op) -> bool:
        if op.mutates:
            return self._only_counts(op)
        if op.name in VIEW_OR_COPY and op.result.name in self.graph.strided:  # only the call will show which it is
            return False
        if self._shows_memory_order(op):
            return bool(self._with_its_memory_order(op))
        source = self.producer(op.operands[0]) if op.name == "getitem" else None
        return not isinstance(self.lowered(source), Lazy | None) if source else self.lowered(op) is not None

    def _shows_memory_order(self, op: Op) -> bool:
        """Whether it is the contiguous view of a tensor that is not. Kernels take that view, to spare a copy."""
        if not (self.graph.is_live and op.name == "permute" and op.result.is_contiguous):
            return False
        maker = self.producer(source := op.operands[0])
        return not source.is_contiguous and not (maker and maker.is_view)

    def _with_its_memory_order(self, op: Op) -> list[Op]:
        """An operation that a loop computes, and the contiguous view that is its only user, if this is one of them."""
        if not self.graph.is_live:
            return []
        maker = self.producer(op.operands[0]) if self._shows_memory_order(op) else op
        view = maker and self.sole_user(maker)
        if not (maker and view and self._shows_memory_order(view)):
            return []
        is_computed = self._can_compute(maker) if maker.name == "getitem" else isinstance(self.lowered(maker), Lazy)
        return [maker, view] if is_computed else []

    def is_free_beside(self, op: Op, other: Op) -> bool:
        return op not in self.claimed and self._epoch[op] == self._epoch[other]

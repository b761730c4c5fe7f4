"""The last linear layer with its cross-entropy, in chunks of the vocabulary, where the model returns no logits.

The forward keeps a few numbers a row of each chunk, and merges them. The backward computes each chunk again, with
its gradient as the product's epilogue, and hands it to the two products that follow. That is a fourth product, but it
takes any gradient of each row's loss, rounds where eager does, and needs no float32 copy of the weight's gradient.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from autotune.ir.chunks import (
    RESHAPES,
    Builder,
    Chunk,
    Dims,
    compute_from_inputs,
    is_elementwise,
    is_one_hot_scatter,
    operands_along,
    shape,
)
from autotune.ir.fakes import aten
from autotune.ir.nodes import after_tangents, arguments_of, following, name_of

LEAST_BYTES, CHUNK_BYTES = 128 << 20, 512 << 20
FEWEST_CHUNKS, MOST_CHUNKS = 4, 8  # each has its own kernels
TILE = 64  # columns, of which a chunk has a whole number
_SUM, _LARGEST, _LOG_SUM = aten.sum.dim_IntList, aten.amax.default, aten.logsumexp.default
_COPIES = ("to_copy", "alias", "detach", "clone", "expand")

Part = Callable[[Chunk], fx.Node]


class _UnsupportedError(Exception):
    """Something needs all the logits at once."""


def chunk_logits(graph: fx.Graph) -> None:
    for product in [node for node in graph.nodes if name_of(node) in ("mm", "addmm")]:
        if not product._erased and (bounds := _bounds(product)):
            with contextlib.suppress(_UnsupportedError):
                _Logits(product, bounds).rewrite()
            graph.eliminate_dead_code()


def _bounds(product: Any) -> list[int]:
    """Where the chunks start and end. An odd vocabulary has a narrow last one, so that all others' rows are aligned."""
    fake, depth = product.meta["val"], shape(product.args[-1])[0]
    rows, classes = (size if isinstance(size, int) else size.node.hint or 0 for size in fake.shape)
    size = rows * classes * fake.element_size()
    is_fixed = isinstance(fake.shape[1], int) and isinstance(depth, int)
    if not is_fixed or size < LEAST_BYTES or classes < max(2 * depth, 2 * TILE * FEWEST_CHUNKS):
        return []
    aligned = classes if classes % 8 == 0 else (classes // TILE - 1) * TILE
    count = min(max(-(-size // CHUNK_BYTES), FEWEST_CHUNKS), MOST_CHUNKS)
    return sorted({*range(0, aligned, -(-aligned // (count * TILE)) * TILE), aligned, classes})


class _Logits:
    """All that a product's result becomes, for as long as it has a dimension of classes, and the nodes that end it."""

    def __init__(self, product: fx.Node, bounds: Sequence[int]) -> None:
        self._graph, self._call, self._classes = product.graph, Builder(product), bounds[-1]
        self._chunks = [Chunk(product, *ends) for ends in itertools.pairwise(bounds)]
        self._dims, self._ends = _spread_of(product)
        self._late = following(self._ends)  # these need a statistic of the whole row
        self._places: list[fx.Node] = []  # before which each chunk's work goes

    def rewrite(self) -> None:
        backward = after_tangents(self._graph)
        statistics, gradients = ([end for end in self._ends if (end in backward) == it] for it in (False, True))
        is_loss = any(end.target in (_LARGEST, _LOG_SUM) for end in statistics)
        if not is_loss or not following(gradients).isdisjoint(it for end in gradients for it in end.all_input_nodes):
            raise _UnsupportedError
        replaced = self._in_turn(statistics, self._statistic) | self._in_turn(gradients, self._gradient)
        for node in [node for node in self._graph.nodes if node.target is _SUM and node not in self._ends]:
            if any(user in self._dims for user in node.users) and (dim := self._summed_classes(node)) is not None:
                with contextlib.suppress(_UnsupportedError), self._graph.inserting_before(node):
                    replaced[node] = self._like(
                        node, self._total(node.args[0], dim), dim
                    )  # of the labels' one-hot rows
        for old, new in replaced.items():
            old.replace_all_uses_with(new)
        for joined in (replaced[end] for end in gradients if replaced[end].target is aten.cat.default):
            _put_off(joined)

    def _in_turn(self, ends: Sequence[fx.Node], merged: Callable[[Any], fx.Node]) -> dict[fx.Node, fx.Node]:
        """What replaces each end. All their work on one chunk comes before any on the next."""
        if not ends:
            return {}
        waiting, after = following(ends), ends[-1].next
        for node in list(itertools.takewhile(lambda node: node is not after, self._graph.nodes)):
            if node in waiting:
                after.prepend(node)
        with self._graph.inserting_before(ends[0]):  # nothing reads these, so they go as dead code
            self._places = [self._graph.call_function(tuple) for _ in range(len(self._chunks) + 1)]
        replaced = {}
        for end in ends:
            with self._graph.inserting_before(end):
                replaced[end] = merged(end)
        return replaced

    def _parts(self, part: Part) -> list[fx.Node]:
        parts = []
        for chunk, place in zip(self._chunks, self._places[1:], strict=True):
            with self._graph.inserting_before(place):
                parts.append(part(chunk))
        return parts

    def _side_by_side(self, part: Part, dim: int) -> fx.Node:
        return self._call(aten.cat.default, self._parts(part), dim)

    def _statistic(self, end: Any) -> fx.Node:
        source = end.args[0]
        dim = self._dims.get(source, -1)
        if end.target is aten.gather.default and end.args[1] % len(shape(end)) == dim:
            row = [1 if at == dim else size for at, size in enumerate(shape(source))]
            if str(list(shape(end))) == str(row) and end.args[2] not in self._late:
                return self._picked(source, dim, end.args[2])
        elif end.target is _SUM and self._summed_classes(end) is not None:
            return self._like(end, self._total(source, dim), dim)
        elif end.target in (_LARGEST, _LOG_SUM) and _reduced(end) == [dim] and source not in self._late:
            parts = self._side_by_side(
                lambda chunk: self._call(end.target, self._wide(chunk.of(source, dim)), [dim], True), dim
            )
            return self._like(end, self._call(end.target, parts, [dim], True), dim)
        elif end.target is aten.argmax.default and _reduced(end) == [dim] and source not in self._late:
            return self._like(end, self._first_largest(source, dim), dim)
        raise _UnsupportedError

    def _first_largest(self, scores: fx.Node, dim: int) -> fx.Node:
        """The predicted class, from which a step may count its hits."""
        call = self._call

        def within(chunk: Chunk) -> fx.Node:
            return call(aten.add.Tensor, call(aten.argmax.default, chunk.of(scores, dim), dim, True), chunk.start)

        tops = self._side_by_side(lambda chunk: call(_LARGEST, self._wide(chunk.of(scores, dim)), [dim], True), dim)
        return call(
            aten.gather.default, self._side_by_side(within, dim), dim, call(aten.argmax.default, tops, dim, True)
        )

    def _gradient(self, end: Any) -> fx.Node:
        call, (left, *others) = self._call, end.args
        if end.target is _SUM and (dim := self._dims[left]) not in _reduced(end):  # the bias's
            kept = dim if arguments_of(end)["keepdim"] else dim - sum(each < dim for each in _reduced(end))
            return self._side_by_side(lambda chunk: call(_SUM, chunk.of(left, dim), *others, **end.kwargs), kept)
        if end.target is not aten.mm.default or (left in self._dims) == ((right := others[0]) in self._dims):
            raise _UnsupportedError
        if self._dims.get(left) == 0:
            return self._side_by_side(lambda chunk: call(end.target, chunk.of(left, 0), right), 0)
        if self._dims.get(right) == 1:
            return self._side_by_side(lambda chunk: call(end.target, left, chunk.of(right, 1)), 1)
        parts = self._parts(lambda chunk: call(end.target, chunk.of(left, 1), chunk.of(right, 0)))
        return self._cast(functools.reduce(functools.partial(call, aten.add.Tensor), map(self._wide, parts)), end)

    def _total(self, node: Any, dim: int) -> fx.Node:
        """The sum of each row, in float32."""
        call, name = self._call, name_of(node)
        if node in self._dims and node not in self._late:
            sums = self._side_by_side(lambda chunk: call(_SUM, self._wide(chunk.of(node, dim)), [dim], True), dim)
            return call(_SUM, sums, [dim], True)
        if is_one_hot_scatter(node, dim):
            return self._wide(node.args[3])
        if name in RESHAPES and (source := operands_along(node, dim)):
            return self._one_a_row(self._total(*source.popitem()), node, dim)
        dims = operands_along(node, dim) if node.op == "call_function" and is_elementwise(node) else None
        if dims is None or not node.meta["val"].is_floating_point():
            raise _UnsupportedError

        def total(operand: Any) -> fx.Node:
            if not isinstance(operand, fx.Node) or not torch.is_tensor(operand.meta["val"]):
                raise _UnsupportedError
            if operand in dims:
                return self._total(operand, dims[operand])
            return call(aten.mul.Tensor, self._wide(operand), self._classes)

        if name in _COPIES:
            return total(node.args[0])
        if name in ("add", "sub"):
            return call(node.target, *map(total, node.args[:2]), *node.args[2:], **node.kwargs)
        if name == "exp" and node.args[0].target is aten.sub.Tensor and not node.args[0].kwargs:
            scores, centre = node.args[0].args
            is_shifted = operands_along(node.args[0], dim) == {scores: dim} and scores is not centre
            if is_shifted and scores in self._dims and scores not in self._late:
                return self._exponentials(scores, centre, dim)
        if (
            node.target is aten.where.self
            and list(dims) == [node.args[0]]
            and (label := self._label_of(node.args[0], *dims.values()))
        ):
            is_class = call(
                aten.bitwise_and.Tensor, call(aten.ge.Scalar, label, 0), call(aten.lt.Scalar, label, self._classes)
            )
            hot, cold = map(self._wide, node.args[1:])
            others = call(aten.mul.Tensor, cold, self._classes - 1)
            return call(aten.add.Tensor, call(node.target, is_class, hot, cold), others)
        raise _UnsupportedError

    def _exponentials(self, scores: fx.Node, centre: Any, dim: int) -> fx.Node:
        """Each chunk's are summed around its own largest score. A chunk that is wholly masked adds nothing."""
        call = self._call

        def largest(chunk: Chunk) -> fx.Node:  # the partitioner merges its repeats
            return call(_LARGEST, self._wide(chunk.of(scores, dim)), [dim], True)

        def summed(chunk: Chunk) -> fx.Node:
            shifted = call(aten.sub.Tensor, self._wide(chunk.of(scores, dim)), largest(chunk))
            return call(_SUM, call(aten.exp.default, shifted), [dim], True)

        tops, sums = self._side_by_side(largest, dim), self._side_by_side(summed, dim)
        terms = call(aten.mul.Tensor, sums, call(aten.exp.default, call(aten.sub.Tensor, tops, centre)))
        return call(_SUM, call(aten.masked_fill.Scalar, terms, call(aten.eq.Scalar, tops, -torch.inf), 0), [dim], True)

    def _picked(self, node: Any, dim: int, label: fx.Node) -> fx.Node:
        """Each row's element at its label. What needs the row's statistics is done to that element alone."""
        call, before_all = self._call, functools.partial(self._graph.inserting_before, self._places[0])
        if node not in self._dims:
            if shape(node).numel() != self._classes:
                raise _UnsupportedError
            return call(aten.index.Tensor, call(aten.squeeze.default, node), [label])  # a class's weight
        if node not in self._late:
            with before_all():
                number, columns = self._located(label, dim)

            def pick(chunk: Chunk) -> fx.Node:
                at = self._chunks.index(chunk)
                return call(
                    aten.gather.default, chunk.of(node, dim), dim, call(aten.slice.Tensor, columns, dim, at, at + 1)
                )

            return call(aten.gather.default, self._side_by_side(pick, dim), dim, number)
        dims = operands_along(node, dim) or {}
        if name_of(node) in RESHAPES:
            [(source, source_dim)] = dims.items()
            with before_all():
                label = self._one_a_row(label, source, source_dim)
            return self._one_a_row(self._picked(source, source_dim, label), node, dim)
        if (
            not is_elementwise(node)
            or name_of(node) == "expand"
            or any(shape(it) != shape(node) for it in dims if it in self._dims)
        ):
            raise _UnsupportedError
        args, kwargs = fx.map_arg(
            (node.args, node.kwargs), lambda it: self._picked(it, dims[it], label) if it in dims else it
        )
        return call(node.target, *args, **kwargs)

    def _located(self, label: fx.Node, dim: int) -> tuple[fx.Node, fx.Node]:
        """Each label's chunk, and its column in every chunk. A bad label is still out of range in its own."""
        call, starts = self._call, [chunk.start for chunk in self._chunks]
        passed = [self._cast(call(aten.ge.Scalar, label, start), label) for start in starts[1:]]
        number = functools.reduce(functools.partial(call, aten.add.Tensor), passed)
        columns = [
            call(aten.masked_fill.Scalar, call(aten.sub.Tensor, label, start), call(aten.ne.Scalar, number, at), 0)
            for at, start in enumerate(starts)
        ]
        return number, call(aten.cat.default, columns, dim)

    def _label_of(self, condition: Any, dim: int) -> fx.Node | None:
        """The labels, if the condition is `arange(classes) == labels` along that dimension."""
        if condition.target is not aten.eq.Tensor or list(operands_along(condition, dim) or ()) != [condition.args[0]]:
            return None
        classes, label = condition.args
        while name_of(classes) in RESHAPES:
            classes = classes.args[0]
        counts = classes.target is aten.arange.default and classes.args == (self._classes,)
        is_whole = isinstance(label, fx.Node) and label.meta["val"].dtype in (torch.int32, torch.int64)
        return label if counts and is_whole else None

    def _summed_classes(self, node: Any) -> int | None:
        dims, source = _reduced(node), node.args[0]
        is_of_classes = len(dims) == 1 and str(shape(source)[dims[0]]) == str(self._classes)
        return dims[0] if is_of_classes and self._dims.get(source, dims[0]) == dims[0] else None

    def _one_a_row(self, values: fx.Node, like: fx.Node, dim: int) -> fx.Node:
        sizes = [1 if at == dim else size if isinstance(size, int) else -1 for at, size in enumerate(shape(like))]
        if sizes.count(-1) > 1:
            raise _UnsupportedError
        return self._call(
            aten.view.default, self._call(aten.clone.default, values, memory_format=torch.contiguous_format), sizes
        )

    def _like(self, reduction: Any, values: fx.Node, dim: int) -> fx.Node:
        if len(shape(values)) != len(shape(reduction.args[0])):
            raise _UnsupportedError
        values = values if arguments_of(reduction)["keepdim"] else self._call(aten.squeeze.dim, values, dim)
        if str(shape(values)) != str(shape(reduction)):
            raise _UnsupportedError
        return self._cast(values, reduction)

    def _wide(self, node: Any) -> fx.Node:
        is_wide = node.meta["val"].dtype in (torch.float32, torch.float64)
        return node if is_wide else self._call(aten._to_copy.default, node, dtype=torch.float32)

    def _cast(self, node: fx.Node, like: fx.Node) -> fx.Node:
        dtype = like.meta["val"].dtype
        return node if node.meta["val"].dtype == dtype else self._call(aten._to_copy.default, node, dtype=dtype)


def _spread_of(product: fx.Node) -> tuple[Dims, list[fx.Node]]:
    """The dimension of classes in all that has one, and the readers of those that take it otherwise, in order."""
    dims, ends = {product: 1}, []
    for node in product.graph.nodes:
        if not (read := {each: dims[each] for each in node.all_input_nodes if each in dims}):
            continue
        if node.target is aten.sym_size.int:
            compute_from_inputs(node, Builder(product))
        else:
            is_open = torch.is_tensor(node.meta.get("val")) and name_of(node) not in ("mm", "addmm")
            for dim in range(len(shape(node)) if is_open and node.op == "call_function" else 0):
                if read.items() <= (operands_along(node, dim) or {}).items():
                    dims[node] = dim
            ends += [node] * (node not in dims)
    known = _SUM, _LARGEST, _LOG_SUM, aten.argmax.default, aten.gather.default, aten.mm.default
    if not all(end.target in known and end.all_input_nodes[0].meta["val"].is_floating_point() for end in ends):
        raise _UnsupportedError
    return dims, ends


def _put_off(gradient: fx.Node) -> None:
    """Joining a gradient's chunks holds it twice. That waits for its first real reader, when less else is held."""
    moving, node = [gradient], gradient.next
    while not any(each in moving for each in node.all_input_nodes) or _only_converts(node):
        moving += [node] * any(each in moving for each in node.all_input_nodes)
        node = node.next
    for each in moving:
        node.prepend(each)


def _only_converts(node: fx.Node) -> bool:
    return len(node.all_input_nodes) == 1 and name_of(node) in ("t", "to_copy", *RESHAPES)


def _reduced(node: Any) -> list[int]:
    rank, dims = len(shape(node.args[0])), arguments_of(node)["dim"]
    return sorted(dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank)))

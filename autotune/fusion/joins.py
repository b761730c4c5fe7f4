"""A `cat` along the channels that is never made: convolutions write their results where it would put them.

The joined tensor starts empty, and each piece gets a `write_channels`, which returns the tensor with that piece in it.
That is done in place. No channel is written twice, or read before it is written, so it is no barrier to fusing.
A convolution takes the write of its result into its stage, and any other piece is copied by a pointwise stage.
Where each `cat` extends the one before, as in DenseNet, they are the first channels of the last one.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, cast

from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.region import FLAT, Region
from autotune.fusion.stage import Stage
from autotune.ir.graph import DEVICE, Code, Graph, Op, Value, counts_a_batch
from autotune.ir.loops.index import Index, Place, flattened, unflattened
from autotune.ir.loops.lazy import Point, in_memory
from autotune.ir.loops.lowering import lower
from autotune.ir.loops.scalars import Loop
from autotune.ir.pointwise import FLOATS, element_bytes, expression
from autotune.ir.sizes import Size, known_factor, times

EMPTY, WRITE = "torch.empty", "runtime.write_channels"
SECTOR_BYTES = 32
_CONVOLUTION = re.compile(r"conv(_transpose)?[123]d")
_READS_A_SLICE = re.compile(r"conv(_transpose)?[123]d|(batch|group|instance)_norm|\w+_pool[123]d|relu|cat")


class Gaps(NamedTuple):
    """Where a piece lies in the joined tensor, in elements."""

    before: Size  # its first image
    between: Size  # two of its images

    @staticmethod
    def of(piece: Value, start: int, joined: Value) -> "Gaps | None":
        """None unless they are whole sectors, so that the piece's stores are aligned as in a tensor of its own."""
        others = _channels(joined) - _channels(piece)
        gaps = [times(channels, *piece.shape[2:]) for channels in (start, others)]
        is_aligned = all(known_factor(times(gap, element_bytes(piece.dtype))) % SECTOR_BYTES == 0 for gap in gaps)
        return Gaps(*gaps) if is_aligned else None


def write_after(value: Value, around: Neighbourhood) -> tuple[Op, Gaps] | None:
    """The write that alone takes the value, if its producer can store there."""
    write, *others = around.users(value) or [None]
    if others or not write or write.function != WRITE:
        return None
    gaps = Gaps.of(value, write.arguments["start"], write.result)
    return (write, gaps) if gaps else None


def joined_by(stage: Stage) -> Value | None:
    """The tensor of which the stage writes some channels, as it is before that."""
    return stage.ops[-1].arguments["joined"] if stage.ops[-1].function == WRITE else None


def copying(write: Op, around: Neighbourhood) -> Region:
    """A write as a loop of its own."""
    piece, ops = write.arguments["piece"], around.with_views([write], [write.arguments["joined"]])
    point = Point(Loop(), unflattened(Index.variable(FLAT, times(*piece.shape)), piece.shape))
    there = point.moved(1, point.indices[1] + write.arguments["start"])
    element = (lower(ops[:-1]).get(piece.name) or in_memory(piece))(point)
    store = Place(write.result, flattened(there.indices, write.result.shape)), element
    return Region(frozenset([write]), ops, [write.result], [store], None)


def joined_in_place(graph: Graph) -> Graph:
    """The graph with writes in place of each `cat` whose channels come mostly from convolutions."""
    has_writes = any(op.mutates and not counts_a_batch(op) for op in graph.ops)
    if graph.is_live or graph.strided or has_writes or not any(map(_joins_channels, graph.ops)):
        return graph
    around, replaced = Neighbourhood(graph), dict[Op, list[Op]]()
    taken = {*graph.inputs, *graph.sizes, *(op.result.name for op in graph.ops)}
    names = (name for number in itertools.count() if (name := f"joined_{number}") not in taken)
    for cats in _series(around):
        _Join(cats, around).rewrite(replaced, names)
    return replace(graph, ops=tuple(each for op in graph.ops for each in replaced.get(op, [op])))


def _joins_channels(op: Op) -> bool:
    whole = op.result
    if op.function != "aten.cat.default" or len(whole.shape) < 3 or op.arguments["dim"] % len(whole.shape) != 1:
        return False
    pieces = op.arguments["tensors"]
    are_plain = all(len(it.shape) == len(whole.shape) and it.dtype == whole.dtype for it in pieces)
    return are_plain and whole.dtype in FLOATS and all(type(it.shape[1]) is int and it.shape[1] for it in pieces)


def _series(around: Neighbourhood) -> list[dict[Op, list[Value]]]:
    """Runs of `cat`s, of which each begins with the one before, or with its pieces. Each has those that it adds."""
    found: list[dict[Op, list[Value]]] = []
    for cat in filter(_joins_channels, around.graph.ops):
        pieces = cat.arguments["tensors"]
        for cats in found:
            last, known = [*cats][-1], [piece for added in cats.values() for piece in added]
            shared = next((len(it) for it in ([last.result], known) if pieces[: len(it)] == it), len(pieces))
            is_only_read = all(user and _READS_A_SLICE.fullmatch(user.name) for user in around.users(last.result))
            if is_only_read and pieces[shared:]:
                cats[cat] = pieces[shared:]
                break
        else:
            found.append({cat: pieces})
    return found


class _Join:
    """A series of `cat`s, as one tensor."""

    def __init__(self, cats: dict[Op, list[Value]], around: Neighbourhood) -> None:
        self._cats, self._around, self._whole = cats, around, [*cats][-1].result

    def rewrite(self, replaced: dict[Op, list[Op]], names: Iterator[str]) -> None:
        """Notes the operations that are to stand in the place of others, unless too much would be copied."""
        writes, start = [], 0  # each with the operation that it follows
        for cat, pieces in self._cats.items():
            for piece in pieces:
                can_store = self._is_convolved(piece) and Gaps.of(piece, start, self._whole)
                writes.append(((can_store and self._around.producer(piece)) or cat, piece, start))
                start += _channels(piece)
        if 2 * sum(_channels(piece) for op, piece, _ in writes if op in self._cats) > start:
            return
        writes.sort(key=lambda write: self._around.position(write[0]))
        joined, empty = self._empty(next(names))
        for op in self._around.in_order([*self._cats, *(op for op, _, _ in writes)]):
            ops = replaced.setdefault(op, [] if op in self._cats else [op])
            for write in (write for write in writes if write[0] is op):
                ops += [empty] * (write is writes[0])
                result = self._whole if write is writes[-1] else replace(joined, name=next(names))
                arguments = {"joined": joined, "piece": write[1], "start": write[2]}
                ops.append(Op(joined := result, WRITE, arguments, 3, module=op.module, line=op.line))
            if op in self._cats and op.result != self._whole:
                ops.append(_first_channels(joined, op))

    def _empty(self, name: str) -> tuple[Value, Op]:
        value = replace(self._whole, name=name)
        arguments = {"size": list(value.shape), "dtype": Code(f"torch.{value.dtype}"), "device": DEVICE}
        return value, Op(value, EMPTY, arguments, 1)

    def _is_convolved(self, piece: Value) -> bool:
        """Whether pointwise work leads from a convolution to the piece, and only once to this tensor."""
        is_once = sum(pieces.count(piece) for pieces in self._cats.values()) == 1
        op = self._around.producer(piece)
        if not is_once or not self._around.users(piece) <= {*self._cats}:
            return False
        while op and (expression(op) or op.is_view) and op.operands and op.operands[0].shape == piece.shape:
            op = self._around.producer(op.operands[0]) if self._around.has_one_user(op.operands[0]) else None
        is_depthwise = op and op.arguments.get("groups", 1) > 1 and op.arguments["weight"].shape[1] == 1
        return bool(op and _CONVOLUTION.fullmatch(op.name) and not is_depthwise)


def _channels(value: Value) -> int:
    return cast(int, value.shape[1])


def _first_channels(joined: Value, cat: Op) -> Op:
    arguments = {"self": joined, "dim": 1, "start": 0, "end": cat.result.shape[1], "step": 1}
    result = replace(cat.result, strides=joined.strides, is_contiguous=False)
    return replace(cat, result=result, function="aten.slice.Tensor", arguments=arguments, positional=5, is_view=True)

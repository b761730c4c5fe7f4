"""Operations that only say where an element comes from: views, joins, padding, look-ups and constant tensors."""

from collections.abc import Sequence
from typing import Any

from autotune.ir.loops.lazy import (
    Lazy,
    Point,
    Several,
    apply,
    cast,
    common_shape,
    constant,
    looked_up,
    placed,
    positions,
)
from autotune.ir.loops.rules import Call, rule
from autotune.ir.loops.scalars import CHOICE, DIFFERENCE, UnfusableError
from autotune.ir.sizes import Expression, Function, Size, is_negative, minus, plus, quotient, times

MAX_PIECES = 64  # no stage has more loads for an element
MAX_SCATTERED = 16  # indices a row: each costs every element two loads
_PAD_MODES = {"reflection": "reflect", "replication": "replicate"}


@rule("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze ravel contiguous alias detach")
def _reshape(call: Call) -> Lazy:
    if call.get("dtype"):  # the same bits as another type
        raise UnfusableError
    return call.self.reshaped(call.result_shape)


@rule("broadcast_to")
def _broadcast(call: Call) -> Lazy:
    return call.self.broadcast(call.result_shape)


@rule("broadcast_tensors")
def _broadcast_all(call: Call) -> list[Lazy]:
    return [tensor.broadcast(common_shape(call.tensors)) for tensor in call.tensors]


@rule("permute permute_copy")
def _permute(call: Call) -> Lazy:
    return permuted(call.self, [dim % len(call.dims) for dim in call.dims])


@rule("transpose swapaxes swapdims mT")
def _transpose(call: Call) -> Lazy:
    order = list(range(len(call.self.shape)))
    first, second = call.arguments[1:] or (-2, -1)
    if order:
        order[first], order[second] = order[second], order[first]
    return permuted(call.self, order)


@rule("t numpy_T")
def _reverse_dims(call: Call) -> Lazy:
    return permuted(call.self, range(len(call.self.shape))[::-1])


@rule("movedim moveaxis")
def _move(call: Call) -> Lazy:
    rank = len(call.self.shape)
    sources, targets = ([dim % max(1, rank) for dim in _listed(dims)] for dims in call.arguments[1:])
    order = [dim for dim in range(rank) if dim not in sources]
    for target, source in sorted(zip(targets, sources, strict=True))[:rank]:
        order.insert(target, source)
    return permuted(call.self, order)


@rule("slice narrow")
def _slice(call: Call) -> Lazy:
    start = _from_front(call.start or 0, call.self.shape[call.dim])
    return sliced(call.self, call.dim, start, call.result_shape[call.dim], _size(call.get("step", 1)))


@rule("select")
def _select(call: Call) -> Lazy:
    start = _from_front(call.index, call.self.shape[call.dim])
    return sliced(call.self, call.dim, start, 1).reshaped(call.result_shape)


@rule("slice_scatter select_scatter slice_backward select_backward")
def _scatter(call: Call) -> Lazy:
    x = call.get("self") or _full(call.result_shape, 0, call.result_dtype)
    dim, step = call.dim % len(x.shape), _size(call.get("step", 1))
    start = _from_front(call.get("index", call.get("start")) or 0, x.shape[dim])
    part = cast(call.get("src") or call.grad_output, x.dtype)
    if call.name.startswith("select"):
        part = part.reshaped([*part.shape[:dim], 1, *part.shape[dim:]])
    if not isinstance(step, int):
        raise UnfusableError
    each = [step if other == dim else 1 for other in range(len(x.shape))]
    covered = placed(repeated(part, [1] * len(each), each), dim, start, x)
    if step == 1:
        return covered
    if not isinstance(start, int):
        raise UnfusableError
    choice = f"{{0}} % {step} == {start % step} ? {{1}} : {{2}}"
    return apply(choice, positions(x.shape, dim), covered, x, dtype=x.dtype)


@rule("chunk split split_with_sizes unbind")
def _pieces(call: Call) -> Several:
    x, size = call.self, call.self.shape[call.dim]
    given = call.get("split_sizes", call.get("split_size", 1))
    if isinstance(given, list):
        lengths = list(map(_size, given))
    elif isinstance(size, int) and isinstance(given, int) and size:
        each = -(-size // call.chunks) if call.name == "chunk" else given
        lengths = [min(each, size - start) for start in range(0, size, each)]
    elif call.name == "chunk" and (share := quotient(size, call.chunks)):
        lengths = [share] * call.chunks
    elif call.name == "chunk" and call.chunks == 2 and isinstance(size, Expression) and size.name:
        first = Expression.of(Function("//", (plus(size, 1), 2)))  # as the trace has it, which also requires two
        lengths = [first, minus(size, first)]
    else:
        raise UnfusableError
    dropped = x.dims(call.dim) if call.name == "unbind" else ()

    def piece(at: int) -> Lazy:
        part = sliced(x, call.dim, plus(*lengths[:at]), lengths[at])
        return part.reshaped([size for dim, size in enumerate(part.shape) if dim not in dropped]) if dropped else part

    return piece


@rule("flip")
def _flip(call: Call) -> Lazy:
    x: Lazy = call.self
    for dim in x.dims(call.dims) if call.dims else ():
        x = sliced(x, dim, minus(x.shape[dim], 1), x.shape[dim], -1)
    return x


@rule("diagonal")
def _diagonal(call: Call) -> Lazy:
    if not isinstance(call.offset, int):
        raise UnfusableError
    x: Lazy = call.self
    starts = {call.dim1 % len(x.shape): max(0, -call.offset), call.dim2 % len(x.shape): max(0, call.offset)}

    def source(point: Point) -> Point:
        others = iter(point.indices)
        return point.at([point.indices[-1] + starts[d] if d in starts else next(others) for d in range(len(x.shape))])

    return x.viewed(call.result_shape, source)


@rule("roll")
def _roll(call: Call) -> Lazy:
    x: Lazy = call.self if call.dims else call.self.reshaped([times(*call.self.shape)])
    for shift, dim in zip(call.shifts, call.dims or [0], strict=True):
        size = x.shape[dim]
        if not isinstance(size, int) or not isinstance(shift, int) or not size:
            raise UnfusableError
        shift %= size
        if dim % len(x.shape) < len(x.shape) - 1:
            x = _rotated(x, dim % len(x.shape), size - shift)
        else:  # each piece keeps its packs
            x = _joined([sliced(x, dim, size - shift, shift), sliced(x, dim, 0, size - shift)], dim)
    return x.reshaped(call.result_shape)


def _rotated(x: Lazy, dim: int, start: int) -> Lazy:
    return x.viewed(x.shape, lambda point: point.moved(dim, (point.indices[dim] + start).divided(x.shape[dim], 2)[1]))


@rule("repeat tile")
def _repeat(call: Call) -> Lazy:
    rank = len(call.result_shape)
    shape, repeats = ([1] * (rank - len(sizes)) + list(sizes) for sizes in (call.self.shape, call.arguments[1]))
    return repeated(call.self.reshaped(shape), list(map(_size, repeats)), [1] * rank)


@rule("repeat_interleave")
def _repeat_each(call: Call) -> Lazy:
    repeats = _size(call.repeats)
    x = call.self if call.dim is not None else call.self.reshaped([times(*call.self.shape)])
    return repeated(x, [1] * len(x.shape), [repeats if (dim,) == x.dims(call.dim) else 1 for dim in x.dims(None)])


@rule("pixel_shuffle")
def _pixel_shuffle(call: Call) -> Lazy:
    *_, height, width = call.self.shape
    blocks = call.self.reshaped([times(*call.result_shape[:-2]), *[call.upscale_factor] * 2, height, width])
    return permuted(blocks, [0, 3, 1, 4, 2]).reshaped(call.result_shape)


@rule("pixel_unshuffle")
def _pixel_unshuffle(call: Call) -> Lazy:
    (*_, height, width), factor = call.result_shape, call.downscale_factor
    blocks = call.self.reshaped([times(*call.self.shape[:-2]), height, factor, width, factor])
    return permuted(blocks, [0, 2, 4, 1, 3]).reshaped(call.result_shape)


@rule("channel_shuffle")
def _channel_shuffle(call: Call) -> Lazy:
    batch, channels, *plane = call.self.shape
    if not (each := quotient(channels, call.groups)):
        raise UnfusableError
    groups = call.self.reshaped([batch, call.groups, each, times(*plane)])
    return permuted(groups, [0, 2, 1, 3]).reshaped(call.result_shape)


@rule("unfold")
def _unfold(call: Call) -> Lazy:
    if not call.self.shape:
        raise UnfusableError
    dim = call.dimension % len(call.self.shape)
    return _windows(call.self, dim, call.result_shape[dim], _size(call.size), _size(call.step), 1)


@rule("im2col")
def _im2col(call: Call) -> Lazy:
    x: Lazy = call.self
    rank = len(x.shape)
    for axis, dim in enumerate((rank - 2, rank - 1)):
        size, dilation, pad, step = (given[axis] for given in call.arguments[1:])
        if not all(isinstance(number, int) for number in (x.shape[dim], size, dilation, pad, step)):
            raise UnfusableError
        count = (x.shape[dim] + 2 * pad - dilation * (size - 1) - 1) // step + 1
        x = _windows(_padded(x, dim, pad, pad, "constant", 0), dim, count, size, step, dilation)
    return permuted(x, [*range(rank - 2), rank, rank + 1, rank - 2, rank - 1]).reshaped(call.result_shape)


@rule("diff")
def _diff(call: Call) -> Lazy:
    if call.n != 1 or call.prepend or call.append or call.result_dtype != "float32":
        raise UnfusableError
    later, earlier = (sliced(call.self, call.dim, start, call.result_shape[call.dim]) for start in (1, 0))
    return later - earlier


@rule("embedding")
def _embedding(call: Call) -> Lazy:
    return call.checked(*looked_up(call.weight, 0, call.indices))


@rule("index_select")
def _index_select(call: Call) -> Lazy:
    if not call.self.shape:
        raise UnfusableError
    rows = call.index.reshaped([times(*call.index.shape)])
    return call.checked(*looked_up(call.self, call.dim % len(call.self.shape), rows))


@rule("index")
def _index(call: Call) -> Lazy:
    """Indexing by tensors of integers. Unless their dimensions are neighbours, their shape comes first."""
    dims = [dim for dim, rows in enumerate(call.indices) if rows is not None]
    x, first = call.self, min(dims, default=None)
    if first is None:
        raise UnfusableError
    if dims[-1] - first >= len(dims):
        x, first = permuted(x, [*dims, *(dim for dim in range(len(x.shape)) if dim not in dims)]), 0
    return call.checked(*looked_up(x, first, *(call.indices[dim] for dim in dims), wraps=True))


@rule("scatter scatter_add")
def _scatter_few(call: Call) -> Lazy:
    """Each element looks for itself among the few indices of its row. Of equal indices the last one wins."""
    x, index = call.self, call.index
    if not x.shape or len(index.shape) != len(x.shape) or 0 in x.shape or call.get("reduce"):
        raise UnfusableError
    dim = call.dim % len(x.shape)
    source = call.get("src") or _full(index.shape, call.value, x.dtype).rounded(call.stored_dtype)
    if index.shape[dim] not in range(1, MAX_SCATTERED + 1) or (len(source.shape), source.dtype) != (
        len(x.shape),
        x.dtype,
    ):
        raise UnfusableError

    def column(tensor: Lazy, at: int, missing: int) -> Lazy:
        """One element for each row of x. The index may lack the last rows, and the source may have more."""
        part = sliced(tensor.viewed(index.shape, lambda point: point), dim, at, 1)
        for other, size in enumerate(x.shape):
            if other != dim and part.shape[other] != size:
                part = _padded(part, other, 0, minus(size, part.shape[other]), "constant", missing)
        return part

    adds, holds = call.name == "scatter_add", _full((), True, "bool")
    for at in range(index.shape[dim]):
        operands = column(index, at, -1), positions(x.shape, dim), column(source, at, 0), x
        x = apply(f"{{0}} == {{1}} ? {{2}}{' + {3}' * adds} : {{3}}", *operands, dtype=x.dtype)
        x = x.rounded(call.stored_dtype) if adds else x
        holds = apply("{0} && within({1}, {2})", holds, column(index, at, 0), x.count(dim, "int64"), dtype="bool")
    return call.checked(x, holds)


@rule("gather")
def _gather(call: Call) -> Lazy:
    if not call.self.shape or len(call.index.shape) != len(call.self.shape):
        raise UnfusableError
    dim = call.dim % len(call.self.shape)
    return call.checked(*looked_up(call.self, dim, call.index)).viewed(
        call.result_shape, lambda point: point.at([*point.indices[:dim], *point.indices, *point.indices[dim + 1 :]])
    )


@rule("cat concat concatenate stack")
def _cat(call: Call) -> Lazy:
    if len(call.tensors) > MAX_PIECES:
        raise UnfusableError
    dim, pieces = call.dim % len(call.result_shape), [cast(tensor, call.result_dtype) for tensor in call.tensors]
    if call.name == "stack":
        pieces = [piece.reshaped([*piece.shape[:dim], 1, *piece.shape[dim:]]) for piece in pieces]
    if any(len(piece.shape) != len(call.result_shape) for piece in pieces):
        raise UnfusableError
    return _joined(pieces, dim)


@rule("pad constant_pad_nd")
@rule(" ".join(f"{kind}_pad{rank}d" for kind in _PAD_MODES for rank in (1, 2, 3)))
def _pad(call: Call) -> Lazy:
    x: Lazy = call.self
    pads, mode = call.arguments[1], _PAD_MODES.get(call.name.partition("_")[0]) or call.get("mode", "constant")
    for at, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True)):
        dim = len(x.shape) - 1 - at
        x = _padded(x, dim, _size(before), _size(after), mode, call.get("value") or 0)
    return x


@rule("tril triu")
def _triangle(call: Call) -> Lazy:
    x, keeps = call.self, "<=" if call.name == "tril" else ">="
    row, column, diagonal = positions(x.shape, -2), positions(x.shape, -1), constant(call.diagonal, "int64")
    is_kept = apply(f"{{0}} {keeps} {{1}}", apply(DIFFERENCE, column, row, dtype="int64"), diagonal, dtype="bool")
    return apply(CHOICE, is_kept, x, _full((), 0, x.dtype), dtype=x.dtype)


@rule("zeros ones full new_zeros new_ones new_full scalar_tensor")
def _filled(call: Call) -> Lazy:
    return _full(call.result_shape, call.get("fill_value", call.get("s", int("ones" in call.name))), call.result_dtype)


@rule("eye")
def _eye(call: Call) -> Lazy:
    return apply("{0} == {1}", *(positions(call.result_shape, dim) for dim in (0, 1)), dtype=call.result_dtype)


@rule("one_hot")
def _one_hot(call: Call) -> Lazy:
    if call.result_dtype != "int64":  # the number of classes depends on the data
        raise UnfusableError
    label = call.self.reshaped([*call.self.shape, 1])
    hot = apply("{0} == {1}", label, positions(call.result_shape, -1), dtype="int64")
    return call.checked(hot, apply("within({0}, {1})", label, hot.count(-1, "int64"), dtype="bool"))


@rule("arange")
def _arange(call: Call) -> Lazy:
    given = call.get("start", 0), call.get("step", 1)
    start, step = (constant(number, "float32" if isinstance(number, float) else "int64") for number in given)
    if call.result_dtype != "float32" and "float32" in (start.dtype, step.dtype):
        raise UnfusableError
    if call.result_dtype != "float32":  # in steps, whose ranges can be followed
        distance = apply("{0} * {1}", positions(call.result_shape, 0), step, dtype="int64")
        return apply("{0} + {1}", start, distance, dtype=call.result_dtype)
    return apply("{0} + {1} * {2}", start, positions(call.result_shape, 0), step, dtype=call.result_dtype)


@rule("glu")
def _glu(call: Call) -> Lazy:
    half = call.result_shape[call.dim]
    return apply("{0} * sigmoid({1})", *(sliced(call.self, call.dim, start, half) for start in (0, half)))


def sliced(x: Lazy, dim: int, start: Size, length: Size, step: Size = 1) -> Lazy:
    dim %= len(x.shape)
    shape = (*x.shape[:dim], length, *x.shape[dim + 1 :])
    return x.viewed(shape, lambda point: point.moved(dim, point.indices[dim] * step + start))


def permuted(x: Lazy, order: Sequence[int]) -> Lazy:
    def source(point: Point) -> Point:
        return point.at([point.indices[order.index(dim)] for dim in range(len(order))])

    return x.viewed([x.shape[dim] for dim in order], source)


def _windows(x: Lazy, dim: int, count: Size, size: Size, step: Size, dilation: int) -> Lazy:
    """`count` windows in place of a dimension, and their elements as a new last one."""

    def source(point: Point) -> Point:
        *indices, within = point.indices
        return point.at(indices).moved(dim, indices[dim] * step + within * dilation)

    return x.viewed((*x.shape[:dim], count, *x.shape[dim + 1 :], size), source)


def repeated(x: Lazy, whole: Sequence[Size], each: Sequence[Size]) -> Lazy:
    sizes = list(zip(whole, x.shape, each, strict=True))
    spread = x.reshaped([size for length in x.shape for size in (1, length, 1)]).broadcast(sum(sizes, ()))
    return spread.reshaped([times(*three) for three in sizes])


def _joined(pieces: Sequence[Lazy], dim: int) -> Lazy:
    dim %= len(pieces[0].shape)
    lengths = [piece.shape[dim] for piece in pieces]
    result = _full((*pieces[0].shape[:dim], plus(*lengths), *pieces[0].shape[dim + 1 :]), 0, pieces[0].dtype)
    for at, piece in enumerate(pieces):
        result = placed(piece, dim, plus(*lengths[:at]), result) if lengths[at] else result
    return result


def _padded(x: Lazy, dim: int, before: Size, after: Size, mode: str, value: float) -> Lazy:
    size = x.shape[dim]
    if mode == "constant":
        shape = (*x.shape[:dim], plus(before, size, after), *x.shape[dim + 1 :])
        return placed(x, dim, before, _full(shape, value, x.dtype))
    if is_negative(before) or is_negative(after):
        raise UnfusableError
    starts: dict[str, tuple[Size, Size, int]] = {
        "reflect": (before, minus(size, 2), -1),
        "replicate": (0, minus(size, 1), 0),
        "circular": (minus(size, before), 0, 1),
    }
    left, right, step = starts[mode]
    return _joined([sliced(x, dim, left, before, step), x, sliced(x, dim, right, after, step)], dim)


def _full(shape: Sequence[Size], value: Any, dtype: str) -> Lazy:
    return cast(constant(bool(value) if dtype == "bool" else value, dtype), dtype).broadcast(shape)


def _size(argument: Any) -> Size:
    if not isinstance(argument, int | Expression):
        raise UnfusableError
    return argument


def _from_front(position: Any, size: Size) -> Size:
    if not is_negative(start := _size(position)):
        return start
    start = plus(size, start)
    return max(0, start) if isinstance(start, int) else Expression.of(Function("max", (0, start)))


def _listed(dims: int | list[int]) -> list[int]:
    return [dims] if isinstance(dims, int) else dims

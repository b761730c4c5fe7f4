"""Results in the memory layout that PyTorch gives them. Kernels write contiguous ones.

That layout follows those of the inputs and weights, by rules that differ between operations and devices. So it is
taken from PyTorch itself, once for each set of layouts that is met. Those results are thrown away.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

Order = tuple[int, ...]  # of a tensor's dimensions in memory, the outermost first
Piece = Any  # of one dimension: an index, or the start, end and step of a slice
MOST_REMEMBERED = 1024


class Layouts:
    def __init__(self, in_pytorch: Callable[..., Sequence[Any]], *, keeps_contiguous: bool) -> None:
        """`keeps_contiguous` says that PyTorch need not be asked while all tensors are contiguous."""
        self._in_pytorch, self._keeps_contiguous = in_pytorch, keeps_contiguous
        self._orders: dict[object, list[Order | None]] = {}
        self.need_nothing: set[object] = set()  # the strides for which results stay as they are

    def of_results(self, results: list[Any], strides: object, tensors: Sequence[Any]) -> list[Any]:
        """`strides` stands for the layouts of the `tensors`. The caller has not found it in `need_nothing`."""
        if torch.compiler.is_dynamo_compiling():  # the layouts are those of eager PyTorch
            return torch.compiler.disable(self.of_results)(results, strides, tensors)  # type: ignore[no-any-return]
        once = {id(each): in_order(each, order) for each, order in zip(results, self.orders(tensors), strict=False)}
        moved = [once.get(id(each), each) for each in results]  # a tensor that is returned twice stays one
        if any(new is not old for new, old in zip(moved, results, strict=True)):
            return moved
        if len(self.need_nothing) < MOST_REMEMBERED:
            self.need_nothing.add(strides)
        return results

    def orders(self, tensors: Sequence[torch.Tensor], *, are_fake: bool = False) -> Sequence[Order | None]:
        """The order of each result, or none where all are contiguous."""
        layouts = [(_numbers(tensor.shape), _numbers(tensor.stride())) for tensor in tensors]
        if self._keeps_contiguous and all(strides == dense_strides(sizes) for sizes, strides in layouts):
            return ()
        key = tuple(_kind(*layout) for layout in layouts)
        if key not in self._orders:
            if are_fake:
                results = self._in_pytorch(*(t.new_empty_strided(*it) for t, it in zip(tensors, layouts, strict=True)))
            else:
                with torch.no_grad(), torch.random.fork_rng({each.device.index for each in tensors if each.is_cuda}):
                    results = self._in_pytorch(*map(copy_with_strides, tensors))
            self._orders[key] = list(map(_order, results))
        return self._orders[key]


def in_order(result: Any, order: Order | None) -> Any:
    if order is None or _order(result) == order:
        return result
    strides = dense_strides(result.shape, order)
    if all(old == new or size == 1 for size, old, new in zip(result.shape, result.stride(), strides, strict=True)):
        return result.as_strided(result.shape, strides)
    return result.new_empty_strided(result.shape, strides).copy_(result)


def dense_strides(sizes: Sequence[Any], order: Order | None = None) -> tuple[Any, ...]:
    order = order or tuple(range(len(sizes)))
    return tuple(math.prod([sizes[inner] for inner in order[order.index(dim) + 1 :]]) for dim in range(len(sizes)))


def _order(tensor: Any) -> Order | None:
    """A tensor's order. None if it repeats its elements: that is a view, which PyTorch makes in any case."""
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        return None
    sizes, strides = _numbers(tensor.shape), _numbers(tensor.stride())
    if 0 in sizes or 0 in strides:
        return None
    return tuple(sorted(range(len(sizes)), key=lambda dim: (-strides[dim], sizes[dim] == 1)))


def _kind(sizes: Sequence[int], strides: Sequence[int]) -> object:
    """What PyTorch's rules look at: the order of the strides, zeros among them, sizes of 0 and 1, and gaps."""
    ranks = tuple(sum(other < stride for other in strides) if stride else -1 for stride in strides)
    return ranks, tuple(min(size, 2) for size in sizes), _extent(sizes, strides) == math.prod(sizes)


def with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """With exactly those strides, also along sizes of 1, for a reader that counts on them, as torch.compile does."""
    if tensor.stride() == strides:
        return tensor
    dims = zip(strides, tensor.shape, tensor.stride(), strict=True)
    if all(wanted == found or size == 1 for wanted, size, found in dims):
        return tensor.as_strided(tensor.shape, strides)
    once = tensor[tuple(slice(None if stride else 1) for stride in strides)]  # an expanded dimension is written once
    return once.new_empty_strided(once.shape, strides).copy_(once).as_strided(tensor.shape, strides)


def copy_with_strides(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, which `clone` keeps only where they leave no gaps."""
    if tensor.is_contiguous():
        return tensor.clone()
    memory = tensor.as_strided((_extent(tensor.shape, tensor.stride()),), (1,))
    return memory.clone().as_strided(tensor.shape, tensor.stride())


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether the stretches of memory in which two tensors lie meet."""
    ends = [each.data_ptr() + _extent(each.shape, each.stride()) * each.itemsize for each in (first, second)]
    return max(first.data_ptr(), second.data_ptr()) < min(ends)


def are_apart(size: int, first: Piece, second: Piece) -> bool:
    """Whether two pieces of a dimension of that size share no index."""
    (start, end, step), (its_start, its_end, its_step) = _bounds(size, first), _bounds(size, second)
    return min(end, its_end) <= max(start, its_start) or (step == its_step and (start - its_start) % step != 0)


def _bounds(size: int, piece: Piece) -> tuple[int, int, int]:
    """As slice.indices, which would make torch.compile fix the size."""
    if not isinstance(piece, tuple):
        index = piece + size if piece < 0 else piece
        return index, index + 1, 1
    ends = (piece[0] or 0, size if piece[1] is None else piece[1])
    start, end = [max(at + size, 0) if at < 0 else min(at, size) for at in ends]
    return start, end, piece[2]


def _extent(sizes: Sequence[int], strides: Sequence[int]) -> int:
    return all(sizes) * (1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True)))


def _numbers(sizes: Sequence[Any]) -> tuple[int, ...]:
    """While torch.compile traces, the present values of symbols."""
    return tuple(size if isinstance(size, int) else size.node.hint for size in sizes)

"""Making a problem small enough for the host, by setting its own constants."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from autotune.errors import InputError
from autotune.frontend.fake_call import FakeCall
from autotune.frontend.problem.loaded import META, LoadedProblem, shapes_of, tensors_in
from autotune.frontend.problem.ranges import derived_constants, require_run_time_sizes
from autotune.frontend.problem.source import Problem

MAX_ELEMENTS, MAX_PRODUCTS = 1 << 18, 1 << 25  # of one operation
SMALLEST_BATCH, SMALLEST_SIZE = 2, 16
SMALLEST_SIDE = 7  # of a volume, or of an image that still costs too many products
RANGE_ALLOWANCE = 4  # times those limits, rather than leave the high end of --vary unchecked


@dataclass(frozen=True)
class _Footprint:
    largest: int
    products: int
    total: int
    batch: int
    constructor: str
    has_volumes: bool
    head_sizes: Sequence[int]  # of attentions, whose kernels take none at run time


def shrink(problem: Problem) -> Problem:
    """Halves the batch, then other sizes of the input, then the ranges of --vary, and the model's own features last.

    Constants that the user set are left alone, and so are those that must follow a range.
    """
    require_run_time_sizes(problem)
    loaded = LoadedProblem(problem, META)
    namespace, fixed = loaded.namespace, {*problem.settings, *derived_constants(loaded, problem.vary)}
    sizes = {
        name: namespace[name] for name in problem.constants() if name not in fixed and _is_size(namespace.get(name))
    }
    footprint = _measure(problem)
    while footprint and (footprint.largest > MAX_ELEMENTS or footprint.products > MAX_PRODUCTS):
        # Sizes that have to agree can only move together.
        alike = [
            [name for name in sizes if max(_numbers(sizes[name])) == largest]
            for largest in {max(_numbers(v)) for v in sizes.values()}
        ]
        for groups in ([[name] for name in sizes], alike):
            tried = (
                _halve(problem, footprint, {name: sizes[name] for name in group}, at) for at, group in enumerate(groups)
            )
            if steps := list(filter(None, tried)):
                break
        else:
            break
        (changes_model, narrows_range, *_), halved, smaller = min(steps, key=lambda step: step[0])
        if changes_model and footprint.largest <= MAX_ELEMENTS:
            break  # slow is better than an export that refuses the full size
        excess = max(footprint.largest / MAX_ELEMENTS, footprint.products / MAX_PRODUCTS)
        if narrows_range and excess <= RANGE_ALLOWANCE:
            break
        footprint = smaller
        sizes |= halved
        problem = _resized(problem, halved)
    return problem


def _resized(problem: Problem, sizes: dict[str, Any]) -> Problem:
    """A constant that varies gets a lower high end, and keeps its low end while that leaves a range."""
    vary = dict(problem.vary)
    for name in vary.keys() & sizes.keys():
        vary[name] = min(vary[name][0], max(1, sizes[name] // 2)), sizes[name]
    return replace(problem, vary=vary).with_settings({name: sizes[name] for name in sizes if name not in vary})


def _halve(
    problem: Problem, before: _Footprint, sizes: dict[str, Any], position: int
) -> tuple[tuple[int, ...], dict[str, Any], _Footprint] | None:
    """One step on the largest number in these constants, with a rank by which to choose among steps."""
    largest = max(max(_numbers(value)) for value in sizes.values())
    smallest = SMALLEST_SIDE if before.has_volumes or before.largest <= MAX_ELEMENTS else SMALLEST_SIZE
    # Ragged and unlike its neighbours if the model allows it, so that tails get tested.
    ragged = largest // 2 + 1 + position % 3 if largest > smallest else 0
    for smaller in filter(None, (ragged, largest // 2)):
        halved = {name: _with_largest(value, smaller) for name, value in sizes.items()}
        after = _measure(_resized(problem, halved)) if smaller >= SMALLEST_BATCH else None
        if after is None or after.total >= before.total or after.head_sizes != before.head_sizes:
            continue
        is_batch, changes_model = after.batch < before.batch, after.constructor != before.constructor
        narrows_range = not problem.vary.keys().isdisjoint(sizes)
        if (is_batch and not narrows_range) or smaller >= (SMALLEST_SIZE if changes_model else smallest):
            return (changes_model, narrows_range, not is_batch, -largest), halved, after
    return None


def _with_largest(value: Any, new: int) -> Any:
    numbers = _numbers(value)
    numbers[numbers.index(max(numbers))] = new
    return new if isinstance(value, int) else type(value)(numbers)


def _numbers(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]


def _is_size(value: object) -> bool:
    numbers = _numbers(value)
    return bool(numbers) and all(type(number) is int for number in numbers) and max(numbers) > SMALLEST_BATCH


class _Sizes(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[int] = []
        self.head_sizes: list[int] = []
        self.products = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = tensors_in((args, result))
        self.seen += [tensor.numel() for tensor in tensors]
        if func is torch.nn.functional.scaled_dot_product_attention:
            self.head_sizes += [tensors[0].shape[-1], result.shape[-1]]
        self.products = max(self.products, _products(getattr(func, "__name__", ""), tensors))
        return result


def _products(function: str, tensors: Sequence[torch.Tensor]) -> int:
    """Roughly the multiplications of a convolution, a product or an attention, from its operands and its result."""
    if len(tensors) < 3:
        return 0
    if function.startswith("conv"):
        return tensors[0 if "transpose" in function else -1].numel() * math.prod(tensors[1].shape[1:])
    if function == "scaled_dot_product_attention":
        return 2 * tensors[0].numel() * tensors[1].shape[-2]
    if function.strip("_") in ("linear", "matmul", "mm", "bmm", "einsum"):
        return math.isqrt(tensors[0].numel() * tensors[1].numel() * tensors[-1].numel())
    return 0


def _measure(problem: Problem) -> _Footprint | None:
    """The problem's footprint, or None where the model does not run at these sizes."""
    try:
        loaded = LoadedProblem(problem, META)
        model, inputs = loaded.model(), loaded.inputs()
        with (call := FakeCall(model, inputs, "cpu", {})).running(), _Sizes() as sizes:
            model(*call.inputs)
    except (InputError, RuntimeError, ValueError, IndexError, TypeError, AssertionError, ArithmeticError):
        return None
    constructor = repr((loaded.init_inputs(), shapes_of(model.state_dict())))
    batch = next((shape[0] for shape in shapes_of(inputs) if shape), 0)
    has_volumes = any(len(shape) >= 5 for shape in shapes_of(inputs))
    largest, total = max(sizes.seen, default=0), sum(sizes.seen)
    return _Footprint(largest, sizes.products, total, batch, constructor, has_volumes, sizes.head_sizes)

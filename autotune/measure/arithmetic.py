"""Finding out how the reference rounds its convolutions, and making it round as we say."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from autotune.frontend.precision import products_use_tf32, without_tf32
from autotune.fusion.stage import PRODUCTS
from autotune.measure.gate.compare import measure_errors

Layer = tuple[int, ...]  # a weight's shape
TF32 = ("tf32_away", "tf32_even")
SAMPLE_ELEMENTS = 1 << 20  # of a layer's input: one value in 8192 is a tie, and only ties tell the roundings apart

_ATEN = torch.ops.aten
_PLAIN = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation")
_PARAMETERS: dict[Any, tuple[str, ...]] = {
    **dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d), _PLAIN),
    **dict.fromkeys((torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d), _TRANSPOSED),
    # As a stage's reference spells them.
    **{getattr(getattr(_ATEN, f"conv{n}d"), form): _PLAIN for n in (1, 2, 3) for form in ("default", "padding")},
    **dict.fromkeys(
        (_ATEN.conv_transpose1d.default, _ATEN.conv_transpose2d.input, _ATEN.conv_transpose3d.input), _TRANSPOSED
    ),
}
# By name, since each is a function and a method: the position and the keyword of the left factor.
_LEFT_FACTORS = {
    **dict.fromkeys(("matmul", "__matmul__", "mm", "bmm", "mv", "linear"), (0, "input")),
    "addmm": (1, "mat1"),
    "baddbmm": (1, "batch1"),
}


def rounded(tensor: torch.Tensor, arithmetic: str) -> torch.Tensor:
    """As `rounded` of templates/include/arithmetic.cuh."""
    if arithmetic not in TF32:
        return tensor
    bits = tensor.view(torch.int32)
    half = 0x1000 if arithmetic == "tf32_away" else 0xFFF + (bits >> 13 & 1)
    return torch.where(tensor.isnan(), tensor, ((bits + half) & ~0x1FFF).view(torch.float32))


@dataclass(frozen=True)
class _Convolution:
    """One call, dense or transposed, in any number of dimensions."""

    function: Callable[..., torch.Tensor]
    x: torch.Tensor
    weight: torch.Tensor
    options: Mapping[str, Any]

    @property
    def layer(self) -> Layer:
        return tuple(self.weight.shape)

    @property
    def is_transposed(self) -> bool:
        return _PARAMETERS[self.function] is _TRANSPOSED

    def as_pytorch_does(self) -> torch.Tensor:
        return self.function(self.x, self.weight, **self.options)

    def in_arithmetic(self, arithmetic: str) -> torch.Tensor:
        with without_tf32():
            return self.function(rounded(self.x, arithmetic), rounded(self.weight, arithmetic), **self.options)

    def nearest_arithmetic(self, result: torch.Tensor) -> str:
        """Judged on a corner of the result: at the full shape, exact float32 can take cuDNN seconds."""
        x, result = (each if each.dim() == self.weight.dim() else each[None] for each in (self.x, result))
        images, rows = max(1, SAMPLE_ELEMENTS // x[0].numel()), SAMPLE_ELEMENTS // x[0, :, 0].numel()
        stride, padding, dilation = (self._along_rows(name) for name in ("stride", "padding", "dilation"))
        reach = dilation * (self.layer[2] - 1)
        rows = max(rows, 2 * (reach + padding + 1))
        # The rows of the result that read nothing beyond the corner.
        whole = (rows - 1) * stride + 1 - 2 * padding if self.is_transposed else (rows - 1 - reach) // stride + 1
        kept = slice(whole if rows < x.shape[2] else None)
        corner = _Convolution(self.function, x[:images, :, :rows], self.weight, self.options)

        def distance(arithmetic: str) -> float:
            return measure_errors(corner.in_arithmetic(arithmetic)[:, :, kept], result[:images, :, kept], 1.0).largest

        return min(("float32", *TF32), key=distance)

    def _along_rows(self, name: str) -> int:
        """Padding by name counts as none, which only makes the corner's usable part smaller."""
        value = self.options.get(name, int(name != "padding"))
        return 0 if isinstance(value, str) else int(value[0] if isinstance(value, Sequence) else value)


class _Convolutions(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _PARAMETERS:
            options = dict(zip(_PARAMETERS[func], args, strict=False)) | kwargs
            call = _Convolution(func, options.pop("input"), options.pop("weight"), options)
            return self.on_convolution(call)
        return func(*args, **kwargs)

    def on_convolution(self, call: _Convolution) -> torch.Tensor:
        raise NotImplementedError


class Declared(_Convolutions):
    """Inside it the given layers round their operands as declared, and in no other way."""

    def __init__(self, arithmetic: Mapping[Layer, str]) -> None:
        super().__init__()
        self.arithmetic = arithmetic

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, declared = getattr(func, "__name__", "").partition(".")[0], self.arithmetic.get(PRODUCTS)
        if not declared or not _terms_of_product(name, args, kwargs or {}):
            return super().__torch_function__(func, types, args, kwargs)

        def factor(tensor: torch.Tensor) -> torch.Tensor:
            return rounded(tensor, declared) if tensor.dtype == torch.float32 else tensor

        first = 1 if name == "einsum" else _LEFT_FACTORS[name][0]
        factors = tree_map_only(torch.Tensor, factor, tuple(args[first : first + 2]))
        with without_tf32():
            return func(*args[:first], *factors, *args[first + 2 :], **(kwargs or {}))

    def on_convolution(self, call: _Convolution) -> torch.Tensor:
        declared = self.arithmetic.get(call.layer)
        is_float32 = call.weight.dtype == torch.float32
        return call.in_arithmetic(declared) if declared and is_float32 else call.as_pytorch_does()


class Probe(_Convolutions):
    """Notes which arithmetic comes nearest to what cuDNN gives for each layer, and counts operations.

    Of layers whose weights have one shape the first decides, unless a later one is exact.
    """

    def __init__(self) -> None:
        super().__init__()
        self.arithmetic: dict[Layer, str] = {}
        self.bfloat16_operations = 0
        self._probed: dict[tuple[object, ...], str] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if terms := _terms_of_product(getattr(func, "__name__", ""), args, kwargs or {}):
            tf32 = products_use_tf32()
            self.arithmetic |= {PRODUCTS: "tf32_even"} if tf32 else {}
            self._count(result.numel() * terms, tf32=tf32, half=result.element_size() < 4)
        return result

    def on_convolution(self, call: _Convolution) -> torch.Tensor:
        result = call.as_pytorch_does()
        products = (call.x if call.is_transposed else result).numel() * math.prod(call.layer[1:])
        if not result.numel() or result.dtype != torch.float32:
            self._count(products, tf32=False, half=result.element_size() < 4)
            return result
        if (key := (call.function, call.layer, call.x.shape, result.shape)) not in self._probed:
            self._probed[key] = call.nearest_arithmetic(result)
        found = self._probed[key]
        if call.layer not in self.arithmetic or found not in TF32:
            self.arithmetic[call.layer] = found
        self._count(products, tf32=found in TF32)
        return result

    def _count(self, products: int, *, tf32: bool, half: bool = False) -> None:
        # TF32 runs at half the rate of bfloat16, and a split product takes three.
        self.bfloat16_operations += 2 * products * (1 if half else 2 if tf32 else 3)


def _terms_of_product(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """How many products make one element of a matrix product's result. 0 for any other function."""
    if name in _LEFT_FACTORS:
        position, keyword = _LEFT_FACTORS[name]
        left = args[position] if position < len(args) else kwargs.get(keyword)
        return left.shape[-1] if isinstance(left, torch.Tensor) else 0
    if name != "einsum" or not isinstance(args[0], str):
        return 0
    operands = args[1] if isinstance(args[1], Sequence) else args[1:]
    if len(operands) != 2:
        return 0
    subscripts, _, kept = args[0].replace(" ", "").partition("->")
    left, right = map(_sizes_by_letter, subscripts.split(","), operands)
    return math.prod(min(size, right[letter]) for letter, size in left.items() if letter in right.keys() - set(kept))


def _sizes_by_letter(subscript: str, operand: torch.Tensor) -> dict[str, int]:
    before, _, after = subscript.partition("...")
    return dict(zip(before, operand.shape, strict=False)) | dict(zip(after[::-1], operand.shape[::-1], strict=False))

"""Finding out how the reference rounds its products, and making it round as a kernel does."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from autotune.frontend.precision import convolutions_use_tf32, products_use_tf32, recurrences_use_tf32, without_tf32
from autotune.fusion.stage import PRODUCTS
from autotune.measure.gate.compare import measure_errors
from autotune.measure.gate.like_gpu import unaltered
from autotune.measure.interception import Interception, name_of
from autotune.measure.recurrence import Recurrence, Results

Arithmetic = Mapping[tuple[int, ...], str]  # by layer, which is a weight's shape
TF32 = ("tf32_away", "tf32_even")
SAMPLE_ELEMENTS = 1 << 20  # of a layer's input: one value in 8192 is a tie, and only ties tell the roundings apart

# How the products with the input and with the state round. For few sequences, cuDNN's LSTM keeps the latter exact.
_OF_RECURRENCES = {each: (each, each) for each in ("float32", *TF32)} | {"tf32_inputs": ("tf32_even", "float32")}
_LEFT_FACTORS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1}  # their positions
_CONVOLUTIONS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
_WATCHED = {*_CONVOLUTIONS, "convolution", "matmul", "linear", "einsum", "mm", "bmm", "mv", "addmm", "baddbmm"}
_WATCHED |= {"lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"}


def rounded(tensor: torch.Tensor, arithmetic: str) -> torch.Tensor:
    """The tensor as `rounded` of templates/include/arithmetic.cuh rounds it."""
    if arithmetic not in TF32 or tensor.dtype != torch.float32:
        return tensor
    bits = tensor.view(torch.int32)
    half = 0x1000 if arithmetic == "tf32_away" else 0xFFF + (bits >> 13 & 1)
    return torch.where(tensor.isnan(), tensor, ((bits + half) & ~0x1FFF).view(torch.float32))


def _recurrence_in(arithmetic: str, call: Recurrence) -> Results:
    roundings = _OF_RECURRENCES.get(arithmetic, _OF_RECURRENCES["float32"])
    return call.step_by_step(*(partial(rounded, arithmetic=each) for each in roundings))


class _Convolution(NamedTuple):
    """The arguments of aten.convolution."""

    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    is_transposed: bool
    output_padding: Sequence[int]
    groups: int

    def as_pytorch_does(self) -> torch.Tensor:
        return torch.convolution(*self)

    def in_arithmetic(self, arithmetic: str) -> torch.Tensor:
        with without_tf32():
            return torch.convolution(rounded(self.x, arithmetic), rounded(self.weight, arithmetic), *self[2:])

    def nearest_arithmetic(self, result: torch.Tensor) -> str:
        """The arithmetic that comes nearest on a corner of the result: all of it in float32 can take cuDNN seconds."""
        x, stride, padding = self.x, self.stride[0], self.padding[0]
        images, rows = max(1, SAMPLE_ELEMENTS // x[0].numel()), SAMPLE_ELEMENTS // x[0, :, 0].numel()
        reach = self.dilation[0] * (self.weight.shape[2] - 1)
        rows = max(rows, 2 * (reach + padding + 1))
        # The rows of the result that read nothing beyond the corner.
        whole = (rows - 1) * stride + 1 - 2 * padding if self.is_transposed else (rows - 1 - reach) // stride + 1
        kept = slice(whole if rows < x.shape[2] else None)
        corner = self._replace(x=x[:images, :, :rows])

        def distance(arithmetic: str) -> float:
            return measure_errors(corner.in_arithmetic(arithmetic)[:, :, kept], result[:images, :, kept], 1.0).largest

        return min(("float32", *TF32), key=distance)


class _Layers(TorchFunctionMode):
    """Hands `run` the ATen operations of each convolution and product that a model calls, however it spells them.

    A recurrent layer goes to `recur`, whole. The products inside an attention are left alone, as no kernel declares
    how it rounds them.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs and (call := Recurrence.of(name_of(func), args)):
            return self.recur(call, func(*args))
        with Interception(self.run) if name_of(func) in _WATCHED else contextlib.nullcontext():
            return func(*args, **(kwargs or {}))

    def run(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def recur(self, call: Recurrence, results: Results) -> Results:
        raise NotImplementedError


class Declared(_Layers):
    """A mode in which the given layers round their operands as declared, and in no other way."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        super().__init__()
        self.arithmetic = arithmetic

    def run(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        name = name_of(operation)
        if name == "convolution" and (declared := self.arithmetic.get(tuple(args[1].shape))):
            return _Convolution(*args).in_arithmetic(declared)
        if name in _LEFT_FACTORS and (declared := self.arithmetic.get(PRODUCTS)):
            left = _LEFT_FACTORS[name]
            factors = (rounded(factor, declared) for factor in args[left : left + 2])
            with without_tf32():
                return operation(*args[:left], *factors, *args[left + 2 :], **kwargs)
        return operation(*args, **kwargs)

    def recur(self, call: Recurrence, results: Results) -> Results:
        declared = self.arithmetic.get(call.layer)
        return _recurrence_in(declared, call) if declared else results


@contextlib.contextmanager
def as_declared(arithmetic: Arithmetic) -> Iterator[None]:
    """Runs a reference under `Declared`, or under no mode where nothing is declared."""
    if arithmetic:
        with unaltered(), Declared(arithmetic):
            yield
    else:
        yield


class Probe(_Layers):
    """A mode that notes which arithmetic comes nearest to cuDNN's for each layer, and counts operations.

    Of layers whose weights have one shape the first decides, unless a later one is exact.
    """

    def __init__(self, *, only_counts: bool = False) -> None:
        super().__init__()
        self._only_counts = only_counts
        self.arithmetic: dict[tuple[int, ...], str] = {}
        self.bfloat16_operations = 0
        self._probed: dict[tuple[object, ...], str] = {}

    def run(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        if (name := name_of(operation)) == "convolution":
            return self._convolve(_Convolution(*args))
        result = operation(*args, **kwargs)
        if name in _LEFT_FACTORS:
            self.arithmetic |= {PRODUCTS: "tf32_even"} if products_use_tf32() else {}
            self._count(result.numel() * args[_LEFT_FACTORS[name]].shape[-1], result, tf32=products_use_tf32())
        return result

    def recur(self, call: Recurrence, results: Results) -> Results:
        def distance(arithmetic: str) -> float:
            _, last, *_ = _recurrence_in(arithmetic, call.first_layer())
            return float((last[0] - results[1][0]).detach().norm())

        found = TF32[0] if recurrences_use_tf32() else None
        if not self._only_counts and call.x.numel():
            found = min(_OF_RECURRENCES, key=distance)
            if call.layer not in self.arithmetic or found == "float32":
                self.arithmetic[call.layer] = found
        self._count(call.products, call.x, found in TF32)
        return results

    def _convolve(self, call: _Convolution) -> torch.Tensor:
        result, layer, found = call.as_pytorch_does(), tuple(call.weight.shape), None
        if self._only_counts:
            found = TF32[0] if convolutions_use_tf32() else None
        elif result.numel() and result.dtype == torch.float32:
            key = (call.is_transposed, layer, call.x.shape, result.shape)
            found = self._probed[key] = self._probed.get(key) or call.nearest_arithmetic(result)
            if layer not in self.arithmetic or found not in TF32:
                self.arithmetic[layer] = found
        self._count((call.x if call.is_transposed else result).numel() * math.prod(layer[1:]), result, found in TF32)
        return result

    def _count(self, products: int, result: torch.Tensor, tf32: bool) -> None:
        # TF32 runs at half the rate of bfloat16, and a split product takes three.
        self.bfloat16_operations += 2 * products * (1 if result.itemsize < 4 else 2 if tf32 else 3)

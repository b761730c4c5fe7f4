"""Calling a model that has no memory, as if it and its inputs were on the CPU or a GPU. No GPU is needed or touched."""

import contextlib
import itertools
import logging
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo.source import ConstantSource
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch._export.utils import _compiling_state_context
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.overrides import TorchFunctionMode

from autotune.errors import InputError
from autotune.frontend.lost_arguments import keeping_arguments
from autotune.ir.fakes import Fakes, aten
from autotune.ir.graph import map_leaves
from autotune.ir.nodes import is_models_file
from autotune.ir.reader import CUMULATIVE
from autotune.ir.recorder import Recorder
from autotune.runtime.layouts import dense_strides

MAX_OPERATIONS = 20_000
Varying = Mapping[int, Mapping[int, int]]  # for a tensor, counted among the inputs: the largest size of each dimension
_DATA: Any = torch.Tensor.data


class ValuesNeededError(RuntimeError):
    def __str__(self) -> str:
        return "forward needs a tensor's values in Python here, and a trace has none. Use torch.where or a mask"


class FakeCall(TorchFunctionMode):
    """A mode in which a fake stands in for each tensor of a model on the meta device, and operators are recorded."""

    def __init__(self, model: torch.nn.Module, inputs: Sequence[Any], device_type: str, varying: Varying) -> None:
        super().__init__()
        self._device = torch.device("cuda:0" if device_type == "cuda" else "cpu")
        self._sizes = ShapeEnv(duck_shape=False)
        self.recorder = Recorder(fx.Graph(), Fakes(_DevicelessMode(shape_env=self._sizes, allow_non_fake_inputs=True)))
        self._layers = {id(layer): (path, layer) for path, layer in model.named_modules()}
        self._operations = 0

        positions = itertools.count()
        self.inputs = map_leaves(
            torch.Tensor, lambda it: self._fake(it, varying.get(next(positions), {})), list(inputs)
        )
        self._fakes: dict[int, torch.Tensor] = {}
        self._originals: dict[int, torch.Tensor] = {}
        self.state: dict[str, fx.Node] = {}
        for path, layer in model.named_modules(remove_duplicate=False):
            if isinstance(layer, torch.jit.ScriptModule):
                raise RuntimeError(f"self.{path} is TorchScript, which cannot be traced; use the layer as it is")
            for name, tensor in (layer._parameters | layer._buffers | vars(layer)).items():
                if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                    if id(tensor) not in self._fakes:
                        fake = self._fakes[id(tensor)] = self._fake(tensor, {})
                        self._originals[id(fake)] = tensor
                    node = self.state[f"{path}.{name}".lstrip(".")] = self.recorder.nodes(self._fakes[id(tensor)])
                    node.meta["may_be_elsewhere"] = name in vars(layer)  # `model.cuda()` moves no plain attribute

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Inside it, forward can be called with `inputs`."""
        patches = {  # torch.autocast would ask the GPU
            "torch.cuda.amp.common.amp_definitely_not_available": lambda: False,
            "torch.cuda.is_bf16_supported": lambda *_, **__: True,
        }
        with contextlib.ExitStack() as stack:
            stack.enter_context(_compiling_state_context())  # libraries then leave out their checks of tensors' values
            for name, value in patches.items():
                stack.enter_context(mock.patch(name, value))
            for _, layer in self._layers.values():
                if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm) and layer.momentum is None:
                    stack.enter_context(mock.patch.object(layer, "momentum", CUMULATIVE))
            with _quiet(), keeping_arguments(), self.recorder.recording(), _NonStrictTorchFunctionHandler(), self:
                try:
                    yield
                except (GuardOnDataDependentSymNode, DataDependentOutputException) as error:
                    raise ValuesNeededError().with_traceback(error.__traceback__) from None

    def nodes(self, results: Sequence[Any]) -> Any:
        return self.recorder.nodes(self._with_fakes(results))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self._with_fakes((args, kwargs or {}))
        if func == _DATA.__set__:
            raise RuntimeError("an assignment to a tensor's .data cannot be traced; use copy_()")
        if func in (torch.gather, torch.Tensor.gather):
            _require_one_batch(**dict(zip(("input", "dim", "index"), args, strict=False)) | kwargs)
        if func in (torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.data_ptr):
            raise ValuesNeededError
        self.recorder.origin = self._origin()
        # contiguous() leaves no trace on a tensor that already is, but copies one that comes with other strides.
        func = aten.contiguous.default if func is torch.Tensor.contiguous else func
        result = args[0].detach() if func == _DATA.__get__ else func(*args, **kwargs)
        self._operations += isinstance(result, torch.Tensor)
        if self._operations > MAX_OPERATIONS:  # a runaway loop is refused, and not waited for
            raise InputError(f"The model's forward is over the limit of {MAX_OPERATIONS} operations.")
        return self._originals.get(id(result), result)

    def _with_fakes(self, nested: Any) -> Any:
        return map_leaves(torch.Tensor, lambda tensor: self._fakes.get(id(tensor), tensor), nested)

    def _fake(self, tensor: torch.Tensor, largest: Mapping[int, int]) -> torch.Tensor:
        """A fake of the tensor, whose dimensions in `largest` vary unless their size is 0 or 1."""
        sizes: list[Any] = list(tensor.shape)
        for dim in largest:
            source = ConstantSource(f"size_{len(self.recorder.graph.nodes)}_{dim}")
            symbol = self._sizes.create_symbol(sizes[dim], source, DimDynamic.DYNAMIC)
            sizes[dim] = self._sizes.create_symintnode(symbol, hint=sizes[dim])
        order = None if tensor.is_contiguous() else tensor.dim_order()
        fake: torch.Tensor = self.recorder.fakes.empty(sizes, dense_strides(sizes, order), tensor.dtype, self._device)
        self.recorder.placeholder(fake.requires_grad_(tensor.requires_grad)).meta["largest"] = largest
        return fake

    def _origin(self) -> dict[str, Any]:
        """The innermost layer and the innermost line of the model, as torch.export notes them."""
        frame: Any = sys._getframe()
        origin: dict[str, Any] = {}
        while frame and len(origin) < 2:
            code = frame.f_code
            if is_models_file(code.co_filename):
                origin.setdefault("stack_trace", f'File "{code.co_filename}", line {frame.f_lineno}')
            if code.co_name == "forward" and code.co_argcount:
                layer = self._layers.get(id(frame.f_locals.get(code.co_varnames[0])))
                origin = {"nn_module_stack": {"": layer}, **origin} if layer else origin
            frame = frame.f_back
        return origin


class _DevicelessMode(FakeTensorMode):
    avoid_device_init = True  # or the first fake on a GPU would make a CUDA context


def _require_one_batch(input: torch.Tensor, dim: int, index: torch.Tensor, **others: Any) -> None:
    """`gather` would take indices for fewer rows than it is given, and could then share no loop with what made them."""
    batches = [size for size in (*input.shape[:1], *index.shape[:1]) if isinstance(size, torch.SymInt)]
    if len(batches) == 2 and dim % input.dim() and batches[0].node.hint == batches[1].node.hint:
        torch._check(batches[0] == batches[1])


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """PyTorch logs pages about an error before it raises it."""
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)

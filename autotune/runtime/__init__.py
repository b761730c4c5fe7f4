"""What every export carries with it: building, checking operands and launching.

The modules of this package are copied into exports, less their docstrings, and the search runs the same code.
They import only torch, the standard library and each other, parse under Python 3.10, and, but for a module's own,
satisfy KernelBench's static checker.
"""

import ctypes
import itertools
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from autotune.runtime.building import architecture, build_all, library_for


def of_torch(path: str, stand_in: Any = None) -> Any:
    """A name that another version of torch may lack. Those that only save time have a `stand_in`."""
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    if found is None and stand_in is None:
        raise ImportError(f"ModelNew needs torch.{path}, which torch {torch.__version__} lacks. Use another version.")
    return stand_in if found is None else found


# The public spellings of these take longer than a small kernel runs. torch.compile's own code calls the same.
_current_gpu = of_torch("_C._cuda_getDevice", torch.cuda.current_device)
_current_stream = of_torch("_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)
_allocate_on_gpu = of_torch(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
_TensorGuards = of_torch(
    "_C._dynamo.guards.TensorGuards", lambda *tensors, **dims: types.SimpleNamespace(check=lambda *others: False)
)
# Without these, a call could not tell that PyTorch wants to see its operations.
_dispatch_modes = of_torch("_C._len_torch_dispatch_stack")
_function_modes = of_torch("_C._len_torch_function_stack")
_any_autocast = of_torch("_C._is_any_autocast_enabled")
_jit_tracing = of_torch("_C._get_tracing_state")
_transforming = of_torch("_C._are_functorch_transforms_active")

_CONVOLUTIONS = of_torch("backends.cudnn.conv")
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)  # a subclass may have no memory, or operations of its own


def load_all(kernels: Iterable["Kernel"], device: torch.device) -> None:
    """Loads kernels ahead of their first calls, at which they would be built one after another."""
    waiting = [kernel for kernel in kernels if device not in kernel.entries]
    build_all([kernel.source_for(device) for kernel in waiting], device)
    for kernel in waiting:
        kernel.load(device)


class Checked:
    """What checks last found of some tensors, and a test for tensors like them, which need not be checked again.

    Asking a tensor for one property after another takes longer than a small kernel runs. The test is torch.compile's:
    it compares classes, types, devices, shapes and strides in one call, and the dispatcher's state, which shows
    autocast, torch.func and tracing. It holds on to no tensor. It must get no nested one, which aborts the process.
    """

    def __init__(self) -> None:
        self.last: tuple[Callable[..., bool], Any] = (lambda *tensors: False, None)  # one value, for threads' sake
        self._times = itertools.count()

    def remember(self, found: tuple[Any, ...], *tensors: torch.Tensor) -> tuple[Any, ...]:
        """Returns `found`. Only every fourth time makes a test, which is wasted where no two calls are alike."""
        if is_dynamo_compiling() or _dispatch_modes() or _function_modes() or next(self._times) % 4:
            return found
        if all(type(tensor) in PLAIN_TENSORS for tensor in tensors):
            self.last = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check, found
        return found


def is_among(capability: int, ranges: Sequence[tuple[int, int | None]]) -> bool:
    return any(low <= capability <= (high or capability) for low, high in ranges)


class Kernel:
    """The CUDA of one stage, built at its first call on a device."""

    def __init__(
        self, preludes: Mapping[str, str], body: str, runs_on: Sequence[tuple[int, int | None]] = ((0, None),)
    ) -> None:
        """`runs_on` holds ranges of compute capabilities, with both their ends."""
        self.preludes, self.body, self.runs_on = preludes, body, runs_on
        self.entries: dict[torch.device, tuple[Any, Any]] = {}
        self.libraries: dict[torch.device, ctypes.CDLL] = {}
        self.operands = Checked()
        self._last: tuple[Any, ...] = (None,) * 4  # a device, its index and its entries, which are slow to look up

    def source_for(self, device: torch.device) -> str:
        require(device.type in self.preludes, f"tensors on {' or '.join(self.preludes)}, not on {device}")
        if device.type == "cuda":
            self.require_architecture(int(architecture(device)))
        return self.preludes[device.type] + self.body

    def load(self, device: torch.device, path: str | None = None) -> ctypes.CDLL:
        library = self.libraries[device] = ctypes.PyDLL(path or library_for(self.source_for(device), device))
        library.python_entry.restype = ctypes.py_object
        workspace_bytes = getattr(library, "workspace_bytes", None)
        entry = library.python_entry
        self.entries[device] = entry(library.run), workspace_bytes and entry(workspace_bytes)
        self._last = (None,) * 4
        return library

    def require_architecture(self, found: int) -> None:
        wanted = self.other_gpus_wanted(found)
        require(not wanted, f"{wanted}, not sm_{found}")

    def other_gpus_wanted(self, found: int) -> str:
        """The GPUs that it runs on, unless that compute capability is among them."""
        if is_among(found, self.runs_on):
            return ""
        return "a GPU of " + " or ".join(
            f"sm_{low}" + ("" if high == low else f" to sm_{high}" if high else " on") for low, high in self.runs_on
        )

    def launch(self, device: torch.device, *words: int) -> None:
        """Fills the kernel's `Arguments` with pointers and sizes, adds the workspace, and runs it."""
        last, index, run, workspace_bytes = self._last
        if device is not last:
            if device not in self.entries:
                self.load(device)
            _, index, run, workspace_bytes = self._last = device, device.index, *self.entries[device]
        stream = 0
        if index is not None:
            if index != _current_gpu():
                with torch.cuda.device(index):
                    return self.launch(device, *words)
            stream = _current_stream(index)
        workspace = workspace_bytes and uninitialised((workspace_bytes(words, 0, 0),), (1,), torch.uint8, device)
        if error := run(words, workspace.data_ptr() if workspace_bytes else 0, stream):
            message = ctypes.string_at(error).decode()
            raise (IndexError if message.startswith("index out of range") else RuntimeError)(message)
        return None


def uninitialised(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """A new tensor. It is made past the dispatcher, unless a dispatch mode would want to see it."""
    index = device.index
    if index is None or _dispatch_modes() or index != _current_gpu():
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return _allocate_on_gpu(shape, strides, dtype)  # type: ignore[no-any-return]


def write_channels(joined: torch.Tensor, piece: torch.Tensor, start: int) -> Any:
    """Puts one piece of a `cat` in its place, where no kernel does."""
    written = joined.data  # whose version no view that was taken of the other channels checks
    written.narrow(1, start, piece.shape[1]).copy_(piece.detach())
    return forward_only(written, joined, piece) if torch.is_grad_enabled() else written


def require(condition: bool, wanted: str) -> None:
    if not condition:
        raise ValueError(f"ModelNew needs {wanted}. Tune it again for anything else.")


def require_eager_call(device: torch.device) -> None:
    """Kernels run past PyTorch's dispatcher, so whatever works through that would leave them out."""
    if _any_autocast():
        require(not torch.is_autocast_enabled(device.type), "autocast to be off, as each operation has one type")
    if forward_ad._current_level >= 0 or _transforming():
        require(False, "to run outside forward-mode AD and torch.func, which its kernels have no rules for")
    if _jit_tracing():
        require(False, "to run outside torch.jit.trace, which cannot record its kernels")
    if _dispatch_modes() or _function_modes():
        modes = [torch._C._get_dispatch_stack_at(at) for at in range(_dispatch_modes())]
        blind = not all(getattr(mode, "only_allocates", False) for mode in modes)
        blind |= torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
        require(not blind, "to run outside make_fx, torch.export and dispatch modes, which cannot see its kernels")


def require_tf32_convolutions(device: torch.device) -> None:
    if device.index is not None and _CONVOLUTIONS.fp32_precision != "tf32":  # the host has no such flag
        require(False, "TF32 to be allowed in cuDNN's convolutions, as it was when they were tuned")


def comparable(value: Any) -> Any:
    """A constructor's argument as a literal: tensors by their shape, and other objects by their name."""
    if isinstance(value, list | tuple):
        return [comparable(item) for item in value]
    if isinstance(value, dict):
        return {str(key): comparable(item) for key, item in value.items()}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return getattr(value, "__name__", None) or repr(value).partition(" at 0x")[0]


def require_values(names: Sequence[str], given: Sequence[Any], compiled_in: Sequence[Any]) -> None:
    for name, value, wanted in zip(names, given, compiled_in, strict=True):
        if not _is_like(value, wanted):
            require(False, f"{name} = {wanted!r}, not {comparable(value)!r}".replace("Ellipsis", "a tensor"))


def _is_like(value: Any, wanted: Any) -> bool:
    """An ellipsis stands for anything. The order of a dict counts, as forward may loop over it."""
    if isinstance(value, dict) and isinstance(wanted, dict):
        return list(map(str, value)) == list(wanted) and all(map(_is_like, value.values(), wanted.values()))
    if isinstance(value, list | tuple) and isinstance(wanted, list):
        return len(value) == len(wanted) and all(map(_is_like, value, wanted))
    found = comparable(value)  # 2 is not 2.0, which would promote an integer tensor
    return wanted is ... or (type(found) is type(wanted) and found == wanted)


def shape_of(tensor: Any, name: str, dtype: torch.dtype, rank: int, fixed: Sequence[tuple[int, int]]) -> torch.Size:
    """Checks an input. `fixed` holds the (dimension, size) of what is compiled in."""
    if type(tensor) not in PLAIN_TENSORS:
        require(False, f"{name} to be a tensor, not {type(tensor).__name__}")
    shape: torch.Size = tensor.shape
    fits = tensor.dtype is dtype and len(shape) == rank
    for dim, size in fixed:
        fits = fits and shape[dim] == size
    if not fits:
        pattern = ", ".join(str(dict(fixed).get(dim, "any")) for dim in range(rank))
        require(False, f"{name} to be {dtype} of shape ({pattern}), not {tensor.dtype} of shape {tuple(shape)}")
    return shape


def dense(
    tensor: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, updated: bool = False
) -> torch.Tensor:
    """The tensor as kernels take it: contiguous and 16-byte aligned. Only copied where it is not."""
    if not shape and not updated and tensor.is_cpu:
        tensor = tensor.to(device)  # PyTorch lets a 0-d CPU tensor meet any other
    if tensor.shape != shape or tensor.dtype is not dtype or tensor.device != device:
        found = f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        require(False, f"{dtype} of shape {shape} on {device} where it found {found}")
    if tensor.is_contiguous() and (updated or tensor.data_ptr() % 16 == 0) and not tensor._is_zerotensor():
        return tensor
    require(not updated, "contiguous buffers")
    return tensor.clone(memory_format=torch.contiguous_format)


def with_attributes(kind: Any, attributes: Mapping[str, Any]) -> Any:
    """An object as forward returned it. Its constructor has had its effect on those already."""
    made = object.__new__(kind) if kind.__new__ is object.__new__ else kind()
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    return made


class NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, boxed_output: list[torch.Tensor], *sources: torch.Tensor) -> torch.Tensor:
        return boxed_output[0]

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise RuntimeError("ModelNew has no backward: its kernels compute only the forward.")


def forward_only(output: torch.Tensor, *sources: torch.Tensor) -> Any:
    """Makes backward() fail loudly, where it would otherwise leave gradients out."""
    if any(source.requires_grad for source in sources):
        return NoBackward.apply([output], *sources)  # type: ignore[no-untyped-call]
    return output

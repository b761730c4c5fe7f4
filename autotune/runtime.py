"""What every submission carries with it: building, checking operands and launching.

Everything below this docstring is copied into each export, and the search runs the same code.
It may import only torch and the standard library, and it must satisfy KernelBench's static checker.
"""

import ctypes
import hashlib
import os
import struct
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.cpp_extension import get_default_build_root, load_inline

CUDA_FLAGS = ["-O3", "-Xptxas=-v", "-Xcompiler=-fvisibility=hidden"]
CUDA_FLAGS += ["-D_GLIBCXX_BITS_SPECFUN_H"]  # skips <cmath>'s Bessel functions, a quarter of the build time
HOST_FLAGS = ["-O1", "-w", "-fvisibility=hidden", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
HOST_FLAGS += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]  # as strict as a GPU
HOST_FLAGS += ["-D_GLIBCXX_BITS_SPECFUN_H"]


def architecture(device: torch.device) -> str:
    return "{}{}".format(*torch.cuda.get_device_capability(device)) if device.type == "cuda" else "host"


def compile_library(source: str, arch: str, folder: str, verbose: bool = False) -> str:
    """Without torch's headers this takes seconds, not most of a minute. Returns the library's path."""
    on_host = arch == "host"
    arch = "90a" if arch == "90" else arch  # Hopper's own instructions, such as wgmma
    source = source.encode("ascii", "backslashreplace").decode()  # torch writes it in the locale's encoding
    path = load_inline(
        "kernel_" + hashlib.sha256(folder.encode()).hexdigest()[:16],
        cpp_sources=source if on_host else "",
        cuda_sources=None if on_host else source,
        extra_cflags=HOST_FLAGS if on_host else [],
        extra_cuda_cflags=[*CUDA_FLAGS, f"-gencode=arch=compute_{arch},code=sm_{arch}"],
        build_directory=folder,
        verbose=verbose,
        is_python_module=False,
        no_implicit_headers=True,
    )
    return str(path)


def library_for(source: str, device: torch.device) -> str:
    """Built in a private folder and then renamed, so that a killed build leaves no lock behind."""
    arch = architecture(device)
    root = os.path.join(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root(), "autotune")
    name = hashlib.sha256(repr((source, arch, CUDA_FLAGS, HOST_FLAGS, torch.__version__)).encode()).hexdigest()
    path = os.path.join(root, name[:24] + ".so")
    if not os.path.exists(path):
        os.makedirs(root, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as folder:
            os.replace(compile_library(source, arch, folder), path)
    return path


class Kernel:
    """The CUDA of one stage, built at its first call on a device."""

    def __init__(self, preludes: Mapping[str, str], body: str, words: int) -> None:
        self.preludes, self.body, self.pack = preludes, body, struct.Struct(f"{words}q").pack
        self.libraries: dict[torch.device, tuple[Any, Any]] = {}

    def load(self, device: torch.device, path: str | None = None) -> tuple[Any, Any]:
        if path is None:
            require(device.type in self.preludes, f"tensors on {' or '.join(self.preludes)}, not on {device}")
            path = library_for(self.preludes[device.type] + self.body, device)
        library = ctypes.CDLL(path)
        library.run.argtypes, library.run.restype = [ctypes.c_char_p, ctypes.c_void_p], ctypes.c_char_p
        workspace_bytes = getattr(library, "workspace_bytes", None)
        if workspace_bytes:
            workspace_bytes.restype = ctypes.c_int64
        self.libraries[device] = library, workspace_bytes
        return library, workspace_bytes

    def __call__(self, device: torch.device, *words: int) -> None:
        """Fills the kernel's `Arguments` with pointers and sizes, adds the workspace, and runs it."""
        library, workspace_bytes = self.libraries.get(device) or self.load(device)
        stream, index = None, device.index
        if index is not None:
            # The public spellings of these two take longer than a small kernel runs.
            if index != torch._C._cuda_getDevice():
                with torch.cuda.device(index):
                    return self(device, *words)
            stream = torch._C._cuda_getCurrentRawStream(index)
        arguments = self.pack(*words, 0)
        if workspace_bytes:
            workspace = torch.empty(workspace_bytes(arguments), dtype=torch.uint8, device=device)
            arguments = self.pack(*words, workspace.data_ptr())
        if error := library.run(arguments, stream):
            raise RuntimeError(error.decode())
        return None


def require(condition: bool, wanted: str) -> None:
    if not condition:
        raise ValueError(f"ModelNew needs {wanted}. Tune it again for anything else.")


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
    if given == compiled_in:
        return
    for name, value, wanted in zip(names, given, compiled_in, strict=True):
        if comparable(value) != wanted:
            require(False, f"{name} = {wanted!r}, not {value!r}")


def shape_of(tensor: Any, name: str, dtype: torch.dtype, rank: int, fixed: Sequence[tuple[int, int]]) -> torch.Size:
    """Checks an input. `fixed` holds the (dimension, size) of what is compiled in."""
    if not isinstance(tensor, torch.Tensor):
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
    if tensor.is_contiguous() and (updated or tensor.data_ptr() % 16 == 0):
        return tensor
    require(not updated, "contiguous buffers")
    return tensor.clone(memory_format=torch.contiguous_format)


class NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, boxed_output: list[torch.Tensor], *sources: torch.Tensor) -> torch.Tensor:
        return boxed_output[0]

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise RuntimeError("ModelNew has no backward: its kernels compute only the forward.")


def forward_only(output: torch.Tensor, *sources: torch.Tensor) -> Any:
    """Makes backward() fail loudly, where it would otherwise leave gradients out."""
    if torch.is_grad_enabled() and any(source.requires_grad for source in sources):
        return NoBackward.apply([output], *sources)  # type: ignore[no-untyped-call]
    return output

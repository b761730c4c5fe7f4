"""What every export carries with it: building, checking operands and launching.

The modules of this package are copied into exports, less their docstrings, and the search runs the same code.
They import only torch, the standard library and each other, parse under Python 3.10, and, but for `operator`,
satisfy KernelBench's static checker.
"""

import ctypes
import hashlib
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils.cpp_extension import COMMON_NVCC_FLAGS, CUDA_HOME, include_paths, load_inline

CUDA_FLAGS = ["-O1", "-Xptxas=-v", "-Xcompiler=-fvisibility=hidden"]  # -O is for the host's code alone
CUDA_FLAGS += ["-D_GLIBCXX_BITS_SPECFUN_H"]  # skips <cmath>'s Bessel functions, a quarter of the build time
HOST_FLAGS = ["-O1", "-w", "-fvisibility=hidden", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
HOST_FLAGS += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]  # as strict as a GPU
HOST_FLAGS += ["-D_GLIBCXX_BITS_SPECFUN_H"]
# The include guards of long headers, and the names for which a source needs them.
_RARE_HEADERS = {
    "__SM_32_INTRINSICS_H__": r"__ld[cl]|__st[cw]|__funnel|(char|short|int|long|double)[24]\b|\bfloat2\b",
    "__SM_60_ATOMIC_FUNCTIONS_H__": "atomic[A-Z]",
}
# The compilers spend much of their short lives in page faults.
_LARGE_PAGES = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1:glibc.malloc.top_pad=33554432"

# The public spellings of these take longer than a small kernel runs. torch.compile's own code calls the same.
_current_gpu: Any = getattr(torch._C, "_cuda_getDevice", lambda: None)
_current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
_allocate_on_gpu: Any = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_TensorGuards: Any = torch._C._dynamo.guards.TensorGuards  # type: ignore[attr-defined]
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._len_torch_function_stack
_any_autocast = torch._C._is_any_autocast_enabled
_jit_tracing = torch._C._get_tracing_state
_transforming = torch._C._are_functorch_transforms_active

_CONVOLUTIONS: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)  # a subclass may have no memory, or operations of its own

PYTHON_ENTRY = r"""// Makes a Python function of `run` or `workspace_bytes`: ctypes is slow to call them.
namespace python {
struct Object;
extern "C" {  // of the stable ABI, declared here because Python.h may not be installed
long long PyLong_AsLongLong(Object*);
Object* PyLong_FromLongLong(long long);
long PyTuple_Size(Object*);
Object* PyTuple_GetItem(Object*, long);
Object* PyErr_Occurred();
Object* PyCFunction_NewEx(void* definition, Object* self, Object* module);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

// Given the fields of Arguments as a tuple, then the workspace and the stream.
static Object* call(Object* address, Object* const* given, long) {
  const long count = PyTuple_Size(given[0]);
  long long words[count + 1];
  for (long i = 0; i < count; ++i) words[i] = PyLong_AsLongLong(PyTuple_GetItem(given[0], i));
  words[count] = PyLong_AsLongLong(given[1]);
  const auto function = (long long (*)(const void*, long long))PyLong_AsLongLong(address);
  const long long stream = PyLong_AsLongLong(given[2]);
  if (PyErr_Occurred()) return nullptr;
  void* thread = PyEval_SaveThread();
  const long long result = function(words, stream);
  PyEval_RestoreThread(thread);
  return PyLong_FromLongLong(result);
}

extern "C" __attribute__((visibility("default"))) Object* python_entry(void* function) {
  constexpr int METH_FASTCALL = 0x80;
  struct PyMethodDef { const char* name; void* call; int flags; const char* doc; };
  static PyMethodDef definition{"entry", (void*)call, METH_FASTCALL, nullptr};
  return PyCFunction_NewEx(&definition, PyLong_FromLongLong((long long)function), nullptr);
}
}  // namespace python
"""


def architecture(device: torch.device) -> str:
    return "{}{}".format(*torch.cuda.get_device_capability(device)) if device.type == "cuda" else "host"


def compiler_flags(source: str, arch: str) -> list[str]:
    if arch == "host":
        return ["-std=c++17", *HOST_FLAGS]
    arch = "90a" if arch == "90" else arch  # Hopper's own instructions, such as wgmma
    flags = ["-std=c++17", *CUDA_FLAGS, f"-gencode=arch=compute_{arch},code=sm_{arch}"]
    if "#include <cuda_runtime.h>" in source:
        return [*flags, *(f"-isystem={path}" for path in include_paths())]
    unused = (guard for guard, names in _RARE_HEADERS.items() if not re.search(names, source))
    return [*flags, *(f"-D{guard}" for guard in ("__CUDA_RUNTIME_H__", *unused))]  # see cuda_headers.h


def _translation_unit(source: str) -> str:
    """In ASCII, as torch writes it in the locale's encoding."""
    return f"{PYTHON_ENTRY}#line 1\n{source}".encode("ascii", "backslashreplace").decode()


def prepare_build(source: str, arch: str, folder: Path) -> None:
    """Writes the source, and the `build.sh` that makes `kernel.so` of it.

    These are load_inline's commands, less its checks of versions, its list of headers and its link against torch.
    """
    cxx, flags = shlex.split(os.environ.get("CXX", "c++")), compiler_flags(source, arch)
    if arch == "host":
        file, compiler, libraries = "main.cpp", [*cxx, "-fPIC"], []
    else:
        home = CUDA_HOME or "/usr/local/cuda"
        compiler = shlex.split(os.environ.get("PYTORCH_NVCC", "")) or [f"{home}/bin/nvcc"]
        compiler += ["-ccbin", os.environ["CC"]] if "CC" in os.environ else ["-Xcompiler=-ftrack-macro-expansion=0"]
        compiler += [*COMMON_NVCC_FLAGS, "-Xcompiler=-fPIC"]
        file, libraries = "cuda.cu", [f"-L{home}/lib64", f"-L{home}/lib", "-lcudart"]
    if "CXX" not in os.environ and shutil.which("ld.gold"):  # it takes half as long to read libstdc++
        libraries.append("-fuse-ld=gold")
    compiling = shlex.join([*compiler, *flags, "-c", file, "-o", "main.o"])
    linking = shlex.join([*cxx, "main.o", "-shared", *libraries, "-o", "kernel.so"])
    (folder / file).write_text(_translation_unit(source))
    (folder / "build.sh").write_text(f"{_LARGE_PAGES} {compiling} && {linking} && : > done\n")


def _build_inline(source: str, arch: str, folder: str) -> Path:
    """Without torch's headers this takes a second or two, not most of a minute."""
    if not shutil.which("ninja"):  # pip puts it beside Python, which is on the PATH only in an activated environment
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
    on_host, flags = arch == "host", compiler_flags(source, arch)
    path = load_inline(
        "kernel_" + hashlib.sha256(folder.encode()).hexdigest()[:16],
        cpp_sources=_translation_unit(source) * on_host,
        cuda_sources=None if on_host else _translation_unit(source),
        extra_cflags=flags if on_host else None,
        extra_cuda_cflags=list(map(shlex.quote, flags)),
        build_directory=folder,
        is_python_module=False,
        no_implicit_headers=True,
    )
    return Path(str(path))


def library_name(source: str, arch: str) -> str:
    """How a library's file name starts. It ends in a checksum: loading one that was cut short would kill a process."""
    recipe = (source, arch, PYTHON_ENTRY, CUDA_FLAGS, HOST_FLAGS, str(torch.__version__))
    return hashlib.sha256(repr(recipe).encode()).hexdigest()[:24]


def _library_folder() -> Path:
    """Unless torch is given a folder for its builds, this is autotune's cache, which holds what searches have built."""
    if extensions := os.environ.get("TORCH_EXTENSIONS_DIR"):
        return Path(extensions, "autotune")
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "autotune")
    return Path(os.environ.get("AUTOTUNE_CACHE") or default).absolute()


def _ending_of(library: Path) -> str:
    return f"-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"


def _find_library(name: str) -> Path | None:
    return next((path for path in _library_folder().glob(f"{name}-*.so") if path.name.endswith(_ending_of(path))), None)


def _private_folder() -> "tempfile.TemporaryDirectory[str]":
    """Libraries are built in one of these and then renamed, so that a killed build leaves no lock."""
    _library_folder().mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=_library_folder())


def _keep_library(library: Path, name: str) -> Path:
    return library.replace(_library_folder() / f"{name}{_ending_of(library)}")


def library_for(source: str, device: torch.device) -> str:
    """The path of the source's library, which is built if it is missing."""
    arch = architecture(device)
    if found := _find_library(name := library_name(source, arch)):
        return str(found)
    with _private_folder() as folder:
        return str(_keep_library(_build_inline(source, arch, folder), name))


def build_all(sources: Iterable[str], device: torch.device) -> None:
    """Builds the missing libraries side by side. A lone one is left to `library_for`, and so is telling of errors."""
    arch = architecture(device)
    missing = {name: source for source in sources if not _find_library(name := library_name(source, arch))}
    if len(missing) < 2:
        return
    names = sorted(missing, key=lambda name: -len(missing[name]))  # the slowest should not start last
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    with _private_folder() as folder:
        for name in names:
            Path(folder, name).mkdir()
            prepare_build(missing[name], arch, Path(folder, name))
        command = ["xargs", "-P", jobs, "-I{}", "sh", "-c", "cd {} && sh build.sh"]
        subprocess.run(command, input="\n".join(names).encode(), cwd=folder, capture_output=True, check=False)
        for done in Path(folder).glob("*/done"):
            _keep_library(done.with_name("kernel.so"), done.parent.name)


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
        wanted = " or ".join(
            f"sm_{low}" + ("" if high == low else f" to sm_{high}" if high else " on") for low, high in self.runs_on
        )
        require(
            any(low <= found <= (high or found) for low, high in self.runs_on), f"a GPU of {wanted}, not sm_{found}"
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
    if tensor.is_contiguous() and (updated or tensor.data_ptr() % 16 == 0):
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

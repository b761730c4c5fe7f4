"""Building a kernel's library, and finding one that has been built."""

import functools
import glob
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

_USUAL_NVCC = "/usr/local/cuda/bin/nvcc"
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
PREBUILT: list[Any] = []  # the binaries that `export --prebuilt` put at the end of the file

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


def arch_name(arch: str) -> str:
    return "the host" if arch == "host" else f"sm_{arch}"


def _cpp_extension() -> Any:
    """Only a build needs it, and it needs setuptools."""
    from torch.utils import cpp_extension

    return cpp_extension


def cuda_home() -> str:
    """A torch for the CPU looks for no toolkit, though it can write an export for a GPU."""
    if named := _cpp_extension().CUDA_HOME or os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return str(named)
    nvcc = shutil.which(_USUAL_NVCC) or shutil.which("nvcc") or _USUAL_NVCC  # that on the PATH is often a wrapper
    return str(Path(nvcc).absolute().parents[1])


def parallel_builds() -> int:
    return int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0)))


def compiler_flags(source: str, arch: str) -> list[str]:
    if arch == "host":
        return ["-std=c++17", *HOST_FLAGS]
    arch = "90a" if arch == "90" else arch  # Hopper's own instructions, such as wgmma
    flags = ["-std=c++17", *CUDA_FLAGS, f"-gencode=arch=compute_{arch},code=sm_{arch}"]
    if "#include <cuda_runtime.h>" in source:
        return [*flags, *(f"-isystem={path}" for path in _cpp_extension().include_paths())]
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
        home = cuda_home()
        compiler = shlex.split(os.environ.get("PYTORCH_NVCC", "")) or [f"{home}/bin/nvcc"]
        compiler += ["-ccbin", os.environ["CC"]] if "CC" in os.environ else ["-Xcompiler=-ftrack-macro-expansion=0"]
        compiler += [*_cpp_extension().COMMON_NVCC_FLAGS, "-Xcompiler=-fPIC"]
        file, libraries = "cuda.cu", [f"-L{home}/lib64", f"-L{home}/lib", "-lcudart"]
    if "CXX" not in os.environ and shutil.which("ld.gold"):  # it takes half as long to read libstdc++
        libraries.append("-fuse-ld=gold")
    compiling = shlex.join([*compiler, *flags, "-c", file, "-o", "main.o"])
    linking = shlex.join([*cxx, "main.o", "-shared", *libraries, "-o", "kernel.so"])
    (folder / file).write_text(_translation_unit(source))
    (folder / "build.sh").write_text(f"{_LARGE_PAGES} {compiling} && {linking} && : > done\n")


class ToolchainError(RuntimeError):
    """No kernel can be built on this machine, whatever its source and its inputs."""


def _require_toolchain(arch: str, why_needed: str) -> None:
    if not shutil.which("ninja"):  # pip puts it beside Python, which is on the PATH only in an activated environment
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    if lack := _toolchain_lack(arch):
        raise ToolchainError(f"ModelNew cannot build its kernels: {why_needed and why_needed + ', and '}{lack}.")


def _toolchain_lack(arch: str) -> str:
    if not importlib.util.find_spec("setuptools"):
        return "there is no setuptools, without which torch builds nothing. Install it with `pip install setuptools`"
    cxx = [*shlex.split(os.environ.get("CXX", "")), "c++"][0]
    nvcc = [*shlex.split(os.environ.get("PYTORCH_NVCC", "")), f"{cuda_home()}/bin/nvcc"][0]
    if arch != "host" and not shutil.which(nvcc):
        return f"there is no nvcc at {nvcc}. Install the CUDA toolkit, and set CUDA_HOME to its folder"
    if not shutil.which(cxx):
        return f"there is no C++ compiler {cxx}. Install g++, or name one in CXX"
    if arch != "host" and (known := gpus_known_to(nvcc)) and f"sm_{arch}" not in known:
        return f"{nvcc} does not know this GPU, sm_{arch}. Install a CUDA toolkit that does, and set CUDA_HOME to it"
    if not shutil.which("ninja"):
        return "there is no ninja. Install it with `pip install ninja`"
    nearest = next(filter(os.path.exists, [_library_folder(), *_library_folder().parents]))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        return f"{_library_folder()} cannot be written. Name another folder for builds in TORCH_EXTENSIONS_DIR"
    return ""


@functools.cache
def gpus_known_to(nvcc: str) -> list[str]:
    if not shutil.which(nvcc):
        return []
    return subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True, check=False).stdout.split()


def _build_inline(source: str, arch: str, folder: str) -> Path:
    """Without torch's headers this takes a second or two, not most of a minute."""
    on_host, flags = arch == "host", compiler_flags(source, arch)
    path = _cpp_extension().load_inline(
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


def source_digest(source: str) -> str:
    """Of all in an export that decides what its source compiles to. Editors strip the ends of lines."""
    lines = [line.rstrip(" \t") for line in (PYTHON_ENTRY + source).split("\n")]
    return hashlib.sha256(ascii((lines, CUDA_FLAGS, HOST_FLAGS)).encode()).hexdigest()[:24]


def library_name(source: str, arch: str) -> str:
    """How a library's file name starts. It ends in a checksum: loading one that was cut short would kill a process."""
    recipe = (source_digest(source), arch, str(torch.__version__))  # load_inline links against torch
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
    paths = map(Path, glob.glob(f"{glob.escape(str(_library_folder()))}/{name}-*.so"))  # the home may be unreadable
    return next((path for path in paths if path.name.endswith(_ending_of(path))), None)


def _private_folder() -> "tempfile.TemporaryDirectory[str]":
    """Libraries are built in one of these and then renamed, so that a killed build leaves no lock."""
    _library_folder().mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=_library_folder())


def _keep_library(library: Path, name: str) -> Path:
    return library.replace(_library_folder() / f"{name}{_ending_of(library)}")


def _prebuilt(source: str, arch: str) -> tuple[str, str]:
    """The path of the export's own binary, or else why it has none for this source."""
    return PREBUILT[-1].find(source, arch) if PREBUILT else ("", "")


def library_for(source: str, device: torch.device) -> str:
    """The path of the source's library, which is built if it is missing."""
    arch = architecture(device)
    path, failure = _prebuilt(source, arch)
    if path:
        return path
    if not (found := _find_library(name := library_name(source, arch))):
        _require_toolchain(arch, failure)
        with _private_folder() as folder:
            found = _keep_library(_build_inline(source, arch, folder), name)
    if failure:
        warnings.warn(f"ModelNew is built from source: {failure}.", stacklevel=1)
    return str(found)


def build_all(sources: Iterable[str], device: torch.device) -> None:
    """Builds the missing libraries side by side. A lone one is left to `library_for`, and so is telling of errors."""
    arch = architecture(device)
    sources = [source for source in sources if not _prebuilt(source, arch)[0]]
    missing = {name: source for source in sources if not _find_library(name := library_name(source, arch))}
    if len(missing) < 2:
        return
    _require_toolchain(arch, _prebuilt(sources[0], arch)[1])
    names = sorted(missing, key=lambda name: -len(missing[name]))  # the slowest should not start last
    with _private_folder() as folder:
        for name in names:
            Path(folder, name).mkdir()
            prepare_build(missing[name], arch, Path(folder, name))
        command = ["xargs", "-P", str(parallel_builds()), "-I{}", "sh", "-c", "cd {} && sh build.sh"]
        subprocess.run(command, input="\n".join(names).encode(), cwd=folder, capture_output=True, check=False)
        for done in Path(folder).glob("*/done"):
            _keep_library(done.with_name("kernel.so"), done.parent.name)

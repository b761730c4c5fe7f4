"""The programs that a build needs, and how to get the missing ones."""

import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from autotune.errors import InputError

HOST_KERNEL, CUDA_KERNEL = "host kernel", "CUDA kernel"  # the checks that build one and run it
ANY_REMEDY = "Mend the compiler, or name another: a C++17 one in CXX and CC, or a CUDA toolkit in CUDA_HOME."


@dataclass(frozen=True)
class Check:
    name: str
    found: str | None
    remedy: str


def ninja() -> Check:
    return Check("ninja", version_of("ninja"), "Install it with `pip install ninja`.")


def cxx() -> Check:
    command = shlex.split(os.environ.get("CXX", "c++"))  # such as `ccache g++`
    remedy = f"`{shlex.join(command)}` does not run. Install g++, or name a compiler in CXX."
    return Check("C++ compiler", version_of(*command), remedy)


def nvcc() -> Check:
    remedy = f"{_nvcc_path()} does not run. Install the CUDA toolkit, and put its nvcc on PATH or set CUDA_HOME."
    return Check("nvcc", version_of(str(_nvcc_path()), containing="release"), remedy)


def remedy_for(error: str) -> str | None:
    """The remedy for a build's error that is the toolchain's, and that any kernel would meet."""
    if re.search(r"-lcudart|cuda_runtime\.h: No such|(cicc|cudafe\+\+|ptxas|fatbinary): (command )?not found", error):
        return (
            f"torch takes {_nvcc_path().parents[1]} for the CUDA toolkit. "
            f"Set CUDA_HOME to the folder with its bin, include and lib64{_toolkit_hint()}."
        )
    if "Unsupported gpu architecture" in error:
        return "This nvcc does not know the GPU. Install a CUDA toolkit that does, and set CUDA_HOME to it."
    if re.search(r"unsupported (GNU|clang) version", error):
        return "Name a compiler that this nvcc supports in CC."
    if re.search(r"cannot find -l|unable to find library", error):
        return "Install that library, or add its folder to LIBRARY_PATH."
    if "failed to map segment" in error:
        return "The build cache may be mounted noexec. Name another folder for builds in AUTOTUNE_CACHE."
    if "cannot open shared object file" in error:
        return "Add that library's folder to LD_LIBRARY_PATH."
    return None


def _nvcc_path() -> Path:
    """The nvcc that torch's extension builder takes."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return (Path(home, "bin", "nvcc") if home else Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc")).absolute()


def _toolkit_hint() -> str:
    """Words on where the toolkit lies, which nvcc knows even behind a wrapper or a link."""
    steps = output_of(str(_nvcc_path().resolve()), "--dryrun", "-E", "-x", "cu", os.devnull, stream="stderr")
    top = re.search(r"^#\$ TOP=(.+)", steps or "", re.MULTILINE)
    return f", which nvcc says is {Path(top[1]).resolve()}" if top else ""


def require_compiler(device_type: str, *, with_ninja: bool = True) -> str:
    """The version of the compiler that decides the device's code."""
    checks = [*([ninja()] if with_ninja else []), cxx(), *([nvcc()] if device_type == "cuda" else [])]
    for check in checks:
        if check.found is None:
            raise InputError(f"No {check.name} was found. {check.remedy}")
    return checks[-1].found or ""


def version_of(*command: str, containing: str = "") -> str | None:
    output = output_of(*command, "--version") or ""
    return next((line.strip() for line in output.splitlines() if containing in line), None)


def nvidia_smi(query: str, *options: str) -> str | None:
    output = output_of("nvidia-smi", f"--query-gpu={query}", "--format=csv,noheader,nounits", *options)
    return output.strip().partition("\n")[0] if output else None


def output_of(*command: str, stream: str = "stdout") -> str | None:
    try:
        return str(getattr(subprocess.run(command, capture_output=True, text=True, timeout=30, check=True), stream))
    except (OSError, subprocess.SubprocessError):
        return None

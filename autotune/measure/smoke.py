"""The kernel that `doctor` builds and runs: that a compiler answers does not show that it can make a library."""

import ctypes
from collections.abc import Sequence

import torch

from autotune import runtime
from autotune.codegen.cuda import prelude
from autotune.errors import InputError
from autotune.fusion.space import Target
from autotune.measure.build.builder import compile_in
from autotune.measure.build.cache import private_folder
from autotune.measure.build.toolchain import CUDA_KERNEL, HOST_KERNEL, Check, remedy_for

_THREADS = 32
_SOURCE = f"""
__global__ void number_threads(int* out) {{ out[threadIdx.x] = threadIdx.x; }}
EXPORTED Error run(int* out) {{ return launch(number_threads, dim3(1), dim3({_THREADS}), 0, Stream(), out); }}
"""


def on_host() -> Check:
    return _check(HOST_KERNEL, "cpu", {"host": torch.device("cpu")})


def on_gpus(gpus: Sequence[torch.device]) -> Check:
    """On one GPU of each architecture. With none it is only built."""
    targets: dict[str, torch.device | None] = {runtime.architecture(gpu): gpu for gpu in reversed(gpus)}
    return _check(CUDA_KERNEL, "cuda", targets or {str(Target.capability): None})


def _check(name: str, device_type: str, targets: dict[str, torch.device | None]) -> Check:
    done = []
    for arch, device in targets.items():
        try:
            with private_folder() as folder:
                build = compile_in(folder, prelude(device_type) + _SOURCE, arch)
                if build.library is None:
                    remedy = remedy_for(build.error) or "Mend the compiler, or name another in CXX or CUDA_HOME."
                    return Check(name, None, f"It does not build: {build.error.rstrip('.')}. {remedy}")
                if device and (error := _run(build.library, device)):
                    remedy = "Install a driver that supports nvcc's version of CUDA, and see that the GPU is free."
                    return Check(name, None, f"It fails on {device}: {error}. {remedy * (device_type == 'cuda')}")
        except (InputError, OSError) as error:
            return Check(name, None, f"{str(error).rstrip('.')}. Name another folder for builds in AUTOTUNE_CACHE.")
        done.append(f"built{f' for sm_{arch}' * (device_type == 'cuda')}{' and run' if device else ''}")
    return Check(name, ", ".join(done), "")


def _run(library: str, device: torch.device) -> str | None:
    """What went wrong, if anything."""
    run = ctypes.CDLL(library).run
    run.argtypes, run.restype = [ctypes.c_void_p], ctypes.c_char_p
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        out = torch.zeros(_THREADS, dtype=torch.int32, device=device)
        if error := run(out.data_ptr()):
            return str(error.decode())
        return None if out.tolist() == list(range(_THREADS)) else "its result is wrong"
    except RuntimeError as raised:
        return str(raised).partition("\n")[0]

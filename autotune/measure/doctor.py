"""What `doctor` checks. That a compiler answers does not show that it can make a library, so it also builds one."""

from collections.abc import Mapping

import torch

from autotune import runtime
from autotune.codegen.cuda import prelude
from autotune.errors import InputError
from autotune.fusion.space import Target
from autotune.measure.build import toolchain
from autotune.measure.build.builder import compile_in
from autotune.measure.build.cache import private_folder
from autotune.measure.build.toolchain import CUDA_KERNEL, HOST_KERNEL, Check
from autotune.runtime import building

INSTALL_TORCH = "Install a CUDA build of torch, from https://pytorch.org/get-started/locally/."
_THREADS = 32
_SOURCE = f"""
__global__ void number_threads(int* out) {{ out[threadIdx.x] = threadIdx.x; }}
EXPORTED Error run(int** out, Stream stream) {{
  return launch(number_threads, dim3(1), dim3({_THREADS}), 0, stream, *out);
}}
"""


def examine() -> list[Check]:
    """A check of everything that tuning on a GPU needs."""
    # NVML also counts the GPUs of a driver that is too old for CUDA to start.
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count()) if torch.cuda.is_available()]
    ninja, cxx, nvcc, built_for = toolchain.ninja(), toolchain.cxx(), toolchain.nvcc(), torch.version.cuda
    if built_for and nvcc.found and f"release {built_for.partition('.')[0]}." not in nvcc.found:
        mismatch = f"torch was built for CUDA {built_for}, but nvcc is: {nvcc.found}. Match their major versions."
        nvcc = Check("nvcc", None, mismatch)
    host = Check(HOST_KERNEL, None, "Not tried: it needs ninja and a C++ compiler.")
    cuda = Check(CUDA_KERNEL, None, "Not tried: it needs a host kernel, CUDA in torch and nvcc.")
    if ninja.found and cxx.found:
        host = _try_kernel(HOST_KERNEL, "cpu", {"host": torch.device("cpu")})
    if host.found and built_for and nvcc.found:
        one_of_each = {building.architecture(gpu): gpu for gpu in reversed(gpus)}
        cuda = _try_kernel(CUDA_KERNEL, "cuda", one_of_each or {str(Target.capability): None})
    driver, names = toolchain.nvidia_smi("driver_version"), ", ".join(map(torch.cuda.get_device_name, gpus))
    return [
        ninja,
        cxx,
        Check("torch", str(torch.__version__), ""),
        host,
        Check("CUDA in torch", built_for, INSTALL_TORCH),
        nvcc,
        Check("driver", driver, "Install NVIDIA's driver; `nvidia-smi` should then list the GPU."),
        Check("GPU", names or None, "Check the driver, the build of torch and CUDA_VISIBLE_DEVICES."),
        cuda,
    ]


def _try_kernel(name: str, device_type: str, targets: Mapping[str, torch.device | None]) -> Check:
    """Builds a kernel for each architecture, and runs it where there is a device for it."""
    done, on_gpu = [], device_type == "cuda"
    for arch, device in targets.items():
        try:
            with private_folder() as folder:
                build = compile_in(folder, prelude(device_type) + _SOURCE, arch)
                if build.library is None:
                    remedy = toolchain.remedy_for(build.error) or toolchain.ANY_REMEDY
                    return Check(name, None, f"It does not build: {build.error.rstrip('.')}. {remedy}")
                if device and (error := _error_of_run(build.library, device)):
                    remedy = "Install a driver that supports nvcc's version of CUDA, and see that the GPU is free."
                    return Check(name, None, f"It fails on {device}: {error}. {remedy * on_gpu}")
        except InputError as error:
            return Check(name, None, str(error))
        except OSError as error:
            return Check(name, None, f"{str(error).rstrip('.')}. Name another folder for builds in AUTOTUNE_CACHE.")
        done.append(f"built{f' for sm_{arch}' * on_gpu}{' and run' if device else ''}")
    return Check(name, ", ".join(done), "")


def _error_of_run(library: str, device: torch.device) -> str | None:
    kernel = runtime.Kernel({}, "")
    try:
        kernel.load(device, library)
        out = torch.zeros(_THREADS, dtype=torch.int32, device=device)
        kernel.launch(device, out.data_ptr())
        return None if out.tolist() == list(range(_THREADS)) else "its result is wrong"
    except RuntimeError as raised:
        return str(raised).partition("\n")[0]

"""What the worker finds out about the machine that it runs on."""

import platform
from typing import Any

import torch

from autotune import runtime
from autotune.errors import InputError
from autotune.fusion.space import Target
from autotune.measure import smoke
from autotune.measure.build import toolchain
from autotune.measure.build.toolchain import CUDA_KERNEL, HOST_KERNEL, Check
from autotune.workers.devices import Device

BUSY_PERCENT = 10
_CUDA_TORCH = "Install a CUDA build of torch: https://pytorch.org/get-started/locally/"


def describe_device(spec: str | None) -> Device:
    spec = spec or ("cuda" if torch.cuda.is_available() else "cpu")
    version = str(torch.__version__)
    if spec == "cpu":
        return Device(
            "cpu", spec, f"cpu ({platform.machine()})", "host", Target.shared_bytes, version, tuple(runtime.HOST_FLAGS)
        )
    index = int(spec.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise InputError(f"torch finds no GPU {spec}. Run `autotune doctor`, or use `--device cpu`.")
    properties: Any = torch.cuda.get_device_properties(index)
    return Device(
        "cuda",
        f"cuda:{index}",
        properties.name,
        runtime.architecture(torch.device("cuda", index)),
        properties.shared_memory_per_block_optin,
        version,
        tuple(runtime.CUDA_FLAGS),
        other_users(f"GPU-{properties.uuid}"),
    )


def other_users(gpu: str) -> tuple[str, ...]:
    """Ask before running anything, while all load is somebody else's."""
    load = _nvidia_smi("utilization.gpu", f"--id={gpu}") or ""
    if load.isdigit() and int(load) >= BUSY_PERCENT:
        return (f"Another process is using the GPU ({load}% busy), so timings are disturbed.",)
    return ()


def examine() -> list[Check]:
    """Everything that tuning on a GPU needs."""
    # NVML also counts the GPUs of a driver that is too old for CUDA to start.
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count()) if torch.cuda.is_available()]
    nvcc = toolchain.nvcc()
    built_for = torch.version.cuda
    if built_for and nvcc.found and f"release {built_for.partition('.')[0]}." not in nvcc.found:
        nvcc = Check(
            "nvcc",
            None,
            f"torch was built for CUDA {built_for}, but nvcc is: {nvcc.found}. Match their major versions.",
        )
    ninja, cxx = toolchain.ninja(), toolchain.cxx()
    host = smoke.on_host() if ninja.found and cxx.found else _untried(HOST_KERNEL, "ninja and a C++ compiler")
    can_build = host.found and built_for and nvcc.found
    cuda = smoke.on_gpus(gpus) if can_build else _untried(CUDA_KERNEL, "a host kernel, CUDA in torch and nvcc")
    return [
        ninja,
        cxx,
        Check("torch", str(torch.__version__), ""),
        host,
        Check("CUDA in torch", built_for, _CUDA_TORCH),
        nvcc,
        Check(
            "driver", _nvidia_smi("driver_version"), "Install NVIDIA's driver; `nvidia-smi` should then list the GPU."
        ),
        Check(
            "GPU",
            ", ".join(map(torch.cuda.get_device_name, gpus)) or None,
            "Check the driver, the build of torch and CUDA_VISIBLE_DEVICES.",
        ),
        cuda,
    ]


def _untried(name: str, needs: str) -> Check:
    return Check(name, None, f"Not tried: it needs {needs}.")


def _nvidia_smi(query: str, *options: str) -> str | None:
    output = toolchain.output_of("nvidia-smi", f"--query-gpu={query}", "--format=csv,noheader,nounits", *options)
    return output.strip().partition("\n")[0] if output else None

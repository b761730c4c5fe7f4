"""What a worker tells the coordinator about the machine that it runs on."""

import os
import platform
from typing import Any

import torch

from autotune.fusion.space import Target
from autotune.measure import doctor
from autotune.measure.build.cache import keep_files
from autotune.measure.build.toolchain import nvidia_smi, require_compiler
from autotune.runtime import building
from autotune.workers.devices import Device, NoGpuError

BUSY_PERCENT = 10


def describe_device(spec: str | None) -> Device:
    is_unused = not spec and not torch.cuda.is_available() and nvidia_smi("name")
    spec, version = spec or ("cuda" if torch.cuda.is_available() else "cpu"), str(torch.__version__)
    if spec == "cpu":
        name, flags = f"cpu ({platform.machine()})", tuple(building.HOST_FLAGS)
        unused = (f"Kernels run on the host, though this machine has a GPU. {_why_no_gpu()}",) if is_unused else ()
        return Device("cpu", spec, name, "host", Target.shared_bytes, version, flags, unused)
    index = int(spec.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        which = f" {spec}" * (spec != "cuda")
        raise NoGpuError(f"torch finds no GPU{which}. {_why_no_gpu()} `--device cpu` runs the kernels on the host.")
    gpu: Any = torch.cuda.get_device_properties(index)
    arch, shared_bytes = building.architecture(torch.device("cuda", index)), gpu.shared_memory_per_block_optin
    flags, warnings = tuple(building.CUDA_FLAGS), other_users(f"GPU-{gpu.uuid}")
    return Device("cuda", f"cuda:{index}", gpu.name, arch, shared_bytes, version, flags, warnings)


def _why_no_gpu() -> str:
    if not torch.version.cuda:
        return f"torch {torch.__version__} is built without CUDA. {doctor.INSTALL_TORCH}"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    hidden = "" if visible is None else f", with CUDA_VISIBLE_DEVICES={visible!r}"
    if count := torch.cuda.device_count() * torch.cuda.is_available():
        return f"It sees {', '.join(f'cuda:{index}' for index in range(count))}{hidden}."
    return f"CUDA does not start in torch{hidden}: `autotune doctor` checks the driver."


def other_users(gpu: str) -> tuple[str, ...]:
    """A warning if the GPU is busy. Ask before running anything, while all load is somebody else's."""
    load = nvidia_smi("utilization.gpu", f"--id={gpu}") or ""
    if load.isdigit() and int(load) >= BUSY_PERCENT:
        return (f"Another process is using the GPU ({load}% busy), so timings are disturbed.",)
    return ()


class Machine:
    """The calls of a worker that need no problem."""

    describe = staticmethod(describe_device)
    compiler = staticmethod(require_compiler)
    examine = staticmethod(doctor.examine)

    def gpus(self) -> list[str]:
        """The specs of all GPUs or, where there is none, one that `describe` will miss."""
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cuda"]

    def receive(self, library: bytes) -> str:
        """Keeps a library that another machine has built, and returns its path."""
        return str(keep_files({"kernel.so": library}) / "kernel.so")

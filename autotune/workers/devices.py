"""Devices: how --device names them, and what a worker says of one."""

import re
from dataclasses import dataclass

from autotune.errors import InputError

ALL = "all"


class NoGpuError(InputError):
    """The GPU that was asked for is not on this machine."""


@dataclass(frozen=True)
class Device:
    type: str  # "cuda" or "cpu"
    spec: str  # as torch spells it
    name: str
    arch: str
    shared_bytes: int
    torch: str
    flags: tuple[str, ...]
    warnings: tuple[str, ...] = ()

    @property
    def is_gpu(self) -> bool:
        return self.type == "cuda"


def device_specs(text: str) -> list[str]:
    """The devices that --device names: one for each worker, or only ALL."""
    specs = [spec.strip() for spec in text.split(",")]
    if specs == [ALL] or set(specs) == {"cpu"}:
        return specs
    if not all(re.fullmatch(r"cuda(:[0-9]{1,4})?", spec) for spec in specs):
        raise InputError(
            f"--device takes cpu, cuda or cuda:N, a list of one kind such as cuda:0,cuda:1, or all, not {text!r}."
        )
    if len({int(spec.partition(":")[2] or 0) for spec in specs}) < len(specs):
        raise InputError(f"--device {text} names a GPU twice. Two workers on one would disturb each other's timings.")
    return specs

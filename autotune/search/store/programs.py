"""Finished programs of live models. A study holds all that a bundle is built from, so an export needs no model."""

import base64
import json
import lzma
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from autotune.digest import digest
from autotune.errors import InputError

if TYPE_CHECKING:  # Optuna is slow to import
    from autotune.search.store.rows import Storage


@dataclass(frozen=True)
class StoredStage:
    keys: Sequence[str]  # of the layers that share it
    source: str | None  # None where it is left to PyTorch
    runs_on: Sequence[tuple[int, int | None]]  # ranges of compute capabilities


@dataclass(frozen=True)
class StoredProgram:
    name: str
    model: str  # the module or the function that Dynamo compiled, for a backward too
    within: Sequence[str]  # the classes of the modules that were being called
    key: str  # of its graph
    text: str | None  # None where PyTorch won
    stages: Mapping[str, StoredStage]
    launcher: str  # its source
    replayed: bool
    arch: str
    assumes: Sequence[str]  # of PyTorch's flags
    frozen: bool
    gated: Mapping[str, str]  # the gate, the device and torch's version
    is_final: bool  # False where its search was cut short
    templates: Mapping[str, Any] = field(default_factory=dict)  # the user's own, by the names of their layers
    stored_at: float = field(default_factory=time.time)


@dataclass(frozen=True)
class StoredStep:
    """The verdict on a training step's rewrites."""

    model: str
    key: str
    miss: str  # how they differ from autograd, or nothing


def store_program(storage: "Storage", program: StoredProgram, conditions: str) -> None:
    """It replaces an earlier one for the same graph, kind of GPU, flags and `conditions` on the sizes."""
    # Most of each source is the same headers.
    packed = base64.b64encode(lzma.compress(json.dumps(asdict(program)).encode(), preset=2)).decode()
    storage.write({f"program-{digest(program.key, program.arch, program.assumes, conditions)}": {"program": packed}})


def store_step(storage: "Storage", step: StoredStep) -> None:
    storage.write({f"step-{step.key}": {"step": asdict(step)}})


def holds_programs(storage: "Storage") -> bool:
    return bool(storage.attributes("step") or storage.attributes("program"))


def read_programs(storage: "Storage") -> list[StoredProgram]:
    """The latest first."""
    programs = []
    for name, found in storage.attributes("program").items():
        try:
            fields = json.loads(lzma.decompress(base64.b64decode(found["program"])))
        except (ValueError, lzma.LZMAError):
            raise InputError(f"The study's {name} is damaged. Restore the study, or tune into another.") from None
        stages = {stage: StoredStage(**each) for stage, each in fields["stages"].items()}
        programs.append(StoredProgram(**fields | {"stages": stages}))
    return sorted(programs, key=lambda program: -program.stored_at)


def read_steps(storage: "Storage") -> list[StoredStep]:
    return [StoredStep(**found["step"]) for found in storage.attributes("step").values()]

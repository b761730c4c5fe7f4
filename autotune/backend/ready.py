"""Gated programs in the build cache, from which a later process starts with no plan, no study and no build."""

import contextlib
import functools
import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx

from autotune.backend.keys import graph_key, step_key
from autotune.backend.settings import Settings
from autotune.digest import digest
from autotune.frontend.live.flags import flag_lines
from autotune.fusion.space import Config
from autotune.kernels.families import TEMPLATES
from autotune.measure.build.cache import cache_folder, is_whole, private_folder, writing_to_cache


@dataclass(frozen=True)
class Ready:
    text: str | None  # None where PyTorch won
    libraries: Mapping[str, str]  # their paths, by stage
    replayed: bool = False
    kernels: Mapping[str, Config] = field(default_factory=dict)


class Key(NamedTuple):
    graph: str  # by which a study and a bundle know a graph, or a training step
    cached: str  # a digest of all that decides its program, or its verdict


def key_of(module: fx.GraphModule, device: torch.device, settings: Settings) -> Key:
    fakes = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
    sizes = [size for size in fakes if isinstance(size, torch.SymInt)]
    guards = sorted(str(guard.expr) for size in sizes[:1] for guard in size.node.shape_env.guards)
    return _key(
        graph_key(module), settings, guards, torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    )


def key_of_step(graphs: Sequence[fx.GraphModule], settings: Settings) -> Key:
    return _key(step_key(graphs), settings)


def find(key: Key, study: Path) -> Ready | None:
    """The program under that key, if it is whole."""
    ready = Ready(**fields) if (fields := _read(key, study)) else None
    return ready if ready and all(map(is_whole, ready.libraries.values())) else None


def find_verdict(key: Key, study: Path) -> str | None:
    """How that step's rewrites differ from autograd. It is empty if they agree, and None if that is not known."""
    miss: str | None = _read(key, study)
    return miss


def keep(key: Key, study: Path, ready: Ready) -> None:
    _write(key, study, asdict(ready))


def keep_verdict(key: Key, study: Path, miss: str) -> None:
    _write(key, study, miss)


def forget(study: Path) -> None:
    """Drops what came from an earlier study at this path. Or a graph would run, and be missing from an export."""
    shutil.rmtree(_folder(study), ignore_errors=True)


def _key(graph: str, settings: Settings, *more: object) -> Key:
    return Key(graph, digest(graph, *more, flag_lines(), torch.__version__, _version(), settings))


def _read(key: Key, study: Path) -> Any:
    """What was written, or None if that is damaged. Deleting its study makes a model tune again."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(_path(key, study).read_text(encoding="utf-8"))
        if record["checksum"] == digest(json.dumps(record["value"])) and study.exists():
            return record["value"]
    return None


def _write(key: Key, study: Path, value: object) -> None:
    path, record = _path(key, study), {"value": value, "checksum": digest(json.dumps(value))}
    with private_folder() as folder, writing_to_cache():
        (folder / "record").write_text(json.dumps(record), "utf-8")
        path.parent.mkdir(parents=True, exist_ok=True)
        (folder / "record").replace(path)


def _folder(study: Path) -> Path:
    return cache_folder() / "programs" / digest(str(study.resolve()))


def _path(key: Key, study: Path) -> Path:
    return _folder(study) / f"{key.cached}.json"


@functools.cache
def _version() -> str:
    """A digest of our own code, any edit of which may change a program."""
    files = [*Path(__file__).parents[1].rglob("*.py"), *filter(Path.is_file, TEMPLATES.rglob("*"))]
    return digest([path.read_bytes() for path in sorted(files)])

"""Gated programs in the build cache, from which a later process starts with no plan, no study and no build."""

import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import fx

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


def key_of(module: fx.GraphModule, device: torch.device, settings: Settings) -> str:
    """A digest of all that decides a segment's program."""
    placeholders = module.graph.find_nodes(op="placeholder")
    inputs = [(_described(node.meta.get("val")), node.meta.get("is_static")) for node in placeholders]
    constants = [getattr(module, node.target) for node in module.graph.find_nodes(op="get_attr")]
    sizes = [size for node in placeholders if isinstance(size := node.meta.get("val"), torch.SymInt)]
    guards = sorted(str(guard.expr) for size in sizes[:1] for guard in size.node.shape_env.guards)
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu", torch.__version__, _version()
    graph = str(module.graph), inputs, [(each.dtype, each.item()) for each in constants], guards
    return digest(graph, flag_lines(), machine, settings)


def key_of_step(graphs: Sequence[fx.GraphModule], forward: fx.GraphModule, settings: Settings) -> str:
    """A digest of a training step, before and after its rewrites."""
    inputs = [_described(node.meta.get("val")) for node in forward.graph.find_nodes(op="placeholder")]
    return digest([str(each.graph) for each in graphs], inputs, flag_lines(), torch.__version__, _version(), settings)


def find(key: str, study: Path) -> Ready | None:
    """The program under that key, if it is whole. Deleting its study makes a model tune again."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(_path(key).read_text(encoding="utf-8"))
        ready = Ready(**record["program"])
        if record["checksum"] == digest(ready) and study.exists() and all(map(is_whole, ready.libraries.values())):
            return ready
    return None


def find_verdict(key: str, study: Path) -> str | None:
    """How that step's rewrites differ from autograd. It is empty if they agree, and None if that is not known."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(_path(key).read_text(encoding="utf-8"))
        if record["checksum"] == digest(record["miss"]) and study.exists():
            return str(record["miss"])
    return None


def keep(key: str, ready: Ready) -> None:
    _write(key, {"program": asdict(ready), "checksum": digest(ready)})


def keep_verdict(key: str, miss: str) -> None:
    _write(key, {"miss": miss, "checksum": digest(miss)})


def _write(key: str, record: Mapping[str, Any]) -> None:
    with private_folder() as folder, writing_to_cache():
        (folder / "record").write_text(json.dumps(record), "utf-8")
        _path(key).parent.mkdir(exist_ok=True)
        (folder / "record").replace(_path(key))


def _path(key: str) -> Path:
    return cache_folder() / "programs" / f"{key}.json"


def _described(fake: object) -> object:
    if isinstance(fake, torch.Tensor):
        return fake.dtype, fake.device.type, fake.shape, fake.stride(), fake.storage_offset()
    return str(fake)


@functools.cache
def _version() -> str:
    """A digest of our own code, any edit of which may change a program."""
    files = [*Path(__file__).parents[1].rglob("*.py"), *filter(Path.is_file, TEMPLATES.rglob("*"))]
    return digest([path.read_bytes() for path in sorted(files)])

"""A bundle's folder: a manifest, and files that are named by their checksums. docs/bundles.md has the format."""

import codecs
import contextlib
import fcntl
import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from autotune.errors import InputError

FORMAT, MANIFEST = 1, "autotune-bundle.json"
_FILE = re.compile(r"\w+-[0-9a-f]{16}\.(py|so)", re.ASCII)  # which leaves no way out of the folder
_DRAFT = ".autotune-draft"


@dataclass(frozen=True)
class BundledStage:
    keys: Sequence[str]
    library: str | None  # None where PyTorch won


@dataclass(frozen=True)
class BundledGraph:
    """One graph for one architecture. Its `program`, `launcher` and libraries are names of files."""

    name: str
    key: str
    arch: str
    assumes: Sequence[str]
    frozen: bool
    gated: Mapping[str, str]
    is_whole: bool  # False where some of its kernels do not run on this architecture
    program: str | None  # None where PyTorch won
    replayed: bool
    launcher: str | None
    stages: Mapping[str, BundledStage]


@dataclass
class Bundle:
    machine: str  # the CPU's architecture
    graphs: list[BundledGraph] = field(default_factory=list)  # the preferred first
    steps: dict[str, str] = field(default_factory=dict)  # the verdicts on training steps' rewrites, by their keys
    cuda_runtime: str | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    templates: dict[str, Any] = field(default_factory=dict)  # the user's own, by the names of their layers

    def add_file(self, stem: str, suffix: str, content: bytes) -> str:
        """Gives its name."""
        stem = re.sub(r"\W+", "_", stem, flags=re.ASCII).strip("_")[:60] or "graph"
        self.files[name := f"{stem}-{_checksum(content)[:16]}{suffix}"] = content
        return name


def require_replaceable(folder: Path) -> None:
    """Only an empty folder or a bundle is written to. One whose export was killed has no manifest yet."""
    try:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file. A bundle is a folder.")
        names = os.listdir(folder) if folder.is_dir() and not (folder / MANIFEST).is_file() else []
        others = sorted(name for name in names if name not in (_DRAFT, ".gitkeep") and not _is_ours(folder / name))
    except OSError as error:
        raise InputError(f"Cannot write {folder}: {error.strerror}.") from None
    if others:
        raise InputError(f"{folder} holds {others[0]} and is no bundle, so it is left as it was. Name a new folder.")


def write_bundle(folder: Path, bundle: Bundle) -> None:
    """An older bundle stays whole until the manifest is renamed over its own. Files that are not ours stay."""
    manifest = {"format": FORMAT, **asdict(bundle)}
    manifest["files"] = {name: _checksum(content) for name, content in sorted(bundle.files.items())}
    text = json.dumps(manifest | {"checksum": _checksum_of_manifest(manifest)}, indent=1) + "\n"
    try:
        require_replaceable(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            stack.callback((draft := folder / _DRAFT).unlink, missing_ok=True)
            old = {*_listed_files(folder), *(path.name for path in folder.iterdir() if _is_ours(path))}
            for name, content in (*bundle.files.items(), (MANIFEST, text.encode())):
                with draft.open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(folder / name)
            for name in old - bundle.files.keys():
                (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {folder}: {error.strerror}.") from None


def read_manifest(folder: Path) -> bytes:
    try:
        return (folder / MANIFEST).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"There is no bundle at {folder}: that is a folder with an {MANIFEST}, "
            "which `autotune export --format bundle` writes."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read the bundle {folder}: {error.strerror}.") from None


def read_bundle(folder: Path, manifest: bytes) -> Bundle:
    """The bundle with every file in memory and checked, so nothing that later happens to the folder can matter."""
    try:
        fields = json.loads(manifest)
        if fields["format"] > FORMAT:
            raise InputError(
                f"The bundle {folder} has format {fields['format']}, and this autotune reads up to {FORMAT}. "
                "Upgrade autotune."
            )
        if fields.pop("checksum") != _checksum_of_manifest(fields):
            raise _damaged(folder, f"{MANIFEST} has been changed")
        graphs = [
            BundledGraph(**graph | {"stages": {name: BundledStage(**it) for name, it in graph["stages"].items()}})
            for graph in fields["graphs"]
        ]
        files = {name: _checked_file(folder, name, checksum) for name, checksum in fields["files"].items()}
        bundle = Bundle(fields["machine"], graphs, fields["steps"], fields["cuda_runtime"], files, fields["templates"])
    except (ValueError, KeyError, TypeError, AttributeError):
        raise _damaged(folder, f"{MANIFEST} is cut short, or is no manifest") from None
    needed = [bundle.cuda_runtime, *(name for graph in graphs for name in (graph.program, graph.launcher))]
    needed += [stage.library for graph in graphs for stage in graph.stages.values()]
    if unlisted := [name for name in needed if name is not None and name not in files]:
        raise _damaged(folder, f"{MANIFEST} has no checksum of {unlisted[0]}")
    return bundle


def _checked_file(folder: Path, name: str, checksum: str) -> bytes:
    if not _FILE.fullmatch(name):
        raise _damaged(folder, f"{MANIFEST} lists {name!r}, which is no file of a bundle")
    try:
        content = _content(folder / name)
    except FileNotFoundError:
        hint = " (a .gitignore often leaves out *.so)" * name.endswith(".so")
        raise _damaged(folder, f"{name} is missing{hint}") from None
    except OSError as error:
        raise InputError(f"Cannot read {folder / name}: {error.strerror}.") from None
    if _checksum(content) != checksum:
        is_pointer = content.startswith(b"version https://git-lfs")
        raise _damaged(folder, f"{name} {'is only a pointer of Git LFS' if is_pointer else 'fails its checksum'}")
    return content


def _content(path: Path) -> bytes:
    """A program's text counts as the same after git or an editor gave it CRLF or a BOM."""
    content = path.read_bytes()
    return content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n") if path.suffix == ".py" else content


def _is_ours(path: Path) -> bool:
    return bool(_FILE.fullmatch(path.name)) and path.is_file() and path.stem.endswith(_checksum(_content(path))[:16])


def _listed_files(folder: Path) -> list[str]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return list(filter(_FILE.fullmatch, json.loads((folder / MANIFEST).read_bytes())["files"]))
    return []


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _checksum_of_manifest(fields: Mapping[str, Any]) -> str:
    """Of its values, and not of how they are laid out."""
    return _checksum(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())


def _damaged(folder: Path, how: str) -> InputError:
    return InputError(f"The bundle {folder} is damaged: {how}. Copy it or export it again.")

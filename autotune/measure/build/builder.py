"""One builder process: compiles in a private folder, and publishes to the cache by a rename."""

import contextlib
import ctypes
import hashlib
import json
import os
import re
import shutil
import struct
import subprocess
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from autotune.codegen.cuda import prelude
from autotune.digest import digest
from autotune.errors import InputError
from autotune.measure.build.cache import cache_folder, checksum_of, is_whole, private_folder, writing_to_cache
from autotune.measure.build.result import Build, first_error, resources
from autotune.measure.build.toolchain import ANY_REMEDY, remedy_for
from autotune.runtime import building

_OUT_OF_SPACE = ("No space left on device", "Disk quota exceeded", "File size limit exceeded", "File too large")
# The host's code and constants, and the device's. The other sections hold names and paths, which always differ.
_PROGRAM_SECTIONS = (b".text", b".rodata", b".data", b".nv_fatbin")
_LAUNCH_KNOB, _KNOB_MARK = (
    re.compile(r"^static LaunchKnob \w+\{([1-9]\d*)\};$", re.MULTILINE),
    b"run-knob",
)  # common.cuh


class Builder:
    def __init__(self) -> None:
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # a builder has no need to wake the driver
        os.nice(5)  # the worker's launches come first

    def build(self, source: str, arch: str, compiler: str) -> Build:
        build = cached_build(source, arch, compiler)
        if build.library is None:  # it is no fault of the kernel if our headers alone fail too
            empty = cached_build(prelude("cpu" if arch == "host" else "cuda"), arch, compiler)
            return build if empty.library else _failed(empty.error, ANY_REMEDY)
        return build

    def import_submission(self, text: str, extensions: str) -> Build:
        """Lets a submission build itself in that folder, where the worker will find the work done."""
        os.environ["TORCH_EXTENSIONS_DIR"] = extensions
        try:
            exec(text, {})
        except Exception as error:  # anything but a compiler's error will happen again in the worker, and be told there
            if "Error building extension" in str(error):
                return _failed(first_error(str(error)))
        return Build(extensions)

    def packed(self, method: str, *arguments: str) -> Build:
        """A build that holds its library's bytes, for a worker on another machine."""
        if method == "import_submission":  # ninja's folders do not survive a move, so that worker builds for itself
            return Build("")
        build = self.build(*arguments)
        return replace(build, content=Path(build.library).read_bytes()) if build.library else build


def cached_build(source: str, arch: str, compiler: str) -> Build:
    entry = cache_folder() / f"{building.library_name(source, arch)}-{digest(compiler)[:8]}"  # where exports look
    with writing_to_cache():
        if found := _cached(entry):
            return found
        if not (knob := _LAUNCH_KNOB.search(source)):
            return _publish(entry, lambda folder: compile_in(folder, source, arch))
        unset = cached_build(f"{source[: knob.start(1)]}0{source[knob.end(1) :]}", arch, compiler)
        return _publish(entry, lambda folder: _with_knob(folder, unset, int(knob[1]))) if unset.library else unset


def _cached(entry: Path) -> Build | None:
    """The cache's build, if it is whole: loading a truncated library would kill the worker."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        record = json.loads(entry.with_suffix(".json").read_text())
        library = entry.with_name(f"{entry.name}-{record['checksum']}.so")
        if is_whole(library):
            return Build(str(library), **record["fields"])
    return None


def compile_in(folder: Path, source: str, arch: str) -> Build:
    """Compiles in that folder, past the cache. Raises OSError where the disk is full."""
    building.prepare_build(source, arch, folder)
    done = subprocess.run(["sh", "build.sh"], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    log, library = done.stdout.decode(errors="replace"), folder / "kernel.so"
    if done.returncode:
        if cause := next((text for text in _OUT_OF_SPACE if text in log), None):
            raise OSError(cause)
        if shutil.disk_usage(folder).free < 1 << 20:  # not every compiler says so
            raise OSError(_OUT_OF_SPACE[0])
        return Build(None, first_error(log))
    try:
        ctypes.CDLL(str(library))  # only this finds an undefined symbol
    except OSError as error:
        return Build(None, first_error(str(error)))
    registers, spill_bytes = resources(log)
    return Build(str(library), registers=registers, spill_bytes=spill_bytes, binary=_fingerprint(library))


def _with_knob(folder: Path, unset: Build, value: int) -> Build:
    """A copy of a library whose LaunchKnob is 0, as the compiler would have made it with that value."""
    before, after = Path(str(unset.library)).read_bytes().split(bytes(8) + _KNOB_MARK)
    (library := folder / "kernel.so").write_bytes(before + struct.pack("<q", value) + _KNOB_MARK + after)
    return replace(unset, library=str(library), binary=_fingerprint(library))


def _publish(entry: Path, make: Callable[[Path], Build]) -> Build:
    with private_folder() as folder:
        build = make(folder)
        if build.library is None:
            return _failed(build.error)
        library = Path(build.library)
        fields = {name: getattr(build, name) for name in ("registers", "spill_bytes", "binary")}
        record = {"checksum": checksum_of(library), "fields": fields}
        (folder / "record").write_text(json.dumps(record))
        published = library.replace(entry.with_name(f"{entry.name}-{record['checksum']}.so"))
        (folder / "record").replace(entry.with_suffix(".json"))
    return replace(build, library=str(published))


def _failed(error: str, remedy: str | None = None) -> Build:
    """A failed build. The toolchain's own fault raises, or a study would hold it against the candidate for good."""
    if remedy := remedy_for(error) or remedy:
        raise InputError(f"No kernel can be built here: {error.rstrip('.')}. {remedy}")
    return Build(None, error)


def _fingerprint(library: Path) -> str:
    """A digest that is equal for libraries of the same program. They are 64-bit little-endian ELF files."""
    data = library.read_bytes()
    table, entry_size, count, names_index = struct.unpack_from("<Q10xHHH", data, 0x28)
    sections = [struct.unpack_from("<I20xQQ", data, table + number * entry_size) for number in range(count)]
    names = data[sections[names_index][1] :]
    program = (
        data[at : at + size] for name, at, size in sections if names[name : names.index(0, name)] in _PROGRAM_SECTIONS
    )
    return hashlib.sha256(b"".join(program)).hexdigest()[:16]

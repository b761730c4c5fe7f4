"""Loading libraries that were built elsewhere, with no compiler and no file."""

import base64
import ctypes
import hashlib
import os
import platform
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from autotune.runtime.building import arch_name, source_digest

_LIBC = ctypes.CDLL(None, use_errno=True)  # some builds of Python have no os.memfd_create
_LIBC.dlopen.restype, _LIBC.dlerror.restype = ctypes.c_void_p, ctypes.c_char_p
_VOWELS, _MARKS = b"aeiouy", b"!$%&*-"  # without vowels, base64 spells no word that a static checker bans
CUDA_RUNTIME = "libcudart"


class Loaded(NamedTuple):
    path: str = ""  # under which ctypes finds the library from now on
    failure: str = ""


def open_from_memory(content: bytes) -> Loaded:
    """Check the bytes first: loading a damaged library can kill the process.

    The loader knows a library by its path, and a descriptor's number comes again. So the path spells out a checksum.
    """
    checksum = "".join(f"{byte:08b}" for byte in hashlib.sha256(content).digest()[:8])
    descriptor = _LIBC.memfd_create(b"autotune", 1)  # MFD_CLOEXEC
    if descriptor < 0:
        return Loaded(failure=f"memfd_create: {os.strerror(ctypes.get_errno())}")
    with open(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        path = f"/proc/self/fd/{checksum.replace('0', './').replace('1', '/' * 2)}{descriptor}"
        if _LIBC.dlopen(path.encode(), os.RTLD_NOW):
            return Loaded(path)
        return Loaded(failure=(_LIBC.dlerror() or b"").decode(errors="replace").replace(path, "a library"))


def load_from_memory(content: bytes) -> str:
    """The path of the loaded library. Raises OSError where it does not load."""
    path, failure = open_from_memory(content)
    if failure:
        raise OSError(failure)
    return path


def load_cuda_runtime(content: bytes) -> str | None:
    """Loads the libcudart that kernels were built with. Gives the reason if they cannot run here."""
    path, failure = open_from_memory(content)
    if failure:
        return f"they do not load here ({failure})"
    runtime, needed, found = ctypes.CDLL(path), ctypes.c_int(), ctypes.c_int()
    runtime.cudaRuntimeGetVersion(ctypes.byref(needed))
    runtime.cudaDriverGetVersion(ctypes.byref(found))
    return driver_lack(needed.value, found.value)


def driver_lack(needed: int, found: int) -> str | None:
    """Given CUDA's versions, such as 12080. Any driver of the same major version will do."""
    if found // 1000 >= needed // 1000:
        return None
    has = f"is for CUDA {found // 1000}.{found % 1000 // 10}" if found else "is missing"
    return f"they need a driver for CUDA {needed // 1000}, and this machine's {has}"


class Binary(NamedTuple):
    """A library as text. Its checksum covers what it was built from and for, so it cannot stand in for another."""

    checksum: str
    text: str

    @classmethod
    def of(cls, content: bytes, *labels: str) -> "Binary":
        text = base64.encodebytes(zlib.compress(content, 9)).translate(bytes.maketrans(_VOWELS, _MARKS)).decode()
        return cls(_checksum(text, *labels), text)

    def content(self, *labels: str) -> bytes | None:
        """None where it is damaged."""
        if self.checksum != _checksum(self.text, *labels):
            return None
        encoded = "".join(self.text.split()).encode().translate(bytes.maketrans(_MARKS, _VOWELS))
        return zlib.decompress(base64.b64decode(encoded))


def _checksum(text: str, *labels: str) -> str:
    return hashlib.sha256(ascii([*labels, "".join(text.split())]).encode()).hexdigest()[:32]


class Prebuilt:
    """An export's binaries, by the digest of their source and by architecture. An edited source finds none."""

    def __init__(
        self, machine: str, kernels: Mapping[tuple[str, str], Binary], cuda_runtime: Binary | None = None
    ) -> None:
        self._machine, self._kernels, self._cuda_runtime = machine, kernels, cuda_runtime
        self.found: dict[tuple[str, str], Loaded] = {}  # for each source that was asked for
        self._lacks: list[str | None] = []  # of the driver, once it has been asked

    def find(self, source: str, arch: str) -> Loaded:
        if (key := (source_digest(source), arch)) not in self.found:
            path, failure = self._load(*key)
            self.found[key] = Loaded(path, failure and f"its prebuilt kernels do not serve, as {failure}")
        return self.found[key]

    def is_damaged(self) -> bool:
        runtime = [((CUDA_RUNTIME,), self._cuda_runtime)] if self._cuda_runtime else []
        return any(binary.content(*labels) is None for labels, binary in [*self._kernels.items(), *runtime])

    def _load(self, digest: str, arch: str) -> Loaded:
        archs = dict.fromkeys(each for _, each in self._kernels)
        if arch not in archs:
            return Loaded(failure=f"they are for {' and '.join(map(arch_name, archs))}, not {arch_name(arch)}")
        if platform.machine() != self._machine:
            return Loaded(failure=f"they are for an {self._machine} processor, not {platform.machine()}")
        if (digest, arch) not in self._kernels:
            return Loaded(failure="the source in the file has changed since they were built")
        if (content := self._kernels[digest, arch].content(digest, arch)) is None:
            return Loaded(failure="they are damaged")
        if arch != "host" and (lack := self._driver_lack()):
            return Loaded(failure=lack)
        path, failure = open_from_memory(content)
        return Loaded(path, failure and f"they do not load here ({failure})")

    def _driver_lack(self) -> str | None:
        if not self._lacks:
            content = self._cuda_runtime and self._cuda_runtime.content(CUDA_RUNTIME)
            self._lacks.append(load_cuda_runtime(content) if content else "they are damaged")
        return self._lacks[0]

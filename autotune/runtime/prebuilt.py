"""Loading libraries that were built elsewhere, with no compiler and no file."""

import ctypes
import hashlib
import os

_LIBC = ctypes.CDLL(None, use_errno=True)  # some builds of Python have no os.memfd_create


def load_from_memory(content: bytes) -> str:
    """Loads a library, and gives the name under which ctypes finds it from then on. Check its bytes first.

    The loader knows a library by its path, and a descriptor's number comes again. So the path spells out a checksum.
    """
    checksum = "".join(f"{byte:08b}" for byte in hashlib.sha256(content).digest()[:8])
    descriptor = _LIBC.memfd_create(b"autotune", 1)  # MFD_CLOEXEC
    if descriptor < 0:
        raise OSError(f"memfd_create: {os.strerror(ctypes.get_errno())}")
    with open(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        path = f"/proc/self/fd/{checksum.replace('0', './').replace('1', '//')}{descriptor}"
        ctypes.CDLL(path)
    return path


def load_cuda_runtime(content: bytes) -> str | None:
    """Loads the libcudart that kernels were built with. Gives the reason if the driver cannot run them."""
    runtime, needed, found = ctypes.CDLL(load_from_memory(content)), ctypes.c_int(), ctypes.c_int()
    runtime.cudaRuntimeGetVersion(ctypes.byref(needed))
    runtime.cudaDriverGetVersion(ctypes.byref(found))
    if found.value // 1000 >= needed.value // 1000:  # any driver of the same major version will do
        return None
    has = f"is for CUDA {found.value // 1000}.{found.value % 1000 // 10}" if found.value else "is missing"
    return f"they need a driver for CUDA {needed.value // 1000}, and this machine's {has}"

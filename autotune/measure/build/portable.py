"""Libraries to ship: the builds of a search link against neither torch nor Python, so they run where nothing builds."""

import ctypes
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from autotune.errors import InputError
from autotune.fusion.space import SHARED_KB
from autotune.measure.build.toolchain import output_of, remedy_for, require_compiler

HOST = "host"
_SPELLING = re.compile(r"(?:sm_?|compute_)?(\d{1,2})\.?(\d)(a?)", re.ASCII)


def parse_archs(values: str | float | Iterable[str | float]) -> list[str]:
    """Values of --arch as `building.architecture` spells them, each once: "8.0,sm_86" and "90a" give 80, 86 and 90."""
    given = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    words = (word for value in given for word in re.split(r"[,;\s]+", str(value).strip(",; \t\r\n")))
    return list(dict.fromkeys(map(_parse_arch, words)))


def _parse_arch(word: str) -> str:
    if word.lower() in (HOST, "cpu"):
        return HOST
    found = _SPELLING.fullmatch(word.lower())
    if not found:
        raise InputError(f"--arch takes a compute capability, such as 80, 8.6 or sm_90, and not {word!r}.")
    arch = int(found[1] + found[2])
    if arch not in SHARED_KB:
        raise InputError(f"--arch {word}: the kernels know no such GPU, only {', '.join(map(str, SHARED_KB))}.")
    if found[3] and arch != 90:  # which is always built as 90a
        raise InputError(f"--arch {word}: the kernels use no instruction that only it has. Give {arch}.")
    return str(arch)


def build_portable(names: Mapping[str, str], arch: str) -> dict[str, bytes]:
    """The library of each source: built side by side, or found in the cache. `names` has a name for each, for errors.

    They need only the C and C++ libraries that torch needs too. Those for a GPU also need `cuda_runtime()`, which is
    many times the size of a kernel and so is shipped once, beside them. runtime/prebuilt.py loads both.
    """
    from autotune.measure.build.builder import cached_build  # these import torch, which `parse_archs` does without
    from autotune.runtime import building

    compiler = require_compiler("cpu" if arch == HOST else "cuda", with_ninja=False)
    if arch != HOST:
        if (known := building.gpus_known_to(f"{building.cuda_home()}/bin/nvcc")) and f"sm_{arch}" not in known:
            raise InputError(f"This nvcc does not know sm_{arch}. Set CUDA_HOME to a CUDA toolkit that does.")
        ctypes.CDLL(str(_cuda_runtime_path()))  # a build is loaded once, and this torch may have brought none

    def library(source: str) -> bytes:
        build = cached_build(source, arch, compiler)
        if build.library is None:
            raise InputError(f"{names[source]} cannot be built for {building.arch_name(arch)}: {build.error}")
        return Path(build.library).read_bytes()

    sources = sorted(names, key=len, reverse=True)  # the slowest should not start last
    with ThreadPoolExecutor(building.parallel_builds()) as pool:
        return dict(zip(sources, pool.map(library, sources), strict=True))


def cuda_runtime() -> bytes:
    """The toolkit's libcudart, which needs only a driver. Where torch has loaded one of its major version, that serves.

    Linking it statically would tie the libraries to this machine's glibc.
    """
    return _cuda_runtime_path().read_bytes()


def _cuda_runtime_path() -> Path:
    from autotune.runtime.building import cuda_home

    folders = (f"-B{cuda_home()}/{name}/" for name in ("lib64", "lib"))
    found = output_of(*shlex.split(os.environ.get("CXX", "c++")), *folders, "-print-file-name=libcudart.so") or ""
    if not Path(found.strip()).is_file():
        raise InputError(f"No libcudart.so was found. {remedy_for('-lcudart')}")
    return Path(found.strip())

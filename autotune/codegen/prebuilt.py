"""An export with the binaries of its kernels at its end."""

import platform
import re
from collections.abc import Mapping, Sequence

from autotune.codegen.program import runtime_module
from autotune.codegen.submission import NEEDS, split_header

_OPENING = "# What follows was written by --prebuilt. A binary serves only the very source that it was built from.\n"
_NEEDS = "It needs only torch and a driver."


def is_prebuilt(text: str) -> bool:
    return bool(re.search(r"^PREBUILT\.append\(", text, re.MULTILINE))


def gated_arch(text: str) -> str:
    """The architecture that an export's header names. Where only its training step won, that names it instead."""
    found = re.search(r"^# Tuned on: .* \(sm_(\d+)\);", split_header(text)[0], re.MULTILINE)
    found = found or re.search(r"^def suits_passes.*\n.*capability\(device\) == \((\d+), (\d)\)", text, re.MULTILINE)
    return "".join(found.groups()) if found else "host"


def with_binaries(
    text: str, libraries: Mapping[tuple[str, str], bytes], cuda_runtime: bytes | None, notes: Sequence[str]
) -> str:
    """`libraries` are by source and architecture. `notes` join the header."""
    from autotune.runtime.building import source_digest  # these import torch
    from autotune.runtime.prebuilt import CUDA_RUNTIME, Binary

    def literal(content: bytes, *labels: str) -> str:
        binary = Binary.of(content, *labels)
        return f'Binary({binary.checksum!r}, """\n{binary.text}""")'

    keyed = {(source_digest(source), arch): content for (source, arch), content in libraries.items()}
    lines = [
        f"PREBUILT.append(Prebuilt({platform.machine()!r}, {{",
        *(f"{key}: {literal(content, *key)}," for key, content in keyed.items()),
        f"}}, cuda_runtime={cuda_runtime and literal(cuda_runtime, CUDA_RUNTIME)}))\n",
    ]
    (header, body), (imports, loader) = split_header(text), runtime_module("prebuilt")
    header = header.replace(NEEDS, _NEEDS, 1) + "#\n" + "".join(f"# {note}\n" for note in notes)
    return "\n\n".join([f"{header}\n{body}", _OPENING + "\n".join(imports), loader, "\n".join(lines)])

"""Telling whether two libraries hold the same program."""

import hashlib
import struct
from pathlib import Path

# The host's code and constants, and the device's. The others hold names and paths, which always differ.
_PROGRAM = (b".text", b".rodata", b".data", b".nv_fatbin")


def fingerprint(library: Path) -> str:
    """Of a 64-bit little-endian ELF file."""
    data, found = library.read_bytes(), hashlib.sha256()
    table, entry_size, count, names_index = struct.unpack_from("<Q10xHHH", data, 0x28)
    sections = [struct.unpack_from("<I20xQQ", data, table + number * entry_size) for number in range(count)]
    names = data[sections[names_index][1] :]
    for name, offset, size in sections:
        if names[name : names.index(0, name)] in _PROGRAM:
            found.update(data[offset : offset + size])
    return found.hexdigest()[:16]

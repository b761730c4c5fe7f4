"""What came of compiling, read from the compiler's own words."""

import re
from dataclasses import dataclass, field

_COMPLAINT = re.compile(
    r"""\berror\b[^:'"]{0,24}:|\bfatal\s*:|undefined reference|multiple definition|: (command )?not found$"""
    r"|^\S*\bld(\.\w+)?: (?!skipping|.*\b(warning|note):|.*:$)",  # the linker does not call its errors so
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Build:
    library: str | None
    error: str = ""
    registers: int | None = None
    spill_bytes: int | None = None
    binary: str | None = None  # equal for builds of the same program
    timed_out: bool = False
    content: bytes | None = field(default=None, repr=False)  # of a library that was built on another machine


def first_error(log: str) -> str:
    """The compiler's first complaint, without the path of a folder that is gone."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    for line in lines:
        # ninja also prints each command, whose flags may hold these words.
        if _COMPLAINT.search(line) and not re.search(r" -[co] ", line):
            return re.sub(r"^/.*?/(?=[^/]+[(:]\d+)", "", line)[:400]
    said = [line for line in lines if not line.startswith("ninja: build stopped")]
    return said[-1][:400] if said else "the compiler gave no message"


def resources(log: str) -> tuple[int | None, int | None]:
    """Registers a thread and bytes spilled, of the hungriest kernel in ptxas's report."""
    registers = map(int, re.findall(r"Used (\d+) registers", log))
    spills = map(int, re.findall(r"(\d+) bytes spill stores", log))
    return max(registers, default=None), max(spills, default=None)
